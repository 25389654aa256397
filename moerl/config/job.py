"""A recipe resolved against one machine: what every process of a job is told."""

import os
from datetime import datetime
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict

from moerl.config.schema import Recipe

_VARIABLE = "MOERL_JOB"

Task = Literal["train", "sft", "verify", "audit"]


class Placement(BaseModel):
    model_config = ConfigDict(frozen=True)

    device: Literal["cpu", "cuda"]
    dtype: Literal["float32", "bfloat16"]
    sampler_dtype: Literal["float32", "bfloat16"]
    trainer_ranks: int
    expert_parallel: int
    sampler_shares_device: bool
    teacher_gpu: int = 0

    @property
    def sampler_gpu(self) -> int:
        """The sampler's card among the visible ones. Trainer rank r has card r."""
        return 0 if self.sampler_shares_device else self.trainer_ranks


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
