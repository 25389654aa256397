"""The sections that define the task: where problems come from, what a response earns, its tools and its sandbox."""

import json
import os
import re
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, PositiveFloat, PositiveInt, Tag, field_serializer, model_validator

from moerl.config.section import BUILTIN, FileName, Fraction, Section, Text, Trait
from moerl.config.user_code import how_to_name, is_user_function

GYM = "gym:"
"""The prefix of the name of a Reasoning Gym task."""
DELIMITED = (".csv", ".tsv")
"""The suffixes of the files whose cells are all text, and which therefore have a decimal mark."""
TOOLS = ("python", "search")
"""The built-in environments."""
_AUXILIARIES = ("format", "brevity", "variety", "tool_use")

Columns = dict[Literal["prompt", "answer", "response", "system"], Text | None]


class EnvironmentConfig(Section):
    """What the model acts in, over several turns: function tools, an agent of yours, or a step function."""

    tools: Annotated[list[Text], Trait.READ_BY_SFT] = []
    """Functions that the model may call, each as `FILE.py:FUNCTION`. The chat template shows them in its own format."""
    agent: Text | None = None
    """Your own loop, as `FILE.py:FUNCTION`. It reaches the model through an OpenAI-compatible endpoint."""
    name: Annotated[Text | None, Trait.READ_BY_SFT] = None
    """A step function that answers each of the model's turns: `python`, `search` or `FILE.py:FUNCTION`. Without this,
    `tools` or `agent`, an episode is a single turn."""
    max_turns: PositiveInt = 4
    """The most replies that the model may give in one episode."""
    max_segments: PositiveInt = 8
    """The most sequences that an `agent` may make of one episode, by forking or by rewriting its history."""
    max_concurrent: Annotated[PositiveInt, Trait.FREE_ON_RESUME] = 256
    """The most episodes in flight, and the most calls of each async reward."""
    max_output_tokens: PositiveInt = 256
    """The output of a tool or a step function is cut after this many tokens, with a mark that says so."""
    role: Text = "tool"
    """The role under which the chat template shows that output."""
    corpus: Text | None = None
    """The data file that `search` looks in. It has a `text` column, and may have a `title` column."""

    @property
    def is_on(self) -> bool:
        """Whether episodes can have several turns."""
        return bool(self.tools or self.agent or self.name)

    @property
    def user_functions(self) -> list[str]:
        """The user's functions that it names."""
        return [name for name in (*self.tools, self.agent, self.name) if name and name not in TOOLS]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(chosen := [key for key in ("tools", "agent", "name") if getattr(self, key)]) > 1:
            raise ValueError(f"environment.{chosen[0]} and environment.{chosen[1]} exclude each other. Keep one")
        if self.name is not None and self.name not in TOOLS and not is_user_function(self.name):
            raise ValueError(f"environment.name is '{self.name}'. Use {', '.join(TOOLS)} or {how_to_name(self.name)}")
        for key, function in [("agent", self.agent), *(("tools", tool) for tool in self.tools)]:
            if function is not None and not is_user_function(function):
                raise ValueError(f"environment.{key} has '{function}'. Write {how_to_name(function)}")
        self.refuse_unused("environment", ("name", "tools", "agent"), "max_turns")
        self.refuse_unused("environment", ("name", "tools"), "max_output_tokens", "role")
        self.refuse_unused("environment", "agent", "max_segments")
        if (self.corpus is None) == (self.name == "search"):
            raise ValueError("environment.corpus must be a file for environment.name=search, and null otherwise")
        return self


class Source(Section):
    """One file, data set or generated task, and how to read it."""

    path: Text
    """A file, a data set's folder or hub name, `builtin:TASK` or `gym:TASK`."""
    weight: PositiveFloat | None = None
    """The source's share of the training problems, relative to the other sources'. Without weights, the sources are
    concatenated."""
    reward: Text | None = None
    """This replaces `reward.correctness` for the source's problems."""
    columns: Columns = {}
    """These entries add to `data.columns`, or replace its entries, for this source."""
    prompt_template: Text | None = None
    """This replaces `data.prompt_template` for the source's problems. A generated task's own prompt is `{prompt}`."""
    subset: Text | None = None
    """The data set's configuration, such as `main`."""
    split: Text | None = None
    """The data set's split. The default is `train`, and for evaluation `test` or else `validation`."""
    decimal_mark: Literal[".", ","] | None = None
    """This replaces `data.decimal_mark` for the source's file."""
    choices_from: Literal[0, 1] | None = None
    """This replaces `data.choices_from` for the source's rows."""
    pass_rate: Annotated[list[Annotated[float, Field(ge=0, le=1)]], Field(min_length=2, max_length=2)] | None = None
    """With `[LOW, HIGH]`, only the rows whose `pass_rate` column lies in that range, ends included, are read."""
    environment: EnvironmentConfig | None = None
    """This replaces the `environment` section, apart from `max_concurrent`, for the source's problems. `{}` gives them
    a single turn."""
    samples: PositiveInt | None = None
    """This replaces `eval.samples` for a held-out source."""
    options: dict[str, Any] = {}
    """The settings of a generated task."""

    @property
    def is_generated(self) -> bool:
        """Whether the problems are generated instead of read."""
        return self.path.startswith((BUILTIN, GYM))

    @property
    def suffix(self) -> str:
        """The path's suffix in lower case, not counting `.gz`."""
        return "." + self.path.lower().removesuffix(".gz").rpartition(".")[2]

    @field_serializer("environment")
    def _dump_environment(self, environment: EnvironmentConfig | None) -> dict[str, Any] | None:
        return environment.model_dump(exclude={"max_concurrent"}) if environment else None


