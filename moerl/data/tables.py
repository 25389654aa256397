"""Rows from files and data sets, one at a time, each with its line or number."""

import itertools
import re
import zlib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from moerl.config import limits
from moerl.config.data import DELIMITED, Source
from moerl.data.problem import is_too_deep
from moerl.data.text_tables import Rows, delimited_rows, json_rows
from moerl.errors import InputError

_SUFFIXES = (".jsonl", ".ndjson", ".json", *DELIMITED, ".parquet")


def read_rows(source: Source, known_columns: Collection[str], held_out: bool = False) -> Rows:
    """`known_columns` tell a CSV file's header from its title, and a JSON file's rows from what wraps them."""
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
            rows = _data_set(source, path, held_out)
        elif suffix == ".parquet":
            rows = _parquet(path)
        else:
            rows = (delimited_rows if suffix in DELIMITED else json_rows)(path, known_columns)
        if (first := next(rows, None)) is None:
            raise InputError(f"{source.path}: there are no rows.")
        for line, row in itertools.chain([first], rows):
            if is_too_deep(row):
                raise InputError(f"{source.path}:{line}: the row is nested more than {limits.NESTING} deep.")
            yield line, row
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{source.path}: {getattr(error, 'strerror', None) or error}.") from None


def _parquet(path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    with path.open("rb") as stream:
        try:
            batches = pyarrow.parquet.ParquetFile(stream).iter_batches(1024)
            yield from _arrow_rows(batches)
        except (pyarrow.ArrowException, UnicodeError) as error:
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
    yield from _arrow_rows(splits.with_format("arrow").iter(1024))


def _arrow_rows(batches: Iterable[Any]) -> Rows:
    def with_short_floats(batch: Any) -> Any:
        """By way of its digits, a float32 0.1 becomes 0.1 and not 0.10000000149011612."""
        for index, field in enumerate(batch.schema):
            if field.type == "float32":
                batch = batch.set_column(index, field.name, batch[index].cast("string").cast("float64"))
        return batch

    return enumerate((row for batch in batches for row in with_short_floats(batch).to_pylist()), start=1)
