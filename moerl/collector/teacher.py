"""The teacher of on-policy distillation, behind a vLLM server."""

import asyncio
from concurrent.futures import Future
from dataclasses import replace
from time import monotonic

import numpy as np

from moerl.batch import TokenSequence
from moerl.errors import RunError, SamplerError
from moerl.inference.vllm_http import GENERATE, Server
from moerl.inference.vllm_replies import Logprob, Scored
from moerl.runtime.background import on_loop

_CONNECTIONS = 512


class Teacher:
    """The client that asks a teacher what it would have written at each of the student's tokens."""

    def __init__(self, server: Server, top_k: int, student_vocab: int, hang_seconds: float) -> None:
        self._server, self._top_k, self._student_vocab = server, top_k, student_vocab
        self._hang_seconds, self._last_answer = hang_seconds, 0.0
        self._connections, self._starting, self._is_up = asyncio.Semaphore(_CONNECTIONS), asyncio.Lock(), False

    def submit(self, sequences: list[TokenSequence]) -> Future[list[TokenSequence]]:
        """Start adding the teacher's top k tokens and their log-probs to these. Cancelling ends the requests."""
        return on_loop(self._annotate(sequences))

    async def _annotate(self, sequences: list[TokenSequence]) -> list[TokenSequence]:
        try:
            async with self._starting:
                if not self._is_up:
                    await self._server.wait_until_up()
                    self._is_up = True
            return await self._unless_hung([asyncio.create_task(self._annotate_one(each)) for each in sequences])
        except SamplerError as error:
            raise RunError(f"The teacher failed; see logs/teacher.log. {error}") from None

    async def _unless_hung(self, tasks: list[asyncio.Task[TokenSequence]]) -> list[TokenSequence]:
        """The tasks' results. They may queue behind all other groups, so an answer to any of those is progress."""
        asked, results = monotonic(), asyncio.gather(*tasks)
        try:
            while not results.done():
                if (patience := max(asked, self._last_answer) + self._hang_seconds - monotonic()) <= 0:
                    raise SamplerError(f"It answered nothing for rollout.hang_seconds={self._hang_seconds:g}.")
                await asyncio.wait([results], timeout=patience)
            return results.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(results, return_exceptions=True)  # or asyncio would log the cancellation

    async def _annotate_one(self, sequence: TokenSequence) -> TokenSequence:
        parameters = {
            "max_tokens": 1,  # the least that it accepts
            "prompt_logprobs": self._top_k,
            "prompt_logprob_start": len(sequence.prompt_ids) - 1,
            "skip_reading_prefix_cache": False,  # a group's prompt is computed once
        }
        async with self._connections, self._server.unless_lost():
            body = {"token_ids": sequence.prompt_ids + sequence.response_ids, "sampling_params": parameters}
            by_position = (await self._server.request("POST", GENERATE, body, Scored)).prompt_logprobs[1:]
        self._last_answer = monotonic()
        scored = np.flatnonzero(sequence.is_scored)
        # A padded vocabulary may hold tokens that the student lacks. Their places stay unused.
        ids = np.zeros((len(scored), self._top_k), np.int64)
        logprobs = np.full(ids.shape, -np.inf, np.float32)
        for row, position in enumerate(scored):
            offered = by_position[position]
            likeliest = self._likeliest(offered)
            ids[row, : len(likeliest)] = likeliest
            logprobs[row, : len(likeliest)] = [offered[token].logprob for token in likeliest]
        return replace(sequence, teacher_ids=ids, teacher_logprobs=logprobs)

    def _likeliest(self, offered: dict[int, Logprob]) -> list[int]:
        """The top k that the student's vocabulary has. vLLM adds the student's token to them."""
        ranked = sorted(offered, key=lambda token: -offered[token].logprob)
        return [token for token in ranked[: self._top_k] if token < self._student_vocab]
