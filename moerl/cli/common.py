"""What all commands share: their arguments, messages and exit statuses."""

import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from moerl.errors import MoerlError
from moerl.runs.reports import logging_to

RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file, or the name of a shipped recipe.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Changes to the recipe, such as train.steps=10.")
]


@contextmanager
def user_facing() -> Iterator[None]:
    for stop in (signal.SIGTERM, signal.SIGHUP):  # unwind, so that children are stopped and scratch files removed
        if signal.getsignal(stop) != signal.SIG_IGN:  # as under nohup
            signal.signal(stop, lambda number, frame: sys.exit(128 + number))
    try:
        with logging_to(logging.StreamHandler()):
            yield
    except MoerlError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
