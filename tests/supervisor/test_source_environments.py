"""What start-up makes of the recipe's environment, and of each source's own."""

import shutil

import pytest

from moerl.config.loading import dump_recipe, load_recipe
from moerl.errors import InputError
from moerl.runs import files
from moerl.runs.manifest import sha256
from moerl.supervisor.preflight import preflight
from moerl.tasks import EVAL, SFT, TRAIN
from tests.support.models import TEMPLATE, make_tokenizer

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
WITH_TOOLS = (
    "{% for tool in tools or [] %}{{ tool.function.name }}: {{ tool.function.description }}{% endfor %}"
    "{% for m in messages if m.role != 'hidden' %}{{ m.role }}:{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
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


@pytest.fixture
def with_template(job, tiny_model):
    def override(template):
        make_tokenizer(template).save_pretrained(shutil.copytree(tiny_model("qwen"), job.folder / "model"))
        return "model.path=model"

    return override


@pytest.mark.parametrize("task", [TRAIN, SFT], ids=["train", "sft"])
def test_prompts_and_their_lengths_have_the_tools_but_the_datas_hash_does_not(check, with_template, task):
    model = with_template(WITH_TOOLS)
    plain, tooled = check(model, task=task), check(model, "environment.tools=[code.py:add]", task=task)
    added = len(make_tokenizer().encode("add: Add two numbers.", add_special_tokens=False))
    assert tooled.prepared.max_length == plain.prepared.max_length + added
    assert tooled.prepared.held_out["held"].lengths[0] == plain.prepared.held_out["held"].lengths[0] + added
    assert tooled.manifest["hashes"] == plain.manifest["hashes"] | {"environment_code": sha256(CODE)}


@pytest.mark.parametrize(
    ("template", "environment", "message"),
    [
        (TEMPLATE, "{tools: [code.py:add]}", "no place for tools"),
        (WITH_TOOLS, "{tools: [code.py:add], role: hidden}", "does not show the role"),
        (WITH_TOOLS, "{name: code.py:step, role: hidden}", "does not show the role"),
    ],
    ids=["tools", "role of tools", "role of a step function"],
)
def test_what_the_template_cannot_show_is_refused_at_start_up(check, with_template, template, environment, message):
    with pytest.raises(InputError, match=message):
        check(with_template(template), f"data.eval.held.environment={environment}")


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
