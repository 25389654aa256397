"""Keeping secrets out of what moerl prints and stores: the environment's values, and credentials in URLs and headers.

>>> redact("401 for https://me:hunter2@judge.example/v1?key=abc")
'401 for https://***@judge.example/v1?key=***'
"""

import functools
import io
import json
import os
import re
import sys
from collections.abc import Buffer, Iterator
from contextlib import suppress
from typing import Any, TextIO
from urllib.parse import quote, quote_plus, unquote

_MASK = "***"
# Shorter values are ordinary words too often. A variable whose name says that it is secret gets the lower bound.
_SHORTEST_NAMED, _SHORTEST = 4, 12
_SECRET_NAME = re.compile(
    r"KEY|SECRET|PASSW|PASSPHRASE|CREDENTIAL|COOKIE|WEBHOOK|TOKEN(?!S|IZ)|_PWD|(?<![A-Z])(PASS|PW|PAT|AUTH|DSN)(?![A-Z])",
    re.IGNORECASE,
)
_PUBLIC_NAME = re.compile(
    r"USER|LOGNAME|HOSTNAME|TERM|LANG|(LC|XDG|SLURM|CONDA|VIRTUAL_ENV|CUDA|NCCL|PYTHON|PYTEST)\w*"
)
_NOT_SECRET = re.compile(r"true|false|none|null|empty|\d{1,5}", re.IGNORECASE)
_PATH_OR_URL = re.compile(r"[/~.]|[\w+]+://")
# A part of JSON, of `k=v` pairs or of a list: perhaps a key, and then a quoted or a bare value.
_PART = re.compile(
    r"""(?:["']?([\w.-]{1,64})["']?\s*(?:=(?![=\s,;&]|$)|:(?!//))\s*)?"""
    r"""(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|([^\s,;&|"'{}\[\]]+))"""
)
# In each, the group is the secret.
_CREDENTIALS = [
    re.compile(pattern)
    for pattern in (
        r"://([^\s/:]{0,256}:\S{0,2048}|[^\s/]{1,2048})@",
        r"[?&#][\w.%\[\]-]{1,64}=([^\s&#'\"<>]+)",  # in any query, as urllib3 quotes them without their host
        r"(?i)\b(?:bearer|authorization\W{1,5}(?:basic|token)) +([\w.~+/=-]{8,})",
        r"(?i)(?:api[-_]?key|secret|password|token)['\"]? ?[:=] ?b?['\"]([^'\"\n]+)",
        r"\b(?:sk-|hf_|ghp_)([\w-]{20,})",  # OpenAI's and Anthropic's keys, Hugging Face's and GitHub's
    )
]
_URL_PATH = re.compile(r"(?:://[^\s/]{1,256}|\burl: )(/[^\s?#'\"]*)")
# Webhooks and some APIs have their key in the path.
_KEY_IN_PATH = re.compile(r"(?<=/)(?=[^/]*\d)[^/]{12,}|(?<=/)[A-Za-z]{24,}(?![^/])")

_AT_START = frozenset(os.environ.items())
"""The environment at import. A program may take a secret out of its environment once it has read it."""


def redact(text: str) -> str:
    """Remove secrets from text that may quote an exception. A variable's value becomes its name, so little is lost."""
    text = _replace(text, _secrets_of(_environment(), named_only=False))
    for pattern in _CREDENTIALS:
        text = pattern.sub(lambda match: _with_group(match, _MASK), text)
    return _URL_PATH.sub(lambda match: _with_group(match, _KEY_IN_PATH.sub(_MASK, match[1])), text)


def redact_values(value: Any) -> Any:
    """Remove secrets from every text in nested lists and mappings, such as a recipe. A key can betray one too."""
    if isinstance(value, dict):
        return {
            key: _MASK if isinstance(inner, str) and _SECRET_NAME.search(str(key)) else redact_values(inner)
            for key, inner in value.items()
        }
    if isinstance(value, list):
        return list(map(redact_values, value))
    return redact(value) if isinstance(value, str) else value


