"""Whether the routes that a sampler reports belong to the tokens and layers that it reports them for."""

import torch
from torch import Tensor

from moerl.data.batch import MicroBatch
from moerl.models.architecture import Architecture
from moerl.routing.statistics import flip_rate
from moerl.verification.contexts import is_new_context
from moerl.verification.report import Check

_SHIFTS = (-2, -1, 1, 2)
_CONTEXTS_FOR_A_VERDICT = 8  # fewer could match or differ by chance


def check_routes(stage: str, batch: MicroBatch, free: Tensor, flips: Tensor, arch: Architecture) -> Check:
    """`free` is the trainer's [R, L, K] choice without replay, and `flips` its disagreement by layer with replay."""
    assert batch.routes is not None
    routes, worst, is_new = batch.routes, arch.dense_layers + int(flips.argmax()), is_new_context(batch)
    if is_new.sum() < _CONTEXTS_FOR_A_VERDICT:
        return Check(stage, "routes", "not measured: too few distinct contexts")
    lengths = torch.tensor(batch.lengths)[batch.sequence]

    def disagreement(shift: int) -> float:
        moved = batch.positions[batch.scored] + shift
        inside = is_new & (moved >= 0) & (moved < lengths)
        if inside.sum() < _CONTEXTS_FOR_A_VERDICT:
            return 1.0
        return flip_rate(routes[batch.scored[inside] + shift], free[inside]).mean().item()

    aligned, shift = disagreement(0), min(_SHIFTS, key=disagreement)
    by_chance = 1 - routes.shape[-1] / arch.experts
    fault = None
    if aligned > by_chance / 8 and disagreement(shift) < aligned / 4:
        fault = (
            f"the sampler's routes are shifted by {abs(shift)} token{'s' * (abs(shift) > 1)}: {aligned:.0%} of its "
            f"choices differ from the trainer's, but {disagreement(shift):.0%} when read "
            f"{'later' if shift > 0 else 'earlier'}"
        )
    elif flips.mean() > by_chance / 2:
        fault = (
            f"the sampler's routes are not this model's: {flips.mean():.0%} of its choices differ from the trainer's "
            f"({by_chance:.0%} would by chance), most in layer {worst}"
        )
    summary = f"{flips.mean():.1%} of choices differ" + f"; worst: layer {worst}, {flips.max():.1%}" * bool(flips.any())
    return Check(stage, "routes", summary, {"flip_rate": flips.mean().item(), "worst_layer": worst}, fault)
