"""The trainer: one rank's model and optimizer, with the forward and backward passes over micro-batches."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region, gather_from_tensor_model_parallel_region
from torch import Tensor

from moerl import heartbeat
from moerl.backend import parallel, state
from moerl.backend.build import build_model
from moerl.backend.head import Truncation, logprobs_and_entropy, matmul_to_float32
from moerl.backend.offload import OffloadBuffers
from moerl.backend.optimizer import Optimizer
from moerl.backend.packed import Packed
from moerl.backend.recompute import OffloadedInputs
from moerl.backend.weights import Weights
from moerl.batch import KeptSets, MicroBatch
from moerl.config.schema import Recipe
from moerl.models.flops import FlopCounter
from moerl.models.sources import WeightSource
from moerl.models.spec import ModelSpec
from moerl.models.weight_map import Weight
from moerl.routing import RouterInputs, RouterTrace
from moerl.runtime.job import Placement

BUCKET_ELEMENTS = 40_000_000


@dataclass(frozen=True)
class Scores:
    """The results of the policy's forward pass over one micro-batch."""

    logprobs: Tensor
    """[R], the log-probs of the batch's targets, over its kept sets if it has any."""
    entropy: Tensor
    """[R], the entropy of each next-token distribution, over the whole vocabulary."""
    hidden: Tensor
    """[R, hidden], the output head's input."""
    routers: RouterTrace
    teacher_token_logprobs: Tensor
    """[R, k], the policy's log-probs of the batch's `teacher_ids`, over the whole vocabulary."""
    layer_outputs: Tensor | None
    """[T, layers, hidden], each layer's output, if `Trainer.score` was asked for them."""
    top_logprobs: Tensor | None = None
    """[R, k], the policy's log-probs of the batch's `sampler_top_ids`, normalised as `logprobs` are."""


Loss = Callable[[int, Scores], Tensor]
"""Maps a micro-batch's index and scores to its term of the update's loss. Terms are summed, never averaged."""


