"""What moerl asks of a sampler. It speaks token ids only."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from torch import Tensor

from moerl.runtime.fingerprints import Fingerprints


@dataclass(frozen=True)
class Sampling:
    count: int
    """Responses to each prompt."""
    max_new_tokens: int
    temperature: float
    """0 is greedy."""
    stop_ids: tuple[int, ...]
    interrupt: Callable[[], None] = field(default=lambda: None, compare=False)
    """It is called often while responses are awaited. What it raises ends the sampling."""


@dataclass
class ServerAffinity:
    """The server whose cache has a group's prefix. The engine fills it in."""

    server: str | None = None


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    seed: int
    """Response i is drawn with `seed + i`."""
    max_new_tokens: int | None = None
    """Below the sampling's, for a turn that has only part of it left."""
    affinity: ServerAffinity = field(default_factory=ServerAffinity, compare=False)


@dataclass(frozen=True)
class Completion:
    ids: list[int]
    """With the stop token, if one was reached."""
    logprobs: np.ndarray
    """Of `ids`, at the sampling temperature."""
    routes: np.ndarray | None
    """[prompt + response - 1, L, K], unless the model is dense."""
    finish: Literal["stop", "length"]
    versions: np.ndarray
    """For each of `ids`, the steps completed by the weights that produced it."""

    @property
    def policy_version(self) -> int:
        return int(self.versions.min())


class Engine(Protocol):
    def stream(self, prompts: list[Prompt], sampling: Sampling) -> Iterator[tuple[int, list[Completion]]]:
        """Each prompt's index and group, as they finish."""

    def generate(self, prompts: list[Prompt], sampling: Sampling) -> list[list[Completion]]:
        """One group for each prompt, in order."""
        groups = dict(self.stream(prompts, sampling))
        return [groups[index] for index in range(len(prompts))]

    def load_weights(self, chunks: Iterable[dict[str, Tensor]], version: int) -> None:
        """Replace every weight, and forget whatever was computed from the old ones. Names are transformers'."""

    def take_metrics(self) -> dict[str, float]:
        """About the time since the last call."""
        return {}

    def fingerprints(self) -> dict[str, Fingerprints]:
        """For each copy of the model, of the weights that it really holds, under its own names."""
