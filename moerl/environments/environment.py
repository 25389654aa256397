"""An environment is a function of the episode so far. Any worker may run it, so what must last goes in `state`."""

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from moerl.config.redaction import redact_known
from moerl.config.reward import EnvironmentConfig, SandboxConfig
from moerl.config.user_code import describe_result, import_function, wanted_arguments
from moerl.data.problem import Messages
from moerl.environments.tools import PythonTool, SearchTool
from moerl.errors import RunError
from moerl.isolation.sandbox import Sandbox


@dataclass(frozen=True)
class Turn:
    """The function asks for these by name."""

    reply: str
    """The model's latest, with any special tokens but the one that ended it."""
    messages: Messages
    """The prompt and all turns so far."""
    answer: Any
    """As the reward gets it."""
    row: dict[str, Any]
    state: dict[str, Any]


class Environment:
    def __init__(self, config: EnvironmentConfig, sandbox: SandboxConfig) -> None:
        assert config.name is not None
        self._step: Callable[..., Any]
        if config.name == "python":
            self._step = PythonTool(Sandbox(sandbox))
        elif config.corpus is not None:
            self._step = SearchTool(config.corpus)
        else:
            self._step = import_function("environment.name", config.name)
        self._wanted = wanted_arguments("environment.name", config.name, self._step, [own.name for own in fields(Turn)])
        self._loop = asyncio.Runner()

    def __call__(self, turn: Turn) -> tuple[str | None, dict[str, Any]]:
        """What the model reads next, or None if the episode is over; and the new state."""
        output = self._step(**{name: getattr(turn, name) for name in self._wanted})
        output = self._loop.run(output) if inspect.iscoroutine(output) else output
        if not isinstance(output, str | None):
            raise RunError(f"it returned {describe_result(output)}, instead of text or None")
        return output and redact_known(output), turn.state  # tools often pass an exception's text on to the model
