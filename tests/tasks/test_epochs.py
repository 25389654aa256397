"""A run whose length is in epochs, which has a name, and which skips its first evaluation."""

from collections import Counter

import pytest

from moerl.config.loading import dump_recipe, load_recipe
from moerl.errors import InputError
from tests.support.jobs import ONE_RANK


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        (["train.epochs=1000"], 2500),  # the quickstart's 150 steps give way
        (["train.epochs=1.1", "train.steps=2"], 2),
        (["train.epochs=1.1", "train.steps=9"], 3),
        (["train.epochs=null"], 150),
    ],
)
def test_the_length_is_the_last_that_was_given(tmp_path, overrides, steps):
    recipe = load_recipe("quickstart", overrides)
    assert recipe.with_epochs_as_steps(rows=10, rows_per_step=4).train.steps == steps
    (path := tmp_path / "recipe.yaml").write_text(dump_recipe(recipe))
    assert load_recipe(path) == recipe
    assert load_recipe(path, ["train.steps=9999"]).with_epochs_as_steps(10, 4).train.steps == 9999


def test_rounding_adds_no_step():
    assert load_recipe("quickstart", ["train.epochs=1.1"]).with_epochs_as_steps(100, 10).train.steps == 11


def test_what_needs_the_first_evaluation_or_a_later_step_is_refused():
    promotion = ["data.eval.b=x", "promotion.validation=addition", "promotion.test=b"]
    with pytest.raises(InputError, match=r"override 'eval\.at_start=false': .* promotion measures"):
        load_recipe("quickstart", [*promotion, "eval.at_start=false"])
    with pytest.raises(InputError, match="ends the run at step 3"):
        load_recipe("quickstart", ["train.epochs=1", "train.profile_steps=[4]"]).with_epochs_as_steps(10, 4)


@pytest.mark.slow
def test_epochs_see_every_problem_and_resume(moerl, ranks, tiny_job):
    job, settings = tiny_job(), [ONE_RANK, "eval.at_start=false", "name=<b>my run", "rollout.max_new_tokens=3"]
    job.train_on(ranks(1), *settings, "train.epochs=1")  # six problems, four to a step
    assert job.run.exported_step() == load_recipe(job.run.config).train.steps == 2
    job.train_on(ranks(1), *settings, "train.epochs=2")
    seen = Counter(problem for step in (1, 2, 3) for _, problem in job.groups(step))
    assert list(seen.values()) == [2 * 4] * 6  # epochs times a group's responses
    assert [row["step"] for row in job.run.read_metrics()] == [1, 2, 3] and job.run.evaluated_steps("held") == [2, 3]
    assert "has finished its 3 steps" in moerl("train", job.recipe, *settings, "train.epochs=2")[2]

    assert "no evaluation from before training" in " ".join(moerl("doctor", job.run.path)[1].split())
    status, _, error = moerl("compare", job.run.evaluation("held", 0), job.run.path)
    assert status == 2 and "moerl eval RUN/config.yaml" in error
    assert moerl("eval", job.run.config, "--output", job.folder / "base")[0] == 0
    assert moerl("compare", job.folder / "base", job.run.path)[0] == 0
    assert moerl("report", job.run.path)[0] == 0
    assert '"name": "\\u003cb>my run"' in (job.run.path / "report.html").read_text()


@pytest.mark.slow
def test_sft_counts_its_own_batches_and_a_branch_its_own_epochs(moerl, ranks, tiny_job):
    job = tiny_job()
    job.train_on(ranks(1), ONE_RANK, "train.epochs=1.5", "sft.batch_size=2", "eval.at_start=false", task="sft")
    assert [row["step"] for row in job.run.read_metrics()] == [1, 2, 3, 4, 5] and job.run.exported_step() == 5
    status, _, error = moerl("branch", job.run.path, job.folder / "branch", "train.epochs=1")
    assert status == 2 and "nothing to do" in error and not (job.folder / "branch").exists()
    larger = ["train.epochs=4", "sft.batch_size=3", "checkpoint.allow_changes=[sft.batch_size]"]
    for command in (["branch", job.run.path, job.folder / "branch"], ["sft", job.run.config]):
        status, _, error = moerl(*command, *larger)
        assert status == 2 and "one batch size" in " ".join(error.split())
    assert moerl("branch", job.run.path, job.folder / "branch", "train.epochs=2")[0] == 0
    assert load_recipe(job.folder / "branch/config.yaml").train.steps == 6
    assert moerl("branch", job.run.path, job.folder / "larger", *larger[1:], "train.steps=6")[0] == 0
    assert moerl("sft", job.run.config, *larger[1:], "train.steps=6")[0] == 0
    for run in (job.run.path, job.folder / "larger"):
        status, _, error = moerl("sft", run / "config.yaml", "train.epochs=9", "--dry-run")
        assert status == 2 and "one batch size" in " ".join(error.split())
