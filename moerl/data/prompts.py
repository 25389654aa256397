"""A row's prompt, built from its columns or by `data.prompt_template`.

No column that holds a part of the problem is left out, unless a template leaves it out.
"""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from moerl.config.task import Source
from moerl.config.yaml_text import LATEX_COMMAND
from moerl.data import choices, columns, messages
from moerl.data.columns import MISSING, Row, RowError, as_structure, as_text, is_blank
from moerl.data.problem import Messages, plain_name

# The names under which public data sets keep a part of the problem, in the order in which a prompt would have them.
_HISTORY = ("history", "chat_history")
_CONTEXTS = ("background", "scenario", "context", "contexts", "ctx", "passage", "passages", "paragraph", "paragraphs")
_DOCUMENTS = ("article", "document", "documents", "story", "narrative", "dialogue", "text")
_BEFORE = (*_CONTEXTS, *_DOCUMENTS, "pre_text", "table", "post_text", "schema", "sql_context", "premise", "body")
_ASKING = ("instruction", "instructions", "prompt", "problem", "problem_statement", "question", "query")
_INPUTS = ("input", "inputs", "input_text", "sentence", "sentence1", "sentence2", "statement", "claim", "hypothesis")
_AFTER = (*_INPUTS, "input_format", "output_format", "constraints", "starter_code")
_MEDIA = ("image", "images", "image_1", "image_url", "image_path", "video", "videos", "audio", "audios")
_ORDER = (*columns.SYSTEM, *_HISTORY, *_BEFORE, *_ASKING, *_AFTER, *choices.NAMES, *_MEDIA)
_NUMBERED = re.compile(r"(context|passage|paragraph|document)_?\d+")
_LISTS = (*_HISTORY, *choices.NAMES, *_MEDIA)
_SPREAD = "choices"
"""The name by which a template refers to options that have a column each."""

_TYPED_ESCAPE = re.compile(rf"\\\\|(?!{LATEX_COMMAND})\\[nt]")
_ESCAPED = {r"\n": "\n", r"\t": "\t"}
_GROUP = r"\{(?!\{)(?:[^{}]|\{[^{}]*\})*\}"
_TOKEN = re.compile(
    rf"(?P<latex>\\[a-zA-Z]+(?:\[[^\]]*\])?(?:{_GROUP})+|(?:\^|(?<=[^\W_])_){_GROUP}|\\[{{}}])"
    r"|\{ *(?P<column>[^\W\d][^{},=\"'\\\n]*?) *\}"
    r"|\{\{|[{}]"
)


class Prompt(NamedTuple):
    """A row's prompt, as text or messages."""

    content: str | Messages
    options: choices.Options | None
    """The multiple-choice options that the prompt shows under their labels."""


class UnusedColumnsError(RowError):
    """Columns hold a part of the problem that the prompt lacks."""

    def __init__(self, unused: list[str], used: list[str]) -> None:
        super().__init__()
        self.unused, self.used = unused, used

    def advice(self, key: str) -> str:
        """The error's message, which proposes templates to set the recipe key `key` to."""
        texts = [name for name in (*self.unused, *self.used) if plain_name(name) not in _MEDIA]
        whole = _joining_template(sorted({plain_name(name): name for name in texts}.values(), key=_prompt_order))
        unused = " and ".join(map(repr, self.unused))
        verb = "holds" if len(self.unused) == 1 else "hold"
        cause = f"{unused} {verb} a part of the problem that the model would not see"
        if any(plain_name(name) in _MEDIA for name in self.unused):
            return f"{cause}, and moerl shows it only text. To train on the text alone, set {key}={whole}"
        if asking := [name for name in self.unused if plain_name(name) in columns.QUESTIONS]:
            cause += f", or the prompt could be '{asking[0]}' alone, which data.columns.prompt would say"
        return (
            f"{cause}. To use every part, set {key}={whole} (in a recipe, prompt_template: {whole}). To leave out "
            f"{unused}, set {key}={_joining_template(self.used)}"
        )


class _Field(NamedTuple):
    """A `{column}` in a template."""

    column: str


