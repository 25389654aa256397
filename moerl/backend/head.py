"""Log-probs and entropy from hidden states, a chunk of the vocabulary at a time, so that full logits never exist.

Chunks of tokens would do that too, but each would read the whole matrix, and add to its whole gradient.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moerl.backend import ops

_IMPOSSIBLE = -1e30  # finite, so that p log p is 0


def logprobs_and_entropy(
    hidden: Tensor, weight: Tensor, targets: Tensor, *, vocab: int, scale: float, chunk: int, group: Any = None
) -> tuple[Tensor, Tensor]:
    """Under softmax(`scale` * logits), the float32 log-probs of [R, n] `targets`, and the [R] entropies.

    `group`'s ranks each hold a run of the matrix's rows, of which those past `vocab` are padding. All get the same
    results, and must sum their gradients of `hidden`.
    """
    group = group if group is not None and group.size() > 1 else None
    first = group.rank() * len(weight) if group else 0
    real = min(len(weight), max(0, vocab - first))
    chunks = [slice(start, min(start + chunk, real)) for start in range(0, real, chunk)]
    return _ChunkedHead.apply(hidden, weight, targets - first, _Settings(real, scale, chunks, group))


def matmul_to_float32(left: Tensor, right: Tensor) -> Tensor:
    if left.is_cuda and left.dtype != torch.float32:  # keeps the accumulator's precision; CUDA only
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.mm(left, right).float()


@dataclass(frozen=True)
class _Settings:
    real_rows: int
    scale: float
    chunks: list[slice]
    group: Any


def _join(summaries: Tensor) -> Tensor:
    """The whole's [2, R] log-sums and entropies, from those of [parts, 2, R] separate softmaxes."""
    log_sums, entropies = summaries.unbind(1)
    log_shares = log_sums.log_softmax(0)
    return torch.stack([log_sums.logsumexp(0), (log_shares.exp() * (entropies - log_shares)).sum(0)])


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, how: _Settings) -> tuple[Tensor, Tensor]:
        picked = hidden.new_zeros(targets.shape, dtype=torch.float32)
        # The extra part stands for a rank that holds only padding.
        parts = picked.new_zeros(len(how.chunks) + 1, 2, len(hidden))
        parts[-1, 0] = _IMPOSSIBLE
        for part, chunk in zip(parts, how.chunks, strict=False):
            logits = matmul_to_float32(hidden, weight[chunk].T)
            ops.active.summarise_logits(logits, how.scale, targets - chunk.start, picked, part)
            del logits  # or they stay while the next chunk's are made
        summary = _join(parts)
        if how.group and how.group.size() > 1 and len(hidden):
            by_rank = [torch.empty_like(summary) for _ in range(how.group.size())]
            dist.all_gather(by_rank, summary, how.group)
            dist.all_reduce(picked, group=how.group)
            summary = _join(torch.stack(by_rank))
        ctx.save_for_backward(hidden, weight, targets, summary)
        ctx.how = how
        ctx.set_materialize_grads(False)
        return picked - summary[0, :, None], summary[1].clone()

    @staticmethod
    def backward(ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        (hidden, weight, targets, summary), how = ctx.saved_tensors, ctx.how
        grads = summary.new_zeros(targets.shape) if grad_logprobs is None else grad_logprobs, grad_entropy
        grad_hidden, grad_weight = torch.zeros_like(hidden, dtype=torch.float32), None
        if ctx.needs_input_grad[1]:
            grad_weight = torch.empty_like(weight)
            grad_weight[how.real_rows :] = 0
        for chunk in how.chunks:
            logits, places = matmul_to_float32(hidden, weight[chunk].T), targets - chunk.start
            grad_logits = ops.active.logits_backward(logits, how.scale, places, summary, *grads, hidden.dtype)
            grad_hidden += matmul_to_float32(grad_logits, weight[chunk])
            if grad_weight is not None:
                torch.mm(grad_logits.T, hidden, out=grad_weight[chunk])
            del logits, grad_logits
        return grad_hidden.to(hidden.dtype), grad_weight, None, None
