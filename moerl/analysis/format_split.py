"""Format or substance: how much of a gain in accuracy comes from answers that can now be read.

Each of A's responses to a problem is paired with each of B's. The gain in pairs where both can be read is the *rest*,
and the remainder is *format*, so the two add up to the whole gain.

It would be wrong to choose by A's responses alone. A model that is cut off now and then would seem to gain on the
problems where it was, and to lose on the others, even against itself. That is regression to the mean. Here B's
unreadable responses count against B as A's count for it, so equal models have no expected gain in either part.
"""

import re
from dataclasses import dataclass

import numpy as np

from moerl.analysis.evaluation import Difference, Evaluation, Row, between_seeds, paired, row_accuracy

# What may stand around an answer that ends a response. `2` does not end `1/2` or `\sqrt{2}`.
_BEFORE_ANSWER = re.compile(r"(?:\A|[\s=:*$#>]|\\boxed\{|\\\()\Z")
_AFTER_ANSWER = re.compile(r"(?:[\s.!*$}]|\\[)\]]|</answer>)*")
_NEAR_CHARACTERS = 200
_MARK = re.compile(r"\\boxed|answer|####", re.IGNORECASE)


@dataclass(frozen=True)
class Share:
    """One part of a gain. It is averaged over all the problems, so that the parts add up."""

    difference: float
    interval: tuple[float, float]

    def __str__(self) -> str:
        return f"{self.difference:+z.3f} ({self.interval[0]:+.3f} to {self.interval[1]:+.3f})"


@dataclass(frozen=True)
class FormatSplit:
    """A gain of B over A, divided into answer format and the rest."""

    format: Share
    rest: Share
    unreadable: tuple[float, float]
    """The shares of A's and of B's responses that were cut off, or in which the reward found no answer."""
    misread: tuple[float, float]
    """The shares of theirs, beside those, that were graded wrong although they end with the gold answer."""
    is_rest_known: bool
    """Whether both gave a readable response to some problem. If not, `rest` is zero and says nothing."""
    is_extraction_known: bool
    """Whether the reward says if it found an answer. If not, `unreadable` counts only what was cut off."""
    is_mostly_format: bool
    """Whether there is a clear gain, of which format is more than half."""

    @property
    def troubled(self) -> tuple[float, float]:
        """The shares of A's and of B's responses that have any trouble with format."""
        return self.unreadable[0] + self.misread[0], self.unreadable[1] + self.misread[1]

    def __str__(self) -> str:
        (a_unreadable, b_unreadable), (a_misread, b_misread) = self.unreadable, self.misread
        what = "unreadable or cut off" if self.is_extraction_known else "cut off"
        unseen = "" if self.is_extraction_known else " A reward does not say whether it found an answer."
        if not any(self.troubled):
            return f"No response is {what}.{unseen}"
        rest = f"{self.rest}  where both could" if self.is_rest_known else "unknown: no pair could be read"
        text = (
            f"  format    {self.format}  where A's or B's answer could not be read\n"
            f"  the rest  {rest}\n"
            f"{a_unreadable:.1%} of A's responses and {b_unreadable:.1%} of B's are {what}.{unseen}"
        )
        if a_misread or b_misread:
            text += f"\nAnother {a_misread:.1%} and {b_misread:.1%} end with the gold answer, but are graded wrong."
        return text


