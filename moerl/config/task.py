"""The keys that say where problems come from."""

import json
import re
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, PositiveFloat, PositiveInt, Tag, model_validator

from moerl.config.section import BUILTIN, FileName, Fraction, Section, Text, Trait
from moerl.config.user_code import how_to_name, is_user_function

GYM = "gym:"
DELIMITED = (".csv", ".tsv")

Columns = dict[Literal["prompt", "answer", "response", "system"], Text | None]


class Source(Section):
    path: Text
    """A file, a data set's folder or hub name, `builtin:TASK` or `gym:TASK`."""
    weight: PositiveFloat | None = None
    """Its share of the training problems, relative to the others'. Without weights, sources are concatenated."""
    reward: Text | None = None
    """Replaces `reward.correctness` for these problems."""
    columns: Columns = {}
    """Adds to `data.columns`."""
    prompt_template: Text | None = None
    """Replaces `data.prompt_template` for these problems. A generated task's own prompt is `{prompt}`."""
    subset: Text | None = None
    """A data set's configuration, such as `main`."""
    split: Text | None = None
    """A data set's split. By default `train`, and for evaluation `test` or else `validation`."""
    decimal_mark: Literal[".", ","] | None = None
    """Replaces `data.decimal_mark` for this file."""
    options: dict[str, Any] = {}
    """A generated task's settings."""

    @property
    def is_generated(self) -> bool:
        return self.path.startswith((BUILTIN, GYM))

    @property
    def suffix(self) -> str:
        return "." + self.path.lower().removesuffix(".gz").rpartition(".")[2]


def _is_json(value: Any) -> bool:
    """The job's other processes get the recipe in that form."""
    with suppress(TypeError, ValueError):
        return json.loads(json.dumps(value, allow_nan=False)) == value
    return False


def _form(value: Any) -> str:
    """Choosing a union's member by form leaves one error to show, instead of one for each member."""
    return "<list>" if isinstance(value, list) else "<mapping>" if isinstance(value, dict | Source) else "<text>"


_Text = Annotated[Text, Tag("<text>")]
_Mapping = Annotated[Source, Tag("<mapping>")]
_One = Annotated[
    _Text | _Mapping,
    Discriminator(_form, custom_error_type="source", custom_error_message="Input should be a path or a mapping"),
]
_Several = Annotated[list[_One], Field(min_length=1), Tag("<list>")]


