"""LoRA against transformers with the merged weights, and the chain rule."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint import FileSystemReader

from moerl.backend import parallel
from moerl.backend.checkpoints import convert, convert_to_adapter
from moerl.errors import InputError
from moerl.models import hf_folder
from moerl.models.adapters import DOWN, UP
from moerl.models.sources import open_model
from moerl.runtime.job import Layout
from moerl.training.supervised import supervised_update
from tests.support.jobs import ONE_RANK
from tests.support.models import assert_identical, edit_tensors, stored_tensors
from tests.support.oracle import Oracle, assert_close_by_tensor
from tests.support.training import (
    make_recipe,
    make_trainer,
    optimizer_view,
    random_sequences,
    raw_gradients,
    score_packed,
    whole_weights,
)

LORA, SCALE = {"rank": 4, "alpha": 6.0}, 1.5


def _export(trainer, folder):
    hf_folder.write_weights(folder, (entry.stored.split(whole.cpu()) for entry, whole in trainer.gather_weights()))
    hf_folder.copy_description(trainer.spec.folder, folder)


def _trained_once(folder, exported, layout):
    """After an update no factor is zero. Returns the adapters, their next gradients, and the merged weights."""
    recipe = make_recipe(lora=LORA, train={"recompute": True}, optimizer={"max_grad_norm": 1e9})
    trainer = make_trainer(folder, recipe, layout)
    supervised_update(trainer, random_sequences(seed=1), 0.05, 43)
    _export(trainer, exported) if parallel.rank() == 0 else list(trainer.gather_weights())
    adapters = optimizer_view(trainer, lambda span: span.master)
    supervised_update(trainer, random_sequences(), 0.0, 43)
    return adapters, raw_gradients(trainer), trainer.spec.weights


@pytest.mark.parametrize(
    ("variant", "layout"),
    [
        ("qwen", Layout()),
        ("granite", Layout(4, 2, tensor=2)),
        ("deepseek", Layout(4, 2, 2, 2)),
        ("dense", Layout(2)),
        ("qwen35", Layout(2, 2, tensor=2)),
        ("gpt-oss", Layout(2, 2)),
        ("nemotron-latent", Layout(2, 1, pipeline=2)),
    ],
    ids=str,
)
def test_the_export_is_base_plus_product_and_gradients_follow_the_chain_rule(
    ranks, tiny_model, tmp_path, variant, layout
):
    adapters, gradients, entries = ranks(layout.ranks).run(_trained_once, tiny_model(variant), tmp_path, layout)[0]
    oracle, expected = Oracle(tmp_path), {}
    logprobs = torch.cat([oracle.logprobs(each.prompt_ids, each.response_ids) for each in random_sequences()])
    views = Oracle(tiny_model(variant)).weights(), oracle.weights(), oracle.gradients(-logprobs.mean())
    for entry in entries:
        base, merged = (entry.in_memory.join(view.get, slice(None)) for view in views[:2])
        name = next(iter(entry.in_memory.shapes))
        is_adapted = bool(re.search(r"(proj|linear|_proj_qkv|_with_mqa)(\.weight)?$", name))
        assert torch.equal(base, merged) != is_adapted, entry.name
        if is_adapted:
            down, up = adapters[entry.name + DOWN], adapters[entry.name + UP]
            torch.testing.assert_close(merged, base + SCALE * up @ down)
            by_weight = SCALE * entry.in_memory.join(views[2].get, slice(None))
            expected |= {entry.name + DOWN: up.mT @ by_weight, entry.name + UP: by_weight @ down.mT}
    assert_close_by_tensor(gradients, expected, 1e-4)


@pytest.mark.gpu
def test_in_bfloat16_the_trainer_computes_with_exactly_the_weights_that_it_sends(ranks, tiny_model, tmp_path):
    def check():
        trainer = make_trainer(tiny_model(), make_recipe(lora=LORA, train={"recompute": True}), dtype=torch.bfloat16)
        before = whole_weights(trainer)
        for _ in range(2):
            supervised_update(trainer, random_sequences(), 2e-4, 64)
        name = "model.layers.0.mlp.experts.down_proj"
        assert 0.2 < (whole_weights(trainer)[name] == before[name]).float().mean() < 0.99, "rounding erases a part"
        assert all(gradient.any() for gradient in raw_gradients(trainer).values())
        _export(trainer, tmp_path)
        adapted = score_packed(trainer, random_sequences()).logprobs
        plain = score_packed(make_trainer(tmp_path, dtype=torch.bfloat16), random_sequences()).logprobs
        # A GPU's atomic adds make no two passes alike.
        torch.testing.assert_close(adapted, plain, rtol=0, atol=0.05 if adapted.is_cuda else 0)

    ranks(1).run(check)


def test_the_reference_is_the_base_with_adapters_off(ranks, tiny_model):
    def check():
        recipe = make_recipe(lora=LORA | {"targets": ["experts"]}, model={"freeze": ["*.layers.0.*"]})
        trainer = make_trainer(tiny_model(), recipe)
        base = score_packed(trainer, random_sequences()).logprobs
        supervised_update(trainer, random_sequences(), 0.05, 64)
        reference = trainer.weights.read_changing(open_model(tiny_model(), recipe)[1])
        assert len(reference) == 4 and all(".layers.3.mlp.experts." in name for name in reference)
        with trainer.swapped_weights(reference):
            assert torch.equal(score_packed(trainer, random_sequences()).logprobs, base)
        assert not torch.equal(score_packed(trainer, random_sequences()).logprobs, base)

    ranks(1).run(check)


def test_a_run_keeps_adapters_only_resumes_elsewhere_and_exports_merged_weights(ranks, tiny_job, tiny_model, tmp_path):
    base, job = shutil.copytree(tiny_model("glm"), tmp_path / "base"), tiny_job()
    overrides = [f"model.path={base}", "lora.rank=4", "objective.kl_coef=0.1", "router.bias_update=1e-3"]
    overrides += ["data.eval={}", "checkpoint.every=1"]
    job.train_on(ranks(2), *overrides, "train.steps=1", "parallel.tensor=2")
    job.train_on(ranks(1), *overrides, "train.steps=2", ONE_RANK)
    assert not job.run.reference.exists() and job.run.read_metrics()[-1]["policy/reference_kl"] > 0
    assert max(row["mismatch/max_abs"] for row in job.run.read_metrics()) < 1e-4

    saved = FileSystemReader(job.run.checkpoint(2)).read_metadata().state_dict_metadata
    assert all(name.endswith((DOWN, UP, "selection_bias")) for name in saved if "layers" in name or "weight" in name)
    convert(job.run.checkpoint(2), tmp_path / "converted")
    assert_identical(stored_tensors(tmp_path / "converted"), load_file(job.run.model / "model.safetensors"))
    assert not job.run.adapter.exists(), "no adapter could hold the moved biases"
    with pytest.raises(InputError, match="bias_update has moved"):
        convert_to_adapter(job.run.checkpoint(2), tmp_path / "adapter")
    unmoved = ["train.steps=3", "router.bias_update=0", "checkpoint.allow_changes=[router.bias_update]"]
    with pytest.raises(InputError, match="biases out of LoRA's checkpoints"):  # they would go back to the base's
        job.train_on(ranks(1), *overrides, *unmoved, ONE_RANK)

    edit_tensors(base, lambda tensors: tensors["lm_head.weight"].mul_(2))
    with pytest.raises(InputError, match="other contents of the weights at"):
        job.train_on(ranks(1), *overrides, "train.steps=3", ONE_RANK)
    with pytest.raises(InputError, match="base model is no longer in"):
        convert(job.run.checkpoint(2), tmp_path / "again")
