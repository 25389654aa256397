"""However a job ends, a healthy trainer saves its last finished step, and resuming from it changes nothing."""

import itertools
import os
import shutil
import signal
import time
from contextlib import suppress
from unittest.mock import patch

import psutil
import pytest

from moerl.backend import parallel
from moerl.backend.optimizer import Optimizer
from moerl.collector.collector import Collector
from moerl.config.loading import load_recipe
from moerl.errors import InputError, RunError, TerminatedError
from moerl.inference.transformers_engine import TransformersEngine
from moerl.runs import files
from moerl.runtime.job import shut_down
from moerl.supervisor.main import supervising
from moerl.tasks.rl import train
from moerl.training import checkpointing
from tests.support.jobs import MOERL, ONE_RANK, TinyJob, assert_all_end, process_with, start_nodes, torchrun
from tests.support.marks import slow
from tests.support.models import assert_identical, stored_tensors

PATIENT = "reward.timeout=600"
TIME_SHARED = ["cluster.colocate=true", "offload.trainer=true"]
SMALL = [ONE_RANK, "train.steps=3", "train.updates_per_step=1", "rollout.max_new_tokens=2", "data.eval={}"]
# Python imports this in every process of a job. The ranks wait just after their ninth optimizer step.
PAUSE_IN_AN_UPDATE = """
import os, pathlib, time

if "RANK" in os.environ:
    from moerl.backend.optimizer import Optimizer

    here, real = pathlib.Path(__file__).parent, Optimizer.step

    def step(self, *arguments):
        norm = real(self, *arguments)
        while self.updates == 9 and not (here / "go").exists():
            (here / "waiting").touch()
            time.sleep(0.05)
        return norm

    Optimizer.step = step
"""


@pytest.fixture(scope="module")
def undisturbed(ranks, tiny_model, tmp_path_factory):
    job = TinyJob(tmp_path_factory.mktemp("undisturbed"), tiny_model(), "transformers")
    job.train_on(ranks(2))
    return job


def assert_ends_as(job, other, but=()):
    rows = [[{k: v for k, v in row.items() if k not in but} for row in run.timeless_metrics()] for run in (job, other)]
    assert rows[0] == rows[1]
    assert_identical(stored_tensors(job.run.model), stored_tensors(other.run.model))


def terminate_all(*jobs):
    """As scancel and systemd do. The command's own process comes last, so that it hears of the others' end first."""
    processes = [process for job in jobs for process in (psutil.Process(job.process.pid), *job.processes())]
    for process in reversed(processes):
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    return processes


def terminate_all_in_an_update(job):
    while not (job.folder / "waiting").exists():
        assert job.process.poll() is None, job.finish()[1]
        time.sleep(0.05)
    processes = terminate_all(job)
    (job.folder / "go").touch()
    return processes


def assert_stopped_after(job, step, processes, status=143):
    found, output = job.finish()
    assert found == status and f"Stopped as asked, and saved step {step}." in output, output
    assert job.run.saved_progress().step == job.run.read_metrics()[-1]["step"] == step
    assert_all_end(processes)


@pytest.mark.parametrize("launcher", ["moerl train", slow("torchrun")])
def test_term_to_every_process_saves_without_waiting_for_the_rewards(ranks, tiny_job, undisturbed, launcher):
    job, is_ours = tiny_job(), launcher == "moerl train"
    job.start_and_pause_in_step_5(*([*MOERL, "train", job.recipe] if is_ours else torchrun(job.recipe)), PATIENT)
    assert_stopped_after(job, 4, terminate_all(job), status=143 if is_ours else 1)
    job.unpause()
    job.train_on(ranks(2))
    assert_ends_as(job, undisturbed)


def _fail_at(step, owner, method, step_of):
    real = getattr(owner, method)

    def failing(self, *arguments):
        if step_of(*arguments) == step:
            raise MemoryError(f"planted in {method}")
        return real(self, *arguments)

    return patch.object(owner, method, failing)


