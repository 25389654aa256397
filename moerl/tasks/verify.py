"""`moerl verify`, as every trainer rank runs it. Nothing that it trains is kept."""

import itertools
import logging
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from moerl import heartbeat
from moerl.backend import parallel
from moerl.backend.trainer import Trainer
from moerl.batch import MicroBatch, TokenSequence
from moerl.models.sources import open_model
from moerl.models.spec import ModelSpec
from moerl.models.stock import load_with_transformers
from moerl.models.weight_map import Role
from moerl.objectives.loss import needs_reference
from moerl.runs import files
from moerl.runs.directory import Progress, RunDirectory
from moerl.runtime.fingerprints import Fingerprints, fingerprints
from moerl.runtime.job import Job
from moerl.training.checkpointing import load_trainer
from moerl.training.probe import inspect_sequences
from moerl.training.rollout_client import RolloutClient
from moerl.training.sampler_check import check_sample, check_sampler_weights, expected_in_sampler
from moerl.training.step import Learner
from moerl.training.update import local_rank_batch
from moerl.training.verification import Check, Gap, Limits, check_weights, first_rise, over_kept_sets

log = logging.getLogger(__name__)

_RESPONSES, _TOKENS, _FEW = 16, 64, 4
_RISING_RATES = [1e-6 * 4**attempt for attempt in range(8)]


def verify(job: Job) -> None:
    """Compare transformers, the trainer and the sampler, and write the checks into the run directory."""
    if job.recipe.model.starts_random:
        log.warning(
            "These weights are random. They show faults, but understate what a lossy sampler costs a trained model; "
            "for that, point model.path at one."
        )
    trainer = load_trainer(job)
    with closing(RolloutClient(job, trainer)) as client:
        checks = _run_checks(job, trainer, client)
    if parallel.rank() == 0:
        files.write_jsonl(RunDirectory(job.recipe.run_dir).verification, map(asdict, checks))


def _run_checks(job: Job, trainer: Trainer, client: RolloutClient) -> list[Check]:
    log.info("Scrambling the sampler's weights.")
    client.sync_weights(0, _scramble)
    scrambled = expected_in_sampler(job, trainer, _scramble)
    checks = [check_sampler_weights("sampler, scrambled", client, scrambled)]
    client.probe(_FEW, _FEW)  # leaves wrong entries in any cache that outlives a sync

    log.info("Syncing and sampling.")
    stage = "sampler, after a sync"
    client.sync_weights(1)
    synced, sample = expected_in_sampler(job, trainer), client.probe(_RESPONSES, _TOKENS)
    checks += [check_sampler_weights(stage, client, synced, scrambled), *check_sample(stage, job, trainer, sample, 1)]

    log.info("Scoring the same tokens with transformers.")
    against_trainer, against_sampler = _compare_with_transformers(job, trainer, sample.sequences)
    checks = [*against_trainer, *checks, against_sampler]

    log.info("Updating, syncing and sampling again.")
    stage = "sampler, after an update"
    checks.append(_update_visibly(stage, job, trainer, sample.sequences[:_FEW]))
    client.sync_weights(2)
    checks.append(check_sampler_weights(stage, client, expected_in_sampler(job, trainer), synced))
    return checks + check_sample(stage, job, trainer, client.probe(_RESPONSES, _TOKENS), 2)


def _scramble(weight: Tensor) -> Tensor:
    return weight.flip(-1) / 2


def _compare_with_transformers(job: Job, trainer: Trainer, sequences: list[TokenSequence]) -> tuple[list[Check], Check]:
    recipe, stage, limits = job.recipe, "trainer against transformers", Limits.for_transformers(job)
    drawn: dict[str, Tensor] | None = {} if recipe.model.starts_random else None
    expected = []
    for entry, whole in trainer.gather_weights():
        rounded = whole.to(trainer.dtype) if entry.role is Role.DECAY else whole  # as transformers loads them
        expected.append(fingerprints(entry.in_memory.split(rounded).items()))
        if drawn is not None:
            drawn |= entry.in_memory.split(whole.cpu())
    stock: _TransformersScores = parallel.on_first_rank(
        lambda: _score_with_transformers(trainer.spec, trainer.dtype, drawn, sequences, recipe.rollout.temperature)
    )
    budget = recipe.train.max_tokens_per_microbatch
    ours = inspect_sequences(trainer, stock.sequences, budget, recipe.rollout.temperature, replay=True, layers=True)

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
    gap, max_kl = Gap.between(stock.kept_logprobs, sampler), Limits.for_sampler(job).max_kl
    fault = None if gap.kl <= max_kl else f"the sampler's log-probs are not transformers' ({gap})"
    summary = f"{gap}, each on its own routes (limit KL {max_kl:g})"
    return [weights, numerics], Check("sampler against transformers", "log-probs", summary, vars(gap), fault)


