"""The attention blocks: grouped-query attention, and multi-head latent attention (MLA)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

from moerl.models.blocks.base import (
    FLOAT32,
    Activations,
    Block,
    Cache,
    Load,
    Site,
    must_divide,
    must_divide_or_share,
    require_feature,
)
from moerl.models.tensor_layouts import Interleaved
from moerl.models.weight_map import Role, Weight, weight

LATENT_EPS = 1e-6
"""The epsilon of MLA's two norms. transformers and DeepSeek's own code use it, whatever rms_norm_eps is."""
_SPAN_PADDING = 128  # tokens that flash attention's backward kernel adds to each span


@dataclass(frozen=True)
class Attention(Block):
    """Causal grouped-query attention, perhaps with a window, sinks or an output gate."""

    heads: int
    kv_heads: int
    head_dim: int
    rope_dim: int
    """How many of a head's dimensions RoPE rotates. It is 0 in a model without RoPE."""
    scale: float | None = None
    """The factor on attention scores, or None for 1 / sqrt(head_dim)."""
    qk_norm: Literal["each head", "all heads"] | None = None
    """What one RMS norm of the queries, and one of the keys, spans."""
    qkv_bias: bool = False
    output_bias: bool = False
    window: int | None = None
    """How many tokens a query sees, itself among them, or None for all."""
    sinks: bool = False
    """Whether each head's softmax has one more logit, which is learnt and has no value."""
    gated: bool = False
    """Whether a sigmoid gate multiplies the output. Each head's gate is projected right after its query."""

    @classmethod
    def from_config(cls, config: Any, **specifics: Any) -> Self:
        """Read the settings that transformers names alike in every family. `specifics` are the family's own fields."""
        if "window" not in specifics:
            require_feature("sliding_window", getattr(config, "sliding_window", None), (None,))
        if "qkv_bias" not in specifics:
            require_feature("attention_bias", getattr(config, "attention_bias", False), (False,))
        if "rope_dim" not in specifics:
            require_feature("partial_rotary_factor", _rotated_share(config), (1.0,))
        fields: dict[str, Any] = {"rope_dim": head_size(config)} | specifics
        return cls(config.num_attention_heads, config.num_key_value_heads, head_size(config), **fields)

    @property
    def query_rows(self) -> int:
        """The rows of the queries' projection, with any gates."""
        return self.heads * self.head_dim * (2 if self.gated else 1)

    @property
    def projected_rows(self) -> int:
        return self.query_rows + 2 * self.kv_heads * self.head_dim

    def weights(self, site: Site) -> Iterator[Weight]:
        megatron, hf = site.megatron, site.hf + site.names.attention
        width, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        rows = {"q": self.query_rows, "k": keys, "v": keys}

        def fused_qkv(kind: str, role: Role, *columns: int) -> Weight:
            layout = Interleaved({f"{hf}{part}_proj.{kind}": (rows[part], *columns) for part in rows}, self.kv_heads)
            return weight(f"{megatron}linear_qkv.{kind}", role, (self.projected_rows, *columns), layout, split="rows")

        yield fused_qkv("weight", Role.ATTENTION, site.hidden)
        if self.qkv_bias:
            yield fused_qkv("bias", Role.BIAS)
        yield _output_projection(site, width)
        if self.output_bias:
            yield weight(f"{megatron}linear_proj.bias", Role.BIAS, (site.hidden,), f"{hf}o_proj.bias")
        if self.sinks:
            yield weight(f"{megatron}sinks", Role.BIAS, (self.heads,), f"{hf}sinks")
        if self.qk_norm:
            for part, whole in (("q", width), ("k", keys)):
                shape = (whole if self.qk_norm == "all heads" else self.head_dim,)
                yield weight(f"{megatron}{part}_layernorm.weight", site.norm_role, shape, f"{hf}{part}_norm.weight")

    def activations(self, load: Load) -> Activations:
        queries = load.local_tokens * self.heads * self.head_dim
        copied = load.spans * min(self.window or 0, load.tokens)  # each response gets the end of its prompt's keys
        keys = (load.tokens + copied) * max(1, self.kv_heads // load.tensor) * self.head_dim
        # The kernel's inputs and output, and any gate's sigmoid and product.
        saved = (2 * keys + (4 if self.gated else 2) * queries) * load.itemsize
        if load.context > 1 and not self.gated:  # the output once more, after the all-to-all
            saved += queries * load.itemsize
        if self.qk_norm:
            saved += load.own_norm_saved(queries + keys)
        scratch = 2 * (queries + keys) * load.itemsize + _flash_scratch(load, self.heads, self.kv_heads, self.head_dim)
        return Activations(saved, max(scratch, load.gathering(self.projected_rows, self.kv_heads)))

    def why_indivisible(self, tensor: int) -> str | None:
        if self.qk_norm == "all heads":
            return must_divide(tensor, {"the number of KV heads": self.kv_heads})
        sizes = {"the number of attention heads": self.heads, "attention's projected width": self.projected_rows}
        return must_divide_or_share(tensor, "the number of KV heads", self.kv_heads) or must_divide(tensor, sizes)

    def why_unservable(self, tensor: int) -> str | None:
        if self.sinks:  # vLLM's gpt-oss does not copy KV heads
            return must_divide(tensor, {"the number of KV heads": self.kv_heads})
        return self.why_indivisible(tensor)

    def mixing_flops(self, tokens: int, earlier: int) -> float:
        return _visible_pairs(tokens, earlier, self.window) * self.heads * 2 * self.head_dim

    def cache(self, tensor: int, keeps_latents: bool) -> Cache:
        return Cache(2 * max(1, self.kv_heads // tensor) * self.head_dim, self.window)

    @property
    def beyond_transformer_engine(self) -> str | None:
        return "attention with windows or sinks" if self.window or self.sinks else None


@dataclass(frozen=True)
class LatentAttention(Block):
    """Multi-head latent attention (MLA), whose keys, values and perhaps queries are low-rank."""

    heads: int
    head_dim: int
    """The size of a query or key, with its `rope_dim` rotated dimensions."""
    rope_dim: int
    value_dim: int
    query_rank: int | None
    """None if the queries are projected at full rank."""
    key_value_rank: int
    scale: float

    def weights(self, site: Site) -> Iterator[Weight]:
        megatron, hf, hidden = site.megatron, site.hf + site.names.attention, site.hidden
        query_rank, rank, values = self.query_rank, self.key_value_rank, self.heads * self.value_dim
        if query_rank:
            yield weight(f"{megatron}q_down.weight", Role.ATTENTION, (query_rank, hidden), f"{hf}q_a_proj.weight")
            yield weight(f"{megatron}q_norm.weight", Role.SCALE, (query_rank,), f"{hf}q_a_layernorm.weight")
        shape, name = (self.heads * self.head_dim, query_rank or hidden), "q_b_proj" if query_rank else "q_proj"
        yield weight(f"{megatron}q_up.weight", Role.ATTENTION, shape, f"{hf}{name}.weight", split="rows")
        shape = (rank + self.rope_dim, hidden)
        yield weight(f"{megatron}kv_down.weight", Role.ATTENTION, shape, f"{hf}kv_a_proj_with_mqa.weight")
        yield weight(f"{megatron}kv_norm.weight", Role.SCALE, (rank,), f"{hf}kv_a_layernorm.weight")
        shape = (self.heads * (self.head_dim - self.rope_dim) + values, rank)
        yield weight(f"{megatron}kv_up.weight", Role.ATTENTION, shape, f"{hf}kv_b_proj.weight", split="rows")
        yield _output_projection(site, values)

    def activations(self, load: Load) -> Activations:
        queries = load.local_tokens * self.heads * self.head_dim
        low_rank = load.local_tokens * ((self.query_rank or 0) + self.key_value_rank)
        unpadded = self.value_dim / self.head_dim if self.value_dim < self.head_dim or load.context > 1 else 0  # a copy
        elements = low_rank + queries * (4 + unpadded)
        scratch = 5 * queries * load.itemsize + _flash_scratch(load, self.heads, self.heads, self.head_dim)
        return Activations(load.norm_saved(low_rank) + elements * load.itemsize, scratch)

    def why_indivisible(self, tensor: int) -> str | None:
        return must_divide(tensor, {"the number of attention heads": self.heads})

    def mixing_flops(self, tokens: int, earlier: int) -> float:
        return _visible_pairs(tokens, earlier, None) * self.heads * (self.head_dim + self.value_dim)

    def cache(self, tensor: int, keeps_latents: bool) -> Cache:
        if keeps_latents:
            return Cache(self.key_value_rank + self.rope_dim)
        return Cache(2 * self.heads * self.head_dim // tensor)


def head_size(config: Any) -> int:
    """The dimension of an attention head, which not every config states."""
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def partial_rope_dim(config: Any) -> int:
    """How many of a head's dimensions RoPE rotates, in a family that honours `partial_rotary_factor`."""
    return int(head_size(config) * _rotated_share(config))


def _rotated_share(config: Any) -> float:
    return config.rope_parameters.get("partial_rotary_factor", 1.0)


def _output_projection(site: Site, width: int) -> Weight:
    name = f"{site.hf}{site.names.attention}o_proj.weight"
    return weight(f"{site.megatron}linear_proj.weight", Role.ATTENTION, (site.hidden, width), name, split="columns")


def _visible_pairs(tokens: int, earlier: int, window: int | None) -> int:
    """The pairs of a query and a key that it sees, for a run of `tokens` that follows `earlier` ones."""

    def among_first(count: int) -> int:
        growing = min(count, window or count)
        return growing * (growing + 1) // 2 + (count - growing) * growing

    return among_first(earlier + tokens) - among_first(earlier)


def _flash_scratch(load: Load, heads: int, kv_heads: int, head_dim: int) -> float:
    """The scratch bytes of flash attention's backward pass.

    A GPU's kernel adds up in float32, pads each span, and repeats the keys for every query head. For a CPU's, the
    inputs and the gradients are copied into batches of equal spans.
    """
    width = heads * head_dim / load.tensor
    if not load.on_gpu:
        return load.tokens * (3 * width + 2 * max(1, kv_heads // load.tensor) * head_dim) * load.itemsize
    repeated = 2 * load.tokens * width * load.itemsize if heads > kv_heads else 0
    return (load.tokens + _SPAN_PADDING * load.spans) * width * FLOAT32 + repeated
