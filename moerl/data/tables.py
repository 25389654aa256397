"""Rows from files and data sets, one at a time, each with its line or number."""

import codecs
import csv
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from moerl.config import limits
from moerl.config.data import Source
from moerl.data.problem import is_too_deep, plain_name
from moerl.errors import InputError

Rows = Iterator[tuple[int, dict[str, Any]]]

DELIMITED = (".csv", ".tsv")
_SUFFIXES = (".jsonl", ".ndjson", ".json", *DELIMITED, ".parquet")
_TITLE_LINES = 20
_SPACE = re.compile(r"\s*")


def suffix_of(source: Source) -> str:
    return "." + source.path.lower().removesuffix(".gz").rpartition(".")[2]


def read_rows(source: Source, known_columns: Collection[str], held_out: bool = False) -> Rows:
    """A CSV file's header is the line with the most `known_columns`."""
    path, suffix = Path(source.path).expanduser(), suffix_of(source)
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
            rows = _data_set(source, path, held_out)
        elif suffix == ".parquet":
            rows = _parquet(path)
        else:
            rows = _delimited(path, known_columns) if suffix in DELIMITED else _json(path)
        if (first := next(rows, None)) is None:
            raise InputError(f"{source.path}: there are no rows.")
        for line, row in itertools.chain([first], rows):
            if is_too_deep(row):
                raise InputError(f"{source.path}:{line}: the row is nested more than {limits.NESTING} deep.")
            yield line, row
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{source.path}: {getattr(error, 'strerror', None) or error}.") from None
    except UnicodeError:
        line = 1
        with suppress(OSError, EOFError, zlib.error), _open_text(path, errors="replace") as stream:
            line = next((number for number, text in enumerate(_lines(path, stream), start=1) if "\ufffd" in text), 1)
        raise InputError(f"{path}:{line}: this is neither UTF-8 nor UTF-16. Save the file as UTF-8.") from None


def _open_text(path: Path, errors: str = "strict") -> IO[str]:
    opener: Any = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rb") as stream:
        is_wide = stream.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return opener(path, "rt", encoding="utf-16" if is_wide else "utf-8-sig", errors=errors)


def _lines(path: Path, stream: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(partial(stream.readline, limits.ROW_CHARACTERS + 1), ""), start=1):
        if len(line) > limits.ROW_CHARACTERS:
            raise InputError(f"{path}:{number}: a line may have at most {limits.ROW_CHARACTERS:,} characters.")
        yield line


def _whole(path: Path, stream: IO[str]) -> str:
    if len(text := stream.read(limits.DOCUMENT_CHARACTERS + 1)) > limits.DOCUMENT_CHARACTERS:
        raise InputError(
            f"{path}: one JSON document may have at most {limits.DOCUMENT_CHARACTERS:,} characters. "
            "Save it with one row on each line."
        )
    return text


def _json(path: Path) -> Rows:
    with _open_text(path) as stream:
        first = next((line for line in _lines(path, stream) if line.strip()), "").strip()
        is_one_document = first.startswith("[") or first == "{"
        stream.seek(0)
        for line, value in _json_values(path, _whole(path, stream)) if is_one_document else _json_lines(path, stream):
            if not isinstance(value, dict):
                raise InputError(f"{path}:{line}: a row must be a JSON object, but this is {str(value)[:40]!r}.")
            yield line, value


def _json_lines(path: Path, stream: IO[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(_lines(path, stream), start=1):
        if line := line.strip().removeprefix("\ufeff"):  # joined files keep their byte-order marks
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}:{number}: {_not_json(error)}") from None


def _json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """The items of an array, or objects one after another. A line that holds several numbers them as rows."""

    def skip(position: int, mark: str = "") -> int:
        position = _SPACE.match(text, position).end()  # type: ignore[union-attr]
        return skip(position + 1) if mark and text.startswith(mark, position) else position

    decode, in_array = json.JSONDecoder().raw_decode, text[skip(0)] == "["
    position, line, counted, number = skip(0, "["), 1, 0, 0
    while position < len(text) and not (in_array and text[position] == "]"):
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decode(text, position)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}:{getattr(error, 'lineno', line)}: {_not_json(error)}") from None
        number, position = max(line, number + 1), skip(position, ",")
        yield number, value
    if text[position:].strip() != "]" * in_array:
        raise InputError(f"{path}:{line}: not valid JSON (the array is cut short, or something follows it).")


def _delimited(path: Path, known_columns: Collection[str]) -> Rows:
    csv.field_size_limit(limits.ROW_CHARACTERS)
    with _open_text(path) as stream:
        rest = _lines(path, stream)
        opening = list(itertools.islice(rest, _TITLE_LINES))
        if not "".join(opening).strip():
            return
        start, delimiter = _find_header(path, opening, known_columns)
        is_spaced = f"{delimiter} " in opening[start]
        lines = itertools.chain(opening[start:], rest)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
        line = start + 1
        try:
            header = [name.strip() for name in next(reader)]
            names = [plain_name(name) for name in header if name]
            if len(set(names)) < len(names):
                raise InputError(f"{path}:{line}: the header repeats a column's name. Rename one.")
            width = max(index for index, name in enumerate(header, start=1) if name)
            line = start + reader.line_num + 1
            for cells in reader:
                if any(map(str.strip, cells[width:])):
                    raise csv.Error(f"it has more cells than the header; quote any that holds '{delimiter}'")
                if any(map(str.strip, cells)) and [cell.strip("\ufeff ") for cell in cells] != header:
                    pairs = itertools.zip_longest(header, cells, fillvalue="")
                    yield line, {name: cell for name, cell in pairs if name}
                line = start + reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{path}:{line}: this row cannot be read: {error}.") from None


def _find_header(path: Path, lines: list[str], known_columns: Collection[str]) -> tuple[int, str]:
    def merit(choice: tuple[int, str]) -> tuple[int, int]:
        cells = next(csv.reader([lines[choice[0]]], delimiter=choice[1], skipinitialspace=True), [])
        return len({plain_name(cell) for cell in cells}.intersection(known_columns)), -choice[0]

    delimiters = "\t,;|" if ".tsv" in path.suffixes else ",;\t|"
    best = max(itertools.product(range(len(lines)), delimiters), key=merit)
    if not merit(best)[0]:
        raise InputError(
            f"{path}:1: no header names a known column, such as {' or '.join(list(known_columns)[:2])}; the file "
            f"begins {lines[0].strip()[:60]!r}. Add a header, or name your columns in data.columns."
        )
    return best


def _parquet(path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    with path.open("rb") as stream:
        try:
            batches = pyarrow.parquet.ParquetFile(stream).iter_batches(1024)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), start=1)
        except pyarrow.ArrowException as error:
            raise InputError(f"{path}: not a readable Parquet file ({error}).") from None


def _data_set(source: Source, path: Path, held_out: bool) -> Rows:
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
        wanted = [source.split] if source.split else ["test", "validation"] if held_out else ["train"]
        if not (found := [name for name in wanted if name in splits]):
            raise InputError(f"{source.path} has no split '{wanted[0]}'. Set split to one of: {', '.join(splits)}.")
        splits = splits[found[0]]
    batches = splits.with_format("arrow").iter(1024)
    yield from enumerate((row for batch in batches for row in batch.to_pylist()), start=1)


def _not_json(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})."
    return f"not valid JSON ({error})."
