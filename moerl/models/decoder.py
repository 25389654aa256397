"""Every weight of a decoder: its name in the trainer, its Hugging Face tensors, and how ranks divide it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from moerl.models.architecture import Architecture, Latent
from moerl.models.weight_map import (
    SELECTION_BIAS,
    Interleaved,
    PaddedVocabulary,
    PerExpert,
    Same,
    Shape,
    TensorLayout,
    Weight,
    weight,
)

EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"


@dataclass(frozen=True)
class MoeNames:
    """A family's names within one layer. The first of each is transformers' own."""

    router: tuple[str, ...]
    gate_up: tuple[str | tuple[str, ...], ...]
    """A fused tensor's name, or per-expert templates."""
    down: tuple[str | tuple[str, ...], ...]
    for_vllm: int = 0
    """Which of each vLLM's loader takes. Where there are fewer, the last."""


def decoder_weights(arch: Architecture, moe: MoeNames | None) -> list[Weight]:
    vocabulary, padded = (arch.vocab, arch.hidden), (arch.padded_vocab, arch.hidden)

    def vocabulary_matrix(*names: str) -> PaddedVocabulary:
        return PaddedVocabulary(names, vocabulary, arch.padded_vocab)

    embedding, head = "model.embed_tokens.weight", "lm_head.weight"
    with_copy = [vocabulary_matrix(embedding, head)] if arch.tied_embeddings else []
    weights = [weight(EMBEDDING, padded, vocabulary_matrix(embedding), *with_copy, split="rows")]
    for layer in range(arch.layers):
        weights += (replace(entry, layer=layer) for entry in _layer(arch, moe, layer))
    weights.append(weight("decoder.final_norm.weight", (arch.hidden,), "model.norm.weight"))
    if not arch.tied_embeddings:
        weights.append(weight(HEAD, padded, vocabulary_matrix(head), split="rows"))
    return weights


def _layer(arch: Architecture, moe: MoeNames | None, layer: int) -> Iterator[Weight]:
    # Megatron's hybrid stack counts the attention and the MLP as a layer each.
    first, second, theirs = f"decoder.layers.{2 * layer}.", f"decoder.layers.{2 * layer + 1}.", f"model.layers.{layer}."
    yield weight(f"{first}input_layernorm.weight", (arch.hidden,), f"{theirs}input_layernorm.weight")
    names = f"{first}self_attention.", f"{theirs}self_attn."
    yield from _latent_attention(arch, arch.latent, *names) if arch.latent else _attention(arch, *names)
    yield weight(f"{second}pre_mlp_layernorm.weight", (arch.hidden,), f"{theirs}post_attention_layernorm.weight")
    if moe is None or layer < arch.dense_layers:
        yield from _mlp(arch.hidden, arch.dense_hidden, f"{second}mlp.", f"{theirs}mlp.")
    else:
        yield from _moe(arch, moe, f"{second}mlp.", theirs)


def _attention(arch: Architecture, ours: str, theirs: str) -> Iterator[Weight]:
    queries, keys = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
    for kind, columns in (("weight", (arch.hidden,)), ("bias", ()))[: 1 + arch.qkv_bias]:
        parts: dict[str, Shape] = {
            f"{theirs}{part}_proj.{kind}": (rows, *columns) for part, rows in (("q", queries), ("k", keys), ("v", keys))
        }
        shape = (queries + 2 * keys, *columns)
        yield weight(f"{ours}linear_qkv.{kind}", shape, Interleaved(parts, arch.kv_heads), split="rows")
    yield weight(f"{ours}linear_proj.weight", (arch.hidden, queries), f"{theirs}o_proj.weight", split="columns")
    for part, rows in (("q", queries), ("k", keys)) if arch.qk_norm else ():
        width = rows if arch.qk_norm == "all heads" else arch.head_dim
        yield weight(f"{ours}{part}_layernorm.weight", (width,), f"{theirs}{part}_norm.weight")


def _latent_attention(arch: Architecture, latent: Latent, ours: str, theirs: str) -> Iterator[Weight]:
    query_rank, rank, values = latent.query_rank, latent.key_value_rank, arch.heads * latent.value_dim
    if query_rank:
        yield weight(f"{ours}q_down.weight", (query_rank, arch.hidden), f"{theirs}q_a_proj.weight")
        yield weight(f"{ours}q_norm.weight", (query_rank,), f"{theirs}q_a_layernorm.weight")
    shape = (arch.heads * arch.head_dim, query_rank or arch.hidden)
    yield weight(f"{ours}q_up.weight", shape, f"{theirs}{'q_b' if query_rank else 'q'}_proj.weight", split="rows")
    yield weight(f"{ours}kv_down.weight", (rank + arch.rope_dim, arch.hidden), f"{theirs}kv_a_proj_with_mqa.weight")
    yield weight(f"{ours}kv_norm.weight", (rank,), f"{theirs}kv_a_layernorm.weight")
    shape = (arch.heads * (arch.head_dim - arch.rope_dim) + values, rank)
    yield weight(f"{ours}kv_up.weight", shape, f"{theirs}kv_b_proj.weight", split="rows")
    yield weight(f"{ours}linear_proj.weight", (arch.hidden, values), f"{theirs}o_proj.weight", split="columns")


def _mlp(hidden: int, width: int, ours: str, theirs: str) -> Iterator[Weight]:
    parts: dict[str, Shape] = {f"{theirs}{part}_proj.weight": (width, hidden) for part in ("gate", "up")}
    yield weight(f"{ours}gate_up.weight", (2 * width, hidden), Interleaved(parts, width), split="rows")
    yield weight(f"{ours}down.weight", (hidden, width), f"{theirs}down_proj.weight", split="columns")


def _moe(arch: Architecture, names: MoeNames, ours: str, theirs: str) -> Iterator[Weight]:
    for name, shape, options in (
        ("router.weight", (arch.experts, arch.hidden), names.router),
        ("experts.gate_up_proj", (arch.experts, 2 * arch.expert_hidden, arch.hidden), names.gate_up),
        ("experts.down_proj", (arch.experts, arch.hidden, arch.expert_hidden), names.down),
    ):
        spellings: list[TensorLayout] = [
            Same(theirs + option, shape)
            if isinstance(option, str)
            else PerExpert(tuple(theirs + template for template in option), shape)
            for option in options
        ]
        served = min(names.for_vllm, len(options) - 1)
        yield weight(ours + name, shape, *spellings, for_vllm=served, split="experts" if len(shape) == 3 else None)
    if arch.gating.sigmoid:
        yield weight(f"{ours}router.{SELECTION_BIAS}", (arch.experts,), f"{theirs}mlp.gate.e_score_correction_bias")
    if arch.shared_hidden:
        yield from _mlp(arch.hidden, arch.shared_hidden, f"{ours}shared_experts.", f"{theirs}mlp.shared_experts.")
