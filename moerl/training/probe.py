"""The drift probe, and the trainer's detailed view of a few sequences, which the sampler checks use too."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from moerl.backend import parallel
from moerl.backend.offload import pinned_copy
from moerl.backend.trainer import Scores, Trainer
from moerl.batch import TokenSequence
from moerl.config.schema import Recipe
from moerl.errors import InputError
from moerl.routing import RouterInputs, fisher_rao, flip_rate, forward_kl
from moerl.runs import files
from moerl.training.metrics import summarise_layers
from moerl.training.update import assemble, local_rank_batch

_PARTS = ("prompt", "response")
_KL_ROWS = 32  # at a time, or the KL's float64 copies of a large vocabulary take gigabytes


@dataclass(frozen=True)
class Inspection:
    """What the trainer computes at each of the M positions that predict a response token, in the sequences' order."""

    logprobs: Tensor
    hidden: Tensor
    """[M, hidden]"""
    router_logits: Tensor
    """[M, L, E]"""
    preferred_routes: Tensor
    """[M, L, K]"""
    layer_outputs: Tensor | None = None
    """[M, layers, hidden]"""


def inspect_sequences(
    trainer: Trainer,
    sequences: list[TokenSequence],
    max_tokens: int,
    temperature: float,
    replay: bool,
    layers: bool = False,
) -> Inspection:
    """Score sequences that every rank has, on their routes if `replay`. Every rank gets the whole result."""
    # A held-out prompt may be longer than any that is trained on, and a pass without gradients needs little memory.
    budget = max(max_tokens, *(sequence.input_length for sequence in sequences))
    rank_batch = local_rank_batch(
        sequences, budget, trainer.shares_prompts
    )  # so that the checks see what training runs
    router_inputs = [RouterInputs(batch.routes if replay else None) for batch in rank_batch.micro_batches]

    def keep(index: int, scores: Scores) -> list[Tensor]:
        by_input = [scores.routers.log_scores, scores.routers.preferred]
        if scores.layer_outputs is not None:
            by_input.append(scores.layer_outputs)
        return [
            scores.logprobs,
            scores.hidden,
            *(values[rank_batch.micro_batches[index].scored] for values in by_input),
        ]

    kept = trainer.score(rank_batch.micro_batches, router_inputs, temperature, keep, layers)
    return Inspection(*(assemble(rank_batch, list(values)) for values in zip(*kept, strict=True)))


class Probe:
    """A fixed batch of the initial policy's responses, on which the drift of policy and routers is measured.

    The initial policy's view of it is stored, so no second model is needed. All ranks call every method together.
    """

    def __init__(self, trainer: Trainer, recipe: Recipe, path: Path) -> None:
        self._trainer, self._recipe = trainer, recipe
        try:
            stored = load(path.read_bytes())
        except (OSError, SafetensorError) as error:
            raise InputError(f"{path} is damaged ({error}). Restore it or choose a new run_dir.") from None
        self._initial = {name: pinned_copy(values) for name, values in stored.items()}
        prompts, responses = (
            self._initial[f"{part}_ids"].split(self._initial[f"{part}_lengths"].tolist()) for part in _PARTS
        )
        self._sequences = [TokenSequence(p.tolist(), r.tolist()) for p, r in zip(prompts, responses, strict=True)]

    @classmethod
    def create(cls, trainer: Trainer, recipe: Recipe, path: Path, sequences: list[TokenSequence]) -> Self:
        """Store the trainer's present view of `sequences` at `path`, as the initial one."""
        stored = _view(trainer, recipe, sequences, recipe.rollout.temperature)
        stored["temperature"] = torch.tensor(recipe.rollout.temperature, dtype=torch.float64)  # a branch may change it
        if parallel.rank() == 0:
            for part in _PARTS:
                ids = [getattr(sequence, f"{part}_ids") for sequence in sequences]
                stored[f"{part}_ids"] = torch.tensor([token for row in ids for token in row])
                stored[f"{part}_lengths"] = torch.tensor([len(row) for row in ids])
            files.write_bytes(path, save({name: tensor.cpu() for name, tensor in stored.items()}))
        parallel.barrier()
        return cls(trainer, recipe, path)

    def measure(self) -> tuple[dict[str, float], dict[str, Tensor]]:
        """The drift so far: its metrics, and its router statistics by layer."""
        now = _view(self._trainer, self._recipe, self._sequences, self._initial["temperature"].item())
        initial = {name: self._initial[name].to(self._trainer.device, non_blocking=True) for name in now}
        parts = zip(*(view["logprobs"].split(_KL_ROWS) for view in (initial, now)), strict=True)
        metrics = {"policy/drift_kl": torch.cat([forward_kl(*part) for part in parts]).mean().item()}
        if not self._trainer.spec.arch.experts:
            return metrics, {}
        layers = {
            "drift": fisher_rao(initial["router_logits"], now["router_logits"]).mean(0),
            "drift_kl": forward_kl(initial["router_logits"], now["router_logits"]).mean(0),
            "drift_flip_rate": flip_rate(initial["routes"], now["routes"]),
        }
        return summarise_layers(layers) | metrics, layers


def _view(trainer: Trainer, recipe: Recipe, sequences: list[TokenSequence], temperature: float) -> dict[str, Tensor]:
    inspection = inspect_sequences(
        trainer, sequences, recipe.train.max_tokens_per_microbatch, temperature, replay=False
    )
    return {
        "logprobs": trainer.log_distribution(inspection.hidden, temperature),
        "router_logits": inspection.router_logits,
        "routes": inspection.preferred_routes,
    }
