"""A decoder's architecture: the sizes and switches that tell one supported model from another.

The fields of these dataclasses are hashed into stored runs, so their names and defaults must not change.
"""

from dataclasses import dataclass
from typing import Any, Literal, Self

from moerl.errors import InputError

_ROPE_TYPES = ("default", "linear", "yarn")
"""The RoPE types with fixed frequencies. Those of `dynamic` and `longrope` change with the length of the input."""


@dataclass(frozen=True)
class Gating:
    """A router's gating rule: how its logits become a choice of experts, and their gates."""

    normalise: bool = True
    """Whether the chosen experts' scores are made to sum to 1."""
    sigmoid: bool = False
    """Whether scores are sigmoids, not a softmax. A selection bias, which has no gradient, then joins in the choice."""
    scale: float = 1.0
    """The factor on the chosen experts' gates."""
    groups: int = 1
    """The number of equal groups that the experts form, for group-limited routing."""
    top_groups: int = 1
    """A token's experts all come from this many of the `groups`."""


@dataclass(frozen=True)
class Latent:
    """The sizes of multi-head latent attention (MLA), whose keys, values and perhaps queries are low-rank."""

    query_rank: int | None
    """None if the queries are projected at full rank."""
    key_value_rank: int
    value_dim: int


@dataclass(frozen=True)
class Architecture:
    """A decoder's sizes and switches, in the same terms for every model family."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    rope_dim: int
    """How many of a head's dimensions RoPE rotates."""
    vocab: int
    max_positions: int
    norm_eps: float
    tied_embeddings: bool
    experts: int = 0
    """The routed experts of each MoE layer, or 0 in a dense model."""
    top_k: int = 0
    expert_hidden: int = 0
    gating: Gating = Gating()
    shared_hidden: int = 0
    """The width of the shared expert, which every token uses, or 0 if there is none."""
    dense_layers: int = 0
    """How many of the first layers have a dense MLP, `dense_hidden` wide, instead of experts."""
    dense_hidden: int = 0
    qk_norm: Literal["each head", "all heads"] | None = None
    """What one RMS norm of the queries, and one of the keys, spans."""
    qkv_bias: bool = False
    latent: Latent | None = None
    """The sizes of MLA, or None for ordinary attention."""
    attention_scale: float | None = None
    """The factor on attention scores, or None for 1 / sqrt(head_dim)."""
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    @property
    def moe_layers(self) -> int:
        return self.layers - self.dense_layers

    @property
    def padded_vocab(self) -> int:
        """The rows of the trainer's embedding: aligned for matmuls, and the same under every parallel layout."""
        return -(-self.vocab // 128) * 128

    @classmethod
    def from_config(cls, config: Any, **specifics: Any) -> Self:
        """Read the settings that transformers names alike in every family. `specifics` are the family's own fields."""
        rope = config.rope_parameters
        require_feature("hidden_act", config.hidden_act, ("silu",))
        require_feature("sliding_window", getattr(config, "sliding_window", None), (None,))
        require_feature("quantization_config", getattr(config, "quantization_config", None), (None,))
        require_feature("rope_type", rope["rope_type"], _ROPE_TYPES)
        if "qkv_bias" not in specifics:
            require_feature("attention_bias", getattr(config, "attention_bias", False), (False,))
        if "rope_dim" not in specifics:
            require_feature("partial_rotary_factor", rope.get("partial_rotary_factor", 1.0), (1.0,))
        common = {
            "layers": config.num_hidden_layers,
            "hidden": config.hidden_size,
            "heads": config.num_attention_heads,
            "kv_heads": config.num_key_value_heads,
            "head_dim": head_size(config),
            "rope_dim": head_size(config),
            "top_k": config.num_experts_per_tok if "experts" in specifics else 0,
            "vocab": config.vocab_size,
            "max_positions": config.max_position_embeddings,
            "norm_eps": config.rms_norm_eps,
            "tied_embeddings": config.tie_word_embeddings,
        }
        architecture = cls(**common | specifics)
        if "experts" in specifics:
            architecture._require_routable()
        return architecture

    def _require_routable(self) -> None:
        gating = self.gating
        if self.moe_layers < 1:
            raise InputError("first_k_dense_replace leaves no layer with experts.")
        if self.hidden % 8 or self.expert_hidden % 8:
            raise InputError("grouped matmuls need the hidden size and the experts' width to be multiples of 8.")
        if not 1 <= self.top_k < self.experts:
            raise InputError(f"num_experts_per_tok must be between 1 and {self.experts - 1}.")
        per_group, rest = divmod(self.experts, gating.groups)
        if rest or per_group < 2 or not self.top_k <= gating.top_groups * per_group <= self.experts:
            raise InputError("n_group must make equal groups, and topk_group of them must hold num_experts_per_tok.")


def head_size(config: Any) -> int:
    """The dimension of an attention head, which not every config states."""
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def require_feature(key: str, value: Any, supported: tuple[Any, ...]) -> None:
    """Refuse a config whose `key` has a value that moerl does not implement."""
    if value not in supported:
        raise InputError(f"{key}={value!r} is not supported; moerl needs {' or '.join(map(repr, supported))}.")
