"""The router and the experts. `dispatch` moves tokens between them."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.moe.router import Router
from torch import Tensor

from moerl.backend import ops, parallel
from moerl.backend.packed import Packed
from moerl.models.architecture import Architecture
from moerl.routing import gating


class ReplayRouter(Router):
    """Top-k routing. Replay fixes only which experts are used; their gates come from the live logits."""

    def __init__(self, arch: Architecture, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._arch = arch
        if arch.gating.sigmoid:
            self.selection_bias = torch.nn.Parameter(torch.empty(arch.experts, dtype=torch.float32))

    def forward(
        self, hidden: Tensor, padding_mask: None, *, packed_seq_params: Packed, **_: Any
    ) -> tuple[Tensor, Tensor]:
        return self.routing(hidden, packed_seq_params)

    def routing(self, hidden: Tensor, packed: Packed) -> tuple[Tensor, Tensor]:
        """[t, E] gates, and the mask of those in use. Every tensor-parallel rank decides for all T tokens."""
        arch, kind, steering = self._arch, self._arch.gating, packed.steering
        layer = (self.layer_number - 1) // 2 - arch.dense_layers  # attention and MoE count separately, from 1
        logits = packed.all_tokens(self.gating(hidden))
        if steering.noise is not None:
            # The router is linear. Adding the noise to `hidden` instead would lose most of it to bfloat16's rounding.
            noise = packed.own_tokens(steering.noise(layer).to(hidden.dtype), hidden.new_zeros(arch.hidden))
            noise_logits = packed.all_tokens(self.gating(noise[:, None]))
            logits = logits + noise_logits
            packed.trace.jitter[:, layer] = noise_logits.detach().abs().mean(-1)

        ranked = logits.detach()
        if kind.sigmoid:
            ranked = gating.biased_scores(ranked, self.selection_bias, kind.groups, kind.top_groups)
        best, ranking = ranked.topk(arch.top_k + 1)
        preferred, log_scores = ranking[:, :-1], gating.log_scores(logits, kind.sigmoid)
        packed.trace.logits[:, layer], packed.trace.preferred[:, layer] = log_scores.detach(), preferred
        packed.trace.margin[:, layer] = best[:, -2] - best[:, -1]
        chosen = preferred if steering.replayed is None else steering.replayed[:, layer].long()
        used = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, chosen, True)
        gates = gating.gates(logits, used, kind.sigmoid, kind.normalise) * kind.scale
        if steering.loss is not None:
            gates = _CarryingLoss.apply(gates, steering.loss(layer, logits, log_scores, used))
        # The dispatcher counts on k distinct experts for every token, padding too.
        first_experts = torch.arange(arch.experts, device=used.device) < arch.top_k
        return packed.own_tokens(gates, gates.new_zeros(arch.experts)), packed.own_tokens(used, first_experts)


class _CarryingLoss(torch.autograd.Function):
    """Adds a loss from inside a layer. Under recompute there is no graph to hand out: it exists only in backward."""

    @staticmethod
    def forward(ctx: Any, carrier: Tensor, loss: Tensor) -> Tensor:
        return carrier

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones(())


class _WeightedSwiGlu(torch.autograd.Function):
    """These are the layer's largest tensors, and autograd would keep two more."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up, weights)
        return ops.active.swiglu(gate_up, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return ops.active.swiglu_backward(grad, *ctx.saved_tensors)


class GroupedExperts(torch.nn.Module):
    """This rank's SwiGLU experts, as two grouped matmuls."""

    def __init__(self, num_local_experts: int, config: Any, **_: Any) -> None:
        super().__init__()

        def parameter(*shape: int) -> torch.nn.Parameter:
            values = torch.empty(num_local_experts, *shape, dtype=config.params_dtype, device=parallel.device())
            return torch.nn.Parameter(values)

        self.gate_up_proj = parameter(2 * config.moe_ffn_hidden_size, config.hidden_size)
        self.down_proj = parameter(config.hidden_size, config.moe_ffn_hidden_size)

    def forward(self, tokens: Tensor, tokens_per_expert: Tensor, gates: Tensor) -> tuple[Tensor, None]:
        """`tokens` are sorted by expert."""
        if len(tokens) == 0:
            # No kernel to launch, but other ranks wait in the all-to-alls and in the weights' gradient reduction.
            untouched = self.gate_up_proj[:0].sum() + self.down_proj[:0].sum()
            return tokens * gates[:, None].to(tokens.dtype) + untouched, None
        ends = tokens_per_expert.cumsum(0, dtype=torch.int32)
        inner = _WeightedSwiGlu.apply(F.grouped_mm(tokens, self.gate_up_proj.mT, offs=ends), gates)
        return F.grouped_mm(inner, self.down_proj.mT, offs=ends), None
