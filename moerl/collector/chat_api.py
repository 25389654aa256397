"""OpenAI's chat-completions format: reading an agent's request, and writing the answer, whole or as a stream."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from moerl.data.problem import Messages, is_too_deep
from moerl.errors import InputError

MODEL = "policy"
"""The one model that the gateway has."""

# Options that change neither the prompt nor the sampling.
_LABELS = ("user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier")
_READ = ("model", "messages", "tools", "max_tokens", "max_completion_tokens", "stop", "stream", "stream_options")
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "min_p": (0,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "response_format": ({"type": "text"},),
    "parallel_tool_calls": (True,),
    "tool_choice": ("auto", "none"),
    "modalities": (["text"],),
}
"""The values at which an option leaves the policy's distribution as it is."""
_INSTEAD = {
    "temperature": "Set rollout.temperature or eval.temperature in the recipe",
    "top_p": "Set rollout.top_p or eval.top_p in the recipe",
    "top_k": "Set rollout.top_k or eval.top_k in the recipe",
    "n": "Send the request several times, which forks the episode",
    "stop": "Set rollout.stop in the recipe",
    "reasoning_effort": "Set data.chat_template_kwargs in the recipe",
    "chat_template_kwargs": "Set data.chat_template_kwargs in the recipe",
}


@dataclass(frozen=True)
class ChatRequest:
    """A checked request."""

    messages: Messages
    """With text as content, and with any reasoning as `reasoning_content`."""
    tools: list[dict[str, Any]]
    finds_calls: bool = True
    max_tokens: int | None = None
    is_streamed: bool = False
    streams_usage: bool = False


@dataclass(frozen=True)
class ChatAnswer:
    """The model's answer to a request."""

    id: str
    choice: dict[str, Any]
    prompt_tokens: int
    completion_tokens: int

    def whole(self) -> dict[str, Any]:
        return self._head("chat.completion") | {"choices": [self.choice | {"index": 0}], "usage": self._usage()}

    def chunks(self, with_usage: bool) -> Iterator[dict[str, Any]]:
        """The answer as the chunks of a stream."""
        head, message = self._head("chat.completion.chunk"), self.choice["message"]
        deltas = [{key: message[key]} for key in ("role", "reasoning_content", "content") if message.get(key)]
        deltas += [{"tool_calls": [call | {"index": at}]} for at, call in enumerate(message.get("tool_calls", []))]
        for delta in deltas:
            yield head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        ending = {key: value for key, value in self.choice.items() if key != "message"}
        yield head | {"choices": [ending | {"index": 0, "delta": {}}]}
        if with_usage:
            yield head | {"choices": [], "usage": self._usage()}

    def _head(self, kind: str) -> dict[str, Any]:
        return {"id": f"chatcmpl-{self.id}", "object": kind, "created": int(time.time()), "model": MODEL}

    def _usage(self) -> dict[str, int]:
        counts = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.completion_tokens}
        return counts | {"total_tokens": sum(counts.values())}


def read_request(body: Any, settings: dict[str, tuple[float, ...]], stop: tuple[str, ...]) -> ChatRequest:
    """Check a request's JSON. It may name the run's sampling `settings` and its `stop` texts, but change nothing."""
    if not isinstance(body, dict) or is_too_deep(body):
        raise InputError("The request must be a JSON object that is not deeply nested.")
    body = {key: value for key, value in body.items() if value is not None}
    if body.get("model") != MODEL:
        raise InputError(f"There is no model {body.get('model')!r:.60} here. Pass model=episode.model.")
    neutral = _NEUTRAL | settings
    for key, value in body.items():
        if key == "stop":
            is_allowed = all(text in stop for text in (value if isinstance(value, list) else [value]))
        else:
            is_allowed = key in _READ or key in _LABELS or value in neutral.get(key, ())
        if not is_allowed:
            raise InputError(
                f"An agent cannot set {key:.60}={value!r:.60}, since training relies on how each token was sampled. "
                f"{_INSTEAD.get(key, 'Leave it out')}."
            )
    most = body.get("max_completion_tokens", body.get("max_tokens"))
    if most is not None and (type(most) is not int or most < 1):
        raise InputError(f"max_tokens must be a positive integer, not {most!r:.60}.")
    messages, tools, options = body.get("messages"), body.get("tools", []), body.get("stream_options", {})
    if not (isinstance(messages, list) and messages):
        raise InputError("messages must be a list with at least one message.")
    if not (isinstance(tools, list) and all(map(_names_function, tools))):
        raise InputError('tools must be a list of {"type": "function", "function": {"name": ...}}.')
    return ChatRequest(
        list(map(read_message, messages)),
        tools,
        finds_calls=body.get("tool_choice") != "none",
        max_tokens=most,
        is_streamed=bool(body.get("stream")),
        streams_usage=isinstance(options, dict) and bool(options.get("include_usage")),
    )


def read_message(given: Any) -> dict[str, Any]:
    """A message in the shape that chat templates read."""
    if not (isinstance(given, dict) and isinstance(given.get("role"), str)):
        raise InputError(f"Each message must be an object with a role, unlike {given!r:.80}.")
    message = {key: value for key, value in given.items() if value not in (None, [])}
    content = message.get("content", "")
    if isinstance(content, list) and all(isinstance(part, dict) and _is_text(part.get("text")) for part in content):
        content = "".join(part["text"] for part in content)
    if not _is_text(content):
        raise InputError(f"A message's content must be text, unlike {content!r:.80}.")
    if "reasoning" in message:
        message.setdefault("reasoning_content", message.pop("reasoning"))
    if not _is_text(message.get("reasoning_content", "")):
        raise InputError("A message's reasoning must be text.")
    calls = message.get("tool_calls", [])
    if not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
        raise InputError(f"tool_calls must be a list of objects, unlike {calls!r:.80}.")
    return message | {"role": "system" if message["role"] == "developer" else message["role"], "content": content}


def as_sent(message: dict[str, Any]) -> dict[str, Any]:
    """A parsed reply as OpenAI sends it: with arguments as JSON text, and with no content in place of an empty one."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"content": message["content"] or None, "tool_calls": calls}


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _names_function(tool: Any) -> bool:
    return isinstance(tool, dict) and isinstance(tool.get("function"), dict) and _is_text(tool["function"].get("name"))
