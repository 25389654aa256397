"""Which server gets each request, and what becomes of a request whose server is lost."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from moerl.errors import PeerLostError, SamplerError
from moerl.rollout.engine import Home
from moerl.rollout.vllm_http import POLL_SECONDS, START_UP_SECONDS, Server

log = logging.getLogger(__name__)

_ATTEMPTS = 32


class Dispatcher:
    """First come, first served. A request is never given up for its length or its age."""

    def __init__(self, servers: list[Server], capacity: int) -> None:
        """`capacity` is in responses. What is beyond it waits here, for whichever server has room first."""
        self._capacity, self._load = capacity, dict.fromkeys(servers, 0)
        self._lost: dict[Server, asyncio.Task[None]] = {}
        self._empty: set[Server] = set()
        self._first_in_line, self._changed = asyncio.Lock(), asyncio.Event()
        self._idle: tuple[float, float | None] = 0.0, time.monotonic()

    @property
    def needs_weights(self) -> bool:
        """Whether a lost server is back, and empty."""
        return bool(self._empty)

    @property
    def idle_seconds(self) -> float:
        """For how long, in all, no server has had a request."""
        total, since = self._idle
        return total + (0 if since is None else time.monotonic() - since)

    async def run[T](self, request: Callable[[Server], Awaitable[T]], responses: int, home: Home) -> T:
        for _ in range(_ATTEMPTS):
            server = await self._choose(home)
            self._add_load(server, responses)
            try:
                return await request(server)
            except PeerLostError as error:
                cause = error
                if server not in self._lost:
                    log.warning(f"Lost {server.name}. Its unfinished groups will be sampled again.")
                    self._lost[server] = asyncio.create_task(self._await_return(server))
            finally:
                self._add_load(server, -responses)
        raise SamplerError(f"One request lost its server {_ATTEMPTS} times. The last: {cause}")

    async def _choose(self, home: Home) -> Server:
        async with self._first_in_line:
            while True:
                usable = [server for server in self._load if server not in self._lost]
                candidates = [server for server in usable if server.name == home.server] or usable
                if candidates and self._load[server := min(candidates, key=self._load.__getitem__)] < self._capacity:
                    home.server = server.name
                    return server
                self._changed.clear()
                try:
                    await asyncio.wait_for(self._changed.wait(), None if usable else START_UP_SECONDS)
                except TimeoutError:
                    raise SamplerError(f"No server came back within {START_UP_SECONDS} seconds.") from None

    def _add_load(self, server: Server, responses: int) -> None:
        self._load[server] += responses
        self._idle = self.idle_seconds, None if any(self._load.values()) else time.monotonic()
        self._changed.set()

    async def _await_return(self, server: Server) -> None:
        while not (holds_weights := await server.holds_weights()):
            (self._empty.discard if holds_weights is None else self._empty.add)(server)
            await asyncio.sleep(POLL_SECONDS)
        self._empty.discard(server)
        del self._lost[server]
        log.info(f"{server.name} has its weights, and samples again.")
        self._changed.set()
