"""Judging whether two implementations are one model, from their weights, routes and log-probs, and naming a fault.

These are pure functions. `sampler_check` and `moerl.tasks.verify` gather what they judge.
"""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

from moerl.batch import KeptSets, MicroBatch
from moerl.config.resources import RolloutConfig
from moerl.models.architecture import Architecture
from moerl.models.weight_map import Weight
from moerl.objectives.mismatch import token_kl
from moerl.routing import flip_rate
from moerl.runtime.fingerprints import Fingerprints, fingerprints
from moerl.runtime.job import Job

_TOLERANCE = 1e-10  # the same values, summed in float64 in another order
_SHIFTS = (-2, -1, 1, 2)
_CONTEXTS_FOR_A_VERDICT = 8  # fewer could match or differ by chance
_FLOAT32_MAX_ABS = 1e-3
_MAX_KL, _MAX_LOSSY_KL = 0.01, 0.05
# With fewer distinct contexts that respond to the temperature, a fit could explain mere rounding.
_CONTEXTS_FOR_A_FIT = 16
_FALSE_ALARMS = 1e-6  # how often a sound sampler may fail the check of its drafts
_NOT_KEPT = -1e9  # a logit that is finite, so that its product with a probability of 0 is 0
# Rounding moves a token across the edge of a kept set, but hardly moves the set's probability.
_MASS_TOLERANCE, _MOST_WRONG_SETS = 0.05, 0.25


@dataclass(frozen=True)
class Check:
    """The result of one comparison."""

    stage: str
    name: str
    summary: str
    figures: dict[str, float] = field(default_factory=dict)
    """Empty if the check could not tell."""
    fault: str | None = None
    """What is wrong, if the check failed."""


def first_fault(checks: list[Check]) -> str | None:
    """The first failure. Checks come in the order of cause and effect, so later ones may only follow from it."""
    return next((f"{check.stage}: {check.fault}" for check in checks if check.fault), None)


def is_new_context(batch: MicroBatch) -> Tensor:
    """For each of the [R] response tokens, whether no earlier one follows the same tokens.

    Rounding errs the same way whenever a context repeats, so only distinct contexts count as evidence.
    """
    tokens, starts = batch.tokens.tolist(), batch.scored - batch.positions[batch.scored]
    first: dict[int, int] = {}
    for index, (start, end) in enumerate(zip(starts.tolist(), batch.scored.tolist(), strict=True)):
        first.setdefault(hash(tuple(tokens[start : end + 1])), index)
    return torch.isin(torch.arange(len(starts)), torch.tensor(list(first.values())))


def expected_fingerprints(
    weights: Iterable[tuple[Weight, Tensor]], rounding: Callable[[Tensor], Tensor] | None
) -> list[Fingerprints]:
    """The fingerprints of a sampler that has been sent these weights. A quantised one applies `rounding` to some."""

    def tensors(entry: Weight, whole: Tensor) -> dict[str, Tensor]:
        # The experts' one tensor may be transposed. That changes no fingerprint, but rounding goes by the outputs.
        return dict.fromkeys(entry.in_memory.shapes, whole) if entry.by_expert else entry.in_memory.split(whole)

    return [
        fingerprints(tensors(entry, whole).items(), rounding if entry.is_projection else None)
        for entry, whole in weights
    ]


def check_weights(
    stage: str, holder: str, held: Fingerprints, expected: list[Fingerprints], earlier: list[Fingerprints] | None = None
) -> Check:
    """Whether `holder` has the trainer's weights.

    Each of `expected` is one trainer parameter, by transformers' names. `earlier` is the sync before.
    """
    errors = [_compare(parts, held)[0] for parts in expected]
    wrong = [index for index, error in enumerate(errors) if not error <= _TOLERANCE]
    figures: dict[str, float] = {"tensors": len(expected), "differing": len(wrong)}
    if not wrong:
        return Check(stage, "weights", f"all {len(expected)} tensors compared are the trainer's", figures)

    worst = expected[max(wrong, key=errors.__getitem__)]
    name, (_, wanted, found) = " + ".join(worst), _compare(worst, held)
    count = f"{len(wrong)} of {len(expected)} tensors"
    if earlier and all(_compare(earlier[index], held)[0] <= _TOLERANCE for index in wrong):
        fault = f"the weight sync was skipped: {holder} still holds its previous values in {count}, such as {name}"
    elif len(wanted) > 1 and _error(np.sort(wanted), np.sort(found)) <= _TOLERANCE:
        *others, last = np.flatnonzero(np.abs(found - wanted) > _TOLERANCE * wanted).tolist()
        fault = f"experts {', '.join(map(str, others))} and {last} are swapped in {name}, as {holder} holds it"
    else:
        fault = f"{holder} does not hold the trainer's weights: {count} differ, most of all {name}"
    return Check(stage, "weights", f"{count} differ; worst: {name}", figures, fault)


