"""The reference ops, in PyTorch. They work in place where they can, because these are a step's largest tensors."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adamw import adamw as torch_adamw

from moerl.models.blocks.feed_forward import SWIGLU_LIMIT, SWIGLU_SLOPE, Activation

_LOG2_E = math.log2(math.e)  # on some CPUs, exp2 is several times as fast as exp


class AdamStep(NamedTuple):
    """The hyperparameters of one AdamW update."""

    number: int
    """The update's number, from 1."""
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    clipping: float
    """The factor that the gradient is multiplied by."""


def rotate(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """Apply rope: turn two halves at the start of each of the [T, H, D] `heads` by [T, 1, half] angles.

    `direction` is 1 to turn forwards, and -1 to turn back.
    """
    half, turned = cos.shape[-1], heads.new_empty(heads.shape)
    sizes = [half, half, heads.shape[-1] - 2 * half]
    (first, second, still), into = heads.split(sizes, dim=-1), turned.split(sizes, dim=-1)
    torch.mul(first, cos, out=into[0]).addcmul_(second, sin, value=-direction)
    torch.mul(second, cos, out=into[1]).addcmul_(first, sin, value=direction)
    into[2].copy_(still)
    return turned


def join_attention(output: Tensor, log_sums: Tensor, other: Tensor, other_sums: Tensor) -> None:
    """Add more keys to an attention's [T, H, D] `output` and [T, H] `log_sums`, in place.

    `other` and `other_sums` are the output and the log-sums of attending to those keys alone.
    """
    output.copy_(output.float().lerp_(other.float(), (other_sums - log_sums).sigmoid()[..., None]))
    log_sums.copy_(log_sums.logaddexp(other_sums))


def sum_rows(rows: Tensor, places: Tensor) -> Tensor:
    """The [T, n] sums of the rows at the [T, K] `places`."""
    return F.embedding_bag(places, rows.detach().contiguous(), mode="sum")


def activate(inner: Tensor, weights: Tensor, kind: Activation) -> Tensor:
    """The [N, n] activations of the experts, times the [N] `weights`. A SwiGLU's `inner` is gates, then ups."""
    if kind == "squared relu":
        return inner.relu().square_().mul_(weights[:, None])
    gate, up = inner.chunk(2, dim=-1)
    if kind == "clamped swiglu":
        gate, up = _clamped(gate, up)
        return gate.mul_((gate * SWIGLU_SLOPE).sigmoid_()).mul_(up).mul_(weights[:, None])
    return F.silu(gate).mul_(up).mul_(weights[:, None])


def activate_backward(grad: Tensor, inner: Tensor, weights: Tensor, kind: Activation) -> tuple[Tensor, Tensor]:
    """The gradients of `activate`'s two inputs."""
    if kind == "swiglu":
        return _swiglu_backward(grad, inner, weights)
    if kind == "squared relu":
        grad_inner = inner.relu().mul_(grad)
        grad_weights = (grad_inner * inner).sum(-1, dtype=weights.dtype)
        return grad_inner.mul_(2 * weights[:, None]), grad_weights
    raw_gate, raw_up = inner.chunk(2, dim=-1)
    gate, up = _clamped(raw_gate, raw_up)
    # x sigmoid(a x) is silu(a x) / a.
    clamped, weighted = torch.cat([gate.mul_(SWIGLU_SLOPE), up], dim=-1), weights / SWIGLU_SLOPE
    grad_inner, grad_weights = _swiglu_backward(grad, clamped, weighted)
    grad_gate, grad_up = grad_inner.chunk(2, dim=-1)
    grad_gate.mul_(SWIGLU_SLOPE).mul_(raw_gate <= SWIGLU_LIMIT)
    grad_up.mul_(raw_up.abs() <= SWIGLU_LIMIT)
    return grad_inner, grad_weights / SWIGLU_SLOPE


def _clamped(gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """The clamped SwiGLU's gate, and the factor that its up becomes."""
    return gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT).add_(1)


def _swiglu_backward(grad: Tensor, gate_up: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    grad_gate_up = torch.empty_like(gate_up)
    (gate, up), (grad_gate, grad_up) = gate_up.chunk(2, dim=-1), grad_gate_up.chunk(2, dim=-1)
    scratch = F.silu(gate).mul_(grad)
    torch.mul(scratch, weights[:, None], out=grad_up)
    grad_weights = scratch.mul_(up).sum(-1, dtype=weights.dtype)
    torch.ops.aten.silu_backward(torch.mul(grad, up, out=scratch).mul_(weights[:, None]), gate, grad_input=grad_gate)
    return grad_gate_up, grad_weights


def summarise_logits(logits: Tensor, scale: float, places: Tensor, picked: Tensor, summary: Tensor) -> None:
    """Fills the [2, R] `summary` with the log-sum and entropy of softmax(`scale` * `logits`), which it may overwrite.

    `picked` gets the scaled logits at those of the [R, n] `places` that lie within a row.
    """
    within = places.clamp(0, logits.shape[1] - 1)
    torch.where(within == places, logits.gather(1, within) * scale, picked, out=picked)
    peak = logits.amax(-1, keepdim=True) * scale
    powers = torch.add(-peak * _LOG2_E, logits, alpha=scale * _LOG2_E, out=logits).exp2()
    total = powers.sum(-1)
    summary[0] = peak[:, 0] + total.log()
    summary[1] = total.log() - powers.mul_(logits).sum(-1) / (total * _LOG2_E)


def logits_backward(
    logits: Tensor,
    scale: float,
    places: Tensor,
    summary: Tensor,
    grad_logprobs: Tensor,
    grad_entropy: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """The gradient of these `logits`, which it may overwrite. `summary` is that of the whole vocabulary.

    By the scaled logits, a log-prob's gradient is onehot - p, and the entropy's is -p (log p + entropy).
    """
    (log_sums, entropy), within = summary[..., None], places.clamp(0, logits.shape[1] - 1)
    log2_p = torch.add(-log_sums * _LOG2_E, logits, alpha=scale * _LOG2_E, out=logits)
    on_all = grad_logprobs.sum(1, keepdim=True) * -scale
    if grad_entropy is not None:
        on_all = entropy.add(log2_p, alpha=1 / _LOG2_E).mul_(grad_entropy[:, None] * -scale).add_(on_all)
    return log2_p.exp2_().mul_(on_all).scatter_add_(1, within, grad_logprobs * scale * (within == places)).to(dtype)


def adamw(values: Tensor, gradient: Tensor, master: Tensor, mean: Tensor, square: Tensor, step: AdamStep) -> None:
    """Steps `master` and its moments, and rounds it into the model's `values`.

    All are flat. It may overwrite `gradient`.
    """
    if step.clipping < 1:
        gradient.mul_(step.clipping)
    rule = {name: getattr(step, name) for name in ("lr", "beta1", "beta2", "eps", "weight_decay")}
    before = master.new_full((), step.number - 1)
    torch_adamw([master], [gradient], [mean], [square], [], [before], fused=True, amsgrad=False, maximize=False, **rule)
    values.copy_(master)
