"""From a router's [T, E] float32 logits to experts and gates."""

import torch
import torch.nn.functional as F
from torch import Tensor


def log_scores(logits: Tensor, sigmoid: bool) -> Tensor:
    """Their softmax is each expert's share of the scores, whichever kind those are."""
    return F.logsigmoid(logits) if sigmoid else logits


def biased_scores(logits: Tensor, bias: Tensor, groups: int, top_groups: int) -> Tensor:
    """What a sigmoid router ranks experts by. A group counts for its best two, and only the best groups stay in."""
    scores = logits.sigmoid() + bias
    if top_groups == groups:
        return scores
    grouped = scores.unflatten(-1, (groups, -1))
    best = grouped.topk(2).values.sum(-1).topk(top_groups).indices
    is_in = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter_(1, best, True)
    return grouped.masked_fill(~is_in[..., None], -torch.inf).flatten(-2)


def gates(logits: Tensor, used: Tensor, sigmoid: bool, normalise: bool) -> Tensor:
    """Zero outside the mask `used`."""
    if normalise:
        return log_scores(logits, sigmoid).masked_fill(~used, -torch.inf).softmax(-1)
    return (logits.sigmoid() if sigmoid else logits.softmax(-1)) * used
