"""The Docker executor through the real nemo-run. A stand-in engine runs the container's command on this machine."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from moerl.launchers import lifeline
from tests.support.jobs import ONE_RANK, ROOT, assert_all_end

pytestmark = pytest.mark.integration

LAUNCH = [sys.executable, "-m", "tests.support.docker_engine", "launch"]
TOKENS = {"HF_TOKEN": "hf_planted", "WANDB_API_KEY": "wandb_planted"}
# Stands in for the job: it says what it was given, and takes TERM as a request to save.
JOB = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved") or 143))
print(os.environ.get("HF_TOKEN"), os.environ.get("WANDB_API_KEY"), os.environ.get("OTHER_SECRET"), flush=True)
for _ in range(6000):  # a signal just before a sleep does not end it
    time.sleep(0.1)
"""


@pytest.fixture(autouse=True)
def launchers_environment(tmp_path, monkeypatch):
    folders = {name: str(tmp_path / name) for name in ("NEMORUN_HOME", "XDG_CACHE_HOME", "ENGINE_RECORDS")}
    for name, value in (TOKENS | folders | {"OTHER_SECRET": "stays"}).items():
        monkeypatch.setenv(name, value)


def attach(pipe, *around):
    command = [*around, sys.executable, "-m", "moerl.launchers.lifeline", sys.executable, "-c", JOB]
    return subprocess.Popen(command, cwd=ROOT, env={lifeline.VARIABLE: str(pipe)}, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_launcher_lets_the_running_job_save_and_starts_no_other(number):
    before = signal.getsignal(number)
    with lifeline.Lifelines() as lifelines:
        first, second = lifelines.add(), lifelines.add()
        running = attach(first)
        assert running.stdout.readline() == "hf_planted wandb_planted None\n"
        signal.raise_signal(number)
        assert signal.getsignal(number) == before
        for process, said in ((running, "saved\n"), (attach(second), "")):
            assert (process.communicate()[0], process.returncode) == (said, 143)
    assert not first.parent.exists()


def test_docker_stop_reaches_the_job_through_nemo_runs_shell():
    with lifeline.Lifelines() as lifelines:
        container = attach(lifelines.add(), *lifeline.ENTRYPOINT, "bash", "-c", '"$@"; exit $?', "nemo-run")
        container.stdout.readline()
        container.terminate()
        assert (container.communicate()[0], container.returncode) == ("saved\n", 143)


def assert_no_token_under(folder):
    """nemo-run compresses some of its records."""
    from nemo_run.core.serialization.zlib_json import ZlibJSONSerializer

    stored = json.loads((folder / "NEMORUN_HOME/.docker_jobs.json").read_text()).values()
    texts = [repr(ZlibJSONSerializer().deserialize(blob)) for blob in stored]
    assert "MOERL_LIFELINE" in texts[0]
    texts += [path.read_text(errors="replace") for path in folder.rglob("*") if path.is_file()]
    assert not any(token in text for token in TOKENS.values() for text in texts)


@pytest.mark.parametrize("is_rootless", [False, True])
def test_the_container_runs_as_this_user_with_a_lasting_home_and_a_lifeline(monkeypatch, is_rootless):
    from moerl.launchers import nemo

    options = {"env_vars": {"NCCL_DEBUG": "INFO"}, "additional_kwargs": {"mem_limit": "9g"}}
    with lifeline.Lifelines() as lifelines:
        executor = nemo._attached(
            nemo.train_task("quickstart", [], "docker", **options), lifelines, is_rootless
        ).executor
    mounts = [Path(volume.partition(":")[0]) for volume in executor.volumes]
    assert executor.additional_kwargs.get("user") == (None if is_rootless else f"{os.getuid()}:{os.getgid()}")
    assert executor.additional_kwargs["mem_limit"] == "9g" and executor.env_vars["NCCL_DEBUG"] == "INFO"
    for name in ("HOME", "TORCHINDUCTOR_CACHE_DIR", lifeline.VARIABLE):
        assert any(Path(executor.env_vars[name]).is_relative_to(mount) for mount in mounts)
    assert "planted" not in repr(executor)


@pytest.mark.slow
def test_a_cancelled_job_saves_and_its_tokens_were_on_no_disk_or_command_line(tiny_job, tmp_path):
    job = tiny_job()
    processes = job.start_and_pause_in_step_5(*LAUNCH, job.recipe, ONE_RANK, "--executor=docker")
    (rank,) = (
        process for process in processes if "moerl.tasks.main" in process.cmdline() and "RANK" in process.environ()
    )
    assert TOKENS.items() <= rank.environ().items() and "OTHER_SECRET" not in rank.environ()
    assert rank.environ()["HOME"] == str(tmp_path / "XDG_CACHE_HOME/moerl/docker")
    assert not any("planted" in word for process in processes for word in process.cmdline())

    job.process.send_signal(signal.SIGINT)
    job.wait_for("Stopping after this step")
    job.unpause()
    status, output = job.finish()
    assert status == 143 and job.run.saved_progress().step in (4, 5), output
    assert_all_end(processes)
    assert json.loads((tmp_path / "ENGINE_RECORDS").read_text())["user"] == f"{os.getuid()}:{os.getgid()}"
    assert_no_token_under(tmp_path)
