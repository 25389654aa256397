import subprocess
import sys
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.jobs import ROOT
from tools import offline_wheels


def needed_by(requirements, without=()):
    """All that they need, by the installed packages' own metadata."""
    found, waiting = set(), list(map(Requirement, requirements))
    while waiting:
        if (name := canonicalize_name(waiting.pop().name)) not in (*found, *without):
            found.add(name)
            needed = map(Requirement, metadata.requires(name) or ())
            waiting += [each for each in needed if not each.marker or each.marker.evaluate({"extra": ""})]
    return found


def test_the_wheels_are_pinned_and_complete_a_machine_that_has_torch_and_transformers():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    wanted = needed_by([*dependencies, "pytest", "pytest-timeout"], without=offline_wheels.LEFT_OUT)
    assert wanted - needed_by(["torch", "transformers"]) <= set(offline_wheels.WHEELS) <= wanted
    assert offline_wheels.pinned() == [f"{name}=={metadata.version(name)}" for name in offline_wheels.WHEELS]


@pytest.mark.slow
def test_they_fit_in_64_mib_with_the_checkout_and_replace_older_ones(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)  # for its pip
    (folder := tmp_path / "wheels").mkdir()
    (folder / "einops-0.1.0-py3-none-any.whl").touch()
    subprocess.run([tmp_path / "venv/bin/python", ROOT / "tools/offline_wheels.py", folder], check=True)
    tracked = subprocess.run(["git", "ls-files"], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert len(wheels := list(folder.iterdir())) == len(offline_wheels.WHEELS)
    assert sum((ROOT / path).stat().st_size for path in (*wheels, *tracked.splitlines())) < 64 * 2**20
