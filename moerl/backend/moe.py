"""The MoE layer: the router, the experts, and the dispatch of tokens between them under expert parallelism (EP)."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.tensor_parallel import all_to_all
from megatron.core.transformer.moe.moe_utils import router_gating_linear
from torch import Tensor

from moerl import routing
from moerl.backend import ops, parallel
from moerl.backend.layers import Mlp, Place
from moerl.backend.packed import Packed
from moerl.models import blocks
from moerl.models.blocks.feed_forward import inputs_of


class Moe(torch.nn.Module):
    """An MoE layer that takes each token to its experts, on any rank, and adds their outputs in a fixed order.

    Megatron's dispatcher adds them atomically in bfloat16, so on a GPU the same weights would give other log-probs in
    each pass. Here every move of rows is a gather, forwards and backwards, and a token's sum is rounded once.
    """

    def __init__(self, block: blocks.Moe, place: Place) -> None:
        super().__init__()
        self._top_k, hidden = block.top_k, place.arch.hidden
        self.router = ReplayRouter(block, place)
        self.to_latent = place.linear(hidden, block.latent) if block.latent else torch.nn.Identity()
        self.experts = place.kernels.experts(block, place)
        self.from_latent = place.linear(block.latent, hidden) if block.latent else torch.nn.Identity()
        self.shared_experts = Mlp(block.shared, place) if block.shared else None
        self.shared_gate = place.linear(hidden, 1) if block.gates_shared else None

    def forward(self, hidden: Tensor, packed: Packed) -> Tensor:
        gates, used = self.router(hidden, packed)
        chosen = used.to(gates.dtype).topk(self._top_k, sorted=False).indices
        order, places = _sort_by_expert(chosen.flatten())
        sources, places = order // chosen.shape[1], places.view_as(chosen)

        dispatcher = _TokenDispatcher(used.sum(0), parallel.expert_group())
        tokens = dispatcher.to_experts(_Permute.apply(self.to_latent(hidden.squeeze(1)), sources, places))
        gates = dispatcher.to_experts(gates.gather(1, chosen).flatten().gather(0, order))
        tokens, _bias = self.experts(tokens, dispatcher.tokens_per_expert, gates)
        output = self.from_latent(_Unpermute.apply(dispatcher.from_experts(tokens), sources, places))[:, None]
        if self.shared_experts is None:
            return output
        shared = self.shared_experts(hidden, packed)
        if self.shared_gate is None:
            return output + shared
        return output.addcmul(shared, self.shared_gate(hidden).sigmoid())


class ReplayRouter(torch.nn.Module):
    """A top-k router with routing replay (R2 and R3).

    Replay fixes only which experts are used. Their gates come from the live logits.
    """

    def __init__(self, block: blocks.Moe, place: Place) -> None:
        super().__init__()
        self._block, self._row = block, place.arch.moe_layer_numbers.index(place.layer)
        self.weight = place.parameter(block.experts, place.arch.hidden)
        self.bias = place.parameter(block.experts) if block.biases else None
        if block.gating.sigmoid:
            self.selection_bias = torch.nn.Parameter(torch.empty(block.experts, dtype=torch.float32))

    def forward(self, hidden: Tensor, packed: Packed) -> tuple[Tensor, Tensor]:
        """Return the [t, E] gates and the mask of those in use, and fill in this layer's part of `packed.trace`.

        Every tensor-parallel (TP) rank decides for all T tokens.
        """
        block, rule, router_inputs, layer = self._block, self._block.gating, packed.router_inputs, self._row
        logits = packed.all_tokens(router_gating_linear(hidden, self.weight, self.bias, torch.float32))
        if router_inputs.noise is not None:
            # The router is linear. Adding the noise to `hidden` instead would lose most of it to bfloat16's rounding.
            noise = packed.local_tokens(router_inputs.noise(layer).to(hidden.dtype), hidden.new_zeros(hidden.shape[2]))
            noise_logits = packed.all_tokens(router_gating_linear(noise[:, None], self.weight, None, torch.float32))
            logits = logits + noise_logits
            packed.trace.jitter[:, layer] = noise_logits.detach().abs().mean(-1)

        ranked = logits.detach()
        if rule.sigmoid:
            ranked = routing.biased_scores(ranked, self.selection_bias, rule.groups, rule.top_groups)
        best, ranking = ranked.topk(block.top_k + 1)
        preferred, log_scores = ranking[:, :-1], routing.log_scores(logits, rule.sigmoid)
        packed.trace.log_scores[:, layer], packed.trace.preferred[:, layer] = log_scores.detach(), preferred
        packed.trace.margin[:, layer] = best[:, -2] - best[:, -1]
        chosen = preferred if router_inputs.replayed is None else router_inputs.replayed[:, layer].long()
        used = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, chosen, True)
        gates = routing.compute_gates(logits, used, rule.sigmoid, rule.normalise) * rule.scale
        if router_inputs.loss is not None:
            gates = _AttachLoss.apply(gates, router_inputs.loss(layer, logits, log_scores, used))
        # `Moe` counts on K distinct experts for every token, padding too.
        first_experts = torch.arange(block.experts, device=used.device) < block.top_k
        return packed.local_tokens(gates, gates.new_zeros(block.experts)), packed.local_tokens(used, first_experts)


class GroupedExperts(torch.nn.Module):
    """This rank's experts, as two grouped matmuls."""

    def __init__(self, block: blocks.Moe, place: Place) -> None:
        super().__init__()
        count, outer = block.experts // parallel.expert_group().size(), block.latent or place.arch.hidden
        self._block, inner = block, inputs_of(block.activation) * block.width
        self.gate_up_proj = place.parameter(count, inner, outer)
        self.down_proj = place.parameter(count, outer, block.width)
        if block.biases:
            self.gate_up_proj_bias, self.down_proj_bias = place.parameter(count, inner), place.parameter(count, outer)

    def forward(self, tokens: Tensor, tokens_per_expert: Tensor, gates: Tensor) -> tuple[Tensor, None]:
        """Apply the experts to `tokens`, which are sorted by expert, and weight each row by its gate."""
        if len(tokens) == 0:
            # No kernel to launch, but other ranks wait in the all-to-alls and in the weights' gradient reduction.
            untouched = sum(values[:0].sum() for values in self.parameters())
            return tokens * gates[:, None].to(tokens.dtype) + untouched, None
        ends = tokens_per_expert.cumsum(0, dtype=torch.int32)
        inner = F.grouped_mm(tokens, self.gate_up_proj.mT, offs=ends)
        if self._block.biases:
            # Each row's expert, one-hot. As a product, a bias's gradient is summed in float32 and in a fixed order.
            rows = torch.arange(len(tokens), device=tokens.device)[:, None]
            owners = ((ends - tokens_per_expert <= rows) & (rows < ends)).to(tokens.dtype)
            inner.addmm_(owners, self.gate_up_proj_bias)
        output = F.grouped_mm(_Activate.apply(inner, gates, self._block.activation), self.down_proj.mT, offs=ends)
        if self._block.biases:
            output.addmm_(owners * gates[:, None].to(tokens.dtype), self.down_proj_bias)
        return output, None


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


