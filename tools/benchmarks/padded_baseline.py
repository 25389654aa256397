"""GSPO on a stock transformers model, batched the usual way: prompts padded on the left, responses on the right."""

import itertools
import statistics
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from moerl.config.schema import Recipe
from moerl.data.batch import Sequence


@dataclass(frozen=True)
class _Padded:
    tokens: Tensor
    mask: Tensor
    response_mask: Tensor
    sampler_logprobs: Tensor
    advantages: Tensor


class PaddedBaseline:
    def __init__(self, config: Any, weights: dict[str, Tensor], recipe: Recipe, groups: list[list[Sequence]]) -> None:
        example = next(iter(weights.values()))
        self._device, self._recipe = example.device, recipe
        with self._device:
            self._model = AutoModelForCausalLM.from_config(
                config, dtype=example.dtype, experts_implementation="grouped_mm"
            )
        for name, parameter in self._model.named_parameters():
            parameter.data.copy_(weights[name])
        self._adam = torch.optim.AdamW(self._model.parameters(), recipe.optimizer.lr, weight_decay=0.0, fused=True)
        self._updates = [
            [sequence for group in own for sequence in group]
            for own in itertools.batched(groups, len(groups) // recipe.train.updates_per_step)
        ]

    def padded_tokens(self, rows: int) -> int:
        return sum(batch.tokens[:, :-1].numel() for update in self._batches(rows) for batch in update)

    def step(self, rows: int) -> float:
        """`rows` sequences make a micro-batch. As in moerl, the first update is its own old policy."""
        updates, norms = self._batches(rows), []
        with torch.no_grad():
            old = [[self._forward(batch) if index else None for batch in own] for index, own in enumerate(updates)]
        for batches, old_logprobs, sequences in zip(updates, old, self._updates, strict=True):
            for batch, own_old in zip(batches, old_logprobs, strict=True):
                (self._loss(batch, own_old) / len(sequences)).backward()
            norms.append(float(torch.nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)))
            self._adam.step()
            self._adam.zero_grad()
        return statistics.fmean(norms)

    def _batches(self, rows: int) -> list[list[_Padded]]:
        return [[self._pad(own) for own in itertools.batched(update, rows)] for update in self._updates]

    def _pad(self, rows: tuple[Sequence, ...]) -> _Padded:
        def stack(values: list[Any], side: str, fill: int) -> Tensor:
            tensors = [torch.tensor(value) for value in values]
            return pad_sequence(tensors, batch_first=True, padding_value=fill, padding_side=side).to(self._device)

        responses = stack([row.response_ids for row in rows], "right", -1)
        tokens = torch.cat([stack([row.prompt_ids for row in rows], "left", -1), responses], dim=1)
        sampler_logprobs = stack([row.sampler_logprobs for row in rows], "right", 0)
        advantages = torch.tensor([row.advantage for row in rows], device=self._device)
        return _Padded(tokens.clamp(min=0), tokens >= 0, responses >= 0, sampler_logprobs, advantages)

    def _forward(self, batch: _Padded) -> Tensor:
        """Logits are computed for the response columns only. It skips the entropy, which moerl does compute."""
        width, mask = batch.response_mask.shape[1], batch.mask[:, :-1]
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        logits = self._model(batch.tokens[:, :-1], mask, positions, use_cache=False, logits_to_keep=width).logits
        return logits.float().log_softmax(-1).gather(-1, batch.tokens[:, -width:, None])[..., 0]

    def _loss(self, batch: _Padded, old: Tensor | None) -> Tensor:
        config, logprobs = self._recipe.objective, self._forward(batch)
        assert config.clip_low is not None and config.clip_high is not None
        old = logprobs.detach() if old is None else old
        shares = batch.response_mask / batch.response_mask.sum(1, keepdim=True)
        ratio = (((logprobs - old) * shares).sum(1, keepdim=True).detach() + logprobs - logprobs.detach()).exp()
        advantages = batch.advantages[:, None]
        gains = torch.minimum(ratio * advantages, ratio.clamp(1 - config.clip_low, 1 + config.clip_high) * advantages)
        weights = (old - batch.sampler_logprobs).exp().clamp(max=self._recipe.mismatch.upper_bound)
        return -(gains * weights * shares).sum()