class PromptTemplate:
    r"""A `data.prompt_template`: text in which `{column}` stands for a column's value.

        PromptTemplate(r"{question}\nPut it in \boxed{}.").render({"question": "1+1?"})

    It differs from `str.format` in leaving LaTeX's and JSON's braces alone, and in reading a typed `\n` as a line
    break.
    """

    def __init__(self, text: str) -> None:
        self._pieces = _pieces(_TYPED_ESCAPE.sub(lambda found: _ESCAPED.get(found[0], found[0]), text))
        self.columns = list(dict.fromkeys(piece.column for piece in self._pieces if isinstance(piece, _Field)))

    def render(self, values: Mapping[str, str]) -> str:
        """Fill in the values. An empty one on a line of its own removes that line, and the blank ones after it."""
        text, is_dropped = "", False
        for piece in self._pieces:
            if isinstance(piece, _Field):
                is_dropped = not values[piece.column] and text[-1:] in ("", "\n")
                text += values[piece.column]
            else:
                text += piece.lstrip("\n") if is_dropped else piece
                is_dropped = is_dropped and not piece.strip("\n")
        return text.rstrip("\n") if is_dropped else text


class PromptBuilder:
    """The builder of one source's prompts. Without `has_roles`, the model takes plain text and no system message."""

    def __init__(self, source: Source, rows: Callable[[], Iterator[Row]], has_roles: bool = True) -> None:
        """`rows` reads the source again, for what one row cannot tell."""
        self._chosen, self._rows, self._has_roles = source.columns, rows, has_roles
        self._template = PromptTemplate(source.prompt_template) if source.prompt_template else None
        self._is_checked = False

    def has_prompt(self, row: Row) -> bool:
        """Whether the row has any column to build a prompt from."""
        if self._template:
            return any(_value(row, name) is not MISSING for name in self._template.columns)
        return columns.find("prompt", row, self._chosen.get("prompt"))[0] is not None

    def build(self, row: Row, target: str | None, column: str | None = None) -> Prompt:
        """The row's prompt. `target` is the column that the model must produce, `column` the prompt's if settled."""
        if self._template:
            content, options, used = self._from_template(self._template, row, target)
        else:
            try:
                content, options, used = self._from_columns(row, target, column)
            except UnusedColumnsError as error:
                raise self._over_all_rows(error, target, column) from None
        if not (content if isinstance(content, str) else _request_text(content)).strip():
            raise RowError("the prompt is empty")
        if leading := self._leading_messages(row, content, used):
            content = leading + ([{"role": "user", "content": content}] if isinstance(content, str) else content)
        return Prompt(messages.require_short("prompt", content), options)  # type: ignore[type-var]

    def _from_columns(
        self, row: Row, target: str | None, column: str | None
    ) -> tuple[str | Messages, choices.Options | None, list[str]]:
        """The prompt without a template, the options that it shows, and the columns that it uses."""
        chosen = column or self._chosen.get("prompt")
        try:
            column, value = columns.require("prompt", row, chosen)
        except columns.RivalColumnsError as error:  # the others are parts of the problem, unless the longest has them
            column = max(error.rivals, key=lambda name: len(as_text(row[name])))
            value = row[column]
        content, used = messages.as_text_or_messages("prompt", "" if value is None else value), [column]
        if not chosen and (fuller := _fuller_conversation(row, column, content)):
            raise RowError(f"'{fuller}' has messages that '{column}' lacks. Set data.columns.prompt to one of the two")
        if not chosen and plain_name(column) == "instruction" and isinstance(content, str):  # Alpaca's two halves
            used += [name for name in row if plain_name(name) == "input" and name != target]
            content = "\n\n".join([content, *(_text(row[name]) for name in used[1:] if not is_blank(row[name]))])

        taken = {plain_name(name.partition(".")[0]) for name in (*used, target, *self._chosen.values()) if name}
        # Messages were composed for the model, and a chosen column was chosen over the others that ask.
        if not isinstance(content, str) or (chosen and plain_name(column) not in (*_BEFORE, *_AFTER)):
            taken |= {"prompt", *columns.QUESTIONS}
        if "system" in self._chosen or (self._has_roles and not _has_system(content)):
            taken |= set(columns.SYSTEM)
        shown, options, unused = messages.text_of(content), None, []
        for name, part in _parts(row).items():
            kind = plain_name(name)
            if kind in taken or (kind in _HISTORY and isinstance(content, str) and messages.as_history(part)):
                continue
            if kind == "text" and _shows(as_text(part), value if isinstance(content, str) else content[-1]["content"]):
                continue  # the whole row, formatted for some other trainer
            if kind in choices.NAMES and (listed := choices.as_options(part)):
                if choices.are_lettered_in(shown, listed):
                    options = listed
                elif not _shows(shown, list(listed.values())) or choices.needs_labels(row.get(target or ""), listed):
                    unused.append(name)
            elif not _shows(shown, part):
                unused.append(name)
        if unused:
            raise UnusedColumnsError(unused, used)
        return content, options, used

    def _over_all_rows(self, first: UnusedColumnsError, target: str | None, column: str | None) -> UnusedColumnsError:
        """The error with the columns of all rows, since a template for the first would silently drop the others'."""
        unused, used = dict.fromkeys(first.unused), dict.fromkeys(first.used)
        for row in self._rows():
            try:
                used |= dict.fromkeys(self._from_columns(row, target, column)[2])
            except UnusedColumnsError as error:
                unused, used = unused | dict.fromkeys(error.unused), used | dict.fromkeys(error.used)
            except RowError:
                continue
        return UnusedColumnsError(list(unused), list(used))

    def _from_template(
        self, template: PromptTemplate, row: Row, target: str | None
    ) -> tuple[str | Messages, choices.Options | None, list[str]]:
        """The prompt by the template, the options that it shows, and the columns that it uses."""
        self._check_template(template, row, target)
        texts, options, conversation, turn = {}, None, None, 0
        for name in template.columns:
            value = self._field(row, name)
            if plain_name(name.rpartition(".")[2]) in choices.NAMES and (listed := choices.as_options(value)):
                options, texts[name] = listed, choices.lettered(listed)
            elif plain_name(name) in _LISTS and as_structure(value) == []:
                texts[name] = ""
            elif plain_name(name) not in _HISTORY and (turns := messages.as_messages("prompt", value)):
                conversation, turn = turns, _rewritten_turn(turns)
                texts[name] = turns[turn]["content"]
            else:
                texts[name] = "" if value is MISSING else _text(value)
        text = template.render(texts) if any(texts.values()) else ""
        if conversation is None:
            return text, options, template.columns
        conversation[turn] = conversation[turn] | {"content": text}
        return conversation, options, template.columns

    def _field(self, row: Row, name: str) -> Any:
        """A field's value. `{prompt}` is the prompt's column by any name, so that a template can serve many sources."""
        value = _value(row, name)
        if plain_name(name) == "prompt" and value is MISSING:
            column, value = columns.find("prompt", row, self._chosen.get("prompt"))
            return MISSING if column is None else value
        return value

    def _check_template(self, template: PromptTemplate, row: Row, target: str | None) -> None:
        """Refuse a template that shows the target, names no column, or names one that no row has."""
        if target and any(f"{plain_name(target)}.".startswith(f"{plain_name(name)}.") for name in template.columns):
            raise RowError(f"prompt_template would show the model '{target}'. For that word in braces, double them")
        if self._is_checked:
            return
        if not template.columns:
            raise RowError(f"prompt_template names no column. Put one of {list(row)} in single braces")
        absent = [name for name in template.columns if self._field(row, name) is MISSING]
        other_rows = self._rows()  # a row may leave out what it has no use for
        while absent and (other := next(other_rows, None)) is not None:
            absent = [name for name in absent if self._field(other, name) is MISSING]
        if absent:
            raise RowError(
                f"prompt_template names '{absent[0]}', but no row has that column. This one has {list(row)}. Mend "
                f"the name, give each source its own prompt_template, or write {{{{{absent[0]}}}}} for the braces"
            )
        self._is_checked = True

    def _leading_messages(self, row: Row, content: str | Messages, used: list[str]) -> Messages:
        """The system message and the earlier turns that the row holds in separate columns."""
        leading: Messages = []
        rest = {name: row[name] for name in _part_columns(tuple(row)) if plain_name(name) not in map(plain_name, used)}
        chosen = self._chosen.get("system")
        if chosen or ("system" not in self._chosen and self._has_roles):
            system = _text(columns.find("system", row if chosen else rest, chosen)[1])
            if system and not _has_system(content) and not _shows(messages.text_of(content), system):
                leading.append({"role": "system", "content": system})
        if isinstance(content, str):
            for name, value in rest.items():
                if plain_name(name) in _HISTORY:
                    leading += messages.as_history(value) or []
        return leading

    def options_and_answers(self, answer_of: Callable[[Row], Any]) -> Iterator[tuple[Any, choices.Options]]:
        """The answer and the options of every row that has both. Faulty rows are reported later, when they are read."""
        named = self._template.columns if self._template else choices.NAMES
        names = [name for name in named if plain_name(name.rpartition(".")[2]) in choices.NAMES]
        for row in self._rows():
            with suppress(RowError):
                if options := next(filter(None, (choices.as_options(_value(row, name)) for name in names)), None):
                    yield answer_of(row), options


