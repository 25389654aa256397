"""Which problems of the stream have been issued, and which of those have yet to be trained on."""

import threading
from collections.abc import Iterable
from dataclasses import replace

from moerl.runs.directory import Progress


class Ledger:
    """Each position is settled exactly once, however many batches draw at a time, and across any resume."""

    def __init__(self, progress: Progress) -> None:
        self._lock, self._issued = threading.Lock(), progress.problems_issued
        self._waiting, self._drawn = sorted(progress.pending), set[int]()

    def draw(self, count: int) -> list[int]:
        with self._lock:
            positions, self._waiting = self._waiting[:count], self._waiting[count:]
            fresh = range(self._issued, self._issued + count - len(positions))
            self._issued += len(fresh)
            self._drawn.update(positions, fresh)
            return [*positions, *fresh]

    def give_back(self, positions: list[int]) -> None:
        """They are drawn next."""
        with self._lock:
            self._drawn.difference_update(positions)
            self._waiting = sorted(self._waiting + positions)
            while self._waiting and self._waiting[-1] == self._issued - 1:
                self._issued = self._waiting.pop()

    def settle(self, positions: Iterable[int], progress: Progress) -> Progress:
        """Where the run stands once these have been used up."""
        with self._lock:
            self._drawn.difference_update(positions)
            return replace(
                progress, problems_issued=self._issued, pending=tuple(sorted([*self._waiting, *self._drawn]))
            )
