"""What all commands share: their arguments, messages and exit statuses."""

import errno
import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from moerl.errors import InputError, MoerlError, RunError, StoppedError
from moerl.runs import files
from moerl.runs.reports import logging_to

_UNUSABLE_PATH = (errno.EACCES, errno.EROFS, errno.ENAMETOOLONG, errno.ENOTDIR, errno.EISDIR, errno.ELOOP)

RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file, or the name of a shipped recipe.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Changes to the recipe, such as train.steps=10.")
]


def print_table(headings: list[str], rows: list[list[str]], grouped: bool = True) -> None:
    """If `grouped`, the first column shows only where it changes."""
    table = Table(*headings, box=box.SIMPLE_HEAD)
    for column in table.columns:
        column.overflow = "fold"
    for index, (first, *others) in enumerate(rows):
        is_repeat = grouped and index and first == rows[index - 1][0]
        table.add_row("" if is_repeat else first, *others, style="red" if "FAIL" in others else None)
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table)


@contextmanager
def user_facing() -> Iterator[None]:
    """Show moerl's messages, and turn its errors into one message and an exit status."""
    for stop in (signal.SIGTERM, signal.SIGHUP):  # unwind, so that children are stopped and scratch files removed
        if signal.getsignal(stop) != signal.SIG_IGN:  # as under nohup
            signal.signal(stop, lambda number, frame: sys.exit(128 + number))
    try:
        with logging_to(logging.StreamHandler()):
            yield
    except MoerlError as error:
        print(error if isinstance(error, StoppedError) else f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _UNUSABLE_PATH and error.filename:
            print(f"error: cannot use {error.filename}: {error.strerror}.", file=sys.stderr)
            sys.exit(InputError.exit_status)
        if lack := files.lack_of_room(error):
            print(f"error: {lack}", file=sys.stderr)
            sys.exit(RunError.exit_status)
        raise
