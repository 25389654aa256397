"""The HTTP requests that moerl makes to vLLM servers."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec
import numpy as np

from moerl.errors import PeerLostError, SamplerError

log = logging.getLogger(__name__)

GENERATE = "/inference/v1/generate"
START_UP_SECONDS = 1800
POLL_SECONDS = 0.25
_DYING_SECONDS = 1.0


@dataclass(frozen=True)
class Server:
    """One vLLM server's name, address and secret, with the requests that it answers."""

    name: str
    url: str
    secret: str = field(repr=False)

    async def post(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """POST to `route`. Raises `PeerLostError` if the server has died, and `SamplerError` if it only refuses."""
        async with self.unless_lost():
            return await self.request("POST", route, body)

    async def ask_workers(self, method: str) -> list[Any]:
        """Call `method` on each of the server's workers, and return their results."""
        return (await self.post("/collective_rpc", {"method": method}))["results"]

    async def holds_weights(self) -> bool | None:
        """Whether the server holds weights from the trainer, or None if it does not answer.

        The engine's own loop replies, so this waits for as long as that loop is stuck.
        """
        with suppress(SamplerError):
            return (await self.request("GET", "/weight_info"))["weight_version"].isdigit()
        return None

    async def wait_until_up(self) -> None:
        try:
            async with asyncio.timeout(START_UP_SECONDS):
                while not await self._is_healthy():
                    await asyncio.sleep(POLL_SECONDS)
        except TimeoutError:
            raise SamplerError(f"{self.name} did not come up within {START_UP_SECONDS} seconds.") from None

    @asynccontextmanager
    async def unless_lost(self) -> AsyncIterator[None]:
        """Turn a `SamplerError` into a `PeerLostError` if the server has died.

        A dying server's last answers are errors of many kinds. Its health a moment later tells them from a refusal.
        """
        try:
            yield
        except SamplerError as error:
            await asyncio.sleep(_DYING_SECONDS)
            if await self._is_healthy():
                raise
            raise PeerLostError(str(error)) from None

    async def request(self, method: str, route: str, body: dict[str, Any] | None = None, form: Any = Any) -> Any:
        """Make one request, and return its JSON answer as a `form`, or None if that is empty.

        No answer, an error status or an answer of another form raises `SamplerError`.
        """
        # No time limit: a response may queue behind a whole step's. No keep-alive: the server drops idle connections.
        options: dict[str, Any] = {"timeout": aiohttp.ClientTimeout(), "json": body, "read_bufsize": 2**20}
        headers = {"Authorization": f"Bearer {self.secret}", "Connection": "close"}
        try:
            async with aiohttp.request(method, self.url + route, headers=headers, **options) as response:
                if not response.ok:
                    text = await response.text()
                    raise SamplerError(f"{self.name} answered {route} with status {response.status}: {text}")
                answer = await _read(response)
                with self.reading(route):
                    return msgspec.json.decode(answer, type=form) if answer or form is not Any else None
        except aiohttp.ClientError as error:
            raise SamplerError(f"{self.name} did not answer {route}: {error}") from None

    @contextmanager
    def reading(self, route: str) -> Iterator[None]:
        """Turn a failure to parse an answer to `route` into a `SamplerError`."""
        try:
            yield
        except msgspec.DecodeError as error:
            raise SamplerError(f"{self.name} answered {route} in a form that moerl cannot read: {error}") from None

    async def _is_healthy(self) -> bool:
        with suppress(SamplerError):
            await self.request("GET", "/health")
            return True
        return False


async def _read(response: aiohttp.ClientResponse) -> bytes | memoryview:
    """A response's body. It may be hundreds of MiB, which aiohttp's own `read` would hold twice."""
    if response.content_length is None or "Content-Encoding" in response.headers:
        return await response.read()
    body, size = np.empty(response.content_length, np.uint8).data, 0  # NumPy asks for huge pages, which fill faster
    async for chunk, _ in response.content.iter_chunks():
        body[size : size + len(chunk)] = chunk
        size += len(chunk)
    return body[:size]


async def on_each[T](servers: list[Server], work: Callable[[Server], Awaitable[T]]) -> dict[Server, T]:
    """Run `work` on all `servers` at once, and return the results of those that did not die meanwhile."""
    results: dict[Server, T] = {}
    for server, result in zip(servers, await asyncio.gather(*map(work, servers), return_exceptions=True), strict=True):
        if isinstance(result, PeerLostError):
            log.warning(f"Going on without {server.name} for now. {result}")
        elif isinstance(result, BaseException):
            raise result
        else:
            results[server] = result
    return results
