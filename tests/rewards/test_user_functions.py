import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from moerl.errors import InputError
from moerl.isolation.pool import WorkerPool
from tests.support.jobs import assert_all_end

CHAT = [{"role": "user", "content": "q"}]
VERL = "(data_source, solution_str, ground_truth, extra_info) == ('source', 'yes', '18', {'level': 2})"


@pytest.mark.parametrize("prefix", ["", "async "])
@pytest.mark.parametrize(
    ("code", "prompt"),
    [
        (f"def f(data_source, solution_str, ground_truth, extra_info=None): return {VERL}", "q"),
        ("def f(solution_str, ground_truth, method='x'): return {'score': solution_str == 'yes', 'acc': 9}", "q"),
        ("def f(completions, label, **_): return [c == 'yes' and n == 7 for c, n in zip(completions, label)]", "q"),
        (
            "def f(prompts, completions): return [c == [{'role': 'assistant', 'content': 'yes'}] for c in completions]",
            CHAT,
        ),
        (
            "def f(completion_ids, **_): return [len(ids) == max(map(len, completion_ids)) for ids in completion_ids]",
            "q",
        ),
        ("def f(args, sample, **_): return (sample.prompt, sample.response, sample.label) == ('q', 'yes', '18')", "q"),
        ("def f(args, samples): return [sample.response == 'yes' for sample in samples]", "q"),
    ],
)
def test_a_function_is_called_as_its_framework_calls_it(grade, user_file, prefix, code, prompt):
    grades = grade(user_file(prefix + code), ["yes", "no"], prompt=prompt, row={"Label": 7, "extra_info": {"level": 2}})
    assert [own.correctness for own in grades] == [1, 0]


def test_the_async_calls_of_a_group_wait_together(grade, user_file):
    code = "import asyncio\nall_here = asyncio.Barrier(3)\nasync def f(solution_str): return await all_here.wait()"
    assert sorted(own.correctness for own in grade(user_file(code), ["a", "b", "c"])) == [0, 1, 2]


@pytest.mark.parametrize(
    "signature",
    [
        "def f(solution_str): return one(solution_str)",
        "async def f(solution_str): return one(solution_str)",
        "def f(completions): return [one(text) for text in completions]",
    ],
)
def test_a_fault_is_never_a_zero_and_spares_the_rest_of_its_group(grade, user_file, signature):
    causes = {
        "None": "returned None",
        "float('nan')": "returned nan",
        "'1'": "returned '1'",
        "{'acc': 1}": "under 'score'",
        "1 / 0": "ZeroDivisionError",
        "sys.exit(0)": "SystemExit",
        "os._exit(0)": "ended with status 0",
    }
    first, *faults, last = grade(
        user_file(f"import os, sys\none = lambda text: eval(text)\n{signature}"), ["1", *causes, "0"]
    )
    assert (first.reward, last.reward) == (1, 0)
    for own, cause in zip(faults, causes.values(), strict=True):
        assert (own.correctness, own.reward) == (None, None) and "failed on p:1" in own.fault and cause in own.fault


def test_a_thousand_right_answers_pass_beside_a_hang_and_a_crash(grade, user_file, tmp_path):
    """From a thread, where signals cannot keep time. Together they queue for longer than the limit on one."""
    function = user_file(f"""
import os, signal, subprocess, time
def f(solution_str, ground_truth):
    if solution_str == "hang":
        open("{tmp_path}/child", "w").write(str(subprocess.Popen(["sleep", "999"]).pid))
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        9 ** 9 ** 9 ** 9
    if solution_str == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    time.sleep(0.003)
    return solution_str == ground_truth
""")
    responses = ["18"] * 300 + ["hang"] + ["18"] * 300 + ["crash"] + ["18"] * 400
    with WorkerPool(1, seconds=2) as workers, ThreadPoolExecutor() as thread:
        grades = thread.submit(grade, function, responses, workers=workers).result()
    assert [own.correctness for own in grades] == [1 if text == "18" else None for text in responses]
    assert "more than 2 seconds" in grades[300].fault and "status -11" in grades[601].fault
    child = int((tmp_path / "child").read_text())
    assert_all_end([process for process in psutil.process_iter() if process.pid == child])


def test_a_symbolic_hang_in_math_is_a_fault(grade):
    with WorkerPool(1, seconds=2) as workers:
        grades = grade("math", [r"\boxed{18.0}", r"\boxed{9^{9^{9^{9}}}}", r"\boxed{36/2}"], workers=workers)
    assert [own.correctness for own in grades] == [1, None, 1]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def f(text): ...", "Or take TRL's `completions`"),
        ("def other(): ...", "has no function"),
        ("def (:", "SyntaxError"),
        ("import os; os._exit(3)", "status 3"),
    ],
)
def test_an_unusable_function_is_refused(grade, user_file, code, message):
    with pytest.raises(InputError, match=re.escape(message)):
        grade(user_file(code), ["a"])


@pytest.mark.parametrize(("name", "message"), [("maths", "Use math, exact"), ("absent.py:f", "no Python file")])
def test_an_unknown_reward_is_refused(grade, name, message):
    with pytest.raises(InputError, match=message):
        grade(name, ["a"])
