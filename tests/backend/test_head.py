import pytest
import torch

from moerl.backend.head import Truncation, logprobs_and_entropy
from tests.support.marks import slow
from tests.support.memory import TensorMemory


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


@pytest.mark.parametrize("oracle", ["formula", slow("TRL")])
@pytest.mark.parametrize("outputs", [(0,), (0, 1)], ids=["logprobs", "both"])
def test_kept_sets_renormalise_the_log_probs_and_leave_the_entropy(oracle, outputs):
    torch.manual_seed(0)
    hidden, weight = torch.randn(23, 16, requires_grad=True), torch.randn(37, 16, requires_grad=True)
    order, upstream = torch.rand(23, 37).argsort(), (torch.randn(23, 2), torch.randn(23))
    is_kept, targets = torch.arange(37) < torch.randint(2, 38, (23, 1)), order[:, :2]
    truncation = Truncation(is_kept.nonzero()[:, 0], order[is_kept], columns=2)
    actual = logprobs_and_entropy(hidden, weight, targets, vocab=37, scale=0.5, chunk=7, truncation=truncation)
    if oracle == "TRL":
        head = pytest.importorskip("trl.kernels.chunked_logprob").ChunkedLogProbFunction.apply
        support = order.masked_fill(~is_kept, -1)
        own, entropy, *_, other = head(
            hidden, weight, None, targets[:, 0], 2.0, 16, None, 1.0, ("entropy",), support, targets[:, 1:]
        )
        expected = torch.column_stack([own, other]), entropy
    else:
        log_p = (hidden.double() @ weight.double().T * 0.5).log_softmax(-1)
        kept = log_p.gather(1, order).masked_fill(~is_kept, -torch.inf).log_softmax(-1)
        expected = kept[:, :2], -(log_p.exp() * log_p).sum(-1)

    def with_gradients(results):
        loss = sum((results[index] * upstream[index]).sum() for index in outputs)
        return [tensor.float() for tensor in (*results, *torch.autograd.grad(loss, (hidden, weight)))]

    torch.testing.assert_close(with_gradients(actual), with_gradients(expected), rtol=1e-4, atol=1e-5)


def _peak_bytes(work):
    if not torch.cuda.is_available():
        with TensorMemory() as memory:
            work()
        return memory.peak
    work()  # cuBLAS keeps the work space that it takes on first use
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.gpu
def test_forward_and_backward_hold_a_few_chunks_of_logits_and_never_all():
    rows, vocab, chunk, device = 256, 8192, 256, "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    inputs = [torch.randn(size, 8).to(device, torch.bfloat16).requires_grad_() for size in (rows, vocab)]
    targets = torch.randint(vocab, (rows, 1), device=device)

    def work():
        logprobs, entropy = logprobs_and_entropy(*inputs, targets, vocab=vocab, scale=1.0, chunk=chunk)
        torch.autograd.grad(logprobs.sum() + entropy.sum(), inputs)

    assert 1 < _peak_bytes(work) / (4 * rows * chunk) < 8, "all of the logits would be 32 chunks"
