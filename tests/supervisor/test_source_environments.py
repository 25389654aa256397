"""What start-up makes of the recipe's environment, and of each source's own."""

import pytest

from moerl.config.loading import dump_recipe, load_recipe
from moerl.errors import InputError
from moerl.runs import files
from moerl.runs.manifest import sha256
from moerl.supervisor.preflight import preflight
from moerl.tasks import EVAL, SFT, TRAIN

CODE = '''
def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b

async def run(episode):
    return 1.0

def step(reply):
    return None
'''
ROOM = "train.max_tokens_per_microbatch=512"


@pytest.fixture
def job(tiny_job, monkeypatch):
    job = tiny_job()
    monkeypatch.chdir(job.folder)
    (job.folder / "code.py").write_text(CODE)
    return job


@pytest.fixture
def check(job):
    return lambda *overrides, task=TRAIN: preflight(
        load_recipe(job.recipe, [ROOM, *overrides]), job.folder, task, download=False
    )


def test_a_source_has_its_own_environment_or_none_or_else_the_recipes(job, check):
    (job.folder / "corpus.jsonl").write_text('{"text": "a"}')
    checked = check(
        "environment={name: search, corpus: corpus.jsonl, max_concurrent: 7}",
        "data.train=[data.jsonl, {path: data.jsonl, environment: {}}]",
        "data.eval.held.environment={name: code.py:step, max_turns: 9}",
    )
    dataset = checked.prepared.dataset
    searching, plain, held = firsts = [problems[0] for problems in (*dataset.train, dataset.held_out["held"])]
    assert (searching.environment.name, plain.environment) == ("search", None)
    assert (held.environment.name, held.environment.max_turns, held.environment.max_concurrent) == (
        "code.py:step",
        9,
        7,
    )
    prompts = [checked.renderer.decode_prompt(ids) for ids in checked.renderer.encode_prompts(firsts)]
    assert ["<search>" in prompt for prompt in prompts] == [True, False, False]
    assert checked.manifest["hashes"]["environment_code"] == sha256(CODE)
    assert checked.manifest["held_out"]["held"]["environment.max_turns"] == 9


def test_a_stored_recipe_with_a_sources_environment_loads_again(job):
    recipe = load_recipe(job.recipe, ["environment.max_concurrent=3", "data.train.environment.agent=code.py:run"])
    (job.folder / "stored.yaml").write_text(dump_recipe(recipe))
    assert load_recipe("stored.yaml").environments == recipe.environments != []


def test_an_environment_that_every_source_replaces_is_refused(job):
    with pytest.raises(InputError, match="every source has its own"):
        load_recipe(job.recipe, ["environment.name=python", "data.train.environment={}", "data.eval={}"])


def test_problems_under_an_agent_need_no_answer_but_the_others_do(job, check):
    files.write_jsonl(job.folder / "open.jsonl", [{"prompt": "Play."}])
    settings = "reward.correctness=math", "data.train=open.jsonl", "data.eval.held=open.jsonl"
    checked = check(*settings, "environment.agent=code.py:run")
    assert checked.prepared.dataset.held_out["held"][0].answer is None
    assert checked.manifest["hashes"]["environment_code"] == sha256(CODE)
    with pytest.raises(InputError, match="answer"):
        check(*settings, "data.train.environment.agent=code.py:run")


def test_a_held_out_sets_unusable_environment_is_refused(check):
    with pytest.raises(InputError, match="no function 'missing'"):
        check("data.eval.held.environment.agent=code.py:missing", task=EVAL)


def test_sft_loads_no_step_function_and_records_no_code(check):
    assert "environment_code" not in check("environment.name=absent.py:step", task=SFT).manifest["hashes"]
