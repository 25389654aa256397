"""An episode as the model saw it: a tree of turns, and the segments that are trained on.

A turn continues its parent's tokens, and a root begins afresh. Each path from a root to a leaf is a segment. Where
paths share turns, the first scores them and the others have them as their prompt, so each token is trained on once.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from moerl.batch import KeptSets
from moerl.config.schema import Recipe
from moerl.data.problem import Messages, Problem
from moerl.data.rendering import Renderer
from moerl.environments import INSTRUCTIONS
from moerl.errors import SamplerError
from moerl.inference.engine import Completion
from moerl.models.architecture import Architecture
from moerl.rewards.sample import Score
from moerl.routing import checked_routes

Limit = Literal["turns", "tokens", "segments"]


def open_renderer(model_folder: Path, recipe: Recipe, today: datetime) -> Renderer:
    """The renderer of a recipe's prompts, with the built-in environments' instructions."""
    return Renderer(model_folder, recipe.data, today, INSTRUCTIONS, recipe.model.trust_tokenizer_code)


@dataclass(frozen=True, eq=False)
class Context:
    """The tokens that a reply is sampled after."""

    read: list[int]
    """Those after the parent's reply, or all of them."""
    parent: "Turn | None" = None
    replaces_stop: bool = False
    """Whether the parent's last token is left out, as the template ends such a turn with another."""

    @property
    def earlier(self) -> list["Turn"]:
        """The turns before it, from the root on."""
        turns, turn = [], self.parent
        while turn is not None:
            turns.append(turn)
            turn = turn.context.parent
        return turns[::-1]

    def ids(self) -> list[int]:
        ids: list[int] = []
        for turn in self.earlier:
            turn.context.extend(ids)
            ids += turn.completion.ids
        self.extend(ids)
        return ids

    def extend(self, ids: list[int]) -> None:
        """Add its own tokens to a list that ends with the parent's reply."""
        ids[len(ids) - self.replaces_stop :] = self.read


@dataclass(frozen=True, eq=False)
class Turn:
    """One of the model's replies."""

    context: Context
    completion: Completion
    """Its routes begin where the parent's end, so each token keeps those that its own log-prob came from."""
    length: int
    """The tokens of the context and the reply."""
    messages: Messages
    """What the model has newly read, and then its reply, as rewards get them."""
    opening: str
    """The text before the reply that had opened its reasoning, if any had."""


@dataclass(frozen=True)
class Segment:
    """One sequence of an episode. It begins and ends its response with a turn of the model's."""

    turns: list[Turn]
    prompt_ids: list[int]
    ids: list[int]
    is_sampled: np.ndarray
    logprobs: np.ndarray
    """One for each sampled token, as in `versions`."""
    versions: np.ndarray
    sampled_lengths: list[int]
    """How many of each turn's tokens it has."""

    @classmethod
    def of(cls, turns: list[Turn]) -> Self:
        first = turns[0].context
        prompt_ids = first.ids() if first.parent else first.read  # a group holds its prompt once
        if len(turns) == 1:
            reply = turns[0].completion
            mask = np.ones(len(reply.ids), bool)
            return cls(turns, prompt_ids, reply.ids, mask, reply.logprobs, reply.versions, [len(mask)])
        ids, is_sampled, logprobs, versions = list[int](), [], [], []
        for turn, following in zip(turns, [*turns[1:], None], strict=True):
            reply = turn.completion
            kept = len(reply.ids) - (following is not None and following.context.replaces_stop)
            read = following.context.read if following else []
            ids += reply.ids[:kept] + read
            is_sampled.append(np.arange(kept + len(read)) < kept)
            logprobs.append(reply.logprobs[:kept])
            versions.append(reply.versions[:kept])
        mask, own_logprobs, own_versions = map(np.concatenate, (is_sampled, logprobs, versions))
        return cls(turns, prompt_ids, ids, mask, own_logprobs, own_versions, list(map(len, logprobs)))

    def routes(self) -> np.ndarray:
        path = [*self.turns[0].context.earlier, *self.turns]
        parts = [turn.completion.routes for turn in path if turn.completion.routes is not None]
        return np.concatenate(parts) if len(parts) > 1 else parts[0]

    def candidates(self) -> dict[str, Any]:
        return candidates_of([turn.completion for turn in self.turns], self.sampled_lengths)

    def as_fields(self) -> dict[str, Any]:
        mask = self.is_sampled.astype(int).tolist()
        return {"prompt_ids": self.prompt_ids, "response_ids": self.ids, "response_mask": mask}


