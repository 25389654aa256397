"""PyTorch kernels for the recurrent layers of vLLM's CPU runner: Mamba-2, Gated DeltaNet and their convolution.

Each of `OPS` stands in for the `torch.ops._C` op of its name and follows that op's contract in vLLM (Apache-2.0),
without speculative decoding. They compute in float32, whatever the model's type.

A sequence keeps its state in a slot of the cache, and `starts` holds each row's first token in the flat batch. A slot
that no sequence has written holds the old bytes of any layer, so it must be replaced, not multiplied by zero.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from einops import einsum, rearrange, repeat
from torch import Tensor

_CHUNK_TOKENS = 64
_NORM_EPSILON = 1e-6


def causal_conv1d_update_cpu_vec(
    tokens: Tensor,
    histories: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    activation: str | None,
    slots: Tensor,
    starts: Tensor | None,
    padding_slot: int,
) -> Tensor:
    """Convolve one token a row with the slot's history, which is [channels, taps - 1], and move that history on."""
    assert activation in ("silu", "swish")
    slots = _slot_of_each(tokens, slots)
    window = torch.cat([histories[slots], tokens[..., None].to(histories.dtype)], -1)
    histories[slots] = window[..., 1:]
    mixed = (window.float() * taps).sum(-1)
    return F.silu(mixed if bias is None else mixed + bias).to(tokens.dtype)


def mamba_chunk_scan_fwd_cpu(
    out: Tensor,
    states: Tensor,
    x: Tensor,
    steps: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    skip: Tensor,
    gate: None,
    starts: Tensor,
    chunk_states: None,
    chunk_starts: Tensor | None,
) -> None:
    """Mamba-2 over whole rows. `states` is [rows, heads, head_dim, state_size], and is advanced in place."""
    assert gate is None and chunk_states is None
    query, key = (_for_each_head(groups, len(a)) for groups in (c, b))
    value, decay = x.float() * steps[..., None], steps * a
    for row, bounds in enumerate(pairwise(starts.tolist())):
        tokens = slice(*bounds)
        read, state = _scan(query[tokens], key[tokens], value[tokens], decay[tokens], None, states[row].mT)
        out[tokens], states[row] = read + skip[:, None] * x[tokens], state.mT


def selective_state_update_cpu(
    states: Tensor,
    x: Tensor,
    steps: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    skip: Tensor,
    gate: None,
    step_bias: Tensor,
    softplus: bool,
    sources: Tensor,
    targets: Tensor | None,
    padding_slot: int,
    out: Tensor,
    accepted_counts: None,
    starts: Tensor | None,
) -> None:
    """Mamba-2 for one token a row. What it has one of for each head arrives expanded over the head's dimensions."""
    assert gate is None and softplus and accepted_counts is None
    steps, x = F.softplus(steps[..., 0].float() + step_bias[:, 0]), x.float()
    query, key = (_for_each_head(groups, len(a)) for groups in (c, b))
    state = states[_slot_of_each(x, sources)].float().mT
    read, state = _step(query, key, x * steps[..., None], steps * a[:, 0, 0], None, state)
    states[_slot_of_each(x, sources if targets is None else targets)] = state.mT.to(states.dtype)
    out.copy_(read + skip * x)


OPS = (causal_conv1d_update_cpu_vec, mamba_chunk_scan_fwd_cpu, selective_state_update_cpu)