class Trainer:
    """One rank's part of the model and of its optimizer.

    Every method is a collective: all ranks call it, with the same number of micro-batches. Tensor, context and pipeline
    parallel ranks are given the same micro-batches. Only the last stage calls `keep` and `loss`.
    """

    def __init__(
        self,
        spec: ModelSpec,
        source: WeightSource,
        recipe: Recipe,
        dtype: torch.dtype,
        placement: Placement | None = None,
    ) -> None:
        """Build the model and load it. `placement` has the memory plan's choices. Without one, `auto` means off."""
        self.spec, self.dtype, self.device = spec, dtype, parallel.device()
        self.shares_prompts, self._logit_chunk = recipe.shares_prompts, recipe.train.logit_chunk
        self.flop_counter = FlopCounter(spec, recipe)
        frequencies, rope_scale = spec.rope()
        self._rope = frequencies.to(self.device), rope_scale

        share, offloaded = placement.recomputed if placement else float(recipe.train.recompute is True), None
        if placement.offloads_activations if placement else recipe.offload.activations is True:
            tokens = math.ceil(recipe.train.max_tokens_per_microbatch / parallel.layout().sequence)
            offloaded = OffloadedInputs(tokens * spec.arch.hidden)
        self.model = build_model(spec.arch, dtype, recipe.model.backend, share, offloaded)
        self.weights = Weights(self.model, spec, recipe, dtype)
        self.parameters = {name: shard.values for name, shard in self.weights.shards.items()}
        settings = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=True,
            overlap_grad_reduce=True,
            overlap_param_gather=True,
            bucket_size=BUCKET_ELEMENTS,
        )
        self._ddp = DistributedDataParallel(self.model.config, settings, self.model)
        self.weights.load(source)
        self.model.config.finalize_model_grads_func = _finalize_without_dividing
        self.model.config.no_sync_func = self._ddp.no_sync
        self.optimizer = Optimizer(self._ddp, self.weights, recipe.optimizer, recipe.offload.optimizer)
        for buckets in (*self._ddp.bucket_groups, *self._ddp.expert_parallel_bucket_groups):
            buckets.param_gather_dispatched = True  # every rank has just loaded all of its weights
            if buckets.intra_distributed_optimizer_instance_size == 1:
                _skip_collectives(buckets)
            following = buckets.next_param_gather_bucket_group
            if following and following.buckets[0].param_data.dtype != buckets.buckets[0].param_data.dtype:
                buckets.next_param_gather_bucket_group = None  # float32 weights are in many layers, so in no order
        self._awaits_gather = False
        self._offload_buffers, self._optimizer_stays = OffloadBuffers(), bool(placement and placement.optimizer_stays)
        self._before_onload: Callable[[], None] | None = None
        """The callback that was given to `offload`. It is set only while the trainer is offloaded."""

    def score[T](
        self,
        batches: list[MicroBatch],
        router_inputs: list[RouterInputs],
        temperature: float,
        keep: Callable[[int, Scores], T],
        layer_outputs: bool = False,
    ) -> list[T]:
        """Run forward passes without gradients, and return `keep(index, scores)` for each micro-batch.

        `keep` picks what the caller needs, because whole scores are too large to pile up.
        """
        self._onload()
        self._ddp.eval()
        kept: dict[int, T] = {}

        def no_loss(index: int, scores: Scores) -> Tensor:
            kept[index] = keep(index, scores)
            return scores.logprobs.new_zeros(())

        with torch.no_grad():
            self._run(batches, router_inputs, temperature, no_loss, layer_outputs)
        self._awaits_gather = False
        return [parallel.from_last_stage(kept.get(index)) for index in range(len(batches))]

    def backward(
        self, batches: list[MicroBatch], router_inputs: list[RouterInputs], temperature: float, loss: Loss
    ) -> None:
        """Compute the gradient of the summed loss, reduced over ranks, and leave it for `optimizer.step`."""
        self._onload()
        self._ddp.train()
        self._ddp.zero_grad_buffer()
        with torch.enable_grad():
            self._run(batches, router_inputs, temperature, loss)
        self._awaits_gather = True

    def log_distribution(self, hidden: Tensor, temperature: float) -> Tensor:
        """The [R, vocabulary] log-probs of every token, from `Scores.hidden`."""
        self._onload()
        self._finish_gather()
        arch, logprobs = self.spec.arch, None
        if parallel.is_last_stage():
            logits = matmul_to_float32(hidden, self._head().detach().T).mul_(arch.logit_scale / temperature)
            logprobs = gather_from_tensor_model_parallel_region(logits)[:, : arch.vocab].log_softmax(-1)
        return parallel.from_last_stage(logprobs)

    def trained_routers(self) -> list[Tensor]:
        """This rank's router weights that training changes."""
        return [shard.values for shard in self.weights.changing().values() if shard.entry.is_router]

    def move_selection_biases(self, change: Tensor) -> None:
        """Add the [L, E] `change` to the routers' selection biases."""
        self.optimizer.wait_for_checkpoint()
        for shard in self.weights.shards.values():
            if shard.entry.is_selection_bias and shard.entry.layer is not None:
                shard.values.data += change[self.spec.arch.moe_layer_numbers.index(shard.entry.layer)].to(shard.values)

    @contextmanager
    def swapped_weights(self, weights: dict[str, Tensor]) -> Iterator[None]:
        """Swap in `weights`, a result of `Weights.read_changing`, for scoring. They are on the GPU only meanwhile."""
        self._onload()
        self._finish_gather()  # a later gather would overwrite the swapped-in weights
        current = {name: self.parameters[name].data for name in weights}
        try:
            for name, values in weights.items():
                self.parameters[name].data = values.to(self.device, non_blocking=True)
            yield
        finally:
            for name, values in current.items():
                self.parameters[name].data = values

    def gather_weights(self, only: list[Weight] | None = None) -> Iterator[tuple[Weight, Tensor]]:
        """Yield each whole weight on rank 0, with its adapter merged. Other ranks get nothing, but must iterate too."""
        self._finish_gather()
        return self.weights.gather(only or self.spec.weights, self._offload_buffers.read)

    def gather_for_export(self) -> Iterator[tuple[Weight, Tensor]]:
        """As `gather_weights`, but what the model's files keep in float32 comes unrounded."""
        self._finish_gather()
        self.optimizer.update_unrounded(self._offload_buffers.find)
        return self.weights.gather(self.spec.weights, self._offload_buffers.read, for_export=True)

    @property
    def is_on_gpu(self) -> bool:
        return self._before_onload is None

    def offload(self, before_onload: Callable[[], None]) -> None:
        """Move the trainer to host memory. Its weights can still be gathered from there.

        The next call that needs the GPU runs `before_onload`, and then onloads the trainer.
        """
        self._finish_gather()
        if self.is_on_gpu:
            self.optimizer.wait_for_checkpoint()
            self._ddp.offload_grad_buffers()
            adam = [] if self._optimizer_stays else list(self.optimizer.on_device())
            changing = [shard.values for shard in self.weights.changing().values()]
            self._offload_buffers.note_changed(changing + adam)
            self._offload_buffers.offload([*self.parameters.values(), *adam])
            self._before_onload = before_onload

    def begin_checkpoint(self, folder: Path) -> Future[None]:
        """Start writing the weights and the optimizer's state to `folder`, from where they are, on a thread.

        The trainer may be used meanwhile. Whatever would change or move them waits until they are written.
        """
        self._finish_gather()
        return state.begin_saving(self.weights, self.optimizer, self._offload_buffers, folder)

    def load(self, folder: Path) -> None:
        """Load the weights and the optimizer's state from a checkpoint."""
        self._onload()
        self._finish_gather()
        state.load(self.weights, self.optimizer, folder)
        self._offload_buffers.note_changed(shard.values for shard in self.weights.in_checkpoints())

    def _onload(self) -> None:
        """Bring the trainer back to its GPU, if it is offloaded."""
        if before_onload := self._before_onload:
            self._before_onload = None
            before_onload()
            torch.cuda.empty_cache()  # or a sync's leftover blocks are split among the weights, and never freed
            self._offload_buffers.onload()
            self._ddp.restore_grad_buffers()

    def _finish_gather(self) -> None:
        """All-gather the weights, if an update has left each rank with only its own span of the new ones.

        A forward pass does not need this, because it gathers them as it goes.
        """
        if self._awaits_gather:
            with torch.no_grad():
                self._ddp.start_param_sync(force_sync=True)
            self._awaits_gather = False

    def _head(self) -> Tensor:
        if self.spec.arch.tied_embeddings:
            return self.model.shared_embedding_or_output_weight()
        return self.model.output_layer.weight

    def _run(
        self,
        batches: list[MicroBatch],
        router_inputs: list[RouterInputs],
        temperature: float,
        loss: Loss,
        layer_outputs: bool = False,
    ) -> None:
        """Run Megatron's schedule over the micro-batches, with backward passes if gradients are enabled."""
        arch = self.spec.arch

        def forward_step(pending: Iterator[int], model: Any) -> tuple[Tensor, Callable[..., Any] | None]:
            heartbeat.beat()
            index = next(pending)
            batch = batches[index]
            self.flop_counter.count(batch, with_gradients=torch.is_grad_enabled())
            packed = Packed.describe(batch, arch, self._rope, self.dtype, router_inputs[index])
            if layer_outputs:
                packed.layer_outputs = packed.cos.new_zeros(len(batch.tokens), arch.layers, arch.hidden)
            if not self.model.pre_process:
                self.model.set_input_tensor(packed.receive(self.model.decoder.input_tensor, arch.hidden))
            tokens = packed.embedded_tokens[None]
            hidden = model(tokens, None, None, packed_seq_params=packed, output_processor=_hidden_states)
            if not self.model.post_process:
                return packed.send(hidden), None
            # Given a token count, even 0, Megatron leaves the loss undivided under `calculate_per_token_loss`.
            return loss(index, self._scores(hidden, batch, packed, temperature)), lambda term: (term, 0, None)

        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(range(len(batches))),
            model=[self._ddp],
            num_microbatches=len(batches),
            seq_length=max(len(batch.tokens) for batch in batches),
            micro_batch_size=1,
            forward_only=not torch.is_grad_enabled(),
        )

    def _scores(self, hidden: Tensor, batch: MicroBatch, packed: Packed, temperature: float) -> Scores:
        arch, context = self.spec.arch, parallel.context_group()
        hidden = packed.all_tokens(hidden, sum_gradients=True).index_select(0, batch.scored)
        targets, kept = (batch.targets, batch.sampler_top_ids, batch.teacher_ids), batch.kept_sets
        inputs = [hidden, torch.column_stack([ids for ids in targets if ids is not None])]
        sampled = 1 if batch.sampler_top_ids is None else 1 + batch.sampler_top_ids.shape[1]
        if divides := context is not None and len(hidden):  # CP ranks take equal runs of the scored tokens
            padding = (0, 0, 0, -len(hidden) % context.size())
            inputs = [F.pad(rows, padding).chunk(context.size())[context.rank()].clone() for rows in inputs]
            kept = kept and _padded_run(kept, context.rank(), len(inputs[0]))
        logprobs, entropy = logprobs_and_entropy(
            inputs[0],
            self._head(),
            inputs[1],
            vocab=arch.vocab,
            scale=arch.logit_scale / temperature,
            chunk=self._logit_chunk,
            group=parallel.tensor_group(),
            truncation=None if kept is None else _truncation(kept, sampled),
        )
        if divides:
            logprobs, entropy = (
                gather_from_sequence_parallel_region(own, False, context)[: len(hidden)] for own in (logprobs, entropy)
            )
        top, teacher = None if sampled == 1 else logprobs[:, 1:sampled], logprobs[:, sampled:]
        return Scores(logprobs[:, 0], entropy, hidden.detach(), packed.trace, teacher, packed.layer_outputs, top)