def _form(value: Any) -> str:
    """Return a value's form. Choosing a union's member by it leaves one error to show, not one for each member."""
    if isinstance(value, list):
        return "<list>"
    return "<mapping>" if isinstance(value, dict | Source) else "<text>"


_Text = Annotated[Text, Tag("<text>")]
_Mapping = Annotated[Source, Tag("<mapping>")]
_OneSource = Annotated[
    _Text | _Mapping,
    Discriminator(_form, custom_error_type="source", custom_error_message="Input should be a path or a mapping"),
]
_SourceList = Annotated[list[_OneSource], Field(min_length=1), Tag("<list>")]


class DataConfig(Section):
    """The training and held-out sources, and how their rows become prompts."""

    train: Annotated[_Text | _Mapping | _SourceList, Discriminator(_form), Trait.DEFINES_ROWS]
    """The training data: a source's path, a mapping with the [keys of a source](#a-source), or a list of either."""
    eval: Annotated[dict[FileName, _OneSource], Trait.DEFINES_ROWS, Trait.FIXED_FOR_PROMOTION] = {}
    """The held-out sources by name, as in `data.eval.NAME=FILE`. A generated task gives its held-out split here."""
    columns: Annotated[Columns, Trait.DEFINES_ROWS] = {}
    """The columns that hold the `prompt`, `answer`, `response` and `system`, if they cannot be inferred. `a.b` names
    the field `b` inside the column `a`."""
    prompt_template: Annotated[Text | None, Trait.DEFINES_ROWS, Trait.QUOTABLE, Trait.PROSE] = None
    """This template builds the prompt from columns, as in `"{context}\\n\\n{question}"`. Generated tasks keep their own
    prompts."""
    decimal_mark: Annotated[Literal[".", ","] | None, Trait.DEFINES_ROWS, Trait.QUOTABLE] = None
    """The decimal mark of CSV and TSV files. It is needed only if an answer such as `1,5` leaves that in doubt."""
    choices_from: Annotated[Literal[0, 1] | None, Trait.DEFINES_ROWS] = None
    """The position of the first option in multiple choice. It is needed only if answers are positions, and no row shows
    whether they count from 0 or from 1."""
    max_prompt_tokens: Annotated[PositiveInt | None, Trait.DEFINES_ROWS] = None
    """A prompt with more tokens is overlong. So is one that leaves no room for its response in the model's context or
    in a micro-batch."""
    skip: Annotated[list[Literal["overlong", "ungradable"]], Trait.DEFINES_ROWS] = []
    """Rows of these kinds are counted and left out. Otherwise, one such row stops the run from starting."""
    retire_after: PositiveInt | None = None
    """A training problem is drawn no more once this many of its groups in a row have been all right. `null` retires
    none."""
    system_prompt: Annotated[Text | None, Trait.SHAPES_EVALUATION, Trait.VERBATIM, Trait.PROSE] = None
    """The system message for prompts that have none. It needs a chat template."""
    chat_template_kwargs: Annotated[dict[str, Any], Trait.SHAPES_EVALUATION] = {}
    """These variables, such as `enable_thinking` or `tools`, are passed to the chat template."""

    @property
    def train_sources(self) -> list[Source]:
        """The training sources, each with the keys that it takes from this section filled in."""
        sources = self.train if isinstance(self.train, list) else [self.train]
        return [self._with_shared_keys(source) for source in sources]

    @property
    def eval_sources(self) -> dict[str, Source]:
        """The held-out sources by name, filled in likewise."""
        return {name: self._with_shared_keys(source) for name, source in self.eval.items()}

    @property
    def sources_by_key(self) -> dict[str, Source]:
        """Every source, under the key by which an override would name it."""
        keys = [f"data.train.{at}" for at in range(len(self.train))] if isinstance(self.train, list) else ["data.train"]
        train = dict(zip(keys, self.train_sources, strict=True))
        return train | {f"data.eval.{name}": source for name, source in self.eval_sources.items()}

    def like_training(self, path: str) -> Source:
        """Return a source that reads `path` like the training source, or by the shared keys if there are several."""
        first, *others = self.train_sources
        if others or first.is_generated:
            return self._with_shared_keys(path)
        source = Source(
            path=path, columns=first.columns, prompt_template=first.prompt_template, choices_from=first.choices_from
        )
        mark = first.decimal_mark if source.suffix in DELIMITED else None
        return self._with_shared_keys(source.model_copy(update={"decimal_mark": mark}))

    def _with_shared_keys(self, source: str | Source) -> Source:
        source = Source(path=source) if isinstance(source, str) else source
        if source.is_generated:
            return source
        shared = {
            "columns": self.columns | source.columns,
            "prompt_template": source.prompt_template or self.prompt_template,
            "decimal_mark": source.decimal_mark or (self.decimal_mark if source.suffix in DELIMITED else None),
            "choices_from": self.choices_from if source.choices_from is None else source.choices_from,
        }
        return source.model_copy(update=shared)

    @model_validator(mode="after")
    def _check(self) -> Self:
        free_form = {
            "chat_template_kwargs": self.chat_template_kwargs,
            "train": [source.options for source in self.train_sources],
            "eval": [source.options for source in self.eval_sources.values()],
        }
        for key, value in free_form.items():
            if not _is_json(value):
                raise ValueError(f"data.{key} may hold only what JSON can: text, finite numbers, lists and mappings")
        for source in self.sources_by_key.values():
            if unnamed := [part for part, name in source.columns.items() if name is None and part != "system"]:
                raise ValueError(f"data.columns.{unnamed[0]} must name a column. Only system may be null")
        for key, source in self.sources_by_key.items():
            if source.pass_rate and source.pass_rate[0] > source.pass_rate[1]:
                raise ValueError(f"{key}.pass_rate must give the lower rate first")
            if source.environment and "max_concurrent" in source.environment.model_fields_set:
                raise ValueError(
                    f"{key}.environment cannot have max_concurrent, which limits all sources together. "
                    "Set environment.max_concurrent"
                )
        if len({source.weight is None for source in self.train_sources}) > 1:
            raise ValueError("data.train gives some sources a weight. Give one to all of them, or to none")
        if any(source.weight for source in self.eval_sources.values()):
            raise ValueError("data.eval sets are scored one by one, so they take no weight")
        if any(source.samples for source in self.train_sources):
            raise ValueError("data.train takes no samples, which is for held-out sources. Set rollout.group_size")
        return self