def _train_with(job, fault):
    """On each rank."""
    updates, real_step = itertools.count(1), Optimizer.step

    def step_and_shut_down(self, *arguments):
        if next(updates) == 1 and parallel.rank() == 1:  # of the two in this step
            shut_down(job)
        return real_step(self, *arguments)

    def first_chunk_only(self, chunks, version):
        if version == 4:
            next(iter(chunks))
            raise MemoryError("planted in load_weights")
        real_load(self, chunks, version)

    real_load = TransformersEngine.load_weights
    faults = {
        "collect": _fail_at(1, Collector, "collect", lambda progress, *_: progress.step),
        "evaluate": _fail_at(2, Collector, "evaluate", lambda step, *_: step),
        "load_weights": patch.object(TransformersEngine, "load_weights", first_chunk_only),
        "update": patch.object(Optimizer, "step", step_and_shut_down),
    }
    with faults[fault]:
        train(job)


def test_a_failure_in_sampling_an_evaluation_or_a_sync_and_a_stop_in_an_update_cost_no_step(
    ranks, tiny_job, undisturbed
):
    job, overrides = tiny_job(), ["rollout.sync_chunk_mib=0.01", "checkpoint.every=6"]
    for fault, step in (("collect", 1), ("evaluate", 2), ("load_weights", 4), ("update", 5)):
        kind, message = RunError, rf"(?s)MemoryError: planted in {fault}\nStep {step} is saved"
        if fault == "update":
            kind, message = TerminatedError, f"saved step {step}"
        with pytest.raises(kind, match=message), supervising(load_recipe(job.recipe, overrides)) as supervisor:
            ranks(2).run(_train_with, supervisor.job, fault)
        assert job.run.saved_progress().step == job.run.read_metrics()[-1]["step"] == step
        assert fault == "update" or job.run.checkpoint(1).exists(), "a failure removes no checkpoint"
    job.train_on(ranks(2), *overrides)
    assert_ends_as(job, undisturbed, but=["mismatch/wrong_weights"])  # a sync that failed is not checked


def _train_by_a_clock(job):
    """Twenty minutes pass in each of rank 0's updates, and none on the other rank."""
    updates, real_step = [], Optimizer.step

    def step(self, *arguments):
        updates.extend([] if parallel.rank() else [None])
        return real_step(self, *arguments)

    with patch.object(checkpointing, "monotonic", lambda: 1200.0 * len(updates)), patch.object(Optimizer, "step", step):
        train(job)


def test_a_slow_run_saves_by_the_first_ranks_clock(ranks, tiny_job):
    job, overrides = tiny_job(), [*SMALL[1:], "train.steps=5", "checkpoint.every=20", "checkpoint.keep=9"]
    with supervising(load_recipe(job.recipe, overrides)) as supervisor:
        ranks(2).run(_train_by_a_clock, supervisor.job)
    assert job.run.checkpoint_steps() == [2, 4, 5]


@pytest.mark.parametrize("is_from_the_first_release", [False, True])
def test_a_run_whose_checkpoints_are_gone_is_not_started_over(ranks, tiny_job, is_from_the_first_release):
    job, overrides = tiny_job(), [*SMALL, f"checkpoint.every={2 if is_from_the_first_release else 20}"]
    job.train_on(ranks(1), *overrides)
    for folder in (job.run.model, job.run.path / "checkpoints"):
        shutil.rmtree(folder)
    if is_from_the_first_release:
        (job.run.path / "first_checkpoint.json").unlink()
    before = {path: path.read_bytes() for path in (job.run.metrics, *job.run.records())}
    with pytest.raises(InputError, match=r"has reached step 3, but its checkpoints are missing.*metrics\.jsonl away"):
        job.train_on(ranks(1), *overrides)
    assert {path: path.read_bytes() for path in before} == before
    job.run.metrics.unlink()
    with supervising(load_recipe(job.recipe, overrides)):
        assert not job.run.records()