def _update_visibly(stage: str, job: Job, trainer: Trainer, sequences: list[TokenSequence]) -> Check:
    """Train under the recipe's objective, at rising rates, until a sampler left behind would fail on its log-probs."""
    recipe = job.recipe.with_changes(distill={"teacher": None}, train={"passes": 1})  # no teacher is started here
    budget, kept = recipe.train.max_tokens_per_microbatch, MicroBatch.pack(sequences).kept_sets
    if kept is not None and kept.sizes.max() == 1:
        return Check(stage, "update", "not measured: rollout.top_p kept only one token at every position")
    rewards = zip(sequences, itertools.cycle([0, 1]), strict=False)
    graded = [replace(sequence, reward=reward, advantage=1.0 if reward else -1.0) for sequence, reward in rewards]
    longest = max(sequence.input_length for sequence in sequences)
    rank_batch = local_rank_batch(graded, max(budget, longest), trainer.shares_prompts)
    source = open_model(job.model_folder, recipe, trainer.dtype)[1]
    learner = Learner(trainer, recipe, trainer.weights.read_changing(source) if needs_reference(recipe) else None)

    def logprobs() -> Tensor:
        return inspect_sequences(trainer, sequences, budget, recipe.rollout.temperature, replay=True).logprobs

    before, limits = logprobs(), Limits.for_sampler(job)
    steps = []
    for rate in _RISING_RATES:
        steps.append(learner.step([rank_batch], Progress(step=1), [rate]).metrics)
        if steps[0]["mismatch/ess"] == 0:
            return Check(stage, "update", "not measured: the mismatch correction masked every token")
        moved = Gap.between(logprobs(), before)
        if not limits.accept(moved):
            break
    summary = f"the policy moved by {moved}, in {len(steps)} {'update' if len(steps) == 1 else 'updates'}"
    norm = steps[0]["optim/grad_norm"]
    if not (norm > 0 and moved.max_abs > 0):  # weight decay alone would move it too
        fault = f"the update did not train the policy (gradient norm {norm:.2g})"
        return Check(stage, "update", summary, vars(moved), fault)
    if limits.accept(moved):
        return Check(stage, "update", f"{summary}: within the limit, so only the weights can show a stale sampler")
    return Check(stage, "update", summary, vars(moved))


@dataclass(frozen=True)
class _TransformersScores:
    """What stock transformers makes of some sequences."""

    sequences: list[TokenSequence]
    """The sequences, with the routes that transformers chose, and without kept sets, which would hide most logits."""
    logprobs: Tensor
    """[M]"""
    kept_logprobs: Tensor
    """[M], normalised over the sampler's kept sets if it had any."""
    layer_outputs: Tensor
    """[M, layers, hidden]"""
    weights: Fingerprints


@torch.no_grad()
def _score_with_transformers(
    spec: ModelSpec,
    dtype: torch.dtype,
    drawn: dict[str, Tensor] | None,
    sequences: list[TokenSequence],
    temperature: float,
) -> _TransformersScores:
    """Score one sequence at a time, in host memory, where it takes nothing from a GPU.

    transformers reads the model's files itself, unless its weights were `drawn` at random.
    """
    disable_progress_bar()
    if drawn is None:
        with register_module_parameter_registration_hook(lambda *_: heartbeat.beat()):  # for each weight that it loads
            model = load_with_transformers(spec, dtype)
    else:
        model = AutoModelForCausalLM.from_config(spec.config, dtype=dtype).eval()
        for name, tensor in spec.tensors_in(model).items():
            tensor.copy_(drawn[name])
    routes: list[Tensor] = []
    outputs: list[Tensor] = []

    def record_routes(router: Any, inputs: Any, results: tuple[Tensor, ...]) -> None:
        routes.extend(result for result in results if not result.is_floating_point())

    for name in spec.router_names():
        model.get_submodule(name.removesuffix(".weight")).register_forward_hook(record_routes)
    for layer in model.model.layers:
        layer.register_forward_hook(lambda layer, inputs, output: outputs.append(output[0]))

    routed, logprobs, kept_logprobs, layer_outputs = [], [], [], []
    for sequence in sequences:
        heartbeat.beat()
        routes.clear()
        outputs.clear()
        targets = torch.tensor(sequence.response_ids)
        inputs = torch.tensor([sequence.prompt_ids + sequence.response_ids[:-1]])
        logits = model(inputs, use_cache=False, logits_to_keep=len(targets), output_router_logits=False).logits[0]
        own_routes = torch.stack(routes, dim=1).short().numpy() if routes else None
        routed.append(replace(sequence, routes=own_routes, kept_sets=None))
        whole = (logits.float() / temperature).log_softmax(-1)
        truncated = whole if sequence.kept_sets is None else over_kept_sets(whole, sequence.kept_sets)
        logprobs.append(whole.gather(1, targets[:, None])[:, 0])
        kept_logprobs.append(truncated.gather(1, targets[:, None])[:, 0])
        layer_outputs.append(torch.stack([output[-len(targets) :] for output in outputs], dim=1))
    # transformers keeps some routers in float32 whatever the model's dtype.
    tensors, routers = spec.tensors_in(model).items(), spec.router_names()
    held = fingerprints((name, tensor.to(dtype) if name in routers else tensor) for name, tensor in tensors)
    return _TransformersScores(routed, torch.cat(logprobs), torch.cat(kept_logprobs), torch.cat(layer_outputs), held)
