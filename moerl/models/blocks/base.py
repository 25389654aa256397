"""What every kind of block declares, and the records that it is asked and answers in."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from moerl.errors import InputError
from moerl.models.weight_map import Role, Weight

FLOAT32 = 4
"""The bytes of a float32."""

Option = str | tuple[str, ...]
"""The name of one tensor for all experts, or templates for each expert's own, with `{}` for its number."""


@dataclass(frozen=True)
class Names:
    """A family's Hugging Face names, as transformers' modules have them. Those in a layer omit `model.layers.N.`.

    `router`, `gate_up` and `down` list the options that checkpoints use, beginning with transformers' own.
    """

    root: str = "model."
    """What the family's published files have in place of `model.`."""
    embedding: str = "model.embed_tokens.weight"
    final_norm: str = "model.norm.weight"
    norms: tuple[str, ...] = ("input_layernorm.", "post_attention_layernorm.")
    """The norm before each of a layer's blocks."""
    attention: str = "self_attn."
    recurrent: str = "linear_attn."
    fuses_delta_inputs: bool = False
    """Whether a Gated DeltaNet's four input projections are stored as two, with their rows grouped by key head."""
    mlp: str = "mlp."
    shared_expert: str = "mlp.shared_experts."
    mlp_matrices: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    """The matrices of an MLP or a shared expert. With two names, the first is all that comes before the activation."""
    router: tuple[str, ...] = ("mlp.gate.",)
    gate_up: tuple[Option, ...] = (
        "mlp.experts.gate_up_proj",
        ("mlp.experts.{}.gate_proj.weight", "mlp.experts.{}.up_proj.weight"),
    )
    down: tuple[Option, ...] = ("mlp.experts.down_proj", ("mlp.experts.{}.down_proj.weight",))
    transposes_experts: bool = False
    """Whether the experts' matrices are [experts, inputs, outputs], with gate and up columns alternating."""
    for_vllm: int = 0
    """The index of the option that vLLM's loader takes. A field with fewer options gives its last."""


@dataclass(frozen=True)
class Site:
    """Where a block stands in a model: all that it needs to list its weights."""

    megatron: str
    """What the Megatron names of its weights begin with."""
    hf: str
    """What the Hugging Face names in its layer begin with."""
    names: Names
    hidden: int
    norm_role: Role


@dataclass(frozen=True)
class Load:
    """One rank's micro-batch, in the terms that a block's activation memory depends on."""

    tokens: int
    spans: int
    """The most prompts and responses among the tokens."""
    hidden: int
    itemsize: int
    tensor: int
    """The ranks that divide the tokens and the heads: the TP size times the CP size."""
    context: int
    expert: int
    on_gpu: bool
    centred_norms: bool
    trains_norms: bool
    is_recomputed: bool = False

    @property
    def local_tokens(self) -> float:
        """The tokens that fall to one rank. It also holds that share of each token's heads."""
        return self.tokens / self.tensor

    def norm_saved(self, elements: float, is_fused: bool = True) -> float:
        """The bytes that a norm saves, without its output.

        That is its input, and if a trained weight is applied apart, as it always is on a CPU, the normalised values.
        """
        copies = 2 if self.trains_norms and not (is_fused and self.on_gpu) else 1
        return copies * elements * (self.itemsize if self.on_gpu else FLOAT32)

    def own_norm_saved(self, elements: float) -> float:
        """As `norm_saved`, for the model's own kind of norm, which the residual stream, queries and keys have."""
        return self.norm_saved(elements, is_fused=not self.centred_norms)

    def gathering(self, rows: int, groups: int) -> float:
        """The scratch bytes with which a rank gets its heads of a projection, whose `rows` come in `groups`.

        TP ranks that share a group hold all rows, whole and in parts. CP ranks hold what they send and what arrives.
        """
        gathered = 2 * self.tokens / self.context if self.tensor // self.context > groups else 0
        traded = 3 * self.tokens / min(self.tensor, groups) if self.context > 1 else 0
        return (gathered + traded) * rows * self.itemsize


class Activations(NamedTuple):
    """The activation memory of a block."""

    saved: float
    """Bytes kept from its forward pass until its backward pass."""
    scratch: float
    """Bytes needed only while it runs."""


class Cache(NamedTuple):
    """What one of a sampler's TP ranks keeps of a sequence for a block, in numbers of values."""

    per_token: int = 0
    window: int | None = None
    """The most tokens that are kept, if not all."""
    history: int = 0
    """A convolution's last inputs."""
    state: int = 0
    """A recurrent state, which is float32."""


class Block(ABC):
    """A kind of block. Its instances are frozen dataclasses, whose fields are hashed into stored runs."""

    norm_name: ClassVar[str] = "input_layernorm"
    module_name: ClassVar[str] = "self_attention"
    """What Megatron, and so a checkpoint, calls the block's norm and its module."""

    @abstractmethod
    def weights(self, site: Site) -> Iterator[Weight]:
        """Its weights, without its norm's."""

    @abstractmethod
    def activations(self, load: Load) -> Activations:
        """Its activation memory on one trainer rank, without its norm's."""

    @abstractmethod
    def why_indivisible(self, tensor: int) -> str | None:
        """What a TP size must do for this block and `tensor` does not, as in "must divide ...". None if it suits."""

    def why_unservable(self, tensor: int) -> str | None:
        """The same for the TP size of a vLLM server."""
        return self.why_indivisible(tensor)

    def mixing_flops(self, tokens: int, earlier: int) -> float:
        """Multiply-adds, beyond those with its weights, for a run of `tokens` that follows `earlier` ones."""
        return 0

    def cache(self, tensor: int, keeps_latents: bool) -> Cache:
        """What a sampler of `tensor` ranks keeps for it. Without `keeps_latents`, it expands any to whole heads."""
        return Cache()

    @property
    def beyond_transformer_engine(self) -> str | None:
        """What it needs that the `te` back end lacks, if anything."""
        return None


def must_divide(tensor: int, sizes: dict[str, int]) -> str | None:
    """The first of the described `sizes` that `tensor` does not divide, as `Block.why_indivisible` words it."""
    return next((f"must divide {what}, {size}" for what, size in sizes.items() if size % tensor), None)


def must_divide_or_share(tensor: int, what: str, groups: int) -> str | None:
    """As `must_divide`, for groups of which each may also be shared among several ranks."""
    return f"must divide {what}, {groups}, or be a multiple of it" if groups % tensor and tensor % groups else None


def require_feature(key: str, value: Any, supported: tuple[Any, ...]) -> None:
    """Refuse a config whose `key` has a value that moerl does not implement."""
    if value not in supported:
        raise InputError(f"{key}={value!r} is not supported; moerl needs {' or '.join(map(repr, supported))}.")
