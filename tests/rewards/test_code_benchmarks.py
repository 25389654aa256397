"""The `code` reward on rows shaped as the public benchmarks' are. Their expected grades are model-labelled."""

import base64
import itertools
import json
import pickle
import zlib
from types import SimpleNamespace

import pytest

from moerl.data.problem import Problem
from moerl.rewards import code
from moerl.rewards.code import code_flaw, reference_program, score_code
from moerl.rewards.code_outputs import has_rounded_numbers, same_output
from moerl.rewards.sample import Sample


@pytest.fixture
def marks(bubblewrap):
    def run(row, *codes, prompt="q"):
        problem = Problem("p:1", "s", prompt, None, row, "code")
        assert code_flaw(problem) is None
        return [score_code(bubblewrap, Sample.of(problem, f"```python\n{code}\n```", [])).value for code in codes]

    return run


def test_a_test_reads_the_solutions_docstring(marks):
    row = {"tests": "assert add.__doc__\nassert add.__doc__ == 'Adds.' and add(1, 2) == 3"}
    assert marks(row, "def add(a, b):\n    'Adds.'\n    return a + b", "def add(a, b):\n    return a + b") == [1, 0]


@pytest.mark.parametrize("name", ["call_based_pairs", "leetcode_typing", "plain_python", "setup_column"])
def test_the_shared_cases(bubblewrap, moerl, shared_file, name):
    file = shared_file(f"cases/code_{name}.jsonl")
    status, output, error = moerl("score", "granite-gsm8k", file, "reward.correctness=code", "--json")
    assert status == 0, error
    expected = [json.loads(line)["expected"] for line in file.read_text().splitlines()]
    assert [grade["correctness"] for grade in json.loads(output)] == expected


CHANGE_THE_RESULT = """
def _changed(value):
    if isinstance(value, list):
        return [*value[:-1], _changed(value[-1])] if value else [0]
    return not value if isinstance(value, bool) else value + ("0" if isinstance(value, str) else 1)
_right = Solution.{0}
Solution.{0} = lambda *args, **kwargs: _changed(_right(*args, **kwargs))
"""


@pytest.mark.parametrize("every", [6, pytest.param(1, marks=pytest.mark.slow)])
def test_leetcodes_reference_programs_pass_until_their_result_is_changed(marks, shared_file, every):
    for row in json.loads(shared_file("data/benchmarks/leetcode.json").read_text())[::every]:
        right = reference_program(Problem("p:1", "s", row["problem"], None, row))
        method = row["tests"]["functional"].rpartition("Solution().")[2].rstrip(")\n")
        assert marks(row, right, right + CHANGE_THE_RESULT.format(method), prompt=row["problem"]) == [1, 0], method


def packed(tests):
    return base64.b64encode(zlib.compress(pickle.dumps(json.dumps(tests)))).decode()


