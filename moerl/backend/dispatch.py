"""The MoE layer: it takes each token to its experts, on any rank, and adds their outputs up in a fixed order.

Megatron's dispatcher adds them atomically in bfloat16, so on a GPU the same weights would give other log-probs in each
pass. Here every move of rows is a gather, forwards and backwards, and a token's sum is rounded once.
"""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import all_to_all
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor

from moerl.backend import ops
from moerl.backend.packed import Packed


class OrderedMoELayer(MoELayer):
    def forward(self, hidden: Tensor, *, packed_seq_params: Packed, **_: Any) -> tuple[Tensor, None]:
        gates, used = self.router(hidden, None, packed_seq_params=packed_seq_params)
        chosen = used.to(gates.dtype).topk(self.config.moe_router_topk, sorted=False).indices
        order, places = _sorting(chosen.flatten())
        sources, places = order // chosen.shape[1], places.view_as(chosen)

        exchange = _Exchange(used.sum(0), self.ep_group)
        tokens = exchange.to_experts(_Spread.apply(hidden.squeeze(1), sources, places))
        gates = exchange.to_experts(gates.gather(1, chosen).flatten().gather(0, order))
        tokens, _bias = self.experts(tokens, exchange.tokens_per_expert, gates)
        output = _Collect.apply(exchange.from_experts(tokens), sources, places)[:, None]
        return (output + self.shared_experts(hidden) if self.use_shared_expert else output), None


class _Exchange:
    """The all-to-alls between rows that are sorted by expert, and the ranks that hold those experts."""

    def __init__(self, counts: Tensor, group: Any) -> None:
        """`counts` are this rank's rows for each expert. With one rank nothing moves, and the host never waits."""
        self._group, self.tokens_per_expert = group, counts
        if group.size() == 1:
            return
        leaving = counts.view(group.size(), -1)
        arriving = torch.empty_like(leaving)
        dist.all_to_all_single(arriving, leaving, group=group)
        self._sent, self._received = torch.stack([leaving.sum(1), arriving.sum(1)]).tolist()
        self.tokens_per_expert = arriving.sum(0)
        # Rows arrive by rank and then by expert.
        experts = torch.arange(arriving.shape[1], device=counts.device).repeat(group.size())
        by_row = experts.repeat_interleave(arriving.flatten(), output_size=sum(self._received))
        self._order, self._places = _sorting(by_row)

    def to_experts(self, rows: Tensor) -> Tensor:
        if self._group.size() == 1:
            return rows
        rows = all_to_all(self._group, rows, self._received, self._sent)
        return _Reorder.apply(rows, self._order, self._places)

    def from_experts(self, rows: Tensor) -> Tensor:
        if self._group.size() == 1:
            return rows
        return all_to_all(self._group, _Reorder.apply(rows, self._places, self._order), self._sent, self._received)


def _sorting(experts: Tensor) -> tuple[Tensor, Tensor]:
    """The order that sorts rows by their `experts`, and each row's place in it."""
    order = experts.argsort(stable=True)
    places = torch.empty_like(order)
    places[order] = torch.arange(len(order), device=order.device)
    return order, places


class _Reorder(torch.autograd.Function):
    """The rows in `order`, of which `inverse` is the inverse permutation."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, *ctx.saved_tensors), None, None


class _Spread(torch.autograd.Function):
    """From [t, n] to [t K, n] by expert. `sources` has each row's token, and the [t, K] `places` each token's rows."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(sources, places)
        return tokens.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Collect.apply(grad, *ctx.saved_tensors), None, None


class _Collect(torch.autograd.Function):
    """The sum of each token's rows. Each of the two is the other's gradient, so neither scatters."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(sources, places)
        return ops.active.sum_rows(rows, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Spread.apply(grad, *ctx.saved_tensors), None, None
