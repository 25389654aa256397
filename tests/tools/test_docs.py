import re

from moerl.config.loading import KEYS, SECTIONS
from tests.support.jobs import EVERY_FEATURE, ONE_RANK, ROOT
from tools import config_reference


def test_the_configuration_page_is_current():
    assert config_reference.PAGE.read_text() == config_reference.render(), "run tools/config_reference.py"


def test_the_metrics_page_lists_exactly_the_metrics_that_a_run_writes(ranks, tiny_job, tiny_model):
    job, supervised = tiny_job(), tiny_job()
    data = job.folder / "data.jsonl"
    task = [f"data.train=[{data}, {data}]", "reward.correctness=f1", "reward.auxiliary.format.weight=1"]
    task += job.make_talkative(tiny_model())
    job.train_on(
        ranks(1), "train.steps=1", ONE_RANK, "warm_start.max_updates=1", "eval.samples=2", *task, *EVERY_FEATURE
    )
    supervised.train_on(ranks(1), "train.steps=1", ONE_RANK, task="sft")
    keys = {key for finished in (job, supervised) for row in finished.run.read_metrics() for key in row} - {"step"}
    written = {re.sub("held|format|[12]/data.jsonl", "NAME", key) for key in keys}
    written |= {"distill/kl", "staleness/mean", "staleness/max", "time/sampler_idle"}  # these need a server
    written |= {"response/length_right"}  # a random model never is
    assert set(re.findall(r"^\| `(\w+/[\w/]+)` \|", (ROOT / "docs/metrics.md").read_text(), re.MULTILINE)) == written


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
        text = (
            re.sub(r"(?m)^\|[^|]*\|[^|]*\|(?=[^|]*\|$)", "", page.read_text())
            if page.stem == "migrating"
            else page.read_text()
        )
        for key in re.findall(rf"[` ']((?:{sections})\.\w+)[`=]", text):
            assert key in KEYS or key.endswith((".py", ".safetensors", ".json", ".jsonl", ".log")), (
                f"{page.name}: {key}"
            )