def _compare(parts: Fingerprints, held: Fingerprints) -> tuple[float, np.ndarray, np.ndarray]:
    """The relative error, the expected fingerprint, and the held one that stands for it."""
    if parts.keys() <= held.keys():
        wanted, found = (np.concatenate([source[name] for name in parts]) for source in (parts, held))
        candidates = [found] if len(found) == len(wanted) else []
    else:  # vLLM fuses and renames tensors, so take the closest one in the same layer
        wanted, layer = np.sum(list(parts.values()), axis=0), _layer(next(iter(parts)))
        candidates = [np.array(row) for name, row in held.items() if _layer(name) == layer and len(row) == len(wanted)]
    found = min(candidates, key=lambda row: _error(np.sort(wanted), np.sort(row)), default=np.zeros_like(wanted))
    return _error(wanted, found), wanted, found


def _error(wanted: np.ndarray, found: np.ndarray) -> float:
    return float(np.nan_to_num(np.abs(found - wanted) / np.maximum(wanted, 1e-30), nan=np.inf).max())


def _layer(name: str) -> list[str]:
    return re.findall(r"\.layers\.(\d+)\.", name)


def check_routes(stage: str, batch: MicroBatch, free: Tensor, flips: Tensor, arch: Architecture) -> Check:
    """Whether a sampler's routes belong to the tokens and layers that it reports them for.

    `free` is the trainer's [R, L, K] choice without replay, and `flips` its disagreement by layer with replay.
    """
    assert batch.routes is not None
    routes, worst, is_new = batch.routes, arch.moe_layer_numbers[int(flips.argmax())], is_new_context(batch)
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
        unit = "token" if abs(shift) == 1 else "tokens"
        fault = (
            f"the sampler's routes are shifted by {abs(shift)} {unit}: {aligned:.0%} of its "
            f"choices differ from the trainer's, but {disagreement(shift):.0%} when read "
            f"{'later' if shift > 0 else 'earlier'}"
        )
    elif flips.mean() > by_chance / 2:
        fault = (
            f"the sampler's routes are not this model's: {flips.mean():.0%} of its choices differ from the trainer's "
            f"({by_chance:.0%} would by chance), most in layer {worst}"
        )
    summary = f"{flips.mean():.1%} of choices differ"
    if flips.any():
        summary += f"; worst: layer {worst}, {flips.max():.1%}"
    return Check(stage, "routes", summary, {"flip_rate": flips.mean().item(), "worst_layer": worst}, fault)


@dataclass(frozen=True)
class Gap:
    """How far apart two sets of log-probs of the same tokens are."""

    kl: float
    max_abs: float

    @classmethod
    def between(cls, logprobs: Tensor, sampled_from: Tensor) -> Self:
        return cls(token_kl(logprobs, sampled_from).mean().item(), (logprobs - sampled_from).abs().max().item())

    def __str__(self) -> str:
        return f"KL {self.kl:.1e}, largest gap {self.max_abs:.1e}"


@dataclass(frozen=True)
class Limits:
    """The largest `Gap` that counts as rounding."""

    max_kl: float
    max_abs: float | None
    """The limit on any one token. Only float32 is exact enough to have one."""
    lossy: tuple[str, ...] = ()
    """The recipe's settings that make the sampler less precise than the trainer."""

    @classmethod
    def for_transformers(cls, job: Job) -> Self:
        """The trainer's limits. They ignore `mismatch.max_kl`, as a rough sampler must not excuse a wrong trainer."""
        return cls(_MAX_KL, _token_limit(job))

    @classmethod
    def for_sampler(cls, job: Job) -> Self:
        rollout, placement, max_kl = job.recipe.rollout, job.placement, job.recipe.mismatch.max_kl
        settings = {
            "dtype": placement.dtype == "float32" and placement.sampler_dtype != "float32",
            "quantization": rollout.quantization is not None,
            "kv_cache_dtype": rollout.kv_cache_dtype != "auto",
        }
        lossy = tuple(f"rollout.{key}={getattr(rollout, key)}" for key, is_on in settings.items() if is_on)
        if max_kl == "auto":
            max_kl = _MAX_LOSSY_KL if lossy else _MAX_KL
        return cls(max_kl, None if lossy else _token_limit(job), lossy)

    def accept(self, gap: Gap) -> bool:
        return gap.kl <= self.max_kl and (self.max_abs is None or gap.max_abs <= self.max_abs)

    def __str__(self) -> str:
        return f"KL {self.max_kl:g}" + (f", gap {self.max_abs:.2g}" if self.max_abs else "")


