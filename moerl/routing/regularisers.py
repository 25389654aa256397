"""Losses on the routers. Each is a mean over layers and over a whole update's input tokens, prompts included.

A shared prompt counts once for each sequence that reads it.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from moerl.config.router import RouterConfig
from moerl.data.batch import MicroBatch, Outline


@dataclass(frozen=True)
class RouterLoss:
    """One micro-batch's terms, as `Steering.loss`."""

    config: RouterConfig
    batch: MicroBatch
    whole: Outline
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
