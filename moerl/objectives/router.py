"""Losses on the routers. Each is a mean over layers and over a whole update's input tokens, prompts included.

A shared prompt counts once for each sequence that reads it.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from moerl.batch import MicroBatch, UpdateTotals
from moerl.config.objective import RouterConfig


@dataclass(frozen=True)
class RouterLoss:
    """One micro-batch's terms, as `RouterInputs.loss`."""

    config: RouterConfig
    batch: MicroBatch
    whole: UpdateTotals
    layers: int
    global_load: Tensor | None = None
    """[L, E], each expert's share of the whole update's assignments."""
    anchor_logits: Tensor | None = None
    """[T, L, E], on any device. None while the live routers are their own anchor."""
    terms: dict[tuple[str, int], Tensor] = field(default_factory=dict)
    """By name and layer, before their coefficients."""

    def __call__(self, layer: int, logits: Tensor, log_scores: Tensor, used: Tensor) -> Tensor:
        config, reads = self.config, self.batch.reads
        log_probs = log_scores.log_softmax(-1).index_select(0, reads)
        weighted = {}
        if config.balance_coef:
            weighted["balance"] = config.balance_coef, self._balance(layer, log_probs.exp(), used[reads])
        if config.z_coef:
            weighted["z"] = config.z_coef, logits.logsumexp(-1).square()[reads].sum() / self.whole.input_tokens
        if config.kl_coef:
            anchor = log_scores.detach()
            if self.anchor_logits is not None:
                anchor = self.anchor_logits[:, layer].to(logits, non_blocking=True)
            kl = _kl(anchor.log_softmax(-1)[reads], log_probs)
            weighted["kl"] = config.kl_coef, kl.sum() / self.whole.input_tokens
        self.terms.update({(name, layer): term.detach() / self.layers for name, (_, term) in weighted.items()})
        return torch.stack([coef * term for coef, term in weighted.values()]).sum() / self.layers

    def _balance(self, layer: int, probs: Tensor, used: Tensor) -> Tensor:
        """E * sum(load * mean probability), which is 1 when either is even."""
        experts = probs.shape[-1]
        if self.config.balance_scope == "global":
            assert self.global_load is not None
            return experts * (self.global_load[layer] * probs).sum() / self.whole.input_tokens
        sequence = self.batch.reader
        counts = probs.new_zeros(len(self.batch.slots), experts).index_add(0, sequence, used.to(probs.dtype))
        choices = counts.sum(-1, keepdim=True)
        load, lengths = counts / choices, choices / used[0].sum()
        return experts * ((load / lengths)[sequence] * probs).sum() / self.whole.sequences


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


# FOLD: Router noise as a hash of whose token it is, so that every pass, recomputation and layout sees the same.
# SplitMix64's constants, as signed integers.
_STRIDE, _FIRST, _SECOND = (value - 2**64 for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


class Jitter:
    def __init__(self, batch: MicroBatch, whole: UpdateTotals, seed: int, hidden: int, std: float) -> None:
        """`seed` is the update's own."""
        sequence = torch.empty_like(batch.tokens).scatter_(0, batch.reads, batch.reader)  # any one that reads it
        in_prompt = batch.positions < batch.prompt_lengths[sequence]
        # A group's members get the same noise on their prompt, which so stays one and the same computation.
        owners = torch.where(in_prompt, 2 * whole.groups[batch.slots][sequence], 2 * batch.slots[sequence] + 1)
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
