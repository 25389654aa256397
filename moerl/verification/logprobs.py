"""Whether two implementations give the same [M] tokens the same log-probs."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from moerl.config.job import Job
from moerl.data.batch import MicroBatch
from moerl.models.architecture import Architecture
from moerl.objectives.mismatch import token_kl
from moerl.verification.contexts import is_new_context
from moerl.verification.report import Check

_FLOAT32_MAX_ABS = 1e-3
_MAX_KL, _MAX_LOSSY_KL = 0.01, 0.05
# With fewer distinct contexts that respond to the temperature, a fit could explain mere rounding.
_CONTEXTS_FOR_A_FIT = 16


@dataclass(frozen=True)
class Gap:
    kl: float
    max_abs: float

    @classmethod
    def between(cls, logprobs: Tensor, sampled_from: Tensor) -> Self:
        return cls(token_kl(logprobs, sampled_from).mean().item(), (logprobs - sampled_from).abs().max().item())

    def __str__(self) -> str:
        return f"KL {self.kl:.1e}, largest gap {self.max_abs:.1e}"


@dataclass(frozen=True)
class Limits:
    max_kl: float
    max_abs: float | None
    """On any one token. Only float32 is exact enough for that."""
    lossy: tuple[str, ...] = ()
    """The recipe's settings that make the sampler less precise than the trainer."""

    @classmethod
    def for_transformers(cls, job: Job) -> Self:
        """Not `mismatch.max_kl`: accepting a rough sampler must not excuse a wrong trainer."""
        return cls(_MAX_KL, _token_limit(job))

    @classmethod
    def for_sampler(cls, job: Job) -> Self:
        rollout, placement, max_kl = job.recipe.rollout, job.placement, job.recipe.mismatch.max_kl
        settings = {
            "dtype": placement.dtype == "float32" != placement.sampler_dtype,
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
    """A low temperature magnifies the logits' rounding errors."""
    return _FLOAT32_MAX_ABS / min(1, job.recipe.rollout.temperature) if job.placement.dtype == "float32" else None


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


def check_gaps(
    stage: str, replayed: Gap, free: Gap, flips: Tensor, arch: Architecture, limits: Limits, trains_free: bool
) -> list[Check]:
    """What remains under replay is numerics; what replay removes is routing. `flips` is by layer."""
    fault = None
    if not limits.accept(replayed):
        fault = f"on the same routes, the sampler's log-probs are not the trainer's ({replayed}; limit {limits}). "
        if limits.lossy:
            fault += f"Drop {' or '.join(limits.lossy)}, or raise mismatch.max_kl"
        else:
            fault += "Suspect its attention, its kernels or a stale cache"
            if flips.any():
                fault += f"; its routes differ from layer {arch.dense_layers + first_rise(flips)}"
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
    """An error travels on, and later layers may enlarge it, so its source is the first layer where it jumps."""
    rises = by_layer.diff(prepend=torch.zeros_like(by_layer[:1])).nan_to_num(torch.inf)
    return int((rises >= rises.max() / 5).nonzero()[0])
