"""The keys that say where problems come from."""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, PositiveFloat, PositiveInt, Tag, model_validator

from moerl.config.section import BUILTIN, FileName, Section, Text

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
    train: Annotated[_Text | _Mapping | _Several, Discriminator(_form)]
    """A source's path, a mapping with the [keys of a source](#a-source), or a list of either."""
    eval: dict[FileName, _One] = {}
    """Held-out sources by name, as in `data.eval.NAME=FILE`. A generated task gives its held-out split here."""
    columns: Columns = {}
    """Columns for the `prompt`, `answer`, `response` and `system`, if they cannot be inferred. `a.b` is inside `a`."""
    prompt_template: Text | None = None
    """Builds the prompt from columns, as in `"{context}\\n\\n{question}"`. Generated tasks keep their own prompts."""
    decimal_mark: Literal[".", ","] | None = None
    """How CSV and TSV files write fractions. Needed only if an answer such as `1,5` leaves that in doubt."""
    max_prompt_tokens: PositiveInt | None = None
    """A longer prompt is overlong, as is one that leaves the model or a micro-batch no room for its response."""
    skip: list[Literal["overlong", "ungradable"]] = []
    """Rows to count and leave out. Otherwise one such row refuses the run."""
    system_prompt: Text | None = None
    """System message for prompts that have none. Needs a chat template."""
    chat_template_kwargs: dict[str, Any] = {}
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