def split_gain(
    gain: Difference, a: list[Evaluation], b: list[Evaluation], problem_of: dict[str, str], problems: list[str]
) -> FormatSplit | None:
    """Split the `gain` on `problems` between two arms of one evaluation for each seed.

    None if some file records neither how its responses ended nor whether they had an answer.
    """
    if not all(any("finish" in row or row.get("extracted") is not None for row in seed.rows) for seed in (*a, *b)):
        return None
    first, second = (Readings.of(arm, problem_of, problems) for arm in (a, b))
    format_, rest = split_readings(first, second)
    unreadable = 1 - float(first.readable.mean()), 1 - float(second.readable.mean())
    misread = float(first.misread.mean()), float(second.misread.mean())
    # Among unreadable responses lies some true progress too. Format can explain no more than their number has fallen.
    mended = unreadable[0] - unreadable[1] + misread[0] - misread[1]
    is_clear = gain.interval[0] > 0 and format_.interval[0] > 0
    return FormatSplit(
        Share(format_.value, format_.interval),
        Share(rest.value, rest.interval),
        unreadable,
        misread,
        is_rest_known=bool((first.readable.any(0) & second.readable.any(0)).any()),
        is_extraction_known=all(any(row.get("extracted") is not None for row in seed.rows) for seed in (*a, *b)),
        is_mostly_format=is_clear and min(format_.value, mended) > gain.value / 2,
    )


@dataclass(frozen=True)
class Readings:
    """One arm's means over each problem's graded responses. Every array is [seeds, problems]."""

    accuracy: np.ndarray
    readable: np.ndarray
    readable_accuracy: np.ndarray
    """An unreadable response counts as 0 here, whatever its grade."""
    misread: np.ndarray

    @classmethod
    def of(cls, seeds: list[Evaluation], problem_of: dict[str, str], problems: list[str]) -> "Readings":
        means = []
        for seed in seeds:
            graded: dict[str, list[tuple[float, ...]]] = {}
            for row in seed.rows:
                if (accuracy := row_accuracy(row)) is not None:
                    readable = not is_unreadable(row)
                    reading = accuracy, readable, readable * accuracy, is_misread(row)
                    graded.setdefault(problem_of[str(row["problem_id"])], []).append(reading)
            means.append([np.mean(graded[problem], axis=0) for problem in problems])
        return cls(*np.moveaxis(np.array(means), -1, 0))


def split_readings(a: Readings, b: Readings) -> tuple[Difference, Difference]:
    """The gains in format and in the rest: paired by problem if each arm is one evaluation, or else between seeds."""
    a_right, b_right = a.readable_accuracy + a.misread, b.readable_accuracy + b.misread
    whole = b.accuracy[None] - a.accuracy[:, None]  # [A's seeds, B's seeds, problems]
    rest = a.readable[:, None] * b_right[None] - a_right[:, None] * b.readable[None]
    return _estimate(whole - rest), _estimate(rest)


def is_unreadable(row: Row) -> bool:
    """Whether a response was cut off, or the reward found no one answer in it."""
    return row.get("finish") == "length" or row.get("extracted") == 0


def is_misread(row: Row) -> bool:
    """Whether a response that counts as readable earned nothing, although it ends with the gold answer.

    `exact` takes all of `24 + 25 = 49` for the answer, and a user's reward seldom says what it could not read.
    """
    gold, response = str(row.get("answer") or "").strip(), row.get("response")
    if not gold or not isinstance(response, str) or row_accuracy(row) != 0 or is_unreadable(row):
        return False
    before, found, after = response.rpartition("</think>")[2].rpartition(gold)
    before = before[-_NEAR_CHARACTERS:]
    if not (found and _BEFORE_ANSWER.search(before) and _AFTER_ANSWER.fullmatch(after)):
        return False
    if row.get("extracted") and (_MARK.search(before) or not before.strip()):
        return False  # the reward has read what the model gave as its answer, and knows better
    # To repeat what the prompt says, such as countdown's target or an option's letter, shows nothing.
    return not re.search(rf"(?<!\w){re.escape(gold)}(?!\w)", str(row.get("prompt", "")))


def _estimate(gains: np.ndarray) -> Difference:
    """The mean of `gains`, which is [A's seeds, B's seeds, problems], and its uncertainty."""
    gains = gains.round(12)  # `paired` tells agreement by an exact zero
    if gains.shape[:2] == (1, 1):
        return paired(np.zeros(gains.shape[2]), gains[0, 0])
    # Each seed is scored against all those of the other arm.
    by_a, by_b = gains.mean((1, 2)), gains.mean((0, 2))
    return between_seeds(by_a.mean() - by_a, by_b, resolution=1 / gains.shape[2])
