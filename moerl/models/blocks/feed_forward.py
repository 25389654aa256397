"""The blocks that work on each token alone: the dense MLP, and the mixture of experts (MoE)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from moerl.errors import InputError
from moerl.models.blocks.base import FLOAT32, Activations, Block, Load, Option, Site, must_divide
from moerl.models.tensor_layouts import Interleaved, PerExpert, Rearranged, SameTensor, Shape, TensorLayout, Unstacked
from moerl.models.weight_map import Role, Weight, weight

Activation = Literal["swiglu", "clamped swiglu", "squared relu"]
"""What stands between an MLP's two matrices. The clamped SwiGLU is gpt-oss's, and the squared ReLU has no gate."""
SWIGLU_LIMIT, SWIGLU_SLOPE = 7.0, 1.702
"""The clamped SwiGLU's bound on its inputs, and the factor inside its sigmoid."""
_UNFUSED_COPIES: dict[Activation, int] = {"swiglu": 3, "clamped swiglu": 7, "squared relu": 2}
"""How many more tensors of its output's size the experts' activation needs in a CPU's backward pass."""
EXPERT_TILE = 12288
"""The most tokens that the experts work on at once, where they are tiled. Their matmuls still fill an H100."""


def expert_tiles(tokens: float, expert_ranks: int) -> int:
    """The tiles of a rank's `tokens` in an MoE block that saves no activations. Expert parallelism takes them whole."""
    return math.ceil(tokens / EXPERT_TILE) if expert_ranks == 1 else 1


def inputs_of(activation: Activation) -> int:
    """How many inputs an activation takes for each output."""
    return 1 if activation == "squared relu" else 2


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


class _FeedForward(Block):
    norm_name, module_name = "pre_mlp_layernorm", "mlp"


