"""The MoE layer of a rank that holds every expert.

Megatron's dispatcher would still sort a mask of all tokens by all experts, wait for the counts to reach the host, and
add the experts' outputs up atomically in bfloat16.
"""

from typing import Any

import torch
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor

from moerl.backend import ops
from moerl.backend.packed import Packed


class LocalMoELayer(MoELayer):
    def forward(self, hidden: Tensor, *, packed_seq_params: Packed, **_: Any) -> tuple[Tensor, None]:
        gates, used = self.router(hidden, None, packed_seq_params=packed_seq_params)
        chosen = used.to(gates.dtype).topk(self.config.moe_router_topk, sorted=False).indices
        order = chosen.flatten().argsort(stable=True)
        sources, places = order // chosen.shape[1], torch.empty_like(chosen)
        places.view(-1)[order] = torch.arange(len(order), device=order.device)

        tokens = _Spread.apply(hidden.squeeze(1), sources, places)
        outputs, _bias = self.experts(tokens, used.sum(0), gates.gather(1, chosen).flatten().gather(0, order))
        output = _Collect.apply(outputs, sources, places)[:, None]
        return (output + self.shared_experts(hidden) if self.use_shared_expert else output), None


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
