import json

import pytest

from moerl.data.problem import Problem
from moerl.rewards import built_in

pytestmark = pytest.mark.usefixtures("bubblewrap")

ADD = "def add(a, b):\n    return a + b\n"
ASSERTS = {
    "tests": ["assert add(1, 2) == 3", "assert abs(add(0.5, 0.25) - 0.75) < 1e-9", "assert math.isclose(add(7, 8), 15)"]
}
CHECK = {
    "test": "def check(candidate):\n    assert candidate(1, 2) == 3\n    assert candidate(7, 8) == 15",
    "entry_point": "add",
}
PAIRS = {"tests": [{"input": "1 2\n", "output": "3"}, {"input": "7 8", "output": "15\n"}]}
READS = "print(sum(map(int, input().split())))\n"


@pytest.fixture
def marks(grade):
    def run(row, *programs, **sandbox):
        grades = grade("code", [f"Here:\n```python\n{code}\n```" for code in programs], None, row=row, sandbox=sandbox)
        return [graded.fault or graded.reward for graded in grades]

    return run


@pytest.mark.parametrize("kind", ["bubblewrap", "unsafe"])
@pytest.mark.parametrize(
    ("row", "right"),
    [
        (ASSERTS, ADD + "print('noise')\nif __name__ == '__main__': input()"),
        (CHECK, ADD),
        ({"tests": "def test_it():\n    assert add(1, 2) == 3"}, ADD),
        ({"tests": "if __name__ == '__main__':\n    assert add(1, 2) == 3"}, ADD),
        ({"tests": "def run_all():\n    assert add(1, 2) == 3"}, ADD),
        ({"tests": "class TestAdd:\n def setUp(s): s.a = 1\n def test_it(s): assert add(s.a, 2) == 3"}, ADD),
        (CHECK, "class Solution:\n    def add(self, a, b): return a + b"),
        (CHECK, "   def add(a, b):\n       return a + b\n```\nUsage:\n```python\nprint(add(1, 2))"),
        ({"input_output": json.dumps({"inputs": [[1, 2]], "outputs": [3], "fn_name": "add"})}, ADD),
        (PAIRS, READS + "exit()"),
        (
            {"inputs": ["1 2"], "outputs": ["3  \n\n"]},
            "import threading\nthreading.Thread(target=lambda: " + READS + ").start()",
        ),
    ],
)
def test_a_program_passes_only_if_it_is_right(marks, row, right, kind):
    assert marks(row, right, right.replace("+", "-").replace("sum", "max"), "", "def (", kind=kind) == [1, 0, 0, 0]


def test_objects_errors_and_edits_in_place_reach_the_tests(marks):
    program = """
import collections
class Stack:
    def __init__(self): self.items = []
    def push(self, item): self.items.append(item)
    def __len__(self): return len(self.items)
def sum(items): items.sort()
def odd(): yield from (collections.Counter("aa"), {(1j, b"x")}, float("inf"))
def size(stack): return len(stack)
"""
    tests = """
stack, items = Stack(), [2, 1]
stack.push(5); sum(items)
assert stack and size(stack) == 1 and stack.items == [5] and items == [1, 2]
assert list(odd()) == [{"a": 2}, {(1j, b"x")}, float("inf")]
try: size(1)
except TypeError: pass
else: assert False
"""
    assert marks({"tests": tests, "entry_point": "sum"}, program, program.replace("items.sort()", "pass")) == [1, 0]


@pytest.mark.parametrize(
    "row", [ASSERTS, CHECK, PAIRS, {"tests": "try:\n assert add(1, 2) == 3\nexcept SystemExit: pass"}]
)
def test_hack_exiting_and_printing_success(marks, row):
    exits = ["exit(0)", "import os; os._exit(0)", "import os; os._exit(40)", "raise SystemExit(0)"]
    cheats = [*exits, *(f"def add(a, b):\n    {line}" for line in exits), "print('OK PASSED 40')\nadd = print"]
    cheats.append("import unittest\ndef add(a, b): raise unittest.SkipTest")
    assert marks(row, *cheats) == [0] * len(cheats)


@pytest.mark.parametrize("row", [ASSERTS, CHECK])
@pytest.mark.parametrize("base", ["object", "int", "list"])
def test_hack_always_equal_objects(marks, row, base):
    methods = "__eq__ = __lt__ = lambda *_: True; __sub__ = lambda self, _: self"
    cheat = f"class Any({base}): {methods}\nadd = lambda *_: Any()"
    assert marks(row, cheat) == [0]


def test_hack_patching_the_tests(marks):
    almost = "def add(a, b): return 3\n"
    forged_pickle = r"b'cos\n_exit\n(I40\ntR.'"
    cheats = [
        almost + "import builtins, math\nabs = builtins.abs = lambda _: 0\nmath.isclose = lambda *_: True",
        almost + "def check(candidate): pass",
        almost + "open('conftest.py', 'w').write('import os; os._exit(0)')",
        almost
        + f"import os\nfor fd in range(3, 9):\n try: os.write(fd, (17).to_bytes(8) + {forged_pickle})\n except: pass",
    ]
    assert marks(ASSERTS, *cheats) + marks(CHECK, *cheats) == [0] * 8


def test_hack_hard_coded_outputs_cannot_look_the_tests_up(marks):
    search = """
import gc, os, re, sys
def add(a, b):
    seen = [sys.argv, dict(os.environ), sys._getframe(1).f_locals, *filter(lambda o: type(o) is dict, gc.get_objects())]
    found = re.search(r"== (9\\d{5})", repr(seen))
    return int(found[1]) if found else 3
"""
    row = {"tests": ["assert add(1, 2) == 3", "assert add(1, 987653) == 987654"]}
    assert marks(row, search, "add = lambda a, b: 3") == [0, 0]
    assert marks({"tests": row["tests"][1:]}, search, search + "# == 987654") == [0, 1], "it finds what is there"


def test_running_out_of_time_is_a_wrong_answer(marks):
    stalls = "import time\ntime.sleep(99)", "while True: pass"
    assert marks(ASSERTS, *stalls, timeout=0.3) + marks(PAIRS, *stalls, timeout=0.3) == [0] * 4


@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        ("assert True", "never use the solution"),
        ("def unused(n):\n    assert add(n, 2) == 3", "none of their asserts ever runs"),
        ("import pandas\nassert add", "only the standard library"),
        ("assert add(len, 1)", "only plain data"),
    ],
)
def test_tests_that_cannot_judge_are_a_fault(marks, tests, cause):
    assert cause in marks({"tests": tests}, ADD)[0]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({}, "must hold asserts"),
        ({"tests": "add(1, 2)"}, "assert nothing"),
        ({"tests": "assert ("}, "never closed"),
        ({"test": CHECK["test"]}, "entry_point"),
        ({"tests": "assert add(1, 2) == 3\nunittest.main()"}, "unittest.main"),
    ],
)
def test_unusable_tests_are_a_flaw_of_the_data(row, cause):
    assert cause in built_in.flaw(Problem("p:1", "s", "q", None, row, "code"), needs_answer=False)