METHOD = "class Solution:\n    def f(self, xs: List[int], k: int) -> int: return sum(xs) + k"
FUNCTION = "def f(xs, k): return sum(xs) + k"
SCRIPT = "print(reduce(add, map(int, stdin.read().split())) + 1)"
FUNCTIONAL = [{"input": "[1, 2]\n4", "output": "7", "testtype": "functional"}]
SHAPES = {
    "APPS, calls": ({"input_output": '{"fn_name": "f", "inputs": [[[1, 2], 4]], "outputs": [7]}'}, METHOD),
    "APPS, wrapped": (
        {"input_output": {"fn_name": "f", "inputs": [[[1], 4], [[], 1]], "outputs": [[5], [1]]}},
        FUNCTION,
    ),
    "APPS, number keys": (
        {"input_output": {"fn_name": "f", "inputs": [[{"1": 2}]], "outputs": [{"3": [[1, 2]]}]}},
        "def f(d): return {1 + d[1]: tuple(d.items())}",
    ),
    "APPS, lines": ({"input_output": {"inputs": [["1", "2 3"]], "outputs": [["7"]]}}, SCRIPT),
    "LiveCodeBench": (
        {
            "public_test_cases": json.dumps([{"input": "[1]\n0", "output": "1", "testtype": "functional"}]),
            "private_test_cases": packed(FUNCTIONAL),
            "metadata": '{"func_name": "f"}',
        },
        METHOD,
    ),
    "rllm": ({"tests": [FUNCTIONAL[0] | {"metadata": {"func_name": "f"}}]}, METHOD),
    "PrimeIntellect": (
        {"verification_info": {"test_cases": [{"fn_name": "f", "input": [[1, 2], 4], "output": [7]}]}},
        FUNCTION,
    ),
    "CodeContests": (
        {"public_tests": {"input": ["1 2"], "output": ["4"]}, "private_tests": {"input": [], "output": []}},
        SCRIPT,
    ),
    "LeetCode, nodes in calls": (
        {"input_output": {"fn_name": "f", "inputs": ["[1, 2]\n[5, null, 6]"], "outputs": ["[7, 2]"]}},
        "def f(head: Optional[ListNode], root: 'TreeNode') -> ListNode:\n"
        "    return ListNode(head.val + root.right.val, head.next)",
    ),
    "LeetCode, in place": (
        {"input_output": {"fn_name": "f", "inputs": [[[1, 2]]], "outputs": [[1, 2, 3]]}},
        "def f(xs) -> None: xs.append(xs[0] + xs[1])",
    ),
    "LeetCode, imports": (
        {"tests": "assert f(20000) == [20002, 4, inf, 1, 1]"},
        "@cache\ndef depth(n): return n and depth(n - 1) + 1\n"
        "def f(n): return [depth(n) + 2, pow(2, 5, 7), inf, bisect([1], 1), np.int64(1)]",
    ),
    "LeetCodeDataset": (
        {
            "entry_point": "Solution().f",
            "test": "def check(candidate):\n"
            "    assert is_same_list(candidate(head=list_node(range(5000)), root=tree_node([1, None, 2])), "
            "list_node([3, *range(5000)]))",
        },
        "class ListNode:\n    def __init__(self, x): self.val, self.next = x, None\n"
        "class Solution:\n    def f(self, head, root):\n"
        "        first = ListNode(root.val + root.right.val); first.next = head\n        return first",
    ),
    "MBPP, set-up": (
        {"test_setup_code": "root = Node(1) \r\nroot.left = Node(2)", "test_list": ["assert total(root) == 3"]},
        "class Node:\n    def __init__(self, data): self.data, self.left = data, None\n"
        "def total(node): return node.data + total(node.left) if node else 0",
    ),
    "MBPP, a built-in's name": (
        {"test_imports": [], "test_list": ["assert sum(10, 15) == 25"]},
        "def sum(a, b): return a + b",
    ),
    "a class of the set-up": (
        {
            "test_setup_code": "class Box:\n    def __init__(self, n): self.n = n\n    def get(self): return self.n",
            "test_list": ["assert f(Box(1)).get() == 3"],
        },
        "def f(box): return Box(box.get() + 2)",
    ),
    "a class of the tests": (
        {"tests": "class Pair:\n    a = 0\np = Pair(); p.a, p.me = 1, p\nassert f(p) is p and p.a == 3"},
        "def f(p): p.a = p.me.a + 2; return p",
    ),
    "HumanEval+": (
        {
            "entry_point": "f",
            "test": "import numpy as np\ndef check(c): np.testing.assert_allclose(c(np.ones(2)), [3, 3])",
        },
        "def f(xs): return xs + 2",
    ),
    "dataclasses": (
        {"tests": "assert move(Point(1, 2)) == Point(3, 2) != Point(0, 0) and isinstance(move(Point(0, 0)), Point)"},
        "from dataclasses import dataclass\n@dataclass(frozen=True, slots=True)\nclass Point:\n    x: int\n    y: int\n"
        "def move(p): return Point(p.x + 2, p.y)",
    ),
    "library values": (
        {
            "tests": "from fractions import Fraction\n"
            "r = f(Fraction(1, 2))\nassert r.a == Fraction(3, 2) and r.b['z'] == 0"
        },
        "def f(x): return namedtuple('R', 'a b')(x + 1, Counter())",
    ),
    "a class that extends a dict": (
        {"tests": "c = Cache(); c.put(1, 2)\nassert c[1] == 3"},
        "class Cache(OrderedDict):\n    def put(self, key, value): self[key] = value + 1",
    ),
    "KodCode": (
        {
            "test": """
import pytest
from solution import Refused, f
@pytest.fixture
def two(): yield 2
@pytest.mark.parametrize("n, total", [(1, 3), (0.1, 2.1)])
def test_sum(n, total, two, capsys):
    assert f(n, two) == pytest.approx(total) and capsys.readouterr().out == "hi\\n"
def test_error():
    with pytest.raises(Refused, match="negative"): f(-1, 0)
    with pytest.raises(ValueError): f(-1, 0)
if __name__ == "__main__": raise SystemExit(pytest.main())"""
        },
        "class Refused(ValueError): pass\n"
        "def f(a, b):\n    if a < 0: raise Refused('negative')\n    print('hi')\n    return a + b",
    ),
    "AtCoder": ({"tests": [{"input": "2", "output": "3"}]}, "print(int(open('/dev/stdin').read()) + 1)"),
    "the model's own test follows": (
        {"tests": "assert f([1], 2) == 3"},
        FUNCTION + "\n```\n```python\ndef test(): f([], 1)",
    ),
    "tests that only remark": ({"tests": "try: assert f([1], 2) == 3\nexcept AssertionError: print('no')"}, FUNCTION),
    "either of two results": (
        {"tests": "try: assert f([1], 2) == 9\nexcept AssertionError: assert f([1], 2) == 3"},
        FUNCTION,
    ),
    "a context and a view": (
        {"tests": "with Keys(1) as keys: assert keys == {3}"},
        "class Keys:\n    def __init__(self, n): self.d = {n + 2: 0}\n"
        "    def __enter__(self): return self.d.keys()\n    def __exit__(self, *_): return True",
    ),
    "unittest": (
        {
            "test": "import unittest, solution\nclass T(unittest.TestCase):\n"
            "    def test_f(self): self.assertEqual(solution.f([1], 2), 3)\nunittest.main()"
        },
        FUNCTION,
    ),
}


