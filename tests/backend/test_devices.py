"""The code that differs on a GPU, in bfloat16. With --gpu these run on it; otherwise they check the CPU's."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from moerl.backend import attention, parallel
from moerl.backend.head import logprobs_and_entropy
from moerl.backend.packed import Packed
from moerl.batch import MicroBatch, divide_step, divide_update
from moerl.routing import RouterInputs
from moerl.runtime.job import Layout
from moerl.training.supervised import supervised_update
from tests.support.gradients import actual_gradients, expected_gradients, train_step
from tests.support.models import ARCH, assert_identical
from tests.support.oracle import Oracle, assert_close_by_tensor
from tests.support.training import (
    grouped_sequences,
    make_recipe,
    make_trainer,
    optimizer_view,
    random_sequences,
    score_packed,
    whole_weights,
)


@pytest.fixture(autouse=True)
def connected(ranks):
    ranks(1).run(lambda: None)


def _packed(device, share_prompts):
    batch = MicroBatch.pack(grouped_sequences((1, 130, 7), (1, 1), (4, 64, 4)), None, share_prompts).to(device)
    parallel.set_layout(Layout())
    return batch, Packed.describe(batch, ARCH, (torch.zeros(32, device=device), 1.0), torch.bfloat16, RouterInputs())


def _bfloat16(*shape, device):
    return torch.randn(shape).to(device, torch.bfloat16).requires_grad_()


def _values_and_gradients(outputs, inputs):
    upstream = [torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out) for out in outputs]
    return dict(enumerate(t.detach().float() for t in (*outputs, *torch.autograd.grad(outputs, inputs, upstream))))


@pytest.mark.gpu
@pytest.mark.parametrize("share_prompts", [False, True])
@pytest.mark.parametrize(("window", "has_sinks"), [(None, False), (None, True), (6, True)])
def test_attention_is_causal_and_stays_within_each_sequence_and_window(share_prompts, window, has_sinks):
    torch.manual_seed(0)
    device = parallel.device()
    batch, packed = _packed(device, share_prompts)
    inputs = [_bfloat16(len(batch.tokens), heads, 64, device=device) for heads in (4, 2, 2)]
    sinks = _bfloat16(4, device=device) if has_sinks else None
    actual = attention.PackedAttention(0.1, window)(*inputs, packed, sinks)

    q, k, v = (heads.double().repeat_interleave(4 // heads.shape[1], dim=1) for heads in inputs)
    visible = torch.zeros(len(q), len(q), dtype=torch.bool, device=device)
    earlier, later = (batch.reader[:, None] == batch.reader).triu().nonzero().T
    visible[batch.reads[later], batch.reads[earlier]] = True
    if window:
        visible &= batch.positions[:, None] - batch.positions < window
    scores = (0.1 * torch.einsum("qhd,khd->hqk", q, k)).masked_fill(~visible, -torch.inf)
    if has_sinks:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(-1, len(q), 1)], dim=-1)
        inputs.append(sinks)
    expected = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(q)], v)
    assert_close_by_tensor(_values_and_gradients([actual], inputs), _values_and_gradients([expected], inputs), 0.02)


@pytest.mark.parametrize("window", [None, 6])
def test_the_variable_length_calls_fit_the_installed_torch(window):
    """Meta tensors run torch's own argument checks and shape rules without the CUDA kernel."""
    batch, packed = _packed("meta", share_prompts=True)
    inputs = [_bfloat16(len(batch.tokens), heads, 64, device="meta") for heads in (4, 2, 2)]
    output = attention.PackedAttention(0.1, window)(*inputs, packed)
    gradients = torch.autograd.grad(output.sum(), inputs)
    assert [tensor.shape for tensor in (output, *gradients)] == [tensor.shape for tensor in (inputs[0], *inputs)]


@pytest.mark.gpu
def test_the_head_gives_float32_results_from_bfloat16():
    torch.manual_seed(0)
    device = parallel.device()
    inputs = _bfloat16(50, 64, device=device), _bfloat16(256, 64, device=device)
    targets = torch.randint(131, (50,), device=device)
    logprobs, entropy = logprobs_and_entropy(*inputs, targets[:, None], vocab=131, scale=0.2, chunk=48)
    actual = logprobs[:, 0], entropy
    logits = inputs[0].double() @ inputs[1][:131].double().T * 0.2
    expected = -F.cross_entropy(logits, targets, reduction="none"), torch.special.entr(logits.softmax(-1)).sum(-1)
    assert {tensor.dtype for tensor in actual} == {torch.float32}
    assert_close_by_tensor(_values_and_gradients(actual, inputs), _values_and_gradients(expected, inputs), 0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["qwen", "granite"])
