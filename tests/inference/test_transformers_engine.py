"""What the in-process engine leaves out, and what it rounds. `test_engines.py` holds its results to transformers'."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from moerl.errors import RunError
from moerl.inference import in_process_memory, transformers_engine
from moerl.inference.engine import Prompt, Sampling
from moerl.models.spec import ModelSpec
from moerl.planning.placement import place
from tests.support.marks import slow
from tests.support.memory import TensorMemory
from tests.support.oracle import Oracle
from tests.support.training import make_recipe


def test_each_prompt_is_read_once_and_finished_rows_leave_without_changing_the_others(tiny_model, monkeypatch):
    spec, oracle, shapes = ModelSpec.read(tiny_model()), Oracle(tiny_model()), []
    engine = transformers_engine.TransformersEngine(spec, torch.float32, torch.device("cpu"), make_recipe().rollout, 64)
    engine.load_weights([oracle.weights()], version=0)
    engine._model.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
    prompts = [Prompt([5, 6, 7], 0, 3), Prompt([8], 10, 80), Prompt([9, 9], 20, 1)]

    def sample():
        return [each for group in engine.generate(prompts, Sampling(4, 80, 1.0, (10**6,))) for each in group]

    dropping = sample()
    assert shapes == [(3, 3)] + [(8, 1)] * 2 + [(4, 1)] * 77
    expected = oracle.logprobs([8], dropping[4].ids).detach()
    np.testing.assert_allclose(dropping[4].logprobs, expected, atol=1e-4)
    assert np.array_equal(np.sort(dropping[4].routes), np.sort(oracle.routes))

    monkeypatch.setattr(transformers_engine, "_WORTH_DROPPING", 0)
    assert [each.ids for each in sample()] == [each.ids for each in dropping] and shapes[-1] == (8, 1)


def loaded(folder, dtype, **rollout):
    config, oracle = make_recipe(rollout=rollout).rollout, Oracle(folder)
    engine = transformers_engine.TransformersEngine(ModelSpec.read(folder), dtype, torch.device("cpu"), config, 64)
    engine.load_weights([oracle.weights()], version=0)
    return engine, oracle.weights()


@pytest.mark.parametrize("variant", ["glm-flash", "qwen35", "qwen-next", "gpt-oss", "nemotron", "granite-hybrid"])
def test_states_and_windows_follow_their_rows_through_padding_and_dropping(tiny_model, variant):
    (engine, _), oracle = loaded(tiny_model(variant), torch.float32), Oracle(tiny_model(variant))
    prompts = [Prompt([5, 6], 0, 3), Prompt(list(range(3, 50)), 10, 12), Prompt([9], 20, 9)]
    for prompt, group in zip(prompts, engine.generate(prompts, Sampling(2, 12, 1.0, ())), strict=True):
        for completion in group:
            expected = oracle.logprobs(prompt.ids, completion.ids).detach()
            np.testing.assert_allclose(completion.logprobs, expected, atol=1e-4)
            assert np.array_equal(np.sort(completion.routes), np.sort(oracle.routes))


@pytest.mark.parametrize("variant", ["gpt-oss", "glm-flash", slow("nemotron"), slow("granite"), slow("deepseek")])
def test_a_prompt_is_cached_once_however_unequally_its_rows_are_spread(tiny_model, variant):
    (engine, _), oracle, held = loaded(tiny_model(variant), torch.float32), Oracle(tiny_model(variant)), []
    engine._model.register_forward_hook(
        lambda _, inputs, output: held.append(
            {len(each.prompts[0]) for each in inputs[3].layers if hasattr(each, "prompts")}
        )
    )
    popular, others = list(range(3, 20)), [[5, 6], [7], [8, 9, 10]]
    rows = [Prompt(ids, seed, 36 - 3 * seed) for seed, ids in enumerate([popular] * 4 + others + [popular] * 5)]
    for row, (completion,) in zip(rows, engine.generate(rows, Sampling(1, 36, 1.0, ())), strict=True):
        np.testing.assert_allclose(completion.logprobs, oracle.logprobs(row.ids, completion.ids).detach(), atol=1e-4)
    assert (held[0], held[1], held[-1]) == ({4}, {5}, {1})  # nine rows are too many for one group


@pytest.mark.parametrize("variant", ["granite", "gpt-oss", "nemotron"])
def test_small_experts_give_what_transformers_loop_does(tiny_model, variant):
    (engine, _), random = loaded(tiny_model(variant), torch.float32), torch.Generator().manual_seed(0)
    stock = AutoModelForCausalLM.from_pretrained(tiny_model(variant), experts_implementation="eager")
    name, experts = next(each for each in engine._model.named_modules() if each[0].endswith(".experts"))
    width = (experts.down_proj if experts.is_transposed else experts.down_proj.mT).shape[-1]
    for tokens, sums_rows in ((1, True), (9, True), (200, False)):
        gates, chosen = torch.rand(tokens, experts.num_experts, generator=random).topk(2)
        inputs = torch.randn(tokens, width, generator=random), chosen, gates
        with patch.object(F, "embedding_bag", wraps=F.embedding_bag) as summing:
            torch.testing.assert_close(experts(*inputs), stock.get_submodule(name)(*inputs), atol=1e-4, rtol=1e-4)
        assert summing.called == sums_rows


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["gpt-oss", "glm-flash", "qwen35"])
def test_bfloat16_decoding_is_as_close_to_float32_as_transformers_own_pass(tiny_model, variant):
    device, oracle = torch.device("cuda" if torch.cuda.is_available() else "cpu"), Oracle(tiny_model(variant))
    spec, config = ModelSpec.read(tiny_model(variant)), make_recipe().rollout
    engine = transformers_engine.TransformersEngine(spec, torch.bfloat16, device, config, 64)
    engine.load_weights([oracle.weights()], version=0)
    stock = AutoModelForCausalLM.from_pretrained(
        tiny_model(variant), dtype=torch.bfloat16, experts_implementation="eager"
    )
    prompts, ours, theirs = [Prompt([5, 6], 0, 7), Prompt(list(range(3, 30)), 10)], [], []
    for prompt, group in zip(prompts, engine.generate(prompts, Sampling(4, 10, 1.0, ())), strict=True):
        for each in group:
            exact = oracle.logprobs(prompt.ids, each.ids).detach()
            logits = stock(torch.tensor([prompt.ids + each.ids])).logits[0, len(prompt.ids) - 1 : -1].detach()
            ours += (torch.tensor(each.logprobs) - exact).abs().tolist()
            theirs += (logits.float().log_softmax(-1)[range(len(exact)), each.ids] - exact).abs().tolist()
    assert np.median(ours) < 2 * np.median(theirs)


@pytest.mark.parametrize("variant", ["gpt-oss", slow("qwen"), slow("glm-flash"), slow("qwen35"), slow("nemotron")])
def test_the_plan_bounds_a_rows_memory_closely(tiny_model, variant):
    (engine, _), arch = loaded(tiny_model(variant), torch.float32), ModelSpec.read(tiny_model(variant)).arch
    recipe = make_recipe(rollout={"engine": "transformers", "max_new_tokens": 120})
    with TensorMemory(ignored=[*engine._model.parameters(), *engine._model.buffers()]) as memory:
        # The most is held when a few rows are dropped near the end, which copies the rest.
        rows = [Prompt([5, 6, 7, 8] if row % 2 else [9], row, 118 if row < 2 else 120) for row in range(16)]
        engine.generate(rows, Sampling(1, 120, 1.0, ()))
    planned = 16 * in_process_memory.row_bytes(arch, recipe, place(recipe, arch, 0), 124)
    print(f"planned {planned / memory.peak - 1:+.0%}")
    assert memory.peak <= planned <= 1.1 * memory.peak


FAMILIES = ["gpt-oss", "nemotron", *map(slow, ["qwen", "granite", "glm-flash", "qwen35", "granite-hybrid", "llama"])]


@pytest.mark.parametrize("variant", FAMILIES)
def test_prompts_that_are_prefilled_in_several_passes_give_transformers_log_probs(tiny_model, monkeypatch, variant):
    (engine, _), oracle, passes = loaded(tiny_model(variant), torch.float32), Oracle(tiny_model(variant)), []
    monkeypatch.setattr(transformers_engine, "prompts_per_pass", lambda *_: 2)
    engine._model.register_forward_pre_hook(lambda _, inputs: passes.append(tuple(inputs[0].shape)))
    prompts = [Prompt(list(range(3 + row, 5 + 4 * row)), 10 * row, 9 - row) for row in (3, 0, 4, 1, 2)]
    for prompt, group in zip(prompts, engine.generate(prompts, Sampling(2, 9, 1.0, ())), strict=True):
        for each in group:
            np.testing.assert_allclose(each.logprobs, oracle.logprobs(prompt.ids, each.ids).detach(), atol=1e-4)
            assert each.routes is None or np.array_equal(np.sort(each.routes), np.sort(oracle.routes))
    assert passes[:4] == [(2, 14), (2, 14), (1, 14), (10, 1)]


@pytest.mark.parametrize("variant", FAMILIES)
@pytest.mark.parametrize(("rows", "width"), [(12, 250), slow(1, 250), slow(24, 20)])
def test_the_plan_bounds_a_prefills_memory(tiny_model, monkeypatch, variant, rows, width):
    monkeypatch.setattr(in_process_memory, "PREFILL_TOKENS", 768)
    (engine, _), spec = loaded(tiny_model(variant), torch.float32), ModelSpec.read(tiny_model(variant))
    recipe = make_recipe(rollout={"engine": "transformers", "max_new_tokens": 2})
    with TensorMemory(ignored=[*engine._model.parameters(), *engine._model.buffers()]) as memory:
        engine.generate([Prompt([5 + row] * (width - row % 2), row) for row in range(rows)], Sampling(1, 2, 1.0, ()))
    placement = place(recipe, spec.arch, 0)
    planned = rows * in_process_memory.row_bytes(spec.arch, recipe, placement, width + 2)
    planned += in_process_memory.prefill_bytes(spec, recipe, placement, rows, width + 2)
    print(f"planned {planned / memory.peak - 1:+.0%}")
    assert memory.peak <= planned <= 1.6 * memory.peak


@pytest.mark.parametrize("temperature", [0.0, 1.0], ids=["greedy", "sampled"])
@pytest.mark.parametrize("damage", [torch.nan, torch.inf])
def test_one_logit_that_is_not_finite_is_an_error(tiny_model, temperature, damage):
    engine, _ = loaded(tiny_model(), torch.float32)
    engine._model.lm_head.weight[40] = damage
    with pytest.raises(RunError, match="logits are not finite"):
        engine.generate([Prompt([5, 6, 7], 0)], Sampling(1, 4, temperature, ()))


@pytest.mark.parametrize("variant", ["granite", slow("qwen")])
def test_a_bfloat16_sampler_does_not_round_its_logits(tiny_model, monkeypatch, variant):
    monkeypatch.setattr(transformers_engine, "_WIDENED_ROWS", 50)
    (engine, _), hidden = loaded(tiny_model(variant), torch.bfloat16), []
    model = engine._model
    model.model.norm.register_forward_hook(lambda _, inputs, output: hidden.append(output[0, -1]))
    ((completion,),) = engine.generate([Prompt([5, 6, 7], 0)], Sampling(1, 8, 1.0, ()))
    logits = torch.stack(hidden).double() @ model.lm_head.weight.double().T / getattr(model.config, "logits_scaling", 1)
    np.testing.assert_allclose(completion.logprobs, logits.log_softmax(-1)[range(8), completion.ids], atol=1e-5, rtol=0)


def test_fp8_rounds_each_row_of_the_weights_and_each_tokens_activations(tiny_model):
    torch.manual_seed(0)
    engine, weights = loaded(tiny_model(), torch.float32, quantization="fp8")
    layer, prefix = engine._model.model.layers[0], "model.layers.0."
    tokens = torch.randn(4, engine._model.config.hidden_size) * torch.tensor([[1e-2], [1], [30], [0]])

    def product(inputs, name, *expert):
        return nearest_fp8(inputs) @ nearest_fp8(weights[prefix + name][expert].detach()).T

    torch.testing.assert_close(layer.self_attn.q_proj(tokens), product(tokens, "self_attn.q_proj.weight"))
    gate, up = product(tokens, "mlp.experts.gate_up_proj", 3).chunk(2, -1)
    expected = product(torch.nn.functional.silu(gate) * up, "mlp.experts.down_proj", 3)
    torch.testing.assert_close(layer.mlp.experts(tokens, torch.full((4, 1), 3), torch.ones(4, 1)), expected)
    assert torch.equal(layer.mlp.gate.weight, weights[prefix + "mlp.gate.weight"])


def nearest_fp8(rows):
    """By search among the format's numbers. The even ones come first, and so win a tie."""
    numbers = (
        torch.tensor([*range(0, 256, 2), *range(1, 256, 2)], dtype=torch.uint8)
        .view(torch.float8_e4m3fn)
        .double()
        .nan_to_num(0)
    )
    scales = (rows.abs().amax(-1, keepdim=True) / 448).clamp(min=1 / (448 * 512))
    return (numbers[((rows / scales)[..., None] - numbers).abs().argmin(-1)] * scales).float()


def test_a_scale_for_each_token_and_head_keeps_values_that_plain_fp8_clips(tiny_model):
    oracle, prompt, gaps = Oracle(tiny_model()), Prompt(list(range(3, 20)), 0), {}
    for name in ("fp8", "fp8_per_token_head"):
        engine, weights = loaded(tiny_model(), torch.float32, kv_cache_dtype=name)
        # The same model, in which one head's values are far beyond 448.
        factors = torch.tensor([2.0**14, 2.0**-6]).repeat_interleave(32)
        for layer in (key.removesuffix("v_proj.weight") for key in weights if key.endswith("v_proj.weight")):
            weights[f"{layer}v_proj.weight"] *= factors[:, None]
            weights[f"{layer}o_proj.weight"] /= factors.repeat_interleave(2)
        engine.load_weights([weights], version=1)
        ((completion,),) = engine.generate([prompt], Sampling(1, 24, 1.0, ()))
        expected = oracle.logprobs(prompt.ids, completion.ids, routes=completion.routes).detach().numpy()
        gaps[name] = np.abs(completion.logprobs - expected).mean()
    assert 1e-4 < gaps["fp8_per_token_head"] < gaps["fp8"] / 5
