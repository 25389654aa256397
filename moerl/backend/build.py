"""Builds this rank's part of a Megatron `HybridModel` from a model's blocks. Each block is one of Megatron's layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_layer_allocation import PipelineSplit
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor
from torch.nn.utils import parametrize

from moerl.backend import cpu_support, parallel
from moerl.backend.attention import Attention, LatentAttention, PackedAttention, rotate
from moerl.backend.layers import CentredRMSNorm, Kernels, Mlp, Place, RMSNorm
from moerl.backend.moe.experts import GroupedExperts
from moerl.backend.moe.layer import Moe
from moerl.backend.packed import Packed
from moerl.backend.recompute import OffloadedInputs, recomputed
from moerl.backend.recurrent import DeltaNet, Mamba
from moerl.models import blocks
from moerl.models.architecture import Architecture
from moerl.runtime import vendors

MODULES: dict[type[blocks.Block], Callable[[Any, Place], torch.nn.Module]] = {
    blocks.Attention: Attention,
    blocks.LatentAttention: LatentAttention,
    blocks.DeltaNet: DeltaNet,
    blocks.Mamba: Mamba,
    blocks.Mlp: Mlp,
    blocks.Moe: Moe,
}
"""The module of each kind of block. It is made from the block and its place, and called with its input and `Packed`."""


def build_model(
    arch: Architecture, dtype: torch.dtype, backend: str, recomputed_share: float, offloaded: OffloadedInputs | None
) -> HybridModel:
    """Build this rank's pipeline stage of the model, with uninitialised weights.

    The `recomputed_share` of its blocks are recomputed, and keep their inputs in `offloaded` if that is given.
    """
    layout, kernels = parallel.layout(), kernels_of(backend, arch)
    config = _transformer_config(arch, dtype, backend)
    layer_config = TransformerConfig.from_config(config)
    chosen = arch.recomputed_blocks(layout.stage_layers(parallel.stage(), arch.layers), recomputed_share)
    shared = {"arch": arch, "kernels": kernels, "recomputed_blocks": chosen, "offloaded": offloaded}
    layer_config.layer_type = type("Layer", (_ResidualBlock,), shared)
    stack: list[Any] = []
    for stage in range(layout.pipeline):
        stack += [PipelineSplit, *(layer_config for _ in arch.blocks_in(layout.stage_layers(stage, arch.layers)))]
    with cpu_support.staying_on_cpu():
        model = HybridModel(
            config,
            ModuleSpec(HybridStack, submodules=HybridStackSubmodules(final_norm=kernels.norm)),
            vocab_size=arch.padded_vocab,
            max_sequence_length=arch.max_positions,
            hybrid_layer_config_list=stack[1:],
            pre_process=parallel.stage() == 0,
            post_process=parallel.is_last_stage(),
            share_embeddings_and_output_weights=arch.tied_embeddings,
            position_embedding_type="none",  # the attention applies rope
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
        )

    if model.pre_process:
        model.embedding.register_forward_hook(partial(_finish_embedding, arch), with_kwargs=True)
    if model.post_process:
        # The chunked head takes its place. It is still called, because that waits for its weights to be gathered.
        model.output_layer.forward = lambda: None
    return model.to(parallel.device())


def kernels_of(backend: str, arch: Architecture) -> Kernels:
    """The layers of the back end that `model.backend` names."""
    if backend == "torch":
        norm = CentredRMSNorm if arch.centred_norms else RMSNorm
        return Kernels(norm, lambda place, scale, window: PackedAttention(scale, window), GroupedExperts)
    if not vendors.is_loaded():
        raise RuntimeError("The te back end needs moerl.runtime.vendors.load() before moerl.backend is imported.")
    assert arch.beyond_transformer_engine is None, "such a model is refused at start-up"
    provider = TESpecProvider()
    grouped = provider.grouped_mlp_modules(moe_use_grouped_gemm=True)

    def experts(block: blocks.Moe, place: Place) -> torch.nn.Module:
        count = block.experts // parallel.expert_group().size()
        return grouped(count, place.config, pg_collection=place.process_groups)

    return Kernels(provider.layer_norm(rms_norm=True), partial(_AttentionWithRope, provider.core_attention()), experts)


class _ResidualBlock(MegatronModule):
    """A block with its norm and its residual connection, as one of `HybridModel`'s custom layers.

    Megatron builds it from a config and a number alone, so each model has a subclass that sets the fields below.
    """

    arch: Architecture
    kernels: Kernels
    recomputed_blocks: set[int]
    offloaded: OffloadedInputs | None

    def __init__(self, config: Any, pg_collection: Any, layer_number: int, **_: Any) -> None:
        super().__init__(config)
        self.layer_number, self.tp_group = layer_number, pg_collection.tp
        self._block, self._layer = self.arch.blocks[layer_number - 1], self.arch.layer_of(layer_number - 1)
        place = Place(self.arch, self._layer, layer_number, config, pg_collection, self.kernels)
        self.add_module(self._block.norm_name, place.norm(self.arch.hidden))
        self.add_module(self._block.module_name, MODULES[type(self._block)](self._block, place))

    def forward(self, hidden: Tensor, *, packed_seq_params: Packed, **_: Any) -> Tensor:
        packed = packed_seq_params
        if self.layer_number - 1 in self.recomputed_blocks and torch.is_grad_enabled():
            change = recomputed(self._change, hidden, packed, self.offloaded)
        else:
            change = self._change(hidden, packed)
        output = hidden.add(change, alpha=self.arch.residual_scale)
        if packed.layer_outputs is not None:  # a layer's last block has the last word
            packed.layer_outputs[:, self._layer] = packed.all_tokens(output)
        return output

    def _change(self, hidden: Tensor, packed: Packed) -> Tensor:
        norm, module = self.children()
        with parametrize.cached():  # or each look at a matrix merges it with its adapter again
            return module(norm(hidden), packed)


class _AttentionWithRope(torch.nn.Module):
    """Transformer Engine's core attention, after moerl's rope."""

    def __init__(self, core: Callable[..., torch.nn.Module], place: Place, scale: float | None, window: Any) -> None:
        super().__init__()
        self.core = core(
            config=place.config,
            layer_number=place.layer_number,
            attn_mask_type=AttnMaskType.causal,
            attention_type="self",
            softmax_scale=scale,
            pg_collection=place.process_groups,
        )

    def forward(self, query: Tensor, key: Tensor, value: Tensor, packed: Packed, sinks: None = None) -> Tensor:
        inputs = rotate(query, packed), rotate(key, packed), value.contiguous()
        return self.core(*inputs, None, attn_mask_type=AttnMaskType.causal, packed_seq_params=packed).view(query.shape)


def _finish_embedding(arch: Architecture, module: Any, args: Any, kwargs: dict[str, Any], embedded: Tensor) -> Tensor:
    """A forward hook that scales the embeddings, and decides which of them get a gradient."""
    embedded = embedded * arch.embedding_scale
    if not torch.is_grad_enabled():
        return embedded
    if arch.padding_token is not None:
        # As in transformers, the pad token gets no gradient. Its row is zero, where the first norm is very steep.
        group = parallel.tensor_group()
        tokens = kwargs["input_ids"].flatten().chunk(group.size())[group.rank()]
        embedded = torch.where(tokens[:, None, None] == arch.padding_token, embedded.detach(), embedded)
    # Recompute skips the backward pass of a layer whose input needs no gradient, so with frozen embeddings it
    # would silently train almost nothing.
    return embedded.requires_grad_()


def _transformer_config(arch: Architecture, dtype: torch.dtype, backend: str) -> TransformerConfig:
    layout = parallel.layout()
    options: dict[str, Any] = {}
    # Of the blocks' sizes, only Transformer Engine's layers read these.
    if moe := arch.moe:
        options |= {"num_moe_experts": moe.experts, "moe_ffn_hidden_size": moe.width, "moe_router_topk": moe.top_k}
        options |= {"moe_grouped_gemm": backend == "te", "moe_router_pre_softmax": True}  # its check of top-1 needs it
    heads, kv_heads, head_dim = layout.tensor, layout.tensor, 1
    for attention in arch.attentions:
        heads, head_dim = attention.heads // layout.context, attention.head_dim
        kv_heads = (
            max(layout.tensor, attention.kv_heads // layout.context)
            if isinstance(attention, blocks.Attention)
            else heads
        )
    return TransformerConfig(
        num_layers=len(arch.blocks),
        hidden_size=arch.hidden,
        num_attention_heads=heads,
        num_query_groups=kv_heads,
        kv_channels=head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=arch.norm_eps,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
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