def is_named_secret(name: str, value: str) -> bool:
    """Return whether a setting's name says that this value of it is a secret."""
    return bool(_SECRET_NAME.search(name)) and not _NOT_SECRET.fullmatch(value)


def redact_known(text: str) -> str:
    """Remove only the environment's certain secrets, for text that the model reads: its URLs and words must survive."""
    return _replace(text, [pair for pair in _secrets_of(_environment(), named_only=True) if len(pair[0]) >= _SHORTEST])


def redact_output() -> None:
    """From now on, redact what this process prints, such as the tracebacks that a user's code logs for itself."""
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(_RedactedLines(stream), stream.encoding, "backslashreplace", write_through=True)
        for stream in (sys.stdout, sys.stderr)
    )


class _RedactedLines(io.BufferedWriter):
    """A byte stream that redacts. It holds a line until that is whole, as a secret may be written in pieces."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__(io.FileIO(stream.fileno(), "w", closefd=False))
        self._encoding, self._held = stream.encoding, bytearray()

    def write(self, data: Buffer) -> int:
        self._held += data
        if self._held.endswith((b"\n", b"\r")):
            self.flush()
        return memoryview(data).nbytes

    def flush(self) -> None:
        held, self._held = self._held, bytearray()
        super().write(redact(held.decode(self._encoding, "surrogateescape")).encode(self._encoding, "surrogateescape"))
        super().flush()


def _environment() -> frozenset[tuple[str, str]]:
    return _AT_START | frozenset(os.environ.items())


@functools.lru_cache(maxsize=2)
def _secrets_of(environment: frozenset[tuple[str, str]], named_only: bool) -> list[tuple[str, str]]:
    """Return each spelling of each secret in the environment, longest first, with what replaces it.

    With `named_only`, a value is not taken for a secret merely because it is long.
    """
    found: dict[str, str] = {}
    for name, value in sorted(environment):
        value = value.strip()
        secrets = [match[1] for pattern in _CREDENTIALS for match in pattern.finditer(value)]
        secrets += [part for secret in secrets for part in unquote(secret).split(":")]
        secrets += [key for path in _URL_PATH.findall(value) for key in _KEY_IN_PATH.findall(path)]
        secrets = [secret for secret in secrets if len(secret) >= 2 * _SHORTEST_NAMED]
        if _SECRET_NAME.search(name):
            if len(value) >= _SHORTEST_NAMED and not _NOT_SECRET.fullmatch(value):
                secrets += [value, *(part for _, part in _parts(value) if len(part) >= _SHORTEST)]
        elif not _PUBLIC_NAME.fullmatch(name):
            for key, part in [("", value), *_parts(value)]:
                if _SECRET_NAME.search(key):
                    is_secret = len(part) >= 2 * _SHORTEST_NAMED and not _NOT_SECRET.fullmatch(part)
                else:
                    is_secret = len(part) >= _SHORTEST and not (named_only or _PATH_OR_URL.match(part))
                if is_secret:
                    secrets.append(part)
        for secret in secrets:
            raw = os.fsencode(secret)
            spellings = secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(raw), quote_plus(raw)
            found |= dict.fromkeys(spellings, f"[${name}]")
    return sorted(found.items(), key=lambda pair: -len(pair[0]))


def _parts(value: str) -> Iterator[tuple[str, str]]:
    """Yield what a program may parse out of a variable's value, each part with its key if it has one."""
    for key, quoted, single_quoted, bare in _PART.findall(value):
        with suppress(ValueError):
            quoted = json.loads(f'"{quoted}"').encode(errors="replace").decode()
        yield key, quoted or single_quoted or bare
        if key and bare:  # such as `id:secret`, which is also used whole
            yield from (("", piece) for piece in (key, *bare.split(":")) if re.search(r"\d", piece))
        yield from _parts(quoted or single_quoted)


def _replace(text: str, values: list[tuple[str, str]]) -> str:
    for secret, stand_in in values:
        text = text.replace(secret, stand_in)
    return text


def _with_group(match: re.Match[str], replacement: str) -> str:
    """Return the matched text with its first group replaced."""
    return match.string[match.start() : match.start(1)] + replacement + match.string[match.end(1) : match.end()]
