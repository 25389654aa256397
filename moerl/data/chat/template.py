"""A model's chat template, as text: what the model reads before each reply, what it writes, and how it stops.

Templates differ too much to be parsed, so their habits are found by rendering placeholder messages.
"""

import itertools
import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any

import jinja2

from moerl.data import replies
from moerl.data.chat.tool_calls import FORMATS, GRANITE_MARK, CallFormat, ToolCall, with_granite_calls
from moerl.data.columns import as_structure
from moerl.data.problem import Messages, Problem
from moerl.errors import InputError

log = logging.getLogger(__name__)

_REPLY, _OTHER, _REASONING = "\ue000reply\ue000", "\ue000other\ue000", "\ue000words\ue000"
"""Placeholders, which a private-use character makes easy to find in rendered text."""
_NAME = "\ue000name\ue000"
PLACEHOLDERS = (_REPLY, _NAME)
"""Those that a `Guard` must break up, since they are looked for beside text from outside."""
_PROBE = Problem("probe", "", "Hello.", None)
_PROBE_CALL = ToolCall("add", {"first": "stand-in", "second": 2})
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "add",
        "description": _OTHER,
        "parameters": {
            "type": "object",
            "properties": {
                "first": {"type": "string", "description": "One."},
                "second": {"type": "integer", "description": "Another."},
            },
            "required": ["first", "second"],
        },
    },
}
_CALL_ID = "0" * 9  # the length that Mistral's templates demand

Message = dict[str, Any]
Passage = list[str]
"""The text of one training sequence: a context that the model reads, the reply that it writes, and so on in pairs."""
Guard = Callable[[Any], Any]
"""A function that breaks up the special tokens in a message or a tool's schema, so that they stay text."""