def _token_limit(job: Job) -> float | None:
    """The limit on one token's gap in float32. A low temperature magnifies the logits' rounding errors."""
    return _FLOAT32_MAX_ABS / min(1, job.recipe.rollout.temperature) if job.placement.dtype == "float32" else None


def over_kept_sets(logits: Tensor, kept: KeptSets | None) -> Tensor:
    """Log-probs from the [M, vocabulary] `logits` of the first M tokens, normalised over any sets that were `kept`."""
    if kept is not None:
        is_kept = torch.from_numpy(kept[: len(logits)].mask(logits.shape[1]))
        logits = logits.masked_fill(~is_kept.to(logits.device), _NOT_KEPT)
    return logits.log_softmax(-1)


def check_kept_sets(stage: str, logits: Tensor, batch: MicroBatch, config: RolloutConfig) -> Check:
    """Whether the sampler's kept sets are what top-p and top-k make of the trainer's `logits` for the first M tokens.

    The log-probs cannot tell, since both sides normalise over whatever was kept.
    """
    kept = batch.kept_sets
    assert kept is not None and config.most_kept is not None
    is_new = is_new_context(batch)[: len(logits)].to(logits.device)
    if is_new.sum() < _CONTEXTS_FOR_A_FIT:
        return Check(stage, "kept sets", "not measured: too few distinct contexts")
    is_kept = torch.from_numpy(kept[: len(logits)].mask(logits.shape[1])).to(logits.device)
    probs = (logits / config.temperature).softmax(-1)
    shares = probs / probs.topk(min(config.most_kept, probs.shape[1])).values.sum(-1, keepdim=True)
    mass, last = (shares * is_kept).sum(-1), shares.masked_fill(~is_kept, 1).amin(-1)
    is_wrong = (mass < config.top_p - _MASS_TOLERANCE) | (mass - last > config.top_p + _MASS_TOLERANCE)
    wrong, size = is_wrong[is_new].float().mean().item(), float(kept.sizes.mean())
    summary, fault = (
        f"{size:.1f} tokens on average; {wrong:.0%} of the sets do not fit the trainer's probabilities",
        None,
    )
    if wrong > _MOST_WRONG_SETS:
        fault = f"the sampler does not keep the tokens that rollout.top_p and rollout.top_k ask for: {summary}"
    return Check(stage, "kept sets", summary, {"mean_size": size, "wrong": wrong}, fault)


def check_top_tokens(stage: str, logprobs: Tensor, batch: MicroBatch, limits: Limits) -> Check:
    """Whether the sampler's likeliest tokens fit the trainer's `logprobs` for the first M tokens."""
    assert batch.sampler_top_ids is not None and batch.sampler_top_logprobs is not None
    tops = batch.sampler_top_ids.long(), batch.sampler_top_logprobs.exp()
    ids, sampler = (whole[: len(logprobs)].to(logprobs.device) for whole in tops)
    gap = ((logprobs.gather(1, ids).exp() - sampler).abs() * (sampler > 0)).sum(-1).mean().item()
    limit = math.sqrt(2 * limits.max_kl)  # by Pinsker's inequality, the most that such a KL allows
    summary, fault = f"their probabilities differ by {gap:.1e} in all (limit {limit:.2g})", None
    if not gap <= limit:
        fault = f"the sampler's likeliest tokens, which score centering uses, are not the trainer's: {summary}"
    return Check(stage, "top tokens", summary, {"gap": gap}, fault)


