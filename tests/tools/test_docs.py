import re

from tests.support.jobs import EVERY_FEATURE, ROOT
from tools import config_reference


def test_the_configuration_page_is_current():
    assert config_reference.PAGE.read_text() == config_reference.render(), "run tools/config_reference.py"


def test_the_metrics_page_lists_exactly_the_metrics_that_a_run_writes(ranks, tiny_job):
    job = tiny_job()
    job.train_on(ranks(1), "train.steps=1", "cluster.trainer_ranks=1", "warm_start.max_updates=1", *EVERY_FEATURE)
    written = {key.replace("/held/", "/NAME/") for row in job.run.read_metrics() for key in row} - {"step"}
    assert set(re.findall(r"^\| `(\w+/[\w/]+)` \|", (ROOT / "docs/metrics.md").read_text(), re.MULTILINE)) == written
