"""A colocated vLLM server in bfloat16. With --gpu it has a GPU's kernels, CUDA IPC and real sleep."""

import gc
from contextlib import ExitStack
from importlib import util

import numpy as np
import psutil
import pytest
import torch

from moerl import vllm_plugin
from moerl.inference import fp8
from moerl.inference.engine import Sampling
from moerl.inference.vllm_http import Server
from moerl.models.spec import ModelSpec
from moerl.models.weight_map import in_chunks
from moerl.planning.placement import place
from moerl.routing import checked_routes
from moerl.supervisor.processes import Children, free_ports, interface_variables
from moerl.supervisor.servers import monitor_server
from tests.support.jobs import assert_all_end
from tests.support.models import EXPERTS, LAYERS, TOP_K
from tests.support.oracle import Oracle
from tests.support.servers import PROMPTS, SECRET, client, poll_until, shake
from tests.support.training import make_recipe

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(util.find_spec("vllm") is None, reason="it needs vLLM"),
]
RECIPE = make_recipe(
    model={"dtype": "bfloat16"}, offload={"trainer": True}, rollout={"max_concurrent": 8, "kv_cache_gib": 0.05}
)
ROUNDING = 0.03


class Colocated:
    def __init__(self, spec, children, scratch):
        gpus = int(torch.cuda.is_available())
        gc.collect()
        torch.cuda.empty_cache()  # vLLM starts only on a nearly free GPU
        server, placement = (
            Server("vllm", f"http://127.0.0.1:{free_ports(1)[0]}", SECRET),
            place(RECIPE, spec.arch, gpus),
        )
        vllm_plugin.advertise(scratch)
        settings = placement.servers[0], 500, scratch, interface_variables("127.0.0.1")
        monitor = monitor_server(children, server, spec, RECIPE, placement, *settings)
        poll_until(monitor, lambda: monitor.has_been_up)
        self.child, self.engine, self.version = children["vllm"], client([server], spec, RECIPE, scratch, gpus), 0

    def load(self, weights):
        """A tensor at a time, and sorted so that one module's arrive far apart."""
        self.version += 1
        rounded = {name: weights[name].bfloat16() for name in sorted(weights, key=lambda name: name[::-1])}
        self.engine.load_weights(in_chunks([rounded], 1), self.version)

    def sample(self):
        groups = self.engine.generate(PROMPTS, Sampling(4, 8, 1.0, ()))
        return [(prompt, each) for prompt, group in zip(PROMPTS, groups, strict=True) for each in group]


@pytest.fixture(scope="module")
def running():
    with ExitStack() as stack:
        yield stack, []


@pytest.fixture
def server(running, tiny_model, tmp_path_factory):
    """The tests share one for as long as it lives."""
    stack, started = running
    if not started or started[-1].child.process.poll() is not None:
        scratch = tmp_path_factory.mktemp("vllm")
        started.append(Colocated(ModelSpec.read(tiny_model()), stack.enter_context(Children(scratch)), scratch))
    return started[-1]


def gap(oracle, samples):
    """The worst response's mean, under its own routes, because rounding flips a few."""
    return max(
        np.abs(
            completion.logprobs - oracle.logprobs(prompt.ids, completion.ids, routes=completion.routes).detach().numpy()
        ).mean()
        for prompt, completion in samples
    )


@pytest.mark.parametrize("sleeps", [False, True], ids=["awake", "after-sleep"])
def test_each_of_three_syncs_replaces_the_weights_and_the_cached_prompts(server, tiny_model, sleeps):
    base, oracle = Oracle(tiny_model()), Oracle(tiny_model())
    server.load(base.weights())
    samples = server.sample()  # fills the prefix cache
    for seed in range(3):
        weights = shake(oracle, seed)
        assert gap(oracle, samples) > 3 * ROUNDING, "the change must be large enough to see"
        if sleeps:
            server.engine.sync.sleep()
        server.load(weights)
        samples = server.sample()
        assert gap(oracle, samples) < ROUNDING < gap(base, samples)


def test_captured_routes_are_the_models_whether_the_prompt_is_cold_or_cached(server, tiny_model):
    oracle = Oracle(tiny_model())
    server.load(oracle.weights())
    for prompt, completion in server.sample() + server.sample():
        routes = checked_routes(completion.routes, (len(prompt.ids) + len(completion.ids) - 1, LAYERS, TOP_K), EXPERTS)
        oracle.logprobs(prompt.ids, completion.ids, routes=routes)
        # Rounding may swap two experts that are nearly tied, and no others.
        logits = oracle.router_logits.detach()
        worst_used = logits.gather(2, torch.from_numpy(routes).long()).amin(-1)
        assert (logits.topk(TOP_K).values[..., -1] - worst_used).max() < 0.15


@pytest.mark.skipif(not torch.cuda.is_available(), reason="vLLM has this kernel only on a GPU")
def test_vllms_fp8_kernel_rounds_as_the_weight_check_expects():
    from vllm._custom_ops import scaled_fp8_quant

    torch.manual_seed(0)
    weight = (torch.randn(4096, 2048, device="cuda") / 50).bfloat16()
    rounded, scales = scaled_fp8_quant(weight, use_per_token_if_dynamic=True)
    assert torch.equal((rounded.float() * scales).bfloat16(), fp8.round_rows(weight))


def test_no_process_keeps_the_device_once_the_supervisors_pipe_closes(server, tiny_model):
    server.load(Oracle(tiny_model()).weights())
    server.sample()
    processes = psutil.Process(server.child.process.pid).children(recursive=True)
    assert len(processes) > 1, "the engine has a process of its own"
    server.child.release()  # all that the reaper sees of a killed supervisor
    assert_all_end(processes, seconds=10)
    server.child.process.wait()
