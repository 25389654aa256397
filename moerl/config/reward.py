"""The keys that say what a response earns, which tools it may call, and where its code runs."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from moerl.config.section import FileName, Fraction, Section, Text
from moerl.config.user_code import how_to_name, is_user_function

AUXILIARIES = ("format", "brevity", "variety", "tool_use")
TOOLS = ("python", "search")


class Auxiliary(Section):
    weight: float = 0.1
    """Its factor in the reward."""
    gate: Literal["hard", "smooth", "none"] = "hard"
    """It pays only at full correctness (`hard`), in step with correctness (`smooth`), or always (`none`)."""
    function: Text | None = None
    """`FILE.py:FUNCTION`, for a reward of your own."""
    pattern: Text | None = None
    """For `format`: a regular expression to find in the last reply. By default it asks for one marked answer."""


class RewardConfig(Section):
    correctness: Text = "math"
    """`math`, `exact`, `f1`, `code`, or a verl, TRL or slime reward as `FILE.py:FUNCTION` or `MODULE:FUNCTION`."""
    auxiliary: dict[FileName, Auxiliary] = {}
    """`format`, `brevity`, `variety`, `tool_use` or a name of yours, each with [these keys](#an-auxiliary-reward)."""
    control: Literal["random", "format"] | None = None
    """Train on a coin's toss or on the format alone, to see how much of a gain needs the real reward."""
    timeout: PositiveFloat = 30.0
    """Seconds after which one call of a reward or an environment is killed, and counted as a fault."""
    max_fault_rate: Fraction = 0.05
    """The run stops if more than this share of a batch's responses, rounded up, could not be graded."""
    workers: PositiveInt | Literal["auto"] = "auto"
    """Processes that run rewards and environments. `auto` is half the cores, from 2 to 16."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, auxiliary in self.auxiliary.items():
            key = f"reward.auxiliary.{name}"
            if auxiliary.function is None and name not in AUXILIARIES:
                raise ValueError(f"{key} needs a function: FILE.py:FUNCTION. Built in are {', '.join(AUXILIARIES)}")
            if auxiliary.function is not None and not is_user_function(auxiliary.function):
                raise ValueError(f"{key}.function is '{auxiliary.function}'. Write {how_to_name(auxiliary.function)}")
            if auxiliary.pattern is not None:
                if name != "format" or auxiliary.function:
                    raise ValueError(f"{key}.pattern does nothing: only the built-in format reward has one")
                try:
                    re.compile(auxiliary.pattern)
                except re.error as error:
                    raise ValueError(f"{key}.pattern is not a regular expression: {error}") from None
        return self


class EnvironmentConfig(Section):
    name: Text | None = None
    """What answers the model between its turns: `python`, `search` or `FILE.py:FUNCTION`. `null` is one turn."""
    max_turns: Annotated[int, Field(ge=2)] = 4
    """Most replies of the model in one episode."""
    max_output_tokens: PositiveInt = 256
    """The environment's output is cut here, with a mark that says so."""
    role: Text = "tool"
    """The role under which the chat template shows that output."""
    corpus: Text | None = None
    """For `search`: a data file with a `text` column, and perhaps a `title`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.name is not None and self.name not in TOOLS and not is_user_function(self.name):
            raise ValueError(f"environment.name is '{self.name}'. Use {', '.join(TOOLS)} or {how_to_name(self.name)}")
        self.refuse_idle("environment", "name", "max_turns", "max_output_tokens", "role")
        if (self.corpus is None) == (self.name == "search"):
            raise ValueError("environment.corpus must be a file for environment.name=search, and null otherwise")
        return self


class SandboxConfig(Section):
    kind: Literal["bubblewrap", "unsafe"] = "bubblewrap"
    """`unsafe` runs the model's code as a plain process, which can reach your files and your network."""
    timeout: PositiveFloat = 10.0
    """Seconds for a response's tests, not counting their start-ups, or for one call of the Python tool."""
    memory_mib: Annotated[int, Field(ge=128)] = 1024
    """The program's address space."""
