"""Builds this rank's part of a Megatron `HybridModel` from a model's architecture."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.moe.moe_layer import MoESubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor

from moerl.backend import cpu_support, parallel
from moerl.backend.attention import LatentAttention, PackedAttention, rotate
from moerl.backend.layers import GatedMlp, RMSNorm, RMSNormOverHeads, SharedExpert
from moerl.backend.moe import GroupedExperts, OrderedMoELayer, ReplayRouter
from moerl.backend.packed import Packed
from moerl.models.architecture import Architecture
from moerl.models.spec import ModelSpec
from moerl.runtime import vendors


@dataclass(frozen=True)
class Kernels:
    """The layers that differ between the two back ends, `torch` and `te` (Transformer Engine).

    Linear layers, the router and the output head are the same under both.
    """

    norm: Callable[..., torch.nn.Module]
    attention: Callable[..., torch.nn.Module]
    experts: Callable[..., torch.nn.Module]


def build_model(spec: ModelSpec, dtype: torch.dtype, recompute: bool, backend: str) -> HybridModel:
    """Build this rank's pipeline stage of the model, with uninitialised weights."""
    arch, layout, stage = spec.arch, parallel.layout(), parallel.stage()
    stages = [layout.stage_layers(number, arch.layers) for number in range(layout.pipeline)]
    with cpu_support.staying_on_cpu():
        model = HybridModel(
            _transformer_config(arch, dtype, recompute, backend),
            _stack_spec(arch, kernels_of(backend)),
            vocab_size=arch.padded_vocab,
            max_sequence_length=arch.max_positions,
            hybrid_layer_pattern="|".join(_layer_pattern(arch, layers) for layers in stages),
            pre_process=stage == 0,
            post_process=parallel.is_last_stage(),
            share_embeddings_and_output_weights=arch.tied_embeddings,
            position_embedding_type="none",  # the attention applies rope
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
        )

    if model.pre_process:
        model.embedding.register_forward_hook(partial(_finish_embedding, spec), with_kwargs=True)
    if model.post_process:
        # The chunked head takes its place. It is still called, because that waits for its weights to be gathered.
        model.output_layer.forward = lambda: None
    for number, layer in zip(stages[stage], model.decoder.layers[1::2], strict=True):
        layer.register_forward_hook(partial(_record_output, number), with_kwargs=True)
    return model.to(parallel.device())


def kernels_of(backend: str) -> Kernels:
    """The layers of the back end that `model.backend` names."""
    if backend == "torch":
        return Kernels(RMSNorm, PackedAttention, GroupedExperts)
    if not vendors.is_loaded():
        raise RuntimeError("The te back end needs moerl.runtime.vendors.load() before moerl.backend is imported.")
    provider = TESpecProvider()
    return Kernels(
        provider.layer_norm(rms_norm=True),
        partial(_AttentionWithRope, provider.core_attention()),
        provider.grouped_mlp_modules(moe_use_grouped_gemm=True),
    )


class _AttentionWithRope(torch.nn.Module):
    """Transformer Engine's core attention, after moerl's rope."""

    def __init__(self, core: Callable[..., torch.nn.Module], **options: Any) -> None:
        super().__init__()
        self.core = core(**options)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: None, *, packed_seq_params: Packed, **options: Any
    ) -> Tensor:
        rotated = (rotate(heads, packed_seq_params) for heads in (query, key))
        return self.core(*rotated, value.contiguous(), mask, packed_seq_params=packed_seq_params, **options)


def _layer_pattern(arch: Architecture, layers: range) -> str:
    """One stage's layers as `HybridModel` spells them: * is attention, - a dense MLP, and E an MoE."""
    return "".join("*-" if layer < arch.dense_layers else "*E" for layer in layers)


def _finish_embedding(spec: ModelSpec, module: Any, args: Any, kwargs: dict[str, Any], embedded: Tensor) -> Tensor:
    """A forward hook that scales the embeddings, and decides which of them get a gradient."""
    embedded = embedded * spec.arch.embedding_scale
    if not torch.is_grad_enabled():
        return embedded
    if (padding := spec.config.pad_token_id) is not None:
        # As in transformers, the pad token gets no gradient. Its row is zero, where the first norm is very steep.
        padding = padding + spec.arch.vocab if padding < 0 else padding
        group = parallel.tensor_group()
        tokens = kwargs["input_ids"].flatten().chunk(group.size())[group.rank()]
        embedded = torch.where(tokens[:, None, None] == padding, embedded.detach(), embedded)
    # Recompute skips the backward pass of a layer whose input needs no gradient, so with frozen embeddings it
    # would silently train almost nothing.
    return embedded.requires_grad_()


