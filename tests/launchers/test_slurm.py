"""`moerl launch` on a real Slurm of two nodes, all on loopback."""

import os
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from moerl.supervisor.processes import Children, free_ports
from tests.support.jobs import MOERL, ONE_RANK

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
NodeName=DEFAULT RealMemory=16000
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]}
NodeName=two NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]}
PartitionName=all Nodes=one,two Default=YES State=UP
"""
# The real one needs an accounting database. This reads the same state from the controller.
SACCT = r"""#!/bin/bash
[ "$1" = --parsable2 ] || exit 0
echo 'JobID|JobName|State'
squeue --noheader --states=all --jobs="$3" --format='%i|%j|%T' | sed -E 's/\|(COMPLETING|CONFIGURING)$/|RUNNING/'
"""


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@pytest.fixture(scope="module")
def only_loopback():
    """srun listens on every interface, so it gets a network that has no other."""
    if os.getuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged", "ip"))):
        pytest.skip("it needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2")
    with Path("/proc/self/ns/net").open() as outside:
        os.unshare(os.CLONE_NEWNET)
        # Slurm's resolver takes a machine with only 127.0.0.1 for one without IPv4.
        subprocess.run("ip link set lo up && ip address add 127.0.0.2/8 dev lo", shell=True, check=True)
        yield
        os.setns(outside)


@pytest.fixture(scope="module", autouse=True)
def cluster(only_loopback):
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch, Children(Path(name)) as daemons:
        folder, host = Path(name), os.uname().nodename.partition(".")[0]
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, host=host, ports=free_ports(3)))
        (folder / "sacct").write_text(SACCT)
        (folder / "sacct").chmod(0o755)
        (folder / "munge.key").write_bytes(os.urandom(64))
        variables = {"SLURM_CONF": "slurm.conf", "NEMORUN_HOME": "nemo", "PATH": f":{os.environ['PATH']}"}
        for variable, value in variables.items():
            patch.setenv(variable, f"{folder}/{value}")
        patch.setenv("MOERL_ADDRESS", "127.0.0.1")
        places = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        daemons.start("munge", ["munged", "--foreground", "--force", f"--socket={folder}/munge.sock", *places], {})
        while not (folder / "munge.sock").exists():
            assert not daemons.failed(), daemons["munge"].output()
            time.sleep(0.1)
        daemons.start("controller", ["slurmctld", "-D"], {})
        for node in ("one", "two"):
            daemons.start(node, ["slurmd", "-D", "-N", node], {})
        while slurm("sinfo", "--noheader", "--format=%D %T") != "2 idle":
            assert not daemons.failed(), daemons.failed()[0].output()
            time.sleep(0.5)
        yield


def test_a_warned_job_on_two_nodes_saves_is_requeued_and_resumes(tiny_job):
    job = tiny_job()
    settings = ["cluster.nodes=2", "--executor=slurm", "-o", "time=30"]
    job.start_and_pause_in_step_5(*MOERL, "launch", job.recipe, *settings)
    number = slurm("squeue", "--noheader", "--format=%i")
    slurm("scancel", "--signal=USR1", number)
    while not list(job.folder.glob(".moerl-*/stop")):
        time.sleep(0.1)
    job.unpause()
    while job.process.poll() is None:  # Slurm would hold a requeued job for two minutes
        if slurm("squeue", "--noheader", "--format=%T") == "PENDING":
            slurm("scontrol", "update", f"JobId={number}", "StartTime=now")
        time.sleep(1)
    status, output = job.finish()
    assert status == 0 and "Restarts=1" in slurm("scontrol", "show", "job", number), output
    assert [checkpoint.name for checkpoint in job.run.checkpoints()] == ["step_000005", "step_000006"]
    assert [row["step"] for row in job.run.read_metrics()] == list(range(7)) and job.run.exported_step() == 6


@pytest.mark.parametrize("launcher", ["moerl launch", "sbatch"])
def test_scancel_leaves_the_last_finished_step_saved(tiny_job, launcher):
    job = tiny_job()
    arguments = [job.recipe, "reward.timeout=600"]
    command = [*MOERL, "launch", *arguments, "--executor=slurm", "-o", "time=30"]
    if launcher == "sbatch":
        script = f"srun {shlex.join([*MOERL, 'train', *arguments])}"
        command = ["sbatch", "--wait", f"--output={job.folder}/slurm.txt", f"--wrap={script}"]
    job.start_and_pause_in_step_5(*command)
    slurm("scancel", slurm("squeue", "--noheader", "--format=%i"))
    while slurm("squeue", "--noheader"):
        time.sleep(0.5)
    status, output = job.finish()
    assert status != 0 and job.run.checkpoint_steps() == [3, 4], output


def test_a_failing_job_fails_the_command(tiny_job):
    job = tiny_job()
    (job.folder / "fail").touch()
    status, output = job.execute(*MOERL, "launch", job.recipe, ONE_RANK, "--executor=slurm")
    assert status == 1 and "ended as FAILED" in output and "the planted fault" in output, output
