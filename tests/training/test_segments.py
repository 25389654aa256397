"""Episodes of several segments. The oracle computes each segment whole and alone, and averages by episode."""

import copy
import functools
import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from moerl.backend import parallel
from moerl.batch import MicroBatch, TokenSequence, UpdateTotals, divide_step, divide_update, share_prefixes
from moerl.errors import RunError
from moerl.objectives.loss import LossInputs, Objective
from moerl.runs import files
from moerl.runs.directory import Progress, RunDirectory
from moerl.runtime.job import Layout
from moerl.training.metrics import MetricsLogger
from moerl.training.step import Learner
from tests.support.loss_terms import (
    EVERYTHING,
    THE_OTHERS,
    assert_matches_the_formulas,
    make_policies,
    recipe_with,
    second_update,
    views,
)
from tests.support.marks import slow
from tests.support.models import EXPERTS, LAYERS, TOP_K, VOCAB
from tests.support.training import make_recipe, make_trainer

EP = Layout(2, 2)
# A segment is a path of turns. The model wrote those in capitals, and the first segment that has one trains it.
FORKS = [["pAbCdE", "pAbCfG", "pAbCH"], ["pI"], ["pJkL", "pmN"]]
REWRITES = [["qOrS", "qtU", "vW"], ["qXyZ"]]
SIZES = dict.fromkeys("pAbCq", 6) | {"E": 1, "H": 1}


def make_group(episodes, group=0):
    rng, turns, sequences, seen = np.random.default_rng(group), {}, [], set()
    for number, name in enumerate(sorted(set("".join(itertools.chain(*episodes))))):
        size = SIZES.get(name, 3)
        ids = [number, *rng.integers(VOCAB, size=size - 1).tolist()]  # no two turns begin alike
        turns[name] = ids, rng.random((size, LAYERS, EXPERTS)).argsort(-1)[..., :TOP_K].astype(np.uint8)
    for number, paths in enumerate(episodes):
        for path in paths:
            ids = [token for name in path for token in turns[name][0]]
            trained = np.array([name.isupper() and name not in seen for name in path for _ in turns[name][0]])
            seen.update(path)
            start = trained.argmax()
            sequence = TokenSequence(
                ids[:start],
                ids[start:],
                advantage=(-1) ** number * (0.5 + number / 4),
                sampler_logprobs=rng.normal(-5, 1, trained.sum()).astype(np.float32),
                routes=np.concatenate([turns[name][1] for name in path])[:-1],
                group=group,
                reward=number % 2,
                response_mask=trained[start:],
                is_segment=path != paths[0],
            )
            sequences.append(sequence)
    return sequences


def marked():
    groups = make_group(FORKS, 0), make_group(REWRITES, 1)
    return [sequence for group in groups for sequence in share_prefixes(group)[0]]


@pytest.fixture(scope="module")
def policies(tiny_model, tmp_path_factory):
    return functools.cache(lambda variant: make_policies(tiny_model(variant), tmp_path_factory))


@pytest.mark.parametrize(
    ("variant", "layout", "names", "aggregation", "max_tokens", "shares"),
    [
        ("qwen", Layout(), EVERYTHING, "sequence", 1000, True),
        ("qwen", Layout(), THE_OTHERS, "sequence", 30, False),
        ("qwen", Layout(2, 1), [], "constant", 1000, False),
        ("qwen", EP, THE_OTHERS, "sequence", 30, True),
        ("qwen", EP, [], "token", 1000, True),
        ("qwen35", Layout(), [], "sequence", 1000, True),
        ("qwen35", EP, [], "sequence", 30, True),
        slow("qwen35", Layout(2, 1), [], "sequence", 30, False),
        ("gpt-oss", Layout(), [], "sequence", 1000, True),
        slow("granite-hybrid", EP, [], "sequence", 30, True),
    ],
    ids=lambda value: str(len(value) if isinstance(value, list) else value),
)
def test_forks_and_rewritten_histories_have_the_formulas_gradient(
    ranks, policies, variant, layout, names, aggregation, max_tokens, shares
):
    recipe = recipe_with(names, objective={"aggregation": aggregation}, train={"share_prompts": shares})
    actual = ranks(layout.ranks).run(second_update, policies(variant), recipe, max_tokens, layout, marked())[0]
    assert_matches_the_formulas(actual, policies(variant), recipe, marked())


