"""Whole scripts for verl, with `moerl from-verl` in place of their launchers."""

import json
import os
import pkgutil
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
from moerl.supervisor.main import supervising
from moerl.tasks import TRAIN
from tests.migration.examples import LAUNCHER, OWN, UPSTREAM
from tests.support.jobs import MOERL, REWARD, ROOT
from tests.support.published import save_config

EXAMPLES = OWN | UPSTREAM
PYTHON_PATH = {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
ROWS = 8
QWEN3_8B = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_key_value_heads": 8,
    "max_position_embeddings": 40960,
}


@pytest.fixture
def run_script(name, shared_file, tmp_path, monkeypatch):
    """run_script(command) runs the example with `command` as its launcher, in a home of its own."""
    monkeypatch.chdir(tmp_path)
    text = EXAMPLES[name].text or shared_file(f"data/{EXAMPLES[name].upstream}").read_text()
    variables = dict.fromkeys(["HOME", "HDFS_ROOT", "DATA_ROOT"], str(tmp_path))
    variables |= {"DEVICE": "gpu", "PATH": os.environ["PATH"]} | PYTHON_PATH

    def run(command):
        script, count = LAUNCHER.subn(lambda _: command, text)
        assert count == 1
        process = subprocess.run(["bash", "-c", script], env=variables, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr

    return run


@pytest.fixture
def arguments(run_script):
    run_script(r"printf '%s\0' > arguments")
    return Path("arguments").read_text().split("\0")[:-1]


@pytest.fixture
def recipe(arguments, moerl):
    assert moerl("from-verl", "--output", "recipe.yaml", *arguments)[0] == 0
    return with_its_data("recipe.yaml")


def with_its_data(recipe):
    """Write the recipe's data files, with the columns that verl's preprocessing gives them."""
    for path in (Path(source.path) for source in load_recipe(recipe).data.sources_by_key.values()):
        rows = [
            {
                "data_source": "sums",
                "prompt": [{"role": "user", "content": f"{path.parent.name} {path.stem}: {number} + 1?"}],
                "ability": "math",
                "reward_model": {"style": "rule", "ground_truth": str(number + 1)},
                "extra_info": {"index": number},
            }
            for number in range(ROWS)
        ]
        path.parent.mkdir(parents=True, exist_ok=True)
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return recipe


@pytest.mark.parametrize("name", EXAMPLES)
def test_every_setting_is_accounted_for(arguments, name):
    translation, example = translate(arguments), EXAMPLES[name]
    Path("recipe.yaml").write_text(translation.recipe())
    recipe = flatten(load_recipe("recipe.yaml"))
    assert {key: recipe[key] for key in example.expected} == example.expected

    given = {argument.lstrip("+").partition("=")[0] for argument in arguments if not argument.startswith("--")}
    reported = re.findall(r"(?m)^ +([\w.]+)", translation.report())
    assert len(given) > 15
    assert [key for key in given if not any(f"{line}.".startswith(f"{key}.") for line in reported)] == []
    lost = {account.setting.written for account in translation.accounts if account.fate == "unsupported"}
    assert lost == example.unsupported


@pytest.mark.integration
@pytest.mark.parametrize("name", [*OWN, *(pytest.param(name, marks=pytest.mark.slow) for name in UPSTREAM)])
def test_the_recipe_passes_a_dry_run_at_full_size_with_no_gpu(recipe, moerl, tmp_path, name):
    write_tiny_moe(model := tmp_path / "model", is_chat=True)  # for its tokenizer
    if EXAMPLES[name].is_dense:
        (model / "config.json").write_text(json.dumps(QWEN3_8B))
    else:
        save_config("Qwen/Qwen3-30B-A3B", model)
    command = ["train", recipe, f"model.path={model}", "--dry-run"]
    status, out, error = moerl(*command)
    if not EXAMPLES[name].fits:
        cure = re.search(r"It does not fit.* It would with:\n(.*)", error)
        assert status == 0 and cure, error
        status, out, error = moerl(*command, *cure[1].split())
    assert status == 0 and re.search(r"It fits .*[48] H100s", error) and "prompts_per_step" in out, error


def made_tiny(recipe):
    """Overrides for the model, the sizes, the machine and a reward that random text earns. The algorithm stays."""
    Path("reward.py").write_text(REWARD)
    return [
        *("model.path=builtin:tiny-moe-chat", f"reward.correctness={Path.cwd()}/reward.py:compute_score"),
        *("rollout.max_new_tokens=8", f"rollout.prompts_per_step={load_recipe(recipe).train.updates_per_step}"),
        *(f"run_dir={Path.cwd()}/run", "wandb.project=null", "rollout.quantization=null"),
        *("parallel.expert=auto", "parallel.tensor=1", "parallel.pipeline=1", "parallel.context=1"),
        *("cluster.nodes=1", "cluster.trainer_ranks=1", "cluster.rollout_tensor=1"),
    ]


def assert_has_trained(recipe):
    run = RunDirectory("run")
    rows = run.read_metrics()
    assert [row["step"] for row in rows] == ([0, 1, 2] if load_recipe(recipe).eval.at_start else [1, 2])
    assert all(row["optim/grad_norm"] > 0 and row["mismatch/max_abs"] < 1e-3 for row in rows[-2:])
    assert run.has_finished(load_recipe(run.config))


@pytest.mark.parametrize("name", OWN)
def test_the_recipe_trains_a_tiny_model(recipe, ranks):
    two_steps = f"train.epochs={2 * load_recipe(recipe).train.updates_per_step / ROWS}"
    in_process = ["rollout.engine=transformers", "offload.trainer=auto"]
    with supervising(load_recipe(recipe, [*made_tiny(recipe), two_steps, *in_process])) as supervisor:
        ranks(1).run(pkgutil.resolve_name(TRAIN.entry), supervisor.job)
    assert_has_trained(recipe)


@pytest.mark.slow
@pytest.mark.parametrize("name", UPSTREAM)
def test_verls_script_trains_a_tiny_model_through_vllm(run_script):
    run_script(shlex.join([*MOERL, "from-verl", "--output", "recipe.yaml"]))
    command = [*MOERL, "train", with_its_data("recipe.yaml"), *made_tiny("recipe.yaml"), "train.steps=2"]
    process = subprocess.run(command, env=os.environ | PYTHON_PATH, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert_has_trained("recipe.yaml")
