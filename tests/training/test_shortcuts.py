"""Shared prompts and skipped ties change no gradient. The oracle computes every sequence whole and alone."""

import functools
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from moerl.batch import MicroBatch, TokenSequence, divide_update
from moerl.models.sources import open_model
from moerl.objectives import loss
from moerl.objectives.loss import skips_tied_groups
from moerl.routing import RouterInputs
from moerl.runs.directory import Progress
from moerl.runtime.job import Layout
from moerl.training.step import Learner
from tests.support.gradients import actual_gradients, expected_gradients, with_tool_output
from tests.support.layouts import PP_EP, TP_EP, TP_PP
from tests.support.loss_terms import (
    EVERYTHING,
    TERMS,
    THE_OTHERS,
    assert_matches_the_formulas,
    make_policies,
    recipe_with,
    second_update,
)
from tests.support.marks import slow
from tests.support.oracle import assert_close_by_tensor
from tests.support.training import grouped_sequences, make_recipe, make_trainer, with_candidates

GROUPS = grouped_sequences((1, 20, 17), (12, 9, 9))
CENTERING = {"mismatch": {"score_centering": True}}
WITH_TIES = [replace(each, advantage=0.0) if each.group == 0 else each for each in GROUPS]


@pytest.fixture(scope="module")
def policies(tiny_model, tmp_path_factory):
    return functools.cache(lambda variant="qwen": make_policies(tiny_model(variant), tmp_path_factory))


@pytest.mark.parametrize(
    ("layout", "variant", "names", "replay", "recompute", "max_tokens"),
    [
        (Layout(), "qwen", EVERYTHING, "rollout", False, 1000),
        (Layout(), "qwen", THE_OTHERS, "none", True, 32),
        (Layout(2, 2), "qwen", THE_OTHERS, "rollout", True, 1000),
        (TP_EP, "deepseek", THE_OTHERS, "trainer", False, 1000),
        (PP_EP, "glm", EVERYTHING, "none", True, 43),
        slow(TP_PP, "qwen", EVERYTHING, "rollout", True, 43),
    ],
    ids=lambda value: "" if isinstance(value, list) else str(value),
)
def test_sharing_prompts_changes_no_gradient_or_metric(
    ranks, policies, layout, variant, names, replay, recompute, max_tokens
):
    results = []
    for shares in (True, False):
        recipe = recipe_with(names, router={"replay": replay}, train={"recompute": recompute, "share_prompts": shares})
        results.append(ranks(layout.ranks).run(second_update, policies(variant), recipe, max_tokens, layout, GROUPS)[0])
    assert_matches_the_formulas(results[0], policies(variant), recipe, GROUPS)
    assert_close_by_tensor(results[0][0], results[1][0], 1e-4)
    assert results[0][1] == pytest.approx(results[1][1], rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=str)
def test_both_shortcuts_hold_with_tool_output_and_responses_of_one_token(ranks, tiny_model, dtype):
    sequences = [with_tool_output(each) for each in grouped_sequences((1, 1), (5, 1, 140), (2, 2), (8, 3), (1,))]
    sequences = [replace(each, advantage=0.0) if each.group == 3 else each for each in sequences]
    shares = divide_update(sequences, 1, 1000, share_prompts=True, skip_tied=True)
    (actual,) = ranks(1).run(actual_gradients, tiny_model(), shares, 1, dtype)
    assert_close_by_tensor(actual, expected_gradients(tiny_model(), sequences), 1e-4 if dtype == torch.float32 else 0.1)


@pytest.mark.parametrize("name", ["gspo", "dr_grpo", "dapo", "cispo", "sapo"])
def test_skipping_ties_keeps_every_objectives_denominator(ranks, policies, name):
    recipes = [make_recipe(objective={"name": name}, train={"skip_tied": skips}) for skips in (True, False)]
    skipped, whole = (ranks(2).run(second_update, policies(), tried, 64, 2, WITH_TIES)[0] for tried in recipes)
    assert_close_by_tensor(skipped[0], whole[0], 1e-4)
    assert skipped[1]["policy/loss"] == pytest.approx(whole[1]["policy/loss"], rel=1e-4)
    assert skipped[1]["policy/entropy"] != pytest.approx(whole[1]["policy/entropy"], rel=1e-4), "it did skip"


@pytest.mark.parametrize("name", TERMS)
def test_ties_are_skipped_only_if_no_term_needs_them(ranks, policies, name):
    """If the gradients differ, the term learns from tied groups, and must declare `needs_tied_groups`."""
    recipe = recipe_with([name])
    whole = recipe_with([name], train={"skip_tied": False})
    gradients = (ranks(1).run(second_update, policies(), tried, 64, 1, WITH_TIES)[0][0] for tried in (recipe, whole))
    assert_close_by_tensor(*gradients, 1e-4)


def test_terms_that_learn_nothing_from_ties_leave_them_skipped():
    assert skips_tied_groups(recipe_with(["jitter", "router shift"]))


def _whole_step(policies, recipe, sequences=GROUPS):
    trainer = make_trainer(policies[0], recipe)
    initial = (
        trainer.weights.read_changing(open_model(policies[2], recipe)[1]) if loss.needs_reference(recipe) else None
    )
    return Learner(trainer, recipe, initial).step(divide_update(sequences, 1, 1000), Progress(step=1), [0.0]).metrics


