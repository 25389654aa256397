"""The MoE block's module, and the tiling of its experts' work over a long micro-batch's tokens."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moerl.backend import parallel
from moerl.backend.layers import Mlp, Place
from moerl.backend.moe.dispatch import Dispatch, plan_dispatch
from moerl.backend.moe.experts import GroupedExperts
from moerl.backend.moe.router import ReplayRouter
from moerl.backend.packed import Packed
from moerl.models import blocks
from moerl.models.blocks.feed_forward import expert_tiles


class Moe(torch.nn.Module):
    """An MoE layer that takes each token to its experts, on any rank, and adds their outputs in a fixed order."""

    def __init__(self, block: blocks.Moe, place: Place) -> None:
        super().__init__()
        self._block, hidden = block, place.arch.hidden
        self.router = ReplayRouter(block, place)
        self.to_latent = place.linear(hidden, block.latent) if block.latent else torch.nn.Identity()
        self.experts = place.kernels.experts(block, place)
        self.from_latent = place.linear(block.latent, hidden) if block.latent else torch.nn.Identity()
        self.shared_experts = Mlp(block.shared, place) if block.shared else None
        self.shared_gate = place.linear(hidden, 1) if block.gates_shared else None

    def forward(self, hidden: Tensor, packed: Packed) -> Tensor:
        gates, chosen = self.router(hidden, packed)
        tokens, row = self.to_latent(hidden.squeeze(1)), self.router.row
        # No gradient depends on a block's output, so a recomputed one stops short of it.
        blank = packed.is_recomputing and not self._block.latent
        tiles = expert_tiles(len(tokens), parallel.expert_group().size())
        if tiles > 1 and (packed.is_recomputing or not torch.is_grad_enabled()):
            trained = [values for values in self.experts.parameters() if values.requires_grad]
            routed = _Tiled.apply(self._route_tile, tiles, blank, chosen, tokens, gates, *trained)
        else:
            if row not in packed.dispatches:
                packed.dispatches[row] = plan_dispatch(chosen, self._block.experts)
            routed = self._route(packed.dispatches[row], tokens, gates, blank)
        output = self.from_latent(routed).unsqueeze(1)
        if self.shared_experts is None:
            return output
        shared = self.shared_experts(hidden, packed)
        if self.shared_gate is None:
            return output + shared
        return output.addcmul(shared, self.shared_gate(hidden).sigmoid())

    def _route(self, dispatch: Dispatch, tokens: Tensor, gates: Tensor, blank: bool) -> Tensor:
        """Each token's sum of its routed experts' outputs."""
        rows, gates = dispatch.tokens_to_experts(tokens), dispatch.gates_to_experts(gates)
        if isinstance(self.experts, GroupedExperts):
            rows = self.experts(rows, dispatch.ends, gates, blank)
        else:  # Transformer Engine's
            rows, _bias = self.experts(rows, F.pad(dispatch.ends, (1, 0)).diff().long(), gates)
        return dispatch.from_experts(rows, blank)

    def _route_tile(self, chosen: Tensor, tokens: Tensor, gates: Tensor, blank: bool) -> Tensor:
        return self._route(plan_dispatch(chosen, self._block.experts), tokens, gates, blank)


class _Tiled(torch.autograd.Function):
    """Routes the tokens a tile at a time. The backward pass computes each tile's activations again, and frees them."""

    @staticmethod
    def forward(ctx: Any, route: Callable[..., Tensor], tiles: int, blank: bool, *tensors: Tensor) -> Tensor:
        """`tensors` are the tokens' experts, the tokens, their gates, and the experts' trained parameters."""
        ctx.save_for_backward(*tensors[:3])
        ctx.route, ctx.tiles, ctx.trained = route, tiles, tensors[3:]
        if blank:
            return torch.empty_like(tensors[1])
        by_tile = zip(*(tensor.chunk(tiles) for tensor in tensors[:3]), strict=True)
        return torch.cat([route(*tile, False) for tile in by_tile])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        of_inputs, of_trained = [], list[Tensor]()
        by_tile = zip(*(tensor.chunk(ctx.tiles) for tensor in (*ctx.saved_tensors, grad)), strict=True)
        for chosen, tokens, gates, of_output in by_tile:
            inputs = [tensor.detach().requires_grad_() for tensor in (tokens, gates)]
            with torch.enable_grad():
                grads = torch.autograd.grad(ctx.route(chosen, *inputs, True), [*inputs, *ctx.trained], of_output)
            of_inputs.append(grads[:2])
            of_trained = list(map(Tensor.add_, of_trained, grads[2:])) if of_trained else list(grads[2:])
            del grads  # or they stay while the next tile's are made
        return None, None, None, None, *map(torch.cat, zip(*of_inputs, strict=True)), *of_trained
