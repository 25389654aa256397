"""`moerl verify` and the start-up check, on sound set-ups and with planted faults."""

import json
import shutil
import subprocess
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from moerl.backend import attention
from moerl.config.loading import load_recipe
from moerl.errors import InputError, RunError
from moerl.inference import speculation
from moerl.inference.transformers_engine import TransformersEngine
from moerl.inference.weight_sync import resent_weights
from moerl.models.hf_folder import TensorFiles
from moerl.models.spec import ModelSpec
from moerl.supervisor.main import Supervisor
from moerl.tasks.verify import verify
from tests.support.faults import FAULTS, plant
from tests.support.jobs import MOERL, ROOT
from tests.support.marks import slow
from tests.support.models import with_some_float32
from tests.support.servers import interpret_gpu_runner

TRUNCATED = ["rollout.top_p=0.8", "rollout.temperature=0.7", "mismatch.score_centering=true", "train.passes=2"]


@pytest.fixture
def run_verify(moerl, ranks, tiny_job, monkeypatch):
    """The real command, on ranks that are already running. With one rank, patches here reach the job."""

    def run(*arguments, size=1, variant="qwen", engine="transformers"):
        monkeypatch.setattr(Supervisor, "run_trainer", lambda self: ranks(size).run(verify, self.job))
        job = tiny_job(engine, variant)
        status, out, _ = moerl("verify", job.recipe, f"cluster.trainer_ranks={size}", *arguments)
        assert not job.run.path.exists()
        return status, json.loads(out) if "--json" in arguments else out

    return run


def figures(report, stage, name):
    (check,) = (check for check in report["checks"] if stage in check["stage"] and check["name"] == name)
    return check["figures"]


@pytest.mark.parametrize(
    ("size", "variant", "overrides"),
    [
        (2, "qwen", ["rollout.temperature=0.7", "objective.name=grpo", "router.jitter=0.1", "router.replay=trainer"]),
        slow(2, "granite", ["model.dtype=bfloat16"]),
        slow(2, "deepseek", ["parallel.pipeline=2", "lora.rank=4", "objective.kl_coef=0.1"]),
        slow(2, "olmoe", ["parallel.tensor=2"]),
        (1, "gpt-oss", ["lora.rank=4", "router.jitter=0.1"]),
        (1, "nemotron", ["model.init=random", "router.bias_update=0.01"]),
        (1, "dense", ["distill.teacher=a/b"]),
        (1, "qwen", TRUNCATED),
        slow(2, "granite", [*TRUNCATED, "parallel.tensor=2", "rollout.top_k=5", "model.dtype=bfloat16"]),
        slow(1, "qwen", ["rollout.top_p=0.001"]),
        (1, "granite", ["model.init=random", "model.freeze=['*.experts.*']", "rollout.max_new_tokens=1"]),
    ],
)
def test_a_sound_set_up_passes(run_verify, size, variant, overrides):
    status, out = run_verify(*overrides, size=size, variant=variant)
    assert status == 0 and "PASSED" in out and "FAIL" not in out, out


@pytest.mark.gpu
def test_a_sound_set_up_passes_in_bfloat16_on_this_device(run_verify):
    status, out = run_verify("model.dtype=bfloat16")
    assert status == 0, out


@pytest.mark.parametrize("dtype", ["float32", slow("bfloat16")])
@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_in_the_sampler_is_named(run_verify, monkeypatch, fault, dtype):
    plant(fault, TransformersEngine, monkeypatch.setattr)
    status, out = run_verify(f"rollout.dtype={dtype}")
    assert status == 1 and FAULTS[fault][1] in out.splitlines()[-1], out


@pytest.mark.parametrize("variant", ["gpt-oss", slow("nemotron"), slow("qwen35")])
def test_an_fp8_sampler_holds_the_weights_as_the_trainer_rounds_them(run_verify, variant):
    status, out = run_verify("rollout.quantization=fp8", "mismatch.max_kl=1", variant=variant)
    assert status == 0, out


