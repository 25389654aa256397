"""What the Dockerfile and its requirement files promise, as far as their text shows. Nothing here builds an image."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support.jobs import ROOT


def pins(name):
    lines = (ROOT / "requirements" / name).read_text().splitlines()
    return dict(line.split("==") for line in lines if not line.startswith("#"))


def instructions(target):
    """Of that stage and all that it is made from, its own last. None means the one that a plain build gives."""
    text = re.sub(r"^#.*\n|\\\n", "", (ROOT / "Dockerfile").read_text(), flags=re.MULTILINE)
    stages = {stage.split()[2]: stage for stage in re.split(r"^FROM ", text, flags=re.MULTILINE)[1:]}
    stage = stages[target or list(stages)[-1]]
    sources = [name for name in (stage.split()[0], *re.findall(r"--from=(\w+)", stage)) if name in stages]
    return "".join(map(instructions, sources)) + stage


@pytest.mark.parametrize("target", [None, "te"])
def test_each_image_ends_by_importing_the_trainer(target):
    assert instructions(target).strip().endswith('moerl.backend.trainer"')


def test_the_default_image_has_no_vendors_kernels():
    assert not re.search(r"apex|transformer.engine|te\.txt", instructions(None) + " ".join(pins("dev.txt")))


def test_the_te_image_pins_what_it_adds_and_replaces_only_cublas():
    base, added = pins("dev.txt"), pins("te.txt")
    (extra,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["te"]
    assert str(Requirement(extra).specifier) == f"=={added['transformer-engine']}"
    assert {name: added[name] for name in base.keys() & added.keys()} == pins("te-overrides.txt")
    assert re.search(r"^ARG APEX_REVISION=(\d\d\.\d\d|[0-9a-f]{40})$", instructions("te"), re.MULTILINE)


def test_the_toolkit_is_of_torchs_cuda():
    (toolkit,) = re.findall(r"^ARG CUDA=(\d+\.\d+\.)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    assert pins("dev.txt")["cuda-toolkit"].startswith(toolkit)
