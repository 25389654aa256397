"""One rank's model and optimizer. Every method is a collective: all ranks call it, with as many micro-batches."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from moerl.backend import parallel
from moerl.backend.build import build_model
from moerl.backend.head import log_distribution, logprobs_and_entropy
from moerl.backend.optimizer import Optimizer
from moerl.backend.packed import Packed
from moerl.config.schema import Recipe
from moerl.data.batch import MicroBatch
from moerl.errors import InputError
from moerl.models.sources import WeightSource
from moerl.models.spec import ModelSpec
from moerl.models.weight_map import Weight
from moerl.routing.steering import RouterTrace, Steering


@dataclass(frozen=True)
class Scores:
    """What the policy makes of one micro-batch."""

    logprobs: Tensor
    """[R]"""
    entropy: Tensor
    """[R]"""
    hidden: Tensor
    """[R, hidden], what the output head saw."""
    routers: RouterTrace
    teacher_token_logprobs: Tensor
    """[R, k], of the batch's `teacher_ids`."""


Loss = Callable[[int, Scores], Tensor]
"""From a micro-batch's index and scores, its term of the update's loss. Terms are summed, never averaged."""


class Trainer:
    def __init__(self, spec: ModelSpec, source: WeightSource, recipe: Recipe, dtype: torch.dtype) -> None:
        self.spec, self.dtype, self.device = spec, dtype, parallel.device()
        self._chunk_tokens = recipe.train.logit_chunk_tokens
        frequencies, rope_scale = spec.rope()
        self._rope = frequencies.to(self.device), rope_scale

        self.model = build_model(spec.arch, dtype, recipe.train.recompute)
        self.parameters: dict[str, Tensor] = dict(self.model.named_parameters())
        assert self.parameters.keys() == {entry.name for entry in spec.weights}, "the weight map must cover the model"
        frozen = spec.frozen(recipe)
        for entry in spec.weights:
            values = source(entry, self._rows(entry))
            # Freeze before wrapping: DDP and the optimizer set aside memory for whatever requires a gradient.
            self.parameters[entry.name].requires_grad_(entry.name not in frozen).data.copy_(values)
            if not self.parameters[entry.name].isfinite().all():
                raise InputError(f"model.path: {' or '.join(entry.in_memory.shapes)} holds NaN or infinite values.")

        settings = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
        self._ddp = DistributedDataParallel(self.model.config, settings, self.model)
        self.model.config.finalize_model_grads_func = finalize_model_grads
        self.optimizer = Optimizer(self._ddp, recipe.optimizer)

    def score[T](
        self, batches: list[MicroBatch], steering: list[Steering], temperature: float, keep: Callable[[int, Scores], T]
    ) -> list[T]:
        """What `keep` takes from each micro-batch's index and scores. Whole scores are too large to pile up."""
        self._ddp.eval()
        kept: list[T] = []

        def no_loss(index: int, scores: Scores) -> Tensor:
            kept.append(keep(index, scores))
            return scores.logprobs.new_zeros(())

        with torch.no_grad():
            self._run(batches, steering, temperature, no_loss)
        return kept

    def backward(self, batches: list[MicroBatch], steering: list[Steering], temperature: float, loss: Loss) -> None:
        """Leave the gradient of the summed loss, reduced over ranks, for `optimizer.step`."""
        self._ddp.train()
        self._ddp.zero_grad_buffer()
        self.optimizer.zero_grad()
        with torch.enable_grad():
            self._run(batches, steering, temperature, loss)

    def log_distribution(self, hidden: Tensor, temperature: float) -> Tensor:
        """[R, vocabulary] log-probs from `Scores.hidden`. Not a collective."""
        arch = self.spec.arch
        weight = self.parameters["embedding.word_embeddings.weight" if arch.tied_embeddings else "output_layer.weight"]
        return log_distribution(hidden, weight.detach()[: arch.vocab], arch.logit_scale / temperature)

    def trained_routers(self) -> list[Tensor]:
        routers = (self.parameters[entry.name] for entry in self.spec.routers())
        return [parameter for parameter in routers if parameter.requires_grad]

    def read_trained(self, source: WeightSource) -> dict[str, Tensor]:
        """In host memory, `source`'s values for those of this rank's parameters that training changes."""
        return {
            entry.name: source(entry, self._rows(entry)).to("cpu", self.parameters[entry.name].dtype, copy=True)
            for entry in self.spec.weights
            if self.parameters[entry.name].requires_grad
        }

    @contextmanager
    def using(self, weights: dict[str, Tensor]) -> Iterator[None]:
        """Score with the result of `read_trained`, which is on the device only meanwhile."""
        own = {name: self.parameters[name].data for name in weights}
        try:
            for name, values in weights.items():
                self.parameters[name].data = values.to(self.device)
            yield
        finally:
            for name, values in own.items():
                self.parameters[name].data = values

    @contextmanager
    def recording_layers(self) -> Iterator[dict[int, Tensor]]:
        """Each layer's [T, hidden] output for the latest micro-batch."""
        outputs: dict[int, Tensor] = {}

        def record(layer: int, module: Any, inputs: Any, output: tuple[Tensor, Any]) -> None:
            outputs[layer] = output[0][:, 0]

        with ExitStack() as hooks:
            for layer, module in enumerate(self.model.decoder.layers[1::2]):
                hooks.enter_context(module.register_forward_hook(partial(record, layer)))
            yield outputs

    def gather_weights(self) -> Iterator[tuple[Weight, Tensor]]:
        """Each whole parameter in turn, on rank 0. The other ranks get nothing, but must iterate too."""
        for entry in self.spec.weights:
            local = self.parameters[entry.name].detach()
            whole = parallel.gather_experts(local) if entry.by_expert else local
            if parallel.rank() == 0:
                assert whole is not None
                yield entry, whole

    def save(self, folder: Path) -> None:
        dist_checkpointing.save(self._sharded_state(loading=False), str(folder))

    def load(self, folder: Path) -> None:
        state = dist_checkpointing.load(self._sharded_state(loading=True), str(folder))
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state(state["optimizer"])

    def _sharded_state(self, loading: bool) -> dict[str, Any]:
        metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
        model = self.model.sharded_state_dict(metadata=metadata)
        return {"model": model, "optimizer": self.optimizer.sharded_state(model, metadata, loading)}

    def _rows(self, entry: Weight) -> slice:
        return parallel.local_experts(self.spec.arch.experts) if entry.by_expert else slice(None)

    def _run(self, batches: list[MicroBatch], steering: list[Steering], temperature: float, loss: Loss) -> None:
        def forward_step(pending: Iterator[int], model: Any) -> tuple[Tensor, Callable[..., Any]]:
            index = next(pending)
            term = loss(index, self._forward(model, batches[index], steering[index], temperature))
            # Megatron divides gradients by the token count returned here, unless that is zero.
            return term, lambda term: (term, 0, None)

        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(range(len(batches))),
            model=[self._ddp],
            num_microbatches=len(batches),
            seq_length=max(len(batch.tokens) for batch in batches),
            micro_batch_size=1,
            forward_only=not torch.is_grad_enabled(),
        )

    def _forward(self, model: Any, batch: MicroBatch, steering: Steering, temperature: float) -> Scores:
        arch = self.spec.arch

        targets = torch.column_stack([ids for ids in (batch.targets, batch.teacher_ids) if ids is not None])

        def head(hidden_states: Tensor, output_layer: Any, output_weight: Tensor | None, **_: Any) -> Any:
            hidden = hidden_states[:, 0].index_select(0, batch.scored)
            return *logprobs_and_entropy(
                hidden,
                output_layer.weight if output_weight is None else output_weight,
                targets,
                vocab=arch.vocab,
                scale=arch.logit_scale / temperature,
                chunk_tokens=self._chunk_tokens,
            ), hidden.detach()

        packed = Packed.describe(batch, self._rope, self.dtype, steering)
        logprobs, entropy, hidden = model(
            batch.tokens[None], None, None, packed_seq_params=packed, output_processor=head
        )
        routers = RouterTrace.stack([packed.traces[layer] for layer in range(arch.layers)])
        return Scores(logprobs[:, 0], entropy, hidden, routers, logprobs[:, 1:])
