"""A sampler that says exactly what a test wants, and a collector around it."""

from datetime import datetime

import numpy as np

from moerl.collector.collector import Collector
from moerl.collector.episodes import open_renderer
from moerl.data.dataset import Dataset
from moerl.data.problem import Problem
from moerl.inference.engine import Completion, Engine
from moerl.models.spec import ModelSpec
from tests.support.training import make_recipe


class Scripted(Engine):
    def __init__(self, responses, version=0, missing_routes=0):
        self.responses, self.version, self.missing_routes, self.prompts = responses, version, missing_routes, []

    def stream(self, prompts, sampling):
        self.prompts += prompts
        for index, prompt in enumerate(prompts):
            yield index, [self._say(prompt, ids, sampling) for ids in self.responses[: sampling.count]]

    def _say(self, prompt, ids, sampling):
        ids = ids[: prompt.max_new_tokens]
        routes = np.tile([0, 1], (len(prompt.ids) + len(ids) - 1 - self.missing_routes, 2, 1))
        finish = "stop" if ids[-1] in sampling.stop_ids else "length"
        return Completion(
            ids, -0.25 * np.arange(len(ids), dtype=np.float32), routes, finish, np.full(len(ids), self.version)
        )


def make_collector(model, folder, pool, engine, max_new_tokens=4, **sections):
    """A real collector that writes to `folder`. Every group has the same problem, whose answer is 12."""
    rollout = {"prompts_per_step": 4, "group_size": len(engine.responses), "max_new_tokens": max_new_tokens}
    rollout |= sections.pop("rollout", {})
    recipe = make_recipe(run_dir=str(folder), rollout=rollout, **{"reward": {"correctness": "exact"}} | sections)
    problems = [Problem("p:1", "p", "6+6", "12", {"level": 3}, recipe.reward.correctness)]
    renderer, arch = open_renderer(model, recipe, datetime.now()), ModelSpec.read(model).arch
    (folder / "manifest.json").write_text('{"format_version": 1}')
    return Collector(recipe, arch, Dataset([problems], {"held": problems}), renderer, engine, pool)
