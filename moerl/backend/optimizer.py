"""The optimizer: Megatron's distributed AdamW, with float32 master weights on the GPU or in host memory."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.optimizer import OptimizerConfig as MegatronOptimizerConfig
from megatron.core.optimizer import get_megatron_optimizer
from torch import Tensor
from torch.nn.utils import get_total_norm

from moerl import heartbeat
from moerl.backend import cpu_support, ops, parallel
from moerl.backend.offload import pinned_empty
from moerl.backend.ops import plain
from moerl.backend.weights import Shard, Weights
from moerl.config.training import OptimizerConfig

PIECE_ELEMENTS = 2**24
"""The most elements that `HostAdam` steps at once."""


class AdamWork(NamedTuple):
    """The arguments of `plain.adamw` for one span. `values` and `gradient` are on the GPU even if the rest is not."""

    values: Tensor
    gradient: Tensor
    master: Tensor
    mean: Tensor
    square: Tensor
    step: plain.AdamStep


@dataclass(frozen=True)
class Span:
    """The part of a flattened parameter that this rank steps, with its master weights and Adam's state."""

    shard: Shard
    elements: slice
    master: Tensor
    adam: torch.optim.Optimizer
    decays: bool
    copies: int
    """How many ranks step these same values, as tensor-parallel (TP) ranks do for a norm's weight."""
    is_first_copy: bool
    """Whether this rank is the one among those that saves them."""

    @property
    def parameter(self) -> Tensor:
        return self.shard.values

    @property
    def values(self) -> Tensor:
        return self.parameter.data.view(-1)[self.elements]

    @property
    def gradient(self) -> Tensor:
        return vars(self.parameter)["main_grad"].view(-1)[self.elements]

    @property
    def state(self) -> dict[str, Tensor]:
        return self.adam.state[self.master]

    def work(self, step: plain.AdamStep) -> AdamWork:
        return AdamWork(self.values, self.gradient, self.master, self.state["exp_avg"], self.state["exp_avg_sq"], step)


class Optimizer:
    """AdamW with gradient clipping, sharded over data-parallel (DP) ranks.

    Megatron shards the state. The step itself is moerl's, on the GPU or, if `on_host`, on the CPU.
    """

    def __init__(self, ddp: Any, weights: Weights, config: OptimizerConfig, on_host: bool) -> None:
        """Master weights are copied from the model now, so load it first."""
        self._config, self._weights = config, weights
        self.checkpoint: Future[None] | None = None
        """The writing of the last checkpoint, which reads the weights and this state where they are."""
        settings = MegatronOptimizerConfig(
            lr=0.0,  # `step` sets it
            adam_beta1=config.beta1,
            adam_beta2=config.beta2,
            adam_eps=config.eps,
            weight_decay=config.weight_decay,
            bf16=ddp.config.bf16,
            params_dtype=ddp.config.params_dtype,
            use_distributed_optimizer=True,
            overlap_param_gather=True,
        )
        ddp.offload_grad_buffers()  # Megatron makes the master weights on the device, wherever they are to stay
        with cpu_support.tensor_types_named_as_cuda():
            chained = get_megatron_optimizer(settings, [ddp])
        # One for the dense parameters and one for the experts, unless this rank trains none of a kind.
        parts = [part for part in chained.chained_optimizers if not part.is_stub_optimizer]
        self.spans = [span for part in parts for span in _spans(part, weights)]
        for span in self.spans:
            if span.parameter in weights.unrounded:
                span.master.data.copy_(weights.unrounded[span.parameter].view(-1)[span.elements])
        self._host_adam: HostAdam | None = None
        if on_host:
            self._host_adam = HostAdam(max((len(span.master) for span in self.spans), default=1))
            for span in self.spans:
                span.master.data = span.master.data.to("cpu", copy=True)
        torch.cuda.empty_cache()  # or their blocks stay reserved, since the gradients are too large to reuse them
        ddp.restore_grad_buffers()
        # The Adam that Megatron chose only holds the state.
        for span in self.spans:
            span.state.update({name: torch.empty_like(span.master) for name in ("exp_avg", "exp_avg_sq")})
        self.reset()

    def reset(self) -> None:
        """Start Adam afresh."""
        self.wait_for_checkpoint()
        for span in self.spans:
            for moment in span.state.values():
                moment.zero_()
        self.updates = 0

    def step(self, lr: float, frozen: Collection[Tensor] = ()) -> float:
        """Update the weights, and return the gradient's norm before clipping.

        If the norm is not finite, no rank changes anything. `frozen` parameters are left out of the norm and keep their
        values.
        """
        skipped = set(frozen)
        spans = [span for span in self.spans if span.parameter not in skipped]
        norm = _gradient_norm(spans)
        if not math.isfinite(norm):
            return norm
        self.wait_for_checkpoint()
        config, clipping = self._config, min(1.0, self._config.max_grad_norm / (norm + 1e-6))
        self.updates += 1
        step = plain.AdamStep(self.updates, lr, config.beta1, config.beta2, config.eps, config.weight_decay, clipping)
        work = [span.work(step if span.decays else step._replace(weight_decay=0.0)) for span in spans]
        if self._host_adam:
            self._host_adam.step(work)
        else:
            for arguments in work:
                ops.active.adamw(*arguments)
        return norm

    def on_device(self) -> Iterator[Tensor]:
        """The master weights and Adam's moments, unless they are kept in host memory."""
        if not self._host_adam:
            for span in self.spans:
                yield from (span.master, *span.state.values())

    def update_unrounded(self, find: Callable[[Tensor], Tensor]) -> None:
        """Bring `Weights.unrounded` up to date with all ranks' master weights. `find` locates an offloaded one."""
        weights = self._weights
        if not weights.has_rounded:
            return
        stepped = [
            (span.shard.entry.name, span.shard.part, span.elements, find(span.master).to("cpu", copy=True))
            for span in self.spans
            if span.is_first_copy and span.parameter in weights.unrounded
        ]
        held = {(shard.entry.name, shard.part): shard.values for shard in weights.shards.values()}
        for name, part, elements, master in chain.from_iterable(parallel.all_gather_objects(stepped)):
            if (name, part) in held:
                weights.unrounded[held[name, part]].view(-1)[elements] = master

    def wait_for_checkpoint(self) -> None:
        """Wait until the weights and the state may change or move. Whoever began the checkpoint gets its error."""
        if self.checkpoint:
            wait([self.checkpoint])