def test_a_run_that_never_had_a_checkpoint_starts_over(ranks, tiny_job):
    job, overrides = tiny_job(), [*SMALL, "checkpoint.every=2", "checkpoint.background=false"]
    with patch.object(files, "publish_folder", side_effect=OSError("planted")), pytest.raises(OSError, match="planted"):
        job.train_on(ranks(1), *overrides)
    assert len(job.run.read_metrics()) == 2
    job.train_on(ranks(1), *overrides)
    assert [row["step"] for row in job.run.read_metrics()] == [1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize(("task", "step"), [("train", 5), ("sft", 9)])
def test_term_to_every_process_in_an_update_saves_once_it_is_whole(ranks, tiny_job, monkeypatch, task, step):
    job, other, overrides = tiny_job(), tiny_job(), ["train.steps=12", "sft.batch_size=4"] if task == "sft" else []
    (job.folder / "sitecustomize.py").write_text(PAUSE_IN_AN_UPDATE)
    with monkeypatch.context() as environment:
        environment.setenv("PYTHONPATH", str(job.folder), prepend=os.pathsep)
        job.start(*MOERL, task, job.recipe, "checkpoint.every=20", *overrides)
    assert_stopped_after(job, step, terminate_all_in_an_update(job))
    for each in (job, other):
        each.train_on(ranks(2), *overrides, task=task)
    assert_ends_as(job, other)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
def test_a_signal_to_the_command_alone_does_not_wait_for_slow_sampling(tiny_job, number):
    """`docker stop` sends that, and KILL ten seconds later."""
    job = tiny_job()
    processes = job.start_and_pause_in_step_5("env", "--default-signal", *MOERL, "train", job.recipe, ONE_RANK, PATIENT)
    job.process.send_signal(number)
    assert_stopped_after(job, 4, processes)


@pytest.mark.slow
def test_term_that_also_ends_the_reader_of_the_output_still_saves(tiny_job, monkeypatch):
    job = tiny_job()
    (job.folder / "sitecustomize.py").write_text(PAUSE_IN_AN_UPDATE)
    monkeypatch.setenv("PYTHONPATH", str(job.folder), prepend=os.pathsep)
    job.start("bash", "-c", '"$@" 2>&1 | cat', "bash", *MOERL, "train", job.recipe, "checkpoint.every=20")
    assert_all_end(terminate_all_in_an_update(job), seconds=60)
    assert job.run.checkpoint_steps() == [5]


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [["rollout.max_staleness=1"], TIME_SHARED], ids=["asynchronous", "time-shared"])
def test_term_to_every_process_ends_vllm_and_still_saves(ranks, tiny_job, undisturbed, overrides):
    job = tiny_job("vllm")
    job.start_and_pause_in_step_5(*MOERL, "train", job.recipe, PATIENT, *overrides)
    processes = terminate_all(job)
    job.process.wait()
    assert_stopped_after(job, job.run.read_metrics()[-1]["step"], processes)
    job.unpause()
    job.train_on(ranks(2), "rollout.engine=transformers")
    assert all(job.groups(step) == undisturbed.groups(step) for step in range(1, 7))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "number", "overrides", "message"),
    [
        ("moerl.collector", signal.SIGKILL, TIME_SHARED, "error: collector was killed by signal 9"),
        ("moerl.collector", signal.SIGSTOP, ["cluster.hang_seconds=15"], "error: No trainer rank has moved"),
        ("EngineCore", signal.SIGSTOP, [*TIME_SHARED, "rollout.hang_seconds=15"], "error: vllm gave no sign of life"),
    ],
    ids=["dead-collector", "hung-collector", "hung-server"],
)
def test_a_dead_or_hung_sampler_costs_no_step(tiny_job, victim, number, overrides, message):
    job = tiny_job("vllm")
    processes = job.start_and_pause_in_step_5(
        *MOERL, "train", job.recipe, PATIENT, "rollout.max_restarts=0", *overrides
    )
    process_with(processes, victim).send_signal(number)
    job.unpause()
    status, output = job.finish()
    last = job.run.read_metrics()[-1]["step"]
    assert status == 1 and message in output and f"Step {last} is saved" in output, output
    assert job.run.saved_progress().step == last >= 4
    assert_all_end(processes)


@pytest.mark.slow
def test_term_to_every_process_of_two_nodes_saves(ranks, tiny_job, undisturbed):
    leader, follower = tiny_job(), tiny_job()
    (leader.folder / "pause").touch()
    start_nodes(leader, follower, PATIENT)
    while not (leader.folder / "paused").exists():
        assert leader.process.poll() is None, leader.finish()[1]
        time.sleep(0.05)
    assert_stopped_after(leader, 4, terminate_all(leader, follower))
    assert follower.finish()[0] == 143
    leader.unpause()
    leader.train_on(ranks(2))
    assert_ends_as(leader, undisturbed)
