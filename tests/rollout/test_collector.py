"""The collector, given a sampler that says exactly what a test wants."""

import json
from datetime import datetime

import numpy as np
import pytest

from moerl.data.problem import Problem
from moerl.data.readers import Dataset
from moerl.data.rendering import Renderer
from moerl.errors import RunError
from moerl.models.spec import ModelSpec
from moerl.rollout.collector import Collector
from moerl.rollout.engine import Completion
from moerl.runs.directory import Progress
from tests.support.models import BOS, END_OF_TURN, EOS, make_tokenizer
from tests.support.training import make_recipe

ONE, TWO, TWELVE = make_tokenizer().convert_tokens_to_ids(["1", "2", "12"])
HALF_A_CHARACTER = make_tokenizer().encode("é", add_special_tokens=False)[0]


class Scripted:
    def __init__(self, responses, version=0, missing_routes=0):
        self.responses, self.version, self.missing_routes, self.prompts = responses, version, missing_routes, []

    def generate(self, prompts, sampling):
        self.prompts += prompts
        return [[self._say(prompt, ids, sampling) for ids in self.responses[: sampling.count]] for prompt in prompts]

    def _say(self, prompt, ids, sampling):
        routes = np.tile([0, 1], (len(prompt.ids) + len(ids) - 1 - self.missing_routes, 2, 1))
        finish = "stop" if ids[-1] in sampling.stop_ids else "length"
        return Completion(ids, np.zeros(len(ids), np.float32), routes, finish, self.version)


@pytest.fixture
def collector(tiny_model, tmp_path):
    def build(engine, seed=0, **objective):
        rollout = {"prompts_per_step": 4, "group_size": len(engine.responses), "max_new_tokens": 4}
        recipe = make_recipe(
            run_dir=str(tmp_path), seed=seed, rollout=rollout, reward={"correctness": "exact"}, objective=objective
        )
        problems = [Problem("p:1", "p", "6+6", "12")]  # so every group of a step has the same prompt
        renderer = Renderer(tiny_model(), recipe.data, datetime.now())
        (tmp_path / "manifest.json").write_text("{}")
        return Collector(
            recipe, ModelSpec.read(tiny_model()).arch, Dataset(problems, {"held": problems}), renderer, engine
        )

    return build


def test_the_trainer_gets_the_sampled_ids_never_a_re_encoding(collector, tmp_path):
    responses = [[ONE, TWO, END_OF_TURN], [TWELVE, EOS], [HALF_A_CHARACTER, 125, EOS], [TWELVE, ONE]]
    rollouts = collector(Scripted(responses)).collect(Progress())
    assert [[sequence.response_ids for sequence in group] for group in rollouts.groups] == [responses] * 4
    assert [sequence.advantage for sequence in rollouts.groups[3]] == pytest.approx(
        [0.866] * 2 + [-0.866] * 2, abs=1e-3
    )
    assert rollouts.progress == Progress(step=1, problems_issued=4)
    assert rollouts.metrics == {
        "reward/mean": 0.5,
        "reward/correctness": 0.5,
        "reward/tied_groups": 0,
        "response/length": 2.5,
        "response/truncated": 0.25,
        "router/prompt_disagreement": 0,
    }
    rows = [json.loads(line) for line in (tmp_path / "rollouts/step_000001.jsonl").read_text().splitlines()]
    assert [row["group"] for row in rows] == [group for group in range(4) for _ in range(4)]
    assert [(row["response"], row["finish"]) for row in rows[:4:3]] == [("12", "stop"), ("121", "length")]


def test_rollouts_training_and_evaluation_share_one_rendering(collector):
    engine = Scripted([[TWELVE, EOS], [EOS]])
    own = collector(engine)
    trained = own.collect(Progress()).groups[0][0].prompt_ids
    assert own.evaluate(0) == {"eval/held/accuracy": 1.0, "eval/held/truncated": 0.0}
    assert [prompt.ids for prompt in engine.prompts] == [trained] * 5 and trained.count(BOS) == 1


def test_seeds_differ_by_sample_group_step_and_run_and_repeat_with_the_run(collector):
    def seeds(run_seed):
        engine, progress = Scripted([[EOS]] * 8), Progress()
        own = collector(engine, run_seed)
        for engine.version in range(3):
            progress = own.collect(progress).progress
        return [prompt.seed + index for prompt in engine.prompts for index in range(8)]

    assert seeds(0) == seeds(0)
    assert len({*seeds(0), *seeds(1)}) == 2 * 3 * 4 * 8


class SometimesTied(Scripted):
    """Of every `period` prompts only the first gets a right answer. The others' rewards differ by length alone."""

    def __init__(self, period):
        super().__init__([[TWELVE, EOS], [ONE, ONE, ONE, EOS]])
        self.period, self.places = period, {}

    def _say(self, prompt, ids, sampling):
        is_mixed = self.places.setdefault(prompt.seed, len(self.places)) % self.period == 0
        return super()._say(prompt, ids if is_mixed else [ONE, *ids[1:]], sampling)


def test_dynamic_sampling_fills_the_batch_by_correctness_and_skips_no_problem(collector, tmp_path):
    engine = SometimesTied(period=3)
    own = collector(engine, name="dapo", overlong_buffer=0.5)
    rollouts = own.collect(Progress(entropy_bonus=0.25))
    assert [[each.reward for each in group] for group in rollouts.groups] == [[1, -1]] * 4
    assert [group[0].group for group in rollouts.groups] == [0, 1, 2, 3]
    assert rollouts.progress == Progress(step=1, problems_issued=10, entropy_bonus=0.25)
    expected = {"correctness": 0.2, "overlong_penalty": 0.5, "mean": -0.3, "dropped_groups": 0.6, "tied_groups": 0}
    assert {key: rollouts.metrics[f"reward/{key}"] for key in expected} == pytest.approx(expected)
    assert len((tmp_path / "rollouts/step_000001.jsonl").read_text().splitlines()) == 8

    engine.version, engine.prompts = 1, []
    own.collect(rollouts.progress)
    assert engine.places[engine.prompts[0].seed] == 10


def test_dynamic_sampling_that_runs_out_of_rounds_says_so_and_keeps_the_batch_whole(collector, caplog):
    rollouts = collector(SometimesTied(period=5), dynamic_sampling_rounds=2).collect(Progress())
    assert [group[0].reward for group in rollouts.groups] == [1, 0, 0, 1]
    assert rollouts.progress.problems_issued == 8 and "only 2 of 8 groups differ" in caplog.text


def test_an_all_tied_step_warns_and_has_no_advantage(collector, caplog):
    rollouts = collector(Scripted([[EOS], [ONE]])).collect(Progress())
    assert {sequence.advantage for group in rollouts.groups for sequence in group} == {0.0}
    assert rollouts.metrics["reward/tied_groups"] == 1 and "tied" in caplog.text


@pytest.mark.parametrize(("fault", "message"), [({"version": 4}, "step 4, not"), ({"missing_routes": 1}, "shape")])
def test_stale_weights_and_short_routes_stop_the_run(collector, fault, message):
    with pytest.raises(RunError, match=message):
        collector(Scripted([[EOS], [ONE]], **fault)).collect(Progress())
