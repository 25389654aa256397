"""verl's own example scripts, with `moerl from-verl` in place of their launchers."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from moerl.config.loading import flatten, load_recipe
from moerl.migration.translation import translate
from moerl.models.sources import write_tiny_moe
from moerl.runs.directory import RunDirectory
from tests.support.jobs import MOERL, REWARD, ROOT
from tests.support.published import save_config

LAUNCHER = re.compile(r'(RAY_ADDRESS=\S+ ray job submit .*\n-- )?(python3|"\$\{LAUNCH\[@\]\}") -m \S+\.main_\w+')
# Read from the scripts by eye, and not from the table.
EXPECTED = {
    "gspo_megatron": {
        "objective.name": "gspo",
        "objective.clip_high": 4e-4,
        "objective.aggregation": "sequence",
        "objective.dual_clip": None,
        "rollout.prompts_per_step": 256,
        "rollout.group_size": 16,
        "train.updates_per_step": 8,
        "train.epochs": 10,
        "eval.at_start": False,
        "eval.top_p": 0.7,
        "parallel.expert": 8,
        "cluster.rollout_tensor": 4,
        "name": "qwen3_30b_a3b_vllm_megatron",
    },
    "gspo_older": {"objective.overlong_buffer": 0.5, "objective.kl_coef": 0, "train.steps": 500, "parallel.tensor": 2},
    "dapo_fp8": {
        "objective.name": "dapo",
        "objective.clip_high": 0.28,
        "objective.dual_clip": 10,
        "objective.dynamic_sampling_rounds": 30,
        "objective.overlong_buffer": 512 / 20480,
        "mismatch.correction": "token",
        "rollout.quantization": "fp8",
        "train.max_tokens_per_microbatch": 4 * 21504,
        "eval.temperature": 0.6,
        "cluster.nodes": 2,
        "checkpoint.keep": 5,
    },
    "grpo_fsdp": {"objective.name": "grpo", "objective.kl_coef": 0.001, "rollout.group_size": 5, "train.epochs": 15},
    "grpo_lora_megatron": {"lora.rank": 32, "lora.alpha": 64, "lora.targets": "all", "parallel.context": 2},
}


@pytest.fixture
def run_script(shared_file, tmp_path):
    """run_script(name, command) runs an example with `command` as its launcher, in a home of its own."""

    def run(name, command):
        script, count = LAUNCHER.subn(lambda _: command, shared_file(f"data/verl/{name}.sh").read_text())
        assert count == 1
        variables = {"DEVICE": "gpu", "VERL_USE_UV": "0", "ARNOLD_WORKER_GPU": "8", "ARNOLD_WORKER_NUM": "1"}
        variables |= {"HOME": str(tmp_path), "PATH": os.environ["PATH"], "PYTHONPATH": python_path()}
        subprocess.run(["bash", "-c", script], cwd=tmp_path, env=variables, capture_output=True, check=True)

    return run


def python_path():
    return os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])


@pytest.mark.parametrize("name", EXPECTED)
def test_every_setting_is_accounted_for(run_script, tmp_path, name):
    run_script(name, r"printf '%s\0' > arguments")
    arguments = (tmp_path / "arguments").read_text().split("\0")[:-1]
    translation = translate(arguments)
    (path := tmp_path / "recipe.yaml").write_text(translation.recipe())
    recipe = flatten(load_recipe(path))
    assert {key: recipe[key] for key in EXPECTED[name]} == EXPECTED[name]

    given = {argument.lstrip("+").partition("=")[0] for argument in arguments if not argument.startswith("--")}
    assert given == {account.setting.written for account in translation.accounts if not account.is_default}
    assert len(given) > 35 and given <= set(re.findall(r"(?m)^ +([\w.]+)", translation.report()))
    lost = {account.setting.written for account in translation.accounts if account.fate == "unsupported"}
    assert lost <= {"trainer.save_freq", "trainer.max_actor_ckpt_to_keep"}  # moerl saves, and does not keep all


def write_problems(path):
    """A file as verl's preprocessing writes it."""
    rows = [
        {
            "data_source": "openai/gsm8k",
            "prompt": [{"role": "user", "content": f"{path.parent.name} {path.stem}: {number} + 1?"}],
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": str(number + 1)},
            "extra_info": {"index": number},
        }
        for number in range(8)
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)


@pytest.fixture
def recipe_of(run_script, tmp_path, monkeypatch):
    """recipe_of(name) is the file that the real command makes of an example, whose data files then exist."""
    monkeypatch.chdir(tmp_path)

    def make(name):
        run_script(name, shlex.join([*MOERL, "from-verl", "--output", "recipe.yaml"]))
        for source in load_recipe("recipe.yaml").data.sources_by_key.values():
            write_problems(Path(source.path))
        return tmp_path / "recipe.yaml"

    return make


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_the_recipe_passes_a_dry_run_at_full_size_with_no_gpu(recipe_of, moerl, tmp_path, name):
    write_tiny_moe(model := tmp_path / "model", is_chat=True)  # for its tokenizer
    save_config("Qwen/Qwen3-30B-A3B", model)
    if name == "grpo_fsdp":  # Qwen3-8B
        sizes = {"num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 8}
        (model / "config.json").write_text(
            json.dumps({"model_type": "qwen3", "max_position_embeddings": 40960} | sizes)
        )
    status, out, error = moerl("train", recipe_of(name), f"model.path={model}", "--dry-run")
    print(error)
    assert status == 0 and "8 H100s" in error and "bfloat16" in error and "prompts_per_step" in out, error


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gspo_megatron", "dapo_fp8", "grpo_fsdp", "grpo_lora_megatron"])
def test_the_recipe_trains_a_tiny_model(recipe_of, tmp_path, name):
    path = recipe_of(name)
    (tmp_path / "reward.py").write_text(REWARD)
    updates = load_recipe(path).train.updates_per_step
    # Only the sizes change: the model, the lengths, the batch and the machine.
    smaller = (
        "model.path=builtin:tiny-moe-chat reward.correctness=reward.py:compute_score rollout.max_new_tokens=8 "
        f"rollout.prompts_per_step={updates} train.steps=2 run_dir=run wandb.project=null rollout.quantization=null "
        "parallel.expert=auto parallel.tensor=1 parallel.pipeline=1 parallel.context=1 "
        "cluster.nodes=1 cluster.trainer_ranks=1 cluster.rollout_tensor=1"
    )
    command, variables = [*MOERL, "train", path, *smaller.split()], os.environ | {"PYTHONPATH": python_path()}
    process = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    run, recipe = RunDirectory(tmp_path / "run"), load_recipe(path)
    rows = run.read_metrics()
    assert [row["step"] for row in rows] == [0, 1, 2][not recipe.eval.at_start :] and run.exported_step() == 2
    assert all(row["optim/grad_norm"] > 0 and row["mismatch/max_abs"] < 1e-3 for row in rows[-2:])
