"""The router regularisers: auxiliary losses, bias updates, router-shift weights and jitter.

Each loss is a mean over layers and over a whole update's input tokens, or for sequence balance its episodes. Prompts
are included, and a shared one counts once for each sequence that reads it.
`moerl.objectives.loss.TERMS` says when each is on.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from moerl.batch import MicroBatch, UpdateTotals
from moerl.config.objective import RouterConfig

# SplitMix64's constants, as signed integers.
_STRIDE, _FIRST, _SECOND = (value - 2**64 for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


class RouterLayer(NamedTuple):
    """What one layer's router made of a micro-batch."""

    number: int
    """Among the L layers with experts."""
    logits: Tensor
    """[T, E]"""
    log_scores: Tensor
    """[T, E], whose softmax is each expert's share of the scores."""
    log_probs: Tensor
    """[U, E], the log of that softmax, for each sequence's tokens in turn."""
    used: Tensor
    """[T, E], the mask of the experts in use."""


RouterTerm = Callable[["RouterLoss", RouterLayer], tuple[str, float, Tensor]]
"""A loss on one router. It returns the NAME of its metric `router/NAME_loss`, its coefficient and its value."""


@dataclass(frozen=True)
class RouterLoss:
    """One micro-batch's router losses. Each router calls it, as `RouterInputs.loss`, for its weighted sum."""

    terms: list[RouterTerm]
    config: RouterConfig
    batch: MicroBatch
    totals: UpdateTotals
    layers: int
    global_load: Tensor | None = None
    """[L, E], each expert's share of the whole update's assignments."""
    anchor_log_scores: Tensor | None = None
    """[T, L, E], on any device. None while the live routers are their own anchor."""
    values: dict[tuple[str, int], Tensor] = field(default_factory=dict)
    """Each term's value by its name and layer, before its coefficient."""

    def __call__(self, layer: int, logits: Tensor, log_scores: Tensor, used: Tensor) -> Tensor:
        log_probs = log_scores.log_softmax(-1).index_select(0, self.batch.reads)
        results = [term(self, RouterLayer(layer, logits, log_scores, log_probs, used)) for term in self.terms]
        self.values.update({(name, layer): value.detach() / self.layers for name, _, value in results})
        return torch.stack([coef * value for _, coef, value in results]).sum() / self.layers


def balance_loss(loss: RouterLoss, layer: RouterLayer) -> tuple[str, float, Tensor]:
    """The load-balancing loss, E * sum(load * mean probability), which is 1 when either is even."""
    probs, used, coef = layer.log_probs.exp(), layer.used[loss.batch.reads], loss.config.balance_coef
    experts = probs.shape[-1]
    if loss.config.balance_scope == "global":
        assert loss.global_load is not None
        return "balance", coef, experts * (loss.global_load[layer.number] * probs).sum() / loss.totals.input_tokens
    sequence = loss.batch.reader
    counts = probs.new_zeros(len(loss.batch.slots), experts).index_add(0, sequence, used.to(probs.dtype))
    # The load is each segment's, since an episode's other segments may be on another rank.
    load, lengths = counts / counts.sum(-1, keepdim=True), loss.totals.episode_input_tokens[loss.batch.slots, None]
    return "balance", coef, experts * ((load / lengths)[sequence] * probs).sum() / loss.totals.episodes


def z_loss(loss: RouterLoss, layer: RouterLayer) -> tuple[str, float, Tensor]:
    """The squared log-sum-exp of the logits, which keeps them small."""
    squares = layer.logits.logsumexp(-1).square()[loss.batch.reads]
    return "z", loss.config.z_coef, squares.sum() / loss.totals.input_tokens


def anchor_kl(loss: RouterLoss, layer: RouterLayer) -> tuple[str, float, Tensor]:
    """The KL from the anchor's distribution over experts to the live router's."""
    anchor = layer.log_scores.detach()
    if loss.anchor_log_scores is not None:
        anchor = loss.anchor_log_scores[:, layer.number].to(layer.logits, non_blocking=True)
    kl = _kl(anchor.log_softmax(-1)[loss.batch.reads], layer.log_probs)
    return "kl", loss.config.kl_coef, kl.sum() / loss.totals.input_tokens


def _kl(anchor: Tensor, log_probs: Tensor) -> Tensor:
    """The added probabilities cancel in the sum. With them, equal inputs give exactly no gradient for Adam to scale."""
    return anchor.exp() * (anchor - log_probs) + (log_probs.exp() - anchor.exp())


def bias_change(load: Tensor, rate: float) -> Tensor:
    """[L, E] steps for the selection biases: up for experts with less than the mean `load`, and down for the rest."""
    return rate * (load.double().mean(-1, keepdim=True) - load).sign()


def chosen_logprobs(logits: Tensor, routes: Tensor) -> Tensor:
    """[..., K] log-probabilities, over all experts, of those in `routes`."""
    return logits.log_softmax(-1).gather(-1, routes.long())


def shift_weights(logprobs: Tensor, old_logprobs: Tensor, config: RouterConfig) -> Tensor:
    """[R] from the old policy's experts' [R, L, K] log-probabilities, now and then (RSPO, arXiv:2510.23027)."""
    drift = (logprobs - old_logprobs).detach().abs().mean((1, 2))
    return (-config.shift_coef * drift).exp().clamp(min=config.shift_floor)


class Jitter:
    """Router noise for one micro-batch, as `RouterInputs.noise`.

    It is a hash of the update's seed and of whose token it is, so every pass, recomputation and layout sees the same.
    """

    def __init__(self, batch: MicroBatch, totals: UpdateTotals, seed: int, hidden: int, std: float) -> None:
        sequence = torch.empty_like(batch.tokens).scatter_(0, batch.reads, batch.reader)  # any one that reads it
        in_prefix, slots = batch.positions < batch.prefix_lengths[sequence], batch.slots[sequence]
        # A group's members get the same noise on their prefixes, so a shared one stays one and the same computation.
        owners = torch.where(in_prefix, 2 * totals.groups[totals.episode[slots]], 2 * slots + 1)
        self._keys = _hash(_hash(seed, owners), batch.positions)
        self._hidden, self._std = hidden, std

    def __call__(self, layer: int) -> Tensor:
        """[T, hidden]. One hash gives four 16-bit uniform draws."""
        words = self._hidden // 4
        counters = torch.arange(layer * words, (layer + 1) * words, device=self._keys.device)
        draws = _hash(self._keys[:, None], counters).view(torch.int16)
        return draws.float().add_(0.5).div_(2**15).erfinv_().mul_(2**0.5 * self._std)


def _hash(key: Tensor | int, counter: Tensor) -> Tensor:
    def fold(bits: Tensor, shift: int) -> Tensor:
        return bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))  # the mask undoes the sign's extension

    return fold(fold(fold((counter + 1) * _STRIDE + key, 30) * _FIRST, 27) * _SECOND, 31)
