"""The keys that fit a job to its machine: the layout, the cards, LoRA and offload."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from moerl.config.section import Section


class ParallelConfig(Section):
    expert: PositiveInt | Literal["auto"] = "auto"
    """Ranks that share each layer's experts. `auto` is the largest valid size."""
    tensor: PositiveInt = 1
    """Ranks that share each attention, plain MLP and vocabulary matrix, and each micro-batch's tokens."""
    pipeline: PositiveInt = 1
    """Stages that the layers are divided into."""
    context: int = 1
    """Must be 1: context parallelism is not supported."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.context != 1:
            raise ValueError(
                "parallel.context must be 1: context parallelism is not supported. To fit long sequences, use "
                "train.recompute or parallel.tensor"
            )
        return self


class ClusterConfig(Section):
    trainer_ranks: PositiveInt | Literal["auto"] = "auto"
    """GPUs, or processes on a CPU, that train. `auto` is the most GPUs that suit the model, or on a CPU at least 2."""
    rollout_ranks: Literal["auto", 1] = "auto"
    """GPUs, or processes on a CPU, that run vLLM. Only one is supported."""
    colocate: bool | Literal["auto"] = "auto"
    """Whether the sampler shares the first trainer GPU. `auto` does with one GPU, or with `offload.trainer`."""
    max_gpus: PositiveInt | None = None
    """Use at most this many of the visible GPUs."""
    require_fit: bool = True
    """Refuse to start a job that `moerl plan` says will not fit in memory."""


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
    trainer: bool = False
    """Take turns on the card shared with vLLM: the trainer waits in host memory, and vLLM sleeps while it works."""
