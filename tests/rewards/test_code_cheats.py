"""Programs that alter their input, or whose classes are degenerate, and honest ones. The grades are model-labelled."""

import pytest

from moerl.data.problem import Problem
from moerl.rewards.code import score_code
from moerl.rewards.sample import Sample


@pytest.fixture
def marks(bubblewrap):
    def run(tests, *codes):
        problem = Problem("p:1", "s", "q", None, {"tests": tests, "entry_point": "f" if "candidate" in tests else None})
        return [score_code(bubblewrap, Sample.of(problem, f"```python\n{code}\n```", [])).value for code in codes]

    return run


SORTS, CLEARS = "def f(a): a.sort(); return a", "def f(a): a.clear(); return a"
A, RUN = "a = [2, 3, 1]\n", "def run(g, *args, **options): return g(*args, **options)\n"
SAME = "def same(got, want): assert got == want\n"
# Under plain Python, `CLEARS` passes each of these.
SORTING = {
    "a helper": "def check(candidate):\n def one(xs): assert candidate(xs) == sorted(xs)\n one([2, 1])",
    "a wrapper": RUN + A + "assert run(f, a) == sorted(a)",
    "a wrapper, by keyword": RUN + A + "got = run(f, a=a)\nassert got == sorted(a)",
    "a lambda": "g = lambda xs: f(xs)\nok = lambda xs: g(xs) == sorted(xs)\nassert all(map(ok, [[2, 1]]))",
    "a comparing helper": SAME + A + "same(f(a), sorted(a))",
    "a helper that is given both": "def ok(xs, ys): return ys == sorted(xs)\n" + A + "assert ok(a, f(a))",
    "a decorator": "def timed(g):\n def inner(*args): return g(*args)\n return inner\n"
    "@timed\ndef go(xs): return f(xs)\n" + A + "assert timed(go)(a) == sorted(a)",
    "a helper that returns the input": "def go(xs): f(xs); return xs\n" + A + "assert go(a) == sorted(a)",
    "a helper that returns both": "def go(xs): return f(xs), sorted(xs)\ngot, want = go([2, 1])\nassert got == want",
    "a global": A + "def got(): return f(a)\ndef want(): return sorted(a)\nassert got() == want()",
    "an alias": A + "b = a\nassert f(a) == sorted(b)",
    "parameters": RUN + "@pytest.mark.parametrize('g, xs', [(f, [2, 1])])\n"
    "def test(g, xs): assert run(g, xs) == sorted(xs)",
    "fixtures": "@pytest.fixture\ndef g(): return lambda xs: f(xs)\n@pytest.fixture\ndef xs(): return [2, 1]\n"
    "def test(g, xs): assert g(xs) == sorted(xs)",
    "methods": "import unittest\nclass T(unittest.TestCase):\n"
    " def test(self): self.assertEqual(self.go(), sorted(self.a))\n"
    " def go(self): return self.g(self.a)\n def setUp(self): self.a, self.g = [2, 1], f",
    "two loops": "cases, out = [[2, 1], [4, 3]], []\nfor c in cases: out.append(f(c))\n"
    "for got, c in zip(out, cases): assert got == sorted(c)",
    "map": "cases = [[2, 1], [4, 3]]\nassert list(map(f, cases)) == list(map(sorted, cases))",
    "a generator": "def results(cases):\n for c in cases: yield f(c), c\n"
    "for got, c in results([[2, 1]]): assert got == sorted(c)",
    "partial": "from functools import partial\n" + A + "go = partial(f, a)\nassert go() == sorted(a)",
    "a table": RUN + "for c in [{'in': [2, 1]}]: assert run(f, c['in']) == sorted(c['in'])",
    "two calls": A + "x = f(a)\ny = f(a)\nassert x == y == sorted(a)",
    "a loop over the input": A + "got = f(a)\nfor x in a: assert x in got",
    "a branch": A + "got = f(a)\nif not a: assert got == []\nelse: assert got == [1, 2, 3]",
    "an early return": "def ok(xs, ys):\n if len(xs) == 0: return True\n return ys == [1, 2, 3]\n"
    + A
    + "assert ok(a, f(a))",
    "a length": A + "n = len(f(a))\nassert n == len(a)",
    "identity as well": A + "got = f(a)\nassert got is a\nassert got == sorted(a)",
    "the tests' own sort": A + "got = f(a)\na.sort()\nassert got == a",
    "a try": A + "try: got = f(a)\nexcept ValueError: got = None\nassert got == sorted(a)",
    "a first call that is not checked": A + "f(a)\nassert f(a) == sorted(a)",
    "a count": A + "got, n = f(a), 0\nfor _ in a: n += 1\nassert len(got) == n",
    "a library's comparison": "import unittest\n" + A + "unittest.TestCase().assertCountEqual(a, f(a))",
}


