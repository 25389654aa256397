"""Log-probs and entropy from hidden states, a chunk of the vocabulary at a time, so that full logits never exist.

Chunks of tokens would do that too, but each would read the whole matrix, and add to its whole gradient.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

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


def _places(targets: Tensor, chunk: slice) -> tuple[Tensor, Tensor]:
    """Within the chunk, and which of the targets are in it at all."""
    places = targets.clamp(chunk.start, chunk.stop - 1)
    return places - chunk.start, places == targets


def _join(log_sums: Tensor, entropies: Tensor) -> tuple[Tensor, Tensor]:
    """The whole's, from those of [parts, R] separate softmaxes."""
    log_shares = log_sums.log_softmax(0)
    return log_sums.logsumexp(0), (log_shares.exp() * (entropies - log_shares)).sum(0)


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, how: _Settings) -> tuple[Tensor, Tensor]:
        picked = hidden.new_zeros(targets.shape, dtype=torch.float32)
        # The extra part stands for a rank that holds only padding.
        parts = picked.new_zeros(2, len(how.chunks) + 1, len(hidden))
        parts[0, -1] = _IMPOSSIBLE
        for index, chunk in enumerate(how.chunks):
            logits, (places, is_in) = scaled_logits(hidden, weight[chunk], how.scale), _places(targets, chunk)
            picked += logits.gather(1, places) * is_in
            peak = logits.amax(-1)
            powers = logits.sub_(peak[:, None]).exp()
            total = powers.sum(-1)
            parts[0, index] = peak + total.log()
            parts[1, index] = total.log() - powers.mul_(logits).sum(-1) / total
            del logits, powers  # or they stay while the next chunk's are made
        log_sums, entropy = _join(*parts)
        if how.group and len(hidden):
            by_rank = [picked.new_empty(2, len(hidden)) for _ in range(how.group.size())]
            dist.all_gather(by_rank, torch.stack([log_sums, entropy]), how.group)
            dist.all_reduce(picked, group=how.group)
            log_sums, entropy = _join(*torch.stack(by_rank, dim=1))
        ctx.save_for_backward(hidden, weight, targets, entropy, log_sums)
        ctx.how = how
        ctx.set_materialize_grads(False)
        return picked - log_sums[:, None], entropy

    @staticmethod
    def backward(ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        (hidden, weight, targets, entropy, log_sums), how = ctx.saved_tensors, ctx.how
        on_target = entropy.new_zeros(targets.shape) if grad_logprobs is None else grad_logprobs * how.scale
        grad_hidden, grad_weight = torch.zeros_like(hidden, dtype=torch.float32), None
        if ctx.needs_input_grad[1]:
            grad_weight = torch.empty_like(weight)
            grad_weight[how.real_rows :] = 0
        for chunk in how.chunks:
            # By the logits, a log-prob's gradient is onehot - p, and the entropy's is -p (log p + entropy).
            log_p = scaled_logits(hidden, weight[chunk], how.scale).sub_(log_sums[:, None])
            on_all, (places, is_in) = on_target.sum(1, keepdim=True), _places(targets, chunk)
            if grad_entropy is not None:
                on_all = (log_p + entropy[:, None]).mul_(grad_entropy[:, None] * how.scale).add_(on_all)
            grad_logits = log_p.exp_().mul_(on_all.neg_()).scatter_add_(1, places, on_target * is_in).to(hidden.dtype)
            grad_hidden += _matmul_to_float32(grad_logits, weight[chunk])
            if grad_weight is not None:
                torch.mm(grad_logits.T, hidden, out=grad_weight[chunk])
            del log_p, on_all, grad_logits
        return grad_hidden.to(hidden.dtype), grad_weight, None, None
