"""Telling a whole checkpoint from one that was cut, lost a file or had a byte changed, without loading it."""

import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from moerl.errors import InputError
from moerl.runs import files
from moerl.runs.formats import FORMAT_VERSION, require_known

CHECKSUMS = "checksums.json"
_BLOCK_BYTES, _THREADS = 2**22, 8


def seal(checkpoint: Path) -> None:
    """Record the files that are in it now."""
    names = sorted(path.name for path in checkpoint.iterdir())
    files.write_json(checkpoint / CHECKSUMS, {"format_version": FORMAT_VERSION, "crc32": _checksums(checkpoint, names)})


def damage_to(checkpoint: Path) -> str | None:
    """What is wrong with it, if anything. It reads every byte."""
    try:
        record = json.loads((checkpoint / CHECKSUMS).read_bytes())
        if not record["format_version"] >= 1:
            raise ValueError
        require_known(checkpoint / CHECKSUMS, record["format_version"])
        expected = dict(record["crc32"])
        found = _checksums(checkpoint, list(expected))
    except PermissionError as error:  # the files may be sound
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None
    except OSError as error:
        return f"{Path(error.filename or checkpoint).name}: {error.strerror}"
    except (ValueError, KeyError, TypeError):
        return f"{CHECKSUMS} cannot be read"
    return next((f"{name} is not as it was written" for name in expected if found[name] != expected[name]), None)


def require_whole(checkpoint: Path) -> None:
    if damage := damage_to(checkpoint):
        raise InputError(f"{checkpoint} is damaged ({damage}). Restore it, or choose another checkpoint.")


def _checksums(folder: Path, names: list[str]) -> dict[str, int]:
    def of_file(name: str) -> int:
        checksum = 0
        with (folder / name).open("rb") as stream:
            while block := stream.read(_BLOCK_BYTES):
                checksum = zlib.crc32(block, checksum)
        return checksum

    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(zip(names, pool.map(of_file, names), strict=True))
