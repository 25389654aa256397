"""The keys that fit a job to its machine: the layout, the cards, LoRA and offload."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from moerl.config.section import Section

Ranks = Annotated[int, Field(gt=0, le=1024)]


class ParallelConfig(Section):
    expert: Ranks | Literal["auto"] = "auto"
    """Ranks that share each layer's experts. `auto` is the largest valid size."""
    tensor: Ranks = 1
    """Ranks that share each attention, plain MLP and vocabulary matrix, and each micro-batch's tokens."""
    pipeline: Ranks = 1
    """Stages that the layers are divided into."""


class ClusterConfig(Section):
    nodes: Ranks = 1
    """Machines that each run the same command, and share `run_dir`'s file system. Ranks are counted over all."""
    trainer_ranks: Ranks | Literal["auto"] = "auto"
    """GPUs, or processes on a CPU, that train. `auto` is the most GPUs that suit the model, or on a CPU at least 2."""
    rollout_ranks: Ranks | Literal["auto"] = "auto"
    """GPUs, or processes on a CPU, that run vLLM. `auto` is every GPU that it may use, or on a CPU one server's."""
    rollout_tensor: Ranks = 1
    """Of those, how many make one tensor-parallel server."""
    colocate: bool | Literal["auto"] = "auto"
    """Whether the sampler shares the trainer's GPUs. `auto` does with one GPU, or with `offload.trainer=true`."""
    max_gpus: PositiveInt | None = None
    """Use at most this many of each node's visible GPUs."""
    hang_seconds: Annotated[float, Field(ge=5, le=80_000)] = 900.0
    """If no trainer rank has moved for this long, and none waits for a sampler, the job ends with their stacks."""
    require_fit: bool = True
    """Refuse to start a job that `moerl plan` says will not fit in memory."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.rollout_ranks != "auto" and self.rollout_ranks % self.rollout_tensor:
            raise ValueError("cluster.rollout_tensor must divide cluster.rollout_ranks")
        return self


class LoraConfig(Section):
    rank: NonNegativeInt = 0
    """Train low-rank adapters of this rank, and nothing else. 0 trains the weights themselves."""
    alpha: PositiveFloat = 32.0
    """An adapter's product is scaled by `alpha / rank`."""
    targets: Annotated[list[Literal["attention", "experts", "mlp"]], Field(min_length=1)] | Literal["all"] = "all"
    """The matrices to adapt: `all`, or a list of `attention`, `experts` and `mlp` (dense layers and shared experts)."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.refuse_idle("lora", "rank", "alpha", "targets")
        return self


class OffloadConfig(Section):
    optimizer: bool = False
    """Keep Adam's state and the float32 master weights in host memory, and step them there."""
    trainer: bool | Literal["auto"] = "auto"
    """Wait in host memory while vLLM samples, which sleeps in turn. `auto` does if a shared GPU cannot hold both."""