class ChatTemplate:
    """A tokenizer's chat template, which renders prompts and conversations as an inference server would."""

    def __init__(
        self,
        tokenizer: Any,
        variables: dict[str, Any],
        system_prompt: str | None,
        instructions: Mapping[str, str],
        today: datetime,
        eos: list[str],
    ) -> None:
        """`eos` are the stop tokens that the model declares. `stops` adds those with which the template ends a turn."""
        self.source: str = tokenizer.get_chat_template()
        self._tokenizer, self._system_prompt, self._instructions = tokenizer, system_prompt, instructions
        self._variables = variables | {"chat_template": _with_date(self.source, today)}
        self.has_channels = replies.ANALYSIS_CHANNEL in self.source
        self._reads_tools = bool(re.search(r"\btools\b", self.source))
        self._leaves_calls_to_content = GRANITE_MARK in self.source and "tool_calls" not in self.source
        self._warned: set[str] = set()
        self._shown_roles: set[tuple[str, bool]] = set()
        self._checked_shapes: set[tuple[tuple[str, bool, int], ...]] = set()

        added = any_of(token for token in tokenizer.get_added_vocab() if token.strip())
        tail = self._probe([_assistant(_REPLY)], prompts_reply=False).partition(_REPLY)[2]
        end = any_of(eos).search(tail) or added.search(tail)
        self._before_end = tail[: end.start()] if end else ""
        self._end_of_turn = end[0] if end else None
        # GLM has no end-of-turn token. Its model stops by writing the marker of whoever speaks next.
        self._role_markers: dict[str, str] = {}
        if not end:
            for role in ("user", "tool"):
                after = self._probe([_assistant(_REPLY), {"role": role, "content": _OTHER}]).partition(_REPLY)[2]
                if _OTHER in after and (marker := added.match(after.lstrip())):
                    self._role_markers[role] = marker[0]
        ends = [self._end_of_turn, *self._role_markers.values(), replies.END_OF_CALL if self.has_channels else None]
        self.stops = list(dict.fromkeys(filter(None, [*eos, *ends])))
        self._stop = any_of(self.stops)

    def prompt(self, problem: Problem, guard: Guard | None = None) -> str:
        """The text of a problem's prompt, through the generation prompt."""
        messages = self._adapted(problem, problem.messages)
        if guard:
            problem, messages = replace(problem, tools=guard(tools_of(problem))), list(map(guard, messages))
        self._require_shown(problem, messages)
        if not self._reads_tools and tools_of(problem):
            self._warn(problem, "the chat template has no place for 'tools'. Describe them in a system prompt")
        return self._render(problem, messages)

    def opening(self, problem: Problem, role: str | None = None) -> str:
        """The text that opens the reasoning of the next reply, or of one after a message of `role`. May be empty."""
        context, last = _context(problem.messages), problem.messages[-1]
        if role is None and last is context[-1]:
            return replies.opening_in(self._generation_prompt(problem, context))
        if role is None and last["role"] == "assistant":
            return replies.opening_in(self._generation_prompt(problem, [*context, _assistant("")]))
        following = [{"role": role or last["role"], "content": _OTHER}]
        _, found, after = self._after_reply(problem, context, _assistant(""), following).rpartition(_OTHER)
        return replies.opening_in(after if found else "")

    def after_reply(self, problem: Problem, reply: Message, following: Messages, guard: Guard) -> str:
        """The text between two replies: the first one's end-of-turn token, `following` and the generation prompt."""
        problem = replace(problem, tools=guard(tools_of(problem)))
        context, reply = list(map(guard, _context(problem.messages))), guard(reply)
        for role in dict.fromkeys(message["role"] for message in following):
            if (key := (role, bool(reply.get("tool_calls")))) not in self._shown_roles:
                if _OTHER not in self._after_reply(
                    problem, _PROBE.messages, reply, [{"role": role, "content": _OTHER}]
                ):
                    raise InputError(
                        f"{problem.id}: the chat template does not show the role '{role}'. Use another, which "
                        "environment.role sets for tools and step functions."
                    )
                self._shown_roles.add(key)
        return self._after_reply(problem, context, reply, list(map(guard, following)))

    @cached_property
    def shows_tools(self) -> bool:
        """Whether a prompt holds the schemas of its tools."""
        return _OTHER in self._probe([], tools=[_PROBE_TOOL])

    @cached_property
    def call_format(self) -> CallFormat | None:
        """The format whose parser reads back a call that the template has written, if there is one."""
        tools, asked = [_PROBE_TOOL], _PROBE.messages[0]["content"]
        call = {"id": _CALL_ID, "name": _PROBE_CALL.name, "arguments": _PROBE_CALL.arguments}
        text = self._probe([self._with_calls(_assistant("") | {"tool_calls": [call]})], False, tools)
        reply = text.rpartition(asked)[2].removeprefix(self._probe([], tools=tools).rpartition(asked)[2])
        end = self._stop.search(reply, max(0, reply.find("stand-in")))
        reply = reply[: end.start()] if end else reply
        return next((form for form in FORMATS if form.split(reply, tools)[1] == [_PROBE_CALL]), None)

    def passages(self, problem: Problem, response: Messages) -> list[Passage]:
        """Each reply after the context that a server would show. A new passage begins where the past is rewritten."""
        given = problem.messages + response
        turns = [index for index in range(len(problem.messages), len(given)) if given[index]["role"] == "assistant"]
        messages = self._adapted(problem, given)
        self._require_shown(problem, messages[: turns[-1] + 1])
        passages: list[Passage] = []
        so_far, context = "", self._render(problem, messages[: turns[0]])
        for turn, following in itertools.zip_longest(turns, turns[1:]):
            reply = self._reply(problem, messages[:turn], context, given[turn])
            reply = self._through_stop(problem, reply, given[turn], given[turn + 1 : turn + 2])
            later = self._render(problem, messages[:following]) if following else ""
            # Qwen3 shows empty reasoning in the last turn alone, which is no reason to part the turns.
            if later.startswith(context + replies.without_empty_reasoning(reply)):
                reply = replies.without_empty_reasoning(reply)
            if passages and context.startswith(so_far):
                passages[-1] += [context.removeprefix(so_far), reply]
            else:
                passages.append([context, reply])
            so_far, context = context + reply, later
        return passages

    def _after_reply(self, problem: Problem, context: Messages, reply: Message, following: Messages) -> str:
        """As `after_reply`. A stand-in takes the reply's place, with only the names and ids of its calls."""
        calls = [(call.get("id") or _CALL_ID, call["function"]["name"]) for call in reply.get("tool_calls") or ()]
        following = [{"tool_call_id": _CALL_ID} | m if m["role"] == "tool" else m for m in following]
        results = [message for message in following if message["role"] == "tool"]
        attempted = re.search(r"\bto=functions\.([\w.-]+)", reply["content"])
        names = [
            dict(calls).get(result["tool_call_id"]) or result.get("name") or (attempted[1] if attempted else "tool")
            for result in results
        ]
        if not calls and results and self._needs_call_for_result:
            calls = [(result["tool_call_id"], name) for result, name in zip(results, names, strict=True)]
        if calls and not self._shows_parallel_calls:  # gpt-oss names each result after the one call that it knows
            calls = [(calls[0][0], _NAME)]
        stand_in = self._with_calls(_calling(calls) if calls else _assistant(_REPLY))
        _, found, after = self._render(problem, [*context, stand_in, *following]).rpartition(_REPLY)
        if not found:
            raise InputError(f"{problem.id}: the chat template drops earlier replies, so it cannot hold several turns.")
        if not calls:
            return after.removeprefix(self._before_end)
        if not (end := self._stop.search(after)):
            raise InputError(f"{problem.id}: the chat template does not end the turn after a tool call.")
        after = after[end.start() :]
        for name in names:
            after = after.replace(_NAME, name, 1)
        return after

    @cached_property
    def _needs_call_for_result(self) -> bool:
        """Whether the template shows a tool's message only after a call."""
        result = {"role": "tool", "content": _OTHER, "tool_call_id": _CALL_ID}
        call = self._with_calls(_calling([(_CALL_ID, "add")]))
        return _OTHER not in self._probe([_assistant(_REPLY), result]) and _OTHER in self._probe([call, result])

    @cached_property
    def _shows_parallel_calls(self) -> bool:
        calls = self._with_calls(_calling([(_CALL_ID, "add"), ("1" * 9, _OTHER)]))
        return _OTHER in self._probe([calls], prompts_reply=False)

    def _reply(self, problem: Problem, history: Messages, context: str, message: Message) -> str:
        """The text that follows `context` for this message. It may run past the end of the turn, or lack that end."""
        if self.has_channels:  # a final reply would wipe the reasoning of the tool calls before it
            history, context = _PROBE.messages, self._render(problem, _PROBE.messages)
        generation_prompt = self._generation_prompt(problem, history) if "think>" in context else ""
        opening, is_closed = replies.opening_in(generation_prompt), generation_prompt.rstrip().endswith(replies.CLOSE)
        takes_reasoning = opening or self._reasoning_field or replies.CLOSE in self.source
        if not takes_reasoning and replies.separate_reasoning(message):
            self._warn(problem, "the chat template has no place for reasoning. To train on it, put it in the content")
            message = message | dict.fromkeys(replies.REASONING_FIELDS)
        inline = replies.inlined(message, opening or replies.OPEN + "\n")
        block, answer = replies.split_reasoning(inline["content"])
        reasoning = replies.reasoning_text(block)
        if not block and answer.lstrip().startswith(replies.OPEN) and replies.CLOSE in self.source:
            raise InputError(f"{problem.id}: a reply's reasoning never ends. Close it with {replies.CLOSE}.")
        if is_closed and reasoning:
            raise InputError(
                f"{problem.id}: a reply has reasoning, but the chat template's prompt switches that off. Switch it on "
                "in data.chat_template_kwargs, with enable_thinking or thinking, or remove the reasoning."
            )

        whole = self._render(problem, history + self._adapted(problem, [message]), prompts_reply=False)
        reply = whole.removeprefix(context)
        shown, _ = replies.split_reasoning(reply)
        if self.has_channels:
            shown = reply.partition(replies.ANALYSIS_CHANNEL)[2]
        is_complete = reasoning in shown and answer.strip() in reply and bool(shown or not opening)
        if whole.startswith(context) and is_complete and not (is_closed and shown):
            return reply

        # DeepSeek's templates leave out the reasoning that their own prompt opens, so it is put back.
        before = context.removesuffix(opening)
        bare = self._adapted(problem, [inline | {"content": answer}])
        whole = self._render(problem, history + bare, prompts_reply=False)
        reply = replies.without_empty_reasoning(whole.removeprefix(before))
        if not whole.startswith(before):
            raise InputError(
                f"{problem.id}: the chat template's reply does not begin as its generation prompt ends, so the "
                "assistant's tokens cannot be told from the rest. Check data.chat_template_kwargs, and write any "
                "tool_calls in the content."
            )
        if answer.strip() not in reply:
            raise InputError(f"{problem.id}: the chat template leaves out or alters the reply {answer!r:.60}.")
        if opening:
            return (block or replies.close_reasoning("", opening)) + reply
        return inline["content"].removesuffix(answer) + reply if reasoning else reply

    def _through_stop(self, problem: Problem, reply: str, message: Message, next_messages: Messages) -> str:
        """The reply up to and including the token at which the sampler would stop."""
        quoted = len(self._stop.findall(json.dumps(message, ensure_ascii=False, default=str)))
        if end := next(itertools.islice(self._stop.finditer(reply), quoted, None), None):
            return reply[: end.end()]
        if message.get("tool_calls") and self._end_of_turn:
            raise InputError(
                f"{problem.id}: the chat template does not end the turn after these tool_calls. Write them in the "
                "content."
            )
        next_role = "tool" if message.get("tool_calls") else "user"
        if next_messages:
            next_role = next_messages[0]["role"]
        return reply + (self._role_markers.get(next_role) or self._role_markers.get("user") or self.stops[0])

    def _generation_prompt(self, problem: Problem, messages: Messages) -> str:
        """The template's own text after the last message, so nothing that a user wrote."""
        marked = messages[-1] | {"content": messages[-1]["content"] + _OTHER}
        _, found, after = self._render(problem, [*messages[:-1], marked]).rpartition(_OTHER)
        return after if found else ""

    def _adapted(self, problem: Problem, messages: Messages) -> Messages:
        """The messages, with the replies' reasoning and tool calls where, and as, this template looks for them."""
        try:
            return [self._with_calls(self._with_reasoning(m)) if m["role"] == "assistant" else m for m in messages]
        except (AttributeError, KeyError, ValueError):
            raise InputError(
                f"{problem.id}: each of tool_calls needs a name, and a JSON object as arguments."
            ) from None

    def _with_reasoning(self, reply: Message) -> Message:
        if (field := self._reasoning_field) is None:
            return reply
        if reasoning := replies.separate_reasoning(reply):
            return reply | {field: reasoning}
        reply = {key: value for key, value in reply.items() if key not in replies.REASONING_FIELDS}
        block, answer = replies.split_reasoning(reply["content"])
        if block and not self._reads_think_tags:
            return reply | {field: replies.reasoning_text(block), "content": answer}
        return reply

    def _with_calls(self, reply: Message) -> Message:
        calls = as_structure(reply.get("tool_calls"))
        if not calls:  # DeepSeek's template takes even an empty list for calls
            return {key: value for key, value in reply.items() if key != "tool_calls"}
        calls = calls if isinstance(calls, list) else [calls]
        return reply | {"tool_calls": [_tool_call(call, self._argument_types) for call in calls]}

    @cached_property
    def _reasoning_field(self) -> str | None:
        """The field of a message from which the template reads reasoning, if it has one."""
        fields = replies.REASONING_FIELDS
        probes = {name: self._probe([_assistant(_REPLY) | {name: _REASONING}], prompts_reply=False) for name in fields}
        return next((name for name, text in probes.items() if _REASONING in text), None)

    @cached_property
    def _reads_think_tags(self) -> bool:
        """Whether reasoning in the content comes out as the reply's one block of reasoning."""
        reply = replies.inlined(_assistant(_REPLY) | {"reasoning": _REASONING})
        text = self._probe([reply], prompts_reply=False).partition(_PROBE.messages[0]["content"])[2]
        return replies.CLOSE in self.source and _REASONING in text and text.count(replies.CLOSE) == 1

    @cached_property
    def _argument_types(self) -> list[type]:
        """The types in which a tool call's arguments render right: not quoted twice, nor as Python prints them."""
        accepted: list[type] = []
        for kind in (dict, str):
            call = _tool_call({"name": "add", "arguments": {"first": "stand-in"}, "id": "a" * 9}, [kind])
            text = self._probe([_assistant("") | {"tool_calls": [call]}], prompts_reply=False)
            if "stand-in" in text and '\\"first' not in text and "'first'" not in text:
                accepted.append(kind)
        return accepted or [dict]

    def _require_shown(self, problem: Problem, messages: Messages) -> None:
        """Refuse messages that the template leaves out. Many silently skip a role or a tool call they don't know."""
        shape = tuple((turn["role"], bool(turn["content"]), len(turn.get("tool_calls", ()))) for turn in messages)
        if shape in self._checked_shapes:
            return
        marked, complaints = [], {}
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                mark = f"\ue000{index}\ue000"
                complaints[mark] = f"a message of the role '{message['role']}'. Give it another role"
                message = message | {"content": mark}
            elif "tool_calls" in message:
                calls = []
                for number, call in enumerate(message["tool_calls"]):
                    mark = f"\ue000{index}.{number}\ue000"
                    complaints[mark] = "tool_calls. Write them in the content"
                    calls.append(call | {"function": call["function"] | {"name": mark}})
                message = message | {"tool_calls": calls}
            marked.append(message)
        text = self._render(problem, marked, prompts_reply=messages[-1]["role"] != "assistant")
        if complaint := next((advice for mark, advice in complaints.items() if mark not in text), None):
            raise InputError(f"{problem.id}: the chat template leaves out {complaint}.")
        self._checked_shapes.add(shape)

    def _warn(self, problem: Problem, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.warning(f"{problem.id}, and perhaps others: {text}.")

    def _probe(self, messages: Messages, prompts_reply: bool = True, tools: Messages | None = None) -> str:
        """Render the messages after a placeholder prompt. Empty if the template refuses them."""
        try:
            return self._render(replace(_PROBE, tools=tools), _PROBE.messages + messages, prompts_reply)
        except InputError:
            return ""

    def _render(self, problem: Problem, messages: Messages, prompts_reply: bool = True) -> str:
        environment = problem.environment and problem.environment.name
        system_prompt = self._system_prompt or self._instructions.get(environment or "")
        if system_prompt and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system_prompt}, *messages]
        if self._leaves_calls_to_content:
            messages = list(map(with_granite_calls, messages))
        variables = self._variables | ({"tools": tools} if (tools := tools_of(problem)) else {})
        try:
            return self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=prompts_reply, tokenize=False, **variables
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"{problem.id}: the chat template refuses this prompt: {error}") from None


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern that matches the longest of `texts` that fits, and nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def tools_of(problem: Problem) -> list[dict[str, Any]]:
    """The schemas of a problem's tools: its own, or else those of its row's `tools` column."""
    tools = as_structure(problem.row.get("tools")) if problem.tools is None else problem.tools
    return tools if isinstance(tools, list) else []


