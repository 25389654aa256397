"""A game for OpenEnv's server: find a number from 1 to 7 in three guesses. Halving the range always wins."""

import argparse
import random

import uvicorn
from openenv.core import Action, Environment, Observation, State, create_fastapi_app


class Guess(Action):
    text: str


class Hint(Observation):
    text: str


class NumberGame(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True  # each connection gets a game of its own

    def reset(self, seed=None, episode_id=None):
        self.secret, self.guesses = random.Random(seed).randint(1, 7), 0
        return Hint(text="Guess my number.")

    def step(self, action):
        self.guesses += 1
        guess = action.text.strip()
        if guess == str(self.secret):
            return Hint(text="Right.", reward=1.0, done=True)
        hint = "From 1 to 7." if guess not in set("1234567") else "Higher." if int(guess) < self.secret else "Lower."
        return Hint(text=hint, reward=0.0, done=self.guesses == 3)

    @property
    def state(self):
        return State(step_count=self.guesses)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8400)
    # More than `environment.max_concurrent`, as a closed connection takes a moment to free its place.
    app = create_fastapi_app(NumberGame, Guess, Hint, max_concurrent_envs=512)
    uvicorn.run(app, host="127.0.0.1", port=parser.parse_args().port, log_level="warning")
