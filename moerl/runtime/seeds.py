"""Seeds as a function of what they are for, so that no random state needs saving or depends on the layout."""

import hashlib


def derive_seed(run_seed: int, *purpose: str | int) -> int:
    """A 62-bit seed for this purpose.

    Engines give sample i `seed + i`, which still fits an int64 and meets no other group's.
    """
    digest = hashlib.blake2b(repr((run_seed, *purpose)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 2
