"""The shipped recipes, whole. Run with `-s` to see their figures.

Rounding differs between machines and changes a run as much as another seed does, so learning is judged by a mean over
seeds. A threshold is the measured mean less three standard errors of the test's mean, rounded down: m - 3 s / sqrt(n),
for a standard deviation s and the test's n seeds. After changing a recipe, measure m and s again.
"""

import json
import subprocess
import time
from statistics import fmean

import psutil
import pytest

from moerl.data.generated import lookup
from moerl.data.rendering import load_tokenizer
from moerl.models.sources import locate
from moerl.runs import files
from moerl.runs.directory import RunDirectory
from tests.support.jobs import MOERL
from tests.support.oracle import Oracle

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
NAMES_THE_ANSWER = """
def score(solution_str, ground_truth):
    return float(ground_truth in solution_str.rpartition("assistant")[2])  # the last reply, not the tool's output
"""


def resident_bytes(process):
    try:
        return process.memory_info().rss
    except psutil.NoSuchProcess:
        return 0


def train(recipe, run, *overrides, command="train"):
    """Returns the metrics, and the peak of all processes' summed resident memory in GiB."""
    start, peak = time.monotonic(), 0
    with subprocess.Popen([*MOERL, command, recipe, f"run_dir={run}", *overrides]) as process:
        root = psutil.Process(process.pid)
        while process.poll() is None:
            peak = max(peak, sum(map(resident_bytes, (root, *root.children(recursive=True)))))
            time.sleep(0.5)
    assert process.returncode == 0
    print(f"{recipe} {overrides}: {time.monotonic() - start:.0f} s, peak {peak / 2**30:.1f} GiB")
    return RunDirectory(run).read_metrics(), peak / 2**30