class HostAdam:
    """AdamW in host memory. While the CPU steps one piece of the weights, the next piece's gradient is on its way."""

    def __init__(self, longest: int) -> None:
        """`longest` is the most elements of any tensor that it will step."""
        self._size = min(longest, PIECE_ELEMENTS)
        # Pieces use the two rows in turn. A row of `_values` is wide enough for any dtype.
        self._gradients, self._values = pinned_empty([2, 2, self._size], torch.float32)

    def step(self, work: Iterable[AdamWork]) -> None:
        pieces = [
            AdamWork._make((*tensors, whole.step))
            for whole in work
            for tensors in zip(*(tensor.split(self._size) for tensor in whole[:5]), strict=True)
        ]
        arrivals = [self._fetch(pieces[0], 0)] if pieces else []
        for number, piece in enumerate(pieces):
            heartbeat.beat()
            if number + 1 < len(pieces):
                arrivals.append(self._fetch(pieces[number + 1], (number + 1) % 2))
            # The stream keeps its order, so by now this row's earlier values have left too.
            arrivals[number].synchronize()
            row, size = number % 2, len(piece.master)
            values, gradient = self._values[row].view(piece.values.dtype)[:size], self._gradients[row, :size]
            plain.adamw(values, gradient, piece.master, piece.mean, piece.square, piece.step._replace(clipping=1.0))
            piece.values.copy_(values, non_blocking=True)

    def _fetch(self, piece: AdamWork, row: int) -> Any:
        """Start copying a piece's clipped gradient into `row`, and return the event of its arrival."""
        if piece.step.clipping < 1:
            piece.gradient.mul_(piece.step.clipping)
        self._gradients[row, : len(piece.gradient)].copy_(piece.gradient, non_blocking=True)
        arrival = torch.get_device_module(parallel.device()).Event()
        arrival.record()
        return arrival


def _spans(part: Any, weights: Weights) -> Iterator[Span]:
    """This rank's spans in one of Megatron's chained optimizers."""
    for shard in weights.shards.values():
        if shard.values in part.model_param_group_index_map:
            group, index = part.model_param_group_index_map[shard.values]
            owned = part._get_model_param_range_map(shard.values)["param"]
            master = part.optimizer.param_groups[group]["params"][index]
            holders, sharers = weights.holders.of(shard), dist.get_process_group_ranks(part.data_parallel_group)
            elements, copies = slice(owned.start, owned.end), len(holders) // len(sharers)
            yield Span(shard, elements, master, part.optimizer, shard.entry.is_matrix, copies, holders[0] in sharers)


def _gradient_norm(spans: list[Span]) -> float:
    """The gradient's norm over all ranks. A value that several ranks step counts once."""
    squares = torch.zeros((), device=parallel.device())
    for copies in {span.copies for span in spans}:
        squares += get_total_norm([span.gradient for span in spans if span.copies == copies]).square() / copies
    dist.all_reduce(squares)
    return squares.sqrt().item()
