"""The environments of tools/agent_benchmark.py, which sleep. The release runs `step` too, so this imports no moerl."""

import json
import os
import random
import time
from pathlib import Path
from typing import Any

FOLDER_VARIABLE = "AGENT_BENCHMARK_FOLDER"
EPISODES, CALLS = 256, 4
MEDIAN_SECONDS, SIGMA, LONGEST_SECONDS = 0.1, 1.5, 20.0
_WARM_UP_SECONDS = 0.25  # long enough to start every one of the release's workers


def tool_seconds(episode: int) -> list[float]:
    """The times of an episode's calls, which are log-normal. The first step's episodes only warm the job up."""
    if episode < EPISODES:
        return [_WARM_UP_SECONDS]
    rng = random.Random(episode)
    return [min(MEDIAN_SECONDS * rng.lognormvariate(0, SIGMA), LONGEST_SECONDS) for _ in range(CALLS)]


def step(state: dict[str, Any]) -> str | None:
    """A step function. Episodes number themselves, so that every job sleeps for the same times whatever it samples."""
    if "left" not in state:
        with _file("tickets").open("ab", buffering=0) as tickets:
            tickets.write(b".")
            state["left"] = tool_seconds(os.lseek(tickets.fileno(), 0, os.SEEK_CUR) - 1)
    if not state["left"]:
        return None
    _sleep(state["left"].pop(0))
    return "ok"


def lookup(key: int) -> str:
    """Get a key's value."""
    _sleep(1)
    return f"v{key % 1000:03}"


def _sleep(seconds: float) -> None:
    start = time.time()
    time.sleep(seconds)
    with _file("calls.jsonl").open("a") as calls:
        calls.write(json.dumps([start, time.time()]) + "\n")


def _file(name: str) -> Path:
    return Path(os.environ[FOLDER_VARIABLE], name)
