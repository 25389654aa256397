"""Two function tools. The model sees their names, parameters and docstrings."""

import asyncio

from moerl.data import generated


async def lookup(key: int) -> str:
    """Get a key's value.

    Args:
        key: The number to look up.
    """
    await asyncio.sleep(0.1)  # in place of a request to a service. Other episodes go on meanwhile
    return generated.lookup(key)


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return a + b