@pytest.mark.parametrize(
    ("asked", "has_wrong_ids", "cause"),
    [
        ({"top_p": 1.0}, False, "does not keep the tokens that rollout.top_p"),
        slow({"top_k": 5}, False, "does not keep the tokens that rollout.top_p"),
        slow({"temperature": 0.8}, False, "those of temperature 0.80, but rollout.temperature is 0.7"),
        slow({}, True, "which score centering uses, are not the trainer's"),
    ],
)
def test_a_sampler_that_truncates_or_reports_wrongly_is_named(run_verify, monkeypatch, asked, has_wrong_ids, cause):
    real = TransformersEngine.stream

    def stream(self, prompts, sampling):
        for index, group in real(self, prompts, replace(sampling, **asked)):
            yield index, [replace(each, top_ids=each.top_ids // 2) if has_wrong_ids else each for each in group]

    monkeypatch.setattr(TransformersEngine, "stream", stream)
    status, out = run_verify(*TRUNCATED)
    assert status == 1 and cause in out.splitlines()[-1], out


def test_a_skipped_sync_is_named_when_only_quantised_weights_train(run_verify, monkeypatch):
    plant("skipped sync", TransformersEngine, monkeypatch.setattr)
    status, out = run_verify("rollout.quantization=fp8", "lora.rank=4")
    assert status == 1 and FAULTS["skipped sync"][1] in out.splitlines()[-1], out


def test_a_sync_that_never_happens_is_named(run_verify, monkeypatch):
    real = TransformersEngine.load_weights
    monkeypatch.setattr(TransformersEngine, "load_weights", lambda self, chunks, v: v or real(self, chunks, v))
    status, report = run_verify("--json")
    assert status == 1 and not report["passed"] and "after a sync: the weight sync was skipped" in report["cause"]
    assert any(check["name"] == "version" and check["fault"] for check in report["checks"])


def test_experts_swapped_on_import_are_named_though_the_sampler_agrees(run_verify, monkeypatch):
    real = TensorFiles.read

    def read(self, entry, rows):
        values = real(self, entry, rows)
        return values[[1, 0, *range(2, 8)]] if entry.name == "decoder.layers.1.mlp.experts.down_proj" else values

    monkeypatch.setattr(TensorFiles, "read", read)
    _, report = run_verify("--json")
    assert "transformers: experts 0 and 1 are swapped in model.layers.0.mlp" in report["cause"]
    assert figures(report, "trainer against", "numerics")["worst_layer"] == 0
    assert not any(check["fault"] for check in report["checks"] if check["stage"].startswith("sampler,"))


def test_a_wrong_layer_in_the_trainer_is_named(run_verify, monkeypatch):
    real = attention.Attention.__init__

    def with_wrong_scale(self, block, place):
        real(self, block, place)
        if place.layer == 1:
            self.core_attention.scale = 1.0

    monkeypatch.setattr(attention.Attention, "__init__", with_wrong_scale)
    status, out = run_verify()
    assert status == 1 and "the trainer computes another model" in out and "begins in layer 1" in out


@pytest.mark.parametrize(
    "setting",
    [
        "rollout.dtype=bfloat16",
        slow("rollout.quantization=fp8"),
        slow("rollout.kv_cache_dtype=fp8"),
        slow("rollout.kv_cache_dtype=fp8_per_token_head"),
    ],
)
def test_a_lossy_setting_is_gated_by_its_kl(run_verify, setting):
    status, report = run_verify("--json", setting)
    numerics, free = (figures(report, "after a sync", name)["kl"] for name in ("numerics", "routing"))
    assert status == 0 and 1e-6 < numerics < free < 0.05, report
    status, report = run_verify("--json", setting, f"mismatch.max_kl={numerics / 2}")
    assert status == 1 and f"Drop {setting}" in report["cause"]
    between = (numerics + free) / 2
    status, report = run_verify("--json", setting, f"mismatch.max_kl={between}", "router.replay=none")
    assert status == 1 and "Set router.replay=rollout" in report["cause"]


@pytest.mark.slow
@pytest.mark.parametrize("is_sound", [True, False])
def test_speculation_is_gated_by_how_often_its_drafts_are_taken(run_verify, monkeypatch, is_sound):
    interpret_gpu_runner(monkeypatch)
    monkeypatch.setattr("moerl.tasks.verify._RESPONSES", 8)
    if not is_sound:  # vLLM's mode for benchmarks, which takes drafts at a given rate
        careless = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": [0.9, 0.8]}
        config = speculation.server_config(2) | careless
        monkeypatch.setattr(speculation, "server_config", lambda tokens: config)
    status, report = run_verify("--json", "rollout.speculative_tokens=2", "rollout.max_concurrent=8", engine="vllm")
    assert figures(report, "after a sync", "numerics")["max_abs"] < 1e-3
    assert figures(report, "after a sync", "drafts")["drafts"] > 50
    assert status == 0 if is_sound else "speculation changes what is sampled" in report["cause"], report


def test_rounding_in_one_repeated_context_is_not_taken_for_a_fault(run_verify, tmp_path):
    (tmp_path / "one.jsonl").write_text('{"prompt": "1 plus", "answer": 1}')
    data = [f"data.train={tmp_path}/one.jsonl", "data.eval={}", "rollout.max_new_tokens=1"]
    status, report = run_verify("--json", *data, "rollout.quantization=fp8")
    assert status == 0 and [figures(report, "after a sync", name) for name in ("temperature", "routes")] == [{}, {}]


def test_an_update_too_small_to_expose_a_stale_sampler_is_not_reported_as_ok(run_verify):
    status, report = run_verify("--json", "rollout.dtype=bfloat16", "mismatch.max_kl=1e30")
    assert status == 0 and figures(report, "after an update", "update") == {}


def test_a_mask_that_leaves_no_token_is_named(run_verify):
    status, out = run_verify("rollout.quantization=fp8", "mismatch.geometric_range=1e-9")
    assert status == 0 and "not measured: the mismatch correction masked every token" in out


def test_an_update_without_a_gradient_fails_though_weight_decay_moves_the_policy(run_verify, tmp_path):
    (tmp_path / "mine.py").write_text("def loss(logprobs): return 0 * logprobs")
    status, out = run_verify(f"objective.name={tmp_path}/mine.py:loss")
    assert status == 1 and "the update did not train the policy (gradient norm 0)" in out


def test_a_job_that_fails_still_gives_its_verdict_as_json(run_verify, monkeypatch):
    def generate(*_):
        raise RunError("the planted fault")

    monkeypatch.setattr(TransformersEngine, "generate", generate)
    assert run_verify("--json") == (1, {"passed": False, "cause": "the planted fault", "checks": []})


def test_a_weight_that_is_not_finite_is_named(ranks, tiny_job, tiny_model):
    job, name = tiny_job(), "model.layers.1.self_attn.o_proj.weight"
    weights = shutil.copytree(tiny_model(), job.folder / "damaged") / "model.safetensors"
    tensors = load_file(weights)
    tensors[name][3, 3] = float("nan")
    save_file(tensors, weights)
    with pytest.raises(InputError, match=f"{name} holds NaN"):
        job.train_on(ranks(1), "cluster.trainer_ranks=1", f"model.path={weights.parent}")


@pytest.mark.parametrize("fault", ["swapped experts", slow("wrong temperature"), slow("late routes")])
def test_a_broken_run_stops_before_its_first_step_unless_told_not_to_check(ranks, tiny_job, monkeypatch, fault):
    job, settings = tiny_job(), ["cluster.trainer_ranks=1", "train.steps=1"]
    plant(fault, TransformersEngine, monkeypatch.setattr)
    with pytest.raises(RunError) as stopped:
        job.train_on(ranks(1), *settings)
    assert FAULTS[fault][1] in str(stopped.value) and job.run.read_metrics() == []
    job.train_on(ranks(1), *settings, "mismatch.check_at_start=false", "doctor.stop_on_fatal=false")
    assert job.run.read_metrics()[1]["mismatch/max_abs"] > 1e-3
    with pytest.raises(RunError, match="disagree at start-up"):  # a resumed run is checked too
        job.train_on(ranks(1), "cluster.trainer_ranks=1", "train.steps=2")


@pytest.mark.slow
@pytest.mark.parametrize("fault", [None, "swapped experts", "skipped sync", "wrong temperature", "late routes"])
def test_the_command_against_vllm(tiny_job, monkeypatch, fault):
    job = tiny_job("vllm", "granite")
    if fault:
        (job.folder / "sitecustomize.py").write_text(
            "import os\nif 'MOERL_JOB' in os.environ:\n"
            "    from moerl.inference.vllm_engine import VllmEngine\n    from tests.support.faults import plant\n"
            f"    plant({fault!r}, VllmEngine)\n"
        )
        monkeypatch.setenv("PYTHONPATH", f"{job.folder}:{ROOT}")
    status, output = job.execute(*MOERL, "verify", job.recipe)
    assert status == bool(fault) and (FAULTS[fault][1] if fault else "PASSED") in output.splitlines()[-1], output


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["olmoe", "mixtral", "glm", "deepseek", "moonlight", "dense"])
def test_the_other_families_pass_against_vllm(tiny_job, variant):
    job = tiny_job("vllm", variant)
    status, output = job.execute(*MOERL, "verify", job.recipe, "cluster.trainer_ranks=1")
    assert status == 0 and "PASSED" in output.splitlines()[-1], output


NEWER = ["glm-flash", "qwen35", "qwen35-text", "qwen35-dense", "qwen-next", "gpt-oss", "nemotron", "nemotron-latent"]
NEWER += ["granite-hybrid", "granite-hybrid-dense", "llama", "qwen2"]


def _assert_passes_against_vllm(job, *overrides):
    status, output = job.execute(*MOERL, "verify", job.recipe, "cluster.trainer_ranks=1", *overrides)
    assert status == 0 and "PASSED" in output.splitlines()[-1], output


@pytest.mark.slow
@pytest.mark.parametrize("variant", NEWER)
def test_the_newer_families_pass_against_vllm(tiny_job, variant):
    _assert_passes_against_vllm(tiny_job("vllm", variant))


@pytest.mark.parametrize("variant", [name if name == "qwen35" else slow(name) for name in NEWER])
def test_they_pass_with_frozen_weights_left_out_of_the_sync(tiny_job, tiny_model, variant):
    """The first half of the layers is frozen, and the rest is reloaded layer by layer."""
    spec, job = ModelSpec.read(tiny_model(variant)), tiny_job("vllm", variant)
    frozen = f"model.freeze={[f'*.layers.{layer}.*' for layer in range(spec.arch.layers // 2)]}"
    assert resent_weights(spec, load_recipe(job.recipe, [frozen])) != spec.weights
    _assert_passes_against_vllm(job, frozen)


@pytest.mark.parametrize(
    ("engine", "variant", "setting"),
    [
        ("transformers", "nemotron", "model.dtype=bfloat16"),
        slow("transformers", "qwen35", "model.dtype=bfloat16"),
        slow("vllm", "nemotron", "model.dtype=bfloat16"),
        slow("vllm", "qwen35", "model.dtype=bfloat16"),
        slow("vllm", "glm", "rollout.dtype=bfloat16"),  # vLLM holds its routers in float32
    ],
)
def test_a_model_with_some_tensors_in_float32_passes(
    tiny_job, tiny_model, run_verify, tmp_path, engine, variant, setting
):
    overrides = f"model.path={with_some_float32(tiny_model(variant), tmp_path / 'mixed')}", setting
    if engine == "vllm":
        _assert_passes_against_vllm(tiny_job(engine), *overrides)
    else:
        status, out = run_verify(*overrides)
        assert status == 0 and "PASSED" in out, out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "overrides"),
    [
        ("qwen-next", ["cluster.rollout_tensor=2"]),  # with one KV head
        ("granite-hybrid", ["cluster.rollout_tensor=2"]),  # with one Mamba group
        ("gpt-oss", ["cluster.rollout_tensor=2", "model.freeze=['*.experts.*']"]),
        ("qwen35", ["model.dtype=bfloat16", "model.freeze=['*.experts.*']", "lora.rank=4"]),
        ("nemotron", ["model.dtype=bfloat16", "offload.trainer=true", "lora.rank=4"]),
    ],
)
def test_they_pass_over_tensor_ranks_with_lora_and_asleep(tiny_job, variant, overrides):
    _assert_passes_against_vllm(tiny_job("vllm", variant), *overrides)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_replay_at_least_halves_the_mismatch_of_granite_with_a_bfloat16_sampler(shared_file, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    train, test = (shared_file(f"data/gsm8k/{split}.jsonl") for split in ("train", "test"))
    overrides = [f"data.train={train}", f"data.eval.gsm8k={test}", "eval.max_problems=null", "rollout.dtype=bfloat16"]
    process = subprocess.run([*MOERL, "verify", "granite-gsm8k-cpu", *overrides, "--json"], stdout=subprocess.PIPE)
    print(process.stdout.decode())
    report = json.loads(process.stdout)
    replayed, free = (figures(report, "after a sync", name)["kl"] for name in ("numerics", "routing"))
    assert report["passed"] and replayed <= free / 2
