"""Checking and claiming a server that the user started, before a job samples from it."""

import asyncio
import json
import os
import urllib.request
from contextlib import AbstractContextManager
from http import HTTPStatus
from typing import Any

from moerl import vllm_plugin
from moerl.config.job import SECRET_VARIABLE, Placement
from moerl.config.schema import Recipe
from moerl.errors import InputError, SamplerError
from moerl.models.spec import PREDICTION_KEYS, ModelSpec
from moerl.rollout.background import on_loop
from moerl.rollout.vllm_http import Server
from moerl.vllm_plugin.guard import CLAIM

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


def require_suitable(url: str, spec: ModelSpec, recipe: Recipe, placement: Placement, max_length: int) -> None:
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


def claim(url: str) -> AbstractContextManager[Any]:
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
