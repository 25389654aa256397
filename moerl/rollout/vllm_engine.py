"""The client of a running vLLM server."""

import asyncio
import base64
import io
import tempfile
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
from torch import Tensor

from moerl.errors import PeerLostError, SamplerError
from moerl.fingerprints import Fingerprints
from moerl.models.hf_folder import save_tensors
from moerl.rollout.engine import Completion, Prompt, Sampling

_START_UP_SECONDS = 1800
_CONNECTIONS = 512


class VllmEngine:
    def __init__(self, url: str) -> None:
        self._url = url

    def wait_until_ready(self) -> None:
        """Call once for each server, before anything else."""
        asyncio.run(self._wait_until_ready())

    def generate(self, prompts: list[Prompt], sampling: Sampling) -> list[list[Completion]]:
        return asyncio.run(self._generate(prompts, sampling))

    def load_weights(self, chunks: Iterable[dict[str, Tensor]], version: int) -> None:
        asyncio.run(self._load_weights(chunks, version))

    def fingerprints(self) -> Fingerprints:
        return asyncio.run(self._fingerprints())

    @asynccontextmanager
    async def _session(self) -> AsyncIterator[aiohttp.ClientSession]:
        # No time limit: a response queues behind the whole step's. No keep-alive: the server drops idle connections.
        connector = aiohttp.TCPConnector(limit=_CONNECTIONS, force_close=True)
        async with aiohttp.ClientSession(self._url, connector=connector, timeout=aiohttp.ClientTimeout()) as session:
            yield session

    async def _wait_until_ready(self) -> None:
        async with self._session() as session:
            try:
                async with asyncio.timeout(_START_UP_SECONDS):
                    while not await _is_healthy(session):
                        await asyncio.sleep(0.25)
            except TimeoutError:
                raise SamplerError(f"vLLM did not come up within {_START_UP_SECONDS} seconds.") from None
            await _post(session, "/init_weight_transfer_engine", {"init_info": {}})

    async def _generate(self, prompts: list[Prompt], sampling: Sampling) -> list[list[Completion]]:
        parameters = {
            "n": sampling.count,
            "max_tokens": sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "logprobs": 0,
            # Otherwise vLLM adds stop tokens of its own finding.
            "ignore_eos": True,
            "stop_token_ids": sampling.stop_ids,
        }

        async def generate_group(session: aiohttp.ClientSession, prompt: Prompt) -> list[Completion]:
            body = {"token_ids": prompt.ids, "sampling_params": parameters | {"seed": prompt.seed}}
            choices = (await _post(session, "/inference/v1/generate", body))["choices"]
            return [_completion(choice) for choice in sorted(choices, key=lambda choice: choice["index"])]

        async with self._session() as session:
            return await asyncio.gather(*(generate_group(session, prompt) for prompt in prompts))

    async def _fingerprints(self) -> Fingerprints:
        async with self._session() as session:
            (only_worker,) = (await _post(session, "/collective_rpc", {"method": "moerl_fingerprints"}))["results"]
            return only_worker

    async def _load_weights(self, chunks: Iterable[dict[str, Tensor]], version: int) -> None:
        """After an error the server stays paused, so half-replaced weights are never sampled from."""
        async with self._session() as session:
            # Only the pause clears the prefix cache; an update does not.
            await _post(session, "/pause?mode=wait&clear_cache=true")
            await _post(session, "/start_weight_update")
            with tempfile.TemporaryDirectory(prefix="moerl-sync-") as folder:
                path = Path(folder) / "chunk.safetensors"
                for chunk in chunks:
                    save_tensors(chunk, path)
                    await _post(session, "/update_weights", {"update_info": {"path": str(path)}})
                    path.unlink()  # never rewritten in place: the server may still have it mapped
            await _post(session, "/finish_weight_update", {"weight_version": str(version)})
            await _post(session, "/resume")


async def _is_healthy(session: aiohttp.ClientSession) -> bool:
    try:
        async with session.get("/health") as response:
            return response.ok
    except aiohttp.ClientConnectionError:
        return False


async def _post(session: aiohttp.ClientSession, route: str, body: dict[str, Any] | None = None) -> Any:
    try:
        async with session.post(route, json=body) as response:
            if not response.ok:
                raise SamplerError(f"vLLM answered {route} with status {response.status}: {await response.text()}")
            return await response.json()
    except aiohttp.ClientError as error:
        raise PeerLostError(f"Lost the connection to vLLM during {route}: {error}") from None


def _completion(choice: dict[str, Any]) -> Completion:
    if choice["finish_reason"] not in ("stop", "length"):  # an aborted request also has status 200
        raise SamplerError(f"vLLM cut a response short, with finish_reason '{choice['finish_reason']}'.")
    if not choice.get("routed_experts"):
        raise SamplerError("vLLM returned no routed experts.")
    return Completion(
        ids=choice["token_ids"],
        logprobs=np.array([token["logprob"] for token in choice["logprobs"]["content"]], dtype=np.float32),
        routes=np.load(io.BytesIO(base64.b64decode(choice["routed_experts"]))),
        finish=choice["finish_reason"],
        policy_version=min(int(span["version"]) for span in choice["weight_versions"]),
    )
