"""Log-probs and entropy from hidden states, a chunk of tokens at a time, so that full logits never exist."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_IMPOSSIBLE = -1e30  # finite, so that p log p is 0


def logprobs_and_entropy(
    hidden: Tensor, weight: Tensor, targets: Tensor, *, vocab: int, scale: float, chunk_tokens: int, group: Any = None
) -> tuple[Tensor, Tensor]:
    """Under softmax(`scale` * logits), the float32 log-probs of [R, n] `targets`, and the [R] entropies.

    `group`'s ranks each hold a run of the matrix's rows, of which those past `vocab` are padding. All get the same
    results, and must sum their gradients of `hidden`.
    """
    group = group if group is not None and group.size() > 1 else None
    first = group.rank() * len(weight) if group else 0
    chunks = [slice(start, start + chunk_tokens) for start in range(0, len(hidden), chunk_tokens)]
    return _ChunkedHead.apply(hidden, weight, targets - first, _Settings(max(0, vocab - first), scale, chunks, group))


def scaled_logits(hidden: Tensor, weight: Tensor, scale: float) -> Tensor:
    return _matmul_to_float32(hidden, weight.T).mul_(scale)


def _matmul_to_float32(left: Tensor, right: Tensor) -> Tensor:
    if left.is_cuda and left.dtype != torch.float32:  # keeps the accumulator's precision; CUDA only
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.mm(left, right).float()


@dataclass(frozen=True)
class _Settings:
    real_rows: int
    scale: float
    chunks: list[slice]
    group: Any

    def logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        logits = scaled_logits(hidden, weight, self.scale)
        logits[:, self.real_rows :] = _IMPOSSIBLE
        return logits


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, how: _Settings) -> tuple[Tensor, Tensor]:
        places = targets.clamp(0, len(weight) - 1)
        is_own = places == targets
        logprobs = hidden.new_empty(targets.shape, dtype=torch.float32)
        entropy, log_sums = logprobs.new_empty(len(hidden)), logprobs.new_empty(len(hidden), 1)
        for rows in how.chunks:
            logits = how.logits(hidden[rows], weight)
            log_sum = logits.logsumexp(-1, keepdim=True)
            if how.group:
                by_rank = [torch.empty_like(log_sum) for _ in range(how.group.size())]
                dist.all_gather(by_rank, log_sum, how.group)
                log_sum = torch.stack(by_rank).logsumexp(0)
            log_sums[rows] = log_sum
            logprobs[rows] = logits.sub_(log_sum).gather(1, places[rows]) * is_own[rows]
            entropy[rows] = -logits.exp().mul_(logits).sum(-1)
        for result in (logprobs, entropy) if how.group and len(hidden) else ():
            dist.all_reduce(result, group=how.group)
        ctx.save_for_backward(hidden, weight, places, is_own, entropy, log_sums)
        ctx.how = how
        ctx.set_materialize_grads(False)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        (hidden, weight, places, is_own, entropy, log_sums), how = ctx.saved_tensors, ctx.how
        if grad_logprobs is None:
            grad_logprobs = entropy.new_zeros(places.shape)
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for rows in how.chunks:
            # By the logits, a log-prob's gradient is onehot - p, and the entropy's is -p (log p + entropy).
            log_p = how.logits(hidden[rows], weight).sub_(log_sums[rows])
            on_target = grad_logprobs[rows] * how.scale
            on_all = on_target.sum(1, keepdim=True)
            if grad_entropy is not None:
                on_all = (log_p + entropy[rows, None]).mul_(grad_entropy[rows, None] * how.scale).add_(on_all)
            grad_logits = log_p.exp_().mul_(on_all.neg_()).scatter_add_(1, places[rows], on_target * is_own[rows])
            grad_logits = grad_logits.to(hidden.dtype)
            grad_hidden[rows] = grad_logits @ weight
            if grad_weight is not None:
                grad_weight += _matmul_to_float32(grad_logits.T, hidden[rows])
            del log_p, on_all, grad_logits  # or they stay while the next chunk's are made
        return grad_hidden, None if grad_weight is None else grad_weight.to(weight.dtype), None, None
