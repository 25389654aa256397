"""A row's columns: which holds its prompt, answer, response or system message, and how their values are read.

Those four are the row's "parts". Reading a value covers empty cells, numbers as text, and lists saved as text.
"""

import ast
import functools
import json
import math
import re
import warnings
from contextlib import suppress
from decimal import Decimal
from typing import Any

from moerl.config.section import TEXT_CHARACTERS
from moerl.data.problem import is_too_deep, plain_name
from moerl.data.replies import gold_answer_in

VERL_ANSWER = "reward_model.ground_truth"
PASS_RATE = "pass_rate"
QUESTIONS = ("question", "problem", "query", "instruction")
SYSTEM = ("system", "system_prompt", "system_message")
CONVERSATIONS = ("messages", "conversations", "conversation")
_ANSWERS = ("answer", "final_answer", "ground_truth", "label", "target")
# For each part, ranks of names in order of preference. The names of one rank are equally good.
_NAMES: dict[str, list[tuple[str, ...]]] = {
    "prompt": [("prompt",), QUESTIONS, CONVERSATIONS[:1], ("input",), CONVERSATIONS[1:]],
    "answer": [("reward_model",), _ANSWERS, ("solution",), ("output",)],
    "response": [("response", "completion", "output"), ("solution",), ("answer",)],
    "system": [SYSTEM],
}
KNOWN = tuple(dict.fromkeys(name for ranks in _NAMES.values() for rank in ranks for name in rank))
MISSING: Any = object()
"""The value of a column that a row lacks, as None is that of an empty one."""

