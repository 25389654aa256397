"""Building trainers and batches. The functions that take a trainer run on every rank."""

from dataclasses import replace

import numpy as np
import torch

from moerl.backend import parallel
from moerl.backend.trainer import Trainer
from moerl.batch import KeptSets, MicroBatch, TokenSequence
from moerl.config.schema import Recipe
from moerl.models.sources import open_model
from moerl.routing import RouterInputs
from moerl.runtime.job import Layout, Placement
from moerl.training.supervised import supervised_update
from tests.support.models import EXPERTS, LAYERS, TOP_K, VOCAB

ALL_TERMS = {
    "router": {"jitter": 0.01, "balance_coef": 0.1, "z_coef": 0.1, "kl_coef": 1, "shift_coef": 1},
    "entropy": {"clip_cov_fraction": 0.1, "bonus_target": 9.0},
    "objective": {"kl_coef": 0.1, "kl_in": "reward"},
    "train": {"recompute": True, "updates_per_step": 2},
}


def make_recipe(folder="unused", **sections):
    base = {"run_dir": "unused", "model": {"path": str(folder)}, "data": {"train": "builtin:addition"}}
    merged = {
        name: base[name] | value if isinstance(base.get(name), dict) else value for name, value in sections.items()
    }
    return Recipe.model_validate(base | merged)


def make_trainer(folder, recipe=None, ep=1, dtype=torch.float32, **choices):
    """`ep` is the expert-parallel size, or a whole layout. `choices` are those that a plan makes in a `Placement`."""
    recipe = recipe or make_recipe(folder)
    parallel.set_layout(ep if isinstance(ep, Layout) else Layout(parallel.world_size(), ep))
    placement = Placement.model_construct(**choices) if choices else None
    return Trainer(*open_model(folder, recipe), recipe, dtype, placement)


def random_sequences(response_lengths=(1, 3, 17, 40, 9, 9), seed=0, experts=EXPERTS):
    """Unequal sequences with arbitrary routes, both signs of advantage, and sampler log-probs near a random model's."""
    rng = np.random.default_rng(seed)
    sequences = []
    for index, length in enumerate(response_lengths):
        prompt = rng.integers(VOCAB, size=1 + (3 * index) % 7).tolist()
        routes = rng.random((len(prompt) + length - 1, LAYERS, experts)).argsort(-1)[..., :TOP_K].astype(np.uint8)
        advantage = (-1) ** index * (0.5 + index / 4)
        sampler = rng.normal(-5, 1, length).astype(np.float32)
        sequences.append(TokenSequence(prompt, rng.integers(VOCAB, size=length).tolist(), advantage, sampler, routes))
    return sequences


def grouped_sequences(*response_lengths):
    """A group for each list of lengths. Its members have one prompt, with one set of routes."""
    sequences = []
    for group, lengths in enumerate(response_lengths):
        *members, source = random_sequences((*lengths, 9), seed=group)
        prompt = source.response_ids[: 8 - 3 * group % 8]
        for index, each in enumerate(members):
            routes = np.concatenate([source.routes[: len(prompt)], each.routes[len(each.prompt_ids) :]])
            sequences.append(replace(each, prompt_ids=prompt, routes=routes, group=group, reward=index % 2))
    return sequences


def with_candidates(sequence, seed):
    """The sequence as a truncating sampler would report it, with arbitrary sets of one to nine tokens."""
    rng, sets, reports = np.random.default_rng(seed), [], []
    for token in np.array(sequence.response_ids)[sequence.is_scored[len(sequence.prompt_ids) - 1 :]]:
        sets.append(np.union1d([token], rng.integers(VOCAB, size=rng.integers(9))).astype(np.int32))
        logprobs = torch.full((VOCAB,), -torch.inf)
        logprobs[sets[-1]] = torch.tensor(rng.dirichlet(np.ones(len(sets[-1])))).log().float()
        reports.append((logprobs[token], *logprobs.topk(3)))
    own, top_logprobs, top_ids = (torch.stack(column).numpy() for column in zip(*reports, strict=True))
    return replace(
        sequence,
        sampler_logprobs=own,
        kept_sets=KeptSets(np.array(list(map(len, sets)), np.int32), np.concatenate(sets)),
        sampler_top_ids=np.where(np.isfinite(top_logprobs), top_ids, 0).astype(np.int32),
        sampler_top_logprobs=top_logprobs,
    )


def lopsided_sequences(sides, length=30):
    """Sequences of one length, each of which uses only the lower half of the experts (0) or only the upper half (1)."""
    sequences = [random_sequences((length,), seed, EXPERTS // 2)[0] for seed in range(len(sides))]
    return [
        replace(each, routes=each.routes + side * EXPERTS // 2, advantage=index - 2.5)
        for index, (each, side) in enumerate(zip(sequences, sides, strict=True))
    ]


def updates_through_checkpoints(folder, checkpoints, recipes, layout, dtype=torch.float32):
    """Each with a new trainer, which takes over through a checkpoint. Yields each after its update."""
    for seed, recipe in enumerate(recipes):
        trainer = make_trainer(folder, recipe, layout, dtype)
        if seed:
            trainer.load(checkpoints / str(seed - 1))
        supervised_update(trainer, random_sequences(seed=seed), 1e-2, 64)
        (checkpoints / str(seed)).mkdir(parents=True, exist_ok=True)
        parallel.barrier()
        writing = trainer.begin_checkpoint(checkpoints / str(seed))
        yield trainer
        writing.result()


def score_packed(trainer, sequences, temperature=1.0, replay=False):
    batch = MicroBatch.pack(sequences).to(trainer.device)
    return trainer.score(
        [batch], [RouterInputs(batch.routes if replay else None)], temperature, lambda _, scores: scores
    )[0]


def whole_weights(trainer):
    """By transformers' names, on rank 0."""
    return {
        name: tensor.cpu().clone()
        for entry, whole in trainer.gather_weights()
        for name, tensor in entry.in_memory.split(whole).items()
    }


def optimizer_view(trainer, pick):
    """Whole tensors by transformers' names, from `pick(span)` of each rank's part of the optimizer."""
    spans, pieces, entries = {span.parameter: span for span in trainer.optimizer.spans}, [], {}
    for shard in trainer.weights.shards.values():
        if span := spans.get(shard.values):
            pieces.append((shard.entry, shard.part, span.elements, pick(span).detach().cpu().clone()))
    for entry, part, elements, values in (
        piece for of_rank in parallel.all_gather_objects(pieces) for piece in of_rank
    ):
        place = part.of(entries.setdefault(entry.name, (entry, torch.full(entry.shape, torch.nan)))[1])
        flat = place.flatten().clone()
        assert (flat[elements].isnan() | (flat[elements] == values)).all(), f"copies of {entry.name} differ"
        flat[elements] = values
        place.copy_(flat.view_as(place))
    return {name: tensor for entry, whole in entries.values() for name, tensor in entry.in_memory.split(whole).items()}


def whole_state(trainer):
    """The weights, the master weights and Adam's moments, on rank 0."""
    picks = {
        "master": lambda span: span.master,
        "first": lambda span: span.state["exp_avg"],
        "second": lambda span: span.state["exp_avg_sq"],
    }
    views = {kind: optimizer_view(trainer, pick) for kind, pick in picks.items()} | {"weight": whole_weights(trainer)}
    return {f"{kind} {name}": tensor for kind, view in views.items() for name, tensor in view.items()}


def raw_gradients(trainer):
    """What Adam is about to be given, before clipping."""
    return optimizer_view(trainer, lambda span: span.gradient)
