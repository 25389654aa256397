"""Every layout on two GPUs, in bfloat16, over NCCL."""

import math
import shutil

import pytest
import torch

from moerl.backend import parallel
from moerl.batch import divide_step, divide_update
from moerl.models.sources import open_model
from moerl.runs.directory import Progress
from moerl.runtime.job import Layout
from moerl.training.step import Learner
from tests.support.gradients import actual_gradients, expected_gradients
from tests.support.jobs import EVERY_FEATURE
from tests.support.models import assert_identical, edit_config
from tests.support.oracle import assert_close_by_tensor
from tests.support.training import (
    ALL_TERMS,
    grouped_sequences,
    make_recipe,
    make_trainer,
    random_sequences,
    score_packed,
    whole_weights,
)

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")]
LAYOUTS = {"dp": Layout(2, 1), "ep": Layout(2, 2), "tp-ep": Layout(2, 2, tensor=2), "pp": Layout(2, 1, pipeline=2)}
LAYOUTS["cp-ep"] = Layout(2, 2, context=2)


@pytest.mark.parametrize(
    ("layout", "variant"),
    [("dp", "qwen"), ("ep", "deepseek"), ("tp-ep", "olmoe"), ("pp", "granite"), ("cp-ep", "qwen")],
)
def test_gradients_are_near_float32_transformers(ranks, tiny_model, layout, variant):
    folder, sequences, layout = tiny_model(variant), random_sequences(), LAYOUTS[layout]
    shares = divide_update(sequences, layout.data, 1000)
    actual = ranks(2).run(actual_gradients, folder, shares, layout, torch.bfloat16, train={"recompute": True})[0]
    assert_close_by_tensor(actual, expected_gradients(folder, sequences), 0.1)


def _two_passes(folder, layout):
    trainer = make_trainer(folder, None, layout, torch.bfloat16)
    return [score_packed(trainer, random_sequences()).logprobs.cpu() for _ in range(2)]


@pytest.mark.parametrize("layout", ["dp", "ep", "tp-ep"])
def test_the_same_weights_give_the_same_logprobs_bit_for_bit(ranks, tiny_model, tmp_path, layout):
    shutil.copytree(tiny_model(), tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, num_experts_per_tok=6)  # two addends would give one sum in either order
    for first, second in ranks(2).run(_two_passes, tmp_path, LAYOUTS[layout]):
        assert torch.equal(first, second) and first.std() > 0.1


def _step_leave_save_and_load(folder, layout, checkpoint, sections):
    recipe = make_recipe(folder, **ALL_TERMS | sections)
    trainer = make_trainer(folder, recipe, layout, torch.bfloat16)
    learner = Learner(trainer, recipe, trainer.weights.read_changing(open_model(folder, recipe)[1]))
    groups = [grouped_sequences((3, 9, 1)), grouped_sequences((5, 2))]
    shares = divide_step(groups, 2, layout.data, 1000, share_prompts=True)[parallel.data_rank()]
    metrics = learner.step(shares, Progress(step=1), [1e-3] * 2).metrics
    trainer.offload(lambda: None)
    weights = whole_weights(trainer)
    trainer.begin_checkpoint(checkpoint).result()
    loaded = make_trainer(folder, recipe, layout, torch.bfloat16)
    loaded.load(checkpoint)
    assert_identical(whole_weights(loaded), weights)
    return metrics


@pytest.mark.parametrize(
    ("layout", "variant", "sections"),
    [
        ("ep", "qwen", {"offload": {"optimizer": True}}),
        ("tp-ep", "deepseek", {"lora": {"rank": 4}}),
        ("pp", "granite", {}),
        ("dp", "glm", {"lora": {"rank": 4}, "offload": {"optimizer": True}}),
    ],
    ids=["ep-host-adam", "tp-ep-lora", "pp", "dp-lora-host-adam"],
)
def test_a_step_with_every_term_leaves_the_gpu_and_is_saved(ranks, tiny_model, tmp_path, layout, variant, sections):
    first, second = ranks(2).run(_step_leave_save_and_load, tiny_model(variant), LAYOUTS[layout], tmp_path, sections)
    assert first == second and first["optim/grad_norm"] > 0 and all(map(math.isfinite, first.values()))


def test_a_whole_job_samples_trains_resumes_and_exports(ranks, tiny_job):
    job, settings = tiny_job(), ["cluster.trainer_ranks=2", "rollout.max_new_tokens=4", *EVERY_FEATURE]
    for steps in (1, 2):
        job.train_on(ranks(2), f"train.steps={steps}", *settings)
    rows = job.run.read_metrics()
    assert [row["step"] for row in rows] == [0, 1, 2] and job.run.exported_step() == 2
    assert all(row["optim/grad_norm"] > 0 and row["mismatch/kl"] < 0.01 for row in rows[1:])