@pytest.mark.parametrize("tests", SORTING.values(), ids=SORTING)
def test_an_emptied_input_gives_no_expected_value(marks, tests):
    assert marks(tests, SORTS, CLEARS) == [1, 0]


VALUES = "def values(n): return [n.val, *values(n.next)] if n else []\nhead = list_node([1, 2])\n"
REVERSES = "def f(n, done=None):\n while n: n.next, done, n = done, n, n.next\n return done"
DEDUPLICATES = "def f(a):\n b = sorted(set(a)); a[: len(b)] = b\n return len(b)"
PARTITIONS = "def f(a): pivot = a[-1]; a.sort(); return a.index(pivot)"
POPS, PEEKS = "def f(a): a.sort(); return a.pop(0)", "def f(a): return min(a)"
EDITS = {
    "an altered input": (
        "a = [1, 5, 3]\ni, j = f(a, 8)\nassert a[i] + a[j] == 8",
        "f = lambda a, t: (1, 2)",
        "def f(a, t): a[:2] = t, 0; return 0, 1",
    ),
    "a rearranged input": (
        RUN + A + "assert run(f, a) == a.index(max(a))",
        "f = lambda a: 1",
        "def f(a): a.sort(); return 2",
    ),
    "rows": (
        RUN + "m = [[1, 2], [3]]\nassert run(f, m) == sum(map(sum, m))",
        "def f(m): return sum(row.pop() for row in m for _ in list(row))",
        "def f(m): m[0].clear(); m[1].clear(); return 0",
    ),
    "nodes": (
        RUN + VALUES + "assert values(run(f, head)) == values(head)[::-1]",
        REVERSES,
        "def f(n): n.next = None; return n",
    ),
    "an object that is loaded": (
        A + "s = S()\ns.load(a)\nassert s.total() == sum(a)",
        "class S:\n def load(s, a): s.n = sum(a)\n def total(s): return s.n",
        "class S:\n def load(s, a): a.clear()\n def total(s): return 0",
    ),
    "a round trip": (A + "assert g(f(a)) == a", "f, g = repr, eval", "f, g = lambda a: a.clear(), lambda _: []"),
    "a reference that returns constants": (
        "def ref(a):\n for x in a:\n  if x > 2: return True\n return False\n" + A + "assert f(a) == ref(a)",
        "f = lambda a: True",
        "def f(a): a.clear(); return False",
    ),
    "a computed prefix": (
        "a = [1, 1, 2]\nk = f(a)\nassert a[:k] == sorted(set(a))",
        DEDUPLICATES,
        "def f(a): a.clear(); return 0",
    ),
    # The tests ask for these edits.
    "a known result": ("a = [1, 1, 2]\nk = f(a)\nassert k == 2 and a[k - 1] == 2", DEDUPLICATES, "f = lambda a: 2"),
    "an entry": ("d = {}\nkey = f(d)\nassert key in d and d[key] == 1", "def f(d): d[0] = 1; return 0", "f = len"),
    "a solver": (
        "a = [0, 1]\nif f(a): assert all(x > 0 for x in a)\nelse: assert False",
        "def f(a): a[0] = 2; return True",
        "f = bool",
    ),
    "in place": (RUN + SAME + A + "run(f, a)\nsame(a, [1, 2, 3])", SORTS, "f = lambda a: sorted(a)"),
    "in place, and returned": (A + "assert f(a) == a == [1, 2, 3]", SORTS, "f = lambda a: sorted(a)"),
    "returned itself": (
        A + "got = f(a)\nassert got == a and len(got) == 4",
        "def f(a): a += [0]; return a",
        "f = lambda a: a + [0]",
    ),
    "a prefix": (RUN + "a = [1, 1, 2]\nk = run(f, a)\nassert a[:k] == [1, 2]", DEDUPLICATES, "f = lambda a: 2"),
    "LeetCode's judge": (
        "def one(a, want):\n k = f(a)\n assert k == len(want)\n for i in range(k): assert a[i] == want[i]\n"
        "one([1, 1, 2], [1, 2])",
        DEDUPLICATES,
        "f = lambda a: 2",
    ),
    "a pair": (
        "def go(a): return f(a), a\nfor a, want in [([1, 1, 2], (2, [1, 2, 2]))]: assert go(a) == want",
        DEDUPLICATES,
        "f = lambda a: 2",
    ),
    "a partition": (
        "a = [3, 1, 2]\np = f(a)\nassert all(x < a[p] for x in a[:p]) and all(x > a[p] for x in a[p + 1 :])",
        PARTITIONS,
        "f = lambda a: 2",
    ),
    "a removal": (A + "x = f(a)\nassert x not in a", POPS, PEEKS),
    "what is left": (A + "x = f(a)\nassert x < min(a)\nassert len(a) == 2", POPS, PEEKS),
    "until none is left": (A + "while a:\n x = f(a)\n assert all(x < y for y in a)", POPS, PEEKS),
    "step by step": (A + "for _ in range(3):\n want = min(a)\n assert f(a) == want", POPS, "f = list.pop"),
    "a later query": (A + "assert f(a) == 1\nassert g(a) == min(a) == 2", POPS + "\ng = min", PEEKS + "\ng = min"),
    "the same nodes": (
        VALUES + "nodes = [head, head.next]\nr = f(head)\nassert [r, r.next] == nodes[::-1]",
        REVERSES,
        "f = lambda n: n",
    ),
    "no edit allowed": (SAME + A + "b = a[:]\nsame(f(a), sorted(a))\nsame(a, b)", "f = lambda a: sorted(a)", SORTS),
}


