"""A recipe resolved against one machine: what every process of a job is told."""

import math
import os
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict

from moerl.config.schema import Recipe

_VARIABLE = "MOERL_JOB"

Task = Literal["train", "sft", "verify", "audit"]


@dataclass(frozen=True)
class Layout:
    """Tensor-parallel ranks are neighbours, and pipeline stages are furthest apart. Experts divide a whole stage."""

    ranks: int = 1
    expert: int = 1
    tensor: int = 1
    pipeline: int = 1

    @property
    def data(self) -> int:
        """Groups of ranks that see different tokens."""
        return self.ranks // (self.tensor * self.pipeline)

    def data_rank(self, rank: int) -> int:
        return rank // self.tensor % self.data

    def stage_layers(self, stage: int, layers: int) -> range:
        """Earlier stages take any odd layers, because the last one has the output head."""
        return range(math.ceil(layers * stage / self.pipeline), math.ceil(layers * (stage + 1) / self.pipeline))

    def __str__(self) -> str:
        sizes = {"expert": self.expert, "tensor": self.tensor, "pipeline": self.pipeline}
        return ", ".join(f"{name} parallel {size}" for name, size in sizes.items() if size > 1 or name == "expert")


class Placement(BaseModel):
    model_config = ConfigDict(frozen=True)

    device: Literal["cpu", "cuda"]
    dtype: Literal["float32", "bfloat16"]
    sampler_dtype: Literal["float32", "bfloat16"]
    layout: Layout
    sampler_shares_device: bool
    teacher_gpu: int = 0

    @property
    def sampler_gpu(self) -> int:
        """The sampler's card among the visible ones. Trainer rank r has card r."""
        return 0 if self.sampler_shares_device else self.layout.ranks


class Endpoints(BaseModel):
    model_config = ConfigDict(frozen=True)

    vllm_port: int
    collector_socket: str
    collector_key: str

    @property
    def vllm_url(self) -> str:
        return f"http://127.0.0.1:{self.vllm_port}"


class Job(BaseModel):
    model_config = ConfigDict(frozen=True)

    task: Task
    recipe: Recipe
    placement: Placement
    model_folder: Path
    data: Path
    """The checked `Dataset`."""
    created: datetime
    """When the run first started."""
    endpoints: Endpoints | None
    """None without a vLLM sampler."""
    teacher_url: str | None

    def to_environment(self) -> dict[str, str]:
        """The environment, unlike a command line, is hidden from other users."""
        return {_VARIABLE: self.model_dump_json()}

    @classmethod
    def from_environment(cls) -> Self:
        return cls.model_validate_json(os.environ[_VARIABLE])
