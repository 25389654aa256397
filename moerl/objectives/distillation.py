import torch
from torch import Tensor

# The mass outside the top k is 1 less a float32 sum, which resolves no finer than this.
_SMALLEST_REST = 1e-6


def top_k_kl(student: Tensor, teacher: Tensor) -> Tensor:
    """[R] KL(student, teacher), from their [R, k] log-probs of the teacher's likeliest tokens.

    All other tokens count as one. Renormalising over the k instead would not mind a student that avoids them all.
    A teacher's log-prob of -inf marks an unused place.
    """
    is_used = teacher.isfinite()
    own, theirs = student.exp() * is_used, teacher.exp()
    own_rest, their_rest = ((1 - p.sum(-1)).clamp(min=_SMALLEST_REST) for p in (own, theirs))
    return (own * torch.where(is_used, student - teacher, 0)).sum(-1) + own_rest * (own_rest / their_rest).log()
