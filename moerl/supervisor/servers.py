"""Starting, restarting, checking and claiming vLLM servers.

The supervisor restarts a server of its own that has died or hung. One that the user started with `moerl serve` is
checked and claimed before a job samples from it.
"""

import asyncio
import json
import logging
import os
import time
import urllib.request
from collections.abc import Callable
from contextlib import AbstractContextManager
from http import HTTPStatus
from pathlib import Path
from typing import Any

from moerl import vllm_plugin
from moerl.config.resources import RolloutConfig
from moerl.config.schema import Recipe
from moerl.errors import InputError, RunError, SamplerError
from moerl.inference import vllm_command
from moerl.inference.vllm_http import Server
from moerl.models.carried import PREDICTION_KEYS
from moerl.models.quantised import CONFIG_KEY
from moerl.models.spec import ModelSpec
from moerl.runtime.background import on_loop
from moerl.runtime.job import SECRET_VARIABLE, Placement
from moerl.supervisor.failures import describe_exit
from moerl.supervisor.processes import Child, Children
from moerl.vllm_plugin.guard import CLAIM

log = logging.getLogger(__name__)

_ASK_EVERY_SECONDS = 1.0
_SHORTEST_SECRET = 16
_TIMEOUT_SECONDS = 30
_COSMETIC = {"_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache", "auto_map", *PREDICTION_KEYS}
"""Keys of a model's config.json in which a server may differ from the job."""


class ServerMonitor:
    """The monitor of one vLLM server: it starts the server, and restarts it when it dies or hangs.

    A restarted server has no weights. Whoever samples from it sees that, and sends them.
    """

    def __init__(self, server: Server, start: Callable[[], Child], config: RolloutConfig) -> None:
        self._server, self._start_process, self._config = server, start, config
        self._restarts, self.has_been_up = 0, False
        self._start()

    def poll(self, may_start: bool = True) -> None:
        """Check the server, and restart a dead one if `may_start`; call it often. Raises if no restart can help."""
        if self._child.process.poll() is None:
            self._check_health()
            return
        name, limit = self._server.name, self._config.max_restarts
        cause = describe_exit(self._child)
        if self._hung:
            cause = f"{name} gave no sign of life for rollout.hang_seconds={self._config.hang_seconds:g}."
        if not self.has_been_up:  # it would fail in the same way again
            raise RunError(cause)
        if self._restarts == limit:
            raise RunError(f"{cause}\nIt has used up rollout.max_restarts={limit}.")
        if may_start:
            self._restarts += 1
            log.warning(f"{cause}\nRestarting {name} ({self._restarts} of {limit}).")
            self._health.cancel()
            self._start()

    def _start(self) -> None:
        self._child = self._start_process()
        self._hung, self.is_starting = False, True
        self._child.will_restart = True
        self._ask_health()

    def _ask_health(self) -> None:
        self._health, self._asked_at = on_loop(self._server.holds_weights()), time.monotonic()

    def _check_health(self) -> None:
        now = time.monotonic()
        if self._health.done() and now > self._asked_at + _ASK_EVERY_SECONDS:
            if self._health.result() is not None:
                self.is_starting, self.has_been_up = False, True
                self._answered_at = now
            self._ask_health()
        if not self.is_starting and now > self._answered_at + self._config.hang_seconds:
            self._hung = True
            self._child.kill()


def monitor_server(
    children: Children,
    server: Server,
    spec: ModelSpec,
    recipe: Recipe,
    placement: Placement,
    gpus: tuple[int, ...],
    max_length: int,
    scratch: Path,
    environment: dict[str, str],
) -> ServerMonitor:
    """Start a vLLM server on `gpus` as one of the `children`, and return its monitor."""
    command = vllm_command.server_command(spec, recipe, placement, gpus, server.url, max_length)
    variables = environment | vllm_command.server_environment(spec, recipe, placement, gpus, scratch)

    def start() -> Child:
        children.start(server.name, command, variables | {SECRET_VARIABLE: server.secret}, is_server=True)
        return children[server.name]

    return ServerMonitor(server, start, recipe.rollout)


