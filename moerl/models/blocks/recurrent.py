"""The recurrent blocks, Gated DeltaNet and Mamba-2, which keep a state of fixed size in place of a KV cache.

Both project each token, convolve over the last few, scan, and gate and normalise the result. TP divides the
projections. Every rank holds the small weights whole, and uses its heads' part of them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from moerl.models.blocks.base import FLOAT32, Activations, Block, Cache, Load, Site, must_divide, must_divide_or_share
from moerl.models.tensor_layouts import Interleaved, Shape
from moerl.models.weight_map import Role, Weight, weight

_CHUNK = 64  # the tokens between two of the states that a scan computes, in the trainer and in vLLM


@dataclass(frozen=True)
class DeltaNet(Block):
    """Gated DeltaNet: linear attention whose state decays, and whose writes replace what a key held before."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    """The tokens that the convolution spans."""

    @property
    def convolved(self) -> tuple[int, int, int]:
        """The widths of the queries, keys and values, which are the convolution's channels."""
        return self.key_heads * self.key_dim, self.key_heads * self.key_dim, self.width

    @property
    def width(self) -> int:
        """The width of the values, and so of the output and its gate."""
        return self.value_heads * self.value_dim

    def weights(self, site: Site) -> Iterator[Weight]:
        megatron, hf, hidden = site.megatron, site.hf + site.names.recurrent, site.hidden
        channels, heads = sum(self.convolved), self.value_heads

        def projection(name: str, role: Role, rows: dict[str, int]) -> Weight:
            shapes: dict[str, Shape] = {f"{hf}in_proj_{part}.weight": (size, hidden) for part, size in rows.items()}
            layout = Interleaved(shapes, self.key_heads, {f"{hf}in_proj_qkv.weight": self.convolved})
            fused = f"{hf}in_proj_{''.join(rows)}.weight" if site.names.fuses_delta_inputs else None
            return weight(f"{megatron}{name}.weight", role, (sum(rows.values()), hidden), fused or layout, split="rows")

        yield projection("in_proj", Role.ATTENTION, {"qkv": channels, "z": self.width})
        yield projection("rates", Role.GATE, {"b": heads, "a": heads})
        yield weight(f"{megatron}norm.weight", Role.SCALE, (self.value_dim,), f"{hf}norm.weight")
        yield from _common_weights(site, channels, self.taps, heads, self.width)

    def activations(self, load: Load) -> Activations:
        channels, width = (load.local_tokens * size for size in (sum(self.convolved), self.width))
        saved = (3 * channels + 5 * width) * load.itemsize + load.norm_saved(width)
        return Activations(saved, 2 * channels * FLOAT32)

    def why_indivisible(self, tensor: int) -> str | None:
        return must_divide(tensor, {"the number of Gated DeltaNet's key heads": self.key_heads})

    def mixing_flops(self, tokens: int, earlier: int) -> float:
        return 3 * tokens * self.width * self.key_dim  # the state is read by the key, written, and read by the query

    def cache(self, tensor: int, keeps_latents: bool) -> Cache:
        history, state = sum(self.convolved) * (self.taps - 1), self.width * self.key_dim
        return Cache(history=history // tensor, state=state // tensor, alignment=_CHUNK)


@dataclass(frozen=True)
class Mamba(Block):
    """Mamba-2: a state-space block whose heads each decay at one rate, and share their B and C in `groups`."""

    heads: int
    head_dim: int
    groups: int
    state_dim: int
    taps: int
    """The tokens that the convolution spans."""
    convolution_bias: bool = True

    @property
    def width(self) -> int:
        """The width of the inputs to the state, and so of the output and its gate."""
        return self.heads * self.head_dim

    @property
    def convolved(self) -> tuple[int, int, int]:
        """The widths of the inputs, of B and of C, which are the convolution's channels."""
        return self.width, self.groups * self.state_dim, self.groups * self.state_dim

    @property
    def projected(self) -> tuple[int, ...]:
        """The widths of the gate, of the `convolved` parts, and of the time steps."""
        return self.width, *self.convolved, self.heads

    def weights(self, site: Site) -> Iterator[Weight]:
        megatron, hf, channels = site.megatron, site.hf + site.names.recurrent, sum(self.convolved)
        name, shape = f"{hf}in_proj.weight", (sum(self.projected), site.hidden)
        layout = Interleaved({name: shape}, self.groups, {name: self.projected})
        yield weight(f"{megatron}in_proj.weight", Role.ATTENTION, shape, layout, split="rows")
        if self.convolution_bias:
            yield weight(f"{megatron}convolution_bias", Role.BIAS, (channels,), f"{hf}conv1d.bias")
        yield weight(f"{megatron}skip", Role.SCALE, (self.heads,), f"{hf}D")
        yield weight(f"{megatron}norm.weight", Role.SCALE, (self.width,), f"{hf}norm.weight")
        yield from _common_weights(site, channels, self.taps, self.heads, self.width)

    def activations(self, load: Load) -> Activations:
        width = load.local_tokens * self.width
        channels = width + 2 * load.tokens * max(1, self.groups // load.tensor) * self.state_dim
        gathered = load.tokens * sum(self.projected) if load.tensor > self.groups else 0
        saved = (3 * channels + 6 * width + gathered) * load.itemsize + load.norm_saved(width)
        return Activations(saved, 2 * channels * FLOAT32)

    def why_indivisible(self, tensor: int) -> str | None:
        sizes = {"the number of Mamba's heads": self.heads, "Mamba's projected width": sum(self.projected)}
        return must_divide_or_share(tensor, "the number of Mamba's groups", self.groups) or must_divide(tensor, sizes)

    def why_unservable(self, tensor: int) -> str | None:
        groups = 0 if self.groups == 1 else self.groups  # vLLM copies a single group, but not several
        return must_divide(tensor, {"the number of Mamba's heads": self.heads, "the number of Mamba's groups": groups})

    def mixing_flops(self, tokens: int, earlier: int) -> float:
        return 2 * tokens * self.width * self.state_dim  # the state is written, and read

    def cache(self, tensor: int, keeps_latents: bool) -> Cache:
        channels = self.width // tensor + 2 * max(1, self.groups // tensor) * self.state_dim
        return Cache(history=channels * (self.taps - 1), state=self.width * self.state_dim // tensor)


def _common_weights(site: Site, channels: int, taps: int, heads: int, width: int) -> Iterator[Weight]:
    """The weights that both kinds have: the convolution, the decay and the output projection."""
    megatron, hf = site.megatron, site.hf + site.names.recurrent
    yield weight(f"{megatron}convolution", Role.CONVOLUTION, (channels, 1, taps), f"{hf}conv1d.weight")
    yield weight(f"{megatron}log_rates", Role.DECAY, (heads,), f"{hf}A_log")
    yield weight(f"{megatron}step_bias", Role.BIAS, (heads,), f"{hf}dt_bias")
    shape = (site.hidden, width)
    yield weight(f"{megatron}out_proj.weight", Role.ATTENTION, shape, f"{hf}out_proj.weight", split="columns")
