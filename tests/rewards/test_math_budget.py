"""An answer that is too costly to grade is wrong, and a busy machine changes no verdict."""

import os
import signal
import time

import pytest

from moerl.isolation.pool import Budget, OverBudget, WorkerPool
from moerl.isolation.process import Fault

pytestmark = pytest.mark.integration

_BUDGET = Budget(cpu_seconds=0.3, memory_mib=64)


def spin():
    return pow(3, 10**9)


def hoard():
    return len(bytearray(2**28))


def starve():
    """Waiting, as a process does on a busy machine, for longer than both its budget and the pool's timeout."""
    time.sleep(1.5)
    return "done"


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def within_budget(function):
    try:
        return _BUDGET.call(function)
    except OverBudget:
        return "over"


def service():
    return within_budget


def test_only_the_calls_own_costs_count_against_it():
    with WorkerPool(1, seconds=1) as pool:
        *results, ended, after = pool.submit(service, [spin, hoard, starve, terminate, int]).result()
    assert results == ["over", "over", "done"] and after == 0
    assert ended == Fault("its process ended with status -15")


def test_towers_and_other_stalls_are_wrong_answers(grade):
    stalls = [
        "9^{9^{9^{9}}}",
        "(10^{10})!",
        r"\binom{10^{9}}{10^{8}}",
        "e^{e^{e^{e^{9}}}}",
        "(x+1)^{99999999}",
        "1e9999999999",
    ]
    grades = grade("math", [rf"\boxed{{{answer}}}" for answer in [*stalls, "36/2"]])
    assert [result.correctness for result in grades] == [0] * len(stalls) + [1]


def test_an_answer_that_uses_up_the_budget_is_wrong_under_a_shorter_timeout(grade):
    """To take a root, sympy looks for square factors."""
    with WorkerPool(1, seconds=1) as workers:
        grades = grade("math", [r"\boxed{\sqrt{10^{40000}+7}}", r"\boxed{36/2}"], workers=workers)
    assert [(result.correctness, result.fault) for result in grades] == [(0, None), (1, None)]
