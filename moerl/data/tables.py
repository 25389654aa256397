"""The rows of a source, one at a time: JSON, JSON Lines, CSV, TSV and Parquet files, and Hugging Face data sets.

Text files are taken as programs and people save them, with titles, wrappers and byte-order marks.
"""

import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import webencodings

from moerl.config.section import DOCUMENT_CHARACTERS, NESTING, ROW_CHARACTERS
from moerl.config.task import DELIMITED, Source
from moerl.data.problem import is_too_deep, plain_name
from moerl.errors import InputError

_SUFFIXES = (".jsonl", ".ndjson", ".json", *DELIMITED, ".parquet")
_TITLE_LINES = 20
_CHUNK_BYTES = 2**16
_SPACE = re.compile(r"\s*")
_TOTAL = re.compile(r"(Grand |Sub)?total:?", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d[\d.]*")

Rows = Iterator[tuple[int, dict[str, Any]]]
"""Rows, each after its line or number."""


def read_rows(source: Source, known_columns: Collection[str], held_out: bool = False) -> Rows:
    """The rows of a file or a data set.

    `known_columns` tell a CSV file's header from its title, and a JSON file's rows from what wraps them.
    """
    path, suffix = Path(source.path).expanduser(), source.suffix
    is_file = suffix in _SUFFIXES and not path.is_dir()
    for key, applies in (("subset", not is_file), ("split", not is_file), ("decimal_mark", suffix in DELIMITED)):
        if getattr(source, key) and not applies:
            raise InputError(f"{source.path}: this kind of source has no '{key}'. Remove the key.")
    if "*" in source.path and not path.exists():
        raise InputError(f"{source.path}: patterns are not expanded. Name the folder, or list the files.")
    if source.options:
        raise InputError(f"{source.path}: only a generated task has 'options'. Remove the key.")
    try:
        if not is_file:
            rows = _data_set_rows(source, path, held_out)
        elif suffix == ".parquet":
            rows = _parquet_rows(path)
        elif suffix in DELIMITED:
            rows = _delimited_rows(path, known_columns)
        else:
            rows = _json_rows(path, known_columns)
        if (first := next(rows, None)) is None:
            raise InputError(f"{source.path}: there are no rows.")
        for line, row in itertools.chain([first], rows):
            if is_too_deep(row):
                raise InputError(f"{source.path}:{line}: the row is nested more than {NESTING} deep.")
            yield line, row
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{source.path}: {getattr(error, 'strerror', None) or error}.") from None


def delimiter_of(path: Path, known_columns: Collection[str]) -> str:
    """The delimiter of a CSV or TSV file."""
    return _find_header(path, list(itertools.islice(_lines(path), _TITLE_LINES)), known_columns)[1]


def _text_pieces(path: Path) -> Iterator[str]:
    r"""The file's text in pieces, with every kind of line break as \n."""
    line, newlines = 1, io.IncrementalNewlineDecoder(None, translate=True)
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
        try:
            pieces, _ = webencodings.iter_decode(iter(partial(stream.read, _CHUNK_BYTES), b""), "utf-8", "strict")
            for piece in map(newlines.decode, pieces):
                line += piece.count("\n")
                yield piece
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise InputError(f"{path}:{line}: this is neither UTF-8 nor UTF-16. Save the file as UTF-8.") from None
    yield newlines.decode("", final=True)


def _lines(path: Path) -> Iterator[str]:
    number, begun, length = 1, list[str](), 0
    for piece in _text_pieces(path):
        for part in io.StringIO(piece):
            begun.append(part)
            if (length := length + len(part)) > ROW_CHARACTERS:
                raise InputError(f"{path}:{number}: a line may have at most {ROW_CHARACTERS:,} characters.")
            if part.endswith("\n"):
                yield "".join(begun)
                number, begun, length = number + 1, [], 0
    if begun:
        yield "".join(begun)


def _whole_text(path: Path) -> str:
    pieces, length = [], 0
    for piece in _text_pieces(path):
        pieces.append(piece)
        if (length := length + len(piece)) > DOCUMENT_CHARACTERS:
            raise InputError(
                f"{path}: one JSON document may have at most {DOCUMENT_CHARACTERS:,} characters. "
                "Save it with one row on each line."
            )
    return "".join(pieces)


def _json_rows(path: Path, known_columns: Collection[str]) -> Rows:
    first = next((line for line in _lines(path) if line.strip()), "").strip()
    is_one_document = first.startswith("[") or (first.startswith("{") and first.endswith(("{", "[", ",")))
    values = _json_values(path, _whole_text(path)) if is_one_document else _json_lines(path, _lines(path))
    head = list(itertools.islice(values, 2))
    is_lone_object = len(head) == 1 and first.startswith("{")
    if is_lone_object and (inside := _rows_inside(path, head[0][1], known_columns)) is not None:
        head = list(enumerate(inside, start=1))
    for line, value in itertools.chain(head, values):
        if not isinstance(value, dict):
            raise InputError(f"{path}:{line}: a row must be a JSON object, but this is {str(value)[:40]!r}.")
        yield line, value


def _rows_inside(path: Path, whole: dict[str, Any], known_columns: Collection[str]) -> list[Any] | None:
    """The table in a file's only object, in any of pandas's layouts or under a key. None if the object is a row."""

    def is_row(value: Any) -> bool:
        return isinstance(value, dict) and any(plain_name(name) in known_columns for name in value)

    values = list(whole.values())
    if is_row(whole):  # or else a column under each name
        if all(isinstance(column, dict) and column and all(map(str.isdecimal, column)) for column in values):
            indices = dict.fromkeys(index for column in values for index in column)
            return [{name: column.get(index) for name, column in whole.items()} for index in indices]
        is_listed = all(isinstance(column, list) and len(column) == len(values[0]) for column in values)
        if is_listed and not any(isinstance(cell, dict) for column in values for cell in column):
            return [dict(zip(whole, cells, strict=True)) for cells in zip(*values, strict=True)]
        return None
    if values and all(map(is_row, values)):
        return values
    names, table = whole.get("columns"), whole.get("data")
    if isinstance(names, list) and isinstance(table, list):
        if not all(isinstance(cells, list) and len(cells) == len(names) for cells in table):
            raise InputError(f"{path}: each row in 'data' must have one cell for each of the 'columns'.")
        return [dict(zip(map(str, names), cells, strict=True)) for cells in table]
    tables = [key for key, value in whole.items() if isinstance(value, list) and value and is_row(value[0])]
    if len(tables) > 1:
        raise InputError(f"{path}: there are rows under {' and '.join(map(repr, tables))}. Save each in its own file.")
    if not tables:
        return None
    shared = {key: value for key, value in whole.items() if isinstance(value, str)}  # such as a context for all rows
    return [shared | row if isinstance(row, dict) else row for row in whole[tables[0]]]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object's pairs as a dict. A key with two different values is refused."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        for key, value in pairs:
            if mapping[key] != value:
                raise ValueError(f"the key '{key}' has two values")
    return mapping


_JSON = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _json_lines(path: Path, lines: Iterable[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines, start=1):
        if line := line.strip().removeprefix("\ufeff"):  # joined files keep their byte-order marks
            try:
                yield number, _JSON.decode(line)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}:{number}: {_not_json(error)}") from None


def _json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """The items of an array, or objects one after another, by line. Several on one line are numbered as rows."""

    def skip(position: int, mark: str = "") -> int:
        position = _SPACE.match(text, position).end()  # type: ignore[union-attr]
        return skip(position + 1) if mark and text.startswith(mark, position) else position

    in_array = text[skip(0)] == "["
    position, line, counted, number = skip(0, "["), 1, 0, 0
    while position < len(text) and not (in_array and text[position] == "]"):
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = _JSON.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}:{getattr(error, 'lineno', line)}: {_not_json(error)}") from None
        number, position = max(line, number + 1), skip(position, ",")
        yield number, value
    if text[position:].strip() != ("]" if in_array else ""):
        raise InputError(f"{path}:{line}: not valid JSON (the array is cut short, or something follows it).")


