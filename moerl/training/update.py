"""One update: the scoring passes before it, and its gradient. All ranks call every method together."""

import mmap
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from moerl.backend import parallel
from moerl.backend.trainer import Scores, Trainer
from moerl.batch import MicroBatch, RankBatch, TokenSequence, divide_update
from moerl.config.schema import Recipe
from moerl.objectives.advantages import group_advantages
from moerl.objectives.entropy import covariance, select_clip_cov, select_kl_cov
from moerl.objectives.loss import LossInputs, Objective
from moerl.objectives.mismatch import spans_segments, token_kl
from moerl.objectives.router import Jitter, RouterLoss, chosen_logprobs, shift_weights
from moerl.routing import RouterInputs, expert_load
from moerl.runtime.seeds import derive_seed
from moerl.training.metrics import MetricAccumulator, observe_correction, observe_movement, observe_old_policy


@dataclass(frozen=True)
class Snapshot:
    """What an update needs of the old or the initial policy's view of one micro-batch.

    A whole step's snapshots are held at once, so all but the log-probs wait in host memory.
    """

    logprobs: Tensor
    preferred_routes: Tensor | None
    """[T, L, K], the old policy's, if they are replayed or later weights are compared with them."""
    router_logits: Tensor | None
    """[T, L, E], if the routers are anchored to this policy."""
    chosen_logprobs: Tensor | None
    """[R, L, K], for router-shift weighting."""
    top_logprobs: Tensor | None
    """[R, k], the old policy's log-probs of the sampler's likeliest tokens, for score centering."""


