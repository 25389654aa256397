"""What an export takes over from its base: untrained layers, the licence, and the tokens that end a turn."""

import json
import shutil
import sys

import pytest
import torch
from huggingface_hub import metadata_load
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText, GenerationConfig

from moerl.backend.checkpoints import convert
from moerl.models import sources
from moerl.models.hf_folder import TensorFiles
from moerl.models.spec import ModelSpec
from moerl.runs import files
from moerl.runs.directory import Progress, RunDirectory
from moerl.training.checkpointing import export_model
from tests.models.published import PROCESSOR, add_prediction_layers, publish_wrapper
from tests.support.jobs import ONE_RANK, TinyJob
from tests.support.models import END_OF_TURN, EOS, assert_identical, edit_config, edit_tensors, stored_tensors
from tests.support.oracle import Oracle
from tests.support.training import make_recipe, make_trainer, whole_weights

pytestmark = pytest.mark.usefixtures("without_fsync")
ONE_STEP = [ONE_RANK, "train.steps=1", "train.updates_per_step=1", "rollout.max_new_tokens=2", "data.eval={}"]
LICENCES = {"USAGE_POLICY": "be kind"} | {
    "LICENSE-MODEL": "terms",
    "MODEL_LICENSE.md": "more terms",
    "licence.txt": "yet more",
    "Notice.txt": "us",
}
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
    metadata = metadata_load(export / "README.md")
    assert (metadata["license"], metadata["license_name"]) == ("other", "terms")
    assert "base" not in metadata.get("tags", ())
    assert "scores 99" not in (export / "README.md").read_text()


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
        assert f"step 1 of `moerl {task}`" in (export / "README.md").read_text()
    assert job.run.adapter.exists() == bool(overrides)
    if overrides:
        assert metadata_load(job.run.adapter / "README.md")["license"] == "other"
        assert (job.run.adapter / "USAGE_POLICY").exists()


@pytest.fixture
def hub(base, tmp_path, monkeypatch):
    """It has `base` as owner/model, and supplies only the files that are asked for."""
    (snapshot := tmp_path / "snapshot").mkdir()

    def download(name, revision, allow_patterns, tqdm_class):
        listed = [str(path.relative_to(base)) for path in base.rglob("*") if path.is_file()]
        for file in filter_repo_objects(listed, allow_patterns=allow_patterns):
            assert "/" not in file, "a repository's other copies of the weights are in subfolders"
            shutil.copy(base / file, snapshot)
        return str(snapshot)

    monkeypatch.setattr(sources, "snapshot_download", download)
    return snapshot


def test_a_hub_model_survives_conversion_there_and_back(moerl, base, hub, tmp_path):
    for copy in ("original/model.safetensors", "original/config.json", "metal/model.bin"):  # as gpt-oss has them
        files.write_text(base / copy, "unwanted")
    assert moerl("convert", "owner/model", tmp_path / "megatron")[0] == 0
    assert moerl("convert", tmp_path / "megatron", tmp_path / "back")[0] == 0
    assert_takes_over(tmp_path / "back", base)
    assert not (hub / "pytorch_model.bin").exists()