def _not_json(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})."
    return f"not valid JSON ({error})."


def _delimited_rows(path: Path, known_columns: Collection[str]) -> Rows:
    """The rows of a CSV or TSV file."""
    csv.field_size_limit(ROW_CHARACTERS)
    rest = _lines(path)
    head = list(itertools.islice(rest, _TITLE_LINES))
    if not "".join(head).strip():
        return
    start, delimiter = _find_header(path, head, known_columns)
    is_spaced = f"{delimiter} " in head[start]
    lines = itertools.chain(head[start:], rest)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    line = start + 1
    try:
        header = [name.strip() for name in next(reader)]
        width = max(index for index, name in enumerate(header, start=1) if name)
        names = list(map(plain_name, header))
        repeated = [
            (names.index(name), index) for index, name in enumerate(names) if name and names.index(name) < index
        ]
        line = start + reader.line_num + 1
        for cells in reader:
            if any(map(str.strip, cells[width:])):
                raise csv.Error(f"it has more cells than the header; quote any that holds '{delimiter}'")
            if start + reader.line_num > line and _are_rows(cells, delimiter, width):
                raise csv.Error(
                    f'a quote (") opens a cell that runs to line {start + reader.line_num}, though each line looks '
                    "like a row. If it is part of the text, quote that cell and double it; if not, use JSON Lines"
                )
            if cells and _TOTAL.fullmatch(cells[0].strip()) and all(map(_is_sum, cells[1:])):
                raise csv.Error(f"'{cells[0]}' begins a spreadsheet's row of sums, not a problem. Remove it")
            is_filled = any(map(str.strip, cells)) and cells != ["```"]  # as copied from a chat or a README
            if is_filled and [cell.strip("\ufeff ") for cell in cells] != header:
                cells += [""] * (width - len(cells))
                if any(cells[one] != cells[other] for one, other in repeated):
                    raise InputError(f"{path}:{start + 1}: the header repeats a column's name. Rename one.")
                yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name}
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}:{line}: this row cannot be read: {error}.") from None


