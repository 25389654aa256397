"""`moerl convert`: turn a Hugging Face model into a Megatron checkpoint, or the reverse.

models/sources.py finds or downloads the model, and backend/checkpoints.py converts it.
"""

from pathlib import Path
from typing import Annotated

import typer

from moerl.errors import InputError
from moerl.runs import files


def convert(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A hub name, a Hugging Face folder, or a moerl Megatron checkpoint.")
    ],
    dest: Annotated[Path, typer.Argument(metavar="DEST", help="A new folder for the other format.")],
) -> None:
    """Convert between Hugging Face and Megatron checkpoints. The direction follows from SOURCE."""
    if dest.exists() and (not dest.is_dir() or any(dest.iterdir())):
        raise InputError(f"{dest} exists and is not an empty folder. Choose another destination.")
    files.require_writable(dest, "DEST")
    from moerl.models.sources import locate
    from moerl.models.spec import ModelSpec

    model = locate(source, with_weights=False)
    ModelSpec.read(model.folder)  # refuse an unsupported model before downloading its weights
    locate(source, with_weights=True, revision=model.revision)
    from moerl.backend import checkpoints  # last, because it imports Megatron

    typer.echo(f"Wrote a {checkpoints.convert(model.folder, dest.resolve())} checkpoint to {dest}.")
