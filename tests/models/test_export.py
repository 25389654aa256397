"""What an export takes over from its base: untrained layers, the licence, and the tokens that end a turn."""

import json
import shutil

import pytest
import torch
from huggingface_hub import metadata_load
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import save_file
from transformers import AutoConfig, GenerationConfig

from moerl.backend.checkpoints import convert
from moerl.models import sources
from moerl.runs import files
from tests.support.jobs import ONE_RANK, TinyJob
from tests.support.models import END_OF_TURN, EOS, assert_identical, edit_config, stored_tensors

ONE_STEP = [ONE_RANK, "train.steps=1", "train.updates_per_step=1", "rollout.max_new_tokens=2", "data.eval={}"]
LICENCES = {"LICENSE-MODEL": "terms", "MODEL_LICENSE.md": "more terms", "licence.txt": "yet more", "Notice.txt": "us"}
CARD = "---\nlicense: other\nlicense_name: terms\ntags: [base]\n---\nIt scores 99 on everything.\n"


@pytest.fixture
def base(tiny_model, tmp_path):
    """As GLM is published: its prediction layer is in a file of its own, which the index names."""
    folder, tensors = shutil.copytree(tiny_model("glm"), tmp_path / "base"), stored_tensors(tiny_model("glm"))
    layer = {name.replace(".2.", ".3.", 1): -values for name, values in tensors.items() if ".layers.2." in name}
    layer["model.layers.3.eh_proj.weight"] = torch.arange(12).view(3, 4).bfloat16()
    (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    save_file(layer, folder / "mtp.safetensors")
    index = dict.fromkeys(tensors, "model-00001-of-00001.safetensors") | dict.fromkeys(layer, "mtp.safetensors")
    files.write_json(folder / "model.safetensors.index.json", {"weight_map": index})
    for name, text in (LICENCES | {"README.md": CARD, "pytorch_model.bin": "unwanted"}).items():
        (folder / name).write_text(text)
    return folder


def prediction_layer(folder):
    return {name: values for name, values in stored_tensors(folder).items() if name.startswith("model.layers.3.")}


def assert_takes_over(export, base):
    assert stored_tensors(export).keys() == stored_tensors(base).keys()
    assert_identical(prediction_layer(export), prediction_layer(base))
    assert AutoConfig.from_pretrained(export).num_mtp_layers == 1
    assert {name: (export / name).read_text() for name in LICENCES} == LICENCES
    assert metadata_load(export / "README.md") == {"license": "other", "license_name": "terms"}
    assert "99" not in (export / "README.md").read_text()


@pytest.mark.parametrize(("task", "overrides"), [("train", []), ("sft", ["lora.rank=4", "sft.batch_size=2"])])
def test_a_runs_export_and_its_converted_checkpoint_are_whole_models(ranks, base, tmp_path, task, overrides):
    files.write_json(base / "generation_config.json", {"eos_token_id": EOS, "temperature": 1.0})
    job = TinyJob(tmp_path / "job", base, "transformers")
    job.train_on(ranks(1), *ONE_STEP, *overrides, task=task)
    if not overrides:  # a checkpoint of all the weights needs no base
        base = base.rename(tmp_path / "moved")
    convert(job.run.checkpoint(1), tmp_path / "converted")
    for export in (job.run.model, tmp_path / "converted"):
        assert_takes_over(export, base)
        assert GenerationConfig.from_pretrained(export).eos_token_id == [EOS, END_OF_TURN]


@pytest.fixture
def hub(base, tmp_path, monkeypatch):
    """It has `base` as owner/model, and supplies only the files that are asked for."""
    (snapshot := tmp_path / "snapshot").mkdir()

    def download(name, revision, allow_patterns):
        for file in filter_repo_objects([path.name for path in base.iterdir()], allow_patterns=allow_patterns):
            shutil.copy(base / file, snapshot)
        return str(snapshot)

    monkeypatch.setattr(sources, "snapshot_download", download)
    return snapshot


def test_a_hub_model_survives_conversion_there_and_back(moerl, base, hub, tmp_path):
    assert moerl("convert", "owner/model", tmp_path / "megatron")[0] == 0
    assert moerl("convert", tmp_path / "megatron", tmp_path / "back")[0] == 0
    assert_takes_over(tmp_path / "back", base)
    assert not (hub / "pytorch_model.bin").exists()


def test_a_cache_without_the_licence_still_serves_a_machine_without_the_hub(hub, monkeypatch, caplog):
    download = sources.snapshot_download

    def offline(name, revision, allow_patterns):
        if "README.md" in allow_patterns:
            raise LocalEntryNotFoundError("offline")
        return download(name, revision, allow_patterns)

    monkeypatch.setattr(sources, "snapshot_download", offline)
    assert sources.locate("owner/model", with_weights=True).folder == hub
    assert "did not supply the licence of owner/model" in caplog.text


@pytest.mark.parametrize("claim", [{}, {"num_mtp_layers": 2}], ids=str)
def test_a_config_claims_no_prediction_layer_that_its_base_lacked(ranks, tiny_model, base, tmp_path, claim):
    """Without either key, transformers takes it to have one."""
    source = base if claim else shutil.copytree(tiny_model("deepseek"), tmp_path / "source")
    config = json.loads((source / "config.json").read_text())
    files.write_json(
        source / "config.json", {key: config[key] for key in config if "predict" not in key and "mtp" not in key}
    )
    edit_config(source, **claim)
    job = TinyJob(tmp_path / "job", source, "transformers")
    job.train_on(ranks(1), *ONE_STEP, "sft.batch_size=2", task="sft")
    convert(job.run.checkpoint(1), tmp_path / "converted")
    for export in (job.run.model, tmp_path / "converted"):
        assert AutoConfig.from_pretrained(export).num_mtp_layers == (1 if claim else 0)
        assert stored_tensors(export).keys() == stored_tensors(source).keys()
