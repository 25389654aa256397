"""A machine's checks, through the real nvidia-ml-py and a stand-in for the driver's libraries."""

import ctypes
import shutil
import subprocess
import sys
import sysconfig
from contextlib import nullcontext
from types import SimpleNamespace

import pynvml
import pytest
import torch

from moerl.config.loading import load_recipe
from moerl.errors import InputError
from moerl.runtime import machine
from moerl.runtime.background import in_thread
from moerl.runtime.job import Layout, Placement
from moerl.supervisor import cluster
from moerl.supervisor.main import supervising
from moerl.supervisor.preflight import require_room_for_processes

# The numbers are those of NVIDIA's nvml.h and cuda.h. A GPU's UUID ends in its index.
DRIVER = """
#include <string.h>
int status = 0, cuda = 13000, count = 2, modes[2];
int nvmlInitWithFlags(int flags) { return status; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetCudaDriverVersion_v2(int *out) { *out = cuda; return 0; }
int nvmlDeviceGetCount_v2(int *out) { *out = count; return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, int **out) {
    if (strncmp(uuid, "GPU-abc", 7)) return 6;
    *out = modes + (uuid[7] - '0');
    return 0;
}
int nvmlDeviceGetIndex(int *gpu, int *out) { *out = gpu - modes; return 0; }
int nvmlDeviceGetComputeMode(int *gpu, int *out) { *out = *gpu; return 0; }
int cuInit(int flags) { return count ? 0 : 100; }
int cuDriverGetVersion(int *out) { *out = cuda; return 0; }
"""
NOT_LOADED, MISMATCH = 9, 18
DEFAULT, PROHIBITED, EXCLUSIVE = 0, 2, 3

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="it needs gcc")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "driver.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=DRIVER, text=True, check=True)
    return ctypes.CDLL(str(path))


@pytest.fixture
def driver(library, monkeypatch, tmp_path):
    """driver(...) installs one. With `works`, torch sees its two GPUs, in the opposite order."""

    def install(status=0, cuda=13000, count=2, modes=(0, 0), works=False, has=("libnvidia-ml.so.1", "libcuda.so.1")):
        def load(name):
            if name not in has:
                raise OSError(f"{name}: cannot open shared object file")
            return library

        for name, value in {"status": status, "cuda": cuda, "count": count}.items():
            ctypes.c_int.in_dll(library, name).value = value
        (ctypes.c_int * 2).in_dll(library, "modes")[:] = modes
        for name, value in {"CDLL": load, "nvmlLib": None, "_nvmlGetFunctionPointer_cache": {}}.items():
            monkeypatch.setattr(pynvml, name, value)
        monkeypatch.setattr(machine, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": load}))
        cuda_module = SimpleNamespace(
            is_available=lambda: works,
            device_count=lambda: 2,
            get_device_properties=lambda gpu: SimpleNamespace(uuid=f"abc{1 - gpu}"),
        )
        monkeypatch.setattr(machine, "torch", SimpleNamespace(cuda=cuda_module, version=SimpleNamespace(cuda="13.0")))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2 * works)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=79 * 2**30))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))

    return install


@pytest.mark.parametrize("command", [["train"], ["train", "--dry-run"], ["verify"], ["serve"]])
def test_a_driver_too_old_for_torch_does_not_put_the_job_on_the_cpu(moerl, tiny_job, driver, command):
    job = tiny_job("vllm")
    driver(cuda=12040)
    status, _, error = moerl(*command, job.recipe)
    assert status == 2 and not job.run.path.exists(), error
    assert all(part in error for part in ("CUDA 12.4", "CUDA 13.0", "driver 580 or later", "CUDA_VISIBLE_DEVICES"))


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"cuda": 12080, "has": ["libcuda.so.1"]}, "supports CUDA 12.8, which is too old"),
        ({"status": MISMATCH}, "version mismatch.*Reboot"),
        ({}, r"torch cannot use it.*torch\.cuda\.init"),
    ],
)
def test_other_gpus_that_torch_cannot_use_are_refused_with_a_remedy(driver, state, message):
    driver(**state)
    with pytest.raises(InputError, match=message):
        machine.require_usable_machine()


def test_a_torch_without_cuda_is_named_as_the_cause(driver):
    driver()
    machine.torch.version.cuda = None
    with pytest.raises(InputError, match="built without CUDA"):
        machine.require_usable_machine()


@pytest.mark.parametrize(
    ("state", "visible"),
    [
        ({"has": []}, None),
        ({"status": NOT_LOADED}, None),
        ({"count": 0}, None),
        ({"count": 0, "has": ["libcuda.so.1"]}, None),
        ({"cuda": 12040}, ""),
        ({"status": MISMATCH}, "-1"),
    ],
)
def test_a_cpu_machine_needs_no_compiler_and_gets_no_warning(driver, monkeypatch, caplog, state, visible):
    driver(**state)
    monkeypatch.setenv("CC", "absent")
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    machine.require_usable_machine()
    machine.require_compute_mode([0, 0])
    assert not caplog.records


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"PATH": ""}, "neither gcc nor clang.*apt install gcc"),
        ({"CC": "gcc -O2"}, "CC='gcc -O2' is not a program"),
        ({"CC": "./without-libc"}, r"(?s)apt install libc6-dev.*\.h"),
    ],
)
def test_a_gpu_job_needs_a_compiler_that_works(driver, monkeypatch, tmp_path, variables, message):
    driver(works=True)
    monkeypatch.delenv("CC", raising=False)
    machine.require_usable_machine()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "without-libc").write_text('#!/bin/sh\nexec gcc -nostdinc "$@"\n')
    (tmp_path / "without-libc").chmod(0o755)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=message):
        machine.require_usable_machine()


