"""Replies on their way from the collector to a rank."""

import os
from multiprocessing import Pipe

import numpy as np
import pytest
import torch

from moerl.batch import MicroBatch, TokenSequence, divide_update
from moerl.collector import wire
from moerl.errors import RunError
from moerl.runtime.background import in_thread
from tests.support.training import grouped_sequences, with_candidates

DENSE = TokenSequence([1, 2], [3], routes=np.zeros((2, 0, 0), np.uint8))


def tensors(batch):
    fields = vars(batch) | {"routes": batch.routes} | (vars(batch.kept_sets) if batch.kept_sets else {})
    return {name: value for name, value in fields.items() if isinstance(value, torch.Tensor | np.ndarray)}


def test_batches_arrive_as_they_were_sent_and_the_next_reply_after_them():
    (sent,) = divide_update(grouped_sequences((1, 9000, 7), (30, 2)), 1, 9100, share_prompts=True)
    sent.micro_batches.append(MicroBatch.pack([with_candidates(each, 0) for each in grouped_sequences((3, 5))]))
    sent.micro_batches.extend([MicroBatch.pack([]), MicroBatch.pack([DENSE])])
    ours, theirs = Pipe()
    sending = in_thread(lambda: [wire.send(ours, reply) for reply in (sent, RunError("no"), None)])
    received, error, nothing = (wire.receive(theirs) for _ in range(3))
    sending.result()
    assert str(error) == "no" and nothing is None
    torch.testing.assert_close(vars(received.totals), vars(sent.totals), rtol=0, atol=0)
    for actual, expected in zip(received.micro_batches, sent.micro_batches, strict=True):
        assert (actual.lengths, actual.continuations) == (expected.lengths, expected.continuations)
        torch.testing.assert_close(tensors(actual), tensors(expected), rtol=0, atol=0)


def test_a_collector_that_dies_while_it_sends_is_no_reply():
    (ours, relay), (cut, theirs) = Pipe(), Pipe()
    wire.send(ours, torch.ones(100))
    os.write(cut.fileno(), os.read(relay.fileno(), 2**16)[:-200])
    cut.close()
    with pytest.raises(EOFError):
        wire.receive(theirs)
