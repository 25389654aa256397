"""Real commands that are killed, terminated, left hanging or out of disk."""

import os
import shlex
import signal

import pytest
from kill_study import Kill, faults_after_resuming, new_job, strike

from moerl.config.loading import load_recipe
from moerl.supervisor.main import supervising
from moerl.tasks.rl import train
from tests.support.jobs import MOERL, ONE_RANK, assert_all_end, process_with
from tests.support.marks import slow

TIME_SHARED = ["cluster.colocate=true", "offload.trainer=true"]
# Python imports this in every process of a job.
HANG_ON_RANK_1 = """
import os, time

if os.environ.get("RANK") == "1":
    from moerl.objectives import loss

    def busy():
        time.sleep(0.3)

    def planted_hang(*args, **kwargs):
        while True:  # it keeps entering other functions, and reading files
            busy()
            open(loss.torch._C.__file__, "rb").read()
            busy()

    loss.preset_loss = planted_hang
"""


@pytest.mark.slow
def test_a_run_killed_in_a_save_and_in_a_step_ends_as_if_undisturbed(ranks, tmp_path):
    """tools/kill_study.py has thirty kills, and test_jobs.py one of vLLM."""
    undisturbed, job = (new_job(tmp_path / name, "transformers") for name in ("undisturbed", "killed"))
    with supervising(load_recipe("quickstart", undisturbed.overrides)) as supervisor:
        ranks(2).run(train, supervisor.job)
    assert strike(job, Kill("transformers", "supervisor", "save", step=4, delay=0, pick=0))
    assert job.finish() == -signal.SIGKILL
    assert strike(job, Kill("transformers", "rank", "save", step=8, delay=0, pick=0.9))
    assert job.finish() == 1 and "was killed by signal 9" in (job.folder / "output.txt").read_text()
    assert faults_after_resuming(job, undisturbed.run, is_exact=True) == []


@pytest.mark.slow
def test_term_to_the_command_finishes_a_step_that_is_nearly_sampled_and_saves(tiny_job):
    job = tiny_job()
    processes = job.start_and_pause_in_step_5(*MOERL, "train", job.recipe, ONE_RANK)
    job.process.terminate()
    job.wait_for("Stopping after this step")
    job.unpause()
    status, output = job.finish()
    assert status == 143 and "Stopped as asked, and saved step 5" in output, output
    assert job.run.checkpoint_steps() == [3, 5] and job.run.read_metrics()[-1]["step"] == 5
    assert_all_end(processes)


@pytest.mark.parametrize(
    ("engine", "overrides"),
    [("transformers", []), slow("vllm", ["rollout.max_staleness=1"]), slow("vllm", TIME_SHARED)],
)
def test_a_reward_that_breaks_costs_no_finished_step(tiny_job, engine, overrides):
    job = tiny_job(engine)
    job.start_and_pause_in_step_5(*MOERL, "train", job.recipe, "eval.every=6", *overrides)
    (job.folder / "fail").touch()
    job.unpause()
    status, output = job.finish()
    last = job.run.read_metrics()[-1]["step"]
    assert status == 1 and "the planted fault" in output and f"Step {last} is saved" in output, output
    assert job.run.checkpoint_steps() == [3, last]


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["suspended", "looping"])
def test_a_hung_rank_ends_the_job_with_its_stack(tiny_job, monkeypatch, cause):
    job = tiny_job()
    command = [*MOERL, "train", job.recipe, "cluster.hang_seconds=8"]
    if cause == "looping":
        (job.folder / "sitecustomize.py").write_text(HANG_ON_RANK_1)
        monkeypatch.setenv("PYTHONPATH", str(job.folder), prepend=os.pathsep)
        job.start(*command)
        job.wait_for("step 0")
        processes, expected = job.processes(), ["Rank 0, innermost", "Rank 1, innermost", "in planted_hang"]
    else:
        processes = job.start_and_pause_in_step_5(*command, ONE_RANK)
        process_with(processes, "moerl.tasks.main", rank=0).suspend()
        expected = ["Rank 0 (suspended by a signal), innermost call first", "collector.py"]
    status, output = job.finish()
    assert status == 1 and "No trainer rank has moved for cluster.hang_seconds=8" in output, output
    assert all(text in output for text in expected), output
    assert_all_end(processes)


@pytest.mark.slow
@pytest.mark.parametrize("free_kib", [0, 400, 2500, 4500])
def test_a_full_disk_is_named_and_the_same_command_resumes(tiny_job, bubblewrap, free_kib):
    """A checkpoint takes about 3,000 KiB, so only the roomiest disk fills after one is whole."""
    job = tiny_job()
    (disk := job.folder / "disk").mkdir()
    command = shlex.join([*MOERL, "train", job.recipe, ONE_RANK, f"run_dir={disk}/run", "checkpoint.every=1"])
    script = f"""
        cd {shlex.quote(str(disk))}; head -c {2**15 - free_kib}K /dev/zero > ballast
        {command} 2> ../first.txt; echo "status $?" >> ../first.txt
        rm ballast; {command} && cp -r run ..
    """
    small_disk = ["bwrap", "--dev-bind", "/", "/", "--size", str(2**25), "--tmpfs", str(disk)]
    status, output = job.execute(*small_disk, "sh", "-c", script)
    first = (job.folder / "first.txt").read_text()
    assert "Free some space" in first and first.endswith("status 1\n") and "Traceback" not in first, first
    assert status == 0 and ("Resuming after step" in output) == (free_kib == 4500), output
    assert [row["step"] for row in job.run.read_metrics()] == list(range(7))
