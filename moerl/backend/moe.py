"""The router and the experts inside Megatron's MoE layer, which does the all-to-all between them."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.transformer.moe.router import Router
from torch import Tensor

from moerl.backend import parallel
from moerl.backend.packed import Packed
from moerl.routing.steering import RouterTrace


class ReplayRouter(Router):
    """Top-k softmax routing. Replay fixes only which experts are used; their gates come from the live logits."""

    def __init__(self, normalise_gates: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.normalise_gates = normalise_gates

    def forward(
        self, hidden: Tensor, padding_mask: None, *, packed_seq_params: Packed, **_: Any
    ) -> tuple[Tensor, Tensor]:
        return self.routing(hidden, packed_seq_params)

    def routing(self, hidden: Tensor, packed: Packed) -> tuple[Tensor, Tensor]:
        """[T, E] gates, and the mask of those in use."""
        layer, steering = (self.layer_number - 1) // 2, packed.steering  # attention and MoE count separately, from 1
        logits = self.gating(hidden).flatten(0, 1)
        jitter = logits.new_zeros(len(logits))
        if steering.noise is not None:
            # The router is linear. Adding the noise to `hidden` instead would lose most of it to bfloat16's rounding.
            noise_logits = self.gating(steering.noise(layer).to(hidden.dtype)[:, None]).flatten(0, 1)
            logits, jitter = logits + noise_logits, noise_logits.detach().abs().mean(-1)

        best, ranking = logits.detach().topk(self.config.moe_router_topk + 1)
        preferred = ranking[:, :-1]
        packed.traces[layer] = RouterTrace(logits.detach(), preferred.short(), best[:, -2] - best[:, -1], jitter)
        chosen = preferred if steering.replayed is None else steering.replayed[:, layer].long()
        used = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, chosen, True)
        gates = logits.masked_fill(~used, -torch.inf).softmax(-1) if self.normalise_gates else logits.softmax(-1) * used
        if steering.loss is not None:
            gates = _CarryingLoss.apply(gates, steering.loss(layer, logits, used))
        return gates, used


class _CarryingLoss(torch.autograd.Function):
    """Adds a loss from inside a layer. Under recompute there is no graph to hand out: it exists only in backward."""

    @staticmethod
    def forward(ctx: Any, carrier: Tensor, loss: Tensor) -> Tensor:
        return carrier

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones(())


class _WeightedSwiGlu(torch.autograd.Function):
    """silu(gate) * up * weight, in place. These are the layer's largest tensors, and autograd would keep two more."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up, weights)
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate).mul_(up).mul_(weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate_up, weights = ctx.saved_tensors
        grad_gate_up = torch.empty_like(gate_up)
        (gate, up), (grad_gate, grad_up) = gate_up.chunk(2, dim=-1), grad_gate_up.chunk(2, dim=-1)
        scratch = F.silu(gate).mul_(grad)
        torch.mul(scratch, weights, out=grad_up)
        grad_weights = scratch.mul_(up).sum(-1, keepdim=True, dtype=weights.dtype)
        torch.ops.aten.silu_backward(torch.mul(grad, up, out=scratch).mul_(weights), gate, grad_input=grad_gate)
        return grad_gate_up, grad_weights


class GroupedExperts(torch.nn.Module):
    """This rank's SwiGLU experts, as two grouped matmuls."""

    def __init__(self, num_local_experts: int, config: Any, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        self._groups = pg_collection

        def parameter(rows: int, columns: int) -> torch.nn.Parameter:
            values = torch.empty(num_local_experts, rows, columns, dtype=config.params_dtype, device=parallel.device())
            created = torch.nn.Parameter(values)
            # Puts it in the experts' own optimizer. At EP=1 too, or a checkpoint could not move between EP sizes.
            vars(created)["allreduce"] = False
            return created

        self.gate_up_proj = parameter(2 * config.moe_ffn_hidden_size, config.hidden_size)
        self.down_proj = parameter(config.hidden_size, config.moe_ffn_hidden_size)

    def forward(self, tokens: Tensor, tokens_per_expert: Tensor, gates: Tensor) -> tuple[Tensor, None]:
        """`tokens` are sorted by expert."""
        if len(tokens) == 0:
            # No kernel to launch, but the backward pass must still reach the all-to-alls that other ranks wait in.
            return tokens * gates[:, None].to(tokens.dtype), None
        ends = tokens_per_expert.cumsum(0, dtype=torch.int32).to(tokens.device, non_blocking=True)
        inner = _WeightedSwiGlu.apply(F.grouped_mm(tokens, self.gate_up_proj.mT, offs=ends), gates[:, None])
        return F.grouped_mm(inner, self.down_proj.mT, offs=ends), None

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any = (), metadata: Any = None) -> dict[str, Any]:
        assert not sharded_offsets
        along_experts = (0, self._groups.ep.rank(), self._groups.ep.size())
        replica = (0, 0, self._groups.expt_dp.rank())
        return {
            prefix + name: ShardedTensor.from_rank_offsets(prefix + name, weights, along_experts, replica_id=replica)
            for name, weights in self.named_parameters()
        }
