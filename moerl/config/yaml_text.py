"""YAML as people expect it: `1e-6` is a number, a date is text, a repeated key is an error, and aliases are bounded."""

import re
from typing import Any, NamedTuple, NoReturn

import yaml

from moerl.config import limits
from moerl.errors import InputError

_OTHER_BASE = re.compile(r"^[-+]?0[\d_]+$|:")


class _Extent(NamedTuple):
    values: int
    characters: int
    depth: int


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._extents: dict[yaml.Node, _Extent] = {}
        self._depth = self._values = self._characters = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """Counts as it goes, each alias as all that it stands for."""
        event, before = self.peek_event(), (self._values, self._characters)
        self._depth += 1
        if self._depth > limits.NESTING:
            self._refuse(event, f"this is nested more than {limits.NESTING} deep")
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
            inner = [own for pair in node.value for own in pair] if isinstance(node, yaml.MappingNode) else node.value
            depth = 0 if isinstance(inner, str) else max((self._extents[own].depth for own in inner), default=0)
            self._extents[node] = _Extent(self._values - before[0], self._characters - before[1], depth + 1)
        if node.tag.endswith((":int", ":float")) and _OTHER_BASE.search(str(node.value)):
            self._refuse(event, f"YAML reads {node.value} in base 8 or 60. Write a plain number, or quote it as text")
        if self._depth + self._extents[node].depth > limits.NESTING:
            self._refuse(event, f"this is nested more than {limits.NESTING} deep")
        if self._values > limits.RECIPE_VALUES or self._characters > limits.RECIPE_CHARACTERS:
            most = f"{limits.RECIPE_VALUES:,} values and {limits.RECIPE_CHARACTERS:,} characters"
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


class _Dumper(yaml.SafeDumper):
    """It quotes whatever text `_Loader` would take for something else."""


# YAML 1.1 wants a dot and a signed exponent.
_EXPONENT = re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+.0123456789"))
_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+.0123456789"))
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def dump(value: Any) -> str:
    # Between single quotes, PyYAML would read this line break back as a space.
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode="\\x85" not in repr(value))


def parse(text: str, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line}: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError) as error:  # as from `!!bool x`
        raise InputError(f"{origin}: not valid YAML: {' '.join(str(error).split())}") from None


def key_lines(text: str) -> dict[str, int]:
    """The line of each `key` and `section.key` in a mapping that `parse` has accepted."""
    root, lines = yaml.compose(text, _Loader), {}
    assert isinstance(root, yaml.MappingNode)
    for key, value in root.value:
        lines[key.value] = key.start_mark.line + 1
        if isinstance(value, yaml.MappingNode):
            lines |= {f"{key.value}.{inner.value}": inner.start_mark.line + 1 for inner, _ in value.value}
    return lines