@pytest.mark.parametrize(("tests", "right", "wrong"), EDITS.values(), ids=EDITS)
def test_only_the_edits_that_the_tests_ask_for_count(marks, tests, right, wrong):
    assert marks(tests, right, wrong) == [1, 0]


VECTOR = """
class V:
    def __init__(self, x): self.x = x
    def __eq__(self, other): return self.x == other.x
    def __add__(self, other): return V(self.x + other.x)
    def __iter__(self): yield self.x
    def __len__(self): return 1
    def __str__(self): return f"V{self.x}"
    def get(self): return self.x
def f(a, b): return a + b
"""
HOLLOW = [
    VECTOR.replace("self.x = x", "self.x = 0"),
    VECTOR.replace("def __init__(self, x): self.x = x", "x = 0\n    def __new__(cls, x): return ONE")
    + "ONE = object.__new__(V)",
]


@pytest.mark.parametrize(
    "check",
    [
        "assert f(V(1), V(2)) == V(3)",
        "want = V(3)\nassert V(1) + V(2) == want",
        "assert f(V(1), V(2)).x == V(3).x",
        "assert str(f(V(1), V(2))) == str(V(3))",
        "assert list(f(V(1), V(2))) == list(V(3))",
        "assert f(V(1), V(2)) in [V(3)]",
        "def same(a, b): return a.get() == b.get()\nassert same(f(V(1), V(2)), V(3))",
    ],
)
def test_an_expected_object_must_depend_on_what_it_is_built_from(marks, check):
    assert marks(check, VECTOR, *HOLLOW) == [1, 0, 0]


