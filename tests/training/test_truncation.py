"""Kept sets and score centering through the real trainer, against transformers and float64 formulas."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch

from moerl.batch import KeptSets, divide_update
from moerl.runtime.job import Layout
from tests.support.gradients import actual_gradients, with_tool_output
from tests.support.layouts import CP_DP, CP_EP, CP_PP, CP_TP, PP, TP, TP_PP
from tests.support.loss_terms import assert_matches_the_formulas, expected, make_policies, recipe_with, second_update
from tests.support.marks import slow
from tests.support.oracle import Oracle, assert_close_by_tensor, relative_errors
from tests.support.training import grouped_sequences, with_candidates

EPISODES = [with_tool_output(each) for each in grouped_sequences((1, 20, 17), (12, 9, 9))]
TRUNCATED = [with_candidates(each, seed) for seed, each in enumerate(EPISODES)]
CENTERING = {"mismatch": {"score_centering": True}}


@pytest.fixture(scope="module")
def policies(tiny_model, tmp_path_factory):
    return functools.cache(lambda variant="qwen": make_policies(tiny_model(variant), tmp_path_factory))


@pytest.mark.parametrize(
    ("layout", "variant", "names"),
    [
        (Layout(), "qwen", []),
        slow(TP, "qwen", ["KL in the loss", "entropy bonus"]),
        slow(CP_EP, "qwen", ["KL in the reward"]),
        slow(PP, "qwen", ["KL in the loss", "router shift", "Clip-Cov"]),
        slow(TP_PP, "granite", []),
        slow(CP_TP, "granite", ["KL in the loss", "entropy bonus"]),
        slow(CP_PP, "qwen", []),
        slow(CP_DP, "qwen", ["entropy bonus"]),
    ],
    ids=str,
)
def test_no_layout_changes_a_gradient_over_kept_sets(ranks, policies, layout, variant, names):
    recipe = recipe_with(names, **CENTERING)
    actual = ranks(layout.ranks).run(second_update, policies(variant), recipe, 43, layout, TRUNCATED)[0]
    assert_matches_the_formulas(actual, policies(variant), recipe, TRUNCATED)


def test_each_works_without_the_other_and_changes_the_gradient(ranks, policies):
    whole = [replace(each, kept_sets=None) for each in TRUNCATED]
    both = expected(policies(), recipe_with([], **CENTERING), TRUNCATED)[0]
    plain = [replace(each, sampler_top_ids=None, sampler_top_logprobs=None) for each in TRUNCATED]
    for recipe, sequences in ((recipe_with([], **CENTERING), whole), (recipe_with([]), plain)):
        (actual,) = ranks(1).run(second_update, policies(), recipe, 64, 1, sequences)
        assert_matches_the_formulas(actual, policies(), recipe, sequences)
        assert min(relative_errors(actual[0], both).values()) > 0.02


def test_a_token_that_had_no_rival_teaches_nothing_but_a_teacher_still_sees_the_whole_vocabulary(ranks, tiny_model):
    student, sequences, kls = Oracle(tiny_model()), [], []
    for each in grouped_sequences((5, 9)):
        count = len(each.response_ids)
        alone = KeptSets(np.ones(count, np.int32), np.array(each.response_ids, np.int32))
        teacher = {"teacher_ids": np.full((count, 1), 7), "teacher_logprobs": np.full((count, 1), np.log(0.5), "f")}
        sequences.append(replace(each, kept_sets=alone, **teacher))
        p = student.distribution(each.prompt_ids, each.response_ids, routes=each.routes)[:, 7].exp()
        kls.append(p * (2 * p).log() + (1 - p) * (2 - 2 * p).log())
    shares, sections = divide_update(sequences, 1, 64), {"rollout": {"temperature": 1.0}}
    (untaught,) = ranks(1).run(actual_gradients, tiny_model(), shares, **sections)
    assert max(gradient.abs().max() for gradient in untaught.values()) < 1e-6
    (taught,) = ranks(1).run(actual_gradients, tiny_model(), shares, distill={"teacher": "a/b"}, **sections)
    assert_close_by_tensor(taught, student.gradients(torch.cat(kls).mean()), 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("names", [[], slow(["entropy bonus"])], ids=str)
def test_bfloat16_stays_near_the_formulas(ranks, policies, names):
    recipe = recipe_with(names, objective={"clip_low": None, "clip_high": None}, **CENTERING)
    ((gradients, _),) = ranks(1).run(second_update, policies(), recipe, sequences=TRUNCATED, dtype=torch.bfloat16)
    assert_close_by_tensor(gradients, expected(policies(), recipe, TRUNCATED)[0], 0.15)
