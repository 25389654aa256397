from concurrent.futures import ThreadPoolExecutor

from agent_benchmark import most_at_once
from benchmarks import slow_tools


def test_calls_that_only_touch_are_not_at_once():
    assert most_at_once([(0, 9), (1, 2), (2, 4), (3, 5), (6, 7)]) == 3
    assert most_at_once([(0, 1), (1, 2)]) == 1


def test_episodes_sleep_for_the_same_times_in_whatever_order_they_come(tmp_path, monkeypatch):
    monkeypatch.setenv(slow_tools.FOLDER_VARIABLE, str(tmp_path))
    slept, states = [], [{} for _ in range(2 * slow_tools.EPISODES)]
    monkeypatch.setattr(slow_tools, "_sleep", slept.append)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda state: list(iter(lambda: slow_tools.step(state), None)), states))
    assert sorted(slept) == sorted(each for episode in range(len(states)) for each in slow_tools.tool_seconds(episode))
