"""Real jobs through each launcher: their results, their failures, and the processes that they leave."""

import json
import re
import shutil
import signal

import psutil
import pytest

from moerl.runs.manifest import damage_to
from tests.support.jobs import MOERL, ROOT, assert_all_end, process_with, torchrun
from tests.support.models import assert_identical, stored_tensors
from tests.support.oracle import Oracle

# Python imports this in every process of a job. Rank 1 fails in its second step, while rank 0 is in a collective.
FAIL_ON_RANK_1 = """
import os

if os.environ.get("RANK") == "1":
    from moerl.objectives import loss

    calls, real = [], loss.preset_loss

    def planted_on_rank_1(*args, **kwargs):
        calls.append(None)
        if len(calls) > 4:
            raise ZeroDivisionError("the planted fault")
        return real(*args, **kwargs)

    loss.preset_loss = planted_on_rank_1
"""


LAUNCHERS = {
    "torchrun": torchrun,
    "moerl launch": lambda *arguments: [*MOERL, "launch", *arguments, "--executor", "local"],
}


@pytest.fixture(autouse=True)
def nemo_home(tmp_path, monkeypatch):
    monkeypatch.setenv("NEMORUN_HOME", str(tmp_path / "nemo"))


def assert_sampler_followed_real_updates(job):
    rows = job.run.read_metrics()
    assert [row["step"] for row in rows] == list(range(7))
    assert all(row["mismatch/max_abs"] < 1e-3 and row["optim/grad_norm"] > 0 for row in rows[1:]), rows
    assert any(row["policy/clip_fraction"] > 0 for row in rows[1:]), "the policy is meant to move"


def test_moerl_train_reports_vllms_death_and_torchrun_resumes_the_run_exactly(ranks, tiny_job):
    job = tiny_job("vllm")
    arguments = [job.recipe, "rollout.temperature=0.7", "rollout.sync_chunk_mib=0.1", "rollout.max_restarts=0"]
    processes = job.start_and_pause_in_step_5(*MOERL, "train", *arguments)
    sockets = [socket for process in processes for socket in process.net_connections("inet")]
    assert {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    process_with(processes, "vllm.entrypoints").kill()
    status, output = job.finish()
    assert status == 1 and "error: vllm was killed by signal 9" in output and "Step 4 is saved" in output, output
    assert job.run.checkpoint_steps() == [3, 4] and not damage_to(job.run.checkpoint(4))
    assert_all_end(processes)
    shutil.rmtree(job.run.checkpoint(4))  # so that the resumed run takes a step that this one took too
    step_4 = job.rollouts(4), job.timeless_metrics()[4]

    processes = job.start_and_pause_in_step_5(*torchrun(*arguments))
    job.unpause()
    status, output = job.finish()
    assert status == 0 and "Resuming after step 3" in output and "Done." in output, output
    assert_all_end(processes)
    assert_sampler_followed_real_updates(job)
    # The same samples need the same prompts, seeds and sampler weights; the same update needs the same Adam state.
    assert job.rollouts(4) == step_4[0]
    assert job.timeless_metrics()[4] == pytest.approx(step_4[1], rel=1e-3, abs=1e-5)

    undisturbed = tiny_job()
    undisturbed.train_on(ranks(2))
    for step in range(1, 7):
        assert [row["prompt_ids"] for row in job.rollouts(step)] == [
            r["prompt_ids"] for r in undisturbed.rollouts(step)
        ]
        assert job.run.read_metrics()[step]["optim/lr"] == undisturbed.run.read_metrics()[step]["optim/lr"]


@pytest.mark.slow
def test_torchrun_shows_a_dead_collector_and_a_broken_reward_and_moerl_train_finishes_the_run(tiny_job):
    job = tiny_job("vllm", "granite")
    processes = job.start_and_pause_in_step_5(*torchrun(job.recipe, "train.recompute=true"))
    process_with(processes, "moerl.collector").kill()
    status, output = job.finish()
    assert status == 1 and "error: collector was killed by signal 9" in output and "Step 4 is saved" in output, output
    assert_all_end(processes)

    job.unpause()
    processes = job.start_and_pause_in_step_5(*torchrun(job.recipe, "train.recompute=true"))
    (job.folder / "fail").touch()
    job.unpause()
    status, output = job.finish()
    assert status == 1 and re.search(r"(?s)error: \d+ of 16 responses.*the planted fault.*Step 4 is saved", output), (
        output
    )
    assert_all_end(processes)

    (job.folder / "fail").unlink()
    processes = job.start_and_pause_in_step_5(*MOERL, "train", job.recipe)
    job.unpause()
    status, output = job.finish()
    assert status == 0 and "Done." in output, output
    assert_sampler_followed_real_updates(job)
    assert_all_end(processes)


@pytest.mark.slow
def test_a_killed_rank_is_named_and_the_resumed_run_ends_as_if_undisturbed(ranks, tiny_job):
    job = tiny_job()
    processes = job.start_and_pause_in_step_5(*MOERL, "train", job.recipe)
    process_with(processes, "moerl.tasks.main", rank=1).kill()
    status, output = job.finish()
    assert status == 1 and "error: rank 1 was killed by signal 9" in output
    assert_all_end(processes)

    job.unpause()
    status, output = job.execute(*LAUNCHERS["moerl launch"](job.recipe))
    assert status == 0 and "Resuming after step 3" in output, output
    undisturbed = tiny_job()
    undisturbed.train_on(ranks(2))
    assert job.timeless_metrics() == undisturbed.timeless_metrics()
    assert_identical(stored_tensors(job.run.model), stored_tensors(undisturbed.run.model))


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "moerl launch"])  # which runs `moerl train`
def test_an_error_on_rank_1_fails_the_command_and_is_what_the_user_sees(tiny_job, monkeypatch, launcher):
    job = tiny_job()
    (job.folder / "sitecustomize.py").write_text(FAIL_ON_RANK_1)
    monkeypatch.setenv("PYTHONPATH", f"{job.folder}:{ROOT}")
    status, output = job.execute(*LAUNCHERS[launcher](job.recipe))
    assert status == 1, output
    assert "in planted_on_rank_1" in output and "ZeroDivisionError: the planted fault" in output
    assert "rank 0 failed" not in output and not job.run.model.exists()


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["moerl train", "torchrun"])
def test_ctrl_c_saves_the_last_finished_step(tiny_job, launcher):
    job = tiny_job()
    command = torchrun(job.recipe) if launcher == "torchrun" else [*MOERL, "train", job.recipe]
    processes = job.start_and_pause_in_step_5(*command)
    job.process.send_signal(signal.SIGINT)
    status, output = job.finish()
    assert status != 0 and "Stopped as asked, and saved step 4" in output and job.run.saved_progress().step == 4
    assert_all_end(processes)


