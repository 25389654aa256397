"""Checking a GPU recipe on a machine that has no GPU."""

import pytest
import yaml

from moerl.models.sources import write_tiny_moe
from tests.support.published import save_config

pytestmark = pytest.mark.slow  # tests/migration/test_examples.py has quick dry runs


@pytest.fixture
def large(tmp_path):
    """The shipped recipe for eight GPUs, on a folder with Qwen3-30B-A3B's config and no weights."""
    write_tiny_moe(tmp_path / "model", is_chat=True)  # for its tokenizer
    save_config("Qwen/Qwen3-30B-A3B", tmp_path / "model")
    (data := tmp_path / "data.jsonl").write_text('{"prompt": "1 + 1?", "answer": "2"}\n')
    return ["qwen3-30b-8gpu", f"model.path={tmp_path}/model", f"data.train={data}", "data.eval={}"]


def test_a_gpu_recipe_is_checked_for_its_gpus(moerl, large):
    status, out, error = moerl("train", *large, "rollout.quantization=fp8", "--dry-run")
    assert status == 0 and yaml.safe_load(out)["cluster"]["max_gpus"] == 8, error
    assert "It fits 8 H100s, with" in error and "bfloat16 on 8 GPUs (expert parallel 8)" in error

    status, _, error = moerl("train", *large, "model.dtype=float32", "--dry-run")  # which only a CPU could run
    assert status == 2 and "checked for 8 H100s" in error and "no attention or grouped-matmul kernel" in error
    status, _, error = moerl("train", *large, "model.backend=te", "rollout.max_new_tokens=50000", "--dry-run")
    assert status == 2 and "exceed the model's 40960 positions" in error, error
    status, _, error = moerl("train", *large, "--gpus=2")
    assert status == 2 and "--gpus is for --dry-run" in error


def test_the_audit_without_sampling_does_the_same_and_other_machines_can_be_named(moerl, large):
    status, out, error = moerl("audit", *large, "--problems=0")
    assert status == 0 and "It fits 8 H100s" in error and "the reward passed" in out, error
    status, _, error = moerl("audit", *large, "rollout.quantization=fp8")  # which would sample on this machine
    assert status == 2 and "no vLLM kernels on a CPU" in error and "H100" not in error, error
    status, _, error = moerl("train", *large, "--dry-run", "--gpus=2")
    assert status == 0 and "on 2 H100s. It does not fit" in error and "lora.rank=16" in error, error
    status, _, error = moerl("train", *large, "rollout.quantization=fp8", "--dry-run", "--gpus=0")
    assert status == 2 and "no vLLM kernels on a CPU" in error
