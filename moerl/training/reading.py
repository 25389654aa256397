"""The trainer's detailed view of a few sequences, for the drift probe and for verification."""

from dataclasses import dataclass

from torch import Tensor

from moerl.backend.trainer import Scores, Trainer
from moerl.data.batch import Sequence
from moerl.routing.steering import Steering
from moerl.training.tally import assemble, own_share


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
    """[M, layers, hidden]"""


def read(
    trainer: Trainer, sequences: list[Sequence], max_tokens: int, temperature: float, replay: bool, layers: bool = False
) -> Reading:
    # A held-out prompt may be longer than any that is trained on, and a pass without gradients needs little memory.
    budget = max(max_tokens, *(sequence.input_length for sequence in sequences))
    share = own_share(sequences, budget, trainer.shares_prompts)  # so that the checks see what training runs
    steering = [Steering(batch.routes if replay else None) for batch in share.micro_batches]

    def keep(index: int, scores: Scores) -> list[Tensor]:
        by_input = [scores.routers.logits, scores.routers.preferred]
        if scores.layer_outputs is not None:
            by_input.append(scores.layer_outputs)
        return [scores.logprobs, scores.hidden, *(values[share.micro_batches[index].scored] for values in by_input)]

    kept = trainer.score(share.micro_batches, steering, temperature, keep, layers)
    return Reading(*(assemble(share, list(values)) for values in zip(*kept, strict=True)))
