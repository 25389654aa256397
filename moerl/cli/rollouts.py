"""`moerl rollouts`: read and search a run's responses in the terminal, one at a time and without torch.

analysis/search.py finds and filters them, and analysis/responses.py divides each into its turns.
"""

from __future__ import annotations

import io
import itertools
import json
import os
import re
import select
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moerl.errors import InputError

if TYPE_CHECKING:
    from moerl.analysis.responses import Row
    from moerl.analysis.search import Filter

_ON_A_TERMINAL = 20
_POLL_MILLISECONDS = 1000
_BRIEF_CHARACTERS = 100
# Control codes, the marks that reorder or break a line, and halves of a character. Line feeds and tabs are harmless.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURS = {"right": "green", "partial": "yellow", "wrong": "red", "fault": "magenta"}


class Grade(StrEnum):
    RIGHT = "right"
    PARTIAL = "partial"
    WRONG = "wrong"
    FAULT = "fault"
    CUT_OFF = "cut-off"
    UNREADABLE = "unreadable"


def rollouts(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run, an evaluation's folder, or a file of responses.")],
    step: Annotated[
        str | None,
        typer.Option(help="7, 10-20, 10-, last or all. By default the last, but all for --problem, --text, --prompt."),
    ] = None,
    held_out: Annotated[str | None, typer.Option("--set", help="Read this held-out set's evaluations instead.")] = None,
    problem: Annotated[
        list[str] | None, typer.Option(help="An id, such as train.jsonl:17, or a pattern with *. May be repeated.")
    ] = None,
    grade: Annotated[list[Grade] | None, typer.Option(help="Only responses of this grade. May be repeated.")] = None,
    min_reward: Annotated[float | None, typer.Option(help="Only responses that earned at least this.")] = None,
    max_reward: Annotated[float | None, typer.Option(help="Only responses that earned at most this.")] = None,
    text: Annotated[str | None, typer.Option(help="Text in any turn of the response, in either case.")] = None,
    prompt: Annotated[str | None, typer.Option(help="Text in the prompt, in either case.")] = None,
    regex: Annotated[bool, typer.Option("--regex", help="--text and --prompt are regular expressions.")] = False,
    limit: Annotated[
        int | None,
        typer.Option(
            "--limit",
            "-n",
            min=0,
            help="The most to show, or with --follow for each step. 0 is all. A terminal gets 20.",
        ),
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for each new step, until the run ends.")] = False,
    brief: Annotated[bool, typer.Option("--brief", help="Print one line for each response.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON lines, without the token ids.")] = False,
) -> None:
    """Read and search a run's responses, with their turns and tool calls apart."""
    from moerl.analysis.responses import read_responses
    from moerl.analysis.search import Filter

    if brief and as_json:
        raise InputError("Give --brief or --json, not both.")
    if regex and text is None and prompt is None:
        raise InputError("--regex says how to read --text or --prompt, so give one of those.")
    patterns = _pattern("--text", text, regex), _pattern("--prompt", prompt, regex)
    wanted = Filter(tuple(problem or ()), tuple(grade or ()), *patterns, min_reward, max_reward)
    if step is None and (problem or any(patterns)) and not follow and not run.is_file():
        step = "all"
    if limit is None:
        limit = _ON_A_TERMINAL if sys.stdout.isatty() else 0
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a terminal that is not UTF-8

    printer, read, shown, steps = _Printer(wanted), 0, 0, []
    show = printer.as_json if as_json else printer.in_brief if brief else printer.in_full
    try:
        for number, path in _files(run, step, held_out, follow):
            steps.append(number)
            most = shown + limit if follow else limit
            for row in read_responses(path):
                read += 1
                if wanted.accepts(row):
                    show(number, row)
                    shown += 1
                    if limit and shown == most:
                        break
            if limit and shown == limit and not follow:
                typer.echo(f"Stopped at {limit:,}, in {_span(steps[-1:])}. --limit 0 shows all.", err=True)
                return
    except BrokenPipeError:  # `head` or `less` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail too
        return
    if not follow:
        typer.echo(f"{shown:,} of {read:,} responses in {_span(steps)}.", err=True)


def _pattern(option: str, text: str | None, is_regex: bool) -> re.Pattern[str] | None:
    if text is None:
        return None
    try:
        return re.compile(text if is_regex else re.escape(text), re.IGNORECASE)
    except re.error as error:
        raise InputError(f"{option}: {text!r} is not a regular expression: {error}.") from None


def _files(path: Path, step: str | None, held_out: str | None, follow: bool) -> Iterator[tuple[int | None, Path]]:
    """The files to read, each with its step. By default that is the last step's."""
    from moerl.analysis.search import Records, Steps

    if path.is_file():
        if step or held_out or follow:
            raise InputError("--step, --set and --follow choose within a run, but this is a file.")
        yield None, path
        return
    records = Records.open(path, held_out)
    stored = records.steps()
    wanted = Steps() if step is None or step == "last" else Steps.parse(step)
    skipped = stored[:-1] if step is None or step == "last" else []
    chosen: Iterable[int] = [number for number in stored[len(skipped) :] if number in wanted]
    if follow:
        if not records.may_grow:
            raise InputError(f"--follow: {path} is not a training run, so nothing will be added to it.")
        chosen = records.follow(wanted, skipped, _wait)
    elif not chosen:
        what = f"evaluations of {records.held_out}" if records.held_out else "rollouts"
        if stored:
            raise InputError(f"--step: {path} has no {what} of step {step}. It has {_span(stored)}.")
        raise InputError(f"{path} has no {what} yet. --follow waits for them.")
    yield from ((number, records.path(number)) for number in chosen)


def _wait() -> None:
    """Sleep for a moment, or raise `BrokenPipeError` as soon as nothing reads the output any more."""
    poll = select.poll()
    with suppress(io.UnsupportedOperation):
        poll.register(sys.stdout.fileno(), 0)  # errors and hang-ups are always reported
    if poll.poll(_POLL_MILLISECONDS):
        raise BrokenPipeError


def _span(steps: list[Any]) -> str:
    if steps == [None]:
        return "the file"
    return f"step {steps[0]}" if len(steps) == 1 else f"{len(steps):,} steps from {steps[0]} to {steps[-1]}"


class _Printer:
    """The three ways to print a response. Stored text is escaped and indented, so it cannot pass for anything else."""

    def __init__(self, wanted: Filter) -> None:
        self._wanted, self._last_prompt = wanted, None
        self._has_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"

    def as_json(self, step: int | None, row: Row) -> None:
        place = {} if step is None else {"step": step}
        print(json.dumps(place | row), flush=True)

    def in_brief(self, step: int | None, row: Row) -> None:
        """One line, with the response's end, or the text around the first match."""
        from moerl.analysis.search import texts_of

        pattern, text = self._wanted.text, row["response"]
        start = len(text) - _BRIEF_CHARACTERS
        if pattern and (found := next(filter(None, map(pattern.search, texts_of(row))), None)):
            text, start = found.string, found.start() - _BRIEF_CHARACTERS // 3
        start = max(0, min(start, len(text) - _BRIEF_CHARACTERS))
        end = start + _BRIEF_CHARACTERS
        excerpt = self._marked(re.sub(r"[ \t\n]+", " ", text[start:end]), pattern)
        print(f"{self._heading(step, row)}  | {'...' * (start > 0)}{excerpt}{'...' * (end < len(text))}", flush=True)

    def in_full(self, step: int | None, row: Row) -> None:
        from moerl.analysis.responses import parts_of

        lines = [self._heading(step, row)]
        if "prompt" in row and row["prompt"] != self._last_prompt:
            lines += self._block("prompt", str(row["prompt"]), "blue", self._wanted.prompt)
        self._last_prompt = row.get("prompt")
        for part in parts_of(row):
            if part.role != "assistant":
                label, colour = part.role, "yellow"
            else:
                label = {"text": "reply", "reasoning": "reasoning", "call": f"call {part.tool}"}[part.kind]
                label, colour = f"turn {part.turn}: {label}" if row.get("messages") else label, "cyan"
            lines += self._block(label, part.text, colour, self._wanted.text)
        if row.get("answer") is not None:
            lines += self._block("gold answer", str(row["answer"]), "green", None)
        if row.get("fault"):
            lines += self._block("fault", row["fault"], "magenta", self._wanted.text)
        print(*lines, "", sep="\n", flush=True)

    def _heading(self, step: int | None, row: Row) -> str:
        from moerl.analysis.search import grades_of

        grades = grades_of(row)
        place = f"{'' if step is None else f'step {step}  '}{row['problem_id']}"
        score = "reward" if "reward" in row else "correctness"
        figures = [f"{score} {row[score]:.3g}"] if row[score] is not None else []
        figures += [f"{name} {value:.3g}" for name, value in row.get("auxiliary", {}).items()]
        figures += [f"advantage {row['advantage']:+.2f}"] if row.get("advantage") is not None else []
        figures += [f"{key} {row[key]:,}" for key in ("turns", "tokens") if key in row]
        figures += [f"segments {row['segments']}"] if row.get("segments", 1) > 1 else []
        figures += [f"out of {row['limit']}"] if row.get("limit") else []
        verdict = self._styled(", ".join(grades), fg=_COLOURS[grades[0]], bold=True)
        return "  ".join([self._styled(_one_line(place), bold=True), verdict, *map(_one_line, figures)])

    def _block(self, label: str, text: str, colour: str, pattern: re.Pattern[str] | None) -> list[str]:
        lines = self._marked(text.strip("\n"), pattern).split("\n")
        return [f"  {self._styled(_one_line(label), fg=colour)}", *(f"    {line}" for line in lines)]

    def _marked(self, text: str, pattern: re.Pattern[str] | None) -> str:
        """The text, escaped, and on a terminal with the matches highlighted."""
        if not (pattern and self._has_colour):
            return _printable(text)
        cuts = [0, *(end for found in pattern.finditer(text) if found[0] for end in found.span()), len(text)]
        pieces = (_printable(text[start:end]) for start, end in itertools.pairwise(cuts))
        return "".join(self._styled(piece, reverse=True) if n % 2 else piece for n, piece in enumerate(pieces))

    def _styled(self, text: str, **style: Any) -> str:
        return typer.style(text, **style) if self._has_colour else text


def _printable(text: str) -> str:
    """The text with whatever a terminal would act on spelt out, as in `\\x1b`."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def _one_line(text: str) -> str:
    return _printable(text).replace("\n", "\\n")