@pytest.mark.parametrize("name", TERMS)
def test_a_term_has_what_it_needs_in_a_steps_first_update(ranks, policies, name):
    """If this fails for want of the old policy's scores, the term must declare `needs_old_pass`."""
    assert ranks(1).run(_whole_step, policies(), recipe_with([name]))[0]["optim/grad_norm"] > 0


def test_score_centering_learns_nothing_from_ties_and_has_what_it_needs_in_a_first_update(ranks, policies):
    sequences = [with_candidates(each, seed) for seed, each in enumerate(WITH_TIES)]
    recipe, whole = (recipe_with([], train={"skip_tied": skips}, **CENTERING) for skips in (True, False))
    assert skips_tied_groups(recipe)
    gradients = (ranks(1).run(second_update, policies(), tried, 64, 1, sequences)[0][0] for tried in (recipe, whole))
    assert_close_by_tensor(*gradients, 1e-4)
    assert ranks(1).run(_whole_step, policies(), recipe, sequences)[0]["optim/grad_norm"] > 0


TESTED_ELSEWHERE = [
    {"distill": {"teacher": "a/b"}},
    {"objective": {"name": "loss.py:mine"}},
    {"router": {"bias_update": 1e-3}},
]


def test_every_loss_term_has_a_case_that_checks_what_it_declares():
    recipes = [recipe_with([name]) for name in TERMS]
    recipes += [make_recipe(**sections) for sections in (*TESTED_ELSEWHERE, CENTERING)]
    untested = [name for name, term in loss.TERMS.items() if not any(map(term.is_on, recipes))]
    assert not untested, "add each, with its formula, to tests/support/loss_terms.py"
    assert not loss.active_terms(make_recipe())


@pytest.mark.parametrize("sections", TESTED_ELSEWHERE)
def test_a_teacher_a_users_loss_and_the_bias_update_see_every_response(sections):
    assert not skips_tied_groups(make_recipe(**sections))


def test_an_update_of_nothing_but_ties_keeps_one_group_for_its_metrics():
    (share,) = divide_update([replace(each, advantage=0.0) for each in GROUPS], 1, 1000, skip_tied=True)
    assert [batch.slots.tolist() for batch in share.micro_batches] == [[0, 1, 2]] and share.totals.sequences == 6


def test_a_prompt_is_shared_only_with_the_same_group_tokens_and_routes():
    first = GROUPS[1]
    changes = {"group": 9}, {"prompt_ids": first.prompt_ids[::-1]}, {"routes": (first.routes + 1) % 8}
    prompts = [
        len(MicroBatch.pack([first, replace(first, **change)], None, True).continuations) for change in ({}, *changes)
    ]
    assert prompts == [1, 2, 2, 2]


@pytest.mark.parametrize("seed", range(30))
def test_shared_batches_read_back_as_their_sequences_within_the_budget(seed):
    rng = random.Random(seed)
    lengths = [[rng.choice([1, 2, 30]) for _ in range(rng.randint(1, 8))] for _ in range(rng.randint(1, 6))]
    sequences, ranks, budget = grouped_sequences(*lengths), rng.choice([1, 2, 4]), rng.choice([50, 100, 10_000])
    batches = [batch for share in divide_update(sequences, ranks, budget, True) for batch in share.micro_batches]
    assert sorted(slot for batch in batches for slot in batch.slots.tolist()) == list(range(len(sequences)))
    for batch in (batch for batch in batches if not batch.is_filler):
        plain = MicroBatch.pack([sequences[slot] for slot in batch.slots])
        assert sum(batch.lengths) == len(batch.tokens) <= budget
        for name in ("tokens", "positions", "routes"):
            assert torch.equal(getattr(batch, name)[batch.reads], getattr(plain, name))
            assert torch.equal(getattr(batch, name)[batch.scored], getattr(plain, name)[plain.scored])
    if (ranks, budget) == (1, 10_000):
        prompts = {each.group: len(each.prompt_ids) for each in sequences}
        assert len(batches[0].tokens) == sum(prompts.values()) + sum(n - 1 for group in lengths for n in group)


@pytest.mark.parametrize("freeze", [[], ["*.experts.*", "lm_head.weight"]])
def test_counted_work_is_what_torch_counts_in_transformers(ranks, tiny_model, freeze):
    """transformers multiplies all pairs in attention, where only the visible ones count."""
    from transformers import AutoModelForCausalLM

    tokens, options = 20, {"experts_implementation": "eager", "attn_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(tiny_model(), **options)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not (freeze and (".experts." in name or name == "lm_head.weight")))
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(tokens)[None]).logits.sum().backward()

    def counted():
        trainer = make_trainer(tiny_model(), make_recipe(model={"freeze": freeze}))
        batch = MicroBatch.pack([TokenSequence([0], list(range(1, tokens + 1)))], share_prompts=True)
        trainer.backward(
            [batch, MicroBatch.pack([])], [RouterInputs()] * 2, 1.0, lambda _, scores: scores.logprobs.sum()
        )
        return trainer.flop_counter, trainer.spec.arch

    ((work, arch),) = ranks(1).run(counted)
    (attention,) = arch.attentions
    unseen = 3 * 4 * arch.layers * attention.heads * attention.head_dim * np.arange(tokens).sum()
    assert work.flops == pytest.approx(counter.get_total_flops() - unseen, rel=1e-4)
    assert work.trained_tokens == tokens
