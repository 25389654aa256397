"""The recurrent blocks, Gated DeltaNet and Mamba-2, which keep a state of fixed size in place of a KV cache.

Both project each token, convolve over the last few, scan, and gate and normalise the result. TP divides the
projections. Every rank holds the small weights whole, and uses its heads' part of them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from moerl.models.blocks.base import FLOAT32, Activations, Block, Cache, Load, Site, must_divide, must_divide_or_share
from moerl.models.tensor_layouts import Interleaved, Shape
from moerl.models.weight_map import Role, Weight, weight

_CHUNK = 64  # the tokens between two of the states that a scan computes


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
        heads, key, value = self.value_heads / load.tensor, self.key_dim, self.value_dim
        channels, width = (load.local_tokens * size * load.itemsize for size in (sum(self.convolved), self.width))
        # The projection, of which the gate is a view; the norm; and the two factors of the output, and their product.
        gating = channels + width + load.norm_saved(width / load.itemsize) + 3 * width
        inverses = load.tokens * heads * _CHUNK * load.itemsize if load.on_gpu else 0
        saved = gating + 2 * channels + inverses + _small_saved(load, heads)  # the convolution's input, and the scan's
        per_head = 3 * key + 4 * value if load.on_gpu else 6 * key + 7 * value + 8 * _CHUNK
        keys = self.key_heads * key / load.tensor
        scan = _scan_scratch(load, heads * per_head + keys, heads * key * value, load.itemsize)
        gathering = load.gathering(sum(self.convolved) + self.width, self.key_heads)
        return Activations(saved, max(2 * channels, gathering, scan + 2 * width - gating))

    def why_indivisible(self, tensor: int) -> str | None:
        return must_divide(tensor, {"the number of Gated DeltaNet's key heads": self.key_heads})

    def mixing_flops(self, tokens: int, earlier: int) -> float:
        return 3 * tokens * self.width * self.key_dim  # the state is read by the key, written, and read by the query

    def cache(self, tensor: int, keeps_latents: bool) -> Cache:
        history, state = sum(self.convolved) * (self.taps - 1), self.width * self.key_dim
        return Cache(history=history // tensor, state=state // tensor)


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
        heads, keys = self.heads / load.tensor, max(1, self.groups // load.tensor) * self.state_dim
        elements = load.local_tokens * self.width
        width, channels = elements * load.itemsize, (elements + 2 * load.tokens * keys) * load.itemsize
        if self.groups > load.tensor:  # the gate is a copy
            gating = width + load.norm_saved(elements, is_fused=False)
        elif self.groups == load.tensor:  # the gate is a view of the projection
            gating = load.local_tokens * sum(self.projected) * load.itemsize + load.norm_saved(elements)
        else:  # it is a view of what was gathered, and the norm works in float32
            viewed = sum(self.projected) / (self.groups if load.context > 1 else 1)
            gating = load.tokens * viewed * load.itemsize + 2 * elements * FLOAT32
        gating += 3 * width  # the two factors of the norm's input, and its output
        saved = gating + 3 * channels + _small_saved(load, heads)  # the convolution's input and output, and the scan's
        per_head = 2 * self.state_dim if load.on_gpu else 4 * self.state_dim + 6 * self.head_dim + 4 * _CHUNK
        scan = _scan_scratch(load, heads * per_head + keys, heads * self.state_dim * self.head_dim, FLOAT32)
        gathering = load.gathering(sum(self.projected), self.groups)
        return Activations(saved, max(2 * channels, gathering, scan + 3 * width - gating))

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


def _small_saved(load: Load, heads: float) -> float:
    """The bytes that a block saves of each head's step, decay and the like."""
    return 6 * load.tokens * heads * FLOAT32


def _scan_scratch(load: Load, per_token: float, state: float, state_itemsize: int) -> float:
    """The scratch bytes of a scan's backward pass: `per_token` values, and a `state` for each chunk and span.

    A GPU holds each of those states with its gradient. A CPU pads each span to whole chunks, and works in float32.
    """
    chunks = load.tokens / _CHUNK + load.spans / 2  # a span's last chunk is half empty on average
    if load.on_gpu:
        return load.tokens * per_token * load.itemsize + 2 * state * (chunks * state_itemsize + load.spans * FLOAT32)
    return (chunks * (_CHUNK * per_token + state) + 5 * load.spans * state) * FLOAT32


def _common_weights(site: Site, channels: int, taps: int, heads: int, width: int) -> Iterator[Weight]:
    """The weights that both kinds have: the convolution, the decay and the output projection."""
    megatron, hf = site.megatron, site.hf + site.names.recurrent
    yield weight(f"{megatron}convolution", Role.CONVOLUTION, (channels, 1, taps), f"{hf}conv1d.weight")
    yield weight(f"{megatron}log_rates", Role.DECAY, (heads,), f"{hf}A_log")
    yield weight(f"{megatron}step_bias", Role.BIAS, (heads,), f"{hf}dt_bias")
    shape = (site.hidden, width)
    yield weight(f"{megatron}out_proj.weight", Role.ATTENTION, shape, f"{hf}out_proj.weight", split="columns")
