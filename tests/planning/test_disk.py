"""The plan's disk space, against the sizes of published files."""

import json

import pytest

from moerl.models.peft_adapter import adapter_elements
from moerl.models.spec import ModelSpec
from moerl.planning import disk
from moerl.planning.placement import place
from tests.models.published import quantise_fp8
from tests.support.models import edit_tensors, save_variant, stored_tensors
from tests.support.published import GLM_FLASH, GPT_OSS, QWEN35
from tests.support.training import make_recipe


def needed(folder, **sections):
    spec, recipe = ModelSpec.read(folder), make_recipe(rollout={"engine": "transformers"}, **sections)
    return disk.run_bytes(spec, recipe, place(recipe, spec.arch, visible_gpus=1))


@pytest.mark.parametrize(
    ("hub_name", "file_bytes", "values"),  # the totals that the hub gives for the model's safetensors files
    [
        (QWEN35, 2 * 35_951_822_704, 35_951_822_704),
        ("Qwen/Qwen3.5-27B", 2 * 27_781_427_952, 27_781_427_952),
        (GLM_FLASH, 2 * 31_221_488_576, 31_221_488_576),
        (GPT_OSS, 13_761_264_768, 20_914_757_184),
    ],
)
def test_files_add_a_base_and_what_exports_and_full_checkpoints_carry(
    shared_file, tmp_path, hub_name, file_bytes, values
):
    model = json.loads(shared_file("reference/newer_model_shapes.json").read_text())[hub_name]
    (tmp_path / "config.json").write_text(json.dumps(model["config"]))
    text = model["parameters"]["text"]
    carried = 2 * (values - text)
    for rank, copies in ((8, 1), (0, 4)):  # the export, and then also two kept checkpoints and one being written
        sections = {"lora": {"rank": rank}, "checkpoint": {"keep": 2}}
        added = needed(tmp_path, **sections) - needed(tmp_path, **sections, model={"init": "random"})
        if rank:  # only a base with files has an adapter
            added -= 2 * adapter_elements(ModelSpec.read(tmp_path), make_recipe(**sections))
        assert added == pytest.approx(file_bytes + copies * carried, rel=1e-4)


def test_without_merged_weights_a_run_needs_a_models_size_less(tiny_model):
    saved = needed(tiny_model(), lora={"rank": 4}) - needed(tiny_model(), lora={"rank": 4}, export={"merged": False})
    assert saved == 2 * sum(tensor.numel() for tensor in stored_tensors(tiny_model()).values())


def test_a_base_in_fp8_takes_what_its_files_do(tmp_path):
    save_variant("qwen", tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.update({name: v.bfloat16() for name, v in tensors.items()}))
    quantise_fp8(tmp_path, [16, 16])
    tensors = stored_tensors(tmp_path)
    skipped = sum(v.numel() for name, v in tensors.items() if "layers.0.self_attn" in name)  # these stay in 16 bits
    base = needed(tmp_path) - needed(tmp_path, model={"init": "random"})
    assert base == pytest.approx(sum(v.nbytes for v in tensors.values()) - skipped, rel=0.01)
