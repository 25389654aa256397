"""Which devices train and which sample."""

import itertools
import math
from typing import Literal

from moerl.config.job import Layout, Placement
from moerl.config.schema import DistillConfig, Recipe
from moerl.errors import InputError
from moerl.models.architecture import Architecture

_CPU_RANKS = 2


def place(recipe: Recipe, arch: Architecture, visible_gpus: int, launched_ranks: int | None = None) -> Placement:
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
        if recipe.model.backend == "te":
            raise InputError("model.backend=te needs a GPU, and none is visible. Set it to torch.")
        ranks, shared = requested or max(_CPU_RANKS, recipe.parallel.tensor * recipe.parallel.pipeline), True
        dtype = "float32" if recipe.model.dtype == "auto" else recipe.model.dtype
    else:
        if recipe.model.dtype == "float32":
            raise InputError("model.dtype=float32 has no attention or grouped-matmul kernel on a GPU. Set it to auto.")
        gpus = min(visible_gpus, recipe.cluster.max_gpus or visible_gpus)
        teacher_gpu = gpus - 1 if recipe.distill.teacher else 0  # the last card, which is its own unless it is the only
        ranks, shared = _divide_gpus(recipe, arch, teacher_gpu or gpus, requested)
        dtype = "bfloat16"

    return Placement(
        device="cuda" if visible_gpus else "cpu",
        dtype=dtype,
        sampler_dtype=dtype if recipe.rollout.dtype == "auto" else recipe.rollout.dtype,
        layout=_layout(recipe, arch, ranks),
        sampler_shares_device=shared,
        teacher_gpu=teacher_gpu,
    )


def without_servers(recipe: Recipe) -> Recipe:
    cluster = recipe.cluster.model_copy(update={"colocate": True})
    return recipe.model_copy(update={"cluster": cluster, "distill": DistillConfig()})


def valid_layouts(arch: Architecture, ranks: int) -> list[Layout]:
    sizes = [size for size in range(1, ranks + 1) if ranks % size == 0]
    layouts = (Layout(ranks, *chosen) for chosen in itertools.product(sizes, repeat=3))
    return [layout for layout in layouts if _obstacle(layout, arch) is None]


def describe(placement: Placement, engine: str | None) -> str:
    ranks = placement.layout.ranks
    unit = "CPU rank" if placement.device == "cpu" else "GPU"
    where = "" if placement.device == "cpu" else f" on GPU {placement.sampler_gpu}"
    precision = "" if placement.sampler_dtype == placement.dtype else f" in {placement.sampler_dtype}"
    sampler = f"; {engine} samples{precision}{where}" if engine else ""
    return f"The trainer runs in {placement.dtype} on {ranks} {unit}{'s' * (ranks > 1)} ({placement.layout}){sampler}."


def _divide_gpus(recipe: Recipe, arch: Architecture, gpus: int, requested: int | None) -> tuple[int, bool]:
    """The number of trainer ranks, and whether the sampler shares the first one's card."""
    colocate = recipe.cluster.colocate
    shared = (
        (gpus == 1 or recipe.rollout.engine != "vllm" or recipe.offload.trainer) if colocate == "auto" else colocate
    )
    available = gpus if shared else gpus - 1
    tensor, stages = recipe.parallel.tensor, recipe.parallel.pipeline
    suitable = [n for n in range(tensor * stages, available + 1, tensor * stages) if arch.experts % (n // stages) == 0]
    ranks = requested or max(suitable, default=tensor * stages)
    if ranks > available:
        sampler = "" if shared else " and vLLM one more (or set cluster.colocate=true)"
        beside = " beside the teacher's" if recipe.distill.teacher else ""
        raise InputError(f"The trainer needs {ranks} GPUs{sampler}, but this job may use {gpus}{beside}.")
    return ranks, shared


def _layout(recipe: Recipe, arch: Architecture, ranks: int) -> Layout:
    asked = recipe.parallel
    expert = math.gcd(max(1, ranks // asked.pipeline), arch.experts or 1) if asked.expert == "auto" else asked.expert
    layout = Layout(ranks, expert, asked.tensor, asked.pipeline)
    if obstacle := _obstacle(layout, arch):

        def distance(other: Layout) -> float:
            sizes = zip(vars(other).values(), vars(layout).values(), strict=True)
            return sum(abs(math.log2(one / two)) for one, two in sizes)

        nearest = "".join(
            f"\n  parallel.expert={own.expert} parallel.tensor={own.tensor} parallel.pipeline={own.pipeline}"
            for own in sorted(valid_layouts(arch, ranks), key=distance)[:3]
        )
        raise InputError(f"{obstacle}. The nearest valid layouts for {ranks} trainer rank{'s' * (ranks > 1)}:{nearest}")
    return layout


def _obstacle(layout: Layout, arch: Architecture) -> str | None:
    tensor, stages, expert = layout.tensor, layout.pipeline, layout.expert
    divided = {
        "the number of KV heads": arch.kv_heads,
        "the padded vocabulary": arch.padded_vocab,
        "the dense layers' width": arch.dense_hidden if arch.dense_layers else 0,
        "the shared expert's width": arch.shared_hidden,
    }
    for what, size in divided.items():
        if size % tensor:
            return f"parallel.tensor={tensor} must divide {what}, {size}"
    if stages > arch.layers:
        return f"parallel.pipeline={stages} is more than the model's {arch.layers} layers"
    if layout.ranks % (tensor * stages):
        return f"parallel.tensor={tensor} times parallel.pipeline={stages} must divide cluster.trainer_ranks"
    if not arch.experts and expert > 1:
        return f"parallel.expert={expert} has no experts to divide"
    if arch.experts % expert or layout.ranks // stages % expert:
        return f"parallel.expert={expert} must divide both the {arch.experts} experts and the ranks of a pipeline stage"
    return None
