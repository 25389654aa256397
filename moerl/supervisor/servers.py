"""Restarting a sampling server that has died or hung."""

import asyncio
import json
import logging
import os
import time
import urllib.request
from collections.abc import Callable
from contextlib import AbstractContextManager
from http import HTTPStatus
from typing import Any

from moerl import vllm_plugin
from moerl.config.resources import RolloutConfig
from moerl.config.schema import Recipe
from moerl.errors import InputError, RunError, SamplerError
from moerl.inference.vllm_http import Server
from moerl.models.spec import PREDICTION_KEYS, ModelSpec
from moerl.runtime.background import on_loop
from moerl.runtime.job import SECRET_VARIABLE, Placement
from moerl.supervisor.failures import ending_of
from moerl.supervisor.processes import Child
from moerl.vllm_plugin.guard import CLAIM

log = logging.getLogger(__name__)

_ASK_EVERY_SECONDS = 1.0


class ServerMonitor:
    """It brings a server back empty. Whoever samples from it sees that, and sends the weights."""

    def __init__(self, server: Server, start: Callable[[], Child], config: RolloutConfig) -> None:
        self._server, self._start_process, self._config = server, start, config
        self._restarts, self.has_been_up = 0, False
        self._start()

    @property
    def is_starting(self) -> bool:
        return not self._is_up

    def tend(self, may_start: bool = True) -> None:
        """Call it often. Raises once the server is beyond saving."""
        if self._child.process.poll() is None:
            self._check_health()
            return
        name, limit = self._server.name, self._config.max_restarts
        cause = ending_of(self._child)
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
        self._child, self._hung, self._is_up = self._start_process(), False, False
        self._child.will_restart = True
        self._ask()

    def _ask(self) -> None:
        self._health, self._asked_at = on_loop(self._server.holds_weights()), time.monotonic()

    def _check_health(self) -> None:
        now = time.monotonic()
        if self._health.done() and now > self._asked_at + _ASK_EVERY_SECONDS:
            if self._health.result() is not None:
                self._is_up = self.has_been_up = True
                self._last_sign = now
            self._ask()
        if self._is_up and now > self._last_sign + self._config.hang_seconds:
            self._hung = True
            self._child.kill()


# FOLD: Checking and claiming a server that the user started, before a job samples from it.
_SHORTEST_SECRET = 16
_PATIENCE_SECONDS = 30
_COSMETIC = {"_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache", "auto_map", *PREDICTION_KEYS}


def users_secret() -> str:
    secret = os.environ.get(SECRET_VARIABLE, "")
    if len(secret) < _SHORTEST_SECRET or not (secret.isascii() and secret.isprintable() and secret == secret.strip()):
        raise InputError(
            f"`moerl serve` and a job with rollout.servers need the same {SECRET_VARIABLE}, of at least "
            f"{_SHORTEST_SECRET} ASCII characters. For example: export {SECRET_VARIABLE}=$(openssl rand -hex 16)"
        )
    return secret


def require_suitable_server(url: str, spec: ModelSpec, recipe: Recipe, placement: Placement, max_length: int) -> None:
    has, rollout = _settings_of(Server(url, url, users_secret())), recipe.rollout
    config = json.loads((spec.folder / "config.json").read_text())
    keys = sorted((config.keys() | has["model"].keys()) - _COSMETIC)
    pairs = {f"a model with {key}": (has["model"].get(key), config.get(key)) for key in keys}
    wanted = {
        "dtype": placement.sampler_dtype,
        "logits_dtype": "float32",
        "max_length": max(max_length, has["max_length"]),
        "is_quantised": bool(rollout.quantization),
        "has_fp8_cache": rollout.kv_cache_dtype == "fp8",
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",
        "returns_routes": bool(spec.arch.experts),
    }
    if placement.device == "cpu" or rollout.transport == "files":
        wanted["transport"] = vllm_plugin.TRANSFER_BACKEND
    for name, (found, needed) in (pairs | {name: (has.get(name), own) for name, own in wanted.items()}).items():
        if found != needed:
            raise InputError(
                f"rollout.servers: {url} has {name}={found}, but this job needs {needed}. Start it with "
                "`moerl serve` and the job's recipe."
            )


def claim_server(url: str) -> AbstractContextManager[Any]:
    """Two jobs would each sample from the other's weights."""
    request = urllib.request.Request(url + CLAIM, b"", {"Authorization": f"Bearer {users_secret()}"})
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        return direct.open(request, timeout=_PATIENCE_SECONDS)
    except OSError as error:
        if getattr(error, "code", None) != HTTPStatus.CONFLICT:
            raise InputError(f"rollout.servers: {url} could not be claimed: {error}.") from None
        raise InputError(
            f"rollout.servers: another job is using {url}. Wait for it to end, or start another server."
        ) from None


def _settings_of(server: Server) -> dict[str, Any]:
    asking = server.request("POST", "/collective_rpc", {"method": "moerl_settings"})
    try:
        return on_loop(asyncio.wait_for(asking, _PATIENCE_SECONDS)).result()["results"][0]
    except TimeoutError:
        raise InputError(f"rollout.servers: {server.url} did not answer in {_PATIENCE_SECONDS} seconds.") from None
    except SamplerError as error:
        raise InputError(
            f"rollout.servers: {error}\nIt must be a `moerl serve` that has said it is ready, with the same "
            f"{SECRET_VARIABLE}."
        ) from None