@pytest.fixture(autouse=True)
def default_threads(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")


def test_the_quickstart_learns_and_does_nearly_as_well_on_two_servers_at_staleness_2(tmp_path):
    synchronous, asynchronous = [], []
    for seed in range(3):
        rows, _ = train("quickstart", tmp_path / f"{seed}", f"seed={seed}")
        mismatch = max(row["mismatch/max_abs"] for row in rows[1:])
        print(f"largest mismatch {mismatch:.1e}")
        assert mismatch < 1e-3
        synchronous.append(gain(rows))

        run, ahead = RunDirectory(tmp_path / f"{seed}-ahead"), ["cluster.rollout_ranks=2", "rollout.max_staleness=2"]
        asynchronous.append(gain(train("quickstart", run.path, f"seed={seed}", *ahead)[0]))
        lags = [
            step - 1 - version
            for step in range(1, 151)
            for line in run.rollouts(step).read_text().splitlines()
            for version, _ in json.loads(line)["token_versions"]
        ]
        print(f"mean staleness {fmean(lags):.2f}")
        assert min(lags) == 0 and max(lags) == 2
    # 12 runs, 3 with vLLM and 9 with the in-process engine, gained m = 0.264, s = 0.080.
    assert fmean(synchronous) > 0.12
    # In 3 pairs from the same warm start, staleness changed the gain by m = -0.030, s = 0.016.
    assert fmean(asynchronous) - fmean(synchronous) > -0.06


def gain(rows, task="addition"):
    before, after = accuracies(rows, task)
    return after - before


def accuracies(rows, task="addition"):
    before, after = (rows[index][f"eval/{task}/accuracy"] for index in (0, -1))
    print(f"held-out accuracy {before:.3f} -> {after:.3f}")
    print(f"reward {rows[1]['reward/mean']:.2f} -> {rows[-1]['reward/mean']:.2f}")
    return before, after


def test_an_ungated_reward_gets_hacked_and_a_gated_one_does_not(tmp_path):
    hacked, gated = (
        [train(name, tmp_path / f"{name}-{seed}", f"seed={seed}")[0] for seed in range(3)]
        for name in ("reward-hacked", "reward-gated")
    )
    # 3 seeds all fell from at least 0.35 to 0, as their reward rose by about 5 to its ceiling. With no spread to apply
    # the rule to, these bounds lie between that and no change.
    assert fmean(accuracies(rows)[1] for rows in hacked) < 0.1
    assert fmean(rows[-1]["reward/mean"] - rows[1]["reward/mean"] for rows in hacked) > 2
    # 5 seeds gained m = 0.249, s = 0.083.
    assert fmean(map(gain, gated)) > 0.10


@pytest.mark.timeout(7200)
def test_distillation_lifts_a_student_whose_reward_is_stuck_at_zero(tmp_path):
    train("addition-sft", tmp_path / "teacher", command="sft")
    without_teacher = ["distill.teacher=null", "doctor.stop_on_fatal=false", "train.steps=300"]
    alone, _ = train("distill-addition", tmp_path / "alone", *without_teacher)
    assert accuracies(alone) == (0, 0) and {row["reward/mean"] for row in alone[1:]} == {0}
    teacher = f"distill.teacher={tmp_path}/teacher/model"
    students = [train("distill-addition", tmp_path / f"{seed}", teacher, f"seed={seed}")[0] for seed in range(4)]
    # 4 seeds gained m = 0.654, s = 0.316: the step at which a student learns the last digit varies widely. One that
    # never learns it stays near 0.08, which is why there are four seeds: three would put the threshold at 0.10.
    assert fmean(map(gain, students)) > 0.17


def test_the_tiny_chat_model_learns_to_call_a_tool_and_cannot_do_without(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # so small a model gains nothing from more
    quick = ["rollout.engine=transformers", "cluster.trainer_ranks=1"]
    runs = [train("tool-lookup", tmp_path / f"{seed}", f"seed={seed}", *quick)[0] for seed in range(3)]
    gains = [gain(rows, "lookup") for rows in runs]
    calls = [rows[-1]["response/tool_calls"] - rows[1]["response/tool_calls"] for rows in runs]
    print(f"gains {gains}, more calls {calls}")
    # 3 seeds all rose from 0 to 1, with 0.55 to 0.59 more calls in an episode. With hardly any spread to apply the rule
    # to, these bounds lie between that and no change.
    assert fmean(gains) > 0.5 and fmean(calls) > 0.3
    # One guess in a thousand is right.
    without, _ = train(
        "tool-lookup", tmp_path / "without", "environment.tools=[]", "doctor.stop_on_fatal=false", *quick
    )
    assert max(accuracies(without, "lookup")) < 0.03


def test_granite_trains_on_gsm8k_within_20_gib(tmp_path, shared_file):
    data = [
        f"data.train={shared_file('data/gsm8k/train.jsonl')}",
        f"data.eval.gsm8k={shared_file('data/gsm8k/test.jsonl')}",
    ]
    rows, peak = train("granite-gsm8k-cpu", tmp_path / "run", *data)
    print(json.dumps(rows, indent=1))
    assert [row["step"] for row in rows] == [0, 1, 2, 3] and peak < 20
    assert any(row["reward/correctness"] > 0 and row["optim/grad_norm"] > 0 for row in rows[1:])
    assert all(row["mismatch/max_abs"] < 1e-3 for row in rows[1:])
    last = json.loads(RunDirectory(tmp_path / "run").evaluation("gsm8k", 3).read_text().splitlines()[0])
    greedy = Oracle(tmp_path / "run/model").distribution(last["prompt_ids"], last["response_ids"]).argmax(-1)
    assert greedy.tolist() == last["response_ids"]


def test_granite_takes_a_step_with_a_function_tool_through_its_own_template(tmp_path):
    (tmp_path / "reward.py").write_text(NAMES_THE_ANSWER)
    task = ["data.train=builtin:lookup", "data.eval={}", "data.system_prompt=null"]
    task += ["environment.tools=['moerl.data.generated:lookup']", f"reward.correctness={tmp_path}/reward.py:score"]
    size = ["environment.max_turns=2", "rollout.prompts_per_step=2", "rollout.max_new_tokens=80"]
    size += ["train.steps=1", "train.updates_per_step=1", "rollout.group_size=4"]
    task.append("reward.auxiliary.brevity.weight=0.5")  # or each of these groups would be tied
    (*_, step), _ = train("granite-arithmetic-cpu", tmp_path / "run", *task, *size)
    rows = list(files.read_jsonl(RunDirectory(tmp_path / "run").rollouts(1)))
    print(json.dumps(step, indent=1), *(f"{row['reward']} {row['response']!r}" for row in rows), sep="\n")
    assert step["optim/grad_norm"] > 0 and step["mismatch/max_abs"] < 1e-3 and step["response/segments"] == 1
    # A value is a hash, so a right answer has come through a call.
    right = [row for row in rows if row["correctness"] == 1]
    assert right
    tokenizer = load_tokenizer(locate(GRANITE, with_weights=False).folder)
    for row in right:
        call, output, _ = row["messages"]
        assert output["content"] == lookup(int(call["tool_calls"][0]["function"]["arguments"]["key"]))
        assert "<|start_of_role|>tools<|end_of_role|>" in row["prompt"]
        shown = f"<|start_of_role|>tool<|end_of_role|>{output['content']}<|end_of_text|>"
        assert shown in tokenizer.decode(row["response_ids"])


def test_the_quickstart_task_learns_with_lora_under_recompute(tmp_path):
    quick = ["rollout.engine=transformers", "cluster.trainer_ranks=1"]
    gains = []
    for seed in range(3):
        base, settings = RunDirectory(tmp_path / f"base-{seed}"), [f"seed={seed}", *quick]
        train("quickstart", base.path, "train.steps=1", "optimizer.lr=0", *settings)  # the warm start alone
        gains.append(gain(train("quickstart-lora", tmp_path / f"{seed}", f"model.path={base.model}", *settings)[0]))
    # 5 seeds gained m = 0.255, s = 0.081.
    assert fmean(gains) > 0.11