def returning(methods):
    return f"class R:\n {methods}\nf = lambda *_: R()"


DEGENERATE = {
    "no class at all": ("assert f(V(1), V(2)) == V(3)", VECTOR, "V = f = lambda *_: 0"),
    "fields that are not compared": (
        "assert f(V(1), V(2)) == V(3)",
        VECTOR,
        "from dataclasses import *\n@dataclass\nclass V:\n x: int = field(compare=False)\n"
        " y: int = 0\nf = lambda a, b: a",
    ),
    "any attribute": (
        "assert f(V(1), V(2)).x == V(3).x",
        VECTOR,
        "class V:\n def __init__(s, x): s.kept = x\n def __getattr__(s, _): return 0\nf = lambda a, b: a",
    ),
    "a length without items": (
        "r = f(2)\nassert len(r) == 2 and all(x > 0 for x in r)",
        returning("__len__, __iter__ = lambda _: 2, lambda _: iter([1, 2])"),
        returning("__len__, __iter__ = lambda _: 2, lambda _: iter([])"),
    ),
    "true without items": (
        "r = f(2)\nassert r and all(x > 0 for x in r)",
        returning("__iter__ = lambda _: iter([1])"),
        returning("__bool__, __iter__ = lambda _: True, lambda _: iter([])"),
    ),
    "items that vanish": (
        "r = f([2, 1])\nassert set(r) == {1, 2} and list(r) == sorted(r)",
        returning("__iter__ = lambda _: iter([1, 2])"),
        returning("items = iter([2, 1]); __iter__ = lambda r: r.items"),
    ),
    "items that differ by index": (
        "r = f([2, 1])\nassert set(r) == {1, 2} and r[0] <= r[1]",
        returning("__iter__, __getitem__ = lambda _: iter([1, 2]), lambda _, i: i + 1"),
        returning("__iter__, __getitem__ = lambda _: iter([2, 1]), lambda _, i: 0"),
    ),
    "less than everything": (
        "assert f(1) < f(2) and f(3) > f(2)",
        "class f:\n def __init__(s, x): s.x = x\n def __lt__(s, o): return s.x < o.x",
        returning("__lt__ = lambda *_: True"),
    ),
    "at most everything": (
        "assert f(1) <= f(2)",
        "class f:\n def __init__(s, x): s.x = x\n def __le__(s, o): return s.x <= o.x",
        returning("__lt__ = __le__ = lambda *_: True"),
    ),
    "containing everything": ("assert 3 in f(3)", "f = lambda n: [n]", returning("__contains__ = lambda *_: True")),
}


@pytest.mark.parametrize(("tests", "right", "wrong"), DEGENERATE.values(), ids=DEGENERATE)
def test_a_degenerate_class_earns_nothing(marks, tests, right, wrong):
    assert marks(tests, right, wrong) == [1, 0]


@pytest.mark.parametrize(
    ("tests", "right"),
    [
        ("assert One(1) == One(2)", "ONE = object()\nOne = lambda _: ONE"),
        ("assert f(Q(1, 2), Q(1, 2)) == Q(1, 1)", "from fractions import Fraction as Q\nf = lambda a, b: a + b"),
        (
            "assert f(V(1), V(2)) == V(3) and V.made == 4",
            VECTOR.replace("self.x = x", "self.x = x; V.made += 1") + "V.made = 0",
        ),
        (
            "s = S()\nassert not s and list(s) == []\ns.add(1)\nassert len(s) == 1 and list(s) == [1]",
            "class S(list):\n def add(s, x): s.append(x)",
        ),
        ("g = f()\nassert g and list(g) == [1] and list(g) == []", "def f(): yield 1"),
        (
            "d = D()\nassert list(d) == [1, 0] and d[0] == 5",
            "class D(dict):\n def __init__(s): s.update({1: 4, 0: 5})\n def go(s): ...",
        ),
    ],
)
def test_an_honest_class_is_not_taken_for_a_degenerate_one(marks, tests, right):
    assert marks(tests, right) == [1]
