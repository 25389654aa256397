import re

from moerl.batch import divide_update
from moerl.collector.teacher import Teacher
from moerl.config.loading import KEYS, SECTIONS
from moerl.inference.vllm_http import GENERATE
from moerl.models.spec import ModelSpec
from moerl.runs.directory import Progress
from tests.support.gradients import train_step
from tests.support.jobs import EVERY_FEATURE, ONE_RANK, ROOT
from tests.support.models import EOS, make_tokenizer
from tests.support.scripted import Scripted, make_collector
from tests.support.servers import StandIn, client
from tests.support.training import make_recipe, make_trainer
from tools import config_reference, migration_page


def test_the_configuration_page_is_current():
    assert config_reference.PAGE.read_text() == config_reference.render(), "run tools/config_reference.py"


def metrics_of_runs(ranks, tiny_job, model):
    """Of an RL run with every feature of the in-process engine, and of an SFT run."""
    job, supervised = tiny_job(), tiny_job()
    data = job.folder / "data.jsonl"
    task = [f"data.train=[{data}, {data}]", "reward.correctness=f1", "reward.auxiliary.format.weight=1"]
    task += job.make_talkative(model)
    job.train_on(
        ranks(1), "train.steps=1", ONE_RANK, "warm_start.max_updates=1", "eval.samples=2", *task, *EVERY_FEATURE
    )
    supervised.train_on(ranks(1), "train.steps=1", ONE_RANK, task="sft")
    return {key for finished in (job, supervised) for row in finished.run.read_metrics() for key in row} - {"step"}


def metrics_of_a_step_with_servers(model, folder, pool):
    """Of an asynchronous step with a teacher and a right answer. Stand-ins save starting two vLLM servers."""
    sections = {"rollout": {"max_staleness": 1}, "distill": {"teacher": "a/b"}}
    engine = Scripted([[make_tokenizer().convert_tokens_to_ids("12"), EOS], [20, EOS]])
    rollouts = make_collector(model, folder, pool, engine, **sections).collect(Progress())
    recipe, spec = make_recipe(model, **sections), ModelSpec.read(model)
    likeliest = {"20": {"logprob": -1.0}}
    with StandIn() as sampler, StandIn("teacher") as teacher:
        teacher.answers[GENERATE] = lambda body: (200, {"prompt_logprobs": [likeliest] * len(body["token_ids"])})
        annotated = (
            Teacher(teacher.server, recipe.distill.top_k, spec.arch.vocab, 60).submit(rollouts.groups[0]).result()
        )
        of_sampler = client([sampler.server], spec, recipe, folder).take_metrics()
    of_update = train_step(make_trainer(model, recipe), divide_update(annotated, 1, 64), recipe, [0.0])
    return {*rollouts.metrics, *of_sampler, *of_update}


def test_the_metrics_page_lists_exactly_the_metrics_that_a_run_writes(ranks, tiny_job, tiny_model, tmp_path, pool):
    keys = metrics_of_runs(ranks, tiny_job, tiny_model())
    keys |= ranks(1).run(metrics_of_a_step_with_servers, tiny_model(), tmp_path, pool)[0]
    written = {re.sub("held|format|[12]/data.jsonl", "NAME", key) for key in keys}
    listed = set(re.findall(r"^\| `(\w+/[\w/]+)` \|", (ROOT / "docs/metrics.md").read_text(), re.MULTILINE))
    assert listed == written, "a metric needs a row, and its key must be on in EVERY_FEATURE, in tests/support/jobs.py"


def pages():
    return [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def test_every_link_leads_to_a_file_and_a_heading():
    for page in pages():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
            slugs = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
            assert not anchor or anchor in slugs, f"{page.name}: {target}#{anchor}"


def test_every_key_that_a_page_names_exists():
    sections = "|".join(SECTIONS)
    for page in pages():
        text = page.read_text().partition(migration_page.MARKER)[0]  # its tables have verl's keys, and their own tests
        text = re.sub(r"(?m)^moerl from-verl (.*\\\n)*.*", "", text)
        for key in re.findall(rf"[` ']((?:{sections})\.\w+)[`=]", text):
            assert key in KEYS or key.endswith((".py", ".safetensors", ".json", ".jsonl", ".log")), (
                f"{page.name}: {key}"
            )
