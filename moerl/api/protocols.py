"""The functions that a recipe can name as `FILE.py:FUNCTION`. moerl passes by name whichever arguments one takes.

A later release may offer more, so a function that is checked against one of these should end with `**_`.
"""

from collections.abc import Awaitable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from torch import Tensor


class Reward(Protocol):
    """`reward.correctness`, in verl's form. It returns a number, or a mapping with `score` and perhaps `acc`."""

    def __call__(
        self, *, data_source: str, solution_str: str, ground_truth: Any, extra_info: Any
    ) -> float | Mapping[str, Any] | Awaitable[float | Mapping[str, Any]]: ...


class Environment(Protocol):
    """`environment.name`. It returns what the model reads next, or None to end the episode."""

    def __call__(
        self, *, reply: str, messages: list[dict[str, Any]], answer: Any, row: dict[str, Any], state: dict[str, Any]
    ) -> str | Awaitable[str | None] | None: ...


class Loss(Protocol):
    """`objective.name`. Each tensor has an entry for each response token, as have the losses and any clip mask."""

    def __call__(
        self,
        *,
        logprobs: "Tensor",
        old_logprobs: "Tensor",
        sampler_logprobs: "Tensor",
        advantages: "Tensor",
        entropy: "Tensor",
        sequence: "Tensor",
        response_lengths: "Tensor",
        sequence_log_ratio: "Tensor",
    ) -> "Tensor | tuple[Tensor, Tensor]": ...
