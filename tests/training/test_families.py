"""What only some families have: selection biases, no routers at all, or a tokenizer that is a program."""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from moerl.errors import InputError
from moerl.inference.transformers_engine import TransformersEngine
from tests.support.jobs import ONE_RANK
from tests.support.models import EXPERTS, edit_config, edit_tensors, stored_tensors

SHORT = ["train.steps=2", "optimizer.warmup_steps=0", "data.eval={}"]
BIASES = [f"model.layers.{layer}.mlp.gate.e_score_correction_bias" for layer in (1, 2)]


@pytest.mark.slow
def test_selection_biases_stay_float32_from_the_files_to_the_sampler_and_back(
    ranks, tiny_job, tiny_model, tmp_path, monkeypatch
):
    model, close = shutil.copytree(tiny_model("glm"), tmp_path / "model"), 1 + 1e-4 * torch.arange(EXPERTS)
    edit_tensors(model, lambda tensors: tensors.update({name: close.clone() for name in BIASES}))
    job, held, real = tiny_job(), [], TransformersEngine.load_weights

    def load_weights(engine, chunks, version):
        real(engine, chunks, version)
        held.append(engine._model.state_dict()[BIASES[0]].clone())

    monkeypatch.setattr(TransformersEngine, "load_weights", load_weights)
    job.train_on(ranks(1), *SHORT, ONE_RANK, f"model.path={model}", "model.dtype=bfloat16", "mismatch.max_kl=1")
    assert len(held) == 3
    for bias in (*held, stored_tensors(job.run.model)[BIASES[0]]):
        assert bias.dtype == torch.float32 and torch.equal(bias, close)


def test_the_balancing_update_moves_biases_against_the_load_until_the_routers_freeze(ranks, tiny_job, tiny_model):
    job = tiny_job(variant="deepseek")
    job.train_on(ranks(2), *SHORT, "parallel.pipeline=2", "router.bias_update=0.05", "router.freeze_after=1")
    load = np.load(job.run.router_statistics(1))["load"]
    before, after = (
        torch.stack([stored_tensors(folder)[name] for name in BIASES])
        for folder in (tiny_model("deepseek"), job.run.model)
    )
    assert np.allclose(after - before, 0.05 * np.sign(load.mean(1, keepdims=True) - load), atol=1e-6)
    assert job.run.read_metrics()[-1]["router/flip_rate"] < 1e-3, "the sampler has the new biases"


def test_a_dense_model_trains_without_routes(ranks, tiny_job):
    job = tiny_job(variant="dense")
    job.train_on(ranks(2), *SHORT)
    last = job.run.read_metrics()[-1]
    assert last["mismatch/max_abs"] < 1e-4 and last["optim/grad_norm"] > 0 and last["policy/drift_kl"] > 0
    assert not [key for key in last if key.startswith("router/")]


@pytest.mark.parametrize(
    ("variant", "overrides", "message"),
    [
        ("dense", ["router.freeze_after=0"], "qwen3 has no routers. Leave it at null"),
        ("dense", ["parallel.expert=2"], "no experts to divide"),
        ("dense", ["lora.rank=2", "lora.targets=[experts]"], "has only attention and mlp"),
        ("qwen", ["lora.rank=2", "lora.targets=[q_proj,lm_head]"], "names lm_head, which is no matrix"),
        ("qwen", ["lora.rank=2", "lora.targets=[up_proj]"], "Name both"),
        ("qwen", ["export.merged=false"], "without lora.rank"),
        ("qwen", ["lora.rank=2", "export.merged=false", "model.init=random"], "base model is random"),
        ("glm", ["lora.rank=2", "export.merged=false", "router.bias_update=1e-3"], "moves the routers' biases"),
        ("qwen", ["router.bias_update=1e-3"], "needs a selection bias"),
        ("qwen", ["parallel.expert_tensor=2"], "unknown key 'parallel.expert_tensor'"),
        ("qwen", ["model.dtype=fp8"], "FP8 training is not supported"),
        ("qwen", ["lora.alpha=2"], "does nothing while lora.rank is off"),
        ("qwen", ["lora.rank=2", "model.backend=te"], "needs model.backend=torch"),
        ("qwen", ["offload.trainer=true"], "needs rollout.engine=vllm"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(moerl, tiny_job, variant, overrides, message):
    status, _, error = moerl("train", tiny_job(variant=variant).recipe, *overrides, "--dry-run")
    assert status == 2 and message in error, error


TOKENIZER = """
from transformers import PreTrainedTokenizer

class Letters(PreTrainedTokenizer):
    vocab_size = 128

    def get_vocab(self): return {chr(code): code for code in range(128)}
    def _tokenize(self, text): return list(text)
    def _convert_token_to_id(self, token): return ord(token)
    def _convert_id_to_token(self, index): return chr(index)
    def convert_tokens_to_string(self, tokens): return "".join(tokens)
"""


def test_a_tokenizers_own_code_runs_only_when_trusted_and_goes_with_the_export(
    ranks, tiny_job, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    model = shutil.copytree(tiny_model("moonlight"), tmp_path / "model")
    (model / "tokenizer.json").unlink()
    (model / "tokenization_letters.py").write_text(TOKENIZER)
    described = {"auto_map": {"AutoTokenizer": ["tokenization_letters.Letters", None]}, "tokenizer_class": "Letters"}
    (model / "tokenizer_config.json").write_text(json.dumps(described | {"eos_token": "\0", "bos_token": "\1"}))
    edit_config(model, auto_map={"AutoConfig": "absent.Config", "AutoModelForCausalLM": "absent.Model"})
    job, overrides = tiny_job(), [*SHORT, ONE_RANK, f"model.path={model}"]
    with pytest.raises(InputError, match="trust_tokenizer_code=true"):
        job.train_on(ranks(1), *overrides)
    job.train_on(ranks(1), *overrides, "model.trust_tokenizer_code=true")
    row = job.rollouts(1)[0]
    assert row["prompt_ids"] == list(map(ord, row["prompt"])) and (job.run.model / "tokenization_letters.py").exists()
    assert AutoConfig.from_pretrained(job.run.model, trust_remote_code=True).model_type == "deepseek_v3"
