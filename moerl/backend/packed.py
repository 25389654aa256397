"""What the layers need to know about a micro-batch, and what they note down about it."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor

from moerl.backend import parallel
from moerl.backend.attention import Spans
from moerl.batch import MicroBatch
from moerl.models.architecture import Architecture
from moerl.routing import RouterInputs, RouterTrace


class SharedPrompts(NamedTuple):
    spans: Spans
    responses: slice
    prompts: slice

    @classmethod
    def of(cls, batch: MicroBatch) -> Self | None:
        if not (queries := tuple(filter(None, batch.continuations))):
            return None
        keys, end = batch.lengths[: len(queries)], len(batch.tokens)
        return cls(Spans(queries, keys, False, batch.tokens.device), slice(end - sum(queries), end), slice(sum(keys)))


@dataclass(kw_only=True)
class Packed(PackedSeqParams):
    """Megatron hands this to every attention and router call, and again when it recomputes that call.

    So routes stay with their tokens: there is no queue to fall out of step and no state to clear.
    """

    tokens: Tensor
    """Padded with one more span, until the tensor-parallel ranks can divide them. All else sees only the real T."""
    spans: Spans
    shared: SharedPrompts | None
    cos: Tensor
    """[padded T, 1, rope_dim / 2]"""
    sin: Tensor
    router_inputs: RouterInputs
    trace: RouterTrace
    """Filled in by each layer's router."""
    layer_outputs: Tensor | None = None
    """[T, layers, hidden], filled in if it is there."""

    @classmethod
    def describe(
        cls,
        batch: MicroBatch,
        arch: Architecture,
        rope: tuple[Tensor, float],
        dtype: torch.dtype,
        router_inputs: RouterInputs,
    ) -> Self:
        (frequencies, scale), padding = rope, -len(batch.tokens) % parallel.layout().tensor
        angles = F.pad(batch.positions, (0, padding))[:, None, None].float() * frequencies
        lengths = (*batch.lengths, padding) if padding else batch.lengths
        packed = cls(
            tokens=F.pad(batch.tokens, (0, padding)),
            spans=Spans(lengths, lengths, True, batch.tokens.device),
            shared=SharedPrompts.of(batch),
            cos=(angles.cos() * scale).to(dtype),
            sin=(angles.sin() * scale).to(dtype),
            router_inputs=router_inputs,
            trace=RouterTrace.blank(batch.tokens, arch.moe_layers, arch.experts, arch.top_k),
        )
        packed.qkv_format = "thd"
        packed.cu_seqlens_q, packed.cu_seqlens_kv, packed.max_seqlen_q, packed.max_seqlen_kv = packed.spans.bounds
        return packed

    def all_tokens(self, own: Tensor, sum_gradients: bool = False) -> Tensor:
        """[T, n] from each tensor-parallel rank's [t, 1, n]. Without `sum_gradients`, all must do the same with it."""
        whole = gather_from_sequence_parallel_region(own, tensor_parallel_output_grad=sum_gradients)
        return whole.squeeze(1)[: len(self.trace.logits)]

    def local_tokens(self, whole: Tensor, filler: Tensor) -> Tensor:
        """This rank's [t, n] of [T, n]. Padding tokens get the [n] `filler`."""
        if (group := parallel.tensor_group()).size() == 1:
            return whole
        padded = torch.cat([whole, filler.expand(len(self.tokens) - len(whole), -1)])
        return padded.chunk(group.size())[group.rank()]

    def send(self, hidden: Tensor) -> Tensor:
        """The next stage's input. The notes ride behind `hidden` as raw bytes, so the last stage has every layer's."""
        notes = torch.cat(self._notes())
        cargo = F.pad(notes, (0, -len(notes) % hidden.itemsize)).view(hidden.dtype)
        return torch.cat([hidden.flatten(), cargo])[:, None, None]

    def receive(self, sent: Tensor, width: int) -> Tensor:
        rows, flat = len(self.tokens) // parallel.layout().tensor, sent.flatten()
        cargo, notes = flat.detach()[rows * width :].view(torch.uint8), self._notes()
        for own, start in zip(notes, itertools.accumulate(map(len, notes), initial=0), strict=False):
            own.copy_(cargo[start : start + len(own)])
        return flat[: rows * width].view(rows, 1, width)

    def _notes(self) -> list[Tensor]:
        notes = [*vars(self.trace).values(), self.layer_outputs]
        return [note.view(-1).view(torch.uint8) for note in notes if note is not None]
