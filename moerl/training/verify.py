"""`moerl verify`, as every trainer rank runs it. Nothing that it trains is kept."""

import logging
from contextlib import closing
from dataclasses import asdict, replace

from torch import Tensor

from moerl.backend import parallel
from moerl.backend.trainer import Trainer
from moerl.config.job import Job
from moerl.data.batch import MicroBatch, Sequence
from moerl.fingerprints import fingerprints
from moerl.models.sources import open_model
from moerl.runs import files
from moerl.runs.directory import Progress, RunDirectory
from moerl.training.feed import Feed
from moerl.training.reading import read
from moerl.training.sampler_check import check_sample, check_sampler_weights, expected_in_sampler
from moerl.training.saving import load_trainer
from moerl.training.step import Learner
from moerl.training.tally import own_share
from moerl.verification.logprobs import Gap, Limits, first_rise
from moerl.verification.report import Check
from moerl.verification.stock_model import StockScores, score_with_transformers
from moerl.verification.weights import check_weights

log = logging.getLogger(__name__)

_RESPONSES, _TOKENS, _FEW = 16, 64, 4
_RISING_RATES = [1e-6 * 4**attempt for attempt in range(8)]


def verify(job: Job) -> None:
    if job.recipe.model.starts_random:
        log.warning(
            "These weights are random. They show faults, but understate what a lossy sampler costs a trained model; "
            "for that, point model.path at one."
        )
    trainer = load_trainer(job)
    with closing(Feed(job, trainer)) as feed:
        checks = _run_checks(job, trainer, feed)
    if parallel.rank() == 0:
        files.write_jsonl(RunDirectory(job.recipe.run_dir).verification, map(asdict, checks))


def _run_checks(job: Job, trainer: Trainer, feed: Feed) -> list[Check]:
    log.info("Scrambling the sampler's weights.")
    feed.sync_weights(0, _scramble)
    scrambled = expected_in_sampler(job, trainer, _scramble)
    checks = [check_sampler_weights("sampler, scrambled", feed, scrambled)]
    feed.probe(_FEW, _FEW)  # leaves wrong entries in any cache that outlives a sync

    log.info("Syncing and sampling.")
    stage = "sampler, after a sync"
    feed.sync_weights(1)
    synced, sample = expected_in_sampler(job, trainer), feed.probe(_RESPONSES, _TOKENS)
    checks += [check_sampler_weights(stage, feed, synced, scrambled), *check_sample(stage, job, trainer, sample, 1)]

    log.info("Scoring the same tokens with transformers.")
    against_trainer, against_sampler = _compare_with_transformers(job, trainer, sample.sequences)
    checks = [*against_trainer, *checks, against_sampler]

    log.info("Updating, syncing and sampling again.")
    stage = "sampler, after an update"
    checks.append(_update_visibly(stage, job, trainer, sample.sequences[:_FEW]))
    feed.sync_weights(2)
    checks.append(check_sampler_weights(stage, feed, expected_in_sampler(job, trainer), synced))
    return checks + check_sample(stage, job, trainer, feed.probe(_RESPONSES, _TOKENS), 2)


def _scramble(weight: Tensor) -> Tensor:
    return weight.flip(-1) / 2


def _compare_with_transformers(job: Job, trainer: Trainer, sequences: list[Sequence]) -> tuple[list[Check], Check]:
    recipe, stage, limits = job.recipe, "trainer against transformers", Limits.for_transformers(job)
    drawn: dict[str, Tensor] | None = {} if recipe.model.starts_random else None
    expected = []
    for entry, whole in trainer.gather_weights():
        expected.append(fingerprints(entry.in_memory.split(whole).items()))
        if drawn is not None:
            drawn |= entry.in_memory.split(whole.cpu())
    stock: StockScores = parallel.on_first_rank(
        lambda: score_with_transformers(trainer.spec, trainer.dtype, drawn, sequences, recipe.rollout.temperature)
    )
    budget = recipe.train.max_tokens_per_microbatch
    ours = read(trainer, stock.sequences, budget, recipe.rollout.temperature, replay=True, layers=True)

    assert ours.layer_outputs is not None
    theirs = stock.layer_outputs.float()
    errors = ((ours.layer_outputs.cpu() - theirs).norm(dim=-1) / theirs.norm(dim=-1)).mean(0)
    gap, worst = Gap.between(ours.logprobs.cpu(), stock.logprobs), first_rise(errors)
    where = f"layer {worst}, off by {errors[worst]:.1e}"
    fault = None if limits.accept(gap) else f"the trainer computes another model ({gap}). The error begins in {where}"
    summary = f"{gap} on the same routes (limit {limits}); worst: {where}"
    numerics = Check(stage, "numerics", summary, vars(gap) | {"worst_layer": worst}, fault)
    weights = parallel.on_first_rank(lambda: check_weights(stage, "transformers", stock.weights, expected))

    sampler = MicroBatch.pack(sequences).sampler_logprobs
    assert sampler is not None
    gap, max_kl = Gap.between(stock.logprobs, sampler), Limits.for_sampler(job).max_kl
    fault = None if gap.kl <= max_kl else f"the sampler's log-probs are not transformers' ({gap})"
    summary = f"{gap}, each on its own routes (limit KL {max_kl:g})"
    return [weights, numerics], Check("sampler against transformers", "log-probs", summary, vars(gap), fault)


def _update_visibly(stage: str, job: Job, trainer: Trainer, sequences: list[Sequence]) -> Check:
    """Train under the recipe's objective, at rising rates, until a sampler left behind would fail on its log-probs."""
    recipe, budget = job.recipe, job.recipe.train.max_tokens_per_microbatch
    graded = [replace(each, reward=index % 2, advantage=index % 2 * 2 - 1.0) for index, each in enumerate(sequences)]
    longest = max(sequence.input_length for sequence in sequences)
    share = own_share(graded, max(budget, longest), trainer.shares_prompts)
    source = open_model(job.model_folder, recipe)[1]
    learner = Learner(trainer, recipe, trainer.weights.read_changing(source) if recipe.needs_reference else None)

    def logprobs() -> Tensor:
        return read(trainer, sequences, budget, recipe.rollout.temperature, replay=True).logprobs

    before, limits = logprobs(), Limits.for_sampler(job)
    steps = []
    for rate in _RISING_RATES:
        steps.append(learner.step([share], Progress(step=1), [rate]).metrics)
        if steps[0]["mismatch/ess"] == 0:
            return Check(stage, "update", "not measured: the mismatch correction masked every token")
        moved = Gap.between(logprobs(), before)
        if not limits.accept(moved):
            break
    summary = f"the policy moved by {moved}, in {len(steps)} update{'s' * (len(steps) > 1)}"
    norm = steps[0]["optim/grad_norm"]
    if not (norm > 0 and moved.max_abs > 0):  # weight decay alone would move it too
        fault = f"the update did not train the policy (gradient norm {norm:.2g})"
        return Check(stage, "update", summary, vars(moved), fault)
    if limits.accept(moved):
        return Check(stage, "update", f"{summary}: within the limit, so only the weights can show a stale sampler")
    return Check(stage, "update", summary, vars(moved))
