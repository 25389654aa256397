"""The placement of a job: which devices train and which sample, and the trainer's EP, TP, PP and CP sizes.

Once a job runs, `advise_on_bottleneck` tells from its wait times how the GPUs would be better divided.
"""

import itertools
import math
from statistics import median
from typing import Any, Literal

from moerl.config.resources import RolloutConfig
from moerl.config.schema import Recipe
from moerl.config.training import DistillConfig
from moerl.errors import InputError
from moerl.models.architecture import Architecture
from moerl.models.blocks.base import must_divide
from moerl.runtime.job import Job, Layout, Placement

_CPU_RANKS = 2
_CONCURRENCY = 256
_WORTHWHILE_SPEEDUP = 1.1
"""The least speed-up for which other settings are suggested."""


def place(recipe: Recipe, arch: Architecture, visible_gpus: int, launched_ranks: int | None = None) -> Placement:
    """Divide the devices among the trainer, the sampler and any teacher. `make_plan` adds what depends on memory.

    `launched_ranks` is the size of a torchrun that the user started.
    """
    requested = None if recipe.cluster.trainer_ranks == "auto" else recipe.cluster.trainer_ranks
    if requested and launched_ranks and requested != launched_ranks:
        raise InputError(
            f"cluster.trainer_ranks is {requested}, but torchrun started {launched_ranks}. Set it to auto."
        )
    requested = requested or launched_ranks
    _require_valid_context(arch, recipe.parallel.context)

    cluster, rollout, tensor = recipe.cluster, recipe.rollout, recipe.cluster.rollout_tensor
    starts_servers = rollout.engine == "vllm" and not rollout.servers
    if starts_servers:
        require_valid_rollout_tp(arch, tensor)
    asked = None if cluster.rollout_ranks == "auto" else cluster.rollout_ranks

    dtype: Literal["float32", "bfloat16"]
    teacher_gpu = 0
    if visible_gpus == 0:
        if cluster.colocate is False:
            raise InputError("cluster.colocate=false needs two GPUs, and none is visible. Set it to auto.")
        if recipe.model.backend == "te":
            raise InputError("model.backend=te needs a GPU, and none is visible. Set it to torch.")
        if recipe.offload.activations is True:
            raise InputError("offload.activations=true needs a GPU, and none is visible. Set it to auto.")
        ranks, colocated = requested or max(_CPU_RANKS, recipe.parallel.sharing_a_batch), True
        servers = list(itertools.batched(range(asked or tensor), tensor)) if starts_servers else []
        per_node = tensor * math.ceil(max(ranks, tensor * len(servers)) / cluster.nodes / tensor)
        dtype = "float32" if recipe.model.dtype == "auto" else recipe.model.dtype
    else:
        if recipe.model.dtype == "float32":
            raise InputError("model.dtype=float32 has no attention or grouped-matmul kernel on a GPU. Set it to auto.")
        for head_dim in (block.head_dim for block in arch.attentions):
            if head_dim % 8 or head_dim > 256:
                raise InputError(f"On a GPU the head size must be a multiple of 8 up to 256, not {head_dim}.")
        per_node = min(visible_gpus, cluster.max_gpus or visible_gpus)
        gpus = per_node * cluster.nodes
        if recipe.distill.teacher and gpus > 1:  # the teacher has the last GPU to itself
            gpus -= 1
            teacher_gpu = gpus
        colocated = (gpus == 1 or recipe.offload.trainer is True) if cluster.colocate == "auto" else cluster.colocate
        colocated |= not starts_servers
        ranks = _trainer_gpus(recipe, arch, gpus, requested, reserved=0 if colocated else asked or tensor)
        free = range(0 if colocated else ranks, gpus)
        servers = _serving_gpus(free, per_node, tensor, asked) if starts_servers else []
        dtype = "bfloat16"

    busy = {gpu // per_node for gpu in (*range(ranks), *itertools.chain(*servers), teacher_gpu)}
    if len(busy) < cluster.nodes:
        raise InputError(f"cluster.nodes is {cluster.nodes}, but the trainer and the servers fill only {len(busy)}.")
    return Placement(
        device="cuda" if visible_gpus else "cpu",
        dtype=dtype,
        sampler_dtype=dtype if rollout.dtype == "auto" else rollout.dtype,
        layout=_layout(recipe, arch, ranks),
        sampler_shares_device=colocated and not rollout.servers,
        servers=tuple(servers),
        time_shared=recipe.offload.trainer is True,
        recomputed=float(recipe.train.recompute is True),
        offloads_activations=recipe.offload.activations is True,
        concurrency=default_concurrency(recipe),
        teacher_gpu=teacher_gpu,
        gpus_per_node=per_node,
    )


def default_concurrency(recipe: Recipe) -> int:
    """How many responses the sampler decodes at once, unless a GPU's memory plan chooses another number."""
    asked = recipe.rollout.max_concurrent
    return max(_CONCURRENCY, recipe.min_concurrency) if asked == "auto" else asked


def without_servers(recipe: Recipe) -> Recipe:
    """The recipe with no vLLM server and no teacher, for placing a job that only needs the trainer."""
    return recipe.with_changes(
        cluster={"colocate": True, "rollout_tensor": 1},
        offload={"trainer": False},
        rollout=RolloutConfig(engine="transformers").model_dump(),
        distill=DistillConfig().model_dump(),
    )


def _require_valid_context(arch: Architecture, context: int) -> None:
    """Refuse a CP size that suits no number of ranks, before it decides that number."""
    if reason := arch.why_heads_indivisible(context):
        valid = ", ".join(str(size) for size in range(1, 9) if not arch.why_heads_indivisible(size))
        raise InputError(f"parallel.context={context} {reason}. Up to 8, this model takes {valid}.")


def require_valid_rollout_tp(arch: Architecture, tensor: int) -> None:
    """Refuse a TP size with which vLLM cannot serve the model."""
    for block in arch.blocks:
        if reason := block.why_unservable(tensor):
            raise InputError(f"cluster.rollout_tensor={tensor} {reason}.")


def valid_layouts(arch: Architecture, ranks: int) -> list[Layout]:
    """Every combination of EP, TP, PP and CP sizes with which `ranks` ranks can hold this model."""
    sizes = [size for size in range(1, ranks + 1) if ranks % size == 0]
    layouts = (Layout(ranks, *chosen) for chosen in itertools.product(sizes, repeat=4))
    return [layout for layout in layouts if _why_invalid(layout, arch) is None]


def describe(placement: Placement, engine: str | None) -> str:
    """Tell the user where the trainer and the sampler run. `engine` is None if nothing samples."""
    servers, gpus, on_gpu = placement.servers, placement.server_gpus, placement.device == "cuda"
    trainer = counted(placement.layout.ranks, "GPU" if on_gpu else "CPU rank")
    text = f"The trainer runs in {placement.dtype} on {trainer} ({placement.layout})"
    if engine:
        text += f"; {engine} samples"
        if placement.sampler_dtype != placement.dtype:
            text += f" in {placement.sampler_dtype}"
    if engine == "vllm" and not servers:
        text += " on rollout.servers"
    elif len(gpus) > 1:
        text += f" on {counted(len(servers), 'server')}"
        if len(servers[0]) > 1:
            text += f" of {len(servers[0])} ranks"
        if on_gpu:
            text += f", on GPUs {', '.join(map(str, gpus))}"
    elif engine and on_gpu:
        text += f" on GPU {gpus[0] if gpus else 0}"
    text += ", time-shared." if placement.time_shared else "."
    if placement.recomputed:
        share = "every block" if placement.recomputed == 1 else f"{placement.recomputed:.0%} of the blocks"
        text += f" It recomputes {share}"
        text += ", from inputs that wait in host memory." if placement.offloads_activations else "."
    return text


def advise_on_bottleneck(rows: list[dict[str, Any]], job: Job, arch: Architecture) -> str:
    """Say whether sampling or training holds the other up, and which settings might be faster.

    `rows` are steps' metrics. Each side is taken to speed up in proportion to its GPUs.
    """
    step, waited, idle = (median(row[f"time/{key}"] for row in rows) for key in ("step", "collect", "sampler_idle"))
    placement, recipe = job.placement, job.recipe
    if placement.time_shared:  # a sleeping server is idle even if it has requests
        idle = step - waited
    training, sampling = step - waited, max(step - idle, 0)
    report = (
        f"{'Sampling' if sampling > training else 'Training'} is the bottleneck: in a step of {step:.1f} s the trainer "
        f"waits {waited:.1f} s for rollouts, and the sampler is idle for {min(idle, step):.1f} s."
    )
    if placement.time_shared and sampling > training and not recipe.rollout.max_staleness:
        return (
            f"{report} If a few long responses cause that, rollout.max_staleness=1 carries them over to the next step."
        )
    if placement.sampler_shares_device:
        return report

    ranks, gpus, tensor = placement.layout.ranks, len(placement.server_gpus), recipe.cluster.rollout_tensor
    seconds = {(ranks, gpus): max(training, sampling)}  # of a step, by the trainer's GPUs and the sampler's
    for new_ranks in _suitable_ranks(recipe, arch, ranks + gpus):
        new_gpus = (ranks + gpus - new_ranks) // tensor * tensor
        if gpus and new_gpus:
            seconds[new_ranks, new_gpus] = max(training * ranks / new_ranks, sampling * gpus / new_gpus)
    best = min(seconds, key=seconds.__getitem__)
    changes = [] if recipe.rollout.max_staleness else ["rollout.max_staleness=1"]
    if best != (ranks, gpus):
        changes += [f"cluster.trainer_ranks={best[0]}", f"cluster.rollout_ranks={best[1]}"]
    if step < _WORTHWHILE_SPEEDUP * seconds[best]:
        return report
    changes = changes or [f"rollout.max_staleness={recipe.rollout.max_staleness + 1}"]  # each side waits at times
    return f"{report} A step might take {seconds[best]:.1f} s with {' '.join(changes)}, if `moerl plan` says that fits."


def _suitable_ranks(recipe: Recipe, arch: Architecture, most: int) -> list[int]:
    """The numbers of trainer ranks, up to `most`, that suit TP, PP and CP and divide the experts evenly."""
    unit, stages = recipe.parallel.sharing_a_batch, recipe.parallel.pipeline
    return [ranks for ranks in range(unit, most + 1, unit) if arch.experts % (ranks // stages) == 0]


def _trainer_gpus(recipe: Recipe, arch: Architecture, gpus: int, requested: int | None, reserved: int) -> int:
    """How many of `gpus` the trainer takes, leaving at least `reserved` for vLLM."""
    least = recipe.parallel.sharing_a_batch
    ranks = requested or max(_suitable_ranks(recipe, arch, gpus - reserved), default=least)
    if ranks + reserved > gpus:
        sampler = f" and vLLM {reserved} more (or set cluster.colocate=true)" if reserved else ""
        beside = " beside the teacher's" if recipe.distill.teacher else ""
        limit = f" The recipe has cluster.max_gpus={recipe.cluster.max_gpus}." if recipe.cluster.max_gpus else ""
        raise InputError(
            f"The trainer needs {counted(ranks, 'GPU')}{sampler}, but this job may use {gpus}{beside}.{limit}"
        )
    return ranks


def _serving_gpus(free: range, per_node: int, tensor: int, asked: int | None) -> list[tuple[int, ...]]:
    """Group the `free` GPUs into vLLM servers of `tensor` each. A server stays within one node."""
    by_node = itertools.groupby(free, lambda gpu: gpu // per_node)
    servers = [batch for _, gpus in by_node for batch in itertools.batched(gpus, tensor) if len(batch) == tensor]
    if tensor * len(servers) < (asked or tensor):
        raise InputError(
            f"vLLM needs {counted(asked or tensor, 'GPU')}, with {tensor} on one node for each server, but the "
            f"{len(free)} that it may use do not allow that. Lower cluster.rollout_ranks or cluster.rollout_tensor."
        )
    return servers[: asked // tensor] if asked else servers


def _layout(recipe: Recipe, arch: Architecture, ranks: int) -> Layout:
    """The recipe's parallel layout on `ranks` ranks. An EP size of auto becomes the largest that is valid."""
    asked = recipe.parallel
    expert = math.gcd(max(1, ranks // asked.pipeline), arch.experts or 1) if asked.expert == "auto" else asked.expert
    layout = Layout(ranks, expert, asked.tensor, asked.pipeline, asked.context)
    if reason := _why_invalid(layout, arch):

        def distance(other: Layout) -> float:
            sizes = zip(vars(other).values(), vars(layout).values(), strict=True)
            return sum(abs(math.log2(size / wanted)) for size, wanted in sizes)

        nearest = "".join(
            f"\n  parallel.expert={other.expert} parallel.tensor={other.tensor} parallel.pipeline={other.pipeline}"
            + (f" parallel.context={other.context}" if max(other.context, layout.context) > 1 else "")
            for other in sorted(valid_layouts(arch, ranks), key=distance)[:3]
        )
        raise InputError(f"{reason}. The nearest valid layouts for {counted(ranks, 'trainer rank')}:{nearest}")
    return layout


def _why_invalid(layout: Layout, arch: Architecture) -> str | None:
    """The reason why the model cannot be trained in `layout`, or None if it can."""
    tensor, stages, expert = layout.tensor, layout.pipeline, layout.expert
    if reason := arch.why_indivisible(tensor) or must_divide(tensor, {"the padded vocabulary": arch.padded_vocab}):
        return f"parallel.tensor={tensor} {reason}"
    if reason := arch.why_heads_indivisible(layout.sequence):
        times = f" times parallel.tensor={tensor}" if tensor > 1 else ""
        return f"parallel.context={layout.context}{times} {reason}"
    if stages > arch.layers:
        return f"parallel.pipeline={stages} is more than the model's {arch.layers} layers"
    if layout.ranks % (layout.sequence * stages):
        times = f" times parallel.context={layout.context}" if layout.context > 1 else ""
        return f"parallel.tensor={tensor} times parallel.pipeline={stages}{times} must divide cluster.trainer_ranks"
    if not arch.experts and expert > 1:
        return f"parallel.expert={expert} has no experts to divide"
    if arch.experts % expert or layout.ranks // stages % expert:
        return f"parallel.expert={expert} must divide both the {arch.experts} experts and the ranks of a pipeline stage"
    return None


def counted(number: int, noun: str) -> str:
    """A number with its noun, such as "1 token" or "4,096 tokens"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
