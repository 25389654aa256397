import pytest

from moerl.config.loading import load_recipe
from moerl.errors import InputError
from moerl.launch.placement import place
from tests.support.training import make_recipe


@pytest.mark.parametrize(
    ("sections", "gpus", "ranks", "expert_parallel", "sampler_gpu"),
    [
        ({}, 0, 2, 2, 0),
        ({}, 1, 1, 1, 0),
        ({}, 2, 1, 1, 1),
        ({}, 8, 4, 4, 4),
        ({"cluster": {"colocate": True}}, 8, 8, 8, 0),
        ({"cluster": {"trainer_ranks": 6}}, 8, 6, 2, 6),
        ({"cluster": {"max_gpus": 1}}, 8, 1, 1, 0),
        ({"rollout": {"engine": "transformers"}, "parallel": {"expert": 2}}, 4, 4, 2, 0),
    ],
)
def test_devices_are_divided(sections, gpus, ranks, expert_parallel, sampler_gpu):
    placement = place(make_recipe(**sections), experts=32, visible_gpus=gpus)
    assert (placement.trainer_ranks, placement.expert_parallel) == (ranks, expert_parallel)
    assert (placement.sampler_gpu, placement.dtype) == (sampler_gpu, "bfloat16" if gpus else "float32")


@pytest.mark.parametrize(("gpus", "expected"), [(1, (1, 0, 0)), (2, (1, 0, 1)), (3, (1, 1, 2)), (8, (4, 4, 7))])
def test_a_teacher_has_the_last_gpu_to_itself_unless_it_is_the_only_one(gpus, expected):
    placement = place(make_recipe(distill={"teacher": "a/b"}), 32, gpus)
    assert (placement.trainer_ranks, placement.sampler_gpu, placement.teacher_gpu) == expected


@pytest.mark.parametrize(("gpus", "ranks"), [(0, 2), (1, 1), (2, 2), (8, 2)])
def test_the_quickstart_spreads_its_experts_over_two_ranks_if_it_can(gpus, ranks):
    assert place(load_recipe("quickstart"), 8, gpus).expert_parallel == ranks


@pytest.mark.parametrize(
    ("sections", "gpus", "launched", "message"),
    [
        ({"parallel": {"expert": 4}}, 0, None, "Valid sizes: 1, 2"),
        ({"cluster": {"trainer_ranks": 2}}, 2, None, "and vLLM one more"),
        ({"cluster": {"colocate": False}}, 1, None, "and vLLM one more"),
        ({"cluster": {"colocate": False}}, 0, None, "needs two GPUs"),
        ({"cluster": {"trainer_ranks": 1}}, 0, 2, "torchrun started 2"),
        ({"model": {"dtype": "float32"}}, 1, None, "on a GPU"),
    ],
)
def test_an_impossible_placement_is_refused(sections, gpus, launched, message):
    with pytest.raises(InputError, match=message):
        place(make_recipe(**sections), 32, gpus, launched)
