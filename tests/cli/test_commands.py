import subprocess
import sys

import pytest
import yaml

from moerl import __version__
from moerl.config.loading import load_recipe
from moerl.models.sources import open_model
from tests.support.jobs import ROOT
from tests.support.models import assert_identical, stored_tensors


@pytest.mark.parametrize("arguments", [["--help"], ["train", "quickstart", "train.stps=1"]])
def test_help_and_recipe_errors_come_before_any_heavy_import(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "moerl", *arguments]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == (0 if arguments == ["--help"] else 2)
    assert "pydantic" in imported and not imported & {"torch", "transformers", "vllm", "nemo_run", "megatron"}


def test_the_version_needs_no_command(moerl):
    assert moerl("--version")[:2] == (0, f"moerl {__version__}\n")


@pytest.mark.integration
def test_a_dry_run_prints_the_resolved_recipe_and_writes_nothing(moerl, tmp_path):
    settings = [f"run_dir={tmp_path}/run", "--dry-run", "optimizer.lr=3e-5", "sandbox.timeout=3"]
    status, out, err = moerl("train", "quickstart", *settings)
    assert status == 0 and "2 CPU ranks" in err and "these do nothing: sandbox.timeout" in err
    assert yaml.safe_load(out)["optimizer"]["lr"] == 3e-5
    status, out, _ = moerl("launch", "quickstart", f"run_dir={tmp_path}/run", "--executor", "local", "--dry-run")
    assert status == 0 and " train quickstart run_dir=" in out
    assert not list(tmp_path.iterdir())


def test_a_recipe_that_extends_the_quickstart_loads_the_weights_that_it_names(tiny_model):
    spec, source = open_model(tiny_model(), load_recipe("quickstart", [f"model.path={tiny_model()}"]))
    assert source(spec.weights[-2], slice(None)).equal(stored_tensors(tiny_model())["model.norm.weight"])


@pytest.mark.slow
def test_convert_goes_both_ways_and_overwrites_nothing(moerl, tiny_model, tmp_path):
    assert moerl("convert", tiny_model(), tmp_path / "megatron")[0] == 0
    script = [sys.executable, ROOT / "tools/convert_checkpoint.py", tmp_path / "megatron", tmp_path / "back"]
    process = subprocess.run(script, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    status, _, err = moerl("convert", tiny_model("granite"), tmp_path / "back")
    assert status == 2 and "not an empty folder" in err
    assert_identical(stored_tensors(tmp_path / "back"), stored_tensors(tiny_model()))
