"""The client of a running vLLM server."""

import asyncio
import base64
import io
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
from torch import Tensor

from moerl.errors import SamplerError
from moerl.fingerprints import Fingerprints
from moerl.models.architecture import Architecture
from moerl.models.hf_folder import save_tensors
from moerl.rollout.engine import Completion, Engine, Prompt, Sampling
from moerl.rollout.vllm_http import GENERATE, open_session, post, wait_until_healthy


class VllmEngine(Engine):
    def __init__(self, url: str, arch: Architecture, sleeps: bool = False) -> None:
        """If it `sleeps` at times, loading weights wakes it."""
        self._url, self._arch, self._sleeps = url, arch, sleeps

    def wait_until_ready(self) -> None:
        """Call once for each server, before anything else."""
        asyncio.run(self._wait_until_ready())

    def stream(self, prompts: list[Prompt], sampling: Sampling) -> Iterator[tuple[int, list[Completion]]]:
        """The event loop rests while the caller has a group, but the server goes on."""
        finished: asyncio.Queue[Any] = asyncio.Queue()
        with asyncio.Runner() as runner:
            loop = runner.get_loop()
            requests = loop.create_task(self._generate(prompts, sampling, finished))
            for _ in prompts:
                if isinstance(result := loop.run_until_complete(finished.get()), Exception):
                    raise result
                yield result
            loop.run_until_complete(requests)

    def load_weights(self, chunks: Iterable[dict[str, Tensor]], version: int) -> None:
        asyncio.run(self._load_weights(chunks, version))

    def sleep(self) -> None:
        """Give up the card. The weights are dropped, not kept, so waking cannot bring old ones back."""
        asyncio.run(self._sleep())

    def fingerprints(self) -> Fingerprints:
        return asyncio.run(self._fingerprints())

    async def _wait_until_ready(self) -> None:
        async with open_session(self._url) as session:
            await wait_until_healthy(session)
            await post(session, "/init_weight_transfer_engine", {"init_info": {}})

    async def _sleep(self) -> None:
        async with open_session(self._url) as session:
            await wait_until_healthy(session)
            await post(session, "/sleep?level=2&mode=wait")

    async def _generate(self, prompts: list[Prompt], sampling: Sampling, finished: asyncio.Queue[Any]) -> None:
        """Puts each index and group in `finished`, or else the first error."""
        parameters = {
            "n": sampling.count,
            "temperature": sampling.temperature,
            "logprobs": 0,
            # Otherwise vLLM adds stop tokens of its own finding.
            "ignore_eos": True,
            "stop_token_ids": sampling.stop_ids,
        }

        async def generate_group(session: aiohttp.ClientSession, index: int, prompt: Prompt) -> None:
            own = {"seed": prompt.seed, "max_tokens": prompt.max_new_tokens or sampling.max_new_tokens}
            answer = await post(session, GENERATE, {"token_ids": prompt.ids, "sampling_params": parameters | own})
            choices = sorted(answer["choices"], key=lambda choice: choice["index"])
            finished.put_nowait((index, [_completion(choice, self._arch) for choice in choices]))

        try:
            async with open_session(self._url) as session, asyncio.TaskGroup() as requests:
                for index, prompt in enumerate(prompts):
                    requests.create_task(generate_group(session, index, prompt))
        except ExceptionGroup as errors:
            finished.put_nowait(errors.exceptions[0])

    async def _fingerprints(self) -> Fingerprints:
        async with open_session(self._url) as session:
            (only_worker,) = (await post(session, "/collective_rpc", {"method": "moerl_fingerprints"}))["results"]
            return only_worker

    async def _load_weights(self, chunks: Iterable[dict[str, Tensor]], version: int) -> None:
        """After an error the server stays paused, so half-replaced weights are never sampled from."""
        async with open_session(self._url) as session:
            if self._sleeps:  # the cache's room is free for the chunks until the end
                await post(session, "/wake_up?tags=weights")
            # Only the pause clears the prefix cache; an update does not.
            await post(session, "/pause?mode=wait&clear_cache=true")
            await post(session, "/start_weight_update")
            with tempfile.TemporaryDirectory(prefix="moerl-sync-") as folder:
                path = Path(folder) / "chunk.safetensors"
                for chunk in chunks:
                    save_tensors(chunk, path)
                    await post(session, "/update_weights", {"update_info": {"path": str(path)}})
                    path.unlink()  # never rewritten in place: the server may still have it mapped
            await post(session, "/finish_weight_update", {"weight_version": str(version)})
            if self._sleeps:
                await post(session, "/wake_up")
            await post(session, "/resume")


def _completion(choice: dict[str, Any], arch: Architecture) -> Completion:
    if choice["finish_reason"] not in ("stop", "length"):  # an aborted request also has status 200
        raise SamplerError(f"vLLM cut a response short, with finish_reason '{choice['finish_reason']}'.")
    if arch.experts and not choice.get("routed_experts"):
        raise SamplerError("vLLM returned no routed experts.")
    routes = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"]))) if arch.experts else None
    return Completion(
        ids=choice["token_ids"],
        logprobs=np.array([token["logprob"] for token in choice["logprobs"]["content"]], dtype=np.float32),
        routes=None if routes is None else routes[:, arch.dense_layers :],  # it has rows of zeros for those
        finish=choice["finish_reason"],
        policy_version=min(int(span["version"]) for span in choice["weight_versions"]),
    )
