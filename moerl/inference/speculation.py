"""vLLM's n-gram speculation: its settings, and the drafts that it makes, for `moerl verify` to check against."""

from collections.abc import Iterator
from typing import Any

_LONGEST_MATCH = 5


def server_config(tokens: int) -> dict[str, Any]:
    """vLLM's `--speculative-config` for drafts of so many `tokens`."""
    # vLLM verifies a whole draft even where nothing matches, so a match of one token costs no more than none.
    return {
        "method": "ngram",
        "num_speculative_tokens": tokens,
        "prompt_lookup_min": 1,
        "prompt_lookup_max": _LONGEST_MATCH,
    }


def drafts(prompt: list[int], response: list[int]) -> Iterator[int]:
    """For each of the response's tokens, the token that a draft which began there would propose.

    That is what last followed the longest match of the text's end, or without any match, the last token again.
    """
    tokens, followers = prompt + response, dict[tuple[int, ...], int]()
    for end in range(1, len(tokens)):
        endings = [tuple(tokens[start:end]) for start in range(max(0, end - _LONGEST_MATCH), end)]
        if end >= len(prompt):
            yield next((followers[ending] for ending in endings if ending in followers), tokens[end - 1])
        followers.update(dict.fromkeys(endings, tokens[end]))