def _is_sum(cell: str) -> bool:
    return not any(map(str.isalpha, cell))


def _are_rows(cells: list[str], delimiter: str, width: int) -> bool:
    """Whether a row of several lines may be several rows, which two stray quotes have joined."""
    rows = [line.split(delimiter) for line in delimiter.join(cells).split("\n") if line]
    if width < 2 or len(rows) < 2 or any(len(row) != width or not row[0].strip() for row in rows):
        return False  # a line of code begins with its tab
    if any('"' in cell for cell in cells):
        return False  # it was doubled, by a program that knows how to quote
    # Prose and code have commas and semicolons of their own.
    return delimiter == "\t" or all(_NUMBER.fullmatch(row[-1]) for row in rows)


def _find_header(path: Path, lines: list[str], known_columns: Collection[str]) -> tuple[int, str]:
    """The index of the line with the most `known_columns`, which is the header, and its delimiter."""

    def score(choice: tuple[int, str]) -> tuple[int, int]:
        cells = next(csv.reader([lines[choice[0]]], delimiter=choice[1], skipinitialspace=True), [])
        return len({plain_name(cell) for cell in cells}.intersection(known_columns)), -choice[0]

    delimiters = "\t,;|" if ".tsv" in map(str.lower, path.suffixes) else ",;\t|"
    best = max(itertools.product(range(len(lines)), delimiters), key=score)
    if not score(best)[0]:
        raise InputError(
            f"{path}:1: no header names a known column, such as {' or '.join(list(known_columns)[:2])}; the file "
            f"begins {lines[0].strip()[:60]!r}. Add a header, or name your columns in data.columns."
        )
    return best


def _parquet_rows(path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    with path.open("rb") as stream:
        try:
            batches = pyarrow.parquet.ParquetFile(stream).iter_batches(1024)
            yield from _arrow_rows(batches)
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise InputError(f"{path}: not a readable Parquet file ({error}).") from None


def _data_set_rows(source: Source, path: Path, held_out: bool) -> Rows:
    if not path.is_dir() and (path.exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source.path)):
        raise InputError(f"{source.path} is not a folder, a hub name, or a file ending in {', '.join(_SUFFIXES)}.")
    import datasets  # slow to import

    try:
        is_saved = any((path / name).is_file() for name in ("dataset_dict.json", "state.json"))
        splits = datasets.load_from_disk(path) if is_saved else datasets.load_dataset(str(path), source.subset)
    except Exception as error:
        reason = " ".join(str(error).split())
        raise InputError(f"{source.path}: the data set cannot be loaded ({reason}). Does it need a subset?") from None
    if isinstance(splits, datasets.DatasetDict):
        usual = ["test", "validation"] if held_out else ["train"]
        wanted = [source.split] if source.split else usual
        if not (found := [name for name in wanted if name in splits]):
            raise InputError(f"{source.path} has no split '{wanted[0]}'. Set split to one of: {', '.join(splits)}.")
        splits = splits[found[0]]
    yield from _arrow_rows(splits.with_format("arrow").iter(1024))


def _arrow_rows(batches: Iterable[Any]) -> Rows:
    def with_short_floats(batch: Any) -> Any:
        """Widen float32 columns by way of their digits, so that 0.1 stays 0.1 and not 0.10000000149011612."""
        for index, field in enumerate(batch.schema):
            if field.type == "float32":
                batch = batch.set_column(index, field.name, batch[index].cast("string").cast("float64"))
        return batch

    return enumerate((row for batch in batches for row in with_short_floats(batch).to_pylist()), start=1)
