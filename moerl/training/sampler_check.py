"""Comparing the live sampler with the trainer. All ranks call these together, and get the same result.

These gather the evidence, and `verification` judges it.
"""

import logging
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from moerl.backend import parallel
from moerl.backend.trainer import Trainer
from moerl.batch import MicroBatch, TokenSequence
from moerl.collector.collector import ProbeSample
from moerl.errors import RunError
from moerl.inference import fp8, speculation
from moerl.routing import flip_rate
from moerl.runtime.fingerprints import Fingerprints
from moerl.runtime.job import Job
from moerl.training.probe import inspect_sequences
from moerl.training.rollout_client import Policy, RolloutClient
from moerl.training.verification import (
    Check,
    Gap,
    Limits,
    check_drafts,
    check_gaps,
    check_kept_sets,
    check_routes,
    check_temperature,
    check_top_tokens,
    check_weights,
    expected_fingerprints,
    first_fault,
    over_kept_sets,
)

log = logging.getLogger(__name__)

_PROBE_TOKENS, _FITTED_TOKENS = 16, 256


def require_sound_sampler(job: Job, trainer: Trainer, client: RolloutClient, version: int) -> list[TokenSequence]:
    """The cheap check that starts every run. Returns the responses that it sampled."""
    rollout = job.recipe.rollout
    sample = client.probe(min(16, max(4, rollout.prompts_per_step * rollout.group_size // 16)), _PROBE_TOKENS)
    if job.recipe.mismatch.check_at_start:
        stage = "at start-up"
        checks = [check_sampler_weights(stage, client, expected_in_sampler(job, trainer))]
        checks += check_sample(stage, job, trainer, sample, version)
        if fault := first_fault(checks):
            raise RunError(f"The sampler and the trainer disagree {fault}. `moerl verify` shows every check.")
        log.info(f"The sampler matches the trainer: {next(c.summary for c in checks if c.name == 'numerics')}.")
    return sample.sequences


def expected_in_sampler(
    job: Job, trainer: Policy, alter: Callable[[Tensor], Tensor] = lambda whole: whole
) -> list[Fingerprints]:
    """On rank 0, a fingerprint for each parameter, rounded as the sampler rounds it."""
    dtype = getattr(torch, job.placement.sampler_dtype)
    weights = ((entry, alter(whole).to(entry.dtype(dtype))) for entry, whole in trainer.gather_weights())
    return expected_fingerprints(weights, fp8.round_rows if job.recipe.rollout.quantization else None)


def check_sampler_weights(
    stage: str, client: RolloutClient, expected: list[Fingerprints], earlier: list[Fingerprints] | None = None
) -> Check:
    """Whether every copy in the sampler holds the `expected` weights. `earlier` are those of the sync before."""

    def judge() -> Check:
        held = client.sampler_fingerprints()
        checks = [check_weights(stage, holder, found, expected, earlier) for holder, found in held.items()]
        return next((check for check in checks if check.fault), checks[0])

    return parallel.on_first_rank(judge)


def check_sample(stage: str, job: Job, trainer: Trainer, sample: ProbeSample, version: int) -> list[Check]:
    """Whether the trainer gives a sample the routes and log-probs that the sampler reported, at that version."""
    recipe, temperature = job.recipe, job.recipe.rollout.temperature
    replayed, free = (
        inspect_sequences(trainer, sample.sequences, recipe.train.max_tokens_per_microbatch, temperature, replay)
        for replay in (True, False)
    )
    logprobs, arch = trainer.log_distribution(replayed.hidden[:_FITTED_TOKENS], 1.0), trainer.spec.arch
    drafts = (
        _weigh_drafts(job, trainer, sample.sequences, replayed.hidden) if recipe.rollout.speculative_tokens else None
    )

    def judge() -> list[Check]:
        batch = MicroBatch.pack(sample.sequences)
        assert batch.routes is not None and batch.sampler_logprobs is not None
        sampler, kept, limits = batch.sampler_logprobs.to(trainer.device), batch.kept_sets, Limits.for_sampler(job)
        flips = flip_rate(batch.routes[batch.scored], replayed.preferred_routes.cpu())
        gaps = Gap.between(replayed.logprobs, sampler), Gap.between(free.logprobs, sampler)
        checks = [check_routes(stage, batch, free.preferred_routes.cpu(), flips, arch)] if arch.experts else []
        checks.append(check_temperature(stage, over_kept_sets(logprobs, kept), batch, temperature))
        checks += check_gaps(stage, *gaps, flips, arch, limits, recipe.router.replay != "rollout")
        if kept is not None:
            checks.append(check_kept_sets(stage, logprobs, batch, recipe.rollout))
        if recipe.mismatch.score_centering:
            checks.append(check_top_tokens(stage, over_kept_sets(logprobs / temperature, kept), batch, limits))
        if drafts is not None:
            checks.append(check_drafts(stage, *drafts))
        if sample.policy_version != version:
            stale = Check(stage, "version", f"sampled from version {sample.policy_version} instead of {version}")
            checks.insert(0, replace(stale, fault=f"the weight sync was skipped: it {stale.summary}"))
        return checks

    return parallel.on_first_rank(judge)


def _weigh_drafts(job: Job, trainer: Trainer, sequences: list[TokenSequence], hidden: Tensor) -> tuple[Tensor, Tensor]:
    """For each response token, the trainer's probability of the draft for its place, and whether it is that draft."""
    drafts = torch.tensor(
        [draft for each in sequences for draft in speculation.drafts(each.prompt_ids, each.response_ids)]
    )
    kept, chances = MicroBatch.pack(sequences).kept_sets, []
    for start in range(0, len(drafts), _FITTED_TOKENS):
        run = slice(start, start + _FITTED_TOKENS)
        logprobs = over_kept_sets(
            trainer.log_distribution(hidden[run], job.recipe.rollout.temperature), kept and kept[run]
        )
        chances.append(logprobs.gather(1, drafts[run, None].to(logprobs.device)).exp())
    return torch.cat(chances).flatten(), drafts == torch.tensor(
        [token for each in sequences for token in each.response_ids]
    )
