"""The `moerl` command. Heavy imports happen inside each command, so help and recipe errors are quick."""

from typing import Annotated

import typer

from moerl import __version__
from moerl.cli.audit import audit
from moerl.cli.branch import branch
from moerl.cli.convert import convert
from moerl.cli.doctor import doctor, report
from moerl.cli.evaluate import compare, evaluate
from moerl.cli.launch import launch
from moerl.cli.plan import plan
from moerl.cli.score import score
from moerl.cli.serve import serve
from moerl.cli.train import sft, train
from moerl.cli.verify import verify
from moerl.runtime.reporting import user_facing

app = typer.Typer(
    help="Reinforcement-learning post-training of mixture-of-experts language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    train,
    launch,
    serve,
    sft,
    plan,
    audit,
    score,
    verify,
    evaluate,
    compare,
    doctor,
    branch,
    report,
    convert,
):
    app.command("eval" if command is evaluate else None)(command)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"moerl {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass  # the option's callback does the work


def main() -> None:
    with user_facing():
        app(prog_name="moerl")
