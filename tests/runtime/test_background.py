import threading
import weakref

import torch

from moerl.runtime.background import in_thread


def test_a_thread_has_freed_what_its_work_held_by_the_time_it_answers():
    gate, enclosed, passed = threading.Event(), torch.ones(2), torch.ones(2)
    references, alive = [weakref.ref(enclosed), weakref.ref(passed)], []
    answered = threading.Event()

    def note(_):
        alive.extend(reference() is not None for reference in references)
        answered.set()

    future = in_thread(lambda passed, enclosed=enclosed: gate.wait() and float(enclosed @ passed), passed)
    future.add_done_callback(note)
    del enclosed, passed
    gate.set()
    assert answered.wait(60) and future.result() == 2 and alive == [False, False]
