"""The list of a decoder's weights: each one's Megatron name, its Hugging Face tensors, and how ranks divide it."""

from collections.abc import Iterator
from dataclasses import replace

from moerl.models.architecture import Architecture
from moerl.models.blocks.base import Names, Site
from moerl.models.tensor_layouts import PaddedVocabulary, Renamed
from moerl.models.weight_map import Role, Weight, weight

EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
"""Megatron's names for the embedding and the output head."""


def decoder_weights(arch: Architecture, names: Names) -> list[Weight]:
    """Every weight of the model, from the embedding to the head."""
    vocabulary, padded = (arch.vocab, arch.hidden), (arch.padded_vocab, arch.hidden)
    norm_role = Role.BIAS if arch.centred_norms else Role.SCALE

    def vocabulary_matrix(*tensors: str) -> PaddedVocabulary:
        return PaddedVocabulary(tensors, vocabulary, arch.padded_vocab)

    embedding, head = vocabulary_matrix(names.embedding), "lm_head.weight"
    tied_layouts = [vocabulary_matrix(names.embedding, head)] if arch.tied_embeddings else []
    weights = [weight(EMBEDDING, Role.VOCABULARY, padded, embedding, *tied_layouts, split="rows")]
    for layer in range(arch.layers):
        weights += _layer_weights(arch, names, norm_role, layer)
    weights.append(weight("decoder.final_norm.weight", norm_role, (arch.hidden,), names.final_norm))
    if not arch.tied_embeddings:
        weights.append(weight(HEAD, Role.VOCABULARY, padded, vocabulary_matrix(head), split="rows"))
    return weights if names.root == Names.root else [_with_root(entry, names.root) for entry in weights]


def _layer_weights(arch: Architecture, names: Names, norm_role: Role, layer: int) -> Iterator[Weight]:
    hf = f"model.layers.{layer}."
    for number, norm in zip(arch.blocks_in(range(layer, layer + 1)), names.norms, strict=True):
        block, megatron = arch.blocks[number], f"decoder.layers.{number}."
        entries = [weight(f"{megatron}{block.norm_name}.weight", norm_role, (arch.hidden,), f"{hf}{norm}weight")]
        entries += block.weights(Site(f"{megatron}{block.module_name}.", hf, names, arch.hidden, norm_role))
        yield from (replace(entry, layer=layer, block=number) for entry in entries)


def _with_root(entry: Weight, root: str) -> Weight:
    """The weight as a family has it whose files begin their names with `root`. transformers' own names load too."""
    renamed = [Renamed(layout, root) for layout in (entry.in_memory, *entry.alternatives)]
    served = Renamed(entry.for_vllm, root)
    return replace(entry, for_vllm=served, stored=served, alternatives=(*entry.alternatives, *renamed))
