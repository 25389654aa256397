"""Turning token ids into text. For long responses, the tokenizer's own `decode` is the collector's largest cost."""

from collections.abc import Callable
from typing import Any

from tokenizers import decoders
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


def decoder_of(tokenizer: Any) -> Callable[[list[int]], str]:
    """A function that gives what `tokenizer.decode` does. A plain byte-level tokenizer's only joins known bytes."""
    is_plain = all(
        getattr(type(tokenizer), name) is getattr(PreTrainedTokenizerFast, name) for name in ("decode", "_decode")
    )
    if not is_plain or tokenizer.clean_up_tokenization_spaces:
        return tokenizer.decode
    if not isinstance(tokenizer.backend_tokenizer.decoder, decoders.ByteLevel):
        return tokenizer.decode
    known = _TokenBytes(tokenizer.backend_tokenizer)
    return lambda ids: b"".join(map(known.__getitem__, ids)).decode(errors="replace")


class _TokenBytes(dict[int, bytes]):
    """Each token's bytes, found when they are first asked for. An id that only pads the vocabulary has none."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def __missing__(self, token: int) -> bytes:
        text = self._backend.id_to_token(token) or ""
        is_encoded = all(character in _BYTE_OF for character in text)  # an added token may be ordinary text
        return self.setdefault(token, bytes(map(_BYTE_OF.__getitem__, text)) if is_encoded else text.encode())
