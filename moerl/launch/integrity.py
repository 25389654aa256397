"""Whether a checkpoint's files are all there, before any rank tries to load them."""

from pathlib import Path

from torch.distributed.checkpoint import FileSystemReader

from moerl.errors import InputError


def require_whole(checkpoint: Path) -> None:
    try:
        pieces = FileSystemReader(checkpoint).read_metadata().storage_data.values()
        ends = {piece.relative_path: piece.offset + piece.length for piece in sorted(pieces, key=lambda p: p.offset)}
        short = [name for name, end in ends.items() if (checkpoint / name).stat().st_size < end]
    except Exception as error:  # a cut pickle can raise anything
        raise InputError(f"{checkpoint} is damaged ({error}). Restore it, or choose another --step.") from None
    if short:
        raise InputError(f"{checkpoint} is damaged ({short[0]} is cut short). Restore it, or choose another --step.")