def secret_from_environment() -> str:
    """The secret that the user gives both to `moerl serve` and to the jobs that attach to it."""
    secret = os.environ.get(SECRET_VARIABLE, "")
    if len(secret) < _SHORTEST_SECRET or not (secret.isascii() and secret.isprintable() and secret == secret.strip()):
        raise InputError(
            f"`moerl serve` and a job with rollout.servers need the same {SECRET_VARIABLE}, of at least "
            f"{_SHORTEST_SECRET} ASCII characters. For example: export {SECRET_VARIABLE}=$(openssl rand -hex 16)"
        )
    return secret


def require_suitable_server(url: str, spec: ModelSpec, recipe: Recipe, placement: Placement, max_length: int) -> None:
    """Raise unless the user's server at `url` has the model and the settings that this job needs."""
    served, rollout = _settings_of(Server(url, url, secret_from_environment())), recipe.rollout
    ours, theirs = _essentials(json.loads((spec.folder / "config.json").read_text())), _essentials(served["model"])
    pairs = {f"a model with {key}": (theirs.get(key), ours.get(key)) for key in sorted(ours.keys() | theirs.keys())}
    wanted = {
        "dtype": placement.sampler_dtype,
        "logits_dtype": "float32",
        "max_length": max(max_length, served["max_length"]),
        "is_quantised": bool(rollout.quantization),
        "has_fp8_cache": rollout.kv_cache_dtype != "auto",
        "has_cache_scales": rollout.kv_cache_dtype == "fp8_per_token_head",
        "speculative_tokens": rollout.speculative_tokens,
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",
        "returns_routes": bool(spec.arch.experts),
        "returns_kept_sets": bool(rollout.most_kept),
    }
    if rollout.stop:  # a server without a tokenizer refuses them
        wanted["takes_stop_texts"] = True
    if placement.device == "cpu" or rollout.transport == "files":
        wanted["transport"] = vllm_plugin.TRANSFER_BACKEND
    pairs |= {name: (served.get(name), needed) for name, needed in wanted.items()}
    for name, (found, needed) in pairs.items():
        if found != needed:
            raise InputError(
                f"rollout.servers: {url} has {name}={found}, but this job needs {needed}. Start it with "
                "`moerl serve` and the job's recipe."
            )


def claim_server(url: str) -> AbstractContextManager[Any]:
    """Reserve the user's server until the returned context ends. Two jobs would sample from each other's weights."""
    request = urllib.request.Request(url + CLAIM, b"", {"Authorization": f"Bearer {secret_from_environment()}"})
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        return direct.open(request, timeout=_TIMEOUT_SECONDS)
    except OSError as error:
        if getattr(error, "code", None) != HTTPStatus.CONFLICT:
            raise InputError(f"rollout.servers: {url} could not be claimed: {error}.") from None
        raise InputError(
            f"rollout.servers: another job is using {url}. Wait for it to end, or start another server."
        ) from None


def _essentials(config: dict[str, Any]) -> dict[str, Any]:
    """The settings of a config.json that a server must share. It is sent plain weights, however they are stored."""
    inner = {f"text_config.{key}": value for key, value in (config.get("text_config") or {}).items()}
    ignored = {*_COSMETIC, CONFIG_KEY, "text_config"}
    return {key: value for key, value in (config | inner).items() if key.removeprefix("text_config.") not in ignored}


def _settings_of(server: Server) -> dict[str, Any]:
    asking = server.request("POST", "/collective_rpc", {"method": "moerl_settings"})
    try:
        return on_loop(asyncio.wait_for(asking, _TIMEOUT_SECONDS)).result()["results"][0]
    except TimeoutError:
        raise InputError(f"rollout.servers: {server.url} did not answer in {_TIMEOUT_SECONDS} seconds.") from None
    except SamplerError as error:
        raise InputError(
            f"rollout.servers: {error}\nIt must be a `moerl serve` that has said it is ready, with the same "
            f"{SECRET_VARIABLE}."
        ) from None