@pytest.mark.parametrize("experts", [8, 3], ids=["all-experts-used", "some-experts-idle"])
@pytest.mark.parametrize("recompute", [False, True], ids=["stored", "recomputed"])
def test_bfloat16_gradients_with_replay_are_near_float32_transformers(ranks, tiny_model, variant, experts, recompute):
    folder, sequences = tiny_model(variant), random_sequences(experts=experts)
    (share,) = divide_update(sequences, 1, 64)
    shares = [replace(share, micro_batches=[*share.micro_batches, MicroBatch.pack([])])]
    (actual,) = ranks(1).run(actual_gradients, folder, shares, 1, torch.bfloat16, train={"recompute": recompute})
    assert_close_by_tensor(actual, expected_gradients(folder, sequences), 0.1)


@pytest.mark.gpu
def test_experts_without_tokens_still_give_a_gradient_to_all_that_other_ranks_wait_for(tiny_model):
    experts = make_trainer(tiny_model(), dtype=torch.bfloat16).model.decoder.layers[1].mlp.experts
    tokens, gates = _bfloat16(0, 64, device=parallel.device()), torch.ones(0, device=parallel.device()).requires_grad_()
    output = experts(tokens, torch.zeros(8, dtype=torch.int32), gates, blank=False)
    gradients = torch.autograd.grad(output.sum(), [tokens, gates, *experts.parameters()])
    assert (output.shape, output.dtype) == (tokens.shape, tokens.dtype) and not any(
        gradient.any() for gradient in gradients
    )


def _two_gradient_norms(folder, groups):
    recipe = make_recipe(objective={"clip_low": None, "clip_high": None}, train={"recompute": True})
    trainer = make_trainer(folder, recipe, parallel.world_size(), torch.bfloat16)
    shares = divide_step(groups, 1, parallel.world_size(), 64)[parallel.data_rank()]
    return [train_step(trainer, shares, recipe, [1e-4])["optim/grad_norm"] for _ in range(2)]


@pytest.mark.gpu
def test_two_bfloat16_steps_with_every_token_routed_to_rank_0_match_one_rank(ranks, tiny_model):
    if torch.cuda.device_count() == 1:
        pytest.skip("it needs two GPUs")
    groups = [random_sequences((5, 30), seed=seed, experts=4) for seed in range(2)]
    (expected,), by_rank = (ranks(size).run(_two_gradient_norms, tiny_model(), groups) for size in (1, 2))
    assert by_rank == [pytest.approx(expected, rel=0.05)] * 2 and min(expected) > 0


@pytest.mark.gpu
def test_a_bfloat16_checkpoint_restores_and_trains_on(ranks, tiny_model, tmp_path):
    def check():
        sequences = random_sequences()
        first = make_trainer(tiny_model(), dtype=torch.bfloat16)
        supervised_update(first, sequences, 1e-3, 64)
        first.begin_checkpoint(tmp_path).result()
        weights, moments = whole_weights(first), optimizer_view(first, lambda span: span.state["exp_avg"])
        second = make_trainer(tiny_model(), dtype=torch.bfloat16)
        second.load(tmp_path)
        assert_identical(whole_weights(second), weights)
        assert_identical(optimizer_view(second, lambda span: span.state["exp_avg"]), moments)
        before = score_packed(second, sequences).logprobs.mean()
        supervised_update(second, sequences, 1e-3, 64)
        assert score_packed(second, sequences).logprobs.mean() > before

    ranks(1).run(check)


@pytest.mark.gpu
def test_the_bfloat16_sampler_and_trainer_agree_under_replay(ranks, tiny_model):
    from moerl.batch import TokenSequence
    from moerl.inference.engine import Prompt, Sampling
    from moerl.inference.transformers_engine import TransformersEngine

    def gap():
        trainer = make_trainer(tiny_model("granite"), dtype=torch.bfloat16)
        engine = TransformersEngine(trainer.spec, trainer.dtype, trainer.device, make_recipe().rollout, 64)
        engine.load_weights([Oracle(tiny_model("granite")).weights()], version=0)
        (group,) = engine.generate([Prompt([5, 6, 7], 0)], Sampling(8, 24, 1.0, (0,)))
        sequences = [TokenSequence([5, 6, 7], each.ids, 0.0, each.logprobs, each.routes) for each in group]
        logprobs = score_packed(trainer, sequences, replay=True).logprobs.cpu()
        return (logprobs - MicroBatch.pack(sequences).sampler_logprobs).abs().mean()

    assert ranks(1).run(gap)[0] < 0.02
