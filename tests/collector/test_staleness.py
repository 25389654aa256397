"""The collector's bookkeeping when it samples ahead."""

import random
import threading

import pytest

from moerl.collector.drawing import ProblemQueue
from moerl.errors import RunError
from moerl.runs.directory import Progress
from moerl.runtime.background import in_thread
from tests.support.scripted import Scripted


@pytest.mark.parametrize("seed", range(20))
def test_every_problem_is_used_up_once_whatever_is_in_flight_at_a_resume(seed):
    dice, progress, used, in_flight = random.Random(seed), Progress(), [], []
    queue = ProblemQueue(progress)
    for _ in range(200):
        action = dice.choice(["draw", "draw", "give back", "settle", "resume"]) if in_flight else "draw"
        if action == "draw":
            in_flight.append(queue.draw(dice.randint(1, 5)))
        elif action == "give back":
            batch = dice.choice(in_flight)
            queue.give_back([batch.pop() for _ in range(dice.randint(0, len(batch)))])
        elif action == "settle":
            used += in_flight[0]
            progress = queue.settle(in_flight.pop(0), progress)
            assert sorted([*used, *progress.pending]) == list(range(progress.problems_issued))
        else:
            queue, in_flight = ProblemQueue(progress), []
    assert len(used) > 20


class Gated(Scripted):
    """It holds back the first batch, as a long response would."""

    def __init__(self):
        super().__init__([[20, 0], [21, 22, 0]])
        self.release, self.started, self.slow_seed = threading.Event(), threading.Semaphore(0), None

    def stream(self, prompts, sampling):
        groups = list(super().stream(prompts, sampling))
        self.started.release()
        if prompts[0].seed == self.slow_seed:
            assert self.release.wait(20)
        yield from groups


def test_sampling_runs_ahead_by_the_bound_and_a_slow_batch_is_waited_for(collector):
    synchronous, engine = Gated(), Gated()
    collector(synchronous).collect(Progress())
    engine.slow_seed = synchronous.prompts[0].seed
    ahead = collector(engine, rollout={"max_staleness": 2})
    collecting = in_thread(ahead.collect, Progress())
    assert all(engine.started.acquire(timeout=20) for _ in range(3)) and not collecting.done()
    engine.release.set()
    first = collecting.result(20)
    assert len(engine.prompts) == 12 and first.progress == Progress(1, 12, pending=tuple(range(4, 12)))

    progress, lags = first.progress, []
    for version in (1, 2, 3):
        engine.version = version
        rollouts = ahead.collect(progress)
        assert engine.started.acquire(timeout=20)
        progress, lags = rollouts.progress, [*lags, rollouts.metrics["staleness/max"]]
    assert lags == [1, 2, 2]

    resumed = Scripted(engine.responses, version=1)
    assert collector(resumed).collect(first.progress).progress == Progress(2, 8)
    assert {prompt.seed for prompt in resumed.prompts} < {prompt.seed for prompt in engine.prompts[:12]} - {
        engine.slow_seed
    }


def test_tokens_beyond_the_bound_are_refused_and_an_evaluation_takes_only_its_own_version(collector):
    stale = collector(Scripted([[20, 0], [21, 0]], version=2), rollout={"max_staleness": 2})
    assert stale.evaluate(2)
    with pytest.raises(RunError, match="weights of step 2"):
        stale.evaluate(3)
    with pytest.raises(RunError, match="weights of step 2"):
        stale.collect(Progress(5, 20))