@dataclass(frozen=True)
class Mlp(_FeedForward):
    """A dense MLP."""

    width: int
    activation: Literal["swiglu", "squared relu"] = "swiglu"

    def weights(self, site: Site) -> Iterator[Weight]:
        return self.named_weights(site, site.megatron, site.hf + site.names.mlp)

    def named_weights(self, site: Site, megatron: str, hf: str) -> Iterator[Weight]:
        """Its weights under these prefixes. Gate and up rows alternate, so that a TP rank holds whole pairs."""
        *inputs, output = (f"{hf}{name}.weight" for name in site.names.mlp_matrices)
        rows = self.width * inputs_of(self.activation)
        sections = (self.width,) * (inputs_of(self.activation) // len(inputs))
        shapes: dict[str, Shape] = dict.fromkeys(inputs, (sum(sections), site.hidden))
        layout = Interleaved(shapes, self.width, dict.fromkeys(inputs, sections))
        yield weight(f"{megatron}gate_up.weight", Role.MLP, (rows, site.hidden), layout, split="rows")
        yield weight(f"{megatron}down.weight", Role.MLP, (site.hidden, self.width), output, split="columns")

    def activations(self, load: Load) -> Activations:
        inner = load.local_tokens * self.width * load.itemsize
        return Activations(2 * inputs_of(self.activation) * inner, (2 if self.activation == "swiglu" else 3) * inner)

    def why_indivisible(self, tensor: int) -> str | None:
        return must_divide(tensor, {"the dense layers' width": self.width})


@dataclass(frozen=True)
class Moe(_FeedForward):
    """A mixture of experts: a router, `top_k` of the routed experts for each token, and perhaps a shared expert."""

    experts: int
    top_k: int
    width: int
    gating: Gating = Gating()
    activation: Activation = "swiglu"
    biases: bool = False
    """Whether the router and both matrices of each expert have biases."""
    shared: Mlp | None = None
    """The expert that every token uses."""
    gates_shared: bool = False
    """Whether a sigmoid gate multiplies the shared expert's output."""
    latent: int | None = None
    """The width that tokens are projected to for the routed experts, if they do not take the hidden states."""

    def __post_init__(self) -> None:
        if not 1 <= self.top_k < self.experts:
            raise InputError(f"num_experts_per_tok must be between 1 and {self.experts - 1}.")
        per_group, rest = divmod(self.experts, self.gating.groups)
        if rest or per_group < 2 or not self.top_k <= self.gating.top_groups * per_group <= self.experts:
            raise InputError("n_group must make equal groups, and topk_group of them must hold num_experts_per_tok.")

    def weights(self, site: Site) -> Iterator[Weight]:
        megatron, names, hidden = site.megatron, site.names, site.hidden
        routers = tuple(f"{router}weight" for router in names.router)
        yield _from_options(site, "router.weight", Role.ROUTER, (self.experts, hidden), routers)
        yield from self._routed_weights(site)
        router = site.hf + names.router[0]
        if self.biases:
            yield weight(f"{megatron}router.bias", Role.ROUTER_BIAS, (self.experts,), f"{router}bias")
        if self.gating.sigmoid:
            name = f"{router}e_score_correction_bias"
            yield weight(f"{megatron}router.selection_bias", Role.SELECTION_BIAS, (self.experts,), name)
        if self.shared:
            yield from self.shared.named_weights(site, f"{megatron}shared_experts.", site.hf + names.shared_expert)
        hf = site.hf + names.mlp
        if self.gates_shared:
            yield weight(f"{megatron}shared_gate.weight", Role.GATE, (1, hidden), f"{hf}shared_expert_gate.weight")
        if self.latent:
            yield weight(f"{megatron}to_latent.weight", Role.MLP, (self.latent, hidden), f"{hf}fc1_latent_proj.weight")
            shape = (hidden, self.latent)
            yield weight(f"{megatron}from_latent.weight", Role.MLP, shape, f"{hf}fc2_latent_proj.weight")

    def activations(self, load: Load) -> Activations:
        shared = self.shared.activations(load) if self.shared else Activations(0, 0)
        tiles = expert_tiles(load.local_tokens, load.expert) if load.is_recomputed else 1
        routed, outer = load.local_tokens * self.top_k * load.itemsize / tiles, self.latent or load.hidden
        inner = inputs_of(self.activation) * self.width
        saved = shared.saved + routed * (outer + inner + self.width) + load.tokens * self.experts * 2 * FLOAT32
        if tiles > 1:  # the tiles' gradients, apart and joined
            saved += 2 * load.local_tokens * outer * load.itemsize
        saved += load.local_tokens * load.itemsize * (self.gates_shared * load.hidden + (self.latent or 0))
        if self.biases:  # each row's expert, one-hot, with and without its gate
            saved += 2 * routed * self.experts / load.expert
        copies = 1 if load.expert == 1 else 3  # the all-to-all's, and sorting what it brings
        activating = inner if load.on_gpu else _UNFUSED_COPIES[self.activation] * self.width
        # The shared expert's backward pass comes first, and frees what it saved.
        backward = routed * max(outer + self.width, activating) - shared.saved
        return Activations(saved, max(shared.scratch, routed * copies * outer, backward))

    def why_indivisible(self, tensor: int) -> str | None:
        return must_divide(tensor, {"the shared expert's width": self.shared.width if self.shared else 0})

    def why_unservable(self, tensor: int) -> str | None:
        return must_divide(tensor, {"the experts' width": self.width}) or self.why_indivisible(tensor)

    @property
    def beyond_transformer_engine(self) -> str | None:
        is_plain = self.activation == "swiglu" and not self.biases and not self.latent
        return None if is_plain else "experts other than plain SwiGLU ones"

    def _routed_weights(self, site: Site) -> Iterator[Weight]:
        names, outer = site.names, self.latent or site.hidden
        if outer % 8 or self.width % 8:
            raise InputError("grouped matmuls need the hidden size and the experts' width to be multiples of 8.")
        inputs = inputs_of(self.activation)
        for name, parts, rows, columns, options in (
            ("gate_up", inputs, inputs * self.width, outer, names.gate_up),
            ("down", 1, outer, self.width, names.down),
        ):
            megatron, hf, shape = f"experts.{name}_proj", f"{site.hf}{options[0]}", (self.experts, rows, columns)
            if names.transposes_experts:
                layout = Rearranged(hf, (self.experts, columns, rows), "e c (r p)", "e (p r) c", {"p": parts})
                yield _served_by_expert(site.megatron + megatron, Role.EXPERTS, shape, layout)
            else:
                yield _from_options(site, megatron, Role.EXPERTS, shape, options)
            if self.biases:
                layout = Rearranged(f"{hf}_bias", shape[:2], "e (r p)", "e (p r)", {"p": parts})
                yield _served_by_expert(f"{site.megatron}{megatron}_bias", Role.BIAS, shape[:2], layout)


def _served_by_expert(name: str, role: Role, shape: Shape, layout: Rearranged) -> Weight:
    """A weight of gpt-oss's experts. Reloading layer by layer, vLLM silently drops one that holds all experts."""
    return replace(weight(name, role, shape, layout, split="experts"), for_vllm=Unstacked(layout))


def _from_options(site: Site, name: str, role: Role, shape: Shape, options: tuple[Option, ...]) -> Weight:
    """A router's or the experts' matrix, with a layout for each of the `options` that checkpoints use."""
    layouts: list[TensorLayout] = [
        SameTensor(site.hf + option, shape)
        if isinstance(option, str)
        else PerExpert(tuple(site.hf + template for template in option), shape)
        for option in options
    ]
    for_vllm = min(site.names.for_vllm, len(options) - 1)
    return weight(
        site.megatron + name,
        role,
        shape,
        *layouts,
        for_vllm=for_vllm,
        split="experts" if role is Role.EXPERTS else None,
    )
