"""YAML as people expect it: `1e-6` is a number, a date is text, a repeated key is an error, and aliases are bounded."""

import re
from typing import Any, NamedTuple, NoReturn

import yaml

from moerl.config.schema import Recipe
from moerl.config.section import NESTING, RECIPE_CHARACTERS, RECIPE_VALUES, Trait
from moerl.config.task import Auxiliary
from moerl.errors import InputError

LATEX_COMMAND = (
    r"\\(?:n(?:e|eq|eg|u|i|ot|otin|abla|mid|leq|geq|less|gtr|exists|parallel|ewline|ewcommand|onumber|oindent)"
    r"|t(?:o|op|au|an|anh|imes|heta|ilde|frac|riangle|herefore|ag|ext[a-z]*)|r(?:ho|m|angle|floor|ceil|ight[a-z]*))"
    r"(?![a-zA-Z])"
)
"""A pattern for the LaTeX commands that begin like the escape for a line break, a carriage return or a tab."""

# Nobody means a bell, a backspace or a form feed. Two backslashes are matched so that they are passed over.
_UNMEANT_ESCAPE = re.compile(rf"\\\\|({LATEX_COMMAND}|\\[abefv0LNP_][a-zA-Z]*)")
_REST_OF_LINE = re.compile(r"([ \t]*)(#.*)")
_TEXT_KEYS = tuple(key.split(".")[-1] for key in Recipe.keys_with(Trait.PROSE) + Auxiliary.keys_with(Trait.PROSE))
_QUOTING = "Put the text in single quotes, where a backslash, a brace, a colon and # stand for themselves"
_OTHER_BASE = re.compile(r"^[-+]?0[\d_]+$|:")


def dump(value: Any) -> str:
    """Return YAML that `parse` reads back as the same value."""
    # Between single quotes, PyYAML would read this line break back as a space.
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode="\\x85" not in repr(value))


def parse(text: str | bytes, origin: str, by_hand: bool = True) -> Any:
    """Read YAML, or raise an `InputError` that names `origin` and the line. PyYAML decodes bytes itself.

    Text written `by_hand` is refused where YAML would silently change it. What `dump` wrote means every escape in it.
    """
    try:
        return yaml.load(text, _CarefulLoader if by_hand else _Loader)
    except yaml.MarkedYAMLError as error:
        mark, problem = error.problem_mark, error.problem or ""
        line = "".join(mark.buffer.split("\n")[mark.line : mark.line + 1]) if mark and mark.buffer else ""
        needs_quotes = "escape" in problem or any(f"{key}:" in line for key in _TEXT_KEYS)
        # Our own refusals, which are of the plain class, say what to do.
        advice = f" {_QUOTING}." if needs_quotes and type(error) is not yaml.MarkedYAMLError else ""
        place = f"{origin}:{mark.line + 1}" if mark else origin
        raise InputError(f"{place}: {problem}.{advice}") from None
    except yaml.reader.ReaderError as error:
        cause = f"{error.reason} at position {error.position}"
        raise InputError(f"{origin}: cannot be read as UTF-8 or UTF-16 text ({cause}). Save it as UTF-8.") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError) as error:  # as from `!!bool x`
        raise InputError(f"{origin}: not valid YAML: {' '.join(str(error).split())}") from None


def key_lines(text: bytes) -> dict[str, int]:
    """Return the line of each `key` and `section.key` in a mapping that `parse` has accepted."""
    root, lines = yaml.compose(text, _Loader), {}
    assert isinstance(root, yaml.MappingNode)
    for key, value in root.value:
        lines[key.value] = key.start_mark.line + 1
        if isinstance(value, yaml.MappingNode):
            lines |= {f"{key.value}.{inner.value}": inner.start_mark.line + 1 for inner, _ in value.value}
    return lines


class _Extent(NamedTuple):
    """The size of a node with its aliases written out."""

    values: int
    characters: int
    depth: int