def _record_output(layer: int, module: Any, args: Any, kwargs: dict[str, Any], output: tuple[Tensor, Any]) -> None:
    """A forward hook that records a layer's output in `Packed.layer_outputs`, if those were asked for."""
    packed = kwargs["packed_seq_params"]
    if packed.layer_outputs is not None:
        packed.layer_outputs[:, layer] = packed.all_tokens(output[0])


def _transformer_config(arch: Architecture, dtype: torch.dtype, recompute: bool, backend: str) -> TransformerConfig:
    layout = parallel.layout()
    options: dict[str, Any] = {}
    if recompute:
        options |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    if arch.experts:
        options |= {
            "num_moe_experts": arch.experts,
            "moe_ffn_hidden_size": arch.expert_hidden,
            "moe_shared_expert_intermediate_size": arch.shared_hidden or None,
            "moe_grouped_gemm": backend == "te",
            "moe_router_topk": arch.top_k,
            "moe_router_pre_softmax": True,  # ReplayRouter decides; Megatron's check refuses False with top-1 routing
            "moe_router_dtype": "fp32",
            "moe_router_load_balancing_type": "none",
        }
    return TransformerConfig(
        num_layers=2 * arch.layers,  # attention and the MLP or MoE are a layer each
        hidden_size=arch.hidden,
        num_attention_heads=arch.heads,
        num_query_groups=arch.kv_heads,
        kv_channels=arch.head_dim,
        softmax_scale=arch.attention_scale,
        qk_layernorm=arch.qk_norm is not None,
        normalization="RMSNorm",
        layernorm_epsilon=arch.norm_eps,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        add_qkv_bias=arch.qkv_bias,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        moe_token_dispatcher_type="alltoall",  # unused, but the default refuses variable lengths
        expert_model_parallel_size=layout.expert,
        expert_tensor_parallel_size=1,
        tensor_model_parallel_size=layout.tensor,
        sequence_parallel=layout.tensor > 1,
        pipeline_model_parallel_size=layout.pipeline,
        pipeline_dtype=dtype,
        variable_seq_lengths=True,
        params_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        transformer_impl="transformer_engine" if backend == "te" else "local",
        perform_initialization=False,
        use_cpu_initialization=parallel.device().type == "cpu",
        calculate_per_token_loss=True,  # sums over micro-batches and ranks; the losses bring their own denominators
        **options,
    )


def _stack_spec(arch: Architecture, kernels: Kernels) -> ModuleSpec:
    def layer(**submodules: Any) -> ModuleSpec:
        return ModuleSpec(TransformerLayer, submodules=TransformerLayerSubmodules(**submodules))

    router, shared = partial(ReplayRouter, arch), partial(SharedExpert, arch.shared_hidden)
    moe = partial(OrderedMoELayer, submodules=MoESubmodules(kernels.experts, shared, router))
    norm, add = kernels.norm, _residual_add(arch.residual_scale)
    return ModuleSpec(
        HybridStack,
        submodules=HybridStackSubmodules(
            attention_layer=layer(input_layernorm=norm, self_attention=_attention(arch, kernels), self_attn_bda=add),
            mlp_layer=layer(pre_mlp_layernorm=norm, mlp=partial(GatedMlp, arch.dense_hidden), mlp_bda=add),
            moe_layer=layer(pre_mlp_layernorm=norm, mlp=moe, mlp_bda=add),
            final_norm=norm,
        ),
    )


def _attention(arch: Architecture, kernels: Kernels) -> ModuleSpec:
    def qk_norm(heads: int) -> Any:
        by_span = {"each head": kernels.norm, "all heads": partial(RMSNormOverHeads, heads), None: IdentityOp}
        return by_span[arch.qk_norm]

    if arch.latent:
        return ModuleSpec(LatentAttention, params={"arch": arch, "core": kernels.attention})
    return ModuleSpec(
        SelfAttention,
        params={"attn_mask_type": AttnMaskType.causal},
        submodules=SelfAttentionSubmodules(
            linear_qkv=ColumnParallelLinear,
            core_attention=kernels.attention,
            linear_proj=RowParallelLinear,
            q_layernorm=qk_norm(arch.heads),
            k_layernorm=qk_norm(arch.kv_heads),
        ),
    )


def _residual_add(scale: float) -> Callable[..., Any]:
    """A scaled residual addition, in the form of Megatron's bias-dropout-add factory, without bias or dropout."""

    def add(output_and_bias: tuple[Tensor, None], residual: Tensor, dropout: float) -> Tensor:
        return residual.add(output_and_bias[0], alpha=scale)

    return lambda training, fused: add