# An item of a list, and the space that NumPy prints after it in place of a comma.
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\})(\s+(?=['"{]))?""")
_NUMBER_WITH_COMMA = re.compile(r"-?[\d.]+,\d+")
_GROUPED_WITH_POINTS = re.compile(r"-?(\d{1,3}(\.\d{3})+|\d+)(,\d+([eE][-+]\d+)?)?")
# Programs sign an exponent, so a name such as 12e4 is left alone.
_PRINTED_FLOAT = re.compile(r"-?(0|[1-9]\d*)(\.0+|(\.\d+)?[eE][-+]\d{1,3})")
_ACCOUNTANTS_NEGATIVE = re.compile(r"\(\d+(\.\d+)?\)|\d+(\.\d+)?-")
_THOUSANDS_WITH_POINTS = re.compile(r"-?[1-9]\d{0,2}(\.\d{3})+")
_DATE_EITHER_WAY = re.compile(r"0?([1-9]|1[0-2])/(?!0?\1/)0?([1-9]|1[0-2])/(\d\d){1,2}")
_MADE_A_DATE = re.compile(r"\d\d?-(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)")
_NO_VALUE = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!|ERROR!)|#{3,}|NaN|nan|N/A|NA|<NA>")
_NESTED_ARRAY = re.compile(r"array\((?=\[)|(?<=\]),\s+dtype=object\)")
_SHORTENED_BY_EXCEL = re.compile(r"-?\d\.\d{4,5}E\+1[1-9]")

Row = dict[str, Any]


class RowError(Exception):
    """A row that cannot be used. The reader adds the file and the line."""


class RivalColumnsError(RowError):
    """Several columns could hold one part of a row, and their values differ."""

    def __init__(self, part: str, rivals: list[str]) -> None:
        super().__init__(f"the {part} could be {' or '.join(map(repr, rivals))}. Set data.columns.{part}")
        self.rivals = rivals


def find(part: str, row: Row, chosen: str | None) -> tuple[str | None, Any]:
    """The column for `part` and its value, or two Nones. `chosen` is the column that the recipe names, if any."""
    column = chosen or _infer(part, row)
    if column is None:
        return None, None
    if (value := look_up(row, column)) is MISSING:
        raise RowError(f"there is no column '{column}' for the {part}. This row has {list(row)}")
    return column, value


def require(part: str, row: Row, chosen: str | None) -> tuple[str, Any]:
    """As `find`, but a row without the part is an error."""
    column, value = find(part, row, chosen)
    if column is None:
        raise RowError(f"a row needs '{part}', but this one has {list(row)}. Name the column in data.columns.{part}")
    return column, value


def look_up(row: Row, column: str) -> Any:
    """A column's value, whatever its case and spacing, or `MISSING`. `a.b` looks inside `a`."""
    if column in row:
        return row[column]
    value: Any = row
    for step in column.split("."):
        value = as_structure(value)
        inner = {plain_name(name): cell for name, cell in value.items()} if isinstance(value, dict) else {}
        if (value := inner.get(plain_name(step), MISSING)) is MISSING:
            break
    return value


def as_answer(column: str | None, value: Any) -> Any:
    """The answer in a column's value: for a worked solution, its final answer. None if the text is empty."""
    if column == VERL_ANSWER or value is None or isinstance(value, list | dict):
        return value  # verl's rewards expect what was stored
    return gold_answer_in(as_text(value).strip()) or None


def spreadsheet_answer(cell: Any, row: dict[str, Any], decimal_mark: str | None, delimiter: str) -> Any:
    """The answer in a CSV or TSV cell, where numbers and lists are text. One that is in doubt is refused."""
    if not isinstance(cell, str):
        return cell
    if _NO_VALUE.fullmatch(cell):
        return None
    listed = as_structure(cell)
    if isinstance(listed, list) and all(isinstance(item, str) for item in listed):  # [0, 1] is an interval
        if any(re.search(r"[\a\b\f\v\t\r]", item) for item in listed):
            raise RowError(f"a backslash in the answer {cell:.60} is read as an escape. Double each one in a list")
        return listed or cell
    if decimal_mark == "," and _GROUPED_WITH_POINTS.fullmatch(cell):
        cell = cell.replace(".", "").replace(",", ".")
    if decimal_mark is None and _NUMBER_WITH_COMMA.fullmatch(cell.partition("E")[0]):
        raise RowError(
            f"the comma in the answer '{cell}' may be a decimal mark. Set data.decimal_mark=\".\" if it is not, and "
            'data.decimal_mark="," if it is'
        )
    # Spreadsheets save with semicolons where the comma is the decimal mark.
    if decimal_mark is None and delimiter == ";" and _THOUSANDS_WITH_POINTS.fullmatch(cell):
        raise RowError(
            f"the point in the answer '{cell}' may group thousands. Set data.decimal_mark=\",\" if it does, and "
            'data.decimal_mark="." if it is a decimal mark'
        )
    # (3) may also be an option's label, and then the problem shows it.
    may_be_negative = _ACCOUNTANTS_NEGATIVE.fullmatch(cell)
    if may_be_negative and not any(cell in other and other.strip() != cell for other in row.values()):
        raise RowError(f"the answer {cell} may be a negative number. Write it plainly, with any minus sign in front")
    if _DATE_EITHER_WAY.fullmatch(cell):
        raise RowError(f"the answer {cell} may have its day or its month first. Write it as year-month-day")
    if _MADE_A_DATE.fullmatch(cell):
        raise RowError(f"the answer {cell} may be a fraction that a spreadsheet took for a date. Write it out as text")
    if _SHORTENED_BY_EXCEL.fullmatch(cell):
        raise RowError(f"the answer {cell} is a long number that a spreadsheet has cut short. Save it with every digit")
    if not _PRINTED_FLOAT.fullmatch(cell):
        return cell
    digits = format(Decimal(cell), "f")
    return digits.rstrip("0").removesuffix(".") if "." in digits else digits


def pass_rate(row: Row, decimal_mark: str | None) -> float:
    """The row's pass rate. A spreadsheet may have saved it as a percentage."""
    if (value := look_up(row, PASS_RATE)) is MISSING:
        raise RowError(f"there is no column '{PASS_RATE}' to choose rows by. `moerl audit --output` writes one")
    text = as_text(value).strip().replace(decimal_mark or ".", ".")
    with suppress(ArithmeticError):
        rate = Decimal(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        if 0 <= rate <= 1:
            return float(rate)
    advice = '. For a decimal comma, set data.decimal_mark=","' if "," in text else ""
    raise RowError(f"the {PASS_RATE} '{text:.40}' is not a number from 0 to 1{advice}")


def is_blank(value: Any) -> bool:
    """Whether a cell is empty: None, NaN, white space or an empty list."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any) -> str:
    """A cell as text, with lists and mappings as JSON."""
    if is_blank(value):
        return ""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return number_text(value) if type(value) in (int, float) else str(value)


def number_text(number: float) -> str:
    """A number in plain digits. A table with an empty cell makes 42.0 of 42, and NaN of that cell: both are undone."""
    if isinstance(number, int):
        return str(number)
    return format(Decimal(repr(number)).normalize(), "f") if math.isfinite(number) else ""


def as_structure(value: Any) -> Any:
    """The list or mapping in a text cell, as JSON or as pandas writes it. Any other value is returned as it is."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        parsed = _python_literal(value.strip())
    return value if parsed is None or is_too_deep(parsed) else parsed


def _infer(part: str, row: Row) -> str | None:
    """The column for `part`, by its name. Empty columns yield to filled ones, and those of one rank must agree."""
    ranks = _candidates(part, tuple(row))
    if not ranks:
        return None
    column = ranks[0][0]
    for rank in ranks:
        filled = [name for name in rank if not is_blank(row[name])]
        if len(filled) > 1 and len({_comparable(part, row[name]) for name in filled}) > 1:
            raise RivalColumnsError(part, filled)
        if filled:
            if rank is ranks[0] or _can_stand_in(part, row[column], filled[0], row[filled[0]]):
                column = filled[0]
            break
    return VERL_ANSWER if plain_name(column) == "reward_model" and not is_blank(row[column]) else column


@functools.lru_cache(maxsize=256)
def _candidates(part: str, columns: tuple[str, ...]) -> list[list[str]]:
    return [found for rank in _NAMES[part] if (found := [name for name in columns if plain_name(name) in rank])]


def _comparable(part: str, value: Any) -> str:
    text = as_text(value).strip()
    return gold_answer_in(text) if part == "answer" else text


def _can_stand_in(part: str, empty: Any, column: str, value: Any) -> bool:
    """Whether a column of a later rank is as good as the empty one before it."""
    if part == "response":
        return not isinstance(empty, str)  # an empty text is a response, though a useless one
    if part == "answer" and plain_name(column) in ("solution", "output"):
        text = as_text(value).strip()
        return gold_answer_in(text) != text or len(text.split()) == 1  # a proof is no answer
    return True


def _python_literal(text: str) -> list[Any] | dict[Any, Any] | None:
    """The list or mapping that Python or NumPy printed as `text`, or None."""
    if len(text) > TEXT_CHARACTERS or not text.endswith(("]", "}")):
        return None
    if "dtype=object)" in text:
        text = _NESTED_ARRAY.sub("", text)
    # Without its commas, Python would join an array's strings into one.
    text = _ITEM.sub(lambda item: f"{item[1]}," if item[2] else item[1], text)
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of LaTeX's backslashes
        parsed = ast.literal_eval(text)
        json.dumps(parsed)  # fails for a set, and for the ... of a shortened array
        return parsed if isinstance(parsed, list | dict) else None
    return None
