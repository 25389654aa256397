"""The collector, given a sampler that says exactly what a test wants."""

import json
import math
import os

import pytest

from moerl.batch import MicroBatch
from moerl.errors import RunError
from moerl.runs.directory import Progress
from tests.support.models import BOS, END_OF_TURN, EOS, make_tokenizer
from tests.support.scripted import Scripted

ONE, TWO, TWELVE = make_tokenizer().convert_tokens_to_ids(["1", "2", "12"])
HALF_A_CHARACTER = make_tokenizer().encode("é", add_special_tokens=False)[0]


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
        "reward/extracted": 1,
        "reward/faults": 0,
        "reward/tied_groups": 0,
        "policy/sampled_entropy": pytest.approx(0.25 * (0 + 1 + 2 + 0 + 1) / 5),
        "response/length": 2.5,
        "response/length_right": 2.5,
        "response/length_wrong": 2.5,
        "response/truncated": 0.25,
        "router/prompt_disagreement": 0,
    }
    rows = [json.loads(line) for line in (tmp_path / "rollouts/step_000001.jsonl").read_text().splitlines()]
    assert [row["group"] for row in rows] == [group for group in range(4) for _ in range(4)]
    assert [(row["response"], row["finish"]) for row in rows[:4:3]] == [("12", "stop"), ("121", "length")]


def test_either_stop_token_is_trained_on_even_at_the_limit_or_as_the_padding_token(collector):
    assert make_tokenizer().pad_token_id == EOS
    responses = [[TWELVE, EOS], [ONE, END_OF_TURN], [EOS], [ONE, ONE]]
    rollouts = collector(Scripted(responses), max_new_tokens=2).collect(Progress())
    assert MicroBatch.pack(rollouts.groups[0]).targets.tolist() == [token for ids in responses for token in ids]
    assert rollouts.metrics["response/truncated"] == 0.25


def test_rollouts_training_and_evaluation_share_one_rendering(collector):
    engine = Scripted([[TWELVE, EOS], [EOS]])
    running = collector(engine)
    trained = running.collect(Progress()).groups[0][0].prompt_ids
    assert running.evaluate(0) == {
        "eval/held/accuracy": 1,
        "eval/held/accuracy_low": pytest.approx(1 / (1 + 1.96**2), abs=1e-4),
        "eval/held/accuracy_high": 1,
        "eval/held/extracted": 1,
        "eval/held/faults": 0,
        "eval/held/truncated": 0,
    }
    assert [prompt.ids for prompt in engine.prompts] == [trained] * 5 and trained.count(BOS) == 1


@pytest.mark.parametrize(("seconds_each", "reported"), [(1, []), (70, [2, 4])])
def test_only_slow_sampling_says_how_far_it_is(collector, monkeypatch, caplog, seconds_each, reported):
    now = [0]

    class Slow(Scripted):
        def stream(self, prompts, sampling):
            for group in super().stream(prompts, sampling):
                now[0] += seconds_each
                yield group

    monkeypatch.setattr("moerl.collector.collector.monotonic", lambda: now[0])
    with caplog.at_level("INFO", "moerl"):
        collector(Slow([[TWELVE, EOS], [EOS]] * 2)).collect(Progress())
    assert caplog.messages == [f"Sampled {count} of 4 problems for step 1." for count in reported]


def test_seeds_differ_by_sample_group_step_and_run_and_repeat_with_the_run(collector):
    def seeds(run_seed):
        engine, progress = Scripted([[EOS]] * 8), Progress()
        running = collector(engine, seed=run_seed)
        for engine.version in range(3):
            progress = running.collect(progress).progress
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
    running = collector(engine, objective={"name": "dapo", "overlong_buffer": 0.5})
    rollouts = running.collect(Progress(entropy_bonus=0.25))
    assert [[each.reward for each in group] for group in rollouts.groups] == [[1, -1]] * 4
    assert [group[0].group for group in rollouts.groups] == [0, 1, 2, 3]
    assert rollouts.progress == Progress(step=1, problems_issued=10, entropy_bonus=0.25)
    expected = {"correctness": 0.2, "overlong_penalty": 0.5, "mean": -0.3, "dropped_groups": 0.6, "tied_groups": 0}
    assert {key: rollouts.metrics[f"reward/{key}"] for key in expected} == pytest.approx(expected)
    assert len((tmp_path / "rollouts/step_000001.jsonl").read_text().splitlines()) == 8

    engine.version, engine.prompts = 1, []
    running.collect(rollouts.progress)
    assert engine.places[engine.prompts[0].seed] == 10


def test_dynamic_sampling_that_runs_out_of_rounds_says_so_and_keeps_the_batch_whole(collector, caplog):
    rollouts = collector(SometimesTied(period=5), objective={"dynamic_sampling_rounds": 2}).collect(Progress())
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


def picky_reward(folder):
    (folder / "r.py").write_text("def f(solution_str): return {'12': 1, '1': 0}[solution_str]")
    return f"{folder}/r.py:f"


def test_a_response_with_a_fault_has_no_advantage_and_moves_no_baseline(collector, tmp_path, caplog):
    reward = {"correctness": picky_reward(tmp_path), "max_fault_rate": 0.3}
    engine = Scripted([[TWELVE, EOS], [TWO, EOS], [ONE, EOS], [TWELVE, EOS]])
    rollouts = collector(engine, reward=reward, objective={"advantage": "mean"}).collect(Progress())
    assert [each.advantage for each in rollouts.groups[0]] == pytest.approx([1 / 3, 0, -2 / 3, 1 / 3])
    assert math.isnan(rollouts.groups[0][1].reward) and "4 of 16 responses in step 1 could not" in caplog.text
    assert (rollouts.metrics["reward/faults"], rollouts.metrics["reward/mean"]) == pytest.approx((0.25, 2 / 3))
    row = json.loads((tmp_path / "rollouts/step_000001.jsonl").read_text().splitlines()[1])
    assert row["correctness"] is None and row["reward"] is None and "KeyError: '2'" in row["fault"]
    with pytest.raises(RunError, match=r"more than reward\.max_fault_rate allows"):
        collector(engine, reward=reward | {"max_fault_rate": 0.1}).collect(Progress())


def test_a_group_is_graded_while_later_ones_are_sampled(collector, tmp_path):
    (tmp_path / "r.py").write_text(f"def f(solution_str): return open('{tmp_path}/pipe', 'w').write('x')")
    os.mkfifo(tmp_path / "pipe")

    class Patient(Scripted):
        def stream(self, prompts, sampling):
            with (tmp_path / "pipe").open("r+b", buffering=0) as pipe:
                for group in super().stream(prompts, sampling):
                    yield group
                    assert pipe.read(1) + pipe.read(1) == b"xx"

    running = collector(Patient([[EOS], [ONE]]), reward={"correctness": f"{tmp_path}/r.py:f"})
    assert running.collect(Progress()).metrics["reward/mean"] == 1


def test_a_control_replaces_the_reward_but_correctness_is_still_logged(collector):
    engine = Scripted([[TWELVE, EOS]] * 16)
    rollouts = collector(engine, reward={"correctness": "exact", "control": "random"}).collect(Progress())
    assert rollouts.metrics["reward/correctness"] == 1 and 0.3 < rollouts.metrics["reward/mean"] < 0.7
    assert len({tuple(each.reward for each in group) for group in rollouts.groups}) == 4
