"""What the in-process engine leaves out. `test_engines.py` holds its results to transformers'."""

import numpy as np
import torch

from moerl.models.spec import ModelSpec
from moerl.rollout import transformers_engine
from moerl.rollout.engine import Prompt, Sampling
from tests.support.oracle import Oracle
from tests.support.training import make_recipe


def test_each_prompt_is_read_once_and_finished_rows_leave_without_changing_the_others(tiny_model, monkeypatch):
    spec, oracle, shapes = ModelSpec.read(tiny_model()), Oracle(tiny_model()), []
    engine = transformers_engine.TransformersEngine(spec, torch.float32, torch.device("cpu"), make_recipe().rollout)
    engine.load_weights([oracle.weights()], version=0)
    engine._model.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
    prompts = [Prompt([5, 6, 7], 0, 3), Prompt([8], 10, 80), Prompt([9, 9], 20, 1)]

    def sample():
        return [each for group in engine.generate(prompts, Sampling(4, 80, 1.0, (10**6,))) for each in group]

    dropping = sample()
    assert shapes == [(3, 3)] + [(8, 1)] * 2 + [(4, 1)] * 77
    expected = oracle.logprobs([8], dropping[4].ids).detach()
    np.testing.assert_allclose(dropping[4].logprobs, expected, atol=1e-4)
    assert np.array_equal(np.sort(dropping[4].routes), np.sort(oracle.routes))

    monkeypatch.setattr(transformers_engine, "_WORTH_DROPPING", 0)
    assert [each.ids for each in sample()] == [each.ids for each in dropping] and shapes[-1] == (8, 1)
