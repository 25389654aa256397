"""Access control for a vLLM server, whose own API key leaves the weight, pause and RPC routes open."""

import hmac
import os
from http import HTTPStatus
from typing import Any

from moerl.runtime.job import SECRET_VARIABLE

CLAIM = "/moerl/claim"


class Guard:
    """ASGI middleware that asks for the run's secret, and lets one job at a time claim the server."""

    def __init__(self, app: Any) -> None:
        self._app, self._expected = app, f"Bearer {os.environ[SECRET_VARIABLE]}".encode()
        self._is_claimed = False

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        offered = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or scope["path"] == "/health" or hmac.compare_digest(offered, self._expected):
            if scope.get("path") == CLAIM:
                await self._claim(receive, send)
            else:
                await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401, "headers": [(b"www-authenticate", b"Bearer")]})
            await send({"type": "http.response.body", "body": b"This route needs the run's secret."})

    async def _claim(self, receive: Any, send: Any) -> None:
        """Grant the claim unless it is held. It lasts as long as its connection, so a killed job leaves none."""
        if self._is_claimed:
            await send({"type": "http.response.start", "status": HTTPStatus.CONFLICT.value})
            await send({"type": "http.response.body"})
            return
        self._is_claimed = True
        try:
            await send({"type": "http.response.start", "status": HTTPStatus.OK.value})
            while (await receive())["type"] != "http.disconnect":
                pass
        finally:
            self._is_claimed = False