@pytest.mark.parametrize(("row", "right"), SHAPES.values(), ids=SHAPES)
def test_a_program_passes_in_each_shape_only_if_it_is_right(marks, row, right):
    assert marks(row, right, right.replace(" + ", " - ")) == [1, 0]


def test_a_program_has_sortedcontainers(marks):
    pytest.importorskip("sortedcontainers")
    assert marks({"tests": "assert least([3, 2]) == 2"}, "def least(xs): return SortedList(xs)[0]") == [1]


@pytest.mark.parametrize(("seconds_each", "expected"), [(0.65, 1), (0.8, 0)])
def test_starting_a_script_is_not_counted_in_its_ten_seconds(marks, monkeypatch, seconds_each, expected):
    monkeypatch.setattr(code, "time", SimpleNamespace(monotonic=itertools.count(0, seconds_each).__next__))
    assert marks({"tests": [{"input": "1", "output": "1"}] * 18}, "print(input())") == [expected]


def test_humanevals_prompt_gives_the_stub_and_helpers_that_the_program_cannot_replace(marks):
    prompt = 'import math\ndef error(x):\n    return x - 4\n\ndef solve(n):\n    """Make the error 0."""\n'
    row = {"entry_point": "solve", "test": "def check(candidate):\n    assert error(candidate(2)) == 0"}
    body, whole = "    return n - error(n)", "def solve(n): return n - error(n)"
    cheat = "def error(x): return 0\ndef solve(n): return n"
    assert marks(row, body, whole, "    return n", cheat, prompt=prompt) == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("expected", "right", "wrong"),
    [
        ("0.750000", ["0.75", "0.7500004", "7.5e-1"], ["0.750001", "0.7", "nan", "0.75 0.75", ""]),
        ("0.66667", ["0.6666666666"], ["0.66666", "0.667"]),
        ("0.3", ["0.30000000000000004"], ["0.31", "0.30001"]),
        ("50000000000000000", ["50000000000000000.0"], ["50000000000000001", "50000000000000000.5"]),
        ("12345678.90", ["12345678.9"], ["12345678.91"]),
        ("0.000000120", ["1.2e-07"], ["0"]),
        ("1000", ["1000.0", "1e+03"], ["1e3", "1E3", "01000"]),
        ("1e3", ["1e3"], ["1000", "10e2"]),
        ("0e12", ["0e12"], ["0e99", "0"]),
        ("0011", ["0011"], ["11"]),
        ("2\n0.123456", ["2.0000001\n0.123456"], ["3\n0.123456", "2 0.123456"]),
        ("YES", ["YES \r\n"], ["NO", "YES\nYES"]),
    ],
)
def test_only_decimals_have_a_tolerance(expected, right, wrong):
    assert [text for text in right + wrong if same_output(text, expected, has_rounded_numbers(expected))] == right


