"""A recipe's job with made-up rollouts and no sampler, for which the model's config is enough."""

import json
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moerl.backend import parallel
from moerl.backend.trainer import Trainer
from moerl.batch import KeptSets, RankBatch, TokenSequence, divide_step
from moerl.config.schema import Recipe
from moerl.errors import InputError
from moerl.inference.weight_sync import resent_weights
from moerl.models import sources
from moerl.models.spec import ModelSpec
from moerl.models.weight_map import in_chunks
from moerl.planning.plan import Workload
from moerl.runtime.job import Placement

PROBE = [TokenSequence([number] * 100, [1] * 16) for number in range(16)]  # as large as a run's gets
_BY_LAYER = ("layer_types", "layers_block_type", "mlp_layer_types", "hybrid_override_pattern")
"""The keys of a config that have an entry for each layer."""
_ROUTE_PATTERNS = 6
_SKEW = 0.35
"""The spread of the logarithm of an expert's popularity. The busiest of 64 then gets about twice its share."""

Receiver = Callable[[Iterator[dict[str, Tensor]]], None]
"""A function that takes the chunks of a weight sync."""


def with_layers(recipe: Recipe, layers: int | None, scratch: Path) -> Recipe:
    """Return the recipe with a model that is only a config in `scratch`, cut to `layers` layers if that is given."""
    spec = ModelSpec.read(sources.locate_description(recipe.model.path, scratch).folder)
    config = json.loads((spec.folder / "config.json").read_bytes())
    if layers is not None:
        leading_dense = min(spec.arch.moe_layer_numbers, default=0)
        if not leading_dense < layers <= spec.arch.layers:
            raise InputError(f"--layers must reach a layer with experts, and the model has {spec.arch.layers}.")
        text = config.get("text_config", config)
        text |= {key: text[key][:layers] for key in _BY_LAYER if text.get(key)} | {"num_hidden_layers": layers}
    (scratch / "config.json").write_text(json.dumps(config))
    return recipe.with_changes(model={"path": str(scratch)})


@dataclass(frozen=True)
class MadeUpJob:
    """A stand-in for what surrounds a trainer rank: it makes up the batches, and takes the weight syncs."""

    recipe: Recipe
    work: Workload
    placement: Placement

    def batches(self, step: int, fullness: float) -> list[list[RankBatch]]:
        """Make up a step's batches, by DP rank and then by update.

        Every response has the share `fullness` of the longest length, and no group is tied.
        """
        recipe, arch, rollout = self.recipe, self.work.spec.arch, self.recipe.rollout
        random = np.random.default_rng(step)
        response = max(1, int(rollout.max_new_tokens * fullness))
        prompt = max(1, self.work.max_length - rollout.max_new_tokens)
        scores = random.gumbel(size=(prompt + response - 1, _ROUTE_PATTERNS, arch.experts))
        scores += random.normal(0, _SKEW, scores.shape[1:])
        routes = scores.argsort(-1)[:, np.arange(arch.moe_layers) % _ROUTE_PATTERNS, : arch.top_k]
        ids = random.integers(arch.vocab, size=prompt + response).tolist()
        template = TokenSequence(ids[:prompt], ids[prompt:], 1.0, np.zeros(response, np.float32))
        template = replace(template, routes=routes.astype(np.uint8 if arch.experts <= 256 else np.int16))
        if recipe.distill.teacher:
            shape = response, recipe.distill.top_k
            template = replace(template, teacher_ids=np.zeros(shape, np.int64), teacher_logprobs=np.zeros(shape, "f"))
        if kept := rollout.planned_kept:
            members = np.add.outer(ids[prompt:], np.arange(kept)).flatten() % arch.vocab
            template = replace(
                template, kept_sets=KeptSets(np.full(response, kept, np.int32), members.astype(np.int32))
            )
        if top := recipe.mismatch.top_logprobs:
            top_ids = (np.add.outer(ids[prompt:], np.arange(top)) % arch.vocab).astype(np.int32)
            top_logprobs = np.full((response, top), -np.log(2 * top), np.float32)
            template = replace(template, sampler_top_ids=top_ids, sampler_top_logprobs=top_logprobs)
        groups = [[replace(template, group=group)] * rollout.group_size for group in range(rollout.prompts_per_step)]
        budget, ranks = recipe.train.max_tokens_per_microbatch, self.placement.layout.data
        return divide_step(groups, recipe.train.updates_per_step, ranks, budget, recipe.shares_prompts)

    def sampler(self) -> Receiver:
        """The receiver of this rank's syncs: the in-process engine if it has one, or else a stand-in for vLLM."""
        if parallel.rank() == 0 and self.recipe.rollout.engine == "transformers":
            from moerl.inference.transformers_engine import TransformersEngine

            dtype = getattr(torch, self.placement.sampler_dtype)
            engine = TransformersEngine(
                self.work.spec, dtype, parallel.device(), self.recipe.rollout, self.placement.concurrency
            )
            return lambda chunks: engine.load_weights(chunks, 0)
        return self._pack

    def _pack(self, chunks: Iterator[dict[str, Tensor]]) -> None:
        """Make the copies that the transports do, each while the one before is in flight. No server reads them."""
        servers, in_flight = self.placement.servers, deque[Any](maxlen=1)
        is_shared = [self.placement.sampler_shares_device and 0 in gpus for gpus in servers] or [False]
        for chunk in chunks:
            if self.recipe.rollout.transport == "files":
                in_flight.append([tensor.cpu() for tensor in chunk.values()])
                continue
            in_flight.append(_copies_for_servers(chunk, is_shared))

    def sync(self, trainer: Trainer, load_weights: Receiver) -> None:
        """Gather the trainer's weights and hand them to `load_weights`, as a real sync after a step does."""
        has_vllm, time_shared = self.recipe.rollout.engine == "vllm", self.placement.time_shared
        weights = resent_weights(trainer.spec, self.recipe) if has_vllm and not time_shared else None
        tensors = (
            (entry.for_vllm if has_vllm else entry.in_memory).split(values)
            for entry, values in trainer.gather_weights(weights)
        )
        load_weights(in_chunks(tensors, self.recipe.rollout.sync_chunk_mib * 2**20))


def _copies_for_servers(chunk: dict[str, Tensor], is_shared: list[bool]) -> list[Tensor]:
    """Clone each tensor if a server shares rank 0's GPU, for CUDA IPC, and pack them all if one does not, for NCCL."""
    copies = []
    if any(is_shared):
        copies += [tensor.clone() for tensor in chunk.values()]
    if not all(is_shared):
        copies.append(torch.cat([tensor.flatten().view(torch.bfloat16) for tensor in chunk.values()]))
    return copies
