"""A run's adapter, against PEFT and vLLM, and the card beside it."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import moerl as api
from moerl import vllm_plugin
from moerl.backend import parallel
from moerl.config.loading import load_recipe
from moerl.config.redaction import redact_values
from moerl.errors import InputError
from moerl.inference.vllm_command import base_environment
from moerl.models import checkpoint_folder
from moerl.models.hf_folder import TensorFiles
from moerl.models.peft_adapter import adapter_elements
from moerl.models.spec import ModelSpec
from moerl.planning.placement import place
from moerl.runs import files
from moerl.runs.directory import Progress, RunDirectory
from moerl.runtime.job import Layout
from moerl.supervisor.processes import interface_variables
from moerl.training.checkpointing import export_results
from moerl.training.supervised import supervised_update
from tests.support.jobs import ONE_RANK
from tests.support.marks import slow
from tests.support.models import EXPERTS, assert_identical, edit_tensors, stored_tensors
from tests.support.oracle import Oracle
from tests.support.training import make_recipe, make_trainer, random_sequences

pytestmark = pytest.mark.usefixtures("without_fsync")
TOKENS = torch.arange(3, 120, 2)[None]
WITHOUT_OUT_PROJ = ["q_proj", "k_proj", "v_proj", "o_proj", "in_proj", "up_proj", "down_proj"]


def _train_and_export(base, folder, recipe, layout, dtype):
    trainer, run = make_trainer(base, recipe, layout, dtype), RunDirectory(folder)
    for seed in range(2):  # the first moves only B
        supervised_update(trainer, random_sequences((9, 17), seed), 0.02, 64)
    if parallel.rank() == 0:
        files.write_json(run.manifest, {"format_version": 1, "task": "sft", "packages": {"moerl": "0"}})
    export_results(trainer, recipe, run, Progress())


@pytest.fixture
def exported(ranks, tiny_model, tmp_path):
    """exported(variant, targets) is a run with the exports of two updates, and its recipe."""

    def export(variant, targets="all", layout=None, dtype=torch.float32, **sections):
        recipe = make_recipe(tiny_model(variant), lora={"rank": 3, "alpha": 5.0, "targets": targets}, **sections)
        layout = layout or Layout()
        ranks(layout.ranks).run(_train_and_export, tiny_model(variant), tmp_path / "run", recipe, layout, dtype)
        return RunDirectory(tmp_path / "run"), recipe

    return export


def logits_of(folder, adapter=None, loader=AutoModelForCausalLM):
    model = loader.from_pretrained(folder, dtype=torch.float32)
    if adapter:
        model = PeftModel.from_pretrained(model, adapter)
    with torch.no_grad():
        return model(TOKENS, use_cache=False).logits


def assert_peft_gives(merged, base, adapter, loader=AutoModelForCausalLM):
    expected = logits_of(merged, loader=loader)
    without, loaded = ((logits_of(base, each, loader) - expected).abs().max() for each in (None, adapter))
    print(f"The largest difference from the merged model is {loaded:.1e}, and {without:.1e} without the adapter.")
    assert without > 1e-2 and loaded <= 1e-4


@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize(
    ("variant", "targets"),
    [
        ("qwen", "all-linear"),
        ("granite", "all"),
        slow("mixtral", ["w1", "w2", "w3"]),
        ("deepseek", "all"),
        ("qwen35", "all"),
        ("gpt-oss", "all"),
        ("nemotron-latent", [*WITHOUT_OUT_PROJ, "mlp"]),
        *(slow(variant, "all") for variant in ("qwen-fused", "mixtral", "olmoe", "glm", "glm-flash", "moonlight")),
        *(slow(variant, "all") for variant in ("qwen-next", "qwen35-text", "qwen35-dense", "granite-hybrid")),
        *(slow(variant, "all") for variant in ("granite-hybrid-dense", "dense", "llama", "qwen2")),
        *(slow(variant, ["down_proj"]) for variant in ("glm", "gpt-oss", "nemotron")),
        slow("granite", ["gate_proj", "up_proj"]),
        slow("nemotron", WITHOUT_OUT_PROJ),
        slow("qwen35", ["in_proj_z", "shared_expert.up_proj"]),
    ],
    ids=str,
)
def test_peft_gives_the_merged_models_logits(exported, tiny_model, variant, targets):
    (run, recipe), base = exported(variant, targets), tiny_model(variant)
    loader = AutoModelForCausalLM
    if "text_config" in files.read_json(base / "config.json"):
        with pytest.raises(ValueError, match="not found in the base model"):  # not a warning, and the base's logits
            logits_of(base, run.adapter, loader)
        loader = AutoModelForImageTextToText
    assert_peft_gives(run.model, base, run.adapter, loader)
    assert f"{loader.__name__}.from_pretrained" in (run.adapter / "README.md").read_text()
    if targets == "all":
        stored = sum(tensor.numel() for tensor in stored_tensors(run.adapter).values())
        assert stored == adapter_elements(ModelSpec.read(base), recipe)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=str)
@pytest.mark.parametrize("layout", [Layout(), slow(Layout(2, 2, tensor=2)), slow(Layout(2, 1, pipeline=2))], ids=str)
def test_only_the_named_modules_change_even_inside_a_fused_matrix(exported, tiny_model, layout, dtype):
    targets = ["q_proj", "self_attn.v_proj", "layers.0.mlp.up_proj", "layers.2.mlp.experts.down_proj"]
    (run, _), base = exported("glm", targets, layout, dtype, optimizer={"weight_decay": 0.1}), tiny_model("glm")
    before, after = stored_tensors(base), stored_tensors(run.model)
    named = re.compile(r"(\.[qv]_proj|layers\.0\.mlp\.up_proj|layers\.2\.mlp\.experts\.\d\.down_proj)\.weight$")
    changed = {name for name in before if not torch.equal(before[name].to(dtype), after[name].to(dtype))}
    assert all(map(named.search, changed)) and any(".experts." in name for name in changed)
    assert changed >= {name for name in before if named.search(name) and ".experts." not in name}  # some may be idle
    assert not any("k_proj" in name for name in stored_tensors(run.adapter))
    if dtype == torch.float32:  # merging rounds to bfloat16
        assert_peft_gives(run.model, base, run.adapter)


@pytest.mark.slow
def test_the_card_says_that_peft_refuses_nemotrons_out_proj(exported, tiny_model):
    run, _ = exported("nemotron")
    assert f"lora.targets=[{','.join(WITHOUT_OUT_PROJ)}]" in (run.adapter / "README.md").read_text()
    with pytest.raises(ValueError, match="incompatible with Mamba"):
        logits_of(tiny_model("nemotron"), run.adapter)


@pytest.mark.slow
def test_a_random_base_gets_no_adapter(exported):
    run, _ = exported("qwen", model={"init": "random"})
    assert run.exports() == [run.model]
    assert "trained from random weights with the architecture of" in (run.model / "README.md").read_text()


def test_a_checkpoint_refuses_a_base_that_was_replaced_before_it_was_saved(tiny_model, tmp_path):
    base, checkpoint = shutil.copytree(tiny_model(), tmp_path / "base"), tmp_path / "checkpoint"
    hashes = {"base_weights": TensorFiles(base).digest()}
    files.write_json(checkpoint / "manifest.json", {"format_version": 1, "hashes": hashes})
    edit_tensors(base, lambda tensors: [tensor.mul_(2) for tensor in tensors.values()])
    checkpoint_folder.describe(checkpoint, ModelSpec.read(base), make_recipe(base, lora={"rank": 2}))
    with pytest.raises(InputError, match="base model is no longer in"):
        checkpoint_folder.Base.of(checkpoint)


def test_the_exports_say_what_a_server_must_know_and_the_base_does_not(exported, tiny_model, monkeypatch):
    read = ModelSpec.read
    monkeypatch.setattr(ModelSpec, "read", lambda folder: replace(read(folder), stop_ids=(77,)))
    run, _ = exported("deepseek", ["o_proj"])
    card = (run.adapter / "README.md").read_text()
    assert "at the tokens [77]" in card and '"scoring_func": "sigmoid"' in card
    assert files.read_json(run.model / "config.json")["topk_method"] == "noaux_tc"


@pytest.mark.parametrize(
    ("variant", "keys", "warning"),
    [
        ("nemotron", [], "PEFT refuses"),
        slow("nemotron", [f"lora.targets=[{','.join(WITHOUT_OUT_PROJ)}]"], None),
        slow("glm", ["router.bias_update=1e-3"], "no adapter, because router.bias_update"),
    ],
    ids=str,
)
def test_a_run_hears_of_its_adapters_limits_before_it_trains(moerl, tiny_job, variant, keys, warning):
    status, _, error = moerl("train", tiny_job(variant=variant).recipe, "lora.rank=2", *keys, "--dry-run")
    assert status == 0 and (warning in error if warning else "adapter" not in error), error


def test_a_keys_name_gives_a_secret_away():
    options = {"password": "hunter2", "size": "large", "max_tokens": "many"}
    assert redact_values({"sources": [options]}) == {"sources": [options | {"password": "***"}]}


def test_a_run_without_merged_weights_finishes_resumes_and_converts(
    moerl, ranks, tiny_job, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setenv("JUDGE_KEY", "swordfish-swordfish")
    job, prompt = tiny_job(), "``` swordfish-swordfish <b>"
    keys = ["lora.rank=4", "optimizer.lr=0.01", "warm_start.max_updates=1", "warm_start.batch_size=2", ONE_RANK]
    secrets = [f"data.system_prompt={prompt}"]
    keys += [*secrets, "eval.top_k=7"]
    keys += ["train.max_tokens_per_microbatch=200", "rollout.max_new_tokens=3"]
    job.train_on(ranks(1), *keys, "train.steps=1")
    assert_peft_gives(job.run.model, tiny_model(), job.run.adapter)

    keys += ["train.steps=2", "export.merged=false"]
    job.train_on(ranks(1), *keys)
    run = api.read_run(job.run.path)
    assert (run.model(), run.adapter()) == (None, job.run.adapter) and not job.run.model.exists()
    assert job.run.exported_step(job.run.path / "model-step-1") == 1
    assert f"has finished its 2 steps. The adapter is in {job.run.adapter}." in moerl("train", job.recipe, *keys)[2]
    for path, message in ((job.run.model, "has no merged weights"), (job.run.adapter, "is an adapter")):
        status, _, error = moerl("eval", job.recipe, f"model.path={path}")
        assert status == 2 and message in error

    card = (job.run.adapter / "README.md").read_text()
    exports = [*job.run.adapter.iterdir(), *(job.run.path / "model-step-1").iterdir()]
    assert not [path for path in exports if b"swordfish" in path.read_bytes()]
    assert f"| `held` | 2 | 6 | avg@1, temperature 1, top-k 7, 3 tokens | {run.evaluations('held')[2].accuracy}" in card
    (tmp_path / "card.yaml").write_text(card.partition("\n````yaml\n")[2].partition("\n````")[0])
    assert load_recipe(tmp_path / "card.yaml", secrets) == run.recipe()

    monkeypatch.delenv("JUDGE_KEY")
    moved = shutil.copytree(job.run.checkpoint(2), tmp_path / "moved")
    for source, name in ((job.run.checkpoint(2), "in place"), (moved, "apart")):
        assert moerl("convert", source, tmp_path / name, "--adapter")[0] == 0
        assert_identical(stored_tensors(tmp_path / name), stored_tensors(job.run.adapter))
        configs = (files.read_json(folder / "adapter_config.json") for folder in (tmp_path / name, job.run.adapter))
        assert next(configs) == next(configs)
    assert (tmp_path / "in place/README.md").read_text() == card
    assert (tmp_path / "apart/README.md").read_text().endswith(card.partition("## Recipe")[2])
    status, _, error = moerl("convert", tiny_model(), tmp_path / "never", "--adapter")
    assert status == 2 and "needs a LoRA run's checkpoint" in error


@pytest.mark.slow
def test_sft_on_several_ranks_exports_what_its_checkpoint_converts_to(moerl, ranks, tiny_job, tiny_model, tmp_path):
    job, keys = tiny_job(variant="deepseek"), ["lora.rank=4", "optimizer.lr=0.01", "sft.batch_size=4", "train.steps=2"]
    job.train_on(ranks(2), *keys, "parallel.tensor=2", "parallel.expert=2", "export.merged=false", task="sft")
    assert job.run.exports() == [job.run.adapter]
    job.train_on(ranks(1), *keys, ONE_RANK, task="sft")  # takes no step, and adds the merged weights
    assert moerl("convert", job.run.checkpoint(2), tmp_path / "adapter", "--adapter")[0] == 0
    assert_identical(stored_tensors(tmp_path / "adapter"), stored_tensors(job.run.adapter))
    assert_peft_gives(job.run.model, tiny_model("deepseek"), tmp_path / "adapter")
    loss = job.run.read_metrics()[-1]["eval/held/loss"]
    assert f"| `held` | 2 | {loss:.4f} |" in (job.run.model / "README.md").read_text()


IN_VLLM = """
import json, sys
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

