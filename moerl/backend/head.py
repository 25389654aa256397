"""Log-probs and entropy from hidden states, a chunk of tokens at a time, so that full logits never exist."""

from typing import Any

import torch
from torch import Tensor


def logprobs_and_entropy(
    hidden: Tensor, weight: Tensor, targets: Tensor, *, vocab: int, scale: float, chunk_tokens: int
) -> tuple[Tensor, Tensor]:
    """Under softmax(`scale` * logits), the float32 log-probs of [R, n] `targets`, and the [R] entropies.

    Rows of `weight` past `vocab` are padding.
    """
    return _ChunkedHead.apply(hidden, weight, targets, vocab, scale, chunk_tokens)


def _matmul_to_float32(left: Tensor, right: Tensor) -> Tensor:
    if left.is_cuda and left.dtype != torch.float32:  # keeps the accumulator's precision; CUDA only
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.mm(left, right).float()


def log_distribution(hidden: Tensor, weight: Tensor, scale: float) -> Tensor:
    """[R, vocabulary], in float32."""
    return _matmul_to_float32(hidden, weight.T).mul_(scale).log_softmax(-1)


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, vocab: int, scale: float, chunk_tokens: int
    ) -> tuple[Tensor, Tensor]:
        logprobs, entropy = (hidden.new_empty(shape, dtype=torch.float32) for shape in (targets.shape, len(hidden)))
        chunks = [slice(start, start + chunk_tokens) for start in range(0, len(hidden), chunk_tokens)]
        for rows in chunks:
            log_p = log_distribution(hidden[rows], weight[:vocab], scale)
            logprobs[rows] = log_p.gather(1, targets[rows])
            entropy[rows] = -log_p.exp().mul_(log_p).sum(-1)
        ctx.save_for_backward(hidden, weight, targets, entropy)
        ctx.vocab, ctx.scale, ctx.chunks = vocab, scale, chunks
        ctx.set_materialize_grads(False)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, entropy = ctx.saved_tensors
        real_rows = weight[: ctx.vocab]
        if grad_logprobs is None:
            grad_logprobs = entropy.new_zeros(targets.shape)
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for rows in ctx.chunks:
            # By the logits, a log-prob's gradient is onehot - p, and the entropy's is -p (log p + entropy).
            log_p = log_distribution(hidden[rows], real_rows, ctx.scale)
            on_target = grad_logprobs[rows] * ctx.scale
            on_all = on_target.sum(1, keepdim=True)
            if grad_entropy is not None:
                on_all = (log_p + entropy[rows, None]).mul_(grad_entropy[rows, None] * ctx.scale).add_(on_all)
            grad_logits = log_p.exp_().mul_(-on_all).scatter_add_(1, targets[rows], on_target).to(hidden.dtype)
            grad_hidden[rows] = grad_logits @ real_rows
            if grad_weight is not None:
                grad_weight[: ctx.vocab] += _matmul_to_float32(grad_logits.T, hidden[rows])
        return grad_hidden, None if grad_weight is None else grad_weight.to(weight.dtype), None, None, None, None