@dataclass(frozen=True)
class DeltaNet:
    """A Gated DeltaNet layer's work between its projections: the convolution and the delta rule."""

    taps: Tensor
    """[channels, taps]. The channels are the queries', the keys' and then the values'."""
    a_log: Tensor
    step_bias: Tensor
    histories: Tensor
    """[slots, channels, taps - 1]."""
    states: Tensor
    """[slots, value_heads, value_dim, key_dim]."""

    def decode(self, tokens: Tensor, b: Tensor, a: Tensor, slots: Tensor) -> Tensor:
        """One token for each of `slots`. Returns [tokens, value_heads, value_dim]."""
        mixed = causal_conv1d_update_cpu_vec(tokens.float(), self.histories, self.taps, None, "silu", slots, None, 0)
        read, state = _step(*self._inputs(mixed, b, a), self.states[slots].float().mT)
        self.states[slots] = state.mT.to(self.states.dtype)
        return read

    def prefill(self, tokens: Tensor, b: Tensor, a: Tensor, slot: int, resumes: bool) -> Tensor:
        """Tokens of one sequence, which either `resumes` from its slot or starts here."""
        history, state = self.histories[slot], self.states[slot]
        if not resumes:
            history.zero_()
            state.zero_()
        window = torch.cat([history, tokens.T], -1).float()
        mixed = F.silu(F.conv1d(window, self.taps.float()[:, None], groups=len(window))).T
        read, final = _scan(*self._inputs(mixed, b, a), state.float().mT)
        history.copy_(window[:, len(tokens) :])
        state.copy_(final.mT)
        return read

    def _inputs(self, mixed: Tensor, b: Tensor, a: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The queries, keys, values, decays and strengths, as `_step` takes them."""
        heads, value_dim, key_dim = self.states.shape[1:]
        keys = (mixed.shape[1] - heads * value_dim) // 2
        query, key, value = mixed.split([keys, keys, heads * value_dim], 1)
        query, key = (_for_each_head(_unit(part.unflatten(1, (-1, key_dim))), heads) for part in (query, key))
        decay = -self.a_log.float().exp() * F.softplus(a.float() + self.step_bias)
        return query * key_dim**-0.5, key, value.unflatten(1, (heads, -1)), decay, b.float().sigmoid()


def _step(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, strength: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Decay each [key_dim, value_dim] state by exp(`decay`), write the value under the key, and read it by the query.

    All are [rows, heads, ...]. With a `strength`, what is written replaces that share of what the key held, which is
    the delta rule. Without one it is added, as in Mamba-2. Returns what was read, and the new state.
    """
    state = state * decay.exp()[..., None, None]
    if strength is not None:
        value = strength[..., None] * (value - einsum(key, state, "r h k, r h k v -> r h v"))
    state = state + key[..., None] * value[..., None, :]
    return einsum(query, state, "r h k, r h k v -> r h v"), state


def _scan(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, strength: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    """`_step` over the [tokens, heads, ...] of one sequence, a chunk at a time."""
    reads = []
    for first in range(0, len(query), _CHUNK_TOKENS):
        chunk = slice(first, first + _CHUNK_TOKENS)
        q, k, written = (rearrange(part[chunk], "t h d -> h t d") for part in (query, key, value))
        # Summed in float64, or a fast head's large totals would lose their differences.
        total = decay[chunk].T.double().cumsum(-1)
        is_later = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool).triu(1)
        kept = (total[:, :, None] - total[:, None]).masked_fill(is_later, -torch.inf).exp().float()
        from_start = total.exp().float()[..., None]
        if strength is not None:  # each write depends on the chunk's earlier ones, which makes a triangular system
            share = strength[chunk].T[..., None]
            system, wanted = share * kept * (k @ k.mT), share * (written - from_start * (k @ state))
            written = torch.linalg.solve_triangular(system, wanted, upper=False, unitriangular=True)
        reads.append(from_start * (q @ state) + (kept * (q @ k.mT)) @ written)
        state = from_start[:, -1:] * state + (k * kept[:, -1, :, None]).mT @ written
    return rearrange(torch.cat(reads, 1), "h t d -> t h d"), state


def _for_each_head(groups: Tensor, heads: int) -> Tensor:
    return repeat(groups.float(), "t g d -> t (g share) d", share=heads // groups.shape[1])


def _unit(heads: Tensor) -> Tensor:
    return heads * (heads.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()


def _slot_of_each(rows: Tensor, slots: Tensor) -> Tensor:
    """vLLM gives each row a column of slots for its speculative tokens. Here there must be just one."""
    return slots.reshape(len(rows)).long()
