import pytest
import torch

from moerl.backend.head import logprobs_and_entropy


@pytest.mark.parametrize("chunk", [1, 7, 1000])
@pytest.mark.parametrize("outputs", [(0,), (1,), (0, 1)], ids=["logprobs", "entropy", "both"])
def test_values_and_gradients_match_the_unchunked_float64_formula(chunk, outputs):
    torch.manual_seed(0)
    hidden, weight = torch.randn(23, 16, requires_grad=True), torch.randn(40, 16, requires_grad=True)
    targets, upstream = torch.randint(37, (23, 5)), (torch.randn(23, 5), torch.randn(23))
    log_p = (hidden.double() @ weight[:37].double().T * 0.6).log_softmax(-1)
    expected = log_p.gather(1, targets), -(log_p.exp() * log_p).sum(-1)
    actual = logprobs_and_entropy(hidden, weight, targets, vocab=37, scale=0.6, chunk=chunk)

    def with_gradients(results):
        loss = sum((results[index] * upstream[index]).sum() for index in outputs)
        return [tensor.float() for tensor in (*results, *torch.autograd.grad(loss, (hidden, weight)))]

    torch.testing.assert_close(with_gradients(actual), with_gradients(expected), rtol=1e-4, atol=1e-5)
