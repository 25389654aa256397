"""From a running job's wait times: which side holds the other up, and how the cards would be better divided."""

from statistics import median
from typing import Any

from moerl.config.job import Job
from moerl.models.architecture import Architecture
from moerl.planning.placement import suitable_ranks

_WORTH_SAYING = 1.1


def advise(rows: list[dict[str, Any]], job: Job, arch: Architecture) -> str:
    """`rows` are steps' metrics. Each side is taken to speed up in proportion to its cards."""
    step, waited, idle = (median(row[f"time/{key}"] for row in rows) for key in ("step", "collect", "sampler_idle"))
    training, sampling = step - waited, max(step - idle, 0)
    said = (
        f"{'Sampling' if sampling > training else 'Training'} is the bottleneck: in a step of {step:.1f} s the trainer "
        f"waits {waited:.1f} s for rollouts, and the sampler is idle for {min(idle, step):.1f} s."
    )
    placement, recipe = job.placement, job.recipe
    if placement.sampler_shares_device:
        return said

    ranks, cards, tensor = placement.layout.ranks, len(placement.server_cards), recipe.cluster.rollout_tensor
    splits = [(own, (ranks + cards - own) // tensor * tensor) for own in suitable_ranks(recipe, arch, ranks + cards)]
    seconds = {(own, rest): max(training * ranks / own, sampling * cards / rest) for own, rest in splits if rest}
    seconds = {(ranks, cards): max(training, sampling)} | (seconds if cards else {})
    best = min(seconds, key=seconds.__getitem__)
    changes = [] if recipe.rollout.max_staleness else ["rollout.max_staleness=1"]
    if best != (ranks, cards):
        changes += [f"cluster.trainer_ranks={best[0]}", f"cluster.rollout_ranks={best[1]}"]
    if step < _WORTH_SAYING * seconds[best]:
        return said
    changes = changes or [f"rollout.max_staleness={recipe.rollout.max_staleness + 1}"]  # each side waits at times
    return f"{said} A step might take {seconds[best]:.1f} s with {' '.join(changes)}, if `moerl plan` says that fits."