class DataConfig(Section):
    train: Annotated[_Text | _Mapping | _Several, Discriminator(_form), Trait.DEFINES_ROWS]
    """A source's path, a mapping with the [keys of a source](#a-source), or a list of either."""
    eval: Annotated[dict[FileName, _One], Trait.DEFINES_ROWS, Trait.FIXED_FOR_PROMOTION] = {}
    """Held-out sources by name, as in `data.eval.NAME=FILE`. A generated task gives its held-out split here."""
    columns: Annotated[Columns, Trait.DEFINES_ROWS] = {}
    """Columns for the `prompt`, `answer`, `response` and `system`, if they cannot be inferred. `a.b` is inside `a`."""
    prompt_template: Annotated[Text | None, Trait.DEFINES_ROWS, Trait.QUOTABLE, Trait.PROSE] = None
    """Builds the prompt from columns, as in `"{context}\\n\\n{question}"`. Generated tasks keep their own prompts."""
    decimal_mark: Annotated[Literal[".", ","] | None, Trait.DEFINES_ROWS, Trait.QUOTABLE] = None
    """How CSV and TSV files write fractions. Needed only if an answer such as `1,5` leaves that in doubt."""
    max_prompt_tokens: Annotated[PositiveInt | None, Trait.DEFINES_ROWS] = None
    """A longer prompt is overlong, as is one that leaves the model or a micro-batch no room for its response."""
    skip: Annotated[list[Literal["overlong", "ungradable"]], Trait.DEFINES_ROWS] = []
    """Rows to count and leave out. Otherwise one such row refuses the run."""
    system_prompt: Annotated[Text | None, Trait.SHAPES_EVALUATION, Trait.VERBATIM, Trait.PROSE] = None
    """System message for prompts that have none. Needs a chat template."""
    chat_template_kwargs: Annotated[dict[str, Any], Trait.SHAPES_EVALUATION] = {}
    """Variables for the chat template, such as `enable_thinking` or `tools`."""

    @property
    def train_sources(self) -> list[Source]:
        return [self._whole(source) for source in (self.train if isinstance(self.train, list) else [self.train])]

    @property
    def eval_sources(self) -> dict[str, Source]:
        return {name: self._whole(source) for name, source in self.eval.items()}

    @property
    def sources_by_key(self) -> dict[str, Source]:
        """Each under the key that an override would name it by."""
        keys = [f"data.train.{at}" for at in range(len(self.train))] if isinstance(self.train, list) else ["data.train"]
        train = dict(zip(keys, self.train_sources, strict=True))
        return train | {f"data.eval.{name}": source for name, source in self.eval_sources.items()}

    def like_training(self, path: str) -> Source:
        """Another file, to be read as the training source is. If there are several, only the shared keys apply."""
        first, *others = self.train_sources
        if others or first.is_generated:
            return self._whole(path)
        source = Source(path=path, columns=first.columns, prompt_template=first.prompt_template)
        mark = first.decimal_mark if source.suffix in DELIMITED else None
        return self._whole(source.model_copy(update={"decimal_mark": mark}))

    def _whole(self, source: str | Source) -> Source:
        source = Source(path=source) if isinstance(source, str) else source
        if source.is_generated:
            return source
        shared = {
            "columns": self.columns | source.columns,
            "prompt_template": source.prompt_template or self.prompt_template,
            "decimal_mark": source.decimal_mark or (self.decimal_mark if source.suffix in DELIMITED else None),
        }
        return source.model_copy(update=shared)

    @model_validator(mode="after")
    def _check(self) -> Self:
        free: dict[str, Any] = {"chat_template_kwargs": self.chat_template_kwargs}
        free |= {
            "train": [own.options for own in self.train_sources],
            "eval": [own.options for own in self.eval_sources.values()],
        }
        for key, value in free.items():
            if not _is_json(value):
                raise ValueError(f"data.{key} may hold only what JSON can: text, finite numbers, lists and mappings")
        for source in self.sources_by_key.values():
            if unnamed := [part for part, name in source.columns.items() if name is None and part != "system"]:
                raise ValueError(f"data.columns.{unnamed[0]} must name a column. Only system may be null")
        if len({source.weight is None for source in self.train_sources}) > 1:
            raise ValueError("data.train gives some sources a weight. Give one to all of them, or to none")
        if any(source.weight for source in self.eval_sources.values()):
            raise ValueError("data.eval sets are scored one by one, so they take no weight")
        return self


# FOLD: The keys that say what a response earns, which tools it may call, and where its code runs.
AUXILIARIES = ("format", "brevity", "variety", "tool_use")
TOOLS = ("python", "search")


class Auxiliary(Section):
    weight: float = 0.1
    """Its factor in the reward."""
    gate: Literal["hard", "smooth", "none"] = "hard"
    """It pays only at full correctness (`hard`), in step with correctness (`smooth`), or always (`none`)."""
    function: Text | None = None
    """`FILE.py:FUNCTION`, for a reward of your own."""
    pattern: Annotated[Text | None, Trait.PROSE] = None
    """For `format`: a regular expression to find in the last reply. By default it asks for one marked answer."""


class RewardConfig(Section):
    correctness: Annotated[Text, Trait.VERBATIM] = "math"
    """`math`, `exact`, `f1`, `code`, or a verl, TRL or slime reward as `FILE.py:FUNCTION` or `MODULE:FUNCTION`."""
    auxiliary: dict[FileName, Auxiliary] = {}
    """`format`, `brevity`, `variety`, `tool_use` or a name of yours, each with [these keys](#an-auxiliary-reward)."""
    control: Literal["random", "format"] | None = None
    """Train on a coin's toss or on the format alone, to see how much of a gain needs the real reward."""
    timeout: Annotated[PositiveFloat, Trait.FREE_ON_RESUME] = 30.0
    """Seconds after which one call of a reward or an environment is killed, and counted as a fault."""
    max_fault_rate: Annotated[Fraction, Trait.FREE_ON_RESUME] = 0.05
    """The run stops if more than this share of a batch's responses, rounded up, could not be graded."""
    workers: Annotated[PositiveInt | Literal["auto"], Trait.FREE_ON_RESUME] = "auto"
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
    name: Annotated[Text | None, Trait.READ_BY_SFT] = None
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
