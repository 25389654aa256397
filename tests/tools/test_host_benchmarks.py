"""The benchmarks of the host's part in a step. Their times are not asserted."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def output_of(tool, *arguments):
    path = Path(__file__).parents[2] / "tools" / tool
    return subprocess.check_output([sys.executable, path, *arguments], text=True).replace(",", "")


def test_the_collector_holds_a_token_in_600_bytes():
    size = re.search(r"(\d+) bytes each", output_of("collector_benchmark.py", "--prompts=64", "--repeats=1"))[1]
    assert 48 * 8 < int(size) <= 600


def test_the_plan_covers_what_the_collector_and_the_ranks_hold():
    figures = re.search(r"Each further token: (\d+) bytes planned (\d+)", output_of("rollout_memory.py")).groups()
    measured, planned = map(int, figures)
    assert 0.8 * planned < measured <= planned


def test_dealing_by_routes_comes_close_to_the_bound():
    output = output_of("expert_load_benchmark.py", "--prompts", "32")
    by_size, by_routes, bound, *_ = map(float, re.findall(r"experts ([\d.]+)", output))
    assert by_routes - bound < (by_size - bound) / 3
