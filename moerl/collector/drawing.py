"""Which problems a step draws: the next in the stream, less those that the model has mastered."""

import json
import logging
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from moerl.analysis.evaluation import row_accuracy
from moerl.data.problem import Problem
from moerl.runs.directory import Progress
from moerl.runtime.seeds import derive_seed

log = logging.getLogger(__name__)


def mastery_key(problem: Problem, manifest: dict[str, Any]) -> str:
    """A problem's name in `Progress.mastered`.

    It follows the content, so it survives an edit of the data's files. It changes with what grades the problem, as
    what another grader passed proves nothing.
    """
    hashes = manifest.get("hashes", {})
    content = [problem.prompt, problem.answer, problem.reward, hashes.get("reward_code")]
    if problem.environment:  # there, one prompt may open many tasks
        content += [problem.row, problem.environment.user_functions, hashes.get("environment_code")]
    return f"{derive_seed(0, json.dumps(content, default=str, skipkeys=True)):x}"


def count_mastery(mastered: dict[str, int], groups: Iterable[tuple[str, list[dict[str, Any]]]]) -> dict[str, int]:
    """`Progress.mastered` after these groups, each a problem's key and its rows. A fault proves nothing either way."""
    mastered = dict(mastered)
    for key, rows in groups:
        accuracies = set(map(row_accuracy, rows))
        if accuracies == {1}:
            mastered[key] = mastered.get(key, 0) + 1
        elif accuracies - {1, None}:
            mastered.pop(key, None)
    return mastered


class ProblemQueue:
    """The positions in the stream of problems that have been issued, and those of them not yet trained on.

    Each position that is drawn is settled exactly once, however many batches draw at a time, and across any resume.
    """

    def __init__(self, progress: Progress, is_retired: Callable[[int], bool] | None = None, epoch: int = 0) -> None:
        """A draw passes over the positions that `is_retired` names, but over no more than an `epoch` of them."""
        self._is_retired, self._epoch = is_retired, epoch
        self._lock, self._issued = threading.Lock(), progress.problems_issued
        self._waiting, self._drawn = sorted(progress.pending), set[int]()

    def draw(self, count: int) -> list[int]:
        """The next positions, beginning with any that were given back."""
        with self._lock:
            positions, self._waiting = self._waiting[:count], self._waiting[count:]
            skipped = refilled = 0
            while len(positions) < count:
                is_retired = self._is_retired is not None and self._is_retired(self._issued)
                if is_retired and skipped < self._epoch:
                    skipped += 1
                else:
                    positions.append(self._issued)
                    refilled += is_retired
                self._issued += 1
            if refilled:
                log.warning(
                    f"Nearly every problem is retired, so {refilled} retired ones fill the batch. Add harder problems."
                )
            self._drawn.update(positions)
            return positions

    def give_back(self, positions: list[int]) -> None:
        """Return unused positions, which are then drawn first."""
        with self._lock:
            self._drawn.difference_update(positions)
            self._waiting = sorted(self._waiting + positions)
            while self._waiting and self._waiting[-1] == self._issued - 1:
                self._issued = self._waiting.pop()

    def settle(self, positions: Iterable[int], progress: Progress) -> Progress:
        """Mark these as used up, and return where the run then stands."""
        with self._lock:
            self._drawn.difference_update(positions)
            return replace(
                progress, problems_issued=self._issued, pending=tuple(sorted([*self._waiting, *self._drawn]))
            )