class Auxiliary(Section):
    """One auxiliary reward, which is added to the reward for correctness."""

    weight: float = 0.1
    """The factor by which this term is multiplied in the reward."""
    gate: Literal["hard", "smooth", "none"] = "hard"
    """The term pays only at full correctness (`hard`), in step with correctness (`smooth`), or always (`none`)."""
    function: Text | None = None
    """Your own reward function, as `FILE.py:FUNCTION`."""
    pattern: Annotated[Text | None, Trait.PROSE] = None
    """The regular expression that `format` looks for in the last reply. By default, it asks for one marked answer."""


class RewardConfig(Section):
    """What a response earns, and the processes that grade it."""

    correctness: Annotated[Text, Trait.VERBATIM] = "math"
    """The main reward: `math`, `exact`, `f1`, `code`, or a verl, TRL or slime reward function as `FILE.py:FUNCTION` or
    `MODULE:FUNCTION`."""
    auxiliary: dict[FileName, Auxiliary] = {}
    """The auxiliary rewards: `format`, `brevity`, `variety`, `tool_use` or a name of yours, each with [these
    keys](#an-auxiliary-reward)."""
    control: Literal["random", "format"] | None = None
    """Train on a `random` reward or on the `format` alone, as a control that shows how much of a gain needs the real
    reward."""
    timeout: Annotated[PositiveFloat, Trait.FREE_ON_RESUME] = 30.0
    """After this many seconds, a call of a reward or an environment is killed and counted as a fault."""
    max_fault_rate: Annotated[Fraction, Trait.FREE_ON_RESUME] = 0.05
    """The run stops if more than this share of a batch's responses, rounded up, could not be graded."""
    workers: Annotated[PositiveInt | Literal["auto"], Trait.FREE_ON_RESUME] = "auto"
    """The number of processes that run rewards and environments. `auto` is half the cores, from 2 to 16."""

    @property
    def worker_count(self) -> int:
        """`workers`, with `auto` resolved for this machine."""
        return min(16, max(2, len(os.sched_getaffinity(0)) // 2)) if self.workers == "auto" else self.workers

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, auxiliary in self.auxiliary.items():
            key = f"reward.auxiliary.{name}"
            if auxiliary.function is None and name not in _AUXILIARIES:
                raise ValueError(f"{key} needs a function: FILE.py:FUNCTION. Built in are {', '.join(_AUXILIARIES)}")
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


class SandboxConfig(Section):
    """The sandbox in which the code reward and the Python tool run the model's code."""

    kind: Literal["bubblewrap", "unsafe"] = "bubblewrap"
    """`bubblewrap` isolates the model's code. `unsafe` runs it as a plain process, which can reach your files and your
    network."""
    timeout: PositiveFloat = 10.0
    """The seconds allowed for a response's tests, not counting their start-ups, or for one call of the Python tool."""
    memory_mib: Annotated[int, Field(ge=128)] = 1024
    """The limit on the program's address space, in MiB."""


def _is_json(value: Any) -> bool:
    """Return whether a value survives JSON, in which form the job's other processes get the recipe."""
    with suppress(TypeError, ValueError):
        return json.loads(json.dumps(value, allow_nan=False)) == value
    return False