@dataclass
class Episode:
    """One attempt at a problem."""

    problem: Problem
    prompt_ids: list[int]
    """The problem's own prompt, which an agent need not send."""
    seed: int
    turns: list[Turn] = field(default_factory=list)
    """In the order in which they were finished. Only an episode with a fault may have none."""
    tool_calls: int = 0
    malformed_calls: int = 0
    tool_errors: int = 0
    limit: Limit | None = None
    """The limit that refused or cut its last request."""
    score: Score | None = None
    """What its agent returned."""
    is_forfeit: bool = False
    """Whether its agent was ended by a limit, before it could return anything."""
    fault: str | None = None

    @property
    def is_truncated(self) -> bool:
        return self.limit == "tokens" or bool(self.turns and self.turns[-1].completion.finish == "length")

    def segments(self) -> list[Segment]:
        """Its segments, depth first, so that neighbours have the longest prefixes in common."""
        children = defaultdict[Turn | None, list[Turn]](list)
        for turn in self.turns:
            children[turn.context.parent].append(turn)
        segments, pending = [], children[None][::-1]
        while pending:
            run = [pending.pop()]
            while later := children[run[-1]]:
                run.append(later[0])
                pending += reversed(later[1:])
            segments.append(Segment.of(run))
        return segments

    def last_of(self, segments: list[Segment]) -> Segment | None:
        """The one of its segments that ends with its last reply."""
        return next((segment for segment in segments if segment.turns[-1] is self.turns[-1]), None)


def checked_completion(completion: Completion, new_tokens: int, arch: Architecture, versions: range) -> Completion:
    """The completion with compact routes. `new_tokens` are its prompt's, less those whose routes were known.

    A token from weights outside `versions` is an error.
    """
    extremes = (int(completion.versions.min()), int(completion.versions.max())) if completion.ids else ()
    if wrong := set(extremes).difference(versions):
        allowed = f"step {versions[0]}" if len(versions) == 1 else f"steps {versions[0]} to {versions[-1]}"
        raise SamplerError(f"The sampler used the weights of step {min(wrong)}, not those of {allowed}.")
    return replace(completion, routes=routes_of(completion, new_tokens + len(completion.ids), arch))


def candidates_of(completions: list[Completion], lengths: list[int]) -> dict[str, Any]:
    """The kept sets and likeliest tokens of these completions' first tokens, joined, as `TokenSequence`'s fields."""

    def parts(name: str) -> list[Any]:
        return [getattr(each, name)[:length] for each, length in zip(completions, lengths, strict=True)]

    fields: dict[str, Any] = {}
    if completions[0].kept_sets is not None:
        fields["kept_sets"] = KeptSets.join(parts("kept_sets"))
    if completions[0].top_ids is not None:
        fields["sampler_top_ids"] = np.concatenate(parts("top_ids"))
        fields["sampler_top_logprobs"] = np.concatenate(parts("top_logprobs"))
    return fields


def routes_of(completion: Completion, tokens: int, arch: Architecture) -> np.ndarray:
    """A completion's checked routes. `tokens` counts the prompt's too."""
    shape = (tokens - 1, arch.moe_layers, arch.top_k)
    routes = np.zeros((tokens - 1, 0, 0), np.uint8) if completion.routes is None else completion.routes
    return checked_routes(routes, shape, arch.experts)
