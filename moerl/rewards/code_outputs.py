"""The comparison of what a program prints or returns with what is expected.

Whole numbers are compared exactly, however large. Decimals get the tolerance that contests' judges give them.
"""

import itertools
import json
import re
from decimal import Decimal
from typing import Any

# With a leading zero it is a string of digits, such as a binary one. Without a point or a sign, `1e3` is hexadecimal.
_NUMBER = re.compile(r"(?!-?[0-9]+[eE][0-9])-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]{1,3})?")
_ROUNDED_PLACES = 5
"""A value with this many decimals or more was probably rounded to them."""
_ROUNDED = re.compile(rf"[0-9]\.[0-9]{{{_ROUNDED_PLACES}}}")
_ABSOLUTE, _RELATIVE = Decimal("1e-6"), Decimal("1e-9")


def has_rounded_numbers(expected: str) -> bool:
    """Whether an output has rounded decimals. If any test's has, the problem is about reals, and `2` is 2.000000."""
    return _ROUNDED.search(expected) is not None


def same_output(printed: str, expected: str, is_real: bool) -> bool:
    """Whether a program printed what is expected, line by line and apart from spacing. `is_real` widens tolerances."""
    printed_lines, expected_lines = (
        [line.split() for line in text.strip().splitlines()] for text in (printed, expected)
    )
    if list(map(len, printed_lines)) != list(map(len, expected_lines)):
        return False
    words = zip(itertools.chain(*printed_lines), itertools.chain(*expected_lines), strict=True)
    return all(word == wanted or _same_number(word, wanted, is_real) for word, wanted in words)


def same_results(printed: str, readings: str) -> bool:
    """Whether the calls' results, a line of JSON each in `printed`, match one of the lists in the JSON `readings`."""
    try:
        results, is_real = [_load_json(line) for line in printed.splitlines()], has_rounded_numbers(readings)
        return any(_same_value(results, reading, is_real) for reading in _load_json(readings))
    except (ValueError, ArithmeticError, RecursionError):
        return False


def _load_json(text: str) -> Any:
    return json.loads(text, parse_float=Decimal, parse_int=Decimal)


def _same_number(word: str, expected: str, is_real: bool) -> bool:
    are_numbers = _NUMBER.fullmatch(word) and _NUMBER.fullmatch(expected)
    return bool(are_numbers) and _is_near(Decimal(word), Decimal(expected), is_real)


def _same_value(value: Any, expected: Any, is_real: bool) -> bool:
    if value == expected:
        return True
    if isinstance(value, Decimal) and isinstance(expected, Decimal):
        return _is_near(value, expected, is_real)
    if isinstance(value, list) and isinstance(expected, list) and len(value) == len(expected):
        return all(_same_value(*pair, is_real) for pair in zip(value, expected, strict=True))
    if isinstance(value, dict) and isinstance(expected, dict) and value.keys() == expected.keys():
        return all(_same_value(value[key], expected[key], is_real) for key in expected)
    return False


def _is_near(value: Decimal, expected: Decimal, is_real: bool) -> bool:
    """Whether a number is the expected one: exactly if both are whole, and otherwise within a judge's tolerance."""
    places = -int(expected.as_tuple().exponent)
    are_whole = places == 0 and int(value.as_tuple().exponent) >= 0
    if are_whole or max(value.adjusted(), expected.adjusted()) > 1000:  # past that, a difference may overflow
        return value == expected
    error, size = abs(value - expected), abs(expected)
    if places >= _ROUNDED_PLACES and error <= Decimal(5).scaleb(-places - 1):
        return True
    allowed = max(_ABSOLUTE, _RELATIVE * size) if is_real else max(Decimal("1e-9"), Decimal("1e-14") * size)
    if places == 0:
        allowed = min(allowed, _ABSOLUTE)
    return error < allowed and (not size or error < size / 1000)  # 0 must not pass for a small number
