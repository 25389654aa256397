import gc
import json
import re
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from moerl.backend import parallel
from moerl.backend.trainer import Trainer
from moerl.batch import TokenSequence
from moerl.config.loading import SHIPPED, load_recipe
from moerl.models.spec import ModelSpec, TeacherSize
from moerl.planning.memory import RankMemory
from moerl.planning.placement import place
from moerl.planning.plan import GIB, Machine
from moerl.runtime.job import Layout, Placement
from moerl.training.supervised import supervised_update
from tests.support.memory import TensorMemory
from tests.support.models import VARIANTS, edit_config
from tests.support.published import GLM_FLASH, GPT_OSS, NEMOTRON, QWEN35, save_config
from tests.support.training import make_recipe, make_trainer

H100 = ["--gpu-memory", 79]
NEEDS = re.compile(r"Needs: (\d) GPUs?, ([\d,]+) GiB of host RAM, ([\d,]+) GiB of disk")
REAL = sorted(path.stem for path in SHIPPED.glob("*.yaml") if re.search(r"\dgpu$", path.stem))


@pytest.fixture
def shapes(shared_file):
    """The published models that moerl supports, each with its config and the parameters of its text model."""
    older, newer = (json.loads(shared_file(f"reference/{age}model_shapes.json").read_text()) for age in ("", "newer_"))
    return older | {
        name: {"config": model["config"], "parameters": model["parameters"]["text"]}
        for name, model in newer.items()
        if "parameters" in model and "gemma" not in name
    }


@pytest.fixture
def plan(moerl, shapes, tmp_path):
    """Runs the command with a folder that holds only the config of the recipe's model."""

    def run(recipe, *arguments):
        (tmp_path / "config.json").write_text(json.dumps(shapes[load_recipe(recipe).model.path]["config"]))
        status, out, error = moerl("plan", recipe, f"model.path={tmp_path}", *arguments)
        return status, json.loads(out) if "--json" in arguments else out + error

    return run


def test_parameter_counts_are_the_references(shapes, tmp_path):
    for model in shapes.values():
        (tmp_path / "config.json").write_text(json.dumps(model["config"]))
        assert ModelSpec.read(tmp_path).parameters == model["parameters"]


@pytest.mark.parametrize("hub_name", [QWEN35, GPT_OSS, GLM_FLASH, NEMOTRON])
def test_the_sizes_that_tests_use_without_a_hub_are_the_published_ones(shapes, tmp_path, hub_name):
    (tmp_path / "config.json").write_text(json.dumps(shapes[hub_name]["config"]))
    assert ModelSpec.read(save_config(hub_name, tmp_path / "ours")).arch == ModelSpec.read(tmp_path).arch


@pytest.mark.parametrize("variant", VARIANTS)
def test_parameter_counts_are_transformers(tiny_model, variant):
    spec = ModelSpec.read(tiny_model(variant))
    with torch.device("meta"):
        assert spec.parameters == AutoModelForCausalLM.from_config(spec.config).num_parameters()


@pytest.mark.parametrize("recipe", REAL)
def test_each_recipe_fits_the_machine_that_it_names_and_says_what_it_needs(plan, recipe):
    text = (SHIPPED / f"{recipe}.yaml").read_text()
    gpus, host, disk = (int(number.replace(",", "")) for number in NEEDS.search(text).groups())
    status, made = plan(recipe, "--gpus", gpus, *H100, "--host-memory", host, "--json")
    assert status == 0 and made["fits"] and made["gpu_gib"] <= 79 and made["layout"]["ranks"] == gpus, made
    assert 0.8 * host < made["host_gib"] <= host and 0.8 * disk < made["disk_gib"] <= disk
    assert f"{gpus}gpu" in recipe and len(text.splitlines()) < 50 and len(REAL) == 11


def test_two_gpus_can_adapt_qwen35s_routed_experts_as_its_recipe_says(plan):
    machine, advice = (
        [*H100, "--host-memory", 128],
        ["lora.targets=all", "cluster.max_gpus=2", "cluster.rollout_tensor=2"],
    )
    assert " ".join(advice) in (SHIPPED / "qwen3.5-35b-lora-1gpu.yaml").read_text()
    assert plan("qwen3.5-35b-lora-1gpu", *advice, "--gpus", 2, *machine)[0] == 0


@pytest.mark.parametrize("recipe", ["quickstart", "reward-hacked", "reward-gated", "addition-sft"])
def test_the_tiny_recipes_fit_a_laptop(moerl, recipe):
    status, out, _ = moerl("plan", recipe, "--host-memory", 8)
    assert status == 0 and out.endswith("It fits.\n") and "activations" in out