def _pieces(text: str) -> list[str | _Field]:
    """Split a template into literal text and fields.

    A doubled brace is one brace, but `}}` only where it closes `{{`, as JSON and LaTeX nest theirs.
    """
    pieces: list[str | _Field] = []
    opened: list[str] = []
    literal, position = "", 0
    while token := _TOKEN.search(text, position):
        literal, position = literal + text[position : token.start()], token.end()
        if token["column"]:
            pieces += [literal, _Field(token["column"])]
            literal = ""
        elif token["latex"]:
            literal += token[0]
        else:
            literal += token[0][0]
            if token[0] != "}":
                opened.append(token[0])
            elif opened and opened.pop() == "{{" and text.startswith("}", position):
                position += 1
    return [*pieces, literal + text[position:]]


def _joining_template(columns: list[str]) -> str:
    """The template that joins these columns, quoted so that a shell and YAML both take it."""
    template = r"\n\n".join(f"{{{column}}}" for column in columns)
    return f"'{template}'" if re.search(r"[$`!]", template) else f'"{template}"'


def _prompt_order(column: str) -> int:
    name = numbered[1] if (numbered := _NUMBERED.fullmatch(plain_name(column))) else plain_name(column)
    return _ORDER.index(name if name in _ORDER else "prompt")


@functools.lru_cache(maxsize=256)
def _part_columns(names: tuple[str, ...]) -> list[str]:
    """The columns whose names say that they hold a part of the problem."""
    parts = [name for name in names if plain_name(name) in _ORDER or _NUMBERED.fullmatch(plain_name(name))]
    is_tested = "outputs" in map(plain_name, names)  # as in APPS, where `inputs` are the judge's
    return [name for name in parts if not (is_tested and plain_name(name) == "inputs")]


