"""Variables that a shell set up for other work would bring into a job."""

import json
import logging
import os
import sys
from unittest import mock

import pytest
import torch

from moerl.errors import InputError
from moerl.launchers import torchrun
from moerl.supervisor.processes import Children
from tests.support.jobs import MOERL, ONE_RANK
from tests.support.jobs import torchrun as torchrun_command
from tests.support.training import make_recipe

HARMFUL = {
    "VLLM_API_KEY": "another service's",
    "VLLM_USE_RUST_FRONTEND": "1",
    "VLLM_PLUGINS": "another_plugin",
    "VLLM_DISABLE_PYNCCL": "1",
    "VLLM_PORT": "tcp://127.0.0.1:8000",  # as Kubernetes sets it, beside a service named vllm
    "TRITON_INTERPRET": "1",
    "NCCL_COMM_ID": "127.0.0.1:1",
    "NVIDIA_TF32_OVERRIDE": "1",
}
HARMLESS = {"VLLM_CACHE_ROOT": "/cache", "VLLM_LOGGING_LEVEL": "DEBUG", "NCCL_DEBUG": "INFO", "HF_HOME": "/models"}
ALLOCATOR = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


@pytest.mark.parametrize("is_server", [False, True])
def test_a_child_inherits_only_what_is_harmless_to_it(tmp_path, monkeypatch, is_server):
    settings = dict.fromkeys(ALLOCATOR, "backend:cudaMallocAsync,expandable_segments:True")
    for name, value in (HARMFUL | HARMLESS | settings | {"PET_NNODES": "4", "RANK": "3"}).items():
        monkeypatch.setenv(name, value)
    with Children(tmp_path) as children:
        command = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]
        children.start("child", command, {"VLLM_SERVER_DEV_MODE": "1"}, is_server)
        children["child"].process.wait()
        seen = json.loads(children["child"].output())
    assert seen.keys().isdisjoint([*HARMFUL, "PET_NNODES", "RANK"])
    assert seen.items() >= (HARMLESS | {"VLLM_SERVER_DEV_MODE": "1"}).items()
    assert [seen.get(name) for name in ALLOCATOR] == [None if is_server else "expandable_segments:True"] * 2


@pytest.fixture
def as_a_rank(monkeypatch):
    """The job goes no further than its first connection."""
    monkeypatch.setattr("moerl.backend.parallel.connect", mock.Mock(side_effect=InterruptedError))
    with mock.patch.dict(os.environ, RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1"):
        yield


def test_a_rank_of_the_users_torchrun_drops_them_itself_and_says_so(as_a_rank, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("moerl"), "propagate", True)
    kept = HARMLESS | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    os.environ.update(HARMFUL | kept | {"NCCL_SOCKET_IFNAME": "ib0", "GLOO_SOCKET_IFNAME": "ib0"})
    with caplog.at_level(logging.INFO, "moerl"), pytest.raises(InterruptedError):
        torchrun.train_under_torchrun(make_recipe())
    assert os.environ.keys().isdisjoint(HARMFUL) and os.environ.items() >= kept.items()
    assert os.environ["NCCL_SOCKET_IFNAME"] == os.environ["GLOO_SOCKET_IFNAME"] == "lo"
    assert all(name in caplog.text for name in HARMFUL) and HARMFUL["VLLM_API_KEY"] not in caplog.text


@pytest.mark.parametrize(("on_host", "given", "chosen"), [(True, "1", [8]), (True, "3", []), (False, "1", [])])
def test_under_the_users_torchrun_adam_on_the_host_gets_the_cores(as_a_rank, monkeypatch, on_host, given, chosen):
    calls = []
    monkeypatch.setattr(torch, "set_num_threads", calls.append)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    os.environ.update(OMP_NUM_THREADS=given, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    with pytest.raises(InterruptedError):
        torchrun.train_under_torchrun(make_recipe(offload={"optimizer": on_host}))
    assert calls == chosen


def test_an_allocator_that_the_users_torchrun_has_fixed_is_refused(as_a_rank, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    with pytest.raises(InputError, match="Remove `backend` from PYTORCH_CUDA_ALLOC_CONF"):
        torchrun.train_under_torchrun(make_recipe())


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["moerl train", "torchrun"])
def test_a_job_with_vllm_runs_in_such_a_shell(tiny_job, launcher):
    job, shell = tiny_job("vllm"), HARMFUL | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    if launcher == "torchrun":
        command = torchrun_command(job.recipe)
    else:
        command, shell = [*MOERL, "train", job.recipe, ONE_RANK], shell | {"PET_NNODES": "4"}
    status, output = job.execute("env", *map("=".join, shell.items()), *command, "train.steps=1")
    assert status == 0 and output.count("Ignoring NCCL_COMM_ID") == 1, output
