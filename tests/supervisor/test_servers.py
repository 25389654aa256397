"""Whole jobs on several, restarted, colocated and attached vLLM servers."""

import json
import signal
import time

import psutil
import pytest

from moerl.supervisor.processes import free_ports
from tests.support.jobs import MOERL, ONE_RANK, assert_all_end, process_with
from tests.support.servers import SECRET

PATIENT = "reward.timeout=600"


def server_named(job, name):
    (reaper,) = (child for child in psutil.Process(job.process.pid).children() if child.cmdline()[-1] == name)
    return reaper.children()[0]


def kill_while_it_samples(job, name):
    server = server_named(job, name)
    port = int(next(part for part in server.cmdline() if part.startswith("--port=")).removeprefix("--port="))
    collector = process_with(job.processes(), "moerl.collector")
    while True:
        server.suspend()
        if any(connection.raddr and connection.raddr.port == port for connection in collector.net_connections()):
            return server.kill()
        server.resume()
        time.sleep(0.02)


@pytest.mark.slow
def test_killing_one_of_two_asynchronous_servers_loses_and_repeats_no_group(ranks, tiny_job):
    job, settings = tiny_job("vllm"), [ONE_RANK, "train.steps=10", "rollout.max_new_tokens=40", PATIENT]
    (job.folder / "pause").touch()
    job.start(*MOERL, "train", job.recipe, *settings, "cluster.rollout_ranks=2", "rollout.max_staleness=2")
    job.wait_for("step 1 ")
    secret = server_named(job, "vllm-0").environ()["MOERL_SECRET"]
    assert not any(secret in " ".join(process.cmdline()) for process in job.processes())
    kill_while_it_samples(job, "vllm-1")
    job.wait_for("vllm-1 has its weights")
    processes = job.processes()
    job.unpause()
    status, output = job.finish()
    assert status == 0 and "Restarting vllm-1 (1 of 3)" in output and "is the bottleneck" in output, output
    assert_all_end(processes)
    assert not any(secret.encode() in path.read_bytes() for path in job.folder.rglob("*") if path.is_file())

    undisturbed = tiny_job()
    undisturbed.train_on(ranks(1), *settings, "rollout.max_new_tokens=2")
    lags = set()
    for step in range(1, 11):
        assert job.groups(step) == undisturbed.groups(step)
        lags |= {step - 1 - version for row in job.rollouts(step) for version, _ in row["token_versions"]}
    assert min(lags) == 0 and max(lags) == 2
    for step in range(0, 11, 2):
        rows = map(json.loads, job.run.evaluation("held", step).read_text().splitlines())
        assert {version for row in rows for version, _ in row["token_versions"]} == {step}


@pytest.mark.slow
def test_a_colocated_job_outlives_a_hang_of_its_only_server(tiny_job):
    job = tiny_job("vllm")
    settings = ["offload.trainer=true", "rollout.hang_seconds=15", "model.freeze=['*.experts.*']", PATIENT]
    processes = job.start_and_pause_in_step_5(*MOERL, "train", job.recipe, *settings)
    process_with(processes, "EngineCore").suspend()
    job.unpause()
    status, output = job.finish()
    assert status == 0 and "time-shared" in output and "vllm gave no sign of life" in output, output
    assert all(row["mismatch/max_abs"] < 1e-3 and row["optim/grad_norm"] > 0 for row in job.run.read_metrics()[1:])
    assert_all_end(processes)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["qwen", "qwen35"])
def test_carried_responses_outlive_a_dead_server_and_a_stop_and_are_those_of_a_job_that_waits(tiny_job, variant):
    """Next to nothing is learnt, so a response that is not cut short or dropped is the same in both jobs."""
    settings = [ONE_RANK, "offload.trainer=true", "train.steps=8", "optimizer.lr=1e-9", "optimizer.min_lr=0", PATIENT]
    settings += ["rollout.prompts_per_step=2", "rollout.max_new_tokens=100", "train.max_tokens_per_microbatch=400"]
    settings += ["rollout.max_concurrent=8", "eval.every=4", "eval.max_problems=2"]  # so that batches end at odd times
    waiting, job = tiny_job("vllm", variant), tiny_job("vllm", variant)
    assert waiting.execute(*MOERL, "train", waiting.recipe, *settings)[0] == 0
    command = *MOERL, "train", job.recipe, *settings, "rollout.max_staleness=2"
    job.start(*command)
    job.wait_for("step 1 ")
    kill_while_it_samples(job, "vllm")
    job.wait_for("step 5 ")
    processes = job.processes()
    job.process.send_signal(signal.SIGINT)
    output = job.finish()[1]
    assert "Restarting vllm (1 of 3)" in output and "Stopped as asked" in output, output
    assert_all_end(processes)
    assert job.run.saved_progress().pending
    status, output = job.execute(*command)
    assert status == 0 and "time-shared" in output, output

    versions = []
    for step in range(1, 9):
        for row, expected in zip(job.rollouts(step), waiting.rollouts(step), strict=True):
            assert (row["problem_id"], row["response_ids"]) == (expected["problem_id"], expected["response_ids"])
            versions.append([version for version, _ in row["token_versions"]])
            assert step - 3 <= min(versions[-1]) <= max(versions[-1]) < step
    assert any(len(spanned) > 1 for spanned in versions)
    assert all(row["mismatch/max_abs"] < 1e-3 for row in job.run.read_metrics()[1:])
    for step in (0, 4, 8):
        rows = map(json.loads, job.run.evaluation("held", step).read_text().splitlines())
        assert {version for row in rows for version, _ in row["token_versions"]} == {step}


@pytest.mark.slow
def test_jobs_attach_to_a_tensor_parallel_moerl_serve_one_after_another(tiny_job, monkeypatch):
    monkeypatch.setenv("MOERL_SECRET", SECRET)
    serving, job, (port,) = tiny_job("vllm"), tiny_job("vllm"), free_ports(1)
    frozen = "model.freeze=['*.experts.*']"
    serving.start(*MOERL, "serve", job.recipe, frozen, "cluster.rollout_tensor=2", f"--port={port}")
    serving.wait_for("Ready.")
    for command in ("verify", "train"):
        status, output = job.execute(
            *MOERL, command, job.recipe, ONE_RANK, frozen, f"rollout.servers=['http://127.0.0.1:{port}']"
        )
        assert status == 0, output
    assert all(row["mismatch/max_abs"] < 1e-3 and row["optim/grad_norm"] > 0 for row in job.run.read_metrics()[1:])
    assert not (job.run.logs / "vllm.log").exists()
    processes = serving.processes()
    serving.stop()
    assert_all_end(processes)


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["start-up", "sampling"])
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda stop: stop.name)
def test_no_process_of_vllm_outlives_the_supervisor(tiny_job, stop, phase):
    job = tiny_job("vllm")
    job.start(*MOERL, "train", job.recipe, ONE_RANK, "train.steps=1000", "rollout.max_staleness=1")
    if phase == "sampling":
        job.wait_for("step 1 ")
    else:
        job.wait_for("Logs are in")
        while not any("EngineCore" in process.name() for process in job.processes()):
            time.sleep(0.05)
    processes = job.processes()
    job.process.send_signal(stop)
    if stop != signal.SIGKILL and phase == "sampling":
        job.wait_for("Stopped as asked")
    assert_all_end(processes, seconds=10)
    assert job.finish()[0] != 0
