"""Which devices train and which sample."""

import itertools
import math
from statistics import median
from typing import Any, Literal

from moerl.config.resources import RolloutConfig
from moerl.config.schema import DistillConfig, Recipe
from moerl.errors import InputError
from moerl.models.architecture import Architecture
from moerl.runtime.job import Job, Layout, Placement

_CPU_RANKS = 2
_CONCURRENCY = 256


def place(recipe: Recipe, arch: Architecture, visible_gpus: int, launched_ranks: int | None = None) -> Placement:
    """`launched_ranks` is the size of a torchrun that the user started. `make_plan` adds what depends on memory."""
    requested = None if recipe.cluster.trainer_ranks == "auto" else recipe.cluster.trainer_ranks
    if requested and launched_ranks and requested != launched_ranks:
        raise InputError(
            f"cluster.trainer_ranks is {requested}, but torchrun started {launched_ranks}. Set it to auto."
        )
    requested = requested or launched_ranks

    cluster, rollout, tensor = recipe.cluster, recipe.rollout, recipe.cluster.rollout_tensor
    starts_servers = rollout.engine == "vllm" and not rollout.servers
    if starts_servers:
        require_divisible(arch, tensor)
    asked = None if cluster.rollout_ranks == "auto" else cluster.rollout_ranks

    dtype: Literal["float32", "bfloat16"]
    teacher_gpu = 0
    if visible_gpus == 0:
        if cluster.colocate is False:
            raise InputError("cluster.colocate=false needs two GPUs, and none is visible. Set it to auto.")
        if recipe.model.backend == "te":
            raise InputError("model.backend=te needs a GPU, and none is visible. Set it to torch.")
        ranks, shared = requested or max(_CPU_RANKS, recipe.parallel.tensor * recipe.parallel.pipeline), True
        servers = list(itertools.batched(range(asked or tensor), tensor)) if starts_servers else []
        per_node = tensor * math.ceil(max(ranks, tensor * len(servers)) / cluster.nodes / tensor)
        dtype = "float32" if recipe.model.dtype == "auto" else recipe.model.dtype
    else:
        if recipe.model.dtype == "float32":
            raise InputError("model.dtype=float32 has no attention or grouped-matmul kernel on a GPU. Set it to auto.")
        if arch.head_dim % 8 or arch.head_dim > 256:
            raise InputError(f"On a GPU the head size must be a multiple of 8 up to 256, not {arch.head_dim}.")
        per_node = min(visible_gpus, cluster.max_gpus or visible_gpus)
        gpus = per_node * cluster.nodes
        teacher_gpu = gpus - 1 if recipe.distill.teacher else 0  # the last GPU, which is its own unless it is the only
        gpus = teacher_gpu or gpus
        shared = (gpus == 1 or recipe.offload.trainer is True) if cluster.colocate == "auto" else cluster.colocate
        shared |= not starts_servers
        ranks = _trainer_gpus(recipe, arch, gpus, requested, reserved=0 if shared else asked or tensor)
        servers = _serving_gpus(range(0 if shared else ranks, gpus), per_node, tensor, asked) if starts_servers else []
        dtype = "bfloat16"

    busy = {gpu // per_node for gpu in (*range(ranks), *itertools.chain(*servers), teacher_gpu)}
    if len(busy) < cluster.nodes:
        raise InputError(f"cluster.nodes is {cluster.nodes}, but the trainer and the servers fill only {len(busy)}.")
    return Placement(
        device="cuda" if visible_gpus else "cpu",
        dtype=dtype,
        sampler_dtype=dtype if rollout.dtype == "auto" else rollout.dtype,
        layout=_layout(recipe, arch, ranks),
        sampler_shares_device=shared and not rollout.servers,
        servers=tuple(servers),
        time_shared=recipe.offload.trainer is True,
        concurrency=usual_concurrency(recipe),
        teacher_gpu=teacher_gpu,
        gpus_per_node=per_node,
    )


def usual_concurrency(recipe: Recipe) -> int:
    """Where no plan of a GPU says more."""
    asked = recipe.rollout.max_concurrent
    return max(_CONCURRENCY, recipe.least_concurrency) if asked == "auto" else asked


def without_servers(recipe: Recipe) -> Recipe:
    return recipe.with_changes(
        cluster={"colocate": True, "rollout_tensor": 1},
        offload={"trainer": False},
        rollout=RolloutConfig(engine="transformers").model_dump(),
        distill=DistillConfig().model_dump(),
    )


def require_divisible(arch: Architecture, tensor: int) -> None:
    """vLLM would copy KV heads that it cannot divide, and then no fingerprint of the weights would add up."""
    if arch.kv_heads % tensor:
        raise InputError(f"cluster.rollout_tensor={tensor} must divide the number of KV heads, {arch.kv_heads}.")


def suitable_ranks(recipe: Recipe, arch: Architecture, most: int) -> list[int]:
    """The numbers of trainer ranks that divide the experts evenly."""
    unit, stages = recipe.parallel.tensor * recipe.parallel.pipeline, recipe.parallel.pipeline
    return [ranks for ranks in range(unit, most + 1, unit) if arch.experts % (ranks // stages) == 0]


def valid_layouts(arch: Architecture, ranks: int) -> list[Layout]:
    sizes = [size for size in range(1, ranks + 1) if ranks % size == 0]
    layouts = (Layout(ranks, *chosen) for chosen in itertools.product(sizes, repeat=3))
    return [layout for layout in layouts if _obstacle(layout, arch) is None]


def describe(placement: Placement, engine: str | None) -> str:
    ranks, servers, on_gpu = placement.layout.ranks, placement.servers, placement.device == "cuda"
    trainer = f"{ranks} {'GPU' if on_gpu else 'CPU rank'}{'s' * (ranks > 1)} ({placement.layout})"
    sampler = f"; {engine} samples" if engine else ""
    if engine and placement.sampler_dtype != placement.dtype:
        sampler += f" in {placement.sampler_dtype}"
    if engine == "vllm" and not servers:
        sampler += " on rollout.servers"
    elif len(gpus := placement.server_gpus) > 1:
        sampler += f" on {len(servers)} server{'s' * (len(servers) > 1)}"
        sampler += f" of {len(servers[0])} ranks" * (len(servers[0]) > 1) + f", on {_gpus(gpus)}" * on_gpu
    elif engine and on_gpu:
        sampler += f" on {_gpus(gpus or [0])}"
    return f"The trainer runs in {placement.dtype} on {trainer}{sampler}{', taking turns' * placement.time_shared}."


def _gpus(gpus: list[int]) -> str:
    return f"GPU{'s' * (len(gpus) > 1)} {', '.join(map(str, gpus))}"


def _trainer_gpus(recipe: Recipe, arch: Architecture, gpus: int, requested: int | None, reserved: int) -> int:
    least = recipe.parallel.tensor * recipe.parallel.pipeline
    ranks = requested or max(suitable_ranks(recipe, arch, gpus - reserved), default=least)
    if ranks + reserved > gpus:
        sampler = f" and vLLM {reserved} more (or set cluster.colocate=true)" if reserved else ""
        beside = " beside the teacher's" if recipe.distill.teacher else ""
        limit = f" The recipe has cluster.max_gpus={recipe.cluster.max_gpus}." if recipe.cluster.max_gpus else ""
        raise InputError(f"The trainer needs {ranks} GPUs{sampler}, but this job may use {gpus}{beside}.{limit}")
    return ranks


def _serving_gpus(free: range, per_node: int, tensor: int, asked: int | None) -> list[tuple[int, ...]]:
    """A server stays within one node."""
    by_node = itertools.groupby(free, lambda gpu: gpu // per_node)
    servers = [own for _, gpus in by_node for own in itertools.batched(gpus, tensor) if len(own) == tensor]
    if tensor * len(servers) < (asked or tensor):
        raise InputError(
            f"vLLM needs {asked or tensor} GPUs, with {tensor} on one node for each server, but the {len(free)} that "
            "it may use do not allow that. Lower cluster.rollout_ranks or cluster.rollout_tensor."
        )
    return servers[: asked // tensor] if asked else servers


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


# FOLD: From a running job's wait times: which side holds the other up, and how the GPUs would be better
# divided.
_WORTH_SAYING = 1.1


def advise_on_bottleneck(rows: list[dict[str, Any]], job: Job, arch: Architecture) -> str:
    """`rows` are steps' metrics. Each side is taken to speed up in proportion to its GPUs."""
    step, waited, idle = (median(row[f"time/{key}"] for row in rows) for key in ("step", "collect", "sampler_idle"))
    training, sampling = step - waited, max(step - idle, 0)
    said = (
        f"{'Sampling' if sampling > training else 'Training'} is the bottleneck: in a step of {step:.1f} s the trainer "
        f"waits {waited:.1f} s for rollouts, and the sampler is idle for {min(idle, step):.1f} s."
    )
    placement, recipe = job.placement, job.recipe
    if placement.sampler_shares_device:
        return said

    ranks, gpus, tensor = placement.layout.ranks, len(placement.server_gpus), recipe.cluster.rollout_tensor
    splits = [(own, (ranks + gpus - own) // tensor * tensor) for own in suitable_ranks(recipe, arch, ranks + gpus)]
    seconds = {(own, rest): max(training * ranks / own, sampling * gpus / rest) for own, rest in splits if rest}
    seconds = {(ranks, gpus): max(training, sampling)} | (seconds if gpus else {})
    best = min(seconds, key=seconds.__getitem__)
    changes = [] if recipe.rollout.max_staleness else ["rollout.max_staleness=1"]
    if best != (ranks, gpus):
        changes += [f"cluster.trainer_ranks={best[0]}", f"cluster.rollout_ranks={best[1]}"]
    if step < _WORTH_SAYING * seconds[best]:
        return said
    changes = changes or [f"rollout.max_staleness={recipe.rollout.max_staleness + 1}"]  # each side waits at times
    return f"{said} A step might take {seconds[best]:.1f} s with {' '.join(changes)}, if `moerl plan` says that fits."
