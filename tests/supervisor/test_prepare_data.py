"""What start-up keeps of a recipe's sources, and which key it asks for."""

import re
import shlex

import pytest

from moerl.config.loading import load_recipe
from moerl.errors import InputError
from moerl.runs import files
from moerl.supervisor.preflight import preflight
from moerl.tasks import SFT, TRAIN

PLAIN, WITH_CONTEXT = {"question": "q", "answer": 1}, {"context": "c", "question": "q", "answer": 1}


@pytest.fixture
def prepare(tiny_job, monkeypatch):
    job = tiny_job()
    monkeypatch.chdir(job.folder)

    def prepare(*overrides, task=TRAIN, **sources):
        for name, rows in sources.items():
            files.write_jsonl(job.folder / f"{name}.jsonl", rows)
        return preflight(load_recipe(job.recipe, overrides), job.folder, task, download=False).prepared

    return prepare


def test_max_problems_counts_prompts_and_keeps_their_later_repeats(prepare):
    rows = [{"prompt": prompt, "answer": 1} for prompt in ["long" * 50, "a", "a", "A", "b", "x" * 999] * 3]
    limits = "eval.max_problems=2", "data.max_prompt_tokens=100", "data.skip=[overlong]"
    prepared = prepare("data.eval.held=held.jsonl", *limits, held=rows)
    assert [problem.prompt for problem in prepared.dataset.held_out["held"]] == ["a", "a", "A"] * 3
    assert "data.eval.held: 7 rows repeat an earlier prompt, so they count as more samples of its 2 problems." in list(
        prepared.remarks()
    )


def test_repeats_do_not_make_a_test_set_large_enough_to_promote(prepare):
    gates = "data.eval.test=test.jsonl", "promotion.validation=held", "promotion.test=test", "promotion.min_problems=3"
    with pytest.raises(InputError, match="test has 1 problems"):
        prepare(*gates, test=[PLAIN] * 3)


def test_a_gold_that_math_cannot_parse_is_refused_for_training_alone(prepare):
    rows = [PLAIN, {"question": "r", "answer": "\\frac{"}]
    prepared = prepare("reward.correctness=math", "data.eval.held=odd.jsonl", "data.skip=[ungradable]", odd=rows)
    assert [problem.answer for problem in prepared.dataset.held_out["held"]] == ["1", "\\frac{"]
    with pytest.raises(InputError, match="1 of 2 rows are ungradable"):
        prepare("reward.correctness=math", "data.train=odd.jsonl")


@pytest.mark.parametrize(
    ("sources", "key", "prompts"),
    [
        (["data.train=context.jsonl", "data.eval.held=context.jsonl"], "data", ["c\n\nq", "c\n\nq"]),
        (["data.train=plain.jsonl", "data.eval.held=context.jsonl"], "data.eval.held", ["q", "c\n\nq"]),
        (["data.train=[plain.jsonl, context.jsonl]", "data.eval={}"], "data.train.1", ["q", "c\n\nq"]),
    ],
)
def test_the_template_is_asked_for_under_a_key_that_leaves_other_sources_working(prepare, sources, key, prompts):
    with pytest.raises(InputError) as refusal:
        prepare(*sources, plain=[PLAIN], context=[WITH_CONTEXT])
    (override,) = shlex.split(re.search(rf'{key}\.prompt_template="[^"]*"', str(refusal.value))[0])
    dataset = prepare(*sources, override).dataset
    assert [problems[0].prompt for problems in (*dataset.train, *dataset.held_out.values())] == prompts


def test_a_template_that_no_source_would_take_is_refused(prepare):
    with pytest.raises(InputError, match="leaves generated tasks alone"):
        prepare("data.train=builtin:addition", "data.eval={}", "data.prompt_template=Q {prompt}")


def test_conversations_that_begin_alike_are_counted_one_by_one(prepare):
    rows = [{"prompt": "hi", "response": str(number)} for number in range(4)]
    prepared = prepare("data.eval.held=held.jsonl", "eval.max_problems=2", task=SFT, held=rows)
    assert len(prepared.dataset.held_out["held"]) == 2
