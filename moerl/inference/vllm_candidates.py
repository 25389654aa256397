"""What a vLLM reply says of the tokens that were not sampled: the kept sets, and the likeliest tokens.

Only truncated sampling and score centering need these, so they are parsed apart from the rest of the reply.
"""

from dataclasses import replace

import msgspec
import numpy as np
from msgspec import Raw, Struct

from moerl.batch import KeptSets
from moerl.errors import SamplerError
from moerl.inference.engine import Completion, Sampling

_IMPOSSIBLE = -9999.0  # what vLLM reports for a log-prob of -inf


class _Candidate(Struct, gc=False):
    token_id: int
    logprob: float


class _Position(Struct, gc=False):
    top_logprobs: tuple[_Candidate, ...]


class _Positions(Struct):
    content: list[_Position]


class _Choice(Struct):
    """One response's fields, as JSON text, so that only one response at a time becomes Python objects."""

    index: int
    logprobs: Raw
    sampling_mask: Raw = Raw(b"null")


class _Reply(Struct):
    choices: list[_Choice]


def with_candidates(completions: list[Completion], reply: Raw, sampling: Sampling, server: str) -> list[Completion]:
    """The `completions` of a reply, with the kept sets and the likeliest tokens that `sampling` asked for."""
    choices = sorted(msgspec.json.decode(reply, type=_Reply).choices, key=lambda choice: choice.index)
    extended = []
    for completion, choice in zip(completions, choices, strict=True):
        if sampling.returns_kept_sets:
            completion = replace(completion, kept_sets=_kept_sets(bytes(choice.sampling_mask), completion.ids, server))
        if sampling.top_logprobs:
            ids, logprobs = _likeliest(choice.logprobs, sampling.top_logprobs, server)
            completion = replace(completion, top_ids=ids, top_logprobs=logprobs)
        extended.append(completion)
    return extended


def _kept_sets(text: bytes, tokens: list[int], server: str) -> KeptSets:
    """Parse a JSON list of lists of ids, without making a Python object of each."""
    if not text.startswith(b"["):
        raise SamplerError(f"{server} returned no kept sets, which rollout.top_p and rollout.top_k need.")
    if b"[]" in text:
        raise SamplerError(f"{server} gave no kept set for a token. Thousands of its logits may be equal.")
    characters = np.frombuffer(text, np.uint8)
    ends = np.searchsorted(np.flatnonzero(characters == ord(",")), np.flatnonzero(characters == ord("]"))[:-1]) + 1
    ids = np.fromstring(text.translate(None, b"[]"), np.int32, sep=",")
    kept = KeptSets(np.diff(ends, prepend=0).astype(np.int32), ids)
    if len(ends) != len(tokens) or np.count_nonzero(ids == np.repeat(tokens, kept.sizes)) != len(tokens):
        raise SamplerError(f"{server} gave kept sets that are not those of the tokens that it sampled.")
    return kept


def _likeliest(text: Raw, count: int, server: str) -> tuple[np.ndarray, np.ndarray]:
    """The ids and log-probs of the `count` likeliest tokens at each position."""
    # vLLM puts the sampled token first, and adds it if it is not among them. Kept, it would bias their expectation.
    rows = [position.top_logprobs[-count:] for position in msgspec.json.decode(text, type=_Positions).content]
    if (fewest := min(map(len, rows))) < count:
        raise SamplerError(f"{server} gave the log-probs of {fewest} likeliest tokens instead of {count}.")
    ids = np.array([each.token_id for row in rows for each in row], np.int32).reshape(-1, count)
    logprobs = np.array([each.logprob for row in rows for each in row], np.float32).reshape(-1, count)
    is_unused = logprobs <= _IMPOSSIBLE
    ids[is_unused], logprobs[is_unused] = 0, -np.inf
    return ids, logprobs
