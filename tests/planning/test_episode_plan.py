"""The host memory that the plan gives to episodes."""

import math

from moerl.models.spec import ModelSpec
from moerl.planning.plan import GIB, Machine, Workload, make_plan
from tests.support.training import make_recipe


def test_an_agents_episode_counts_as_all_its_segments_and_other_episodes_as_one_sequence(tiny_model):
    work = Workload(ModelSpec.read(tiny_model("qwen")), max_length=100)

    def rows(prompts=8, **environment):
        recipe = make_recipe(environment=environment, reward={"workers": 6}, rollout={"prompts_per_step": prompts})
        return make_plan(recipe, work, Machine(0, 0, math.inf)).phases[0].rows

    plain, tools = rows(), rows(tools=["a.py:f"], max_turns=64)
    assert tools == plain | {"episode workers": 6 * GIB / 4}
    for turns, most in ((64, 5), (3, 3)):
        agent = rows(agent="a.py:f", max_turns=turns, max_segments=5)
        assert agent["routes and tokens"] == rows(prompts=8 * most)["routes and tokens"] > plain["routes and tokens"]
