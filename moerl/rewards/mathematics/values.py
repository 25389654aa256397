"""The types that an answer is read into."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from moerl.rewards.mathematics.units import Unit


@dataclass(frozen=True)
class Number:
    value: Fraction
    last_place: Fraction | None = None
    """What its last digit is worth, if it was written with a decimal point."""


@dataclass(frozen=True)
class Numeral:
    """Digits with their base."""

    digits: str
    base: int


@dataclass(frozen=True)
class Formula:
    """An expression, or whatever has no other type. One that cannot be parsed is compared by its spelling."""

    text: str


@dataclass(frozen=True)
class Quantity:
    amount: "Value"
    unit: Unit


@dataclass(frozen=True)
class Ratio:
    quotients: tuple[Formula, ...]
    """Of each term and the next."""


@dataclass(frozen=True)
class Time:
    hour: int
    minute: int
    second: int
    is_of_day: bool
    """Whether a.m. or p.m. was given. The hour then counts to 24."""


@dataclass(frozen=True)
class Date:
    year: int | None
    month: int
    day: int


@dataclass(frozen=True)
class Choice:
    letter: str
    content: "Value | None" = None


@dataclass(frozen=True)
class Text:
    words: str


@dataclass(frozen=True)
class Several:
    """A set, or values that are all part of the answer, such as an equation's roots."""

    items: tuple["Value", ...]
    joiner: Literal[",", "and", "or", "set"]


@dataclass(frozen=True)
class Tuple:
    """A point or a vector. Two items may also be an open interval."""

    items: tuple["Value", ...]


@dataclass(frozen=True)
class Matrix:
    rows: tuple[Tuple, ...]


@dataclass(frozen=True)
class Interval:
    low: "Value"
    high: "Value"
    has_low: bool = False
    has_high: bool = False


@dataclass(frozen=True)
class Region:
    """A union of intervals."""

    intervals: tuple[Interval, ...]


@dataclass(frozen=True)
class Relation:
    """An equation or an inequality, as `difference` against zero."""

    difference: str
    sign: str
    r"""`=`, `\ne`, `<` or `\le`."""


@dataclass(frozen=True)
class Named:
    """A value with what it is the value of, as in `x = 3`, `x < 3` or `m + n = 7`."""

    name: str
    value: "Value"
    relation: Relation | None = None
    is_variable: bool = True
    """False for `m + n`: as a gold answer that is an equation, of which the right side alone says nothing."""
    is_solved: bool = True
    """Whether a variable is given a constant. No other form of the relation then counts, or the problem's own would."""


@dataclass(frozen=True)
class Chain:
    r"""A value written in several ways, as in `\frac{1}{3} \approx 0.33`. It is wrong unless each step holds."""

    items: tuple["Value", ...]
    signs: tuple[str, ...]


@dataclass(frozen=True)
class Either:
    """An ambiguous spelling. The unusual reading counts only against the usual reading of the other side."""

    usual: "Value"
    unusual: "Value"


type Value = (
    Number | Numeral | Formula | Quantity | Ratio | Time | Date | Choice | Text
    | Several | Tuple | Matrix | Region | Relation | Named | Chain | Either
)  # fmt: skip