@pytest.mark.parametrize(
    ("recipe", "gpus", "change", "cure"),
    [
        ("qwen3-30b-lora-1gpu", 1, ["train.recompute=false"], {"train.recompute"}),
        ("qwen3-30b-lora-1gpu", 1, ["lora.rank=0"], {"lora.rank"}),
        ("qwen3-30b-lora-1gpu", 1, ["offload.trainer=false"], {"offload.trainer"}),
        ("qwen3.5-35b-lora-1gpu", 1, ["lora.targets=all"], {"offload.optimizer"}),
        ("olmoe-1gpu", 1, ["offload.optimizer=false"], {"offload.optimizer"}),
        ("qwen3-30b-8gpu", 8, ["cluster.trainer_ranks=2"], {"cluster.trainer_ranks"}),
    ],
)
def test_a_job_that_is_too_large_gets_overrides_that_fit(plan, recipe, gpus, change, cure):
    machine = ["--gpus", gpus, *H100, "--host-memory", 2000, "--json"]
    status, made = plan(recipe, *change, *machine)
    keys = {override.partition("=")[0] for override in made["overrides"]}
    assert status == 1 and not made["fits"] and cure <= keys and ("lora.rank" in keys) == ("lora.rank" in cure)
    assert plan(recipe, *change, *made["overrides"], *machine)[0] == 0 and "cluster.colocate" not in keys


@pytest.mark.slow
def test_a_hopeless_job_is_called_that(plan):
    status, out = plan("qwen3-30b-8gpu", "--gpus", 8, "--gpu-memory", 24)
    assert status == 1 and "No layout, recompute, offload or LoRA" in out and "--host-memory" in out


def test_a_reference_model_and_a_teacher_are_counted(plan, tmp_path):
    more = ["objective.kl_coef=0.1", f"distill.teacher={tmp_path}"]
    training = plan("olmoe-1gpu", *more, "--gpus", 1, *H100, "--json")[1]["phases"][0]["gib"]
    assert training["reference model"] == pytest.approx(6_919_161_856 * 2 / GIB, rel=1e-3)
    assert training["reference model"] < training["teacher"] < 1.5 * training["reference model"]


def test_a_wrappers_vision_tower_takes_no_room_as_a_teacher_or_a_sampler(plan, tmp_path):
    teacher = f"distill.teacher={tmp_path}"
    roomy = ["--gpus", 8, "--gpu-memory", 999, "--host-memory", 9999]  # so that no overrides are searched for
    phases = plan("qwen3.5-35b-8gpu", teacher, *roomy, "--json")[1]["phases"]
    sampling, text = next(phase["gib"] for phase in phases if "sampling" in phase["title"]), 34_660_610_688
    assert sampling["sampler weights"] == pytest.approx(text / GIB, rel=1e-4)  # two bytes each, on two GPUs
    assert TeacherSize.read(tmp_path) == TeacherSize(text, ModelSpec.read(tmp_path).arch.blocks)


@pytest.mark.slow
def test_every_published_model_fits_eight_gpus_with_the_overrides_that_it_is_given(moerl, shapes, tmp_path):
    for model in shapes.values():
        (tmp_path / "config.json").write_text(json.dumps(model["config"]))
        job = ["plan", "granite-gsm8k", f"model.path={tmp_path}", "cluster.max_gpus=8", "router.replay=none"]
        job += ["router.freeze_after=null", "--gpus", 8, *H100, "--host-memory", 2000, "--json"]
        assert moerl(*job, *json.loads(moerl(*job)[1])["overrides"])[0] == 0


def test_a_response_that_the_models_positions_cannot_hold_is_refused(moerl, tiny_model):
    positions = json.loads((tiny_model() / "config.json").read_text())["max_position_embeddings"]
    job = ["plan", "quickstart", f"model.path={tiny_model()}", "train.max_tokens_per_microbatch=99999"]
    status, _, error = moerl(*job, f"rollout.max_new_tokens={positions}")
    assert status == 2 and f"{positions} positions" in error
    assert "leaves 5 for a prompt" in moerl(*job, f"rollout.max_new_tokens={positions - 5}")[1]


def test_the_plan_allows_for_the_longest_prompt_that_the_recipe_does(moerl):
    job = ["plan", "quickstart", "data.max_prompt_tokens=1500", "--response-tokens=1"]
    out = moerl(*job)[1]
    assert "leaves 1,500 for a prompt" in out and "responses of 1 token on" in out and "less than" not in out
    out = moerl(*job, "train.max_tokens_per_microbatch=105")[1]
    assert "leaves 100 for a prompt" in out and "because of train.max_tokens_per_microbatch" in out


def test_training_refuses_what_does_not_fit_unless_overruled(moerl, ranks, tiny_job, monkeypatch):
    monkeypatch.setattr(Machine, "here", lambda: Machine(0, 0, 2 * GIB))
    job = tiny_job()
    status, _, error = moerl("train", job.recipe)
    assert status == 2 and "cluster.trainer_ranks=1" in error and "cluster.require_fit=false" in error
    assert not job.run.path.exists()
    job.train_on(ranks(2), "cluster.require_fit=false", "train.steps=1", "data.eval={}")
    assert job.run.model.is_dir()


