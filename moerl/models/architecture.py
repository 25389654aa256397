"""A decoder's architecture: its blocks in order, and the few settings that hold for all of them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from moerl.errors import InputError
from moerl.models.blocks import Attention, Block, LatentAttention, Mlp, Moe, require_feature

_ROPE_TYPES = ("default", "linear", "yarn", "llama3")
"""The RoPE types with fixed frequencies. Those of `dynamic` and `longrope` change with the length of the input."""


@dataclass(frozen=True)
class Architecture:
    """A decoder, in the same terms for every model family. Its fields are hashed into stored runs."""

    stack: tuple[tuple[Block, ...], ...]
    """The blocks of each layer, as Hugging Face counts layers. All MoE blocks route alike."""
    hidden: int
    vocab: int
    max_positions: int
    norm_eps: float
    tied_embeddings: bool
    padding_token: int | None = None
    """The token whose embedding gets no gradient from being looked up."""
    centred_norms: bool = False
    """Whether the norms of the residual stream, queries and keys multiply by 1 + weight."""
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    @classmethod
    def from_config(cls, config: Any, stack: Iterable[Iterable[Block]], **specifics: Any) -> Self:
        """Read the settings that transformers names alike in every family. `specifics` are the family's own fields."""
        require_feature("hidden_act", getattr(config, "hidden_act", "silu"), ("silu",))
        require_feature("is_causal", getattr(config, "is_causal", True), (True,))
        padding = config.pad_token_id
        common = {
            "hidden": config.hidden_size,
            "vocab": config.vocab_size,
            "max_positions": config.max_position_embeddings,
            "norm_eps": getattr(config, "rms_norm_eps", None),
            "tied_embeddings": config.tie_word_embeddings,
            "padding_token": padding + config.vocab_size if padding is not None and padding < 0 else padding,
        }
        architecture = cls(tuple(map(tuple, stack)), **common | specifics)
        if not architecture.layers:
            raise InputError("the model has no layers.")
        if architecture.rope_dim:
            require_feature("rope_type", config.rope_parameters["rope_type"], _ROPE_TYPES)
        return architecture

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        """All blocks in order. Megatron counts each as a layer."""
        return tuple(block for layer in self.stack for block in layer)

    @property
    def layers(self) -> int:
        return len(self.stack)

    def blocks_in(self, layers: range) -> range:
        """The places in `blocks` of these layers' blocks."""
        return range(*(sum(map(len, self.stack[:end])) for end in (layers.start, layers.stop)))

    def recomputed_blocks(self, layers: range, share: float) -> set[int]:
        """The places of the blocks to recompute, if that is this `share` of those in these `layers`.

        MoE blocks and MLPs come first, since they free the most memory for their arithmetic. Attention comes last.
        """

        def cost(place: int) -> int:
            block = self.blocks[place]
            return 2 * isinstance(block, Attention | LatentAttention) + (not isinstance(block, Moe | Mlp))

        places = sorted(self.blocks_in(layers), key=cost)
        return set(places[: math.ceil(round(share * len(places), 6))])

    def layer_of(self, block: int) -> int:
        """The layer of the block at this place in `blocks`."""
        return [number for number, layer in enumerate(self.stack) for _ in layer][block]

    def of_kind[T](self, *kinds: type[T]) -> list[T]:
        """The distinct blocks of these kinds."""
        return [block for block in dict.fromkeys(self.blocks) if isinstance(block, kinds)]

    @cached_property
    def attentions(self) -> list[Attention | LatentAttention]:
        return [*self.of_kind(Attention), *self.of_kind(LatentAttention)]

    @property
    def rope_dim(self) -> int:
        """How many of an attention head's dimensions RoPE rotates."""
        return max((block.rope_dim for block in self.attentions), default=0)

    @cached_property
    def moe(self) -> Moe | None:
        """The MoE block, or None in a dense model."""
        return next(iter(self.of_kind(Moe)), None)

    @cached_property
    def moe_layer_numbers(self) -> list[int]:
        """The layers that have experts. Routes and router statistics have a row for each, in this order."""
        return [number for number, layer in enumerate(self.stack) if any(isinstance(block, Moe) for block in layer)]

    @property
    def moe_layers(self) -> int:
        return len(self.moe_layer_numbers)

    @property
    def experts(self) -> int:
        """The routed experts of each MoE block, or 0 in a dense model."""
        return self.moe.experts if self.moe else 0

    @property
    def top_k(self) -> int:
        return self.moe.top_k if self.moe else 0

    @property
    def padded_vocab(self) -> int:
        """The rows of the trainer's embedding: aligned for matmuls, and the same under every parallel layout."""
        return -(-self.vocab // 128) * 128

    def why_indivisible(self, tensor: int) -> str | None:
        """What a TP size must do for the blocks and `tensor` does not, as in "must divide ...". None if it suits."""
        return next(filter(None, (block.why_indivisible(tensor) for block in dict.fromkeys(self.blocks))), None)

    def why_heads_indivisible(self, ranks: int) -> str | None:
        """The same for the number of TP and CP ranks together, which divide only the blocks that have heads."""
        with_heads = (block for block in dict.fromkeys(self.blocks) if not isinstance(block, Moe | Mlp))
        return next(filter(None, (block.why_indivisible(ranks) for block in with_heads)), None)

    @property
    def beyond_transformer_engine(self) -> str | None:
        """What the model needs that the `te` back end lacks, if anything."""
        if self.centred_norms:
            return "norms that multiply by 1 + weight"
        return next(filter(None, (block.beyond_transformer_engine for block in self.blocks)), None)
