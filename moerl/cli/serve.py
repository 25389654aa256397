"""`moerl serve`: run one vLLM server that outlives the jobs which attach to it.

It runs until it is stopped, and has no weights until a job sends them. inference/vllm_command.py builds its command
line, and supervisor/servers.py starts and restarts it.
"""

from __future__ import annotations

import logging
import socket
import time
from typing import TYPE_CHECKING, Annotated

import typer

from moerl import vllm_plugin
from moerl.cli.common import Overrides, RecipeName
from moerl.config.loading import load_recipe
from moerl.config.schema import Recipe
from moerl.errors import InputError
from moerl.runs.files import scratch_folder
from moerl.runtime.job import Layout, Placement
from moerl.runtime.vendors import require_extra

if TYPE_CHECKING:
    from moerl.models.spec import ModelSpec
    from moerl.planning.plan import Machine

log = logging.getLogger(__name__)


def serve(
    recipe: RecipeName,
    overrides: Overrides = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 8000,
) -> None:
    """Run a vLLM server that jobs attach to with rollout.servers."""
    resolved = load_recipe(recipe, overrides or [])
    from moerl.inference.vllm_command import require_servable
    from moerl.inference.vllm_http import Server
    from moerl.models import sources
    from moerl.models.spec import ModelSpec
    from moerl.planning.placement import require_valid_rollout_tp
    from moerl.planning.plan import Machine
    from moerl.runtime import machine
    from moerl.supervisor import processes
    from moerl.supervisor.cluster import POLL_SECONDS
    from moerl.supervisor.servers import monitor_server, secret_from_environment

    machine.require_usable_machine()
    machine.require_compute_mode(range(resolved.cluster.rollout_tensor))
    if resolved.rollout.engine != "vllm":
        raise InputError("`moerl serve` starts vLLM, so it needs rollout.engine=vllm.")
    require_extra("vllm", "use rollout.engine=transformers without a server")

    address = processes.resolve_host(host)
    server = Server("vllm", f"http://{address}:{port}", secret_from_environment())
    environment = processes.interface_variables(address)
    try:
        socket.create_server((address, port)).close()
    except OSError as error:
        raise InputError(f"Cannot listen on {address}:{port}: {error.strerror}. Choose another --port.") from None

    with scratch_folder() as scratch, processes.Children(scratch) as children:
        spec = ModelSpec.read(sources.locate_description(resolved.model.path, scratch).folder)
        spec.require_usable_by(resolved)
        require_valid_rollout_tp(spec.arch, resolved.cluster.rollout_tensor)
        placement = _place(resolved, spec, Machine.here())
        # The longest sequence that this recipe could train on, whatever its data, and what an evaluation adds to that.
        added = max(0, resolved.eval_protocol().max_new_tokens - resolved.rollout.max_new_tokens)
        max_length = min(resolved.train.max_tokens_per_microbatch + 1 + added, spec.arch.max_positions)
        require_servable(spec.arch, resolved, placement, max_length)
        vllm_plugin.advertise(scratch)
        processes.announce_ignored(processes.harmful_variables())
        (gpus,) = placement.servers
        monitor = monitor_server(children, server, spec, resolved, placement, gpus, max_length, scratch, environment)
        log.info(f"Starting vLLM. Its log is {children[server.name].log}.")
        while True:
            was_up = monitor.has_been_up
            monitor.poll()
            if monitor.has_been_up and not was_up:
                log.info(f"Ready. Train with 'rollout.servers=[{server.url}]'.")
            time.sleep(POLL_SECONDS)


def _place(recipe: Recipe, spec: ModelSpec, machine: Machine) -> Placement:
    """The placement of one server that has its GPUs to itself."""
    from moerl.inference.kv_cache import sampler_paging
    from moerl.planning import memory
    from moerl.planning.placement import default_concurrency

    gpus, tensor, dtype = machine.gpus, recipe.cluster.rollout_tensor, recipe.model.dtype
    if 0 < gpus < tensor:
        raise InputError(f"cluster.rollout_tensor is {tensor}, but the visible GPUs number {gpus}.")
    if dtype == "auto":
        dtype = "bfloat16" if gpus else "float32"
    placement = Placement(
        device="cuda" if gpus else "cpu",
        dtype=dtype,
        sampler_dtype=dtype if recipe.rollout.dtype == "auto" else recipe.rollout.dtype,
        layout=Layout(),
        sampler_shares_device=False,
        servers=(tuple(range(tensor)),),
        concurrency=default_concurrency(recipe),
        gpus_per_node=tensor,
    )
    if not gpus:
        return placement
    share = memory.vllm_share(machine.gpu_bytes, memory.receiving_bytes(spec, recipe, placement))
    concurrency, paging = placement.concurrency, sampler_paging(spec.arch, recipe, placement, max_length=1)
    if recipe.rollout.max_concurrent == "auto":  # vLLM refuses more sequences than it has room for the states of
        left = share * machine.gpu_bytes - memory.sampler_weight_bytes(spec, recipe, placement) - memory.VLLM_WORKSPACE
        cache = recipe.rollout.kv_cache_gib * memory.GIB if recipe.rollout.kv_cache_gib else left
        concurrency = max(recipe.min_concurrency, min(concurrency, paging.shortest_in(cache)))
    return placement.model_copy(update={"vllm_share": share, "concurrency": concurrency})