def _measured_and_planned(folder, recipe, layout, dtype):
    sequences, tokens = (
        [TokenSequence([1], [(7 * i + n) % 131 for i in range(256)]) for n in range(8 * layout.data)],
        1024,
    )
    with TensorMemory() as memory:
        trainer = make_trainer(folder, recipe, layout, getattr(torch, dtype))
        supervised_update(trainer, sequences, 1e-3, tokens)
    placement = Placement(device="cpu", dtype=dtype, sampler_dtype=dtype, layout=layout, sampler_shares_device=True)
    placement = placement.model_copy(update={"recomputed": float(recipe.train.recompute is True)})
    rank = RankMemory(trainer.spec, recipe, placement, parallel.stage(), tokens)
    return memory.peak, rank.weights + rank.gradients + rank.optimizer + rank.activations


LARGER = {"hidden_size": 256, "num_hidden_layers": 4, "moe_intermediate_size": 128, "vocab_size": 4000}
RECOMPUTE, LORA = {"train": {"recompute": True}}, {"lora": {"rank": 8}}


@pytest.mark.parametrize(
    ("variant", "sizes", "layout", "sections", "dtype"),
    [
        ("qwen", {}, Layout(), {}, "float32"),
        ("qwen", LARGER, Layout(2, 2), RECOMPUTE, "float32"),
        ("qwen", LARGER | {"num_experts": 32, "num_experts_per_tok": 4}, Layout(), LORA | RECOMPUTE, "float32"),
        ("deepseek", LARGER, Layout(2, 2, tensor=2), LORA, "float32"),
        ("granite", {"vocab_size": 4000}, Layout(2, 1, pipeline=2), {}, "bfloat16"),
        ("qwen", LARGER, Layout(2, 2, context=2), {}, "float32"),
    ],
    ids=["small", "ep2-recompute", "lora-recompute", "tp2-lora-latent", "pp2-bfloat16", "cp2"],
)
def test_the_peak_is_within_a_tenth_of_a_measured_one(
    ranks, tiny_model, tmp_path, variant, sizes, layout, sections, dtype
):
    shutil.copy(tiny_model(variant) / "config.json", tmp_path)
    edit_config(tmp_path, initializer_range=0.02, **sizes)
    recipe = make_recipe(model={"init": "random"}, **sections)
    by_rank = ranks(layout.ranks).run(_measured_and_planned, tmp_path, recipe, layout, dtype)
    measured, planned = (max(sizes) for sizes in zip(*by_rank, strict=True))
    print(f"measured {measured / 2**20:.1f} MiB, planned {planned / 2**20:.1f} MiB: {planned / measured - 1:+.1%}")
    assert planned == pytest.approx(measured, rel=0.1)


def _lora_step_of_qwen3(folder, recipe):
    parallel.set_layout(Layout())
    spec, device = ModelSpec.read(folder), parallel.device()

    def draw(entry, rows):  # on the GPU: a CPU would take minutes
        values = torch.ones(entry.shape, dtype=torch.bfloat16, device=device)
        return (values.normal_(0, 0.02) if values.ndim > 1 else values)[rows]

    torch.cuda.reset_peak_memory_stats()
    before, tokens = torch.cuda.memory_allocated(), recipe.train.max_tokens_per_microbatch
    trainer = Trainer(spec, draw, recipe, torch.bfloat16)
    ids = torch.randint(spec.arch.vocab, (tokens + 1,)).tolist()
    fit = supervised_update(trainer, [TokenSequence(ids[:1024], ids[1024:])], 1e-5, tokens)
    rank = RankMemory(spec, recipe, place(recipe, spec.arch, 1), 0, tokens)
    planned = rank.weights + rank.gradients + rank.optimizer + rank.activations
    return fit, torch.cuda.max_memory_allocated() - before, planned


@pytest.mark.gpu
def test_qwen3_30b_takes_a_lora_step_on_one_gpu_as_planned(ranks, tmp_path, record_property):
    recipe = load_recipe("qwen3-30b-lora-1gpu")
    sizes = {"num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True}  # its other defaults are this model's
    Qwen3MoeConfig(**sizes).save_pretrained(tmp_path)
    assert ModelSpec.read(tmp_path).parameters == 30_532_122_624
    if Machine.here().gpu_bytes < 78 * GIB:
        pytest.skip("it needs an 80 GB GPU")
    ((fit, measured, planned),) = ranks(1).run(_lora_step_of_qwen3, tmp_path, recipe)
    gc.collect()
    torch.cuda.empty_cache()
    record_property("qwen3_30b_lora_peak_gib", f"measured {measured / GIB:.2f}, planned {planned / GIB:.2f}")
    assert fit.grad_norm > 0 and planned == pytest.approx(measured, rel=0.1)
