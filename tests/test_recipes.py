"""The shipped recipes, whole. Run with `-s` to see their figures."""

import json
import subprocess
import time
from statistics import fmean

import psutil
import pytest

from moerl.runs.directory import RunDirectory
from tests.support.jobs import MOERL
from tests.support.oracle import Oracle

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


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


def test_the_quickstart_learns_and_does_as_well_on_two_servers_at_staleness_2(tmp_path):
    synchronous, overlapped = [], []
    for seed in range(3):
        rows, _ = train("quickstart", tmp_path / f"{seed}", f"seed={seed}")
        mismatch = max(row["mismatch/max_abs"] for row in rows[1:])
        print(f"largest mismatch {mismatch:.1e}")
        assert mismatch < 1e-3
        synchronous.append(gain(rows))

        run, ahead = RunDirectory(tmp_path / f"{seed}-ahead"), ["cluster.rollout_ranks=2", "rollout.max_staleness=2"]
        overlapped.append(gain(train("quickstart", run.path, f"seed={seed}", *ahead)[0]))
        lags = [
            step - 1 - version
            for step in range(1, 151)
            for line in run.rollouts(step).read_text().splitlines()
            for version, _ in json.loads(line)["token_versions"]
        ]
        print(f"mean staleness {fmean(lags):.2f}")
        assert min(lags) == 0 and max(lags) == 2
    assert min(synchronous) >= 0.15
    assert fmean(overlapped) > fmean(synchronous) - 0.04  # two standard errors of a difference on 1,482 sums


def gain(rows):
    before, after = accuracies(rows)
    return after - before


def accuracies(rows):
    before, after = (rows[index]["eval/addition/accuracy"] for index in (0, -1))
    print(f"held-out accuracy {before:.3f} -> {after:.3f}")
    print(f"reward {rows[1]['reward/mean']:.2f} -> {rows[-1]['reward/mean']:.2f}")
    return before, after


def test_an_ungated_reward_gets_hacked_and_a_gated_one_does_not(tmp_path):
    hacked, gated = (train(name, tmp_path / name)[0] for name in ("reward-hacked", "reward-gated"))
    assert accuracies(hacked)[1] < 0.1 and hacked[-1]["reward/mean"] > hacked[1]["reward/mean"] + 2
    before, after = accuracies(gated)
    assert after > before + 0.05


def test_distillation_lifts_a_student_whose_reward_is_stuck_at_zero(tmp_path):
    train("addition-sft", tmp_path / "teacher", command="sft")
    alone, _ = train("distill-addition", tmp_path / "alone", "distill.teacher=null", "doctor.stop_on_fatal=false")
    assert accuracies(alone) == (0, 0) and {row["reward/mean"] for row in alone[1:]} == {0}
    taught, _ = train("distill-addition", tmp_path / "taught", f"distill.teacher={tmp_path}/teacher/model")
    assert accuracies(taught)[1] > 0.1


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


def test_the_quickstart_task_learns_with_lora_under_recompute(tmp_path):
    quick = ["rollout.engine=transformers", "cluster.trainer_ranks=1"]
    train("quickstart", tmp_path / "base", "train.steps=1", *quick)
    before, after = accuracies(
        train("quickstart-lora", tmp_path / "lora", f"model.path={tmp_path}/base/model", *quick)[0]
    )
    assert after > before + 0.1
