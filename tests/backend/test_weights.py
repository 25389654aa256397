"""Weights in, out, and through checkpoints, under every layout."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from moerl.backend import parallel
from moerl.backend.checkpoints import convert, finish_checkpoint
from moerl.backend.trainer import Trainer
from moerl.errors import InputError
from moerl.inference.transformers_engine import TransformersEngine
from moerl.inference.weight_sync import Files
from moerl.models import hf_folder
from moerl.models.sources import open_model
from moerl.models.spec import ModelSpec
from moerl.runs.directory import Progress, RunDirectory
from moerl.runtime.job import Layout
from moerl.training.checkpointing import export_model
from moerl.training.supervised import supervised_update
from tests.support.marks import slow
from tests.support.models import DENSE, VARIANTS, assert_identical, edit_config, edit_tensors, stored_tensors
from tests.support.oracle import Oracle, assert_close_by_tensor
from tests.support.training import (
    make_recipe,
    make_trainer,
    random_sequences,
    score_packed,
    whole_state,
    whole_weights,
)


def _import_and_export(folder, destination, ep):
    trainer = make_trainer(folder, ep=ep)
    groups = [entry.stored.split(whole) for entry, whole in trainer.gather_weights()]
    if parallel.rank() == 0:
        hf_folder.write_weights(destination, groups, shard_bytes=50_000)
    return next((p.detach().clone() for name, p in trainer.parameters.items() if "experts.down_proj" in name), None)


def _number_every_element(tensors):
    start = 0
    for name, tensor in tensors.items():
        tensors[name] = torch.arange(start, start + tensor.numel(), dtype=torch.float32).view_as(tensor)
        start += tensor.numel()


@pytest.mark.parametrize(("size", "ep"), [(1, 1), (2, 2), (4, 2), (4, 4)])
@pytest.mark.parametrize("variant", ["qwen", "granite"])
def test_every_element_returns_to_its_place(ranks, tiny_model, tmp_path, variant, size, ep):
    source = shutil.copytree(tiny_model(variant), tmp_path / "source")
    edit_tensors(source, _number_every_element)
    held = ranks(size).run(_import_and_export, source, tmp_path, ep)

    assert_identical(stored_tensors(tmp_path), stored_tensors(source))
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert index.keys() == stored_tensors(source).keys()
    assert set(index.values()) == {path.name for path in tmp_path.glob("*.safetensors")}
    down = next(tensor for name, tensor in Oracle(source).weights().items() if name.endswith("experts.down_proj"))
    assert all(torch.equal(shard, down.chunk(ep)[rank % ep]) for rank, shard in enumerate(held))


@pytest.mark.parametrize("variant", ["qwen", "qwen-tied-twice", "granite"])
def test_a_tied_or_untied_export_has_the_updated_trainers_logprobs(ranks, tiny_model, tmp_path, monkeypatch, variant):
    monkeypatch.setattr("os.fsync", lambda _: None)  # it takes seconds on a busy disk
    sequences, run = random_sequences(), RunDirectory(tmp_path)
    run.manifest.write_text('{"format_version": 1}')

    def update_and_export():
        trainer = make_trainer(tiny_model(variant))
        supervised_update(trainer, sequences, 1e-2, 100)
        export_model(trainer, run, Progress(), run.model)
        return score_packed(trainer, sequences).logprobs

    (trained,) = ranks(1).run(update_and_export)
    exported, base = (
        torch.cat([oracle.logprobs(each.prompt_ids, each.response_ids) for each in sequences])
        for oracle in (Oracle(run.model), Oracle(tiny_model(variant)))
    )
    assert (trained - exported).abs().max() < 1e-4 and (trained - base).abs().max() > 0.1
    assert stored_tensors(run.model).keys() == stored_tensors(tiny_model(variant)).keys()


def _sent_in_bfloat16(folder, layout):
    return whole_weights(make_trainer(folder, ep=layout, dtype=torch.bfloat16))


def test_selection_biases_that_bfloat16_would_merge_reach_a_sampler_intact(ranks, tiny_model, tmp_path):
    source, close = shutil.copytree(tiny_model("glm"), tmp_path / "source"), 1 + 1e-4 * torch.arange(8)
    bias = {f"model.layers.{layer}.mlp.gate.e_score_correction_bias": close.clone() for layer in (1, 2)}
    edit_tensors(source, lambda tensors: tensors.update(bias))
    sent = ranks(2).run(_sent_in_bfloat16, source, Layout(2, 1, pipeline=2))[0]  # a bias from another rank too
    engine = TransformersEngine(ModelSpec.read(source), torch.bfloat16, torch.device("cpu"), make_recipe().rollout, 64)
    engine.load_weights([sent], version=0)
    with Files(tmp_path).pack(sent) as parcel:
        for held in (engine._model.state_dict(), load_file(parcel["path"])):
            assert_identical({name: held[name] for name in bias}, bias)


def _experts_read(folder):
    recipe = make_recipe(folder)
    spec, source = open_model(folder, recipe)
    rows = set()
    parallel.set_layout(Layout(2, 2))

    def recording(entry, wanted):
        if entry.by_expert:
            rows.update(range(entry.shape[0])[wanted])
        return source(entry, wanted)

    Trainer(spec, recording, recipe, torch.float32)
    return rows


def test_each_rank_reads_only_its_own_experts(ranks, tiny_model):
    assert ranks(2).run(_experts_read, tiny_model()) == [{0, 1, 2, 3}, {4, 5, 6, 7}]


@pytest.mark.integration
@pytest.mark.parametrize("variant", VARIANTS)
def test_conversion_round_trips_bit_for_bit(tiny_model, tmp_path, monkeypatch, variant):
    monkeypatch.setattr("os.fsync", lambda _: None)  # it takes seconds on a busy disk
    source = tiny_model(variant)
    assert convert(source, tmp_path / "megatron") == "Megatron"
    assert convert(tmp_path / "megatron", tmp_path / "back") == "Hugging Face"
    assert_identical(stored_tensors(tmp_path / "back"), stored_tensors(source))
    for name in ("config.json", "generation_config.json", "tokenizer.json"):
        assert json.loads((tmp_path / "back" / name).read_text()) == json.loads((source / name).read_text())


def _load_with_megatron(folder, checkpoint):
    from megatron.core import dist_checkpointing

    trainer = make_trainer(folder, make_recipe(model={"init": "random"}), ep=2)
    wanted = {
        name: dist_checkpointing.ShardedTensor.from_rank_offsets(
            shard.entry.name,
            shard.values,
            shard.part,
            replica_id=trainer.weights.holders.of(shard).index(parallel.rank()),
        )
        for name, shard in trainer.weights.shards.items()
    }
    for name, values in dist_checkpointing.load(wanted, str(checkpoint)).items():
        trainer.parameters[name].data.copy_(values)
    return whole_weights(trainer)


@pytest.mark.parametrize("variant", ["qwen", "granite", "deepseek"])
def test_megatron_itself_loads_a_converted_checkpoint(ranks, tiny_model, tmp_path, variant):
    convert(tiny_model(variant), tmp_path / "megatron")
    loaded = ranks(2).run(_load_with_megatron, tiny_model(variant), tmp_path / "megatron")[0]
    assert_identical(loaded, Oracle(tiny_model(variant)).weights())


def test_a_damaged_checkpoint_is_named_and_leaves_no_output(tiny_model, tmp_path):
    convert(tiny_model(), tmp_path / "megatron")
    max((tmp_path / "megatron").glob("*.distcp"), key=lambda path: path.stat().st_size).write_bytes(b"cut")
    with pytest.raises(InputError, match="megatron is damaged"):
        convert(tmp_path / "megatron", tmp_path / "back")
    assert [path.name for path in tmp_path.iterdir()] == ["megatron"]


_MEASURE_CONVERSION = """
import re, sys
from functools import partial
from pathlib import Path
from moerl.backend.checkpoints import convert
from moerl.models import hf_folder

