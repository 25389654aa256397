"""Environments, which run in worker processes. Each is an agent: a coroutine that plays one episode against the model.

`environment.agent` is the user's own. `function_tools` and `steps` are the small ones behind `environment.tools` and
`environment.name`. All of them reach the model through the collector's gateway.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from moerl.config.task import EnvironmentConfig, SandboxConfig
from moerl.environments.agent import EpisodeHandle, Outcome, UserAgent
from moerl.environments.function_tools import ToolAgent
from moerl.environments.steps import INSTRUCTIONS, StepAgent
from moerl.isolation.pool import WorkerPool

__all__ = ["INSTRUCTIONS", "EpisodeHandle", "Outcome", "agent_service", "describe"]


def agent_service(
    config: EnvironmentConfig, sandbox: SandboxConfig
) -> Callable[[], Callable[[EpisodeHandle], Awaitable[Outcome]]]:
    """What a worker calls to load an environment's agent."""
    if config.agent:
        return partial(UserAgent, config.agent)
    if config.tools:
        return partial(ToolAgent, config)
    return partial(StepAgent, config, sandbox)


def describe(pool: WorkerPool, config: EnvironmentConfig, sandbox: SandboxConfig) -> list[dict[str, Any]] | None:
    """Load an environment in a worker, which refuses an unusable one. Returns the schemas of its `tools`, if any."""
    return pool.coroutines.describe(agent_service(config, sandbox))
