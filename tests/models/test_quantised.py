"""Quantised checkpoints load as the values that a float64 formula and transformers' own dequantisers give."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from moerl.errors import InputError
from moerl.models import quantised
from moerl.models.quantised import BlockFp8, Mxfp4
from moerl.models.sources import open_model
from moerl.models.spec import ModelSpec
from moerl.models.stock import load_with_transformers
from moerl.supervisor.main import Supervisor
from moerl.supervisor.servers import _essentials
from moerl.tasks.verify import verify
from tests.models import published
from tests.support.jobs import MOERL, ONE_RANK, TinyJob
from tests.support.marks import slow
from tests.support.models import assert_identical, edit_config, edit_tensors, stored_tensors
from tests.support.oracle import Oracle
from tests.support.training import make_recipe

pytestmark = pytest.mark.usefixtures("without_fsync")
MODELS = ("gpt-oss", "deepseek", "qwen35")
DOWN = "model.layers.1.mlp.experts.down_proj"
EXPERT = "model.layers.1.mlp.experts.5.up_proj.weight"


@pytest.fixture
def publish(tiny_model, tmp_path):
    """Returns a quantised folder, and the bfloat16 tensors of the plain model that it stands for."""

    def make(variant):
        folder = shutil.copytree(tiny_model(variant), tmp_path / "published")
        published.mix_dtypes(folder)
        if variant == "qwen35":
            edit_tensors(published.publish_wrapper(folder), published.separate_experts)
        if variant == "deepseek":
            published.add_prediction_layers(folder, "model.layers.3.")
        plain = {name: values.clone() for name, values in stored_tensors(folder).items()}
        if variant == "gpt-oss":
            exact = published.quantise_mxfp4(folder)
        elif variant == "deepseek":  # blocks that divide hardly any size
            exact = published.quantise_fp8(folder, (20, 24))
        else:
            exact = published.quantise_fp8(folder, (16, 32), torch.bfloat16)
        return folder, plain | {name: values.float().bfloat16() for name, values in exact.items()}

    return make


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype and torch.equal(actual, expected)
    assert torch.equal(actual.signbit(), expected.signbit())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_mxfp4_code_has_its_value_at_every_scale(monkeypatch, dtype):
    monkeypatch.setattr(quantised, "_CHUNK_VALUES", 1000)
    blocks = torch.arange(256).byte().view(1, 2, 8, 16).expand(253, -1, -1, -1)
    scales = (torch.arange(253 * 16) % 253).byte().view(253, 2, 8)  # beyond these, 6 is too large for float32
    for rows in (slice(None), slice(100, 103)):
        values = Mxfp4().dequantise(blocks, scales, rows, dtype)
        assert_same_bits(values.double(), published.mxfp4_values(blocks, scales)[rows])
        assert_same_bits(values, convert_moe_packed_tensors(blocks, scales, dtype=dtype)[rows])


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16, torch.uint8, torch.float8_e8m0fnu], ids=str)
@pytest.mark.parametrize("shape", [(16, 32), (21, 37), (5, 3), (9, 12, 20)], ids=str)
def test_fp8_blocks_may_be_cut_short_and_read_in_part(monkeypatch, shape, kind):
    monkeypatch.setattr(quantised, "_CHUNK_VALUES", 100)
    torch.manual_seed(0)
    codes, grid = (100 * torch.randn(shape)).to(torch.float8_e4m3fn), (-(-shape[-2] // 8), -(-shape[-1] // 16))
    exponents = torch.randint(110, 130, (*shape[:-2], *grid), dtype=torch.uint8)
    scales = exponents.view(kind) if kind.itemsize == 1 else torch.rand(exponents.shape).to(kind)
    expected = published.fp8_values(codes, 2 ** (exponents.double() - 127) if kind.itemsize == 1 else scales, (8, 16))
    for rows in (slice(None), slice(3, 18)):
        for dtype in (torch.float32, torch.bfloat16):
            actual = BlockFp8((8, 16)).dequantise(codes, scales, rows, dtype)
            assert_same_bits(actual, expected[rows].float().to(dtype))


def loaded(folder, dtype):
    spec, source = open_model(folder, make_recipe(), dtype)
    wholes = ((entry, source(entry, slice(None))) for entry in spec.weights)
    return {name: part.to(dtype) for entry, whole in wholes for name, part in entry.in_memory.split(whole).items()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("variant", MODELS)
def test_a_checkpoint_loads_as_transformers_dequantises_it(publish, monkeypatch, variant, dtype):
    monkeypatch.setattr("transformers.quantizers.quantizer_finegrained_fp8.is_accelerate_available", lambda: False)
    spec = ModelSpec.read(publish(variant)[0])
    assert not hasattr(spec.config, "quantization_config")
    theirs = spec.tensors_in(load_with_transformers(spec, dtype))
    assert_identical(loaded(spec.folder, dtype), {name: values.to(dtype) for name, values in theirs.items()})


def test_transformers_alone_still_misreads_blocks_that_are_cut_short(tiny_model, tmp_path):
    """When this fails, `moerl.models.stock` need no longer pad them."""
    folder = shutil.copytree(tiny_model("dense"), tmp_path / "model")
    name = "model.layers.1.mlp.down_proj.weight"
    exact = published.quantise_fp8(folder, (48, 32))[name].float()
    assert torch.equal(loaded(folder, torch.float32)[name], exact)
    edit_tensors(folder, lambda tensors: [tensors.pop(key) for key in list(tensors) if ".q_proj." in key])
    options = {"dtype": torch.float32, "quantization_config": FineGrainedFP8Config(dequantize=True)}
    assert not torch.equal(AutoModelForCausalLM.from_pretrained(folder, **options).get_parameter(name), exact)


@pytest.mark.parametrize("variant", MODELS)
def test_only_the_rows_that_a_rank_asks_for_are_dequantised(publish, monkeypatch, variant):
    spec, source = open_model(publish(variant)[0], make_recipe())
    real, counts = quantised.Dequantised.__getitem__, []

    def counting(self, rows):
        counts.append((values := real(self, rows)).numel())
        return values

    monkeypatch.setattr(quantised.Dequantised, "__getitem__", counting)
    for entry in (entry for entry in spec.weights if entry.split in ("rows", "experts")):
        half, start = slice(entry.shape[0] // 2, entry.shape[0]), len(counts)
        values = source(entry, half)
        assert sum(counts[start:]) in (0, values.numel()), entry.name
        assert torch.equal(values, source(entry, slice(None))[half])
    assert counts


def assert_plain(export):
    assert "quant" not in (export / "config.json").read_text()
    assert {values.dtype for values in stored_tensors(export).values()} <= {torch.bfloat16, torch.float32}


@pytest.mark.parametrize("variant", MODELS)
def test_conversion_gives_a_plain_model_and_says_so_once(moerl, publish, tmp_path, variant):
    folder, plain = publish(variant)
    status, _, said = moerl("convert", folder, tmp_path / "megatron")
    assert status == 0 and said.count("dequantised on loading") == 1 and ("MXFP4" in said) == (variant == "gpt-oss")
    assert "quant" not in (tmp_path / "megatron/config.json").read_text()
    status, _, said = moerl("convert", tmp_path / "megatron", tmp_path / "back")
    assert status == 0 and "dequantised" not in said
    assert_plain(tmp_path / "back")
    assert_identical(stored_tensors(tmp_path / "back"), plain)


def test_adapters_merge_into_the_dequantised_base(moerl, ranks, publish, tmp_path, caplog):
    folder, plain = publish("deepseek")
    job = TinyJob(tmp_path / "job", folder, "transformers")
    with caplog.at_level("INFO", "moerl"):
        job.train_on(ranks(1), ONE_RANK, "train.steps=1", "data.eval={}", "lora.rank=4", "sft.batch_size=2", task="sft")
    assert caplog.text.count("dequantised on loading") == 1
    assert moerl("convert", job.run.checkpoint(1), tmp_path / "converted")[0] == 0
    exported, prediction = stored_tensors(job.run.model), "model.layers.3.self_attn.o_proj.weight"
    assert_identical(stored_tensors(tmp_path / "converted"), exported)
    assert exported.keys() == plain.keys() and torch.equal(exported[prediction], plain[prediction])
    for export in (job.run.model, tmp_path / "converted"):
        assert_plain(export)


@pytest.mark.parametrize(
    ("variant", "dtype"), [("gpt-oss", "float32"), slow("qwen35", "bfloat16"), slow("deepseek", "float32")]
)
def test_verify_passes_on_a_quantised_model(moerl, ranks, publish, tmp_path, monkeypatch, variant, dtype):
    monkeypatch.setattr(Supervisor, "run_trainer", lambda self: ranks(1).run(verify, self.job))
    job = TinyJob(tmp_path / "job", publish(variant)[0], "transformers")
    status, out, said = moerl("verify", job.recipe, ONE_RANK, "rollout.max_new_tokens=3", f"model.dtype={dtype}")
    assert status == 0 and (out + said).count("dequantised on loading") == 1, out + said


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["gpt-oss", "qwen35"])
def test_vllm_serves_a_quantised_model_as_the_plain_one(tiny_job, publish, variant):
    job = tiny_job("vllm", variant)
    status, output = job.execute(*MOERL, "verify", job.recipe, ONE_RANK, f"model.path={publish(variant)[0]}")
    assert status == 0 and "PASSED" in output.splitlines()[-1] and "dequantised on loading" in output, output


def test_a_wrappers_text_config_may_declare_the_quantisation(moerl, publish, tmp_path):
    folder, plain = publish("qwen35")
    config = json.loads((folder / "config.json").read_text())
    text = config["text_config"] | {"quantization_config": config["quantization_config"]}
    edit_config(folder, text_config=text, quantization_config=None)
    spec = ModelSpec.read(folder)
    assert not hasattr(spec.config, "quantization_config")
    moerl("convert", folder, tmp_path / "megatron")
    moerl("convert", tmp_path / "megatron", tmp_path / "back")
    assert_plain(tmp_path / "back")
    assert_identical(stored_tensors(tmp_path / "back"), plain)
    Oracle(tmp_path / "back")
    # A server that was started from either suits a job on the other.
    before, after = (
        _essentials(json.loads((each / "config.json").read_text())) for each in (folder, tmp_path / "back")
    )
    assert before == after and before["text_config.head_dim"] == 32


def test_scales_that_are_stored_as_exponents_are_read(publish):
    folder, _ = publish("deepseek")
    name, tensors = "model.layers.1.self_attn.o_proj.weight", stored_tensors(folder)
    scales = tensors[f"{name}_scale_inv"].to(torch.float8_e8m0fnu)
    expected = published.fp8_values(tensors[name], scales.float(), (20, 24)).float()
    edit_tensors(folder, lambda tensors: tensors.update({f"{name}_scale_inv": scales}))
    assert torch.equal(loaded(folder, torch.float32)[name], expected)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "awq", "bits": 4}, "AWQ"),
        ({"quant_method": "gptq", "bits": 4}, "GPTQ"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "ModelOpt .NVFP4"),
        ({"quant_method": "compressed-tensors"}, "compressed-tensors"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "fp8", "weight_block_size": None}, "FP8 without a weight_block_size"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "FP8 without a weight_block_size"),
        ({"bits": 4, "group_size": 64}, "a method that its quantization_config does not name"),
    ],
)
def test_another_quantisation_is_refused_from_the_config_alone(tiny_model, tmp_path, settings, name):
    shutil.copy(tiny_model() / "config.json", tmp_path)
    edit_config(tmp_path, quantization_config=settings)
    with pytest.raises(InputError, match=f"quantised with {name}.* Use the model that it was made from"):
        ModelSpec.read(tmp_path)


@pytest.mark.parametrize(
    ("variant", "edit", "message"),
    [
        ("gpt-oss", lambda t: t.pop(f"{DOWN}_scales"), f"its scales, {DOWN}_scales, are missing"),
        ("gpt-oss", lambda t: t.update({f"{DOWN}_scales": t[f"{DOWN}_scales"].float()}), "are not the MXFP4"),
        ("gpt-oss", lambda t: t.update({DOWN: torch.ones(8, 32, 64)}), "both plain and quantised"),
        ("deepseek", lambda t: t.pop(f"{EXPERT}_scale_inv"), "are missing"),
        ("deepseek", lambda t: t.update({f"{EXPERT}_scale_inv": torch.ones(1, 1)}), "are not the block FP8"),
        ("deepseek", lambda t: t.update({EXPERT: t[EXPERT].bfloat16()}), f"such as {EXPERT}_scale_inv"),
    ],
)
def test_codes_and_scales_that_do_not_belong_together_are_fatal(publish, variant, edit, message):
    folder, _ = publish(variant)
    edit_tensors(folder, edit)
    with pytest.raises(InputError, match=message):
        open_model(folder, make_recipe())


def test_quantised_tensors_that_the_config_does_not_declare_are_fatal(publish):
    folder, _ = publish("deepseek")
    edit_config(folder, quantization_config=None)
    with pytest.raises(InputError, match=r"is F8_E4M3; .* quantization_config"):
        open_model(folder, make_recipe())
