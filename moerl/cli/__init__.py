"""The `moerl` command. Heavy imports happen inside each command, so help and recipe errors are quick."""

import typer

from moerl.cli.audit import audit
from moerl.cli.common import user_facing
from moerl.cli.convert import convert
from moerl.cli.doctor import branch, doctor
from moerl.cli.evaluate import compare, evaluate
from moerl.cli.launch import launch
from moerl.cli.plan import plan
from moerl.cli.report import report
from moerl.cli.score import score
from moerl.cli.serve import serve
from moerl.cli.train import sft, train
from moerl.cli.verify import verify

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


def main() -> None:
    with user_facing():
        app(prog_name="moerl")
