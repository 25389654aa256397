"""Reinforcement-learning post-training of mixture-of-experts language models.

The names in `__all__`, and those of `moerl.launchers`, are the public API; docs/python.md describes them. All other
modules are internal. To read the source, begin at a command in `moerl.cli`, or at the training loop in
`moerl.tasks.rl`.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moerl.api import (
        Environment,
        Estimate,
        Finding,
        InputError,
        Loss,
        MoerlError,
        Recipe,
        Reward,
        Run,
        RunError,
        StoppedError,
        Summary,
        evaluate,
        load_recipe,
        read_run,
        sft,
        train,
    )
else:

    def __getattr__(name: str) -> Any:
        """Import the API on first use, because every process of a job imports this package."""
        if name not in __all__:
            raise AttributeError(f"module 'moerl' has no attribute '{name}'")
        return getattr(importlib.import_module("moerl.api"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]


__version__ = "0.2.0"
__all__ = [
    "Environment",
    "Estimate",
    "Finding",
    "InputError",
    "Loss",
    "MoerlError",
    "Recipe",
    "Reward",
    "Run",
    "RunError",
    "StoppedError",
    "Summary",
    "evaluate",
    "load_recipe",
    "read_run",
    "sft",
    "train",
]
