from datetime import datetime

import pytest

from moerl.collector.collector import Collector
from moerl.collector.episodes import open_renderer
from moerl.data.dataset import Dataset
from moerl.data.problem import Problem
from moerl.models.spec import ModelSpec
from tests.support.training import make_recipe


@pytest.fixture
def collector(tiny_model, tmp_path, pool):
    def build(engine, max_new_tokens=4, **sections):
        rollout = {"prompts_per_step": 4, "group_size": len(engine.responses), "max_new_tokens": max_new_tokens}
        rollout |= sections.pop("rollout", {})
        recipe = make_recipe(run_dir=str(tmp_path), rollout=rollout, **{"reward": {"correctness": "exact"}} | sections)
        problems = [
            Problem("p:1", "p", "6+6", "12", {"level": 3}, recipe.reward.correctness)
        ]  # the same in every group
        renderer, arch = open_renderer(tiny_model(), recipe, datetime.now()), ModelSpec.read(tiny_model()).arch
        (tmp_path / "manifest.json").write_text('{"format_version": 1}')
        return Collector(recipe, arch, Dataset([problems], {"held": problems}), renderer, engine, pool)

    return build
