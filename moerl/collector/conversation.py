"""An episode's conversation, which turns each of its agent's requests into tokens and records what is sampled.

A request holds messages, and text does not say which tokens it was sampled as. So each reply is filed under a digest of
the messages up to it. A request that begins with those messages continues that reply's own ids.
"""

import asyncio
import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from moerl.collector.chat_api import ChatAnswer, ChatRequest, as_sent, read_message
from moerl.collector.episodes import Context, Episode, Limit, Turn
from moerl.data.problem import Messages, Problem
from moerl.data.rendering import Renderer
from moerl.errors import InputError
from moerl.inference.engine import Completion, Prompt, ServerAffinity
from moerl.runtime.seeds import derive_seed

_TOKEN_CHARACTERS = 256  # more than any token has


class LimitError(InputError):
    """A request goes past one of its episode's limits."""


@dataclass(frozen=True)
class _Reply:
    turn: Turn
    message: dict[str, Any]
    """As it was parsed."""


class Conversation:
    """The record of one attempt at an episode. Its methods are called on the background loop."""

    def __init__(
        self,
        episode: Episode,
        renderer: Renderer,
        sample: Callable[[Prompt], Awaitable[Completion]],
        max_new_tokens: int,
        affinity: ServerAffinity,
    ) -> None:
        assert episode.problem.environment is not None
        self.episode, self._config = episode, episode.problem.environment
        self._renderer, self._sample, self._affinity = renderer, sample, affinity
        self._max_new_tokens, self._most_tokens = max_new_tokens, len(episode.prompt_ids) + max_new_tokens
        self._first_messages = list(map(read_message, episode.problem.messages))
        self._first_tools = renderer.problem_tools(episode.problem)
        self._replies = defaultdict[bytes, list[_Reply]](list)
        self._asked = Counter[bytes]()
        self._sampling: dict[asyncio.Task[ChatAnswer], Context] = {}
        self.is_refused = False
        """Whether a limit refused the latest request."""
        self.last_error: str | None = None
        """Why a request was last refused. Some agent frameworks hide that."""

    def ask(self, request: ChatRequest) -> asyncio.Task[ChatAnswer]:
        """Start sampling the reply to a request. One that cannot be answered raises `InputError` at once."""
        if request.messages[-1]["role"] == "assistant" and (self._asked or request.messages != self._first_messages):
            raise InputError("The last message is the assistant's. The model can only begin a reply, not continue one.")
        tools = request.tools if self._config.agent else self._first_tools
        digest, parent, known = self._find_parent(request.messages, tools)
        self._require_turn(parent.turn if parent else None)
        problem = replace(self.episode.problem, prompt=request.messages, tools=tools)
        if tools and request.finds_calls:
            self._renderer.require_tool_calls(problem)
        new = request.messages[known:]
        if sum(len(message["content"]) for message in new) > self._most_tokens * _TOKEN_CHARACTERS * len(new):
            self._refuse("tokens")
        if parent is None:
            context, opening, new = self._begin(problem)
        else:
            context, opening, new = self._continue(parent, replace(problem, prompt=request.messages[: known - 1]), new)
        ids = context.ids()
        if (room := self._most_tokens - len(ids)) < 1:
            self._refuse("tokens")

        seed = derive_seed(self.episode.seed, digest.hex(), self._asked[digest]) if self._asked else self.episode.seed
        self._asked[digest] += 1
        most = min(room, self._max_new_tokens, request.max_tokens or room)
        prompt = Prompt(ids, seed, most, self._affinity, parent.turn.length - 1 if parent else 0)
        self.episode.limit, self.is_refused = None, False

        async def answer() -> ChatAnswer:
            completion = await self._sample(prompt)
            del self._sampling[task]
            if completion.finish == "length" and most != request.max_tokens:
                self.episode.limit = "tokens"
            turn = Turn(context, completion, len(ids) + len(completion.ids), new, opening)
            choice = self._record(turn, problem if request.finds_calls else replace(problem, tools=[]), digest, seed)
            return ChatAnswer(f"{seed:x}", choice, len(ids), len(completion.ids))

        task = asyncio.create_task(answer())
        self._sampling[task] = context
        task.add_done_callback(lambda _: self._sampling.pop(task, None))
        return task

    def close(self) -> None:
        """Give up the replies that the agent did not wait for."""
        for task in self._sampling:
            task.cancel()

    def _find_parent(self, messages: Messages, tools: list[dict[str, Any]]) -> tuple[bytes, _Reply | None, int]:
        """The messages' digest, the last reply among them that they continue, and the messages through that one."""
        digest, parent, known = _digest(b"", tools), None, 0
        for count, message in enumerate(messages, 1):
            digest = _digest(digest, _essence(message))
            replies = self._replies.get(digest, [])
            # Most clients send no reasoning back. One that sends other reasoning has rewritten the reply.
            if reasoning := message.get("reasoning_content", "").strip():
                replies = [each for each in replies if each.message.get("reasoning_content", "").strip() == reasoning]
                digest = digest if replies else _digest(digest, reasoning)
            if replies:
                parent, known = self._likeliest(replies, message, parent), count
        return digest, parent, known

    def _likeliest(self, replies: list[_Reply], message: dict[str, Any], earlier: _Reply | None) -> _Reply:
        """The one of these replies that `message` is. Forks may give several that read alike."""
        if len(replies) == 1:
            return replies[0]
        call_ids, continued = _call_ids(message), {context.parent for context in self._contexts()}

        def likelihood(reply: _Reply) -> tuple[bool, ...]:
            follows = earlier is not None and reply.turn.context.parent is earlier.turn
            return _call_ids(reply.message) == call_ids, reply.turn not in continued, follows

        return max(reversed(replies), key=likelihood)

    def _contexts(self) -> list[Context]:
        return [*(turn.context for turn in self.episode.turns), *self._sampling.values()]

    def _require_turn(self, parent: Turn | None) -> None:
        parents = [*(context.parent for context in self._contexts()), parent]
        if len(parents) > self._config.max_turns:
            self._refuse("turns")
        if len(parents) - len(set(parents) - {None}) > self._config.max_segments:  # the leaves
            self._refuse("segments")

    def _refuse(self, limit: Limit) -> NoReturn:
        self.episode.limit, self.is_refused = limit, True
        key = {
            "turns": f"environment.max_turns={self._config.max_turns}",
            "segments": f"environment.max_segments={self._config.max_segments}",
            "tokens": f"max_new_tokens={self._max_new_tokens}, which counts all but the problem's own prompt",
        }[limit]
        raise LimitError(f"This request goes past the episode's limit, {key}.")

    def _begin(self, problem: Problem) -> tuple[Context, str, Messages]:
        """The context, opening and newly read messages of a request that continues no reply."""
        messages, first = problem.messages, self.episode
        if (messages, problem.tools) == (self._first_messages, self._first_tools):
            return Context(first.prompt_ids), self._renderer.opening(first.problem), []
        if not (ids := self._renderer.encode_messages(problem)):
            raise InputError("The messages are empty.")
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        new = messages[replies[-1] + 1 :] if replies and first.turns else []
        return Context(ids), self._renderer.opening(problem), new

    def _continue(self, parent: _Reply, before: Problem, new: Messages) -> tuple[Context, str, Messages]:
        """The context, opening and newly read messages of a request that adds `new` to a reply."""
        renderer, last = self._renderer, parent.turn.completion.ids[-1]
        if not self._config.agent:
            most = self._config.max_output_tokens
            new = [message | {"content": renderer.cut_output(message["content"], most)} for message in new]
        ids, replaces_stop = renderer.encode_following(before, parent.message, new), False
        if renderer.template is not None and last in renderer.stop_ids:
            ids, replaces_stop = (ids[1:], False) if ids[0] == last else (ids, True)
        if renderer.template is None:
            before = self.episode.problem
            turns = [message for turn in Context([], parent.turn).earlier for message in turn.messages]
        else:
            turns = [parent.message]
        return Context(ids, parent.turn, replaces_stop), renderer.opening(before, turns + new), new

    def _record(self, turn: Turn, problem: Problem, digest: bytes, seed: int) -> dict[str, Any]:
        """Add a turn, whose `messages` still lack the reply, to the episode. Returns OpenAI's `choice` for it."""
        episode, ids = self.episode, turn.completion.ids
        reply, text = self._renderer.parse_reply(problem, ids, turn.opening), self._renderer.decode_response(ids)
        is_cut = turn.completion.finish == "length"
        message: dict[str, Any] = {"role": "assistant", "content": reply.content}
        graded: dict[str, Any] = {"role": "assistant", "content": text}
        choice: dict[str, Any] = {"finish_reason": "length" if is_cut else "tool_calls" if reply.calls else "stop"}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.calls:
            message["tool_calls"] = [
                {"id": _call_id(seed, number), "type": "function", "function": vars(call)}
                for number, call in enumerate(reply.calls)
            ]
            graded |= {"text": reply.content, "tool_calls": message["tool_calls"]}
        if reply.malformed:
            choice["malformed_calls"] = reply.malformed
        if self._config.name:
            choice |= {"text": text, "text_with_special": self._renderer.decode_response(ids, keep_special=True)}
            episode.tool_calls += len(turn.messages)
        offered = {(tool.get("function") or tool).get("name") for tool in problem.tools or []}
        episode.tool_calls += len(reply.calls)
        episode.malformed_calls += sum(call.name not in offered for call in reply.calls)
        episode.malformed_calls += 0 if is_cut else len(reply.malformed)
        read = [each | {"from_agent": True} if each["role"] == "assistant" else each for each in turn.messages]
        turn = replace(turn, messages=[*read, graded])
        episode.turns.append(turn)
        self._replies[_digest(digest, _essence(message))].append(_Reply(turn, message))
        return choice | {"message": as_sent(message)}


def _digest(earlier: bytes, value: Any) -> bytes:
    return hashlib.blake2b(earlier + json.dumps(value, sort_keys=True).encode(), digest_size=16).digest()


def _essence(message: dict[str, Any]) -> Any:
    """What of a message decides whether it is the same. Clients trim a reply, and respell its calls' arguments."""
    if message["role"] != "assistant":
        return message["role"], message["content"]
    calls = []
    for call in message.get("tool_calls", []):
        function = call["function"] if isinstance(call.get("function"), dict) else call
        arguments = function.get("arguments") or {}
        if isinstance(arguments, str):
            with suppress(ValueError, RecursionError):
                arguments = json.loads(arguments)
        calls.append((function.get("name"), arguments))
    return "assistant", message["content"].strip(), calls


def _call_ids(message: dict[str, Any]) -> list[Any]:
    return [call.get("id") for call in message.get("tool_calls", [])]


def _call_id(seed: int, number: int) -> str:
    """Nine letters and digits, which Mistral's templates insist on."""
    return f"{derive_seed(seed, 'call', number):016x}"[-9:]