class _Loader(yaml.SafeLoader):
    """A safe loader that also refuses repeated keys, numbers in base 8 or 60, and input past the limits."""

    def __init__(self, text: str | bytes) -> None:
        super().__init__(text)
        self._extents: dict[yaml.Node, _Extent] = {}
        self._depth = self._values = self._characters = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """Compose a node and count it against the limits. An alias counts as all that it stands for."""
        event, before = self.peek_event(), (self._values, self._characters)
        self._depth += 1
        if self._depth > NESTING:
            self._refuse(event, f"this is nested more than {NESTING} deep")
        node = super().compose_node(parent, index)
        assert node is not None
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            if node not in self._extents:
                self._refuse(event, f"the alias *{event.anchor} is inside its own anchor")
            self._values += self._extents[node].values
            self._characters += self._extents[node].characters
        else:
            self._values += 1
            self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
            children = node.value if isinstance(node, yaml.SequenceNode) else []
            if isinstance(node, yaml.MappingNode):
                children = [child for pair in node.value for child in pair]
            depth = max((self._extents[child].depth for child in children), default=0)
            self._extents[node] = _Extent(self._values - before[0], self._characters - before[1], depth + 1)
        if node.tag.endswith((":int", ":float")) and _OTHER_BASE.search(str(node.value)):
            self._refuse(event, f"YAML reads {node.value} in base 8 or 60. Write a plain number, or quote it as text")
        if self._depth + self._extents[node].depth > NESTING:
            self._refuse(event, f"this is nested more than {NESTING} deep")
        if self._values > RECIPE_VALUES or self._characters > RECIPE_CHARACTERS:
            most = f"{RECIPE_VALUES:,} values and {RECIPE_CHARACTERS:,} characters"
            self._refuse(event, f"with its aliases written out, a recipe may have at most {most}")
        return node

    def _refuse(self, event: Any, problem: str) -> NoReturn:
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        first_lines: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in first_lines:
                problem = f"the key '{key.value}' is already set on line {first_lines[key.value]}. Keep one of them"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            first_lines[key.value] = key.start_mark.line + 1
        return super().construct_mapping(node, deep)


class _CarefulLoader(_Loader):
    """The loader for what a person typed. It refuses text that YAML would silently change."""

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()
        if isinstance(event, yaml.ScalarEvent):
            key = index.value if isinstance(index, yaml.ScalarNode) else ""
            self._check_text(event, key.endswith(_TEXT_KEYS))
        return super().compose_node(parent, index)

    def _check_text(self, event: Any, is_free_text: bool) -> None:
        start, end = event.start_mark, event.end_mark
        if event.style == '"':
            for command in filter(None, _UNMEANT_ESCAPE.findall(start.buffer, start.pointer, end.pointer)):
                problem = f"in double quotes, YAML reads the {command[:2]} of {command} as an escape. {_QUOTING}"
                self._refuse(event, problem)
        elif event.style is None and (rest := _REST_OF_LINE.match(end.buffer, end.pointer)):
            is_set_apart = len(rest[1]) > 1 or "\t" in rest[1] or event.value.endswith(".") or not event.value
            is_comment = is_set_apart and not re.match(r"##|#\S", rest[2])
            if not is_comment and (" " in event.value or (is_free_text and event.value not in ("null", "~"))):
                cut = rest[2].rstrip("\0\r")[:40]
                self._refuse(event, f"YAML drops '{cut}' from this text as a comment. {_QUOTING}")


class _Dumper(yaml.SafeDumper):
    """A dumper that quotes any text which `_Loader` would take for something else."""

    # Other characters are written by number, since `_CarefulLoader` refuses short escapes such as \a and \0.
    ESCAPE_REPLACEMENTS = {"\n": "n", "\r": "r", "\t": "t", '"': '"', "\\": "\\"}  # type: ignore[misc]


# YAML 1.1 wants a dot and a signed exponent.
_EXPONENT = re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+.0123456789"))
_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+.0123456789"))
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