def _padded_run(kept: KeptSets, number: int, length: int) -> KeptSets:
    """The sets of one of several runs of `length` tokens. A padding token's has only its target, which is 0."""
    run = kept[number * length : (number + 1) * length]
    padding = 0, length - len(run.sizes)
    return KeptSets(np.pad(run.sizes, padding, constant_values=1), np.pad(run.ids, padding))


def _truncation(kept: KeptSets, columns: int) -> Truncation:
    sizes, ids = (parallel.to_device(torch.from_numpy(values)).long() for values in (kept.sizes, kept.ids))
    return Truncation(torch.repeat_interleave(sizes, output_size=len(ids)), ids, columns)


def _skip_collectives(buckets: Any) -> None:
    """Turn off the syncs of buckets whose weights no other rank holds.

    Gloo would still copy them, on threads that slow down OpenMP's own.
    """
    for name in ("start_grad_sync", "finish_grad_sync", "start_param_sync", "finish_param_sync"):
        setattr(buckets, name, lambda *_, **__: None)


def _finalize_without_dividing(models: list[Any], num_tokens: Tensor, **options: Any) -> None:
    """Finalize the gradients without a token count, which Megatron would divide them by in one more pass."""
    finalize_model_grads(models, None, **options)


def _hidden_states(hidden_states: Tensor, output_layer: Callable[[], None], **_: Any) -> Tensor:
    """Make the model return hidden states instead of logits. Calling `output_layer` only waits for its weights."""
    output_layer()
    return hidden_states
