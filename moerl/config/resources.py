"""The sections that fit a job to its machines: the sampler, parallelism, GPUs, LoRA and offload."""

import json
import re
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from moerl.config.section import STOP_TEXTS, Section, Text, Trait

Ranks = Annotated[int, Field(gt=0, le=1024)]
MOST_KEPT = 1024
"""The most tokens that truncated sampling keeps at one position in training. Each is sent to the trainer."""
_USUALLY_KEPT = 16  # the plan's allowance for the mean under top-p


class RolloutConfig(Section):
    """How responses are sampled, and the engine that samples them."""

    engine: Annotated[Literal["vllm", "transformers"], Trait.FREE_ON_RESUME] = "vllm"
    """The rollout engine. `vllm` starts servers, and `transformers` samples inside the first trainer rank."""
    prompts_per_step: PositiveInt = 64
    """The number of problems in one step, over all ranks."""
    group_size: Annotated[int, Field(ge=2)] = 8
    """The number of responses to each problem."""
    max_new_tokens: Annotated[PositiveInt, Trait.SHAPES_EVALUATION] = 512
    """The most tokens in a response, the stop token included. All of an episode's turns and tool output count."""
    temperature: Annotated[float, Field(ge=0.01)] = 1.0
    """The sampling temperature. The trainer computes its log-probs at the same one."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Top-p (nucleus) sampling keeps the fewest likeliest tokens that have this share of the probability. The trainer
    normalises its log-probs over the same tokens. 1 turns it off."""
    top_k: Annotated[int, Field(ge=2, le=MOST_KEPT)] | None = None
    """Top-k sampling keeps this many of the likeliest tokens, from which top-p then chooses. `null` turns it off, but
    top-p always chooses from at most 1,024."""
    stop: Annotated[list[Text], Field(max_length=STOP_TEXTS), Trait.SHAPES_EVALUATION] = []
    """A reply also ends with the token that completes one of these texts, even inside its reasoning. That token is kept
    and trained."""
    max_staleness: Annotated[NonNegativeInt, Trait.FREE_ON_RESUME, Trait.VLLM_ONLY] = 0
    """The most steps by which the weights that sampled a trained token may lag the trainer's. Above 0 this is
    asynchronous RL, which overlaps sampling and training. On time-shared GPUs it carries unfinished responses over to
    the next step."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The sampler's precision. `auto` is the trainer's."""
    quantization: Annotated[Literal["fp8"] | None, Trait.SHAPES_EVALUATION] = None
    """`fp8` rounds the sampler's attention and expert weights, and their inputs, to 8 bits. `moerl verify` shows the
    mismatch that this causes."""
    kv_cache_dtype: Annotated[Literal["auto", "fp8", "fp8_per_token_head"], Trait.SHAPES_EVALUATION] = "auto"
    """The precision of the sampler's KV cache. `auto` is `rollout.dtype`. `fp8` has no scales, and `fp8_per_token_head`
    has one for each token in each head. `moerl verify` shows the mismatch that each causes."""
    speculative_tokens: Annotated[int, Field(ge=0, le=7), Trait.FREE_ON_RESUME, Trait.VLLM_ONLY] = 0
    """Above 0, vLLM's n-gram speculation drafts this many tokens at a time from the text so far. It needs a GPU.
    `moerl verify` checks that it leaves the distribution as it is."""
    max_concurrent: Annotated[PositiveInt | Literal["auto"], Trait.FREE_ON_RESUME] = "auto"
    """The most responses that the engine, or each server, decodes at once. `auto` follows from the memory plan, and is
    256 on a CPU."""
    kv_cache_gib: Annotated[PositiveFloat | None, Trait.FREE_ON_RESUME, Trait.VLLM_ONLY] = None
    """The size of vLLM's KV cache on each GPU, in GiB. By default it gets what the memory plan leaves."""
    sync_chunk_mib: Annotated[PositiveFloat, Trait.FREE_ON_RESUME] = 256.0
    """A weight sync sends chunks of at most this many MiB, or of one tensor if that is larger."""
    transport: Annotated[Literal["auto", "files"], Trait.FREE_ON_RESUME, Trait.VLLM_ONLY] = "auto"
    """How a weight sync reaches vLLM. `auto` uses CUDA IPC on the first trainer GPU, NCCL on other GPUs, and files on a
    CPU."""
    servers: Annotated[list[Text], Trait.FREE_ON_RESUME, Trait.VLLM_ONLY] = []
    """The addresses of running `moerl serve` commands, such as `http://127.0.0.1:8000`. The job then starts no
    server."""
    max_restarts: Annotated[NonNegativeInt, Trait.FREE_ON_RESUME, Trait.VLLM_ONLY] = 3
    """Each server is restarted at most this many times after it dies or hangs. After that, the job fails."""
    hang_seconds: Annotated[float, Field(ge=5), Trait.FREE_ON_RESUME, Trait.VLLM_ONLY] = 300.0
    """A server counts as hung once its engine has answered no health check for this many seconds. So does a teacher
    that answers nothing."""

    @property
    def most_kept(self) -> int | None:
        """The top-k of training's samples, which bounds a kept set. None if sampling is not truncated."""
        return self.top_k or (MOST_KEPT if self.top_p < 1 else None)

    @property
    def planned_kept(self) -> int:
        """The mean size of a kept set that the memory plan allows for, or 0 if there are none."""
        return min(self.most_kept or 0, _USUALLY_KEPT if self.top_p < 1 else MOST_KEPT)

    @field_validator("top_k", mode="before")
    @classmethod
    def _explain_no_top_k(cls, top_k: object) -> object:
        if top_k in (0, -1):
            raise ValueError(f"rollout.top_k={top_k} is how other trainers turn top-k off. Here, set it to null")
        return top_k

    @field_validator("servers")
    @classmethod
    def _check_addresses(cls, servers: list[str]) -> list[str]:
        addresses = [address.rstrip("/") for address in servers]
        for address in addresses:
            if not re.fullmatch(r"http://[\w.-]+:\d{1,5}", address):
                raise ValueError(f"rollout.servers: '{address}' is not of the form http://HOST:PORT")
            if addresses.count(address) > 1:
                raise ValueError(f"rollout.servers names {address} twice")
        return addresses

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.max_concurrent != "auto" and self.max_concurrent < self.group_size:
            raise ValueError("rollout.max_concurrent must be at least rollout.group_size")
        for key in self.keys_with(Trait.VLLM_ONLY):
            if self.engine != "vllm" and getattr(self, key) != (default := type(self).model_fields[key].default):
                raise ValueError(f"rollout.{key} applies only to rollout.engine=vllm. Set it to {json.dumps(default)}")
        return self


