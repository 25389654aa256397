"""Retiring the problems that the model has mastered."""

from collections import Counter
from datetime import datetime

import pytest

from moerl.collector.collector import Collector
from moerl.collector.drawing import ProblemQueue, count_mastery, mastery_key
from moerl.collector.episodes import open_renderer
from moerl.data.dataset import Dataset
from moerl.data.problem import Problem
from moerl.models.spec import ModelSpec
from moerl.runs.directory import Progress, RunDirectory
from tests.support.models import EOS, make_tokenizer
from tests.support.scripted import Scripted, rows_of
from tests.support.training import make_recipe


@pytest.fixture
def steps(tiny_model, tmp_path, pool):
    """Collects from a model that always says 12, and gives each step's problems and progress."""
    (tmp_path / "manifest.json").write_text('{"format_version": 1}')

    def collect(answers, progress, last, staleness=0):
        rollout = {"prompts_per_step": 4, "group_size": 2, "max_new_tokens": 4, "max_staleness": staleness}
        recipe = make_recipe(run_dir=str(tmp_path), rollout=rollout, reward={"correctness": "exact"})
        recipe = recipe.with_changes(data={"retire_after": 2}, train={"steps": last})
        problems = [Problem(f"p:{n}", "p", f"{n}+6", answer, {}, "exact") for n, answer in enumerate(answers)]
        engine = Scripted([[make_tokenizer().convert_tokens_to_ids("12"), EOS]] * 2)
        renderer, arch = open_renderer(tiny_model(), recipe, datetime.now()), ModelSpec.read(tiny_model()).arch
        collector = Collector(recipe, arch, Dataset([problems], {}), renderer, engine, pool)
        while progress.step < last:
            engine.version = progress.step
            rollouts = collector.collect(progress)
            progress = rollouts.progress
            drawn = [int(row["problem_id"][2:]) for row in rows_of(tmp_path, progress.step)[::2]]
            yield drawn, progress, rollouts.metrics["reward/retired_problems"]

    return collect


def test_the_counts_start_again_with_whatever_grades_and_not_with_the_loss():
    def key(reward, agent=None, **hashes):
        environment = agent and make_recipe(environment={"agent": agent}).environment
        return mastery_key(Problem("p:1", "p", "1+1", "2", {}, reward, environment), {"hashes": hashes})

    keys = [key("f1"), key("exact"), key("f1", reward_code="a"), key("f1", "a.b:lenient"), key("f1", "a.b:strict")]
    assert len(set(keys)) == len(keys) and key("f1", loss_code="a", environment_code="a") == key("f1")


def test_counts_of_problems_that_have_left_the_data_are_dropped(steps):
    ((_, progress, retired),) = steps(["13"] * 12, Progress(mastered={"removed": 2}), 1)
    assert retired == 0 and not progress.mastered


def test_a_problem_is_drawn_until_it_has_twice_been_all_right(steps):
    taken = list(steps(["12", "13"] * 6, Progress(), 12))
    counts = Counter(number for drawn, _, _ in taken for number in drawn)
    assert counts == {number: 6 if number % 2 else 2 for number in range(12)}
    assert [taken[step][2] for step in (2, 5, 11)] == [0, 6, 6]


@pytest.mark.parametrize("staleness", [0, 2])
def test_a_resumed_run_draws_the_same_problems(steps, tmp_path, staleness):
    whole, run = list(steps(["12", "13"] * 6, Progress(), 12, staleness)), RunDirectory(tmp_path)
    for step in (4, 6):
        run.checkpoint(step).mkdir(parents=True)
        run.stamp(run.checkpoint(step), whole[step - 1][1])
        assert list(steps(["12", "13"] * 6, run.saved_progress(), 12, staleness)) == whole[step:]
    assert all(number % 2 for number in whole[-1][0])


def test_retired_problems_fill_a_batch_when_no_others_are_left(steps, caplog):
    *_, (drawn, _, retired) = steps(["12"] * 4, Progress(), 3)
    assert sorted(drawn) == [0, 1, 2, 3] and retired == 4 and "4 retired ones fill the batch" in caplog.text


def test_a_wrong_answer_starts_the_count_again_and_a_fault_leaves_it():
    groups = {"right": [1, 1], "wrong": [1, 0.5], "fault": [1, None], "both": [0, None]}
    rows = [(key, [{"correctness": score} for score in scores]) for key, scores in groups.items()]
    assert count_mastery(dict.fromkeys(groups, 1), rows) == {"right": 2, "fault": 1}


def test_retirements_end_with_the_reward_that_granted_them(steps, tmp_path):
    *_, (_, progress, retired) = steps(["12", "13"] * 2, Progress(), 2)
    (tmp_path / "manifest.json").write_text('{"format_version": 1, "hashes": {"reward_code": "mended"}}')
    ((drawn, _, afterwards),) = steps(["12", "13"] * 2, progress, 3)
    assert (retired, sorted(drawn), afterwards) == (2, [0, 1, 2, 3], 0)


def test_a_heavy_source_that_is_retired_leaves_the_batch_to_a_light_one():
    dataset = Dataset([["retired"] * 100, ["live"] * 1000], {}, [9, 1])
    stream = dataset.stream(0)
    queue = ProblemQueue(Progress(), lambda position: stream[position] == "retired", dataset.epoch())
    assert {stream[position] for position in queue.draw(256)} == {"live"}
