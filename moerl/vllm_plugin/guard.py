"""Middleware that asks for the run's secret. vLLM's own API key leaves the weight, pause and RPC routes open."""

import hmac
import os
from typing import Any

from moerl.config.job import SECRET_VARIABLE


class Guard:
    def __init__(self, app: Any) -> None:
        self._app, self._expected = app, f"Bearer {os.environ[SECRET_VARIABLE]}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        offered = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or scope["path"] == "/health" or hmac.compare_digest(offered, self._expected):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401, "headers": [(b"www-authenticate", b"Bearer")]})
            await send({"type": "http.response.body", "body": b"This route needs the run's secret."})