base, adapter, tokens, options, output = sys.argv[1:]
llm = LLM(base, dtype="float32", enable_lora=True, max_model_len=128, max_num_seqs=2, enforce_eager=True,
          kv_cache_memory_bytes=2**24, **json.loads(options))
sampling = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)
(reply,) = llm.generate({"prompt_token_ids": json.loads(tokens)}, sampling, lora_request=LoRARequest("a", 1, adapter))
with open(output, "w") as stream:
    json.dump([(token, each.logprob) for step in reply.outputs[0].logprobs for token, each in step.items()], stream)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "targets", "options"),
    [
        ("llama", "all", {}),
        # vLLM's experts take no adapters on a CPU.
        ("qwen", ["q_proj", "v_proj", "o_proj"], {"lora_target_modules": ["qkv_proj", "o_proj"]}),
    ],
    ids=["dense", "attention of an MoE"],
)
def test_vllm_gives_the_merged_models_logprobs(exported, tiny_model, tmp_path, variant, targets, options):
    (run, recipe), base, output = exported(variant, targets), tiny_model(variant), tmp_path / "output.json"
    vllm_plugin.advertise(tmp_path)
    placement = place(recipe, ModelSpec.read(base).arch, 0)
    environment = os.environ | base_environment(placement, (0,), tmp_path) | interface_variables("127.0.0.1")
    arguments = [base, run.adapter, json.dumps(TOKENS[0].tolist()), json.dumps(options), output]
    subprocess.run([sys.executable, "-c", IN_VLLM, *arguments], env=environment, check=True)
    ids, logprobs = map(torch.tensor, zip(*json.loads(output.read_text()), strict=True))

    def expected(folder):
        logits = AutoModelForCausalLM.from_pretrained(folder)(torch.cat([TOKENS, ids[None, :-1]], 1)).logits[0]
        return logits[-len(ids) :].log_softmax(-1)[range(len(ids)), ids].detach()

    assert (expected(base) - logprobs).abs().max() > 0.1
    torch.testing.assert_close(logprobs, expected(run.model), rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "module", "names"),
    [
        ("qwen", "model.layers.1.mlp.experts", ("gate_proj", "down_proj", "up_proj")),
        ("mixtral", "model.layers.1.block_sparse_moe.experts", ("w1", "w2", "w3")),
        ("nemotron", "model.layers.1.mixer.experts", ("up_proj", "down_proj")),
        ("granite", "model.layers.1.block_sparse_moe.experts", ()),
        ("qwen35", "model.language_model.layers.1.mlp.experts", ()),
        ("gpt-oss", "model.layers.1.mlp.experts", ()),
    ],
)
def test_vllms_loader_reads_each_experts_change(exported, tiny_model, monkeypatch, variant, module, names):
    """Its kernels for them need a GPU. `names` are an expert's modules in vLLM, unless the experts lie in one pair."""
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.model_manager import LoRAModelManager
    from vllm.lora.peft_helper import PEFTHelper

    monkeypatch.setattr("vllm.lora.lora_model.PIN_MEMORY", False)  # which needs a driver
    run, _ = exported(variant, ["experts"])
    modules = {"experts", *(f"experts.{expert}.{name}" for expert in range(EXPERTS) for name in names)}
    config = PEFTHelper.from_local_dir(str(run.adapter), 512)
    loaded = LoRAModel.from_local_checkpoint(str(run.adapter), modules, config, lora_model_id=1, device="cpu")
    for lora in loaded.loras.values():
        lora.optimize()  # which applies the scale
    if names:
        assert module not in loaded.loras, "vLLM refuses both forms at once"
        pairs = [[loaded.loras[f"{module}.{expert}.{name}"] for expert in range(EXPERTS)] for name in names]
        changes = [torch.stack([lora.lora_b @ lora.lora_a for lora in of_name]) for of_name in pairs]
    else:
        manager = SimpleNamespace(
            model=SimpleNamespace(config=SimpleNamespace(**files.read_json(tiny_model(variant) / "config.json"))),
            _get_lora_layer_weights=lambda model, name: model.loras[name],
            _pop_lora_weights=lambda *_: None,
        )
        layer = SimpleNamespace(local_num_experts=EXPERTS, global_num_experts=EXPERTS, ep_rank=0)
        LoRAModelManager._convert_3d_to_2d_moe_lora(manager, loaded, layer, module)
        changes = list(map(torch.matmul, loaded.loras[module].lora_b, loaded.loras[module].lora_a))

    before, after = (Oracle(folder).weights() for folder in (tiny_model(variant), run.model))
    first, down = (after[name] - before[name] for name in before if re.search(r"layers\.1\..*experts\.\w+proj$", name))
    if variant == "gpt-oss":
        expected = [first.mT[:, ::2], down.mT, first.mT[:, 1::2]]
    else:
        gate, *up = first.chunk(len(changes) - 1, dim=1)
        expected = [gate, down, *up]
    assert all(change.abs().max() > 1e-3 for change in changes)
    torch.testing.assert_close(changes, expected, rtol=0, atol=1e-6)
