"""The trainer's detailed view of a few sequences, for the drift probe and for verification."""

from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor

from moerl.backend import parallel
from moerl.backend.trainer import Scores, Trainer
from moerl.data.batch import Sequence
from moerl.routing.steering import Steering
from moerl.training.packing import divide_update
from moerl.training.tally import assemble


@dataclass(frozen=True)
class Reading:
    """At each of the M positions that predict a response token, in the sequences' order. Every rank gets all."""

    logprobs: Tensor
    hidden: Tensor
    """[M, hidden]"""
    router_logits: Tensor
    """[M, L, E]"""
    preferred_routes: Tensor
    """[M, L, K]"""
    layer_outputs: Tensor | None = None
    """[M, L, hidden]"""


def read(
    trainer: Trainer, sequences: list[Sequence], max_tokens: int, temperature: float, replay: bool, layers: bool = False
) -> Reading:
    # A held-out prompt may be longer than any that is trained on, and a pass without gradients needs little memory.
    budget = max(max_tokens, *(sequence.input_length for sequence in sequences))
    share = divide_update(sequences, parallel.world_size(), budget)[parallel.rank()].to(trainer.device)
    steering = [Steering(batch.routes if replay else None) for batch in share.micro_batches]

    def keep(index: int, scores: Scores) -> list[Tensor]:
        by_input = [scores.routers.logits, scores.routers.preferred]
        if outputs:
            by_input.append(torch.stack(list(outputs.values()), dim=1))
        return [scores.logprobs, scores.hidden, *(values[share.micro_batches[index].scored] for values in by_input)]

    with ExitStack() as stack:
        outputs = stack.enter_context(trainer.recording_layers()) if layers else {}
        kept = trainer.score(share.micro_batches, steering, temperature, keep)
    return Reading(*(assemble(share, list(values)) for values in zip(*kept, strict=True)))
