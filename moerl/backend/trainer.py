"""One rank's model and optimizer. Every method is a collective: all ranks call it, with as many micro-batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from moerl.backend import parallel
from moerl.backend.build import build_model
from moerl.backend.head import logprobs_and_entropy
from moerl.backend.optimizer import Optimizer
from moerl.backend.packed import Packed
from moerl.config.schema import Recipe
from moerl.data.batch import MicroBatch
from moerl.models.sources import WeightSource
from moerl.models.spec import ModelSpec
from moerl.models.weight_map import Weight


@dataclass(frozen=True)
class Scores:
    """What the policy makes of one micro-batch."""

    logprobs: Tensor
    """[R]"""
    entropy: Tensor
    """[R]"""
    preferred_routes: Tensor
    """[T, L, K], the routers' own choice, even where another was replayed."""

    def detach(self) -> "Scores":
        return Scores(self.logprobs.detach(), self.entropy.detach(), self.preferred_routes)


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
            rows = parallel.local_experts(spec.arch.experts) if entry.by_expert else slice(None)
            # Freeze before wrapping: DDP and the optimizer set aside memory for whatever requires a gradient.
            self.parameters[entry.name].requires_grad_(entry.name not in frozen).data.copy_(source(entry, rows))

        settings = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
        self._ddp = DistributedDataParallel(self.model.config, settings, self.model)
        self.model.config.finalize_model_grads_func = finalize_model_grads
        self.optimizer = Optimizer(self._ddp, recipe.optimizer)

    def score(self, batches: list[MicroBatch], *, temperature: float, replay: bool) -> list[Scores]:
        self._ddp.eval()
        with torch.no_grad():
            return self._run(batches, None, temperature, replay)

    def backward(self, batches: list[MicroBatch], loss: Loss, *, temperature: float, replay: bool) -> list[Scores]:
        """Leave the gradient of the summed loss, reduced over ranks, for `optimizer.step`."""
        self._ddp.train()
        self._ddp.zero_grad_buffer()
        self.optimizer.zero_grad()
        return self._run(batches, loss, temperature, replay)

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

    def _run(self, batches: list[MicroBatch], loss: Loss | None, temperature: float, replay: bool) -> list[Scores]:
        def forward_step(pending: Iterator[tuple[int, MicroBatch]], model: Any) -> tuple[Tensor, Callable[..., Any]]:
            index, batch = next(pending)
            scores = self._forward(model, batch, temperature, replay)
            term = scores.logprobs.new_zeros(()) if loss is None else loss(index, scores)
            # Megatron divides gradients by the token count returned here, unless that is zero.
            return term, lambda term: (term, 0, scores.detach())

        return get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=enumerate(batches),
            model=[self._ddp],
            num_microbatches=len(batches),
            seq_length=max(len(batch.tokens) for batch in batches),
            micro_batch_size=1,
            forward_only=loss is None,
        )

    def _forward(self, model: Any, batch: MicroBatch, temperature: float, replay: bool) -> Scores:
        arch = self.spec.arch

        def head(hidden_states: Tensor, output_layer: Any, output_weight: Tensor | None, **_: Any) -> Any:
            return logprobs_and_entropy(
                hidden_states[:, 0].index_select(0, batch.scored),
                output_layer.weight if output_weight is None else output_weight,
                batch.targets,
                vocab=arch.vocab,
                scale=arch.logit_scale / temperature,
                chunk_tokens=self._chunk_tokens,
            )

        packed = Packed.describe(batch, self._rope, self.dtype, replay)
        logprobs, entropy = model(batch.tokens[None], None, None, packed_seq_params=packed, output_processor=head)
        return Scores(logprobs, entropy, torch.stack([packed.preferred[layer] for layer in range(arch.layers)], dim=1))
