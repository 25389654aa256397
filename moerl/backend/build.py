"""From an architecture to a Megatron `HybridModel` whose layers need only PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor

from moerl.backend import parallel
from moerl.backend.attention import PackedAttention
from moerl.backend.moe import GroupedExperts, ReplayRouter
from moerl.models.architecture import Architecture


def build_model(arch: Architecture, dtype: torch.dtype, recompute: bool) -> HybridModel:
    """This rank's part of the model, with uninitialised weights."""
    model = HybridModel(
        _transformer_config(arch, dtype, recompute),
        _stack_spec(arch),
        vocab_size=arch.padded_vocab,
        max_sequence_length=arch.max_positions,
        hybrid_layer_pattern="*E" * arch.layers,
        share_embeddings_and_output_weights=arch.tied_embeddings,
        position_embedding_type="none",  # PackedAttention applies rope
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    )

    def finish_embedding(module: torch.nn.Module, inputs: Any, embedded: Tensor) -> Tensor:
        embedded = embedded * arch.embedding_scale
        # Recompute skips the backward pass of a layer whose input needs no gradient, so with frozen embeddings it
        # would silently train almost nothing.
        return embedded.requires_grad_() if torch.is_grad_enabled() else embedded

    model.embedding.register_forward_hook(finish_embedding)
    if model.config.expert_model_parallel_size == 1:
        for layer in model.decoder.layers[1::2]:
            # With several local experts the dispatcher re-sorts the tokens that arrive from other ranks, copying
            # them twice. None arrive here, and nothing else that it does at this size reads the count.
            layer.mlp.token_dispatcher.num_local_experts = 1
    return model.to(parallel.device())


def _transformer_config(arch: Architecture, dtype: torch.dtype, recompute: bool) -> TransformerConfig:
    every_layer = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return TransformerConfig(
        num_layers=2 * arch.layers,
        hidden_size=arch.hidden,
        num_attention_heads=arch.heads,
        num_query_groups=arch.kv_heads,
        kv_channels=arch.head_dim,
        softmax_scale=arch.attention_scale,
        qk_layernorm=arch.qk_norm is not None,
        normalization="RMSNorm",
        layernorm_epsilon=arch.norm_eps,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        num_moe_experts=arch.experts,
        moe_ffn_hidden_size=arch.expert_hidden,
        moe_router_topk=arch.top_k,
        moe_router_pre_softmax=True,  # ReplayRouter decides; Megatron's check refuses False with top-1 routing
        moe_router_dtype="fp32",
        moe_router_load_balancing_type="none",
        moe_token_dispatcher_type="alltoall",
        expert_model_parallel_size=parallel_state.get_expert_model_parallel_world_size(),
        expert_tensor_parallel_size=1,
        params_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        transformer_impl="local",
        perform_initialization=False,
        use_cpu_initialization=parallel.device().type == "cpu",
        calculate_per_token_loss=True,  # sums over micro-batches and ranks; the losses bring their own denominators
        **(every_layer if recompute else {}),
    )


def _stack_spec(arch: Architecture) -> ModuleSpec:
    def qk_norm(heads: int) -> Any:
        return {"each head": _RMSNorm, "all heads": partial(_RMSNormOverHeads, heads), None: IdentityOp}[arch.qk_norm]

    attention = ModuleSpec(
        SelfAttention,
        params={"attn_mask_type": AttnMaskType.causal},
        submodules=SelfAttentionSubmodules(
            linear_qkv=ColumnParallelLinear,
            core_attention=PackedAttention,
            linear_proj=RowParallelLinear,
            q_layernorm=qk_norm(arch.heads),
            k_layernorm=qk_norm(arch.kv_heads),
        ),
    )
    router = partial(ReplayRouter, normalise_gates=arch.normalise_gates)
    moe = partial(MoELayer, submodules=MoESubmodules(experts=GroupedExperts, router=router))
    add = _residual_add(arch.residual_scale)

    def layer(**submodules: Any) -> ModuleSpec:
        return ModuleSpec(TransformerLayer, submodules=TransformerLayerSubmodules(**submodules))

    return ModuleSpec(
        HybridStack,
        submodules=HybridStackSubmodules(
            attention_layer=layer(input_layernorm=_RMSNorm, self_attention=attention, self_attn_bda=add),
            moe_layer=layer(pre_mlp_layernorm=_RMSNorm, mlp=moe, mlp_bda=add),
            final_norm=_RMSNorm,
        ),
    )


class _RMSNorm(torch.nn.RMSNorm):
    returns_residual = False

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)


class _RMSNormOverHeads(_RMSNorm):
    """Megatron hands it [..., heads, head_dim], and gives the size of one head."""

    def __init__(self, heads: int, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(config, heads * hidden_size, eps)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(-2)).view(x.shape)


def _residual_add(scale: float) -> Callable[..., Any]:
    """In the shape of Megatron's bias-dropout-add factory. There is neither bias nor dropout."""

    def add(output_and_bias: tuple[Tensor, None], residual: Tensor, dropout: float) -> Tensor:
        return residual.add(output_and_bias[0], alpha=scale)

    return lambda training, fused: add
