import threading

import pytest

from moerl.batch import TokenSequence
from moerl.collector.teacher import Teacher
from moerl.errors import RunError
from moerl.inference.vllm_http import GENERATE
from tests.support.servers import StandIn


def test_a_teacher_that_answers_nothing_ends_the_run():
    released = threading.Event()
    with StandIn("teacher") as stand_in, pytest.raises(RunError, match="answered nothing"):
        stand_in.answers[GENERATE] = lambda _: (200, released.wait(30))
        Teacher(stand_in.server, top_k=2, student_vocab=9, hang_seconds=0.2).annotate([TokenSequence([1], [2])] * 2)
    released.set()
