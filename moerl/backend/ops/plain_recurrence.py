"""The recurrent layers' passes in PyTorch, which a CPU runs. They are the reference for `fused_recurrence`.

A scan takes one wave's tokens: [T, Hk, K] queries and keys, [T, H, V] values, and [T, H] gates. Its states are
[spans, H, K, V] in float32, and None stands for zeros. It returns its output, the last states if it is asked for them,
and whatever else its backward pass needs. These need nothing else: they compute the forward pass again.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING:
    from moerl.backend.recurrence import Lineage, Wave  # which imports this

CHUNK = 64
"""The tokens that a scan takes at once, with matmuls."""
NORM_EPS = 1e-6

type Scanned = tuple[Tensor, Tensor | None, tuple[Tensor, ...]]
type Gradients = tuple[tuple[Tensor, ...], Tensor | None]
type _Step = Callable[..., tuple[Tensor, Tensor]]


def convolve(x: Tensor, taps: Tensor, bias: Tensor | None, lineage: "Lineage") -> Tensor:
    """The SiLU of the causal convolution of each channel of the [T, C] `x` by its [C, W] `taps`, plus its `bias`."""
    sums = _weigh(F.pad(x, (0, 0, 0, 1)).float(), taps, bias, _windows(lineage, taps.shape[1]))
    return F.silu(sums, inplace=True).to(x.dtype)


def convolve_backward(
    grad: Tensor, x: Tensor, taps: Tensor, bias: Tensor | None, lineage: "Lineage"
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The gradients of `convolve`'s three tensors."""
    padded, windows = F.pad(x, (0, 0, 0, 1)).float(), _windows(lineage, taps.shape[1])
    grad_sums = torch.ops.aten.silu_backward(grad.float(), _weigh(padded, taps, bias, windows))
    grad_taps = torch.stack([padded[rows].mul_(grad_sums).sum(0) for rows in windows], 1)
    grad_x = padded.zero_()
    for rows, tap in zip(windows, taps.T, strict=True):
        grad_x.index_add_(0, rows, grad_sums * tap)
    grad_bias = None if bias is None else grad_sums.sum(0).to(bias.dtype)
    return grad_x[:-1].to(x.dtype), grad_taps.to(taps.dtype), grad_bias


def normalise(heads: Tensor) -> tuple[Tensor, Tensor]:
    """The [T, H, K] `heads` at unit length, and the [T, H] float32 factors that brought them there."""
    factors = (heads.float().square().sum(-1) + NORM_EPS).rsqrt()
    return (heads * factors[..., None]).to(heads.dtype), factors


def normalise_backward(grad: Tensor, units: Tensor, factors: Tensor) -> Tensor:
    """The gradient of `normalise`'s input, from its results."""
    along = (grad.float() * units).sum(-1, keepdim=True)
    return (grad - along * units).mul_(factors[..., None]).to(units.dtype)


def delta_rule(inputs: Sequence[Tensor], starts: Tensor | None, wave: "Wave", needs_finals: bool) -> Scanned:
    """The gated delta rule, over unit queries and keys, values, log-decays and betas."""
    output, finals = _scan(_delta_step, inputs, starts, wave)
    return output, finals if needs_finals else None, ()


def delta_rule_backward(
    grad: Tensor,
    grad_finals: Tensor | None,
    inputs: Sequence[Tensor],
    starts: Tensor | None,
    wave: "Wave",
    kept: Sequence[Tensor],
) -> Gradients:
    """The gradients of `delta_rule`'s `inputs`, and that of its `starts`."""
    return _scan_backward(_delta_step, grad, grad_finals, inputs, starts, wave)


def selective_scan(inputs: Sequence[Tensor], starts: Tensor | None, wave: "Wave", needs_finals: bool) -> Scanned:
    """Mamba-2's scan, over queries (its C), keys (its B), values (its x) and log-decays."""
    output, finals = _scan(_linear_step, inputs, starts, wave)
    return output, finals if needs_finals else None, ()


def selective_scan_backward(
    grad: Tensor,
    grad_finals: Tensor | None,
    inputs: Sequence[Tensor],
    starts: Tensor | None,
    wave: "Wave",
    kept: Sequence[Tensor],
) -> Gradients:
    """The gradients of `selective_scan`'s `inputs`, and that of its `starts`."""
    return _scan_backward(_linear_step, grad, grad_finals, inputs, starts, wave)