def _context(history: Messages) -> Messages:
    """The messages that can bear on how a template goes on after `history`: its system prompt and latest request."""
    system = history[:1] if history[0]["role"] in ("system", "developer") else []
    request = next(([message] for message in reversed(history) if message["role"] == "user"), None)
    return system + (request or ([] if len(history) == len(system) else _PROBE.messages))


def _calling(calls: list[tuple[str, str]]) -> Message:
    """A reply that makes calls with these ids and names, each with a placeholder as its argument."""
    made = [{"id": call_id, "name": name, "arguments": {"first": _REPLY}} for call_id, name in calls]
    return _assistant("") | {"tool_calls": made}


def _assistant(content: str) -> Message:
    return {"role": "assistant", "content": content}


def _tool_call(call: Any, accepted: list[type]) -> Message:
    """The call in OpenAI's shape, with arguments of a type that the template accepts."""
    function = call.get("function") or call
    name, arguments = function["name"], function.get("arguments") or {}
    if isinstance(arguments, str) and str not in accepted:
        arguments = dict(json.loads(arguments).items())
    elif not isinstance(arguments, str) and dict not in accepted:
        arguments = json.dumps(arguments, ensure_ascii=False)
    return call | {"type": call.get("type") or "function", "function": {"name": name, "arguments": arguments}}


def _with_date(template: str, today: datetime) -> str:
    """The template with `today` in place of its calls to the clock."""
    return re.sub(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""", lambda call: repr(today.strftime(call[2])), template)