def _fuller_conversation(row: Row, column: str, content: str | Messages) -> str | None:
    """Another column with a system message or a request that the prompt lacks."""
    for name, value in row.items():
        if name != column and plain_name(name) in columns.CONVERSATIONS:
            shown = "\n".join([messages.text_of(content), *map(_text, _parts(row).values())])
            asking = (turn for turn in messages.as_messages(name, value) or () if turn["role"] in ("system", "user"))
            if not all(_shows(shown, turn["content"]) for turn in asking if turn["content"].strip()):
                return name
    return None


def _parts(row: Row) -> Row:
    """The filled columns that hold a part of the problem, with their values."""
    parts = {name: row[name] for name in _part_columns(tuple(row))}
    if choices.spread_columns(tuple(row)) and _SPREAD not in map(plain_name, row):
        parts[_SPREAD] = _value(row, _SPREAD)
    # A spreadsheet shows an empty list as [], which as an `input` is something to work on.
    lists = {name: as_structure(part) for name, part in parts.items() if plain_name(name) in _LISTS}
    return {name: part for name, part in parts.items() if part is not MISSING and not is_blank(lists.get(name, part))}


def _value(row: Row, name: str) -> Any:
    """A column's value, or `MISSING`. Options that have a column each are gathered as `choices`."""
    if plain_name(name) == _SPREAD and _SPREAD not in map(plain_name, row):
        spread = [row[column] for column in choices.spread_columns(tuple(row))]
        return MISSING if all(map(is_blank, spread)) else spread
    return columns.look_up(row, name)


def _text(value: Any) -> str:
    """A value as text. The passages of a list become paragraphs."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n\n".join(value)
    return as_text(value)


def _shows(prompt: str, part: Any) -> bool:
    """Whether the prompt has all of a part already, spacing apart. A short part must not be a piece of a word."""
    if isinstance(part, list):
        return all(_shows(prompt, item) for item in part)
    text, prompt = " ".join(as_text(part).split()), " ".join(prompt.split())
    return text in prompt and (len(text) > 40 or bool(re.search(rf"(?<!\w){re.escape(text)}(?!\w)", prompt)))


def _has_system(content: str | Messages) -> bool:
    return not isinstance(content, str) and content[0]["role"] == "system"


def _request_text(conversation: Messages) -> str:
    """The text of the messages that are neither the model's nor the system's, or of all if there are no others."""
    asking = [message for message in conversation if message["role"] not in ("system", "assistant")]
    return messages.text_of(asking or conversation)


def _rewritten_turn(conversation: Messages) -> int:
    """The index of the message that a template rewrites: the user's last in a prompt, first in a whole conversation."""
    users = [turn for turn, message in enumerate(conversation) if message["role"] == "user"]
    if not users:
        raise RowError("prompt_template rewrites a message of the user's, and this row has none")
    return users[0] if conversation[-1]["role"] == "assistant" else users[-1]