def _windows(lineage: "Lineage", width: int) -> Tensor:
    """[width, T], the token that each tap reads for each token. T stands for none."""
    ends, parents = np.cumsum(lineage.lengths), np.array(lineage.parents)
    previous = np.append(np.arange(-1, ends[-1] - 1), ends[-1])
    previous[ends - lineage.lengths] = np.where(parents < 0, ends[-1], ends[parents] - 1)
    windows = [np.arange(ends[-1])]
    while len(windows) < width:
        windows.insert(0, previous[windows[0]])
    return torch.from_numpy(np.stack(windows))


def _weigh(padded: Tensor, taps: Tensor, bias: Tensor | None, windows: Tensor) -> Tensor:
    sums = torch.zeros_like(padded[:-1])
    for rows, tap in zip(windows, taps.T, strict=True):
        sums.addcmul_(padded[rows], tap)
    return sums if bias is None else sums.add_(bias)


def _scan(step: _Step, inputs: Sequence[Tensor], starts: Tensor | None, wave: "Wave") -> tuple[Tensor, Tensor]:
    """Take `step` over every span's first chunk, then over the second chunks, and so on.

    The longest spans come first, so those still running are always the first few, and only last chunks are padded.
    Padding is zeros, which leave a state alone.
    """
    (tokens, heads, size), (_, groups, key_size), lengths = inputs[2].shape, inputs[1].shape, np.array(wave.lengths)
    order, ends = np.argsort(-lengths, kind="stable"), lengths.cumsum()
    depths, places = np.nonzero(np.arange(0, lengths.max(), CHUNK)[:, None] < lengths[order])
    rows = ((ends - lengths)[order[places]] + depths * CHUNK)[:, None] + np.arange(CHUNK)
    rows = torch.from_numpy(np.where(rows < ends[order[places], None], rows, tokens))
    padded = (torch.cat([part, torch.zeros_like(part[:1])])[rows] for part in inputs)
    by_depth = zip(*(part.transpose(1, 2).split(np.bincount(depths).tolist()) for part in padded), strict=True)

    states = torch.zeros(len(lengths), heads, key_size, size) if starts is None else starts[order]
    outputs, finals = [], []
    for query, key, *others in by_depth:
        finals.append(states[len(query) :].clone())  # a view would keep every step's states
        query, key = (part.float().repeat_interleave(heads // groups, 1) for part in (query, key))
        output, states = step(states[: len(query)], query, key, *(part.float() for part in others))
        outputs.append(output.transpose(1, 2).to(inputs[2].dtype))
    output = torch.cat(outputs).flatten(0, 1)[rows.flatten().argsort()[:tokens]]
    return output, torch.cat([states, *reversed(finals)])[order.argsort()]


def _scan_backward(
    step: _Step,
    grad: Tensor,
    grad_finals: Tensor | None,
    inputs: Sequence[Tensor],
    starts: Tensor | None,
    wave: "Wave",
) -> Gradients:
    leaves = [part.detach().requires_grad_() for part in (*inputs, starts) if part is not None]
    with torch.enable_grad():
        output, finals = _scan(step, leaves[: len(inputs)], None if starts is None else leaves[-1], wave)
    if grad_finals is None:
        grads = torch.autograd.grad(output, leaves, grad)
    else:
        grads = torch.autograd.grad((output, finals), leaves, (grad, grad_finals))
    return grads[: len(inputs)], None if starts is None else grads[-1]


def _linear_step(state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """One chunk of each span, laid out as [spans, heads, tokens, ...]. Returns its output, and the next states."""
    return _read_and_write(state, query, key, value, *_decays(log_decay))


def _delta_step(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    (from_start, between), beta = _decays(log_decay), beta[..., None]
    # What each token writes depends on what the chunk's earlier ones wrote: a triangular system.
    written = torch.linalg.solve_triangular(
        beta * between * (key @ key.mT), beta * (value - from_start * (key @ state)), upper=False, unitriangular=True
    )
    return _read_and_write(state, query * query.shape[-1] ** -0.5, key, written, from_start, between)


def _decays(log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """What is left at each token of the chunk's first state, and of what each earlier token wrote."""
    # Sums between two tokens, and not differences of running sums, which lose their digits after a strong decay.
    between = log_decay[..., None].expand(*log_decay.shape, CHUNK).tril(-1).cumsum(-2)
    return log_decay.cumsum(-1).exp()[..., None], between.exp().tril()


def _read_and_write(
    state: Tensor, query: Tensor, key: Tensor, written: Tensor, from_start: Tensor, between: Tensor
) -> tuple[Tensor, Tensor]:
    output = from_start * (query @ state) + (between * (query @ key.mT)) @ written
    return output, from_start[..., -1:, :] * state + key.mT @ (written * between[..., -1, :, None])
