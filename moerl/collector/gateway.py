"""The gateway: a server on loopback at which each episode has an OpenAI-compatible endpoint and a key of its own."""

import asyncio
import json
import secrets
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from aiohttp import web

from moerl.collector.chat_api import MODEL, ChatAnswer, ChatRequest, read_request
from moerl.collector.conversation import Conversation, LimitError
from moerl.environments.agent import LIMIT_CODE
from moerl.errors import InputError
from moerl.isolation.coroutines import Clock
from moerl.runtime.background import raise_open_file_limit

_HOST = "127.0.0.1"
_REQUEST_BYTES = 64 * 2**20
_BACKLOG = 4096  # every episode connects at once
# OpenAI's client asks again after ten silent minutes, and a long reply may take longer.
KEEP_ALIVE_SECONDS = 15.0


@dataclass(frozen=True)
class _Endpoint:
    key: str
    conversation: Conversation
    clock: Clock


class Gateway(AbstractAsyncContextManager["Gateway"]):
    """The server. It has chat completions and a list of models, and nothing else."""

    def __init__(
        self, settings: dict[str, tuple[float, ...]], stop: tuple[str, ...], fail: Callable[[BaseException], None]
    ) -> None:
        """`fail` is told of an error that is not the agent's, such as the sampler's. The agent must not hide it."""
        self._read, self._fail = partial(read_request, settings=settings, stop=stop), fail
        self._endpoints: dict[str, _Endpoint] = {}
        application = web.Application(client_max_size=_REQUEST_BYTES)
        application.router.add_post("/{episode}/v1/chat/completions", self._complete)
        application.router.add_get("/{episode}/v1/models", self._list_models)
        application.router.add_route("*", "/{anything:.*}", _refuse_path)
        self._server = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)

    async def __aenter__(self) -> Self:
        raise_open_file_limit()
        await self._server.setup()
        await web.TCPSite(self._server, _HOST, 0, backlog=_BACKLOG).start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.shield(self._server.cleanup())  # the runner cancels as soon as it has its last group

    @contextmanager
    def endpoint(self, conversation: Conversation, clock: Clock) -> Iterator[tuple[str, str]]:
        """Open an episode's endpoint, and give its URL and its key. `clock` stands still while the model samples."""
        # The prefix lets redaction recognise the key in an agent's traceback.
        name, key = secrets.token_hex(5), f"sk-{secrets.token_hex(24)}"
        self._endpoints[name] = _Endpoint(key, conversation, clock)
        try:
            yield f"http://{_HOST}:{self._server.addresses[0][1]}/{name}/v1", key
        finally:
            del self._endpoints[name]
            conversation.close()

    def _unlock(self, request: web.Request) -> _Endpoint:
        endpoint = self._endpoints.get(request.match_info["episode"])
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if endpoint is None or not secrets.compare_digest(given, f"Bearer {endpoint.key}".encode()):
            message = "This key does not open this endpoint. Each episode has its own, which ends with it."
            raise _refusal(web.HTTPUnauthorized, message, "invalid_api_key")
        return endpoint

    async def _list_models(self, request: web.Request) -> web.Response:
        self._unlock(request)
        model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "moerl"}
        return web.json_response({"object": "list", "data": [model]})

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body = await request.read()
        endpoint = self._unlock(request)
        try:
            asked = self._read(_parsed(body))
            answer = endpoint.conversation.ask(asked)
        except InputError as error:
            endpoint.conversation.last_error = str(error)
            code = LIMIT_CODE if isinstance(error, LimitError) else "invalid_request"
            raise _refusal(web.HTTPBadRequest, str(error), code) from None
        except Exception as error:
            self._fail(error)
            raise web.HTTPInternalServerError from None
        answer.add_done_callback(self._pass_on_failure)
        try:
            with endpoint.clock.paused():
                return await _send(request, asked, answer)
        finally:
            answer.cancel()

    def _pass_on_failure(self, answer: asyncio.Task[ChatAnswer]) -> None:
        if not answer.cancelled() and (error := answer.exception()):
            self._fail(error)


async def _send(request: web.Request, asked: ChatRequest, answer: asyncio.Task[ChatAnswer]) -> web.StreamResponse:
    """Send the answer once it is sampled. Until then, send now and again what every client skips."""
    kind = "text/event-stream" if asked.is_streamed else "application/json"
    response = web.StreamResponse(headers={"Content-Type": kind})
    try:
        await response.prepare(request)
        while (await asyncio.wait([answer], timeout=KEEP_ALIVE_SECONDS))[1]:
            await response.write(b":\n\n" if asked.is_streamed else b" ")
        if answer.cancelled() or answer.exception():  # the episode or the whole step is over
            return response
        if asked.is_streamed:
            events = [*map(json.dumps, answer.result().chunks(asked.streams_usage)), "[DONE]"]
            await response.write_eof("".join(f"data: {event}\n\n" for event in events).encode())
        else:
            await response.write_eof(json.dumps(answer.result().whole()).encode())
    except ConnectionError:
        pass  # the agent has hung up
    return response


def _parsed(body: bytes) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        raise InputError("The request is not JSON.") from None


async def _refuse_path(request: web.Request) -> web.Response:
    raise _refusal(web.HTTPNotFound, "An episode's endpoint has only chat completions and models.", "not_found")


def _refusal(status: type[web.HTTPClientError], message: str, code: str) -> web.HTTPClientError:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return status(text=json.dumps({"error": error}), content_type="application/json")
