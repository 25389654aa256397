"""Building trainers and batches. The functions that take a trainer run on every rank."""

import numpy as np
import torch

from moerl.backend import parallel
from moerl.backend.trainer import Trainer
from moerl.config.schema import Recipe
from moerl.data.batch import MicroBatch, Sequence
from moerl.models.sources import open_model
from moerl.routing.steering import Steering
from tests.support.models import EXPERTS, LAYERS, TOP_K, VOCAB


def make_recipe(folder="unused", **sections):
    base = {"run_dir": "unused", "model": {"path": str(folder)}, "data": {"train": "builtin:addition"}}
    merged = {
        name: base[name] | value if isinstance(base.get(name), dict) else value for name, value in sections.items()
    }
    return Recipe.model_validate(base | merged)


def make_trainer(folder, recipe=None, ep=1, dtype=torch.float32):
    recipe = recipe or make_recipe(folder)
    parallel.set_layout(ep)
    return Trainer(*open_model(folder, recipe), recipe, dtype)


def random_sequences(response_lengths=(1, 3, 17, 40, 9, 9), seed=0, experts=EXPERTS):
    """Unequal sequences with arbitrary routes, both signs of advantage, and sampler log-probs near a random model's."""
    rng = np.random.default_rng(seed)
    sequences = []
    for index, length in enumerate(response_lengths):
        prompt = rng.integers(VOCAB, size=1 + (3 * index) % 7).tolist()
        routes = rng.random((len(prompt) + length - 1, LAYERS, experts)).argsort(-1)[..., :TOP_K].astype(np.uint8)
        advantage = (-1) ** index * (0.5 + index / 4)
        sampler = rng.normal(-5, 1, length).astype(np.float32)
        sequences.append(Sequence(prompt, rng.integers(VOCAB, size=length).tolist(), advantage, sampler, routes))
    return sequences


def score_packed(trainer, sequences, temperature=1.0, replay=False):
    batch = MicroBatch.pack(sequences).to(trainer.device)
    return trainer.score([batch], [Steering(batch.routes if replay else None)], temperature, lambda _, scores: scores)[
        0
    ]


def whole_weights(trainer):
    """By transformers' names, on rank 0."""
    return {
        name: tensor.cpu().clone()
        for entry, whole in trainer.gather_weights()
        for name, tensor in entry.in_memory.split(whole).items()
    }


def optimizer_view(trainer, pick):
    """Whole tensors by transformers' names, from `pick(shard, adam_state)` of each rank's optimizer shards."""
    assembled = {}
    for entry in trainer.spec.weights:
        parameter = trainer.parameters[entry.name]
        if not parameter.requires_grad:
            continue
        whole = torch.zeros(entry.shape, device=trainer.device)
        local = whole[parallel.local_experts(trainer.spec.arch.experts)] if entry.by_expert else whole
        for part in trainer.optimizer.parts:
            if parameter in part.model_param_group_index_map:
                group, index = part.model_param_group_index_map[parameter]
                shard = part.optimizer.param_groups[group]["params"][index]
                span = part._get_model_param_range_map(parameter)["param"]
                local.view(-1)[span.start : span.end] = pick(shard, part.optimizer.state[shard])
        assembled |= entry.in_memory.split(parallel.total(whole).cpu())
    return assembled


def raw_gradients(trainer):
    """What Adam is about to be given, before clipping."""
    for part in trainer.optimizer.parts:
        part.prepare_grads()
    return optimizer_view(trainer, lambda shard, state: shard.grad)
