"""What `moerl launch` would submit, and the examples in `launchers/`."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest

from moerl.config.loading import load_recipe
from moerl.planning.plan import GIB, H100_BYTES, Machine, make_plan
from moerl.planning.search import workload_of
from moerl.runs.directory import RunDirectory
from tests.support.jobs import ONE_RANK, ROOT


def test_the_slurm_script_has_one_supervisor_on_each_node_and_none_of_nemo_runs_surprises(moerl, tiny_job):
    options = ["-o", "gpus_per_node=2", "-o", "partition=big", "-o", "setup_lines=module load cuda"]
    status, out, error = moerl(
        "launch", tiny_job("vllm").recipe, "cluster.nodes=2", "--executor=slurm", *options, "--dry-run"
    )
    assert status == 0 and "on 2 GPUs" in error, error
    flags = {line.removeprefix("#SBATCH --") for line in out.splitlines() if line.startswith("#SBATCH")}
    assert {"nodes=2", "ntasks-per-node=1", "gpus-per-node=2", "partition=big", "signal=USR1@600"} < flags
    assert any(re.fullmatch(r"mem=\d+G", flag) for flag in flags)
    assert "--time" not in out and "--container" not in out and "scontrol requeue" in out and "module load" in out
    subprocess.run(["bash", "-n"], input=out, text=True, check=True)


def test_nemo_runs_logging_does_not_print_the_hubs_requests():
    code = """
import logging, moerl.launchers.nemo
from nemo_run.core.frontend.console.api import configure_logging
configure_logging("INFO")  # as each experiment does
for name in ("httpx", "httpx2", "other"):
    logging.getLogger(name).info(f"from {name}")
"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "from other" in printed and "httpx" not in printed


def _memory_flags(moerl, *arguments):
    status, out, error = moerl("launch", *arguments, "--executor=slurm", "--dry-run")
    assert status == 0, error
    return re.findall(r"^#SBATCH --(mem.*)$", out, re.MULTILINE), error


@pytest.mark.parametrize("longest", [1036, 32768])
def test_the_plan_fits_in_the_memory_that_slurm_is_asked_for_however_long_the_prompts(moerl, tmp_path, longest):
    """Qwen3-30B-A3B on eight GPUs: its Adam state alone is 12 bytes for each of 30.5 billion parameters."""
    from transformers import Qwen3MoeConfig

    Qwen3MoeConfig(num_hidden_layers=48, head_dim=128, norm_topk_prob=True).save_pretrained(tmp_path)
    job = ["qwen3-30b-8gpu", f"model.path={tmp_path}", "rollout.max_new_tokens=12"]
    job.append(f"train.max_tokens_per_microbatch={longest}")
    (flag,), _ = _memory_flags(moerl, *job, "-o", "gpus_per_node=8", "-o", "container_image=mine.sqsh")
    asked, recipe = int(re.fullmatch(r"mem=(\d+)G", flag)[1]) * GIB, load_recipe(job[0], job[1:])
    plan = make_plan(recipe, replace(workload_of(recipe), max_length=longest), Machine(8, H100_BYTES, asked))
    assert 12 * 30.5e9 < plan.peak_bytes(on_gpu=False) <= asked < plan.peak_bytes(on_gpu=False) + 2 * GIB


@pytest.mark.parametrize(
    ("option", "flags"),
    [("mem=0", ["mem=0"]), ("mem=5G", ["mem=5G"]), ("mem_per_gpu=9G", ["mem-per-gpu=9G"]), ("mem=null", [])],
)
def test_the_users_own_request_for_memory_stands_alone(moerl, option, flags):
    assert _memory_flags(moerl, "quickstart", "-o", "container_image=mine.sqsh", "-o", option)[0] == flags


@pytest.mark.parametrize(
    "arguments", [["model.path=/only/in/the/image"], ["-o", "gpus_per_node=0", "-o", "gres=gpu:8"]]
)
def test_a_job_whose_memory_cannot_be_planned_says_so(moerl, arguments):
    flags, error = _memory_flags(moerl, "quickstart", "-o", "container_image=mine.sqsh", *arguments)
    assert not flags and "-o mem=SIZE" in error


