r"""`data.prompt_template`: text in which `{column}` stands for a column's value.

    PromptTemplate(r"{question}\nPut it in \boxed{}.").render({"question": "1+1?"})

It differs from `str.format` in leaving LaTeX's and JSON's braces alone, and in reading a typed `\n` as a line break.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from moerl.config.yaml_text import LATEX_COMMAND

_TYPED_ESCAPE = re.compile(rf"\\\\|(?!{LATEX_COMMAND})\\[nt]")
_ESCAPED = {r"\n": "\n", r"\t": "\t"}
_GROUP = r"\{(?!\{)(?:[^{}]|\{[^{}]*\})*\}"
_TOKEN = re.compile(
    rf"(?P<latex>\\[a-zA-Z]+(?:\[[^\]]*\])?(?:{_GROUP})+|(?:\^|(?<=[^\W_])_){_GROUP}|\\[{{}}])"
    r"|\{ *(?P<column>[^\W\d][^{},=\"'\\\n]*?) *\}"
    r"|\{\{|[{}]"
)


class _Field(NamedTuple):
    column: str


class PromptTemplate:
    def __init__(self, text: str) -> None:
        self._pieces = _pieces(_TYPED_ESCAPE.sub(lambda found: _ESCAPED.get(found[0], found[0]), text))
        self.columns = list(dict.fromkeys(piece.column for piece in self._pieces if isinstance(piece, _Field)))

    def render(self, values: Mapping[str, str]) -> str:
        """An empty value on a line of its own takes that line, and the blank ones after it, away."""
        text, is_dropped = "", False
        for piece in self._pieces:
            if isinstance(piece, _Field):
                is_dropped = not values[piece.column] and text[-1:] in ("", "\n")
                text += values[piece.column]
            else:
                text += piece.lstrip("\n") if is_dropped else piece
                is_dropped = is_dropped and not piece.strip("\n")
        return text.rstrip("\n") if is_dropped else text


def _pieces(text: str) -> list[str | _Field]:
    """A doubled brace is one brace, but `}}` only where it closes `{{`, as JSON and LaTeX nest theirs."""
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


def written(columns: list[str]) -> str:
    """The template that joins these columns, quoted so that a shell and YAML both take it."""
    template = r"\n\n".join(f"{{{column}}}" for column in columns)
    return f"'{template}'" if re.search(r"[$`!]", template) else f'"{template}"'
