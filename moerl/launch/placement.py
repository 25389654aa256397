"""Which devices train and which sample."""

from typing import Literal

from moerl.config.job import Placement
from moerl.config.schema import Recipe
from moerl.errors import InputError

_CPU_RANKS = 2


def place(recipe: Recipe, experts: int, visible_gpus: int, launched_ranks: int | None = None) -> Placement:
    """`launched_ranks` is the size of a torchrun that the user started."""
    requested = None if recipe.cluster.trainer_ranks == "auto" else recipe.cluster.trainer_ranks
    if requested and launched_ranks and requested != launched_ranks:
        raise InputError(
            f"cluster.trainer_ranks is {requested}, but torchrun started {launched_ranks}. Set it to auto."
        )
    requested = requested or launched_ranks

    dtype: Literal["float32", "bfloat16"]
    teacher_gpu = 0
    if visible_gpus == 0:
        if recipe.cluster.colocate is False:
            raise InputError("cluster.colocate=false needs two GPUs, and none is visible. Set it to auto.")
        ranks, shared = requested or _CPU_RANKS, True
        dtype = "float32" if recipe.model.dtype == "auto" else recipe.model.dtype
    else:
        if recipe.model.dtype == "float32":
            raise InputError("model.dtype=float32 has no attention or grouped-matmul kernel on a GPU. Set it to auto.")
        gpus = min(visible_gpus, recipe.cluster.max_gpus or visible_gpus)
        teacher_gpu = gpus - 1 if recipe.distill.teacher else 0  # the last card, which is its own unless it is the only
        ranks, shared = _divide_gpus(recipe, experts, teacher_gpu or gpus, requested)
        dtype = "bfloat16"

    valid = [size for size in range(1, ranks + 1) if ranks % size == 0 and experts % size == 0]
    expert_parallel = valid[-1] if recipe.parallel.expert == "auto" else recipe.parallel.expert
    if expert_parallel not in valid:
        raise InputError(
            f"parallel.expert={expert_parallel} must divide both the {ranks} trainer ranks and the {experts} experts. "
            f"Valid sizes: {', '.join(map(str, valid))}."
        )
    return Placement(
        device="cuda" if visible_gpus else "cpu",
        dtype=dtype,
        sampler_dtype=dtype if recipe.rollout.dtype == "auto" else recipe.rollout.dtype,
        trainer_ranks=ranks,
        expert_parallel=expert_parallel,
        sampler_shares_device=shared,
        teacher_gpu=teacher_gpu,
    )


def describe(placement: Placement, engine: str | None) -> str:
    ranks = placement.trainer_ranks
    unit = "CPU rank" if placement.device == "cpu" else "GPU"
    where = "" if placement.device == "cpu" else f" on GPU {placement.sampler_gpu}"
    precision = "" if placement.sampler_dtype == placement.dtype else f" in {placement.sampler_dtype}"
    sampler = f"; {engine} samples{precision}{where}" if engine else ""
    return (
        f"The trainer runs in {placement.dtype} on {ranks} {unit}{'s' * (ranks > 1)} "
        f"(expert parallel {placement.expert_parallel}){sampler}."
    )


def _divide_gpus(recipe: Recipe, experts: int, gpus: int, requested: int | None) -> tuple[int, bool]:
    """The number of trainer ranks, and whether the sampler shares the first one's card."""
    colocate = recipe.cluster.colocate
    shared = (gpus == 1 or recipe.rollout.engine != "vllm") if colocate == "auto" else colocate
    available = gpus if shared else gpus - 1
    ranks = requested or max((count for count in range(1, available + 1) if experts % count == 0), default=1)
    if ranks > available:
        sampler = "" if shared else " and vLLM one more (or set cluster.colocate=true)"
        beside = " beside the teacher's" if recipe.distill.teacher else ""
        raise InputError(f"The trainer needs {ranks} GPUs{sampler}, but this job may use {gpus}{beside}.")
    return ranks, shared