class Update:
    """One optimizer update on this rank: its micro-batches, what other policies made of them, and its gradient."""

    def __init__(
        self,
        trainer: Trainer,
        recipe: Recipe,
        rank_batch: RankBatch,
        seed: int,
        accumulator: MetricAccumulator,
        is_first: bool,
    ) -> None:
        """In a step's first update, which `is_first` marks, the weights are still the old policy's."""
        self._trainer, self._recipe, self._seed = trainer, recipe, seed
        self._accumulator, self._is_first = accumulator, is_first
        self.rank_batch = rank_batch.to(trainer.device)
        self.old: list[Snapshot] = []
        self.initial: list[Snapshot] = []

    def score_old(self) -> None:
        """Record the old policy's view of the batch. Call it before the step changes any weight."""
        self.old = self._snapshots("old")

    def score_initial(self) -> None:
        """Record the reference's view, with its weights swapped in. With routes and noise alike, KL starts at 0."""
        self.initial = self._snapshots("initial")

    def penalise_reward(self) -> tuple[Tensor, Tensor]:
        """Subtract the reference KL from the rewards. Returns the whole update's [B] penalties and new advantages."""
        totals, config = self.rank_batch.totals, self._recipe.objective
        log_ratios = [old.logprobs - initial.logprobs for old, initial in zip(self.old, self.initial, strict=True)]
        penalties = config.kl_coef * _sum_by_episode(self.rank_batch, log_ratios)
        rewards = totals.rewards - penalties
        advantages = rewards.new_tensor(group_advantages(rewards.tolist(), totals.groups.tolist(), config.advantage))
        of_slots = advantages[totals.episode].float()
        batches = [replace(batch, advantages=of_slots[batch.slots]) for batch in self.rank_batch.micro_batches]
        self.rank_batch = RankBatch(batches, totals)
        return penalties, advantages

    def compute_gradient(self, objective: Objective, entropy_bonus: float) -> None:
        """Run the forward and backward passes, which leave the gradient for `optimizer.step`.

        Each of `train.passes` calls it once.
        """
        accumulator, router_inputs = self._accumulator, self._with_router_losses(objective, self._router_inputs())
        selections, episode_log_rho = self._select_tokens(), self._episode_log_rho()
        totals, mismatch = self.rank_batch.totals, self._recipe.mismatch

        def loss(index: int, scores: Scores) -> Tensor:
            batch = self.rank_batch.micro_batches[index]
            if not self.old:
                observe_old_policy(accumulator, batch, scores, self._recipe)
            observed = self.old[index].logprobs if self.old else scores.logprobs.detach()
            observe_correction(accumulator, observed, batch, totals, mismatch, episode_log_rho)
            # Never a second forward pass at the same weights, which could differ by more than GSPO's clip range.
            rows, old = totals.rows(batch), scores if self._is_first else self.old[index]
            inputs = LossInputs(
                old_logprobs=old.logprobs.detach(),
                top_logprobs=scores.top_logprobs,
                old_top_logprobs=None if old.top_logprobs is None else old.top_logprobs.detach(),
                reference_logprobs=self.initial[index].logprobs if self.initial else None,
                router_shift=self._shift_weights(index, scores, router_inputs[index]),
                entropy_bonus=entropy_bonus,
                teacher_token_logprobs=scores.teacher_token_logprobs,
                episode_log_rho=episode_log_rho,
                **{name: selected[rows] for name, selected in selections.items()},
            )
            result = objective(scores.logprobs, scores.entropy, batch, totals, inputs)
            accumulator.total("policy/loss", result.policy_loss, "loss")
            accumulator.average("policy/clip_fraction", result.clipped)
            for name, values in result.metrics.items():
                accumulator.average(name, values)
            if self._recipe.objective.kl_coef:
                accumulator.average("policy/reference_kl", token_kl(self.initial[index].logprobs, scores.logprobs))
            if not (self._is_first or batch.is_filler):
                observe_movement(accumulator, batch, self._old_routes(index), scores)
            return result.loss

        self._trainer.backward(self.rank_batch.micro_batches, router_inputs, self._recipe.rollout.temperature, loss)
        for router_loss in (inputs.loss for inputs in router_inputs):
            if isinstance(router_loss, RouterLoss):
                for (name, _), value in router_loss.values.items():
                    accumulator.total(f"router/{name}_loss", value, "loss")
        self._is_first = False

    def _router_inputs(self) -> list[RouterInputs]:
        config, hidden = self._recipe.router, self._trainer.spec.arch.hidden

        def for_batch(index: int, batch: MicroBatch) -> RouterInputs:
            if batch.is_filler:
                return RouterInputs()
            replayed = batch.routes if config.replay == "rollout" else None
            if config.replay == "trainer" and self.old:
                replayed = self.old[index].preferred_routes
            noise = Jitter(batch, self.rank_batch.totals, self._seed, hidden, config.jitter) if config.jitter else None
            return RouterInputs(replayed, noise)

        return [for_batch(index, batch) for index, batch in enumerate(self.rank_batch.micro_batches)]

    def _snapshots(self, policy: Literal["old", "initial"]) -> list[Snapshot]:
        batches, router_inputs, config = self.rank_batch.micro_batches, self._router_inputs(), self._recipe.router

        will_move = not self._is_first or self._recipe.train.passes > 1

        def keep(index: int, scores: Scores) -> Snapshot:
            batch, routers, preferred, chosen, top = batches[index], scores.routers, None, None, None
            if policy == "old":
                observe_old_policy(self._accumulator, batch, scores, self._recipe)
                top = scores.top_logprobs
                if config.replay == "trainer" or will_move:
                    is_few = self._trainer.spec.arch.experts <= 256
                    preferred = _on_host(routers.preferred.byte() if is_few else routers.preferred)
                if config.shift_coef and will_move:
                    replayed = router_inputs[index].replayed
                    routes = routers.preferred if replayed is None else parallel.to_device(replayed)
                    chosen = _on_host(chosen_logprobs(routers.log_scores[batch.scored], routes[batch.scored]))
            logits = _on_host_by_layer(routers.log_scores) if config.anchored_to(policy) else None
            return Snapshot(scores.logprobs, preferred, logits, chosen, top)

        return self._trainer.score(batches, router_inputs, self._recipe.rollout.temperature, keep)

    def _with_router_losses(self, objective: Objective, router_inputs: list[RouterInputs]) -> list[RouterInputs]:
        config, layers, totals = self._recipe.router, self._trainer.spec.arch.moe_layers, self.rank_batch.totals
        terms = [term.per_router for term in objective.terms if term.per_router]
        if not terms:
            return router_inputs
        load = self._global_load(router_inputs) if config.balance_coef and config.balance_scope == "global" else None
        anchors = self.initial
        if config.kl_anchor == "old":
            anchors = [] if self._is_first else self.old
        with_losses = list(router_inputs)
        for index, batch in enumerate(self.rank_batch.micro_batches):
            if not batch.is_filler:
                anchor = anchors[index].router_logits if anchors else None
                loss = RouterLoss(terms, config, batch, totals, layers, load, anchor)
                with_losses[index] = replace(router_inputs[index], loss=loss)
        return with_losses

    def _global_load(self, router_inputs: list[RouterInputs]) -> Tensor:
        """[L, E] shares of the experts that this update will use. Without replay only one more pass can tell."""
        arch, batches = self._trainer.spec.arch, self.rank_batch.micro_batches
        load = torch.zeros(arch.moe_layers, arch.experts, dtype=torch.long, device=self._trainer.device)

        def count(index: int, routes: Tensor | None) -> Tensor:
            if routes is None or batches[index].is_filler:
                return torch.zeros_like(load)
            return expert_load(parallel.to_device(routes)[batches[index].reads], arch.experts)

        if self._recipe.router.replay == "none":
            loads = self._trainer.score(batches, router_inputs, 1.0, lambda at, new: count(at, new.routers.preferred))
            load = sum(loads, load)
        else:
            load = sum((count(index, inputs.replayed) for index, inputs in enumerate(router_inputs)), load)
        return parallel.sum_over_data_ranks(load) / (self.rank_batch.totals.input_tokens * arch.top_k)

    def _select_tokens(self) -> dict[str, Tensor]:
        """[M] masks by `LossInputs`'s names. Every rank sees the whole update, and so selects the same tokens."""
        config, selections = self._recipe.entropy, {}
        if config.clip_cov_fraction or config.kl_cov_fraction:
            advantages = assemble(
                self.rank_batch, [batch.advantages[batch.sequence] for batch in self.rank_batch.micro_batches]
            )
            cov = covariance(assemble(self.rank_batch, [old.logprobs for old in self.old]), advantages)
            if config.clip_cov_fraction:
                selections["clip_cov"] = select_clip_cov(cov, config, derive_seed(self._seed, "clip-cov"))
            if config.kl_cov_fraction:
                selections["kl_cov"] = select_kl_cov(cov, config)
        if parallel.rank() == 0:
            for name, selected in selections.items():
                self._accumulator.total(f"entropy/{name}_tokens", selected.sum(), "count")
                self._accumulator.total(f"entropy/{name}_positive", (selected & (advantages > 0)).sum(), "count")
        return selections

    def _episode_log_rho(self) -> Tensor | None:
        if not spans_segments(self.rank_batch.totals, self._recipe.mismatch):
            return None
        log_rho = [
            old.logprobs
            if batch.sampler_logprobs is None
            else old.logprobs - batch.sampler_logprobs  # a filler's is []
            for batch, old in zip(self.rank_batch.micro_batches, self.old, strict=True)
        ]
        return _sum_by_episode(self.rank_batch, log_rho)

    def _old_routes(self, index: int) -> Tensor:
        routes = self.old[index].preferred_routes
        assert routes is not None
        return parallel.to_device(routes)

    def _shift_weights(self, index: int, scores: Scores, router_inputs: RouterInputs) -> Tensor | None:
        if self._is_first or (before := self.old[index].chosen_logprobs) is None:
            return None
        scored = self.rank_batch.micro_batches[index].scored
        replayed = router_inputs.replayed
        routes = self._old_routes(index) if replayed is None else parallel.to_device(replayed)
        now = chosen_logprobs(scores.routers.log_scores[scored], routes[scored])
        weights = shift_weights(now, parallel.to_device(before), self._recipe.router)
        self._accumulator.average("router/shift_weight", weights)
        return weights


