"""The agent of tools/agent_benchmark.py, which answers one call with the stock `openai` client."""

import asyncio
from typing import Any

import openai

from .slow_tools import lookup

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "integer"}}}
_LOOKUP = {"name": "lookup", "description": lookup.__doc__, "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _LOOKUP}]


async def run(episode: Any) -> None:
    async with openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
        messages, options = episode.messages, {"model": episode.model, "tools": _TOOLS}
        reply = (await client.chat.completions.create(messages=messages, **options)).choices[0].message
        if reply.tool_calls:
            output = await asyncio.to_thread(lookup, 0)
            messages += [reply, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": output}]
            await client.chat.completions.create(messages=messages, **options)
