"""The RL objective as pure functions. Begin at `loss`, whose table lists every term that a recipe can add."""
