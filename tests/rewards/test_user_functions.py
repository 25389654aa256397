import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from moerl.config.user_code import file_of
from moerl.errors import InputError
from moerl.isolation.pool import WorkerPool
from moerl.objectives.policy import UserLoss
from tests.support.jobs import assert_all_end
from tests.support.scripted import first_output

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
    assert [graded.correctness for graded in grades] == [1, 0]


@pytest.mark.parametrize(
    "signature",
    [
        "def f(solution_str): return one(solution_str)",
        "async def f(solution_str): return one(solution_str)",
        "def f(completions): return [one(text) for text in completions]",
        "async def f(completions): return [one(text) for text in completions]",
        "async def g(text): return one(text)\nf = lambda solution_str: g(solution_str)",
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
    for graded, cause in zip(faults, causes.values(), strict=True):
        assert (
            (graded.correctness, graded.reward) == (None, None)
            and "failed on p:1" in graded.fault
            and cause in graded.fault
        )


@pytest.mark.integration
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
    assert [graded.correctness for graded in grades] == [1 if text == "18" else None for text in responses]
    assert "more than 2 seconds" in grades[300].fault and "status -11" in grades[601].fault
    child = int((tmp_path / "child").read_text())
    assert_all_end([process for process in psutil.process_iter() if process.pid == child])


def test_files_with_relative_imports_and_modules_load(grade, shared_file, tmp_path, monkeypatch):
    # A copy, since importing leaves bytecode beside it.
    folder = shutil.copytree(shared_file("cases/reward_relative_import"), tmp_path / "cases/reward_relative_import")
    assert [graded.reward for graded in grade(f"{folder}/reward.py:compute_score", ["7", "8"], "7")] == [1, 0]
    for name, code in {
        "my.code/__init__.py": "raise ImportError('what it needs is not installed')",
        "my.code/common.py": "RIGHT = '7'",
        "my.code/light/__init__.py": "from .inner import f\nBONUS = 2",
        "my.code/light/inner.py": "from .. import common\ndef f(solution_str): return solution_str == common.RIGHT",
        "my.code/light/bonus-reward.py": "from . import BONUS\ndef f(solution_str): return BONUS",
        "spaces/without/init.py": "from ..near import f",
        "spaces/near.py": "def f(solution_str): return 3",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(folder.parent)
    expected = {
        "my.code/light/inner.py:f": 1,
        "my.code/light/bonus-reward.py:f": 2,
        "my.code/light/__init__.py:f": 1,
        "spaces/without/init.py:f": 3,
        "spaces.without.init:f": 3,
        "reward_relative_import.reward:compute_score": 1,
    }
    with WorkerPool(1, seconds=60) as workers:
        assert {name: grade(name, ["7"], "7", workers=workers)[0].reward for name in expected} == expected
    assert file_of("spaces.without.init:f") == tmp_path / "spaces/without/init.py"


def test_environments_and_losses_load_in_the_same_ways(tmp_path, monkeypatch, tiny_model):
    (tmp_path / "my_task").mkdir()
    (tmp_path / "my_task/parts.py").write_text("step = lambda reply: reply * 2\nloss = lambda logprobs: -logprobs")
    (tmp_path / "my_task/main.py").write_text("from .parts import loss, step")
    monkeypatch.syspath_prepend(tmp_path)
    for place in ("my_task.main", tmp_path / "my_task/main.py"):
        with WorkerPool(1, seconds=60) as workers:
            assert first_output(tiny_model(), tmp_path, workers, "a", name=f"{place}:step") == "aa"
        loss = UserLoss(f"{place}:loss")
        loss.dry_run()
        assert loss.code == tmp_path / "my_task/main.py"


SLIME = """
async def f(args, sample, **kwargs):
    from slime.utils.types import Sample
    assert isinstance(sample, Sample) and sample.status is Sample.Status.COMPLETED and args.custom_rm_path is None
    assert sample.metadata == {"rm_type": "math"} and sample.tokens[-sample.response_length :] == list(b"yes")
    sample.metadata["seen"] = True
    return {"score": sample.prompt + sample.response == "q\\nyes", "pred": "yes"}
"""


@pytest.mark.parametrize("is_installed", [False, True])
def test_slimes_rewards_get_a_sample_of_slimes_class(grade, user_file, tmp_path, is_installed):
    if is_installed:
        (tmp_path / "slime/utils").mkdir(parents=True)
        (tmp_path / "slime/utils/types.py").write_text(
            "import enum, types\nclass Sample(types.SimpleNamespace): Status = enum.Enum('S', 'COMPLETED TRUNCATED')"
        )
    function = user_file(SLIME + f"import slime.utils.types as t\nassert hasattr(t, 'enum') == {is_installed}")
    with WorkerPool(1, seconds=60) as workers:
        grades = grade(function, ["yes"] * 2, prompt=CHAT, row={"metadata": '{"rm_type": "math"}'}, workers=workers)
    assert [graded.fault or graded.reward for graded in grades] == [1, 1]


def test_a_results_other_numbers_are_kept_and_acc_opens_the_gate(grade, user_file):
    function = user_file("""
import numpy as np
def f(solution_str):
    is_right = np.bool_(solution_str == "yes")
    return {"score": 0.8 if is_right else 1.0, "acc": is_right, "pred": "7", "odd": np.ones(2), "big": 10**400, "n": 3}
""")
    right, wrong = grade(function, ["yes", "no"], reward={"auxiliary": {"mine": {"function": function, "weight": 1}}})
    assert right.extras == {"acc": 1, "n": 3, "mine/acc": 1, "mine/n": 3}
    assert [(graded.accuracy, graded.reward) for graded in (right, wrong)] == [(1, 1.6), (0, 1)]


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


@pytest.mark.parametrize(
    ("name", "message"),
    [("maths", "Use math, exact"), ("absent.py:f", "no Python file"), ("json.absent:f", "no module json.absent")],
)
def test_an_unknown_reward_is_refused(grade, name, message):
    with pytest.raises(InputError, match=message):
        grade(name, ["a"])