def status(key):
    return int(re.search(key + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

hf_folder.write_weights = partial(hf_folder.write_weights, shard_bytes=2**24)
root = Path(sys.argv[1])
before = status("VmRSS")
convert(root / "source", root / "megatron")
convert(root / "megatron", root / "back")
print(status("VmHWM") - before)
"""


@pytest.mark.slow
def test_conversion_holds_a_fraction_of_the_model(tiny_model, tmp_path):
    source = shutil.copytree(tiny_model("qwen-fused"), tmp_path / "source")
    edit_config(source, num_hidden_layers=48, moe_intermediate_size=2048)
    tensors = {name: torch.ones(shape) for name, shape in ModelSpec.read(source).stored_shapes().items()}
    save_file(tensors, source / "model.safetensors")
    command = [sys.executable, "-c", _MEASURE_CONVERSION, tmp_path]
    growth = int(subprocess.run(command, check=True, capture_output=True, cwd=Path(__file__).parents[2]).stdout)
    assert growth < sum(tensor.nbytes for tensor in tensors.values()) / 4
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize(
    "layout", [Layout(2, 1, tensor=2), Layout(2, 1, pipeline=2), Layout(4, 4, tensor=2), Layout(4, 2, 2, 2)], ids=str
)
@pytest.mark.parametrize("variant", ["granite", "olmoe", "glm", "deepseek"])
def test_every_element_survives_tensor_and_pipeline_parallelism(ranks, tiny_model, tmp_path, variant, layout):
    source = shutil.copytree(tiny_model(variant), tmp_path / "source")
    edit_tensors(source, _number_every_element)
    ranks(layout.ranks).run(_import_and_export, source, tmp_path, layout)
    assert_identical(stored_tensors(tmp_path), stored_tensors(source))


def _newer_families_in_every_layout():
    """Each variant's experts and heads are divided in CI. A pipeline moves whole layers, so there a few suffice."""
    for variant in list(VARIANTS)[list(VARIANTS).index("glm-flash") :]:
        expert, stages = 1 if variant in DENSE else 2, Layout(2, 1, pipeline=2)
        yield variant, Layout(2, expert, tensor=2)
        yield (variant, stages) if variant in ("qwen35-dense", "nemotron") else slow(variant, stages)
        yield slow(variant, Layout(2, expert))


@pytest.mark.parametrize(("variant", "layout"), list(_newer_families_in_every_layout()), ids=str)
def test_every_element_of_a_newer_family_returns_to_its_place(ranks, tiny_model, tmp_path, variant, layout):
    source = shutil.copytree(tiny_model(variant), tmp_path / "source")
    edit_tensors(source, _number_every_element)
    ranks(2).run(_import_and_export, source, tmp_path, layout)
    text_model = {name: values for name, values in stored_tensors(source).items() if ".visual." not in name}
    assert_identical(stored_tensors(tmp_path), text_model)


def test_the_trainer_leaves_out_layers_for_multi_token_prediction_and_nothing_else(ranks, tiny_model, tmp_path):
    source, model = shutil.copytree(tiny_model("glm"), tmp_path / "source"), stored_tensors(tiny_model("glm"))
    (source / "model.safetensors").unlink()
    extras = [{f"model.layers.3.part{index}.weight": torch.ones(4)} for index in range(len(model))]
    extras[0] = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    groups = [{name: tensor} | extra for (name, tensor), extra in zip(model.items(), extras, strict=True)]
    hf_folder.write_weights(source, groups, shard_bytes=50_000)
    ranks(1).run(_import_and_export, source, tmp_path, 1)
    assert_identical(stored_tensors(tmp_path), model)
    assert json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"].keys() == model.keys()

    edit_config(source, num_nextn_predict_layers=0)
    with pytest.raises(InputError, match="belong to no part of this model"):
        open_model(source, make_recipe())


def _random_weights(folder, seed, ep):
    return whole_weights(make_trainer(folder, make_recipe(seed=seed, model={"init": "random"}), ep=ep))


def test_random_weights_need_only_a_config_and_follow_the_seed_not_the_layout(ranks, tiny_model, tmp_path):
    shutil.copy(tiny_model() / "config.json", tmp_path)
    (alone,), (other_seed,) = (ranks(1).run(_random_weights, tmp_path, seed, 1) for seed in (0, 1))
    assert_identical(ranks(2).run(_random_weights, tmp_path, 0, 2)[0], alone)
    experts = alone["model.layers.0.mlp.experts.down_proj"]
    assert experts.std() == pytest.approx(0.1, rel=0.05) and not torch.equal(experts[0], experts[1])
    assert not torch.equal(experts, other_seed["model.layers.0.mlp.experts.down_proj"])
    assert (alone["model.norm.weight"] == 1).all()


def _train_around_a_checkpoint(folder, checkpoint, saving, ep, dtype, freeze):
    """The state at the checkpoint, and after one more update."""
    recipe = make_recipe(model={"freeze": freeze}, optimizer={"eps": 1e-4, "weight_decay": 0.1})
    trainer = make_trainer(folder, recipe, ep, dtype)
    if saving:
        for seed in (1, 2):
            supervised_update(trainer, random_sequences(seed=seed), 1e-2, 100)
        trainer.begin_checkpoint(checkpoint).result()
        if parallel.rank() == 0:
            finish_checkpoint(trainer.spec, checkpoint)
    else:
        trainer.load(checkpoint)
    at_checkpoint = whole_state(trainer)
    supervised_update(trainer, random_sequences(seed=3), 1e-2, 100)
    return at_checkpoint, whole_state(trainer)


@pytest.mark.parametrize(
    ("saved", "loaded", "dtype", "freeze"),
    [
        ((2, 2), (2, 2), torch.float32, []),
        ((2, 2), (1, 1), torch.float32, []),
        ((1, 1), (2, 2), torch.float32, []),
        slow((2, 1), (4, 2), torch.float32, []),
        ((2, Layout(2, 2, tensor=2)), (2, Layout(2, 1, pipeline=2)), torch.float32, []),
        slow((4, Layout(4, 2, tensor=2, context=2)), (2, Layout(2, 1, context=2)), torch.float32, []),
        slow((4, Layout(4, 2, pipeline=2)), (4, Layout(4, 1, tensor=2)), torch.float32, []),
        ((4, Layout(4, 1, 2, 2)), (1, 1), torch.float32, ["*embed*", "*.layers.0.*"]),
        ((2, 2), (2, 2), torch.bfloat16, []),
        ((2, 2), (1, 1), torch.float32, ["*.experts.*", "*embed*"]),
        ((2, 2), (2, 1), torch.float32, ["*norm*", "*attn*", "*router*", "*embed*"]),
    ],
)
def test_a_checkpoint_restores_everything_under_any_layout(ranks, tiny_model, tmp_path, saved, loaded, dtype, freeze):
    folder, checkpoint = tiny_model("granite"), tmp_path / "checkpoint"
    checkpoint.mkdir()
    (written, went_on), (restored, resumed) = (
        ranks(size).run(_train_around_a_checkpoint, folder, checkpoint, saving, ep, dtype, freeze)[0]
        for saving, (size, ep) in ((True, saved), (False, loaded))
    )
    assert_identical(restored, written)
    if saved == loaded:
        assert_identical(resumed, went_on)
    else:
        assert_close_by_tensor(resumed, went_on, 1e-4)

    convert(checkpoint, tmp_path / "converted")
    weights = {name.removeprefix("weight "): w.float() for name, w in written.items() if name.startswith("weight ")}
    assert_identical(Oracle(tmp_path / "converted").weights(), weights)
