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
from typing import TextIO
from urllib.parse import quote, quote_plus, unquote

_MASK = "***"
# Shorter values are ordinary words too often. A variable whose name says that it is secret gets the lower bound.
_SHORTEST_NAMED, _SHORTEST = 4, 12
_SECRET_NAME = re.compile(
    r"KEY|SECRET|PASSW|PASSPHRASE|CREDENTIAL|COOKIE|WEBHOOK|TOKEN(?!S|IZ)|_PWD|(?<![A-Z])(PASS|PW|PAT|AUTH|DSN)(?![A-Z])",
    re.IGNORECASE,
)
_PUBLIC_NAME = re.compile(r"USER|LOGNAME|HOSTNAME|TERM|LANG|(LC|XDG|SLURM|CONDA|VIRTUAL_ENV|CUDA|NCCL|PYTHON)\w*")
_NOT_SECRET = re.compile(r"true|false|none|null|empty|\d{1,5}", re.IGNORECASE)
_PATH_OR_URL = re.compile(r"[/~.]|[\w+]+://")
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
"""A program may take a secret out of its environment once it has read it."""


def redact(text: str) -> str:
    """For text that may quote an exception. A variable's value becomes its name, so that little is lost."""
    text = _replace(text, _values(_environment(), named_only=False))
    for pattern in _CREDENTIALS:
        text = pattern.sub(lambda match: _with_group(match, _MASK), text)
    return _URL_PATH.sub(lambda match: _with_group(match, _KEY_IN_PATH.sub(_MASK, match[1])), text)


def redact_known(text: str) -> str:
    """For text that the model reads, whose URLs and words must survive. Only the environment's sure secrets go."""
    return _replace(text, [pair for pair in _values(_environment(), named_only=True) if len(pair[0]) >= _SHORTEST])


def redact_output() -> None:
    """From now on, redact what this process prints, such as the tracebacks that a user's code logs for itself."""
    sys.stdout, sys.stderr = _RedactedLines.around(sys.stdout), _RedactedLines.around(sys.stderr)


class _RedactedLines(io.TextIOWrapper):
    """A line is held until it is whole, because a secret may be written in pieces."""

    _held = ""

    @classmethod
    def around(cls, stream: TextIO) -> "_RedactedLines":
        return cls(stream.buffer, stream.encoding, "backslashreplace")

    def write(self, text: str) -> int:
        self._held += text
        if text.endswith(("\n", "\r")):
            self.flush()
        return len(text)

    def flush(self) -> None:
        held, self._held = self._held, ""
        super().write(redact(held))
        super().flush()


def _environment() -> frozenset[tuple[str, str]]:
    return _AT_START | frozenset(os.environ.items())


@functools.lru_cache(maxsize=2)
def _values(environment: frozenset[tuple[str, str]], named_only: bool) -> list[tuple[str, str]]:
    """Each spelling of each secret, longest first, with what replaces it."""
    found: dict[str, str] = {}
    for name, value in sorted(environment):
        value = value.strip()
        secrets = [match[1] for pattern in _CREDENTIALS for match in pattern.finditer(value)]
        secrets += [part for secret in secrets for part in unquote(secret).split(":")]
        secrets += [key for path in _URL_PATH.findall(value) for key in _KEY_IN_PATH.findall(path)]
        secrets = [secret for secret in secrets if len(secret) >= 2 * _SHORTEST_NAMED]
        if _SECRET_NAME.search(name):
            if len(value) >= _SHORTEST_NAMED and not _NOT_SECRET.fullmatch(value):
                secrets += [value, *(part for part in re.split(r"[\s,;\"]+", value) if len(part) >= _SHORTEST)]
        elif len(value) >= _SHORTEST and not (named_only or _PUBLIC_NAME.fullmatch(name) or _PATH_OR_URL.match(value)):
            secrets.append(value)
        for secret in secrets:
            raw = os.fsencode(secret)
            spellings = secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(raw), quote_plus(raw)
            found |= dict.fromkeys(spellings, f"[${name}]")
    return sorted(found.items(), key=lambda pair: -len(pair[0]))


def _replace(text: str, values: list[tuple[str, str]]) -> str:
    for secret, stand_in in values:
        text = text.replace(secret, stand_in)
    return text


def _with_group(match: re.Match[str], replacement: str) -> str:
    return match.string[match.start() : match.start(1)] + replacement + match.string[match.end(1) : match.end()]
