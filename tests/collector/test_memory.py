"""The collector's memory over long episodes, at the shape of Qwen3-30B-A3B's routes."""

import tracemalloc

import numpy as np

from moerl.batch import divide_step
from moerl.inference.engine import Completion, Engine
from moerl.models.spec import ModelSpec
from moerl.planning.plan import GIB, Machine, Workload, make_plan
from moerl.runs.directory import Progress
from tests.support.models import END_OF_TURN
from tests.support.published import save_config
from tests.support.scripted import make_collector


class Routing(Engine):
    """It replies with 50 tokens, and keeps nothing."""

    def stream(self, prompts, sampling):
        for index, prompt in enumerate(prompts):
            ids = [*[40] * 49, END_OF_TURN]
            routes = np.tile(np.arange(8, dtype=np.int16), (len(prompt.ids) - prompt.known_routes + 49, 48, 1))
            yield index, [Completion(ids, np.zeros(50, np.float32), routes, "stop", np.zeros(50, int))]


def test_64_turns_fit_what_the_plan_allows_for_routes_and_tokens(tiny_model, tmp_path, pool):
    (tmp_path / "environment.py").write_text("step = lambda: 'x' * 8")
    model = save_config("Qwen/Qwen3-30B-A3B", tmp_path / "model")
    sections = {
        "rollout": {"prompts_per_step": 2, "group_size": 2},
        "environment": {"name": f"{tmp_path}/environment.py:step", "max_turns": 64},
        "train": {"updates_per_step": 1},
    }
    collector = make_collector(model, tmp_path, pool, Routing(), 64 * 63, tokenizer=tiny_model(), **sections)
    tracemalloc.start()
    try:
        rollouts = collector.collect(Progress())
        divide_step(rollouts.groups, 1, 1, 8192, share_prompts=True)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert rollouts.metrics["response/turns"] == 64
    work = Workload(ModelSpec.read(model), rollouts.groups[0][0].input_length + 1)
    plan = make_plan(collector._recipe, work, Machine(1, 79 * GIB, 999 * GIB))
    planned = min(phase.rows["routes and tokens"] for phase in plan.phases if not phase.on_gpu)
    assert 0.2 * planned < peak < planned
