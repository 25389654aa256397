"""Every kind of block against transformers, in each layout, and what packing and shared prompts must not leak."""

from dataclasses import replace
from importlib import util
from unittest import mock

import pytest
import simulated_h100
import torch

from moerl.batch import MicroBatch, divide_update
from moerl.routing import RouterInputs
from moerl.runtime.job import Layout
from tests.support.gradients import actual_gradients, expected_gradients
from tests.support.jobs import MOERL
from tests.support.layouts import PP, TP
from tests.support.marks import skip_if_triton_miscompiles, slow
from tests.support.models import DENSE, VOCAB
from tests.support.oracle import Oracle, assert_close_by_tensor
from tests.support.training import grouped_sequences, make_trainer

VARIANTS = [
    "glm-flash",
    "qwen35",
    "qwen35-dense",
    "qwen-next",
    "gpt-oss",
    "nemotron",
    "nemotron-latent",
    "granite-hybrid",
    "granite-hybrid-dense",
    "llama",
    "qwen2",
]
STATEFUL = ["qwen35", "gpt-oss", "nemotron", "granite-hybrid"]
EP = Layout(2, 2)


def _sequences():
    """Prompts of 8, 5 and 2 tokens, so longer and shorter than the window and the convolution. One has no response."""
    return grouped_sequences((1, 70, 7), (1, 1), (4, 2, 9))


def _logprobs(folder, sequences, layout, share_prompts):
    batch = MicroBatch.pack(sequences, None, share_prompts)
    trainer = make_trainer(folder, ep=layout)
    return trainer.score([batch], [RouterInputs(batch.routes)], 1.0, lambda _, scores: scores.logprobs)[0]


def _expected_logprobs(folder, sequences):
    oracle = Oracle(folder)
    return torch.cat([oracle.logprobs(each.prompt_ids, each.response_ids, routes=each.routes) for each in sequences])


def _assert_matches_transformers(ranks, folder, layout, share_prompts):
    sequences = _sequences()
    shares = divide_update(sequences, layout.data, 96, share_prompts)
    options = {"train": {"recompute": share_prompts, "share_prompts": share_prompts}}
    actual = ranks(layout.ranks).run(actual_gradients, folder, shares, layout, **options)[0]
    assert_close_by_tensor(actual, expected_gradients(folder, sequences), 1e-4)
    logprobs = ranks(layout.ranks).run(_logprobs, folder, sequences, layout, share_prompts)[0]
    assert (logprobs - _expected_logprobs(folder, sequences)).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("layout", "share_prompts"),
    [
        (Layout(), False),
        *((layout, True) for layout in (Layout(), EP, TP, PP)),
        *(slow(layout, False) for layout in (EP, TP, PP)),
    ],
    ids=str,
)
@pytest.mark.parametrize("variant", VARIANTS)
def test_logprobs_and_gradients_are_transformers(ranks, tiny_model, variant, layout, share_prompts):
    layout = replace(layout, expert=1) if variant in DENSE else layout
    _assert_matches_transformers(ranks, tiny_model(variant), layout, share_prompts)


@pytest.mark.parametrize("variant", ["qwen35", "gpt-oss", "nemotron", slow("granite-hybrid"), slow("qwen")])
def test_tensor_ranks_may_outnumber_kv_heads_and_mamba_groups(ranks, tiny_model, variant):
    _assert_matches_transformers(ranks, tiny_model(variant), Layout(4, 2, tensor=4), share_prompts=True)


@pytest.mark.parametrize("share_prompts", [False, True], ids=["whole", "shared"])
@pytest.mark.parametrize("variant", STATEFUL)
def test_changing_one_sequence_changes_no_other(ranks, tiny_model, variant, share_prompts):
    def changes():
        sequences = _sequences()
        before = _logprobs(tiny_model(variant), sequences, Layout(), share_prompts)
        owners = MicroBatch.pack(sequences).sequence
        for index in (1, 4, 5):  # a response between two others, a prompt alone, and a prompt before another
            field = "prompt_ids" if index > 1 else "response_ids"
            other = replace(sequences[index], **{field: [(t + 1) % VOCAB for t in getattr(sequences[index], field)]})
            altered = [*sequences[:index], other, *sequences[index + 1 :]]
            moved = (_logprobs(tiny_model(variant), altered, Layout(), share_prompts) - before).abs()
            assert moved[owners == index].max() > 0.01 and moved[owners != index].max() < 1e-5

    ranks(1).run(changes)


@pytest.mark.parametrize(
    ("variant", "operator"),
    [
        ("qwen35", "delta_rule"),
        ("qwen35", "convolve"),
        ("nemotron", "selective_scan"),
        ("nemotron", "convolve"),
        ("granite-hybrid", "selective_scan"),
    ],
)
def test_a_response_that_starts_afresh_is_far_from_transformers(ranks, tiny_model, variant, operator):
    """The models decay slowly enough that the tests above would notice a lost state or history."""

    def without_hand_over():
        from moerl.backend import recurrence

        real = getattr(recurrence, operator)

        def broken(*arguments):
            *tensors, lineage = arguments
            return real(*tensors, replace(lineage, parents=(-1,) * len(lineage.parents)))

        with mock.patch.object(recurrence, operator, broken):
            return _logprobs(tiny_model(variant), _sequences(), Layout(), share_prompts=True)

    (logprobs,) = ranks(1).run(without_hand_over)
    assert (logprobs - _expected_logprobs(tiny_model(variant), _sequences())).abs().max() > 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["glm-flash", "qwen35", "gpt-oss", "nemotron-latent", "granite-hybrid", "llama"])
def test_bfloat16_gradients_are_near_transformers(ranks, tiny_model, variant):
    if variant in ("qwen35", "nemotron-latent", "granite-hybrid"):
        skip_if_triton_miscompiles()
    sequences, folder = _sequences(), tiny_model(variant)
    shares = divide_update(sequences, 1, 128, share_prompts=True)
    (actual,) = ranks(1).run(actual_gradients, folder, shares, 1, torch.bfloat16, train={"recompute": True})
    assert_close_by_tensor(actual, expected_gradients(folder, sequences), 0.1)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(util.find_spec("vllm") is None or simulated_h100.is_active(), reason="it needs vLLM's kernels")
@pytest.mark.parametrize("variant", ["qwen35", "gpt-oss", "nemotron"])
def test_vllm_agrees_in_bfloat16_on_this_device(tiny_job, variant):
    """On a GPU, vLLM has other code for these than on a CPU."""
    if variant != "gpt-oss":
        skip_if_triton_miscompiles()
    job = tiny_job("vllm", variant)
    status, output = job.execute(*MOERL, "verify", job.recipe, "cluster.trainer_ranks=1", "model.dtype=bfloat16")
    assert status == 0, output
