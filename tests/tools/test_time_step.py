import json
import subprocess
import sys

import pytest

from tests.support.jobs import ROOT

pytestmark = pytest.mark.integration


@pytest.mark.slow
def test_it_times_each_phase_of_a_time_shared_step(tiny_model):
    sizes = ["rollout.prompts_per_step=4", "rollout.group_size=2", "rollout.max_new_tokens=16"]
    job = ["qwen3-30b-lora-1gpu", f"model.path={tiny_model()}", "train.max_tokens_per_microbatch=64", *sizes]
    done = subprocess.run([sys.executable, ROOT / "tools/time_step.py", *job], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    figures = json.loads(done.stdout)
    assert figures["seconds"].keys() >= {"loading", "training", "leaving", "syncing", "returning"}
    assert figures["tokens"] == 8 * 63 and 0 < figures["utilization"] < 1