class _Activate(torch.autograd.Function):
    """The activation times each row's gate, saving only its inputs. Autograd would keep two more such large tensors."""

    @staticmethod
    def forward(ctx: Any, inner: Tensor, weights: Tensor, kind: blocks.Activation) -> Tensor:
        ctx.save_for_backward(inner, weights)
        ctx.kind = kind
        return ops.active.activate(inner, weights, kind)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        inner, weights = ctx.saved_tensors
        return *ops.active.activate_backward(grad, inner, weights, ctx.kind), None


class _TokenDispatcher:
    """The EP all-to-alls that take rows, sorted by expert, to the ranks that hold those experts, and back."""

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
        self._order, self._places = _sort_by_expert(by_row)

    def to_experts(self, rows: Tensor) -> Tensor:
        if self._group.size() == 1:
            return rows
        rows = all_to_all(self._group, rows, self._received, self._sent)
        return _Reorder.apply(rows, self._order, self._places)

    def from_experts(self, rows: Tensor) -> Tensor:
        if self._group.size() == 1:
            return rows
        return all_to_all(self._group, _Reorder.apply(rows, self._places, self._order), self._sent, self._received)


def _sort_by_expert(experts: Tensor) -> tuple[Tensor, Tensor]:
    """The order that sorts rows by their `experts`, and each row's place in that order."""
    order = experts.argsort(stable=True)
    places = torch.empty_like(order)
    places[order] = torch.arange(len(order), device=order.device)
    return order, places


class _Reorder(torch.autograd.Function):
    """Puts rows in `order`. The backward pass gathers by `inverse`, the inverse permutation."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, *ctx.saved_tensors), None, None


class _Permute(torch.autograd.Function):
    """Copies [t, n] tokens to [t K, n] rows that are sorted by expert.

    `sources` has each row's token, and the [t, K] `places` has each token's rows.
    """

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(sources, places)
        return tokens.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Unpermute.apply(grad, *ctx.saved_tensors), None, None


class _Unpermute(torch.autograd.Function):
    """Sums each token's K rows. This and `_Permute` are each other's gradient, so neither scatters."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(sources, places)
        return ops.active.sum_rows(rows, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Permute.apply(grad, *ctx.saved_tensors), None, None
