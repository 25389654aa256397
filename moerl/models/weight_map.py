"""One map per family between the trainer's parameters and Hugging Face's tensors.

Import, export, conversion and live sync all read it.
"""

import fnmatch
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from moerl.errors import InputError
from moerl.models.architecture import Architecture
from moerl.models.spellings import InterleavedQkv, PaddedVocabulary, PerExpert, Same, Shape, Spelling


@dataclass(frozen=True)
class Weight:
    name: str
    """In the Megatron model."""
    shape: Shape
    """Over all ranks."""
    in_memory: Spelling
    """As transformers' modules name it."""
    for_vllm: Spelling
    """As vLLM's loader takes it."""
    stored: Spelling
    """As the model's own files name it."""
    alternatives: tuple[Spelling, ...]
    by_expert: bool
    """Whether the first axis counts experts, and so is divided among the expert-parallel ranks."""


def weight(
    name: str, shape: Shape, in_memory: Spelling | str, *others: Spelling, for_vllm: int = 0, by_expert: bool = False
) -> Weight:
    spelling = Same(in_memory, shape) if isinstance(in_memory, str) else in_memory
    served = (spelling, *others)[for_vllm]  # also how a model without files is exported
    return Weight(name, shape, spelling, served, served, others, by_expert)


@dataclass(frozen=True)
class MoeNames:
    """A family's names within one layer. The first of each is transformers' own."""

    router: tuple[str, ...]
    gate_up: tuple[str | tuple[str, ...], ...]
    """A fused tensor's name, or per-expert templates."""
    down: tuple[str | tuple[str, ...], ...]
    for_vllm: int = 0
    """Which of each vLLM's loader takes."""


def decoder_weights(arch: Architecture, moe: MoeNames) -> list[Weight]:
    vocabulary, padded = (arch.vocab, arch.hidden), (arch.padded_vocab, arch.hidden)

    def vocabulary_matrix(*names: str) -> PaddedVocabulary:
        return PaddedVocabulary(names, vocabulary, arch.padded_vocab)

    embedding, head = "model.embed_tokens.weight", "lm_head.weight"
    with_copy = [vocabulary_matrix(embedding, head)] if arch.tied_embeddings else []
    weights = [weight("embedding.word_embeddings.weight", padded, vocabulary_matrix(embedding), *with_copy)]
    for layer in range(arch.layers):
        # Megatron's hybrid stack counts attention and MoE as a layer each.
        weights += _attention_weights(arch, f"decoder.layers.{2 * layer}.", f"model.layers.{layer}.")
        weights += _moe_weights(arch, moe, f"decoder.layers.{2 * layer + 1}.", f"model.layers.{layer}.")
    weights.append(weight("decoder.final_norm.weight", (arch.hidden,), "model.norm.weight"))
    if not arch.tied_embeddings:
        weights.append(weight("output_layer.weight", padded, vocabulary_matrix(head)))
    return weights


def _attention_weights(arch: Architecture, ours: str, theirs: str) -> Iterator[Weight]:
    queries, keys = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
    qkv: dict[str, Shape] = {
        f"{theirs}self_attn.{part}_proj.weight": (rows, arch.hidden)
        for part, rows in (("q", queries), ("k", keys), ("v", keys))
    }
    yield weight(f"{ours}input_layernorm.weight", (arch.hidden,), f"{theirs}input_layernorm.weight")
    ours, theirs = f"{ours}self_attention.", f"{theirs}self_attn."
    yield weight(f"{ours}linear_qkv.weight", (queries + 2 * keys, arch.hidden), InterleavedQkv(qkv, arch.kv_heads))
    yield weight(f"{ours}linear_proj.weight", (arch.hidden, queries), f"{theirs}o_proj.weight")
    for part, rows in (("q", queries), ("k", keys)) if arch.qk_norm else ():
        width = rows if arch.qk_norm == "all heads" else arch.head_dim
        yield weight(f"{ours}{part}_layernorm.weight", (width,), f"{theirs}{part}_norm.weight")


def _moe_weights(arch: Architecture, names: MoeNames, ours: str, theirs: str) -> Iterator[Weight]:
    yield weight(f"{ours}pre_mlp_layernorm.weight", (arch.hidden,), f"{theirs}post_attention_layernorm.weight")
    for name, shape, options in (
        ("router.weight", (arch.experts, arch.hidden), names.router),
        ("experts.gate_up_proj", (arch.experts, 2 * arch.expert_hidden, arch.hidden), names.gate_up),
        ("experts.down_proj", (arch.experts, arch.hidden, arch.expert_hidden), names.down),
    ):
        spellings: list[Spelling] = [
            Same(theirs + option, shape)
            if isinstance(option, str)
            else PerExpert(tuple(theirs + template for template in option), shape)
            for option in options
        ]
        yield weight(
            f"{ours}mlp.{name}", shape, *spellings, for_vllm=names.for_vllm, by_expert=name.startswith("experts")
        )


def match_stored(weights: list[Weight], found: Mapping[str, Shape], origin: str) -> list[Weight]:
    """Set each weight's `stored` to the spelling in `found`. A missing, misshapen or unused tensor is an error."""
    matched, unused = [], dict(found)
    for entry in weights:
        spelling = max((entry.in_memory, *entry.alternatives), key=lambda s: sum(name in found for name in s.shapes))
        for name, shape in spelling.shapes.items():
            if name not in unused:
                raise InputError(f"{origin}: the tensor {name} is missing.")
            if (actual := unused.pop(name)) != shape:
                raise InputError(f"{origin}: {name} has shape {actual}, but config.json implies {shape}.")
        matched.append(replace(entry, stored=spelling))
    if unused:
        raise InputError(f"{origin}: {len(unused)} tensors belong to no part of this model, such as {min(unused)}.")
    return matched


def select(weights: list[Weight], patterns: Iterable[str]) -> set[str]:
    """Megatron names of the weights whose transformers names match."""
    names = [name for entry in weights for name in entry.in_memory.shapes]
    matches: set[str] = set()
    for pattern in patterns:
        if not (found := fnmatch.filter(names, pattern)):
            examples = ", ".join(name for name in names if ".layers." not in name or ".layers.0." in name)
            raise InputError(f"model.freeze: '{pattern}' matches no parameter. Names look like: {examples}.")
        matches.update(found)
    chosen = [entry for entry in weights if matches & entry.in_memory.shapes.keys()]
    for entry in chosen:
        if not matches.issuperset(entry.in_memory.shapes):
            raise InputError(f"model.freeze: {', '.join(entry.in_memory.shapes)} are one matrix. Freeze all or none.")
    return {entry.name for entry in chosen}


def in_chunks(groups: Iterable[dict[str, Tensor]], max_bytes: float) -> Iterator[dict[str, Tensor]]:
    """Merge tensors into chunks of at most `max_bytes`. A larger tensor travels alone."""
    chunk: dict[str, Tensor] = {}
    size = 0
    for group in groups:
        for name, tensor in group.items():
            if chunk and size + tensor.nbytes > max_bytes:
                yield chunk
                chunk, size = {}, 0
            chunk[name] = tensor
            size += tensor.nbytes
    if chunk:
        yield chunk
