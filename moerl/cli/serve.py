from typing import Annotated

import typer

from moerl.cli.common import Overrides, RecipeName
from moerl.config.loading import load_recipe


def serve(
    recipe: RecipeName,
    overrides: Overrides = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 8000,
) -> None:
    """Run a vLLM server that jobs attach to with rollout.servers."""
    resolved = load_recipe(recipe, overrides or [])
    from moerl import machine
    from moerl.launch.serve import serve

    machine.require_usable_machine()
    machine.require_compute_mode(range(resolved.cluster.rollout_tensor))
    serve(resolved, host, port)
