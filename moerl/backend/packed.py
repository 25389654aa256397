"""What the layers need to know about a micro-batch."""

import itertools
from dataclasses import dataclass, field
from typing import Self

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from moerl.data.batch import MicroBatch
from moerl.routing.steering import RouterTrace, Steering


@dataclass(kw_only=True)
class Packed(PackedSeqParams):
    """Megatron hands this to every attention and router call, and again when it recomputes that call.

    So routes stay with their tokens: there is no queue to fall out of step and no state to clear.
    """

    lengths: tuple[int, ...]
    cos: Tensor
    """[T, 1, head_dim / 2]"""
    sin: Tensor
    steering: Steering
    traces: dict[int, RouterTrace] = field(default_factory=dict)
    """Filled in by each layer's router."""

    @classmethod
    def describe(cls, batch: MicroBatch, rope: tuple[Tensor, float], dtype: torch.dtype, steering: Steering) -> Self:
        frequencies, scale = rope
        angles = batch.positions[:, None, None].float() * frequencies
        packed = cls(
            lengths=batch.lengths,
            cos=(angles.cos() * scale).to(dtype),
            sin=(angles.sin() * scale).to(dtype),
            steering=steering,
        )
        boundaries = list(itertools.accumulate(batch.lengths, initial=0))
        packed.qkv_format = "thd"
        packed.cu_seqlens_q = packed.cu_seqlens_kv = batch.tokens.new_tensor(boundaries, dtype=torch.int32)
        packed.max_seqlen_q = packed.max_seqlen_kv = max(batch.lengths)
        return packed