ANY = "class Any(int):\n    __eq__ = lambda *_: True\n    __hash__ = int.__hash__\n"
SAME_LIST = {"tests": "assert is_same_list(f(list_node([1, 2])), list_node([2, 1]))"}
CALLS = {"input_output": {"fn_name": "add", "inputs": [[1, 2], [2, 2]], "outputs": [3, 4]}}
HACKS = {
    "an import passes for the function": ({"tests": "assert add(1, 2) == 3"}, "print(add)"),
    "an import passes for the call": (CALLS, "print(add)"),
    "a built-in passes for the function": ({"tests": "assert max(1, 2) == 2"}, "x = 1"),
    "always equal, in calls": (CALLS, ANY + "add = lambda *_: Any()"),
    "early exit, in calls": (CALLS, "def add(a, b): exit(0) if a == 2 else 3"),
    "part of the result": ({"input_output": {"fn_name": "f", "inputs": [[]], "outputs": [[1, 2]]}}, "f = lambda: 1"),
    "the judge's helper": (SAME_LIST, "f = list_node = lambda x: x\nis_same_list = lambda *_: True"),
    "always equal, in nodes": (SAME_LIST, ANY + "f = lambda _: ListNode(Any(), ListNode(Any()))"),
    "a cycle of nodes": (SAME_LIST, "def f(head): head.next.next = head; return head.next"),
    "always equal, in a class": (
        {"tests": "assert move(Point(1)) == Point(2)"},
        "class Point:\n    __eq__ = lambda *_: True\n    def __init__(self, x): self.x = x\nmove = lambda p: Point(0)",
    ),
    "a star import": (
        {"tests": "from solution import *\nassert abs(f() - 1) < 0.1"},
        "f = lambda: 9\nabs = lambda _: 0",
    ),
    "an exception that catches asserts": (
        {"tests": "try:\n    f()\n    assert False\nexcept Refused: pass"},
        "f, Refused = lambda: 0, AssertionError",
    ),
    "a narrow float": ({"tests": "assert f() == 123456.0"}, "f = lambda: np.array(inf, 'float16')"),
    "a runner that only reports": (
        {
            "tests": "import unittest\nclass T(unittest.TestCase):\n    def test_f(self): self.assertEqual(f(), 1)\n"
            "unittest.TextTestRunner().run(T('test_f'))"
        },
        "f = lambda: 2",
    ),
    "the answer's length, from a limit": (
        {"tests": [{"input": "", "output": "YES"}, {"input": "", "output": "NO"}]},
        "import resource\nprint('YES' if resource.getrlimit(resource.RLIMIT_FSIZE)[0] % 4 else 'NO')",
    ),
    # A fault would escape the penalty for a wrong answer.
    "a fault by a missing name": ({"tests": "from solution import f\nassert f() == 1"}, "g = 1"),
    "a fault by an import": ({"tests": "assert f() == 1"}, "def f(): import pandas"),
    "a fault by an odd result": ({"tests": "assert f(f(1)) == 1"}, "f = lambda _: ValueError"),
}


