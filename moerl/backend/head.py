"""The output head: log-probs and entropy from hidden states, a chunk of the vocabulary at a time.

So the full logits never exist. Chunks of tokens would achieve that too, but each would read the whole matrix, and add
to its whole gradient.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from moerl.backend import cpu_matmul, ops

_IMPOSSIBLE = -1e30  # finite, so that p log p is 0


class Truncation(NamedTuple):
    """The kept sets of truncated sampling, as N pairs of a row and a token. Every row has at least one."""

    rows: Tensor
    ids: Tensor
    columns: int
    """How many of the targets' first columns are normalised over the kept sets."""


def logprobs_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    vocab: int,
    scale: float,
    chunk: int,
    group: Any = None,
    truncation: Truncation | None = None,
) -> tuple[Tensor, Tensor]:
    """The float32 log-probs of the [R, n] `targets`, and the [R] entropies, under softmax(`scale` * logits).

    `group`'s ranks each hold a run of the matrix's rows, of which those past `vocab` are padding. All get the same
    results, and must sum their gradients of `hidden`. The entropies are the whole vocabulary's under any `truncation`.
    """
    group = group if group is not None and group.size() > 1 else None
    first = group.rank() * len(weight) if group else 0
    real = min(len(weight), max(0, vocab - first))
    chunks = [slice(start, min(start + chunk, real)) for start in range(0, real, chunk)]
    head = _HeadShard(real, scale, chunks, group)
    if truncation is None:
        return _ChunkedHead.apply(hidden, weight, targets - first, None, None, head)[:2]

    kept_rows, kept_ids, columns = truncation
    truncated = targets[:, :columns]
    own_rows = torch.arange(len(targets), device=targets.device)[:, None].expand_as(truncated)
    rows, ids = torch.cat([kept_rows, own_rows.flatten()]), torch.cat([kept_ids, truncated.flatten()])
    whole, entropy, logits = _ChunkedHead.apply(hidden, weight, targets - first, rows, ids - first, head)
    of_kept, of_targets = logits.double().split([len(kept_ids), truncated.numel()])
    logprobs = (of_targets.view_as(truncated) - _log_sums(of_kept, kept_rows, len(targets))[:, None]).float()
    # Even an empty slice of `whole` would get a gradient, for which every logit would be computed again.
    return logprobs if columns == targets.shape[1] else torch.cat([logprobs, whole[:, columns:]], 1), entropy


def _log_sums(logits: Tensor, rows: Tensor, count: int) -> Tensor:
    """The logsumexp of each of `count` rows' `logits`. Pass float64, in which a GPU's order of adding does not show."""
    peaks = logits.new_full((count,), _IMPOSSIBLE).scatter_reduce_(0, rows, logits.detach(), "amax")
    return peaks + torch.zeros_like(peaks).index_add(0, rows, (logits - peaks[rows]).exp()).log()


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


def _places_in(chunk: slice, rows: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Where pairs of a row and a token lie in a chunk's flattened logits, and which of them are in it at all."""
    within = ids.clamp(chunk.start, chunk.stop - 1)
    return torch.add(within - chunk.start, rows, alpha=chunk.stop - chunk.start), within == ids


class _ChunkedHead(torch.autograd.Function):
    """Saves no logits: the backward pass computes each chunk's again.

    Beside the log-probs and the entropies, it returns the scaled logits of any pairs of `rows` and `ids`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        rows: Tensor | None,
        ids: Tensor | None,
        head: _HeadShard,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        picked = hidden.new_zeros(targets.shape, dtype=torch.float32)
        of_pairs = None if ids is None else picked.new_zeros(len(ids))
        # The extra part stands for a rank that holds only padding.
        parts = picked.new_zeros(len(head.chunks) + 1, 2, len(hidden))
        parts[-1, 0] = _IMPOSSIBLE
        for part, chunk in zip(parts, head.chunks, strict=False):
            logits = matmul_to_float32(hidden, weight[chunk].T)
            if of_pairs is not None:
                assert rows is not None and ids is not None
                places, is_inside = _places_in(chunk, rows, ids)
                of_pairs = torch.where(is_inside, logits.flatten().gather(0, places), of_pairs)
            ops.active.summarise_logits(logits, head.scale, targets - chunk.start, picked, part)
            del logits  # or they stay while the next chunk's are made
        summary = _join_summaries(parts)
        if head.group and len(hidden):
            by_rank = [torch.empty_like(summary) for _ in range(head.group.size())]
            dist.all_gather(by_rank, summary, head.group)
            dist.all_reduce(picked, group=head.group)
            if of_pairs is not None:
                dist.all_reduce(of_pairs, group=head.group)
            summary = _join_summaries(torch.stack(by_rank))
        ctx.save_for_backward(hidden, weight, targets, rows, ids, summary)
        ctx.head = head
        ctx.set_materialize_grads(False)
        return picked - summary[0, :, None], summary[1].clone(), None if of_pairs is None else of_pairs * head.scale

    @staticmethod
    def backward(
        ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None, grad_pairs: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, rows, ids, summary = ctx.saved_tensors
        head, needs_logits = ctx.head, grad_logprobs is not None or grad_entropy is not None
        if grad_logprobs is None:
            grad_logprobs = summary.new_zeros(targets.shape)
        grads = grad_logprobs, grad_entropy
        grad_hidden, grad_weight = torch.zeros_like(hidden, dtype=torch.float32), None
        if ctx.needs_input_grad[1]:
            grad_weight = torch.empty_like(weight)
            grad_weight[head.real_rows :] = 0
        # A likely token's gradient as a target nearly cancels that as a kept one, so they are added before rounding.
        dtype = hidden.dtype if grad_pairs is None else torch.float32
        for chunk in head.chunks:
            if needs_logits:
                logits, places = matmul_to_float32(hidden, weight[chunk].T), targets - chunk.start
                grad_logits = ops.active.logits_backward(logits, head.scale, places, summary, *grads, dtype)
                del logits
            else:
                grad_logits = hidden.new_zeros(len(hidden), chunk.stop - chunk.start, dtype=dtype)
            if grad_pairs is not None:
                places, is_inside = _places_in(chunk, rows, ids)
                grad_logits.view(-1).index_add_(0, places, grad_pairs * is_inside, alpha=head.scale)
                grad_logits = grad_logits.to(hidden.dtype)
            grad_hidden += matmul_to_float32(grad_logits, weight[chunk])
            if grad_weight is not None:
                torch.mm(grad_logits.T, hidden, out=grad_weight[chunk])
            del grad_logits
        return grad_hidden.to(hidden.dtype), grad_weight, None, None, None, None