def check_temperature(stage: str, logits: Tensor, batch: MicroBatch, expected: float) -> Check:
    """Fit the temperature at which the trainer's `logits`, for the batch's first M tokens, explain the sampler's."""
    assert batch.sampler_logprobs is not None
    tokens, sampler = (whole[: len(logits)].to(logits.device) for whole in (batch.targets, batch.sampler_logprobs))
    logits = logits - logits.gather(1, tokens[:, None])

    def residuals_and_slopes(coldness: float) -> tuple[Tensor, Tensor]:
        scaled = coldness * logits
        return sampler + scaled.logsumexp(-1), -(scaled.softmax(-1) * logits).sum(-1)

    coldness = 1 / expected
    before, slopes = residuals, _ = residuals_and_slopes(coldness)
    telling = (slopes.abs() * coldness > 0.05) & is_new_context(batch)[: len(logits)].to(logits.device)
    if telling.sum() < _CONTEXTS_FOR_A_FIT:
        return Check(stage, "temperature", "not measured: too few distinct contexts depend on it")
    for _ in range(8):  # Gauss-Newton
        change = ((residuals * slopes).sum() / slopes.square().sum()).nan_to_num(0).item()
        coldness = min(max(coldness + change, coldness / 2), coldness * 2)
        residuals, slopes = residuals_and_slopes(coldness)

    explains = residuals[telling].abs().median() < before[telling].abs().median() / 4
    is_off, fault = abs(coldness * expected - 1) > 0.02, None
    if explains and is_off:
        fault = (
            f"wrong temperature: the sampler's log-probs are those of temperature {1 / coldness:.2f}, but "
            f"rollout.temperature is {expected:g}"
        )
    summary = f"best fit {1 / coldness:.3f}, for {expected:g}"
    if is_off and not explains:
        summary += ", but that explains too little of the gap to be its cause"
    return Check(stage, "temperature", summary, {"temperature": 1 / coldness}, fault)


def check_drafts(stage: str, chances: Tensor, is_taken: Tensor) -> Check:
    """Whether a speculating sampler takes its drafts as often as the trainer's `chances` for them say.

    One that favoured them would still report every token's right log-prob. Each draft follows from earlier tokens
    alone, so the surplus is a martingale, and Freedman's inequality bounds what chance can explain.
    """
    chances = chances.double()
    taken, expected, variance = int(is_taken.sum()), chances.sum().item(), (chances * (1 - chances)).sum().item()
    third = math.log(2 / _FALSE_ALARMS) / 3
    margin = third + math.sqrt(third**2 + 6 * third * variance)
    if max(expected, len(chances) - expected) <= margin:
        return Check(stage, "drafts", "not measured: too few tokens")
    summary = f"{taken} of {len(chances)} drafts were taken, for an expected {expected:.0f} ± {margin:.0f}"
    fault = None
    if abs(taken - expected) > margin:
        fault = f"speculation changes what is sampled: {summary}. Set rollout.speculative_tokens=0"
    return Check(stage, "drafts", summary, {"drafts": len(chances), "taken": taken, "expected": expected}, fault)


def check_gaps(
    stage: str, replayed: Gap, free: Gap, flips: Tensor, arch: Architecture, limits: Limits, trains_free: bool
) -> list[Check]:
    """Judge the log-probs. What remains under replay is numerics; what replay removes is routing.

    `flips` is by layer.
    """
    fault = None
    if not limits.accept(replayed):
        fault = f"on the same routes, the sampler's log-probs are not the trainer's ({replayed}; limit {limits}). "
        if limits.lossy:
            fault += f"Drop {' or '.join(limits.lossy)}, or raise mismatch.max_kl"
        else:
            fault += "Suspect its attention, its kernels or a stale cache"
            if flips.any():
                fault += f"; its routes differ from layer {arch.moe_layer_numbers[first_rise(flips)]}"
    free_fault = None
    if trains_free and not free.kl <= limits.max_kl:
        free_fault = f"without replay the gap is too wide ({free}; limit {limits.max_kl:g}). Set router.replay=rollout"
    lossy = f" for {', '.join(limits.lossy)}" if limits.lossy else ""
    if not arch.experts:
        return [Check(stage, "numerics", f"{replayed} (limit {limits}{lossy})", vars(replayed), fault)]
    return [
        Check(stage, "numerics", f"{replayed} with replay (limit {limits}{lossy})", vars(replayed), fault),
        Check(
            stage,
            "routing",
            f"KL {free.kl:.1e} without replay, of which {max(0, free.kl - replayed.kl):.1e} is routing",
            vars(free),
            free_fault,
        ),
    ]


def first_rise(by_layer: Tensor) -> int:
    """The layer in which an error begins. Later layers may enlarge it, so this is the first in which it jumps."""
    rises = by_layer.diff(prepend=torch.zeros_like(by_layer[:1])).nan_to_num(torch.inf)
    return int((rises >= rises.max() / 5).nonzero()[0])
