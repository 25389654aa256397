"""The built-in agents' client of the gateway."""

from contextlib import AbstractAsyncContextManager
from typing import Any

import aiohttp

from moerl.config.redaction import redact_known
from moerl.config.task import EnvironmentConfig
from moerl.environments.agent import LIMIT_CODE, EpisodeHandle
from moerl.errors import RunError

_TOKEN_CHARACTERS = 256  # more than any token has


class Chat(AbstractAsyncContextManager["Chat"]):
    """An episode's conversation, which only grows."""

    def __init__(self, episode: EpisodeHandle, config: EnvironmentConfig, **options: Any) -> None:
        """`options` go into each request."""
        self._url, self._config, self._messages = f"{episode.base_url}/chat/completions", config, [*episode.messages]
        self._request = {"model": episode.model, "messages": self._messages, **options}
        headers = {"Authorization": f"Bearer {episode.api_key}"}
        self._session = aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout())

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def reply(self) -> dict[str, Any] | None:
        """The model's next reply, as OpenAI's `choice`. None if one of the episode's limits refused it or cut it."""
        async with self._session.post(self._url, json=self._request) as response:
            answer = await response.json()
        if error := answer.get("error"):
            if error["code"] == LIMIT_CODE:
                return None
            raise RunError(error["message"])
        (choice,) = answer["choices"]
        self._messages.append(choice["message"])
        return None if choice["finish_reason"] == "length" else choice

    def add_output(self, output: str, **fields: str) -> None:
        """Add what the model reads next. The gateway cuts it to `max_output_tokens`, so no more than that is sent."""
        output = redact_known(output)  # tools often pass an exception's text on to the model
        most = (self._config.max_output_tokens + 1) * _TOKEN_CHARACTERS
        self._messages.append({"role": self._config.role, "content": output[:most], **fields})
