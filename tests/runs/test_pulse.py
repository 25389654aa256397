import sys
import threading
import time
import weakref

import torch

from moerl.runtime import heartbeat
from moerl.runtime.background import in_thread


def _two_looks_at_a_wait():
    """Returns the places, and a reference to a tensor that only the waiting function held."""
    tensor, condition, main = torch.ones(2), threading.Condition(), threading.get_ident()

    def look():
        with condition:  # the main thread is in its wait
            while sys._current_frames()[main].f_code.co_name != "wait":
                time.sleep(0.01)
            places = heartbeat._place_of_main_thread(), heartbeat._place_of_main_thread()
            condition.notify()
        return places

    with condition:
        looking = in_thread(look)
        condition.wait()
    return looking.result(), weakref.ref(tensor)


def test_a_place_tells_one_wait_from_the_next_and_keeps_no_tensor_alive():
    (first, tensor), (second, _) = (_two_looks_at_a_wait() for _ in range(2))
    assert first[0] == first[1] != second[0] == second[1]
    assert tensor() is None
