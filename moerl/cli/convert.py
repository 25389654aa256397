"""`moerl convert`: turn a Hugging Face model into a Megatron checkpoint, or the reverse, or make an adapter.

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
    dest: Annotated[Path, typer.Argument(metavar="DEST", help="A new or empty folder for the other format.")],
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write a LoRA checkpoint's adapter for PEFT and vLLM, not merged weights.")
    ] = False,
) -> None:
    """Convert between Hugging Face and Megatron checkpoints. The direction follows from SOURCE."""
    if not files.is_vacant(dest):
        raise InputError(f"{dest} exists and is not an empty folder. Choose another destination.")
    files.require_writable(dest, "DEST")
    from moerl.models.checkpoint_folder import is_checkpoint
    from moerl.models.sources import locate
    from moerl.models.spec import ModelSpec

    model = locate(source, with_weights=False)
    ModelSpec.read(model.folder)  # refuse an unsupported model before downloading its weights
    if adapter and not is_checkpoint(model.folder):
        raise InputError(f"--adapter needs a LoRA run's checkpoint, such as RUN/checkpoints/step_000020, not {source}.")
    locate(source, with_weights=True, revision=model.revision)
    from moerl.backend import checkpoints  # last, because it imports Megatron

    if adapter:
        checkpoints.convert_to_adapter(model.folder, dest.resolve())
        typer.echo(f"Wrote an adapter to {dest}. Its README.md says how to load it.")
    else:
        typer.echo(f"Wrote a {checkpoints.convert(model.folder, dest.resolve())} checkpoint to {dest}.")