def test_slurm_is_asked_for_gpus_once_and_the_user_hears_of_idle_ones_and_unreadable_times(moerl):
    launch = ["launch", "quickstart", "cluster.max_gpus=1", "--executor=slurm", "--dry-run", "-o", "mem=9G"]
    launch += ["-o", "container_image=mine.sqsh", "-o"]
    status, script, _ = moerl(*launch, "gres=gpu:h100:1")
    assert status == 0 and "--gres=gpu:h100:1" in script and "--gpus-per-node" not in script
    assert "leaves the others idle" in moerl(*launch, "gpus_per_node=4")[2]
    status, _, error = moerl(*launch, "time=4h")
    assert status == 2 and "cannot read time=4h" in error


@pytest.mark.parametrize(
    "arguments", [["--executor=docker"], ["--executor=slurm", "-o", "container_image=mine.sqsh", "-o", "time=4:00:00"]]
)
def test_a_container_sees_this_folder_and_the_runs_at_their_own_paths(moerl, tmp_path, monkeypatch, arguments):
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    status, out, _ = moerl("launch", "quickstart", f"run_dir={tmp_path}/runs/one", *arguments, "--dry-run")
    assert status == 0 and f"{here}:{here}" in out and f"{tmp_path}/runs:{tmp_path}/runs" in out
    assert "exec python -m" in out and ("--time=4:00:00" in out) == (len(arguments) > 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--executor=slurm", "-o", "partiton=gpu"], "no option 'partiton' to set. Try: partition"),
        (["--executor=slurm", "-o", "nodes=2"], "no option 'nodes'"),
        (["--executor=docker", "-o", "volumes=a:b"], "takes a list"),
        (["--executor=docker", "-o", "env_vars=A=1"], "takes a mapping"),
        (["-o", "gpu"], "KEY=VALUE"),
        (["cluster.nodes=2"], "has one node"),
        (["--executor=slurm"], "not on this machine"),
        (["--executor=docker"], "Docker does not answer"),
    ],
)
def test_what_cannot_be_submitted_is_refused(moerl, tiny_job, tmp_path, monkeypatch, arguments, message):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    status, _, error = moerl("launch", tiny_job().recipe, *arguments)
    assert status == 2 and message in error, error


@pytest.mark.slow
def test_the_sweep_runs_every_arm_and_seed(tiny_job, tmp_path, monkeypatch):
    monkeypatch.setenv("NEMORUN_HOME", str(tmp_path / "nemo"))
    job = tiny_job()
    status, output = job.execute(sys.executable, ROOT / "launchers/sweep.py", job.recipe, ONE_RANK, "train.steps=2")
    assert status == 0, output
    assert [RunDirectory(folder).exported_step() for folder in job.run.path.iterdir()] == [2] * 4
    assert len(list(tmp_path.glob("nemo/experiments/moerl/*"))) == 1


@pytest.mark.slow
def test_a_task_refused_for_its_input_ends_the_command_with_status_2(tiny_job, tmp_path, monkeypatch):
    monkeypatch.setenv("NEMORUN_HOME", str(tmp_path / "nemo"))
    job = tiny_job()
    status, output = job.execute(sys.executable, ROOT / "launchers/sweep.py", job.recipe, "data.train=absent.jsonl")
    assert status == 2 and "absent.jsonl" in output and output.count("ended as FAILED") == 4, output


@pytest.mark.parametrize(
    ("time", "is_refused"),
    [("10", True), ("9:59", True), ("0:10:00", True), ("0-0:5", True), ("11", False), ("0-1", False), ("0", False)],
)
def test_a_time_limit_within_the_warning_signals_lead_is_refused(moerl, time, is_refused):
    status, _, error = moerl("launch", "quickstart", "--executor=slurm", "--dry-run", "-o", f"time={time}")
    assert (status, "leaves no time to train" in error) == (2 * is_refused, is_refused), error