@pytest.mark.parametrize("shares", [True, False])
def test_those_small_micro_batches_part_an_episode_across_ranks(shares):
    for share in divide_update(marked(), 2, 30, shares):
        assert {slot for batch in share.micro_batches for slot in batch.slots.tolist()} & {0, 1, 2}


def with_mismatch(policies, recipe, log_rhos):
    """The marked sequences, each with that log rho on all of its tokens."""
    old = views(policies, recipe, marked())[2]
    return [
        replace(each, sampler_logprobs=view.logprobs.float().numpy() - log_rho)
        for each, view, log_rho in zip(marked(), old, log_rhos, strict=True)
    ]


# In the first episode the segments nearly cancel. In the third they do not, though its last is in range by itself.
LOG_RHOS = [0.02, -0.15, 0.2, 0.03, 0.2, 0.0, -0.2, 0.4, 0.0, -0.02]


@pytest.mark.parametrize(
    "mismatch", [{"correction": "sequence"}, {"geometric_range": 0.05}], ids=["product", "geometric mask"]
)
def test_sequence_level_corrections_take_whole_episodes(ranks, policies, mismatch):
    recipe = recipe_with([], mismatch=mismatch, train={"share_prompts": False})
    sequences = with_mismatch(policies("qwen"), recipe, LOG_RHOS)
    actual = ranks(2).run(second_update, policies("qwen"), recipe, 30, EP, sequences)[0]
    assert_matches_the_formulas(actual, policies("qwen"), recipe, sequences)


def _first_update(folder, recipe, sequences):
    learner = Learner(make_trainer(folder, recipe, EP), recipe)
    return learner.step([divide_update(sequences, 2, 30)[parallel.data_rank()]], Progress(step=1), [0.0]).metrics


def test_a_steps_first_update_masks_whole_episodes_too(ranks, policies):
    recipe = recipe_with([], mismatch={"geometric_range": 0.05})
    sequences = with_mismatch(policies("qwen"), recipe, LOG_RHOS)
    metrics = ranks(2).run(_first_update, policies("qwen")[1], recipe, sequences)[0]
    lengths = [each.scored_length for each in sequences]
    assert metrics["mismatch/corrected"] == pytest.approx(sum(lengths[4:6]) / sum(lengths))


def test_a_forks_prefix_is_computed_once_and_only_new_turns_are_scored():
    def tokens(names):
        return sum(SIZES.get(name, 3) for name in names)

    sequences = share_prefixes(make_group(FORKS))[0]
    batch = MicroBatch.pack(sequences, share_prompts=True)
    assert len(batch.tokens) == tokens("pAbC dE fG H p I JkL mN".replace(" ", "")) - len(sequences)
    assert batch.response_lengths.tolist() == [tokens(names) for names in ("ACE", "G", "H", "I", "JL", "N")]
    sampled = [token for each in sequences for token in itertools.compress(each.response_ids, each.response_mask)]
    assert batch.targets.tolist() == sampled


@pytest.mark.parametrize("aggregation", ["sequence", "token", "constant"])
def test_splitting_an_episode_leaves_its_tokens_weights_on_policy(aggregation):
    def weights(*segments):
        sequences = [
            TokenSequence([1], [1] * length, advantage, np.zeros(length, np.float32), is_segment=is_segment)
            for length, advantage, is_segment in segments
        ]
        logprobs = torch.zeros(13, requires_grad=True)
        batch, totals, old = MicroBatch.pack(sequences), UpdateTotals.of(sequences), logprobs.detach()
        objective = Objective(make_recipe(objective={"aggregation": aggregation}))
        return torch.autograd.grad(objective(logprobs, old, batch, totals, LossInputs(old)).loss, logprobs)[0]

    split = weights((2, 1.0, False), (7, 1.0, True), (1, 1.0, True), (3, -2.0, False))
    assert split.all() and torch.equal(split, weights((10, 1.0, False), (3, -2.0, False)))