@pytest.mark.parametrize(
    ("release", "majors", "is_refused"),
    [
        ("3.3.1", [9], False),
        ("3.4.0", [9], True),
        ("3.6.0+git9844da95", [8, 9], True),
        ("3.7.0", [9], True),
        ("3.7.1", [9], False),
        ("3.10.0", [9], False),
        ("3.6.0", [8, 10], False),
        ("3.6.0", [], False),
    ],
)
def test_a_triton_that_miscompiles_recurrent_layers_is_refused_on_hopper_alone(
    monkeypatch, release, majors, is_refused
):
    gpus = [SimpleNamespace(major=major) for major in majors]
    cuda = SimpleNamespace(is_available=gpus.__len__, device_count=gpus.__len__, get_device_properties=gpus.__getitem__)
    monkeypatch.setattr(machine, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__=release))
    with pytest.raises(InputError, match=r"wrong gradients.*Triton 3\.7\.1 or later") if is_refused else nullcontext():
        machine.require_sound_triton()


def test_a_gpu_job_needs_pythons_headers(monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    with pytest.raises(InputError, match=r"no Python\.h.*apt install python3\.\d+-dev"):
        machine.require_triton_compiler()


def placed(ranks, servers, per_node=2):
    settings = {"device": "cuda", "dtype": "bfloat16", "sampler_dtype": "bfloat16", "sampler_shares_device": False}
    return Placement(**settings, layout=Layout(ranks), servers=servers, gpus_per_node=per_node)


@pytest.mark.parametrize(
    ("modes", "placement", "node", "has_teacher", "message"),
    [
        ((DEFAULT, DEFAULT), placed(2, ((0, 1),)), 0, True, None),
        ((EXCLUSIVE, EXCLUSIVE), placed(1, ((1,),)), 0, False, None),
        ((PROHIBITED, DEFAULT), placed(1, ((0,),)), 0, False, None),
        ((DEFAULT, EXCLUSIVE), placed(1, ((0,),)), 0, False, "GPU 0's .* 2 processes.*--id=1 --compute-mode=DEFAULT"),
        ((DEFAULT, EXCLUSIVE), placed(1, ()), 0, True, "GPU 0's .* 2 processes"),
        ((PROHIBITED, DEFAULT), placed(2, ()), 0, False, "GPU 1's compute mode is Prohibited.*--id=0"),
        ((EXCLUSIVE, DEFAULT), placed(4, ((3,),)), 0, False, None),
        ((EXCLUSIVE, DEFAULT), placed(4, ((3,),)), 1, False, "GPU 1's .* 2 processes"),
    ],
)
def test_a_compute_mode_is_refused_only_where_it_would_turn_a_process_away(
    driver, caplog, modes, placement, node, has_teacher, message
):
    driver(works=True, modes=modes)
    if message:
        with pytest.raises(InputError, match=message):
            require_room_for_processes(placement, node, has_teacher)
    else:
        require_room_for_processes(placement, node, has_teacher)
    assert not caplog.records


def test_a_colocated_job_is_refused_on_an_exclusive_gpu(moerl, tiny_job, driver):
    job = tiny_job("vllm")
    driver(works=True, modes=(EXCLUSIVE, EXCLUSIVE))
    status, _, error = moerl("train", job.recipe, "cluster.max_gpus=1")
    assert status == 2 and "Exclusive_Process" in error and not job.run.path.exists(), error


def test_processes_may_share_an_exclusive_gpu_through_the_multi_process_service(driver, tmp_path, caplog):
    driver(works=True, modes=(EXCLUSIVE, EXCLUSIVE))
    (tmp_path / "control").touch()
    machine.require_compute_mode([0, 0])
    assert not caplog.records


def test_without_nvml_a_gpu_job_starts_and_says_what_was_not_checked(driver, caplog):
    driver(works=True, has=[])
    machine.require_usable_machine()
    machine.require_compute_mode([0, 0])
    assert "compute mode was not checked" in caplog.text


def test_every_node_hears_of_another_nodes_driver(tiny_job, driver, monkeypatch):
    monkeypatch.setenv("MOERL_ADDRESS", "127.0.0.1")
    recipe = load_recipe(tiny_job().recipe, ["cluster.nodes=3"])
    driver(cuda=12040)
    following = [in_thread(cluster.follow, recipe, node) for node in (1, 2)]
    with pytest.raises(InputError, match="on node 1, This machine's NVIDIA driver") as refusal, supervising(recipe):
        pass
    assert "on node 2" in str(refusal.value)
    for follower in following:
        with pytest.raises(InputError, match="on node 1"):
            follower.result(30)
