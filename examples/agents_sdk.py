"""An agent written with the OpenAI Agents SDK. It returns no score, so the recipe's reward grades its last reply."""

import openai
from agents import Agent, ModelBehaviorError, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled

from moerl.data import generated

set_tracing_disabled(True)  # or the SDK would send each episode to OpenAI


@function_tool
def lookup(key: int) -> str:
    """Get a key's value.

    Args:
        key: The number to look up.
    """
    return generated.lookup(key)


async def run(episode):
    async with openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
        agent = Agent(name="finder", tools=[lookup], model=OpenAIChatCompletionsModel(episode.model, client))
        try:
            await Runner.run(agent, episode.messages)
        except ModelBehaviorError:  # such as a call of an unknown tool. As a fault, it would escape its penalty
            return 0.0
    return None