def test_a_group_takes_its_first_members_prompt_routes_and_counts_disagreements():
    routes = np.tile(np.array([5, 2]), (4, 3, 1))
    different = routes.copy()
    different[2, 1], different[3] = [0, 1], [6, 7]
    group = [TokenSequence([1, 2, 3], [4, 5], routes=each.copy()) for each in (routes, routes[..., ::-1], different)]
    shared, disagreement = share_prefixes(group)
    assert all(np.array_equal(each.routes[:3], routes[:3]) for each in shared)
    assert (shared[2].routes[3] == [6, 7]).all(), "responses that begin alike still keep their routes"
    assert disagreement == 1 / 27
    assert share_prefixes([]) == ([], 0.0)


@pytest.mark.parametrize("seed", range(30))
def test_no_division_into_runs_is_cheaper_and_responses_keep_their_routes(seed):
    rng, group, ids = random.Random(seed), [], []
    for number in range(rng.randint(1, 7)):
        ids = ids[: rng.randint(0, 12)] + rng.choices(range(2), k=rng.randint(2, 6))
        start = rng.randint(1, len(ids) - 1)
        group.append(TokenSequence(ids[:start], ids[start:], routes=np.full((len(ids) - 1, 1, 1), number)))

    def cost(run):
        inputs = (run[0].prompt_ids + run[0].response_ids)[:-1]
        alike = itertools.takewhile(
            lambda column: len(set(column)) == 1, zip(inputs, *(each.prompt_ids for each in run[1:]), strict=False)
        )
        return sum(each.input_length for each in run) - (len(run) - 1) * len(list(alike))

    inner = range(1, len(group))
    cuts = (cut for count in range(len(group)) for cut in itertools.combinations(inner, count))
    cheapest = min(sum(cost(group[a:b]) for a, b in itertools.pairwise((0, *cut, len(group)))) for cut in cuts)
    plain = MicroBatch.pack(copy.deepcopy(group))
    batch = MicroBatch.pack(share_prefixes(group)[0], share_prompts=True)
    assert len(batch.tokens) == cheapest
    assert torch.equal(batch.tokens[batch.reads], plain.tokens)
    in_response = plain.positions >= plain.prefix_lengths[plain.reader]
    assert torch.equal(batch.routes[batch.reads][in_response], plain.routes[in_response])


def test_a_tied_episode_is_skipped_whole_and_still_counts_once():
    sequences = [replace(each, advantage=0.0) if slot < 3 else each for slot, each in enumerate(make_group(FORKS))]
    (share,) = divide_update(sequences, 1, 1000, skip_tied=True)
    assert share.micro_batches[0].slots.tolist() == [3, 4, 5] and share.totals.episodes == 3


def test_a_group_may_be_empty_but_an_update_may_not():
    groups = [[], make_group(FORKS)]
    assert divide_step(groups, 1, 1, 1000)[0][0].totals.episodes == 3
    with pytest.raises(RunError, match="An update has nothing to train on"):
        divide_step(groups, 2, 1, 1000)


def test_amendments_pass_over_an_episode_that_never_called_the_model(tmp_path):
    run = RunDirectory(tmp_path)
    run.rollouts(1).parent.mkdir(parents=True)
    files.write_jsonl(run.rollouts(1), [{"segments": 2}, {"segments": 0}, {}])
    logger = MetricsLogger(run, 0, writes=True)
    logger.amend_rollouts(1, [{"kl_penalty": 1.0}, {"kl_penalty": 2.0}])
    logger.close()
    assert [row.get("kl_penalty") for row in files.read_jsonl(run.rollouts(1))] == [1.0, None, 2.0]
