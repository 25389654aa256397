"""The `moerl` command. Begin at a subcommand's module, whose docstring says where the rest of its work happens.

A command function's docstring is its `--help` text. Heavy imports are inside the functions, after the cheap checks, so
that help and a recipe's errors are quick.
"""

from typing import Annotated

import typer

from moerl import __version__
from moerl.cli import (
    audit,
    branch,
    convert,
    doctor,
    evaluate,
    from_verl,
    launch,
    plan,
    rollouts,
    score,
    serve,
    train,
    verify,
)
from moerl.runtime.reporting import user_facing

app = typer.Typer(
    help="Reinforcement-learning post-training of mixture-of-experts language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("train")(train.train)
app.command("launch")(launch.launch)
app.command("serve")(serve.serve)
app.command("sft")(train.sft)
app.command("plan")(plan.plan)
app.command("audit")(audit.audit)
app.command("score")(score.score)
app.command("verify")(verify.verify)
app.command("eval")(evaluate.evaluate)
app.command("compare")(evaluate.compare)
app.command("doctor")(doctor.doctor)
app.command("branch")(branch.branch)
app.command("report")(doctor.report)
app.command("rollouts")(rollouts.rollouts)
app.command("convert")(convert.convert)
app.command("from-verl", context_settings=from_verl.CONTEXT)(from_verl.from_verl)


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
    """Run the command line, and turn any of moerl's errors into a message and an exit status."""
    with user_facing():
        app(prog_name="moerl")