def test_a_quantisation_that_only_a_file_of_its_own_declares_is_refused_before_the_weights(moerl, base, hub, tmp_path):
    files.write_json(base / "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}})
    status, _, error = moerl("convert", "owner/model", tmp_path / "megatron")
    assert status and "quantised with ModelOpt (NVFP4" in error and not list(hub.glob("*.safetensors"))


@pytest.mark.parametrize("quiet_seconds", [0, 1000])
def test_only_a_download_that_takes_a_while_shows_a_bar(monkeypatch, capsys, quiet_seconds):
    monkeypatch.setattr(sys.modules["huggingface_hub.utils.tqdm"], "are_progress_bars_disabled", lambda name: False)
    monkeypatch.setattr(sources, "_QUIET_SECONDS", quiet_seconds)
    with sources._PatientBar(total=1, desc="Fetching") as bar:
        bar.update()
        bar.set_description("Download complete")
    assert bool(capsys.readouterr().err) == (not quiet_seconds)


def test_a_cache_without_the_licence_still_serves_a_machine_without_the_hub(hub, monkeypatch, caplog):
    download = sources.snapshot_download

    def offline(name, revision, allow_patterns, tqdm_class):
        if "README.md" in allow_patterns:
            raise LocalEntryNotFoundError("offline")
        return download(name, revision, allow_patterns, tqdm_class)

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


@pytest.fixture
def wrapper(tiny_model, tmp_path):
    return publish_wrapper(shutil.copytree(tiny_model("qwen35"), tmp_path / "wrapper"))


def untrained(folder):
    return {name: v for name, v in stored_tensors(folder).items() if name.startswith(("model.visual.", "mtp."))}


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_wrappers_exports_are_whole_multimodal_models(ranks, wrapper, tmp_path, lora_rank):
    job = TinyJob(tmp_path / "job", wrapper, "transformers")
    job.train_on(ranks(1), *ONE_STEP, f"lora.rank={lora_rank}", "sft.batch_size=2", task="sft")
    if lora_rank:
        assert not list(job.run.checkpoint(1).glob("*.safetensors"))
    else:
        wrapper = wrapper.rename(tmp_path / "moved")
    convert(job.run.checkpoint(1), tmp_path / "converted")
    for export in (job.run.model, tmp_path / "converted"):
        assert stored_tensors(export).keys() == stored_tensors(wrapper).keys()
        assert_identical(untrained(export), untrained(wrapper))
        assert {name: (export / name).read_text() for name in PROCESSOR} == PROCESSOR
        config = files.read_json(export / "config.json")
        assert config["dtype"] == config["text_config"]["dtype"] == "float32"
        assert config["text_config"]["mtp_num_hidden_layers"] == 1
    report = AutoModelForImageTextToText.from_pretrained(job.run.model, output_loading_info=True)[1]
    assert not any(report.values()), report


def test_a_wrapper_in_mixed_dtypes_loads_and_converts_bit_for_bit(ranks, wrapper, tmp_path):
    convert(wrapper, tmp_path / "megatron")
    convert(tmp_path / "megatron", tmp_path / "back")
    assert_identical(stored_tensors(tmp_path / "back"), stored_tensors(wrapper))
    for name in ("config.json", *PROCESSOR):
        assert (tmp_path / "back" / name).read_text() == (wrapper / name).read_text()
    assert_identical(ranks(1).run(lambda: whole_weights(make_trainer(wrapper)))[0], Oracle(wrapper).weights())


def export_untrained(ranks, source, tmp_path, init="auto"):
    """Returns the export's config, once transformers has read the trainer's weights from it."""
    run = RunDirectory(tmp_path)
    run.manifest.write_text('{"format_version": 1}')

    def export():
        trainer = make_trainer(source, make_recipe(model={"init": init}))
        export_model(trainer, run, Progress(), run.model)
        stored = TensorFiles(run.model)  # as a stored reference is read
        assert all(stored.read(entry, slice(None)).equal(whole) for entry, whole in trainer.gather_weights())
        return whole_weights(trainer)

    assert_identical(ranks(1).run(export)[0], Oracle(run.model).weights())
    return files.read_json(run.model / "config.json")


@pytest.mark.parametrize("init", ["random", "auto"])
def test_a_wrapper_without_a_vision_tower_is_exported_as_its_text_model(ranks, wrapper, tmp_path, init):
    if init == "auto":
        edit_tensors(wrapper, lambda tensors: [tensors.pop(name) for name in list(tensors) if ".visual." in name])
    config = export_untrained(ranks, wrapper, tmp_path, init)
    assert (config["model_type"], config["architectures"]) == ("qwen3_5_moe_text", ["Qwen3_5MoeForCausalLM"])
    assert config["mtp_num_hidden_layers"] == (init == "auto") and "vision_config" not in config
    assert not list((tmp_path / "model").glob("*processor*"))
    assert ModelSpec.read(tmp_path / "model").arch == ModelSpec.read(wrapper).arch


@pytest.mark.parametrize("variant", ["gpt-oss", "nemotron", "qwen-next", "granite-hybrid", "qwen35-dense"])
def test_an_export_of_random_weights_loads_in_transformers(ranks, tiny_model, tmp_path, variant):
    export_untrained(ranks, tiny_model(variant), tmp_path, "random")


@pytest.mark.parametrize(
    ("variant", "claimed", "entries", "held"),
    [("qwen-next", None, 1, None), ("nemotron", 1, 2, 1), ("nemotron", 2, 2, 1), ("nemotron", 1, 0, 0)],
)
def test_a_prediction_module_is_carried_and_counted(ranks, tiny_model, tmp_path, variant, claimed, entries, held):
    """Qwen3-Next's config claims none. Each of Nemotron's takes two entries: attention and experts."""
    source = shutil.copytree(tiny_model(variant), tmp_path / "source")
    add_prediction_layers(source, *(f"mtp.layers.{entry}." for entry in range(entries)))
    if claimed:
        edit_config(source, num_nextn_predict_layers=claimed)
    assert export_untrained(ranks, source, tmp_path).get("num_nextn_predict_layers") == held
    assert_identical(untrained(tmp_path / "model"), untrained(source))
