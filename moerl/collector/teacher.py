"""The teacher of on-policy distillation, behind a vLLM server."""

import asyncio
from dataclasses import replace
from typing import Any

import numpy as np

from moerl.batch import TokenSequence
from moerl.errors import RunError, SamplerError
from moerl.inference.vllm_http import GENERATE, Server
from moerl.runtime.background import on_loop

_CONNECTIONS = 512


class Teacher:
    """The client that asks a teacher what it would have written at each of the student's tokens."""

    def __init__(self, server: Server, top_k: int, student_vocab: int, hang_seconds: float) -> None:
        self._server, self._top_k, self._student_vocab = server, top_k, student_vocab
        self._hang_seconds = hang_seconds
        self._connections = asyncio.Semaphore(_CONNECTIONS)

    def annotate(self, sequences: list[TokenSequence]) -> list[TokenSequence]:
        """The sequences with the teacher's top k tokens and their log-probs."""
        try:
            return on_loop(self._annotate(sequences)).result()
        except SamplerError as error:
            raise RunError(f"The teacher failed; see logs/teacher.log. {error}") from None

    async def _annotate(self, sequences: list[TokenSequence]) -> list[TokenSequence]:
        await self._server.wait_until_up()
        tasks = [asyncio.create_task(self._annotate_one(sequence)) for sequence in sequences]
        try:
            for next_done in asyncio.as_completed(tasks):  # any one may queue behind all the others
                await asyncio.wait_for(next_done, self._hang_seconds)
        except TimeoutError:
            raise SamplerError(f"It answered nothing for rollout.hang_seconds={self._hang_seconds:g}.") from None
        finally:
            for task in tasks:
                task.cancel()
        return [task.result() for task in tasks]

    async def _annotate_one(self, sequence: TokenSequence) -> TokenSequence:
        parameters = {
            "max_tokens": 1,  # the least that it accepts
            "prompt_logprobs": self._top_k,
            "prompt_logprob_start": len(sequence.prompt_ids) - 1,
            "skip_reading_prefix_cache": False,  # a group's prompt is computed once
        }
        body = {"token_ids": sequence.prompt_ids + sequence.response_ids, "sampling_params": parameters}
        async with self._connections:
            by_position = (await self._server.post(GENERATE, body))["prompt_logprobs"][1:]
        scored = np.flatnonzero(sequence.is_scored)
        # A padded vocabulary may hold tokens that the student lacks. Their places stay unused.
        ids = np.zeros((len(scored), self._top_k), np.int64)
        logprobs = np.full(ids.shape, -np.inf, np.float32)
        for row, position in enumerate(scored):
            for column, (token, logprob) in enumerate(self._likeliest(by_position[position])):
                ids[row, column], logprobs[row, column] = token, logprob
        return replace(sequence, teacher_ids=ids, teacher_logprobs=logprobs)

    def _likeliest(self, offered: dict[str, Any]) -> list[tuple[int, float]]:
        """The top k that the student's vocabulary has. vLLM adds the student's token to them."""
        ranked = sorted(((int(token), entry["logprob"]) for token, entry in offered.items()), key=lambda pair: -pair[1])
        return [pair for pair in ranked[: self._top_k] if pair[0] < self._student_vocab]