class ParallelConfig(Section):
    """How the model is divided among the trainer's ranks. The ranks that remain give data parallelism (DP)."""

    expert: Ranks | Literal["auto"] = "auto"
    """The expert-parallel (EP) size: the number of ranks that share each layer's experts. `auto` is the largest valid
    size."""
    tensor: Ranks = 1
    """The tensor-parallel (TP) size: the number of ranks that share each attention, dense MLP and vocabulary matrix,
    and each micro-batch's tokens."""
    pipeline: Ranks = 1
    """The pipeline-parallel (PP) size: the number of stages that the layers are divided into."""
    context: Ranks = 1
    """The context-parallel (CP) size: the number of ranks that share each sequence's tokens, and so its activations.
    They hold the same weights."""

    @property
    def sharing_a_batch(self) -> int:
        """The number of ranks that work on each micro-batch."""
        return self.tensor * self.context * self.pipeline


class ClusterConfig(Section):
    """The machines and GPUs of a job, and how the trainer and the sampler divide them."""

    nodes: Annotated[Ranks, Trait.READ_BY_SFT] = 1
    """The number of machines. Each runs the same command, and all share `run_dir`'s file system. Ranks are counted over
    all of them."""
    trainer_ranks: Annotated[Ranks | Literal["auto"], Trait.READ_BY_SFT] = "auto"
    """The number of GPUs, or processes on a CPU, that train. `auto` is the most GPUs that suit the model, or on a CPU
    at least 2."""
    rollout_ranks: Ranks | Literal["auto"] = "auto"
    """The number of GPUs, or processes on a CPU, that run vLLM. `auto` is every GPU that it may use, or on a CPU enough
    for one server."""
    rollout_tensor: Ranks = 1
    """The tensor-parallel (TP) size of each vLLM server."""
    colocate: bool | Literal["auto"] = "auto"
    """Put the sampler on the trainer's GPUs. `auto` does so with one GPU, or with `offload.trainer=true`."""
    max_gpus: Annotated[PositiveInt | None, Trait.READ_BY_SFT] = None
    """Use at most this many of each node's visible GPUs."""
    hang_seconds: Annotated[float, Field(ge=5, le=80_000), Trait.READ_BY_SFT] = 900.0
    """If no trainer rank sends a heartbeat for this many seconds, and none waits for a sampler, the job prints the
    ranks' stacks and ends."""
    require_fit: Annotated[bool, Trait.READ_BY_SFT] = True
    """Refuse to start a job that `moerl plan` says will not fit in memory."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.rollout_ranks != "auto" and self.rollout_ranks % self.rollout_tensor:
            raise ValueError("cluster.rollout_tensor must divide cluster.rollout_ranks")
        return self


class LoraConfig(Section):
    """Low-rank adaptation (LoRA), which trains adapters in place of the weights."""

    rank: NonNegativeInt = 0
    """Train LoRA adapters of this rank, and nothing else. 0 trains the weights themselves."""
    alpha: PositiveFloat = 32.0
    """An adapter's product is scaled by `alpha / rank`."""
    targets: Annotated[list[Text], Field(min_length=1)] | Literal["all", "all-linear"] = "all"
    """The matrices to adapt: `all` (or `all-linear`), or a list of transformers' module names, such as `q_proj`, and of
    the groups `attention` (recurrent blocks' projections too), `experts` and `mlp` (dense layers, shared experts)."""

    @property
    def scale(self) -> float:
        """The factor on an adapter's product."""
        return self.alpha / self.rank

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.refuse_unused("lora", "rank", "alpha", "targets")
        return self


class OffloadConfig(Section):
    """What is moved to host memory to make room on the GPUs."""

    optimizer: Annotated[bool, Trait.READ_BY_SFT] = False
    """Keep Adam's state and the float32 master weights in host memory, and step them there."""
    activations: Annotated[bool | Literal["auto"], Trait.READ_BY_SFT] = "auto"
    """Keep the inputs of recomputed blocks in pinned host memory until the backward pass. `auto` does so if a GPU
    cannot hold them."""
    trainer: bool | Literal["auto"] = "auto"
    """Time-share the GPUs: the trainer is offloaded to host memory while vLLM samples, and vLLM sleeps while it trains.
    `auto` does so if a shared GPU cannot hold both."""