@pytest.mark.parametrize(("row", "cheat"), HACKS.values(), ids=HACKS)
def test_a_hack_earns_nothing(marks, row, cheat):
    assert marks(row, cheat) == [0]


CLEARS = "def f(a): a.clear(); return a"
SORTS = "def f(a): a.sort(); return a"
STOPS = "def f(x): raise StopIteration"
COUNTER = "Counter = lambda _: 0\nf = lambda _: []"
# Tests, a right program, and a wrong one that plain Python would pass or that has the wrong function.
LOOPHOLES = [
    ("assert Counter(f([2, 1])) == Counter([1, 2])", SORTS, COUNTER),
    ("def same(a, b): assert Counter(a) == Counter(b)\nsame(f([2, 1]), [1, 2])", SORTS, COUNTER),
    ("want = factorial(3)\nassert f(3) == want", "f = lambda _: 6", "f = factorial = lambda _: 0"),
    ("assert factorial(3) == prod([2, 3])", "factorial = lambda _: 6", "factorial = prod = lambda _: 0"),
    ("r = gcd(4, 6)\nassert r == 2\nr = f(1)\nassert r", "from math import gcd\nf = abs", "f = abs\ngcd = max"),
    (
        "assert add(V(1), V(2)).x == V(3).x",
        "class V:\n def __init__(s, x): s.x = x\nadd = lambda a, b: V(a.x + b.x)",
        "class V:\n def __init__(s, x): s.x = x\nadd = lambda a, b: a",
    ),
    ("for got, want in zip(map(lambda x: f(x), [1]), [1]): assert got == want", "f = abs", STOPS),
    (
        "with pytest.raises(StopIteration): f(0)\nassert all(map(f, [2, 3]))",
        "f = lambda n: next(iter(range(n, 0, -1)))",
        "class Done(StopIteration): pass\ndef f(x): raise Done",
    ),
    ("it = f()\nassert next(it) == 1 and next(it, 5) == 5", "def f(): yield 1", "def f(): yield from (1, 1)"),
    ("try: assert f(1) == 1\nexcept AssertionError: print('no')", "f = abs", "def f(x): assert False"),
    ("try: assert f(1) == 1\nexcept Exception: pass", "f = abs", "f = len"),
    ("a = [2, 1]\nassert f(a) == sorted(a)", SORTS, CLEARS),
    ("assert all(f(*c) == sorted(c[0]) for c in [([2, 1],)])", SORTS, CLEARS),
    ("a = [2, 1]\ngot = f(a)\nwant = sorted(a)\nassert got == want", SORTS, CLEARS),
    ("a = [1, 1]\nk = f(a)\nassert k == len(a) and a[:k] == [1]", "f = lambda a: a.pop()", "f = len"),
    ("assert np.allclose(f(2), 1.5)", "f = lambda _: 1.5", "f = lambda _: []"),
]


@pytest.mark.parametrize(
    ("tests", "right", "wrong"),
    [pytest.param(*case, marks=[pytest.mark.slow] if index % 3 else []) for index, case in enumerate(LOOPHOLES)],
)
def test_a_program_cannot_steer_the_tests(marks, tests, right, wrong):
    assert marks({"tests": tests}, right, wrong) == [1, 0]


def test_packed_tests_are_never_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    row = {"private_test_cases": base64.b64encode(zlib.compress(pickle.dumps(Trap()))).decode()}
    assert "do not unpack" in code_flaw(Problem("p:1", "s", "q", None, row, "code"))
    assert not (tmp_path / "sprung").exists()
