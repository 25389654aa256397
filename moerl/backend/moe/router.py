"""The router of an MoE block."""

from typing import Any

import torch
from megatron.core.transformer.moe.moe_utils import router_gating_linear
from torch import Tensor

from moerl import routing
from moerl.backend.layers import Place
from moerl.backend.packed import Packed
from moerl.models import blocks


class ReplayRouter(torch.nn.Module):
    """A top-k router with routing replay (R2 and R3).

    Replay fixes only which experts are used. Their gates come from the live logits.
    """

    def __init__(self, block: blocks.Moe, place: Place) -> None:
        super().__init__()
        self._block, self.row = block, place.arch.moe_layer_numbers.index(place.layer)
        self.weight = place.parameter(block.experts, place.arch.hidden)
        self.bias = place.parameter(block.experts) if block.biases else None
        if block.gating.sigmoid:
            self.selection_bias = torch.nn.Parameter(torch.empty(block.experts, dtype=torch.float32))

    def forward(self, hidden: Tensor, packed: Packed) -> tuple[Tensor, Tensor]:
        """Return the [t, K] gates and their experts, and fill in this layer's part of `packed.trace`.

        Every rank that shares the micro-batch's tokens decides for all T of them.
        """
        rule, router_inputs, layer = self._block.gating, packed.router_inputs, self.row
        logits = _logits(hidden, self.weight)
        logits = packed.all_tokens(logits if self.bias is None else logits + self.bias)
        if router_inputs.noise is not None:
            # The router is linear. Adding the noise to `hidden` instead would lose most of it to bfloat16's rounding.
            noise = packed.local_tokens(router_inputs.noise(layer).to(hidden.dtype))
            noise_logits = packed.all_tokens(_logits(noise[:, None], self.weight))
            logits = logits + noise_logits
            packed.trace.jitter[:, layer] = noise_logits.detach().abs().mean(-1)

        log_scores = routing.log_scores(logits, rule.sigmoid)
        if not packed.is_recomputing:
            self._record(logits.detach(), log_scores.detach(), packed.trace)
        # A recomputed block reads the trace too, and so cannot choose differently.
        chosen = (packed.trace.preferred if packed.replayed is None else packed.replayed)[:, layer]
        indices = chosen.long()
        gates = routing.compute_gates(log_scores, indices, rule.sigmoid, rule.normalise)
        if rule.scale != 1:
            gates = gates * rule.scale
        if router_inputs.loss is not None and torch.is_grad_enabled():
            used = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, indices, True)
            gates = _AttachLoss.apply(gates, router_inputs.loss(layer, logits, log_scores, used))
        return packed.local_tokens(gates), packed.local_tokens(chosen)

    def _record(self, logits: Tensor, log_scores: Tensor, trace: routing.RouterTrace) -> None:
        rule, layer = self._block.gating, self.row
        if rule.sigmoid:
            logits = routing.biased_scores(logits, self.selection_bias, rule.groups, rule.top_groups)
        best, ranking = logits.topk(self._block.top_k + 1)
        trace.log_scores[:, layer], trace.preferred[:, layer] = log_scores, ranking[:, :-1]
        torch.sub(best[:, -2], best[:, -1], out=trace.margin[:, layer])


def _logits(hidden: Tensor, weight: Tensor) -> Tensor:
    """The float32 [t, 1, E] logits of [t, 1, hidden] tokens."""
    if hidden.is_cuda and hidden.dtype == weight.dtype != torch.float32:
        return _OnTensorCores.apply(hidden.squeeze(1), weight).unsqueeze(1)
    return router_gating_linear(hidden, weight, None, torch.float32)


class _OnTensorCores(torch.autograd.Function):
    """A product of bfloat16 values that keeps the accumulator's float32, without a float32 copy of either."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        return torch.mm(hidden, weight.T, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        hidden, weight = ctx.saved_tensors
        grad = grad.to(hidden.dtype)
        return grad @ weight, grad.T @ hidden if ctx.needs_input_grad[1] else None


class _AttachLoss(torch.autograd.Function):
    """Returns `carrier` unchanged, and backpropagates `loss` along with it.

    A layer cannot simply return its loss: under recompute, its graph exists only during the backward pass.
    """

    @staticmethod
    def forward(ctx: Any, carrier: Tensor, loss: Tensor) -> Tensor:
        return carrier

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones(())
