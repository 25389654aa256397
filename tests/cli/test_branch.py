import pytest

from moerl.runs.directory import RunDirectory
from moerl.supervisor.main import Supervisor
from moerl.tasks.rl import train
from tests.support.jobs import ONE_RANK
from tests.support.models import assert_identical, stored_tensors


@pytest.fixture
def parent(ranks, tiny_job, monkeypatch):
    monkeypatch.setattr(Supervisor, "run_trainer", lambda self: ranks(1).run(train, self.job))
    job = tiny_job()
    job.train_on(ranks(1), ONE_RANK, "train.steps=4", "checkpoint.every=2", "rollout.max_new_tokens=4")
    return job


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_branch_goes_on_from_the_checkpoint_and_leaves_the_old_run_whole(moerl, parent):
    before, same, changed = contents(parent.run.path), *(RunDirectory(parent.folder / n) for n in ("same", "changed"))
    assert moerl("branch", parent.run.path, same.path, "--step=2")[0] == 0
    assert_identical(stored_tensors(same.model), stored_tensors(parent.run.model))

    settings = ["rollout.temperature=0.5", "objective.kl_coef=0.1", "router.freeze_after=0", "checkpoint.keep=1"]
    settings += ["optimizer.lr=0", "optimizer.min_lr=0"]
    status, _, error = moerl("branch", parent.run.path, changed.path, "--step=2", *settings)
    assert status == 0 and "the KL is measured from its step 2" in error
    rows, old = changed.read_metrics(), parent.run.read_metrics()
    assert rows[:3] == old[:3] and [row["step"] for row in rows] == [0, 1, 2, 3, 4]
    assert rows[3]["router/frozen"] == 1 and rows[3]["policy/reference_kl"] == pytest.approx(0, abs=1e-9)
    assert rows[4]["policy/drift_kl"] == pytest.approx(old[2]["policy/drift_kl"]), "at the first temperature"
    assert changed.read_manifest()["parent"]["changes"]["rollout.temperature"] == {"was": 1, "now": 0.5}
    assert changed.checkpoint_steps() == [4] and contents(parent.run.path) == before
    assert moerl("train", changed.config, "train.steps=5", "--dry-run")[0] == 0

    new, piece = parent.folder / "new", next(parent.run.checkpoint(4).glob("*.distcp"))
    piece.write_bytes(piece.read_bytes()[:-1])
    for arguments, message in (
        ([new, "--step=3"], "It has those of steps 2, 4"),
        ([new], "has nothing to do at train.steps=4"),
        ([new, "train.steps=5"], "step_000004 is damaged"),
        (["optimizer.lr=0", "--step=2"], "is an override"),
        ([same.path, "--step=2"], "exists"),
        ([parent.run.path / "inner", "--step=2"], "is inside"),
        ([new, "--step=2", "lora.rank=4"], "lora.rank cannot change"),
        ([new, "--step=2", "eval.samples=2"], "evaluations and gates"),
        ([new, "--step=2", "data.train=absent.jsonl"], "absent.jsonl"),
    ):
        status, _, error = moerl("branch", parent.run.path, *arguments)
        assert status == 2 and message in error and not new.exists()

    (parent.folder / "data.jsonl").write_text('{"prompt": "new", "answer": 1}')
    status, _, error = moerl("branch", parent.run.path, new, "--step=2", "train.steps=3")
    assert status == 2 and "data.eval.held has other problems" in error
    assert moerl("branch", parent.run.path, new, "--step=2", "train.steps=3", error.split("'")[-2])[0] == 0
    assert RunDirectory(new).read_manifest()["changes"] == [{"after_step": 2, "keys": {}, "contents": ["data"]}]
