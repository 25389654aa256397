"""A bfloat16 model's float32 tensors, through training in bfloat16, checkpoints, exports and conversion."""

import json
import warnings

import pytest
import torch

from moerl.backend import parallel
from moerl.backend.checkpoints import convert, finish_checkpoint
from moerl.models.hf_folder import TensorFiles
from moerl.runs import files
from moerl.runs.directory import Progress, RunDirectory
from moerl.runtime.job import Layout
from moerl.training.checkpointing import export_model
from moerl.training.supervised import supervised_update
from tests.support.marks import slow
from tests.support.models import assert_identical, stored_tensors, with_some_float32
from tests.support.training import make_recipe, make_trainer, random_sequences, whole_state

_RATE = 1e-5
"""Adam's first step moves every weight by this much, which is far less than bfloat16's rounding."""
_LARGE = ("embed_tokens.weight", "embeddings.weight", "out_proj.weight")  # tensors that TP divides and LoRA adapts


@pytest.fixture(autouse=True)
def _no_fsync(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)  # it takes seconds on a busy disk


def _export(trainer, folder):
    run = RunDirectory(folder.parent)
    parallel.on_first_rank(lambda: run.manifest.write_text('{"format_version": 1}'))
    export_model(trainer, run, Progress(), folder)


def _train_and_resume(base, root, recipe, layout, resumed_layout):
    """Exports before and after an update and after resuming, and returns what a sampler is sent after the update."""
    trainer = make_trainer(base, recipe, layout, torch.bfloat16)
    _export(trainer, root / "untouched")
    supervised_update(trainer, random_sequences(), _RATE, 64)
    trainer.offload(before_onload=lambda: None)
    trainer.begin_checkpoint(root / "checkpoint").result()
    run, manifest = RunDirectory(root), {"format_version": 1, "task": "sft", "packages": {"moerl": "0"}}
    manifest["hashes"] = {"base_weights": TensorFiles(base).digest()}
    parallel.on_first_rank(lambda: files.write_json(run.manifest, manifest))
    parallel.on_first_rank(lambda: run.stamp(root / "checkpoint", Progress()))
    parallel.on_first_rank(lambda: finish_checkpoint(trainer.spec, root / "checkpoint", recipe))
    _export(trainer, root / "trained")
    resumed = make_trainer(base, recipe, resumed_layout, torch.bfloat16)
    resumed.load(root / "checkpoint")
    _export(resumed, root / "resumed")
    sent = [(entry, whole.cpu()) for entry, whole in trainer.gather_weights()]
    return {name: tensor for entry, whole in sent for name, tensor in entry.stored.split(whole).items()}


_SOME_FROZEN = {"model": {"freeze": ["*.layers.0.*"]}}


@pytest.mark.parametrize(
    ("variant", "sections", "layouts"),
    [
        pytest.param(
            "nemotron", _SOME_FROZEN | {"offload": {"optimizer": True}}, [Layout()] * 2, marks=pytest.mark.gpu
        ),
        ("nemotron", _SOME_FROZEN, [Layout(2, 2), Layout(2, 1, tensor=2)]),
        ("qwen35", {"lora": {"rank": 4}}, [Layout(2, 2, tensor=2), Layout(2, 1)]),
        slow("qwen35-dense", _SOME_FROZEN, [Layout(4, 1, pipeline=2), Layout(4, 1, tensor=2)]),
    ],
    ids=["on the host", "full", "lora", "tied"],
)
def test_they_are_exported_unrounded(ranks, tiny_model, tmp_path, variant, sections, layouts):
    folder = with_some_float32(tiny_model(variant), tmp_path / "base", _LARGE)
    recipe = make_recipe(**sections, optimizer={"eps": 1e-12, "weight_decay": 0.0})
    sent = ranks(layouts[0].ranks).run(_train_and_resume, folder, tmp_path, recipe, *layouts)[0]
    base, trained = stored_tensors(folder), stored_tensors(tmp_path / "trained")
    assert_identical(stored_tensors(tmp_path / "untouched"), base)

    for name in (name for name in sent if base[name].dtype == torch.float32):
        assert not base[name].equal(base[name].bfloat16().float()), "rounding would show"
        is_trained = "out_proj" in name if recipe.lora.rank else ".layers.0." not in name and "correction" not in name
        change = (trained[name] - base[name]).abs().max()
        assert trained[name].dtype == torch.float32 and (0 < change < 10 * _RATE if is_trained else change == 0), name
        is_precise = name.endswith(("A_log", "correction_bias"))  # vLLM holds these in float32
        assert sent[name].dtype == (torch.float32 if is_precise else torch.bfloat16)
        if not (recipe.lora.rank and is_trained):  # a merge in bfloat16 rounds twice
            assert sent[name].equal(trained[name].to(sent[name].dtype)), name

    convert(tmp_path / "checkpoint", tmp_path / "converted")
    for other in ("resumed", "converted"):
        assert_identical(stored_tensors(tmp_path / other), trained)
        assert json.loads((tmp_path / other / "config.json").read_text())["dtype"] == "bfloat16"


def test_a_model_that_is_all_float32_is_rounded(ranks, tiny_model, tmp_path):
    ranks(1).run(lambda: _export(make_trainer(tiny_model("qwen35-text"), dtype=torch.bfloat16), tmp_path / "model"))
    rounded = {name: tensor.bfloat16() for name, tensor in stored_tensors(tiny_model("qwen35-text")).items()}
    assert_identical(stored_tensors(tmp_path / "model"), rounded)


def _resume_from_rounded(rounded, mixed, checkpoint):
    trainer = make_trainer(rounded, ep=2, dtype=torch.bfloat16)
    supervised_update(trainer, random_sequences(), _RATE, 64)
    trainer.begin_checkpoint(checkpoint).result()
    resumed = make_trainer(mixed, ep=2, dtype=torch.bfloat16)
    resumed.load(checkpoint)
    states = whole_state(trainer), whole_state(resumed)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The next bucket's parameter all-gather")  # Megatron's, for a wrong order
        for seed in range(2):
            supervised_update(resumed, random_sequences(seed=seed), _RATE, 64)
    return states


def test_a_checkpoint_that_holds_them_rounded_resumes(ranks, tiny_model, tmp_path):
    mixed = with_some_float32(tiny_model("qwen35-text"), tmp_path / "mixed")
    saved, resumed = ranks(2).run(_resume_from_rounded, tiny_model("qwen35-text"), mixed, tmp_path / "c")[0]
    (rates,) = (name.removeprefix("weight ") for name in saved if name.startswith("weight ") and "A_log" in name)
    assert_identical(resumed, saved | {f"weight {rates}": saved[f"master {rates}"]})
