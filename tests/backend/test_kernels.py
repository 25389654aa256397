"""The `te` back end. Stand-ins with Transformer Engine's parameter names and call signatures test it on a CPU."""

import ast
import inspect
import subprocess
import sys
from functools import cache
from importlib import util
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from moerl.backend import build, parallel
from moerl.backend.attention import _Attend
from moerl.backend.build import TESpecProvider, kernels_of
from moerl.backend.layers import RMSNorm
from moerl.batch import divide_update
from moerl.runtime import vendors
from moerl.runtime.job import Layout
from tests.support.gradients import actual_gradients, expected_gradients
from tests.support.jobs import ROOT
from tests.support.models import ARCH
from tests.support.oracle import assert_close_by_tensor
from tests.support.training import (
    make_recipe,
    random_sequences,
    updates_through_checkpoints,
    whole_weights,
)

REAL = TESpecProvider()


@cache
def _attention_signature(method):
    """From Megatron's source, because without Transformer Engine its class is a mock."""
    module = ast.parse(inspect.getsource(sys.modules["megatron.core.extensions.transformer_engine"]))
    (wrapper,) = (node for node in module.body if getattr(node, "name", "") == "TEDotProductAttention")
    (arguments,) = (node.args for node in wrapper.body if getattr(node, "name", "") == method)
    required = len(arguments.args) - len(arguments.defaults)
    return eval(f"lambda {', '.join(arg.arg + '=0' * (i >= required) for i, arg in enumerate(arguments.args))}: None")


class _Attention(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        _attention_signature("__init__")(self, **options)
        self.scale = options["softmax_scale"]

    def forward(self, *tensors, **options):
        _attention_signature("forward")(self, *tensors, **options)
        return _Attend.apply(*tensors[:3], None, options["packed_seq_params"].spans, None, self.scale).flatten(1)


class _GroupedLinear(torch.nn.Module):
    def __init__(self, count, *shape):
        super().__init__()
        for index in range(count):
            self.register_parameter(f"weight{index}", torch.nn.Parameter(torch.empty(shape)))

    def forward(self, tokens, counts):
        return torch.cat(
            [rows @ weight.T for rows, weight in zip(tokens.split(counts), self.parameters(), strict=True)]
        )


class _Experts(torch.nn.Module):
    def __init__(self, count, config, **_):
        super().__init__()
        self.linear_fc1 = _GroupedLinear(count, 2 * config.moe_ffn_hidden_size, config.hidden_size)
        self.linear_fc2 = _GroupedLinear(count, config.hidden_size, config.moe_ffn_hidden_size)

    def forward(self, tokens, counts, gates):
        gate, up = self.linear_fc1(tokens, counts.tolist()).chunk(2, dim=-1)
        return self.linear_fc2(F.silu(gate) * up * gates[:, None], counts.tolist()), None


def _with_stand_ins(function, *args, **kwargs):
    provider = mock.create_autospec(REAL, instance=True)
    provider.layer_norm.return_value, provider.core_attention.return_value = RMSNorm, _Attention
    provider.grouped_mlp_modules.return_value = _Experts
    with mock.patch.object(build, "TESpecProvider", lambda: provider), mock.patch.object(vendors, "is_loaded"):
        return function(*args, **kwargs)


@pytest.mark.parametrize("variant", ["qwen", "deepseek"])
def test_parameters_by_expert_go_through_the_same_maps(ranks, tiny_model, variant):
    folder, sequences, layout = tiny_model(variant), random_sequences(), Layout(2, 2, tensor=2)
    shares = divide_update(sequences, 1, 64)
    actual = ranks(2).run(_with_stand_ins, actual_gradients, folder, shares, layout, model={"backend": "te"})[0]
    assert_close_by_tensor(actual, expected_gradients(folder, sequences), 1e-4)


def _updates_through_checkpoints(folder, checkpoints, backends):
    recipes = [make_recipe(model={"backend": backend}, optimizer={"eps": 1e-4}) for backend in backends]
    *_, trainer = updates_through_checkpoints(folder, checkpoints, recipes, 2)
    return whole_weights(trainer)


def test_a_checkpoint_from_one_back_end_loads_in_the_other(ranks, tiny_model, tmp_path):
    mixed, plain = (
        ranks(2).run(_with_stand_ins, _updates_through_checkpoints, tiny_model(), tmp_path / backends[0], backends)[0]
        for backends in (["te", "torch", "te"], ["torch"] * 3)
    )
    assert_close_by_tensor(mixed, plain, 1e-4)


def test_the_te_back_end_is_never_built_from_megatrons_mocks():
    with pytest.raises(RuntimeError, match=r"needs moerl\.runtime\.vendors\.load"):
        kernels_of("te", ARCH)


def check_real_gradients(*folders):
    parallel.connect()
    for folder in map(Path, folders):
        sequences = random_sequences()
        actual = actual_gradients(folder, divide_update(sequences, 1, 64), 1, torch.bfloat16, model={"backend": "te"})
        assert_close_by_tensor(actual, expected_gradients(folder, sequences), 0.1)
    parallel.disconnect()


@pytest.mark.gpu
def test_transformer_engines_own_gradients_are_near_transformers(tiny_model):
    if util.find_spec("transformer_engine") is None or not torch.cuda.is_available():
        pytest.skip("it needs Transformer Engine and a GPU")
    # This process has imported Megatron without it.
    code = (
        "import sys, moerl.runtime.vendors; moerl.runtime.vendors.load(); import tests.backend.test_kernels as module"
    )
    command = [sys.executable, "-c", f"{code}; module.check_real_gradients(*sys.argv[1:])"]
    subprocess.run([*command, tiny_model("qwen"), tiny_model("deepseek")], cwd=ROOT, check=True)