@pytest.mark.slow
def test_a_second_ctrl_c_stops_at_once(tiny_job):
    job = tiny_job()
    processes = job.start_and_pause_in_step_5(*MOERL, "train", job.recipe)
    job.process.send_signal(signal.SIGINT)
    job.wait_for("Stopping after this step")
    job.process.send_signal(signal.SIGINT)
    status, output = job.finish()
    assert status != 0 and "Traceback" not in output and job.run.saved_progress().step == 3
    assert_all_end(processes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "overrides"),
    [
        ("glm", ["parallel.tensor=2", "router.bias_update=0.01", "offload.optimizer=true"]),
        ("deepseek", ["parallel.pipeline=2", "lora.rank=4", "offload.trainer=true"]),
    ],
    ids=["tensor", "pipeline"],
)
def test_a_whole_job_with_vllm_under_tensor_or_pipeline_parallelism(tiny_job, variant, overrides):
    job = tiny_job("vllm", variant)
    regularisers = ["router.balance_coef=0.01", "router.kl_coef=1", "router.jitter=1e-6"]
    status, output = job.execute(*MOERL, "train", job.recipe, *overrides, *regularisers)
    assert status == 0, output
    steps = job.run.read_metrics()[1:]
    assert len(steps) == 6 and all(row["mismatch/max_abs"] < 1e-3 and row["optim/grad_norm"] > 0 for row in steps)
    last = json.loads(job.run.evaluation("held", 6).read_text().splitlines()[0])
    greedy = Oracle(job.run.model).distribution(last["prompt_ids"], last["response_ids"]).argmax(-1)
    assert greedy.tolist() == last["response_ids"]
