"""The few numbers that tell one supported decoder from another."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from moerl.errors import InputError

# Their frequencies are fixed. Those of `dynamic` and `longrope` change with the length of the input.
_ROPE_TYPES = ("default", "linear", "yarn")


@dataclass(frozen=True)
class Architecture:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    experts: int
    top_k: int
    expert_hidden: int
    vocab: int
    max_positions: int
    norm_eps: float
    tied_embeddings: bool
    qk_norm: Literal["each head", "all heads"] | None = None
    """What one RMS norm of the queries, and one of the keys, spans."""
    normalise_gates: bool = True
    """Softmax over the chosen experts; otherwise over all of them."""
    attention_scale: float | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    @property
    def padded_vocab(self) -> int:
        """Rows of the trainer's embedding: aligned for matmuls, and the same under every layout."""
        return -(-self.vocab // 128) * 128

    @classmethod
    def from_config(cls, config: Any, **specifics: Any) -> Self:
        """Read what transformers spells alike for every family; `specifics` are the family's own fields."""
        rope = config.rope_parameters
        require_feature("hidden_act", config.hidden_act, ("silu",))
        require_feature("attention_bias", getattr(config, "attention_bias", False), (False,))
        require_feature("sliding_window", getattr(config, "sliding_window", None), (None,))
        require_feature("quantization_config", getattr(config, "quantization_config", None), (None,))
        require_feature("rope_type", rope["rope_type"], _ROPE_TYPES)
        require_feature("partial_rotary_factor", rope.get("partial_rotary_factor", 1.0), (1.0,))
        architecture = cls(
            layers=config.num_hidden_layers,
            hidden=config.hidden_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            top_k=config.num_experts_per_tok,
            vocab=config.vocab_size,
            max_positions=config.max_position_embeddings,
            norm_eps=config.rms_norm_eps,
            tied_embeddings=config.tie_word_embeddings,
            **specifics,
        )
        if architecture.hidden % 8 or architecture.expert_hidden % 8:
            raise InputError("grouped matmuls need the hidden size and the experts' width to be multiples of 8.")
        if not 1 <= architecture.top_k < architecture.experts:
            raise InputError(f"num_experts_per_tok must be between 1 and {architecture.experts - 1}.")
        return architecture


def require_feature(key: str, value: Any, supported: tuple[Any, ...]) -> None:
    if value not in supported:
        raise InputError(f"{key}={value!r} is not supported; moerl needs {' or '.join(map(repr, supported))}.")
