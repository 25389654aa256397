"""Talking to a vLLM server."""

import asyncio
from typing import Any

import aiohttp

from moerl.errors import PeerLostError, SamplerError

GENERATE = "/inference/v1/generate"
_START_UP_SECONDS = 1800
_CONNECTIONS = 512


def open_session(url: str) -> aiohttp.ClientSession:
    # No time limit: a response queues behind the whole step's. No keep-alive: the server drops idle connections.
    connector = aiohttp.TCPConnector(limit=_CONNECTIONS, force_close=True)
    return aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout())


async def wait_until_healthy(session: aiohttp.ClientSession) -> None:
    try:
        async with asyncio.timeout(_START_UP_SECONDS):
            while not await _is_healthy(session):
                await asyncio.sleep(0.25)
    except TimeoutError:
        raise SamplerError(f"vLLM did not come up within {_START_UP_SECONDS} seconds.") from None


async def _is_healthy(session: aiohttp.ClientSession) -> bool:
    try:
        async with session.get("/health") as response:
            return response.ok
    except aiohttp.ClientConnectionError:
        return False


async def post(session: aiohttp.ClientSession, route: str, body: dict[str, Any] | None = None) -> Any:
    try:
        async with session.post(route, json=body) as response:
            if not response.ok:
                raise SamplerError(f"vLLM answered {route} with status {response.status}: {await response.text()}")
            return await response.json()
    except aiohttp.ClientError as error:
        raise PeerLostError(f"Lost the connection to vLLM during {route}: {error}") from None
