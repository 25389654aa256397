"""A packed micro-batch as the layers see it: what they need to know about it, and what they record about it."""

import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor

from moerl.backend import parallel
from moerl.backend.flash import Spans
from moerl.backend.moe.dispatch import Dispatch, plan_replay
from moerl.backend.recurrence import Lineage
from moerl.batch import MicroBatch
from moerl.models.architecture import Architecture
from moerl.models.blocks.feed_forward import expert_tiles
from moerl.routing import RouterInputs, RouterTrace


class SharedPrompts(NamedTuple):
    """Where a micro-batch's shared prompts lie among its tokens, and where the responses to them lie."""

    spans: Spans
    """Pairs all responses to a prompt, as one run of queries, with that prompt's keys."""
    responses: slice
    prompts: slice

    @classmethod
    def of(cls, batch: MicroBatch) -> Self | None:
        """Find the shared prompts of `batch`. Returns None if it has none."""
        if not (queries := tuple(filter(None, batch.continuations))):
            return None
        keys, end = batch.lengths[: len(queries)], len(batch.tokens)
        return cls(Spans(queries, keys, False, batch.tokens.device), slice(end - sum(queries), end), slice(sum(keys)))


@dataclass(kw_only=True)
class Packed(PackedSeqParams):
    """Megatron's `PackedSeqParams` for one micro-batch, extended with rope's angles and the routers' inputs and trace.

    Megatron hands it to every block, and again when it recomputes that block. So routes stay with their tokens:
    there is no queue to fall out of step and no state to clear.
    """

    tokens: Tensor
    """The token ids, padded with one more span for TP and CP ranks to divide. All else sees only the real T."""
    spans: Spans
    shared: SharedPrompts | None
    lineage: Lineage
    """Which span continues which prompt."""
    cos: Tensor
    """[padded T, 1, rope_dim / 2], the cosines of rope's angles."""
    sin: Tensor
    router_inputs: RouterInputs
    trace: RouterTrace
    """The routers' decisions, which each layer's router fills in."""
    replayed: Tensor | None = None
    """`router_inputs.replayed` on the device."""
    dispatches: dict[int, Dispatch] = field(default_factory=dict)
    """Where the tokens go, by a layer's place among the L. Replay fills it in beforehand, and otherwise each layer."""
    is_recomputing: bool = False
    """Whether a block is being run again for its gradient."""
    last_offloaded: Any = None
    """The latest input of a recomputed block to have left for host memory."""
    layer_outputs: Tensor | None = None
    """[T, layers, hidden]. If it is set, each layer records its output here."""
    _windows: dict[int, tuple[Spans, Tensor | None]] = field(default_factory=dict)

    @classmethod
    def describe(
        cls,
        batch: MicroBatch,
        arch: Architecture,
        rope: tuple[Tensor, float],
        dtype: torch.dtype,
        router_inputs: RouterInputs,
    ) -> Self:
        """Build the parameters for `batch`. `rope` is the frequencies and the scale that `ModelSpec.rope` gives.

        All expert-parallel (EP) ranks call it together.
        """
        frequencies, scale = rope
        padding = -len(batch.tokens) % parallel.layout().sequence
        angles = F.pad(batch.positions, (0, padding))[:, None, None].float() * frequencies
        lengths = (*batch.lengths, padding) if padding else batch.lengths
        parents = (*batch.parents, -1) if padding else batch.parents
        packed = cls(
            tokens=F.pad(batch.tokens, (0, padding)),
            spans=Spans(lengths, lengths, True, batch.tokens.device),
            shared=SharedPrompts.of(batch),
            lineage=Lineage(lengths, parents, batch.tokens.device),
            cos=(angles.cos() * scale).to(dtype),
            sin=(angles.sin() * scale).to(dtype),
            router_inputs=router_inputs,
            trace=RouterTrace.blank(batch.tokens, arch.moe_layers, arch.experts, arch.top_k),
        )
        packed.qkv_format = "thd"
        packed.cu_seqlens_q, packed.cu_seqlens_kv, packed.max_seqlen_q, packed.max_seqlen_kv = packed.spans.bounds
        if arch.moe:
            packed._replay(arch, batch.is_filler)
        return packed

    def _replay(self, arch: Architecture, is_filler: bool) -> None:
        """Take the routes to replay to the device, and plan the dispatch of this stage's layers from them."""
        routes, layout = self.router_inputs.replayed, parallel.layout()
        if routes is None and is_filler:  # any will do, and the other ranks need not wait to learn them
            routes = torch.arange(arch.top_k, dtype=torch.int16).expand(1, arch.moe_layers, -1)
        self.replayed = None if routes is None else parallel.to_device(routes)
        layers = layout.stage_layers(parallel.stage(), arch.layers)
        rows = range(*np.searchsorted(arch.moe_layer_numbers, [layers.start, layers.stop]))
        if rows and expert_tiles(len(self.tokens) // layout.sequence, layout.expert) == 1:
            on_host, on_device = (
                None if whole is None else self.local_tokens(whole[:, rows.start : rows.stop])
                for whole in (routes, self.replayed)
            )
            self.dispatches = dict(zip(rows, plan_replay(on_host, on_device, len(rows), arch.experts), strict=False))

    @property
    def embedded_tokens(self) -> Tensor:
        """This CP rank's token ids. The embedding divides them further among the TP ranks."""
        context = parallel.context_group()
        return self.tokens if context is None else self.tokens.chunk(context.size())[context.rank()]

    def windowed(self, window: int) -> tuple[Spans, Tensor | None]:
        """The spans for attention within a window, and the tokens that are their keys, unless that is each once.

        Responses stand at different distances from their prompt, so they cannot attend to it as one span. Each gets a
        copy of the end of its prompt's keys instead.
        """
        if window not in self._windows:
            lengths, parents = np.array(self.lineage.lengths), np.array(self.lineage.parents)
            ends, copied = lengths.cumsum(), np.where(parents < 0, 0, np.minimum(window - 1, lengths[parents]))
            sizes = np.column_stack([copied, lengths]).flatten()
            shifts = np.column_stack([ends[parents], ends]).flatten() - sizes.cumsum()
            rows = torch.from_numpy(np.arange(sizes.sum()) + shifts.repeat(sizes))
            spans = Spans(self.lineage.lengths, tuple((copied + lengths).tolist()), True, self.tokens.device, window)
            self._windows[window] = spans, rows.to(self.tokens.device, non_blocking=True) if copied.any() else None
        return self._windows[window]

    def all_tokens(self, local: Tensor, sum_gradients: bool = False) -> Tensor:
        """Gather [T, n] from the [t, 1, n] of each tensor-parallel (TP) and context-parallel (CP) rank.

        Without `sum_gradients`, all those ranks must compute the same thing from the result.
        """
        whole = gather_from_sequence_parallel_region(local, sum_gradients, parallel.sequence_group()).squeeze(1)
        # Even a slice of everything would copy the gradient.
        return whole if len(whole) == len(self.trace.margin) else whole[: len(self.trace.margin)]

    def local_tokens(self, whole: Tensor) -> Tensor:
        """This rank's [t, ...] of [T, ...]. Padding tokens get zeros."""
        if (group := parallel.sequence_group()).size() == 1:
            return whole
        count = len(self.tokens) // group.size()
        own = whole[group.rank() * count :][:count]
        return torch.cat([own, own.new_zeros(count - len(own), *own.shape[1:])])

    def send(self, hidden: Tensor) -> Tensor:
        """Pack `hidden` as the next pipeline stage's input.

        The layers' records follow it as raw bytes, so that the last stage has those of every layer.
        """
        records = torch.cat(self._records())
        raw = F.pad(records, (0, -len(records) % hidden.itemsize)).view(hidden.dtype)
        return torch.cat([hidden.flatten(), raw])[:, None, None]

    def receive(self, sent: Tensor, width: int) -> Tensor:
        """Unpack what the previous stage's `send` made: copy its records into ours, and return the hidden states."""
        rows, flat = len(self.tokens) // parallel.layout().sequence, sent.flatten()
        raw, records = flat.detach()[rows * width :].view(torch.uint8), self._records()
        for record, start in zip(records, itertools.accumulate(map(len, records), initial=0), strict=False):
            record.copy_(raw[start : start + len(record)])
        return flat[: rows * width].view(rows, 1, width)

    def _records(self) -> list[Tensor]:
        """Byte views of what the layers record: the router trace, and any layer outputs."""
        records = [*vars(self.trace).values(), self.layer_outputs]
        return [record.view(-1).view(torch.uint8) for record in records if record is not None]