def local_rank_batch(sequences: list[TokenSequence], max_tokens: int, share_prompts: bool = False) -> RankBatch:
    """This rank's part of sequences that every rank has, on its device."""
    rank_batches = divide_update(sequences, parallel.layout().data, max_tokens, share_prompts)
    return rank_batches[parallel.data_rank()].to(parallel.device())


def assemble(rank_batch: RankBatch, values: list[Tensor]) -> Tensor:
    """The whole update's [M, ...] values on every rank, from [R, ...] for each of this rank's micro-batches."""
    dtype = torch.promote_types(values[0].dtype, torch.int32)  # no collective takes 16-bit integers
    whole = values[0].new_zeros(rank_batch.totals.response_tokens, *values[0].shape[1:], dtype=dtype)
    for batch, local in zip(rank_batch.micro_batches, values, strict=True):
        whole[rank_batch.totals.rows(batch)] = local.to(dtype)
    return parallel.sum_over_data_ranks(whole) if whole.numel() else whole


def _sum_by_episode(rank_batch: RankBatch, values: list[Tensor]) -> Tensor:
    """The whole update's [B] float64 sums on every rank, from [R] for each of this rank's micro-batches."""
    totals = rank_batch.totals
    by_slot = totals.rewards.new_zeros(totals.sequences)
    for batch, local in zip(rank_batch.micro_batches, values, strict=True):
        by_slot[batch.slots] = batch.sum_by_sequence(local.double())
    # On the host, where every rank adds an episode's segments in the same order.
    return totals.episode.cpu().bincount(parallel.sum_over_data_ranks(by_slot).cpu()).to(by_slot.device)


def _on_host_by_layer(logits: Tensor) -> Tensor:
    """[T, L, E], laid out so that each layer's part can return to the GPU in one copy."""
    by_layer = logits.transpose(0, 1)
    on_host = torch.empty(by_layer.shape, dtype=logits.dtype, pin_memory=logits.is_cuda)
    return on_host.copy_(by_layer, non_blocking=True).transpose(0, 1)


def _on_host(values: Tensor) -> Tensor:
    """A copy in pages of its own, which go back to the system with it, as pinned ones and the heap's do not."""
    if not values.numel():
        return torch.empty(values.shape, dtype=values.dtype)
    if values.is_cuda:
        values = torch.empty(values.shape, dtype=values.dtype, pin_memory=True).copy_(values)
    pages = mmap.mmap(-1, values.nbytes, mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=values.dtype).view(values.shape).copy_(values)
