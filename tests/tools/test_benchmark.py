import json
import subprocess
import sys

import pytest

from tests.support.jobs import ROOT


@pytest.mark.slow
def test_moerl_and_trl_take_the_same_gradient_from_the_same_batch():
    options = ["--json", "--synthetic", "--size=tiny", "--case=main", "--updates=1", "--repeats=1"]
    process = subprocess.run([sys.executable, ROOT / "tools/benchmark.py", *options], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    report = json.loads(process.stdout)
    main = report["cases"]["main"]
    assert main["gradient_norms"][0] == pytest.approx(main["gradient_norms"][1], rel=1e-3)
    assert main["tied_groups"] == 2 and main["moerl"]["computed_tokens"] < main["tokens"] / 2
    assert report["train_speedup"] == main["train_speedup"] and report["step_speedup"] == main["step_speedup"]
