import shutil

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from moerl.backend.head import logprobs_and_entropy
from moerl.data.batch import MicroBatch
from moerl.routing.steering import Steering
from tests.support.models import edit_config
from tests.support.training import make_recipe, make_trainer, random_sequences


@pytest.mark.parametrize("chunk_tokens", [1, 7, 1000])
@pytest.mark.parametrize("outputs", [(0,), (1,), (0, 1)], ids=["logprobs", "entropy", "both"])
def test_values_and_gradients_match_the_unchunked_float64_formula(chunk_tokens, outputs):
    torch.manual_seed(0)
    hidden, weight = torch.randn(23, 16, requires_grad=True), torch.randn(40, 16, requires_grad=True)
    targets, upstream = torch.randint(37, (23, 5)), (torch.randn(23, 5), torch.randn(23))
    log_p = (hidden.double() @ weight[:37].double().T * 0.6).log_softmax(-1)
    expected = log_p.gather(1, targets), -(log_p.exp() * log_p).sum(-1)
    actual = logprobs_and_entropy(hidden, weight, targets, vocab=37, scale=0.6, chunk_tokens=chunk_tokens)

    def with_gradients(results):
        loss = sum((results[index] * upstream[index]).sum() for index in outputs)
        return [tensor.float() for tensor in (*results, *torch.autograd.grad(loss, (hidden, weight)))]

    torch.testing.assert_close(with_gradients(actual), with_gradients(expected), rtol=1e-4, atol=1e-5)


class _LogitRows(TorchDispatchMode):
    """The most rows of any tensor that is as wide as the vocabulary."""

    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if tensor.ndim > 1 and 640 in tensor.shape and 64 not in tensor.shape:  # 64: the matrix itself
                self.largest = max(self.largest, tensor.numel() // 640)
        return result


@pytest.mark.parametrize("chunk_tokens", [16, 200])
def test_no_more_than_a_chunk_of_logits_exists_in_a_training_pass(ranks, tiny_model, tmp_path, chunk_tokens):
    edit_config(shutil.copytree(tiny_model(), tmp_path / "model"), vocab_size=640)

    def largest():
        trainer = make_trainer(
            tmp_path / "model", make_recipe(model={"init": "random"}, train={"logit_chunk_tokens": chunk_tokens})
        )
        batches = [MicroBatch.pack(random_sequences())]
        with _LogitRows() as watcher:
            trainer.backward(batches, [Steering()], 1.0, lambda _, s: (s.logprobs + s.entropy).sum())
        return watcher.largest

    response_tokens = sum(len(each.response_ids) for each in random_sequences())
    assert ranks(1).run(largest) == [min(chunk_tokens, response_tokens)]
