import re
import sys

import pytest

from moerl.config.task import Source
from moerl.data.readers import read_problems
from moerl.errors import InputError


def splits(path, **options):
    return [list(read_problems(Source(path=path, options=options), held_out)) for held_out in (False, True)]


def test_addition_is_correct_and_holds_out_both_orders_of_a_sum():
    train, held_out = splits("builtin:addition")
    assert len(train) + len(held_out) == 90 * 90 == len({problem.prompt for problem in train + held_out})
    assert all(sum(map(int, p.prompt[:-1].split("+"))) == int(p.answer) for p in train + held_out)
    seen, unseen = ({frozenset(p.prompt[:-1].split("+")) for p in split} for split in (train, held_out))
    assert not seen & unseen


@pytest.mark.parametrize(
    "path", ["builtin:arithmetic", "builtin:countdown", "builtin:decimals", "builtin:lookup", "gym:leg_counting"]
)
def test_no_size_puts_a_problem_on_both_sides(path):
    (train, _), (fewer, held_out) = splits(path, size=300), splits(path, size=40)
    assert len({problem.prompt for problem in train + held_out}) == 340 and train[:40] == fewer


@pytest.mark.parametrize("task", ["list_functions", "ransom_note"])  # the global generator, and a set of strings
def test_a_gym_task_gives_every_process_the_same_problems(monkeypatch, task):
    drawn = []
    for hash_seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", hash_seed)
        drawn.append(list(read_problems(Source(path=f"gym:{task}", options={"size": 100}), False)))
    assert drawn[0] == drawn[1]


def test_arithmetic_and_countdown_have_the_answers_that_python_gives():
    for problem in splits("builtin:arithmetic", size=200, numbers=4)[0]:
        assert eval(re.search(r"What is (.*)\?", problem.prompt)[1]) == int(problem.answer)
    for problem in splits("builtin:countdown", size=200)[0]:
        expression = problem.gold_response.removeprefix("\\boxed{")[:-1]
        assert eval(expression) == int(problem.answer)
        assert sorted(map(int, re.findall(r"\d+", expression))) == problem.row["nums"]


def test_the_largest_decimal_is_the_answer_and_is_alone():
    train, held_out = splits("builtin:decimals", size=300)
    places = set()
    for problem in train + held_out:
        values = list(map(float, re.findall(r"\d+\.\d+", problem.prompt)))
        assert len(set(values)) == 5 and max(values) == float(problem.answer)
        places.add(values.index(max(values)))
    assert len(places) == 5


def test_a_small_task_gives_all_that_it_has():
    train, held_out = splits("builtin:arithmetic", numbers=2, largest=5)
    assert len(train) + len(held_out) == 5 * 5 * 3


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("builtin:countdown", {"number": 3}, "Its options are ['size', 'numbers', 'largest']"),
        ("builtin:arithmetic", {"size": "many"}, "option size"),
        ("gym:nothing", {}, "not registered"),
        ("gym:leg_counting", {"tails": 1}, "tails"),
    ],
)
def test_a_bad_task_is_explained(path, options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        splits(path, **options)


def test_the_missing_gym_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "reasoning_gym", None)
    with pytest.raises(InputError, match="`gym` extra"):
        splits("gym:leg_counting")
