"""The dispatch of tokens to their experts, on any rank under expert parallelism (EP), and of the outputs back.

Megatron's dispatcher adds the outputs atomically in bfloat16, so on a GPU the same weights would give other log-probs
in each pass. Here every move of rows is a gather, forwards and backwards, and a token's sum is rounded once.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from moerl.backend import ops, parallel


class _Exchange(NamedTuple):
    """An all-to-all of rows that are sorted by expert."""

    sent: list[int]
    received: list[int]
    by_expert: Tensor
    """The order that sorts the rows by expert. They arrive by rank first."""
    by_rank: Tensor
    """Its inverse."""

    def out(self, rows: Tensor) -> Tensor:
        return _all_to_all(rows, self.sent, self.received).index_select(0, self.by_expert)

    def back(self, rows: Tensor) -> Tensor:
        return _all_to_all(rows.index_select(0, self.by_rank), self.received, self.sent)


@dataclass(frozen=True)
class Dispatch:
    """Where one layer's t tokens go. Each makes K rows, and an expert's rows lie together on the rank that holds it."""

    choices: Tensor
    """[t K], each row's place among the tokens' choices."""
    sources: Tensor
    """[t K], each row's token."""
    places: Tensor
    """[t, K], each token's rows."""
    ends: Tensor
    """Where the rows of each of this rank's experts end, once they have arrived."""
    exchange: _Exchange | None = None

    def tokens_to_experts(self, tokens: Tensor) -> Tensor:
        """The rows for this rank's experts, from its [t, n] `tokens`."""
        return _Move.apply(tokens, self._spread, self._sum)

    def gates_to_experts(self, gates: Tensor) -> Tensor:
        """The gates of those rows, from its [t, K] `gates`."""
        return _Move.apply(gates, self._spread_gates, self._collect_gates)

    def from_experts(self, rows: Tensor, blank: bool) -> Tensor:
        """Each token's sum of its experts' output `rows`. A `blank` result has a gradient but no values."""
        return _Move.apply(rows, self._blank if blank else self._sum, self._spread)

    def _spread(self, tokens: Tensor) -> Tensor:
        return self._out(tokens.index_select(0, self.sources))

    def _sum(self, rows: Tensor) -> Tensor:
        return ops.active.sum_rows(self._back(rows), self.places)

    def _blank(self, rows: Tensor) -> Tensor:
        return rows.new_empty(len(self.places), rows.shape[1])

    def _spread_gates(self, gates: Tensor) -> Tensor:
        return self._out(gates.flatten().index_select(0, self.choices))

    def _collect_gates(self, rows: Tensor) -> Tensor:
        return self._back(rows).index_select(0, self.places.flatten()).view(self.places.shape)

    def _out(self, rows: Tensor) -> Tensor:
        return self.exchange.out(rows) if self.exchange else rows

    def _back(self, rows: Tensor) -> Tensor:
        return self.exchange.back(rows) if self.exchange else rows


def plan_dispatch(routes: Tensor, experts: int) -> Dispatch:
    """The dispatch for one layer's [t, K] `routes`. Under EP, the host waits for the GPU to count them."""
    (dispatch,), group = _sorted(routes[None], experts), parallel.expert_group()
    if group.size() == 1:
        return dispatch
    ends = dispatch.ends.new_empty(group.size() * experts)
    dist.all_gather_into_tensor(ends, dispatch.ends, group=group)
    return _exchanged([dispatch], np.diff(ends.cpu().numpy().reshape(1, -1, experts), prepend=0))[0]


def plan_replay(on_host: Tensor | None, on_device: Tensor | None, layers: int, experts: int) -> list[Dispatch]:
    """The dispatches for all of the `layers` at once, from two copies of this rank's replayed [t, layers, K] routes.

    All EP ranks call it together. They count the routes on the host, so no layer waits for the GPU. The result is empty
    unless each of them has routes.
    """
    if parallel.expert_group().size() == 1:
        return [] if on_device is None else _sorted(on_device.transpose(0, 1), experts)
    loads = np.full((layers, experts), -1)
    if on_host is not None:
        loads = np.stack([np.bincount(own.ravel(), minlength=experts) for own in on_host.cpu().numpy().swapaxes(0, 1)])
    by_rank = parallel.gather_over_expert_hosts(torch.from_numpy(loads)).numpy()
    if on_device is None or by_rank.min() < 0:
        return []
    return _exchanged(_sorted(on_device.transpose(0, 1), experts), by_rank.swapaxes(0, 1))


def _sorted(routes: Tensor, experts: int) -> list[Dispatch]:
    """The dispatches for [layers, t, K] `routes`, as if this rank held every expert."""
    (layers, _, top_k), device = routes.shape, routes.device
    by_row, order = routes.flatten(1).contiguous().sort(stable=True)
    rows = torch.arange(order.shape[1], dtype=torch.int32, device=device).expand(order.shape)
    places = torch.empty(order.shape, dtype=torch.int32, device=device).scatter_(1, order, rows)
    numbers = torch.arange(experts, device=device).to(routes.dtype).repeat(layers, 1)
    ends, choices = torch.searchsorted(by_row, numbers, right=True, out_int32=True), order.int()
    return list(map(Dispatch, choices, choices // top_k, places.view(routes.shape), ends))


def _exchanged(dispatches: list[Dispatch], loads: np.ndarray) -> list[Dispatch]:
    """The `dispatches` with their all-to-alls, from each EP rank's rows for each expert: [layers, ranks, E]."""
    (layers, ranks, _), rank = loads.shape, parallel.expert_group().rank()
    loads = loads.reshape(layers, ranks, ranks, -1)  # by layer, sender, receiver, and expert there
    arriving = loads[:, :, rank]
    totals = arriving.sum((1, 2)).tolist()
    by_expert, by_rank = (_transposing(sizes).split(totals) for sizes in (arriving, arriving.swapaxes(1, 2)))
    exchanges = map(_Exchange, loads[:, rank].sum(-1).tolist(), arriving.sum(-1).tolist(), by_expert, by_rank)
    ends = parallel.to_device(torch.from_numpy(arriving.sum(1).cumsum(-1)).int())
    return [
        replace(dispatch, ends=own, exchange=exchange)
        for dispatch, own, exchange in zip(dispatches, ends, exchanges, strict=True)
    ]


def _transposing(sizes: np.ndarray) -> Tensor:
    """For each layer in turn, the order that transposes its runs of rows, whose `sizes` are [layers, a, b]."""
    flat = sizes.reshape(len(sizes), -1)
    starts, lengths = (flat.cumsum(-1) - flat).reshape(sizes.shape).swapaxes(1, 2).ravel(), sizes.swapaxes(1, 2).ravel()
    runs = parallel.to_device(torch.from_numpy(np.stack([starts - (lengths.cumsum() - lengths), lengths])).int())
    shifts = runs[0].repeat_interleave(runs[1], output_size=int(lengths.sum()))
    return shifts.add_(torch.arange(len(shifts), dtype=torch.int32, device=shifts.device))


def _all_to_all(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    arrived = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(arrived, rows, received, sent, group=parallel.expert_group())
    return arrived


class _Move(torch.autograd.Function):
    """A linear `move` of rows, whose gradient is the `opposite` move."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, move: Callable[[Tensor], Tensor], opposite: Callable[..., Tensor]) -> Tensor:
        ctx.opposite = opposite
        return move(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.opposite(grad), None, None
