"""The output head: log-probs and entropy from hidden states, a chunk of the vocabulary at a time.

So the full logits never exist. Chunks of tokens would achieve that too, but each would read the whole matrix, and add
to its whole gradient.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moerl.backend import cpu_matmul, ops

_IMPOSSIBLE = -1e30  # finite, so that p log p is 0


def logprobs_and_entropy(
    hidden: Tensor, weight: Tensor, targets: Tensor, *, vocab: int, scale: float, chunk: int, group: Any = None
) -> tuple[Tensor, Tensor]:
    """The float32 log-probs of the [R, n] `targets`, and the [R] entropies, under softmax(`scale` * logits).

    `group`'s ranks each hold a run of the matrix's rows, of which those past `vocab` are padding. All get the same
    results, and must sum their gradients of `hidden`.
    """
    group = group if group is not None and group.size() > 1 else None
    first = group.rank() * len(weight) if group else 0
    real = min(len(weight), max(0, vocab - first))
    chunks = [slice(start, min(start + chunk, real)) for start in range(0, real, chunk)]
    return _ChunkedHead.apply(hidden, weight, targets - first, _HeadShard(real, scale, chunks, group))


def matmul_to_float32(left: Tensor, right: Tensor) -> Tensor:
    if left.is_cuda and left.dtype != torch.float32:  # keeps the accumulator's precision; CUDA only
        return torch.mm(left, right, out_dtype=torch.float32)
    if cpu_matmul.suits(left):
        return cpu_matmul.multiply(left, right[None], [len(left)])
    return torch.mm(left, right).float()


@dataclass(frozen=True)
class _HeadShard:
    """This rank's rows of the output matrix, in chunks, and the scale of their logits."""

    real_rows: int
    """The rows that are not padding."""
    scale: float
    chunks: list[slice]
    group: Any
    """The tensor-parallel (TP) group, or None if this rank has the whole matrix."""


def _join_summaries(summaries: Tensor) -> Tensor:
    """Join the [parts, 2, R] log-sums and entropies of separate softmaxes into the [2, R] of one softmax over all."""
    log_sums, entropies = summaries.unbind(1)
    log_shares = log_sums.log_softmax(0)
    return torch.stack([log_sums.logsumexp(0), (log_shares.exp() * (entropies - log_shares)).sum(0)])


class _ChunkedHead(torch.autograd.Function):
    """Saves no logits: the backward pass computes each chunk's again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, head: _HeadShard) -> tuple[Tensor, Tensor]:
        picked = hidden.new_zeros(targets.shape, dtype=torch.float32)
        # The extra part stands for a rank that holds only padding.
        parts = picked.new_zeros(len(head.chunks) + 1, 2, len(hidden))
        parts[-1, 0] = _IMPOSSIBLE
        for part, chunk in zip(parts, head.chunks, strict=False):
            logits = matmul_to_float32(hidden, weight[chunk].T)
            ops.active.summarise_logits(logits, head.scale, targets - chunk.start, picked, part)
            del logits  # or they stay while the next chunk's are made
        summary = _join_summaries(parts)
        if head.group and len(hidden):
            by_rank = [torch.empty_like(summary) for _ in range(head.group.size())]
            dist.all_gather(by_rank, summary, head.group)
            dist.all_reduce(picked, group=head.group)
            summary = _join_summaries(torch.stack(by_rank))
        ctx.save_for_backward(hidden, weight, targets, summary)
        ctx.head = head
        ctx.set_materialize_grads(False)
        return picked - summary[0, :, None], summary[1].clone()

    @staticmethod
    def backward(ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, summary = ctx.saved_tensors
        head = ctx.head
        if grad_logprobs is None:
            grad_logprobs = summary.new_zeros(targets.shape)
        grads = grad_logprobs, grad_entropy
        grad_hidden, grad_weight = torch.zeros_like(hidden, dtype=torch.float32), None
        if ctx.needs_input_grad[1]:
            grad_weight = torch.empty_like(weight)
            grad_weight[head.real_rows :] = 0
        for chunk in head.chunks:
            logits, places = matmul_to_float32(hidden, weight[chunk].T), targets - chunk.start
            grad_logits = ops.active.logits_backward(logits, head.scale, places, summary, *grads, hidden.dtype)
            grad_hidden += matmul_to_float32(grad_logits, weight[chunk])
            if grad_weight is not None:
                torch.mm(grad_logits.T, hidden, out=grad_weight[chunk])
            del logits, grad_logits
        return grad_hidden.to(hidden.dtype), grad_weight, None, None
