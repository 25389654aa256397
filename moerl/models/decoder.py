"""The list of a decoder's weights: each one's Megatron name, its Hugging Face tensors, and how ranks divide it.

The helpers' `megatron` and `hf` arguments are the prefixes of the two sides' names.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from moerl.models.architecture import Architecture, Latent
from moerl.models.weight_map import SELECTION_BIAS, Interleaved, PaddedVocabulary, PerExpert, SameTensor, Weight, weight

EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
"""Megatron's names for the embedding and the output head."""


@dataclass(frozen=True)
class MoeNames:
    """A family's Hugging Face names for the router and experts, within one layer.

    Each field lists the options that checkpoints use, beginning with the name in transformers' own modules.
    """

    router: tuple[str, ...]
    gate_up: tuple[str | tuple[str, ...], ...]
    """Each option, here and in `down`, is one fused tensor's name or a tuple of per-expert templates."""
    down: tuple[str | tuple[str, ...], ...]
    for_vllm: int = 0
    """The index of the option that vLLM's loader takes. A field with fewer options gives its last."""


def decoder_weights(arch: Architecture, moe: MoeNames | None) -> list[Weight]:
    """Every weight of the model, from the embedding to the head. `moe` is None for a dense family."""
    vocabulary, padded = (arch.vocab, arch.hidden), (arch.padded_vocab, arch.hidden)

    def vocabulary_matrix(*names: str) -> PaddedVocabulary:
        return PaddedVocabulary(names, vocabulary, arch.padded_vocab)

    embedding, head = "model.embed_tokens.weight", "lm_head.weight"
    tied_layouts = [vocabulary_matrix(embedding, head)] if arch.tied_embeddings else []
    weights = [weight(EMBEDDING, padded, vocabulary_matrix(embedding), *tied_layouts, split="rows")]
    for layer in range(arch.layers):
        weights += (replace(entry, layer=layer) for entry in _layer(arch, moe, layer))
    weights.append(weight("decoder.final_norm.weight", (arch.hidden,), "model.norm.weight"))
    if not arch.tied_embeddings:
        weights.append(weight(HEAD, padded, vocabulary_matrix(head), split="rows"))
    return weights


def _layer(arch: Architecture, moe: MoeNames | None, layer: int) -> Iterator[Weight]:
    # Megatron's hybrid stack counts the attention and the MLP as a layer each.
    first, second, hf = f"decoder.layers.{2 * layer}.", f"decoder.layers.{2 * layer + 1}.", f"model.layers.{layer}."
    yield weight(f"{first}input_layernorm.weight", (arch.hidden,), f"{hf}input_layernorm.weight")
    prefixes = f"{first}self_attention.", f"{hf}self_attn."
    yield from _mla(arch, arch.latent, *prefixes) if arch.latent else _attention(arch, *prefixes)
    yield weight(f"{second}pre_mlp_layernorm.weight", (arch.hidden,), f"{hf}post_attention_layernorm.weight")
    if moe is None or layer < arch.dense_layers:
        yield from _mlp(arch.hidden, arch.dense_hidden, f"{second}mlp.", f"{hf}mlp.")
    else:
        yield from _moe(arch, moe, f"{second}mlp.", hf)


def _attention(arch: Architecture, megatron: str, hf: str) -> Iterator[Weight]:
    queries, keys = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
    rows = {"q": queries, "k": keys, "v": keys}

    def fused_qkv(kind: str, *columns: int) -> Weight:
        layout = Interleaved({f"{hf}{part}_proj.{kind}": (rows[part], *columns) for part in rows}, arch.kv_heads)
        return weight(f"{megatron}linear_qkv.{kind}", (queries + 2 * keys, *columns), layout, split="rows")

    yield fused_qkv("weight", arch.hidden)
    if arch.qkv_bias:
        yield fused_qkv("bias")
    yield weight(f"{megatron}linear_proj.weight", (arch.hidden, queries), f"{hf}o_proj.weight", split="columns")
    if arch.qk_norm:
        for part in ("q", "k"):
            width = rows[part] if arch.qk_norm == "all heads" else arch.head_dim
            yield weight(f"{megatron}{part}_layernorm.weight", (width,), f"{hf}{part}_norm.weight")


def _mla(arch: Architecture, latent: Latent, megatron: str, hf: str) -> Iterator[Weight]:
    query_rank, rank, values = latent.query_rank, latent.key_value_rank, arch.heads * latent.value_dim
    if query_rank:
        yield weight(f"{megatron}q_down.weight", (query_rank, arch.hidden), f"{hf}q_a_proj.weight")
        yield weight(f"{megatron}q_norm.weight", (query_rank,), f"{hf}q_a_layernorm.weight")
    shape = (arch.heads * arch.head_dim, query_rank or arch.hidden)
    yield weight(f"{megatron}q_up.weight", shape, f"{hf}{'q_b' if query_rank else 'q'}_proj.weight", split="rows")
    yield weight(f"{megatron}kv_down.weight", (rank + arch.rope_dim, arch.hidden), f"{hf}kv_a_proj_with_mqa.weight")
    yield weight(f"{megatron}kv_norm.weight", (rank,), f"{hf}kv_a_layernorm.weight")
    shape = (arch.heads * (arch.head_dim - arch.rope_dim) + values, rank)
    yield weight(f"{megatron}kv_up.weight", shape, f"{hf}kv_b_proj.weight", split="rows")
    yield weight(f"{megatron}linear_proj.weight", (arch.hidden, values), f"{hf}o_proj.weight", split="columns")


def _mlp(hidden: int, width: int, megatron: str, hf: str) -> Iterator[Weight]:
    layout = Interleaved({f"{hf}{part}_proj.weight": (width, hidden) for part in ("gate", "up")}, width)
    yield weight(f"{megatron}gate_up.weight", (2 * width, hidden), layout, split="rows")
    yield weight(f"{megatron}down.weight", (hidden, width), f"{hf}down_proj.weight", split="columns")


def _moe(arch: Architecture, names: MoeNames, megatron: str, hf: str) -> Iterator[Weight]:
    for name, shape, options in (
        ("router.weight", (arch.experts, arch.hidden), names.router),
        ("experts.gate_up_proj", (arch.experts, 2 * arch.expert_hidden, arch.hidden), names.gate_up),
        ("experts.down_proj", (arch.experts, arch.hidden, arch.expert_hidden), names.down),
    ):
        layouts = [
            SameTensor(hf + option, shape)
            if isinstance(option, str)
            else PerExpert(tuple(hf + template for template in option), shape)
            for option in options
        ]
        for_vllm = min(names.for_vllm, len(options) - 1)
        yield weight(megatron + name, shape, *layouts, for_vllm=for_vllm, split="experts" if len(shape) == 3 else None)
    if arch.gating.sigmoid:
        yield weight(f"{megatron}router.{SELECTION_BIAS}", (arch.experts,), f"{hf}mlp.gate.e_score_correction_bias")
    if arch.shared_hidden:
        yield from _mlp(arch.hidden, arch.shared_hidden, f"{megatron}shared_experts.", f"{hf}mlp.shared_experts.")
