"""An agent that plays an OpenEnv environment, over one connection for each episode. Its rewards are the score."""

import os

import openai
from openenv.core import GenericEnvClient

GAME_URL = os.environ.get("GAME_URL", "http://127.0.0.1:8400")


async def run(episode):
    async with (
        openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client,
        GenericEnvClient(GAME_URL) as game,
    ):
        messages, score = [], 0.0
        result = await game.reset(seed=episode.seed)  # a group's episodes play the same game
        while not result.done:
            messages.append({"role": "user", "content": result.observation["text"]})
            reply = await client.chat.completions.create(model=episode.model, messages=messages, max_tokens=4)
            messages.append(reply.choices[0].message)
            result = await game.step({"text": reply.choices[0].message.content})
            score += result.reward
    return score
