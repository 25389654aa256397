"""The interface of a sampler, with the types that it takes and returns. Tokens go in and out as ids."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, Protocol, runtime_checkable

import numpy as np
from torch import Tensor

from moerl.batch import KeptSets
from moerl.runtime.fingerprints import Fingerprints


@dataclass(frozen=True)
class Sampling:
    """The sampling parameters that all prompts of one call share."""

    count: int
    """The number of responses to each prompt."""
    max_new_tokens: int
    temperature: float
    """A temperature of 0 means greedy decoding."""
    stop_ids: tuple[int, ...]
    interrupt: Callable[[], None] = field(default=lambda: None, compare=False)
    """A callback that the engine calls often while responses are awaited. What it raises ends the sampling."""
    stop: tuple[str, ...] = field(default=(), kw_only=True)
    """A response also ends with the token that completes one of these texts. Text in the prompt does not count."""
    top_p: float = field(default=1.0, kw_only=True)
    """Sample from the fewest likeliest tokens that have this share of the probability, after temperature and top-k."""
    top_k: int | None = field(default=None, kw_only=True)
    """Sample from only this many of the likeliest tokens. Greedy decoding is the same with and without either."""
    returns_kept_sets: bool = field(default=False, kw_only=True)
    """Whether each completion says what top-p and top-k kept. It needs a `top_k`, and under vLLM a truncated recipe."""
    top_logprobs: int = field(default=0, kw_only=True)
    """Each completion reports this many of the likeliest tokens at each position."""


@dataclass
class ServerAffinity:
    """The server whose prefix cache has a group's tokens, so that later turns go there too. The engine fills it in."""

    server: str | None = None


@dataclass(frozen=True)
class Prompt:
    """One prompt to sample responses to."""

    ids: list[int]
    seed: int
    """Response i is drawn with `seed + i`."""
    max_new_tokens: int | None = None
    """A lower limit than `Sampling.max_new_tokens`, for a turn that has only part of that budget left."""
    affinity: ServerAffinity = field(default_factory=ServerAffinity, compare=False)
    known_routes: int = 0
    """How many of the first tokens' routes the caller has already, up to all of `ids`. The engine leaves them out."""


@dataclass(frozen=True)
class Completion:
    """One sampled response."""

    ids: list[int]
    """The response's tokens, with the one that stopped it. After a stop text, that need not be a stop id."""
    logprobs: np.ndarray
    """The log-probs of `ids`, at the sampling temperature and over the tokens that top-p and top-k kept."""
    routes: np.ndarray | None
    """[prompt + response - 1 - known_routes, L, K], each token's experts, for replay (R3). None in a dense model."""
    finish: Literal["stop", "length"]
    versions: np.ndarray
    """For each of `ids`, the steps completed by the weights that produced it."""
    kept_sets: KeptSets | None = None
    """For each of `ids`, the tokens that it was chosen from, if they were asked for."""
    top_ids: np.ndarray | None = None
    """[response, `Sampling.top_logprobs`], the likeliest tokens in any order, if they were asked for."""
    top_logprobs: np.ndarray | None = None
    """Their log-probs. Where fewer tokens were kept, the spare places have -inf, and the id 0."""

    @property
    def policy_version(self) -> int:
        """The version of the oldest weights that produced any of its tokens."""
        return int(self.versions.min())


class Engine(Protocol):
    """A sampler: it generates responses, and takes new weights from the trainer."""

    def stream(self, prompts: list[Prompt], sampling: Sampling) -> Iterator[tuple[int, list[Completion]]]:
        """Yield each prompt's index and its group of responses, as the groups finish."""

    def generate(self, prompts: list[Prompt], sampling: Sampling) -> list[list[Completion]]:
        """Return one group of responses for each prompt, in order."""
        groups = dict(self.stream(prompts, sampling))
        return [groups[index] for index in range(len(prompts))]

    def load_weights(self, chunks: Iterable[dict[str, Tensor]], version: int) -> None:
        """Replace every weight, and forget whatever was computed from the old ones. Names are transformers'."""

    def take_metrics(self) -> dict[str, float]:
        """Return the engine's metrics for the time since the last call."""
        return {}

    def fingerprints(self) -> dict[str, Fingerprints]:
        """Fingerprint the weights that each copy of the model really holds, under that copy's names for them."""


@runtime_checkable
class ConcurrentEngine(Protocol):
    """A sampler whose requests can join while others are being sampled."""

    async def sample(self, prompt: Prompt, sampling: Sampling) -> Completion:
        """Sample one response. Await it on the background loop."""
