import threading
import time

import numpy as np
import pytest

from moerl.batch import TokenSequence
from moerl.collector.teacher import Teacher
from moerl.errors import RunError
from moerl.inference.vllm_http import GENERATE
from moerl.runs.directory import Progress
from tests.support.models import EOS
from tests.support.scripted import Scripted
from tests.support.servers import StandIn


def echo(body):
    """A teacher whose favourite is each token itself, before token 1 and one that the student lacks."""
    others = {"999": {"logprob": -3.0}, "1": {"logprob": -2.0}}
    return 200, {"prompt_logprobs": [None, *(others | {token: {"logprob": -1.0}} for token in body["token_ids"][1:])]}


def test_a_teacher_that_answers_nothing_ends_the_run():
    released = threading.Event()
    with StandIn("teacher") as stand_in, pytest.raises(RunError, match="answered nothing"):
        stand_in.answers[GENERATE] = lambda _: (200, released.wait(30))
        teacher = Teacher(stand_in.server, top_k=2, student_vocab=9, hang_seconds=0.2)
        teacher.submit([TokenSequence([1], [2])] * 2).result()
    released.set()


def test_a_group_may_wait_past_the_limit_while_the_teacher_answers_others():
    released = threading.Event()
    with StandIn("teacher") as stand_in:
        stand_in.answers[GENERATE] = lambda body: (body["token_ids"][0] == 2 or released.wait(30)) and echo(body)
        teacher = Teacher(stand_in.server, top_k=2, student_vocab=9, hang_seconds=1.5)
        queued = teacher.submit([TokenSequence([3], [4])])
        for _ in range(10):
            teacher.submit([TokenSequence([2], [4])]).result()
            time.sleep(0.2)
        released.set()
        assert queued.result()[0].teacher_ids.tolist() == [[4, 1]]


def test_each_group_is_scored_while_the_next_is_still_being_sampled(collector):
    asked = threading.Semaphore(0)

    class Waiting(Scripted):
        def stream(self, prompts, sampling):
            for index in reversed(range(len(prompts))):
                yield index, [self._say(prompts[index], [20 + index, end, EOS], sampling) for end in (30, 31)]
                assert asked.acquire(timeout=30) and asked.acquire(timeout=30)

    with StandIn("teacher") as stand_in:
        stand_in.answers[GENERATE] = lambda body: asked.release() or echo(body)
        running = collector(Waiting([[], []]))
        running._teacher = Teacher(stand_in.server, top_k=3, student_vocab=128, hang_seconds=30)
        groups = running.collect(Progress()).groups
    assert len(stand_in.bodies(GENERATE)) == 8
    for index, group in enumerate(groups):
        for end, sequence in zip((30, 31), group, strict=True):
            assert sequence.group == index and sequence.teacher_ids[:2].tolist() == [[20 + index, 1, 0], [end, 1, 0]]
            assert sequence.teacher_logprobs[0].tolist() == [-1, -2, -np.inf]
