import pytest

from moerl.config.loading import load_recipe
from moerl.errors import InputError
from moerl.planning.placement import advise_on_bottleneck, place
from moerl.runtime.job import Job
from tests.support.models import ARCH
from tests.support.training import make_recipe


@pytest.mark.parametrize(
    ("sections", "gpus", "ranks", "expert_parallel", "servers"),
    [
        ({}, 0, 2, 2, "0"),
        ({}, 1, 1, 1, "0"),
        ({}, 2, 1, 1, "1"),
        ({}, 8, 4, 4, "4 5 6 7"),
        ({"cluster": {"colocate": True, "rollout_tensor": 4}}, 8, 8, 8, "0123 4567"),
        ({"cluster": {"trainer_ranks": 6}}, 8, 6, 2, "6 7"),
        ({"cluster": {"rollout_ranks": 6, "rollout_tensor": 2}}, 8, 2, 2, "23 45 67"),
        ({"cluster": {"nodes": 2, "trainer_ranks": 1, "rollout_tensor": 2}}, 4, 1, 1, "12 45 67"),
        ({"offload": {"trainer": True}}, 2, 2, 2, "0 1"),
        ({"parallel": {"tensor": 2, "pipeline": 2}}, 0, 4, 2, "0"),
        ({"parallel": {"context": 2, "pipeline": 2}}, 0, 4, 2, "0"),
        ({"parallel": {"context": 4}}, 8, 4, 4, "4 5 6 7"),
        ({"parallel": {"pipeline": 3}}, 8, 6, 2, "6 7"),
        ({"cluster": {"max_gpus": 1}}, 8, 1, 1, "0"),
        ({"rollout": {"servers": ["http://127.0.0.1:1"]}}, 4, 4, 4, ""),
        ({"rollout": {"engine": "transformers"}, "parallel": {"expert": 2}}, 4, 4, 2, ""),
    ],
)
def test_devices_are_divided(sections, gpus, ranks, expert_parallel, servers):
    placement = place(make_recipe(**sections), ARCH, visible_gpus=gpus)
    assert (placement.layout.ranks, placement.layout.expert) == (ranks, expert_parallel)
    assert " ".join("".join(map(str, server)) for server in placement.servers) == servers
    assert placement.dtype == ("bfloat16" if gpus else "float32")


@pytest.mark.parametrize(
    ("gpus", "expected"), [(1, (1, [0], 0)), (2, (1, [0], 1)), (3, (1, [1], 2)), (8, (4, [4, 5, 6], 7))]
)
def test_a_teacher_has_the_last_gpu_to_itself_unless_it_is_the_only_one(gpus, expected):
    placement = place(make_recipe(distill={"teacher": "a/b"}), ARCH, gpus)
    assert (placement.layout.ranks, placement.server_gpus, placement.teacher_gpu) == expected


@pytest.mark.parametrize(
    ("staleness", "seconds", "bottleneck", "advice"),
    [
        (0, (20, 10, 10), "Training", "10.0 s with rollout.max_staleness=1, if"),
        (1, (30, 24, 0), "Sampling", "20.0 s with cluster.trainer_ranks=2 cluster.rollout_ranks=6"),
        (1, (10, 0.2, 0.3), "Training", None),
    ],
)
def test_wait_times_name_the_bottleneck_and_a_better_split(staleness, seconds, bottleneck, advice):
    recipe = make_recipe(rollout={"max_staleness": staleness})
    job = Job.model_construct(recipe=recipe, placement=place(recipe, ARCH, 8))
    said = advise_on_bottleneck(
        [dict(zip(("time/step", "time/collect", "time/sampler_idle"), seconds, strict=True))], job, ARCH
    )
    assert said.startswith(bottleneck) and (advice in said if advice else "might" not in said), said


@pytest.mark.parametrize(
    ("staleness", "waited", "bottleneck", "advises"),
    [(0, 8, "Sampling", True), (0, 2, "Training", False), (1, 8, "Sampling", False), (1, 2, "Training", False)],
)
def test_a_time_shared_job_that_waits_for_samples_is_told_to_carry_them_over(staleness, waited, bottleneck, advises):
    recipe = make_recipe(rollout={"max_staleness": staleness}, offload={"trainer": True})
    job = Job.model_construct(recipe=recipe, placement=place(recipe, ARCH, 8))
    row = {"time/step": 10, "time/collect": waited, "time/sampler_idle": 0 if staleness else 10 - waited}
    said = advise_on_bottleneck([row], job, ARCH)
    assert said.startswith(bottleneck) and ("rollout.max_staleness=1" in said) == advises, said


@pytest.mark.parametrize(("gpus", "ranks"), [(0, 2), (1, 1), (2, 2), (8, 2)])
def test_the_quickstart_spreads_its_experts_over_two_ranks_if_it_can(gpus, ranks):
    assert place(load_recipe("quickstart"), ARCH, gpus).layout.expert == ranks


@pytest.mark.parametrize(
    ("sections", "gpus", "launched", "message"),
    [
        ({"parallel": {"expert": 4}}, 0, None, "2 trainer ranks:\n  parallel.expert=2 parallel.tensor=1 parallel.pi"),
        (
            {"parallel": {"tensor": 6}},
            0,
            None,
            "KV heads, 4, or be a multiple of it. .*\n  parallel.expert=2 parallel.tensor=2 parallel.pipeline=1",
        ),
        ({"parallel": {"tensor": 16}}, 0, None, "parallel.tensor.* must divide the number of attention heads, 8"),
        ({"parallel": {"pipeline": 5}}, 0, None, "more than the model's 4 layers"),
        ({"parallel": {"tensor": 2}, "cluster": {"trainer_ranks": 3}}, 0, None, "must divide cluster.trainer_ranks"),
        ({"parallel": {"pipeline": 2, "expert": 2}}, 0, None, "ranks of a pipeline stage"),
        ({"parallel": {"tensor": 2}}, 2, None, "needs 2 GPUs and vLLM 1 more"),
        ({"cluster": {"rollout_tensor": 16}}, 0, None, "must divide the number of attention heads"),
        ({"cluster": {"nodes": 2, "rollout_tensor": 4}}, 3, None, "with 4 on one node"),
        ({"cluster": {"nodes": 3}}, 0, None, "fill only 2"),
        ({"model": {"backend": "te"}}, 0, None, "needs a GPU"),
        ({"cluster": {"trainer_ranks": 2}}, 2, None, "and vLLM 1 more"),
        ({"cluster": {"colocate": False}}, 1, None, "and vLLM 1 more"),
        ({"cluster": {"colocate": False}}, 0, None, "needs two GPUs"),
        ({"cluster": {"trainer_ranks": 1}}, 0, 2, "torchrun started 2"),
        ({"model": {"dtype": "float32"}}, 1, None, "on a GPU"),
    ],
)
def test_an_impossible_placement_is_refused(sections, gpus, launched, message):
    with pytest.raises(InputError, match=message):
        place(make_recipe(**sections), ARCH, gpus, launched)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"parallel": {"context": 3}}, "parallel.context=3 must divide the number of KV heads"),
        ({"parallel": {"context": 8, "tensor": 2}}, "parallel.context=8 times parallel.tensor=2 must divide"),
        ({"parallel": {"context": 2}, "cluster": {"trainer_ranks": 1}}, "context=2 must divide cluster.trainer_ranks"),
        ({"offload": {"activations": True}}, "offload.activations=true needs a GPU"),
    ],
)
def test_what_cannot_shorten_a_ranks_sequences_is_refused(sections, message):
    with pytest.raises(InputError, match=message):
        place(make_recipe(**sections), ARCH, visible_gpus=0)
