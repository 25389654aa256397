"""The types that an answer is read into (`Value` is any of them), and the reader of units.

A unit is whatever may follow an amount: scale words, a unit of measure, and the things that were counted. Those are
told by grammar, since no list could hold them: a plural and its adjectives. Any other word is `unproven`.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Literal

from moerl.data.qualifiers import DOUBTS, MULTIPLES, NUMBER_WORDS, OPERATIONS, PARTS, SCALES
from moerl.rewards.mathematics import notation
from moerl.rewards.mathematics.notation import UPRIGHT

CURRENCIES = {"$": "dollar", "€": "euro", "£": "pound", "¥": "yen", "₹": "rupee", "Rs": "rupee"}

_PREFIXES = {"": "", "n": "nano", "μ": "micro", "m": "milli", "c": "centi", "d": "deci", "k": "kilo", "M": "mega"}
_PREFIXES |= {"G": "giga"}
# Commas separate the units. Each has its symbol, its name, and any other spellings.
_METRIC_UNITS = (
    "m meter metre, g gram gramme, s second, L liter litre, l liter, N newton, J joule, W watt, V volt, A ampere amp,"
    "Hz hertz, Pa pascal, K kelvin, mol mole, eV electronvolt, C coulomb, F farad, T tesla, Ω ohm, cal calorie, B byte"
)
# These take no prefix. Each has its name, and any other spellings.
_OTHER_UNITS = (
    "inch inches in, foot feet ft, yard yd, mile mi, acre, hectare ha, unit, pound lb £, ounce oz, ton tonne t,"
    "gallon gal, quart qt, pint, cup, second sec, minute min, hour hr h, day d, week wk, month, year yr, degree deg °,"
    "radian rad, percent pct %, dollar usd $, cent ¢, euro eur €, yen ¥, rupee rs ₹, yuan, kilometer kms,"
    "kilogram kgs kilo, atmosphere atm, erg, rpm, kwh, angstrom Å, ordinal st nd rd th"
)
_SYMBOLS = {
    short + symbol: prefix + name
    for symbol, name, *_ in map(str.split, _METRIC_UNITS.split(","))
    for short, prefix in _PREFIXES.items()
}
_NAMES = {
    prefix + name: prefix + names[0]
    for _, *names in map(str.split, _METRIC_UNITS.split(","))
    for name in names
    for prefix in _PREFIXES.values()
} | {name: names[0] for names in map(str.split, _OTHER_UNITS.split(",")) for name in names}
_ABBREVIATED = {"mph": "mi/h", "kph": "km/h", "kmph": "km/h", "cc": "cm^3", "per cent": "percent"}
# Any other short symbol, such as m or mg, could be a product of variables unless it is set as text.
_NEVER_VARIABLES = re.compile(
    "[cmk]m|kg|m[lL]|k[JW]|[kM]Pa|[kMG]?(?:Hz|eV)|mol|k?cal|ft|yds?|mi|in|lbs?|oz|hrs?|yrs?|mins?|secs?|gal|deg|rad"
    r"|atm|rpm|kWh|USD|ergs?|\W"
)
_POWERS = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
_POWERS_AFTER = {"squared": 2, "cubed": 3}
_LINKS = re.compile("of|the|in|on|for|at|from|with|by")
# What may close a quantity without saying what was counted.
_CLOSERS = re.compile(
    "total|all|altogether|overall|combined|together|only|exactly|left|remaining|remains?|apiece|them|today|away|apart"
    "|old|older|younger|long|longer|shorter|tall|taller|wide|high|deep|thick|heavier|lighter|faster|slower|farther"
    "|ago|later|earlier|daily|weekly|monthly|yearly|annually|hourly|average|respectively|needed|required|sold|saved|spent"
)
_PLURAL = re.compile(r"[a-z]+(?<![sui])(?<!ward)s|[a-z]*(?:men|children|people|fish)|menus|[a-z]*(?:sk|ax|iw|ham)is")
# The nouns that count without a plural's ending, and the units that are never compared with another spelling.
_UNMARKED_NOUNS = re.compile(
    "teeth|mice|geese|dice|oxen|sheep|deer|moose|cattle|bison|salmon|trout|shrimp|squid|swine|fruit|candy|staff|police"
    "|[a-z]*craft|offspring|cacti|fungi|radii|foci|loci|nuclei|alumni|larvae|bacteria|criteria|[a-z]+hedra|pence|change"
    "|cash|profit|interest|won|baht|rand|renminbi|rmb|gbp|inr|jpy|cny|cad|aud|chf|celsius|centigrade|fahrenheit|grade"
    "|place|floor|term|db|psi|bar|mbar|torr|mmhg|au|[kmg]?pc|ly|[kmg]yr|[mμ]?jy|mag|arcsec|arcmin|sr|dyne?|gauss|amu"
    "|k?da|ppm|ppb|btu|hp|wb|bq|sv|gy|nm|ns|[kmgt]b|[kmg]?bps|bpm|mpg|fps|tsp|tbsp|qt|pt|fl|henry|horsepower|stone"
    "|[个只本人元角分天名条张块件次种岁年月日米克吨度倍辆棵页位台支朵头匹颗根把箱袋瓶秒周].{0,4}"
    "|[千厘毫分]米|千克|公[里斤顷]|小时|分钟|[平立]方.+"
)
_NEVER_UNITS = re.compile(
    r"n?or|and|not?|never|nope|is|isn|are|was|be|it|if|but|unless|except|either|else|otherwise|instead|as|yes|its|this"
    r"|\w+(?:ab|ib|ke|ent|ual)ly|might|may|[cw]ould|should|can|cannot|will|must|does|did|has|seems|fails|wait|sorry"
    r"|think|guess|unsure|wrong|incorrect|false|invalid|least|most|tops|oops|sometimes|always|besides|whereas|too"
    r"|max|maximum|minimum|excluded|million\w+|milliard\w*|hälften?|.*(?:以[上下内]|的|左右).*"
    r"|than|to|up|over|under|above|below|onwards?|etc|plus|minus|negative|divided|multiplied|twice|thrice|gross|fold"
    r"|root|power|inverse|reciprocal|mod|modulo|base|binary|octal|hex|hexadecimal|grand|μ|.*[十百千万亿半或不].*"
    r"|doubles|triples|negatives|reciprocals|inverses|exceeds|differs|大概|可能|也许"
    rf"|{DOUBTS}|{MULTIPLES}|{OPERATIONS}|{notation.GREEK}|(?:{'|'.join(NUMBER_WORDS)})+"
)
_TOKEN = re.compile(rf"({UPRIGHT}?)([^\W\d_]+|[°%$€£¥₹¢/])\.?(?: ?\^ ?(?:\{{ ?(-?\d) ?\}}|(-?\d)))?(?:-(?=\w\w)|[ *]*)")
_MOST_TOKENS = 7


@dataclass(frozen=True)
class Number:
    """An exact rational number."""

    value: Fraction
    last_place: Fraction | None = None
    """What its last digit is worth, if it was written with a decimal point."""


@dataclass(frozen=True)
class Numeral:
    """A number written as digits in a stated base."""

    digits: str
    base: int


@dataclass(frozen=True)
class Formula:
    """An expression, or whatever has no other type. One that cannot be parsed is compared by its spelling."""

    text: str


@dataclass(frozen=True)
class Unit:
    """What follows an amount, such as "km/h", "million dollars" or "red apples"."""

    measures: frozenset[tuple[str, int]] = frozenset()
    """The units of measure, each with its power."""
    nouns: frozenset[str] = frozenset()
    """The stems of the words for what was counted."""
    scale: int = 1
    """The factor that words such as "million" give the amount."""
    may_be_variables: bool = False
    """Whether the same letters could be a product of variables, as in 5mg."""
    is_required: bool = False
    """Whether the amount means something else without it, as with "thirds"."""
    unproven: frozenset[str] = field(default=frozenset(), compare=False)
    """The stems of words that could mean anything. An answer may have one only if the problem or the gold one does."""

    @property
    def is_percent(self) -> bool:
        return self.measures == {("percent", 1)}

    def with_currency(self, sign: str) -> "Unit":
        return replace(self, measures=self.measures | {(CURRENCIES[sign], 1)})

    def matches(self, other: "Unit") -> bool:
        """Whether two units agree. One may say more than the other, as "red apples" does beside "apples".

        Units are never converted, since the conversion may be what the problem asks for.
        """
        if not (self.nouns <= other.nouns or other.nouns <= self.nouns):
            return False
        fewer, more = sorted((self.measures, other.measures), key=len)
        is_money_or_count = all(name in CURRENCIES.values() for name, _ in fewer)
        return fewer == more or (is_money_or_count and fewer == {pair for pair in more if pair[1] > 0})


@dataclass(frozen=True)
class Quantity:
    """An amount with its unit."""

    amount: "Value"
    unit: Unit


@dataclass(frozen=True)
class Ratio:
    """A ratio of two or more terms, such as 2:3:5."""

    quotients: tuple[Formula, ...]
    """Each term divided by the next."""


@dataclass(frozen=True)
class Time:
    """A time on the clock, such as 3:45 p.m."""

    hour: int
    minute: int
    second: int
    is_of_day: bool
    """Whether a.m. or p.m. was given. The hour then counts to 24."""


@dataclass(frozen=True)
class Date:
    """A calendar date, with or without its year."""

    year: int | None
    month: int
    day: int
    is_ambiguous: bool = False
    """Whether the day and the month could be each other, as in 03/04/2021. They are then kept in the written order."""


@dataclass(frozen=True)
class Choice:
    """An option of a multiple-choice question: its letter, and its content if the answer gives that."""

    letter: str
    content: "Value | None" = None


@dataclass(frozen=True)
class Text:
    """An answer that is compared as text, such as words, which are kept in lower case."""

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
    """A matrix, or a vector that is written as one."""

    rows: tuple[Tuple, ...]


@dataclass(frozen=True)
class Interval:
    """One interval of a `Region`. `has_low` and `has_high` say whether it includes each end."""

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
    r"""One of `=`, `\ne`, `<` or `\le`."""


@dataclass(frozen=True)
class Named:
    """A value with what it is the value of, as in `x = 3`, `x < 3` or `m + n = 7`."""

    name: str
    value: "Value"
    relation: Relation | None = None
    is_variable: bool = True
    """Whether the name is one variable. A gold `m + n = 7` is an equation, whose right side alone says nothing."""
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


def read_unit(text: str) -> Unit | None:
    """Return the unit that the whole text spells, or None if it is not one."""
    is_label = text.startswith("(") and text.endswith(")")
    tokens = _tokens(text[1:-1].strip() if is_label else text)
    if not tokens:
        return None
    scale = 1
    while tokens and (factor := SCALES.get(tokens[0][0].lower().removesuffix("s"))):
        scale, tokens = scale * factor, tokens[1:]

    # In 5t km and 3m \text{ meters}, the unit starts after the variable.
    ambiguous = [_may_be_variables(word, is_upright) for word, is_upright, _ in tokens if word != "/"]
    if ambiguous and ambiguous[0] and not all(ambiguous) and tokens[1][0] not in ("/", "per"):
        return None

    measures: Counter[str] = Counter()
    nouns: set[str] = set()
    power_sign, next_power, last_measure = 1, 1, ""
    is_certain = scale > 1  # that this is a unit, and not a product of variables
    for index, (word, is_upright, power) in enumerate(tokens):
        lower, is_last = word.lower(), index == len(tokens) - 1
        if lower in ("/", "per", "each") or (word in ("a", "an") and not is_last):
            power_sign, is_certain = -1, is_certain or lower != "/"
        elif lower in _POWERS and not is_last:
            next_power, is_certain = _POWERS[lower], True
        elif lower in _POWERS_AFTER and last_measure:
            measures[last_measure] *= _POWERS_AFTER[lower]
        elif last_measure == "degree" and lower in ("c", "f", "celsius", "centigrade", "fahrenheit"):
            nouns.add(f"°{lower[0]}")
        elif (name := _measure(word)) and (lower != "in" or is_last or not _is_filler(tokens[index + 1][0])):
            measures[name] += power_sign * next_power * power
            next_power, last_measure = 1, name
            is_certain = is_certain or not _may_be_variables(word, is_upright)
        elif _NEVER_UNITS.fullmatch(lower) or lower.removesuffix("s") in SCALES or power != 1:
            return None
        elif _is_noun(word, is_upright or is_certain, tokens[-1][0]):
            is_certain = True
            if not _is_filler(lower):
                nouns.add(stem(word))
        elif not _is_filler(lower) or is_last:
            return None
    if tokens and tokens[-1][0] == "/":
        return None
    is_certain = is_certain or ([word for word, _, _ in tokens] == ["m", "/", "s"])
    words = [word for word, _, _ in tokens]
    is_part = not is_label and any(re.fullmatch(PARTS, word.lower()) for word in words[:1])
    unproven = frozenset(_unproven(words)).intersection(nouns)
    return Unit(
        frozenset(measures.items()), frozenset(nouns), scale, not is_certain, is_part or not is_certain, unproven
    )


def leading_unit(clause: str) -> Unit | None:
    """Return the unit with which prose begins, such as the "km per hour" of "km per hour on the way back"."""
    text = notation.normalise(re.sub(r"^\((.*?)\).*", r"\1", clause))
    words = re.sub(r"(?<![^\s/])(?=[A-Za-z])", UPRIGHT, text).split()[:_MOST_TOKENS]
    for at, word in enumerate(map(notation.plain, words)):
        if _LINKS.fullmatch(word) or word in ("a", "A"):
            words = words[:at]
            break
    units = (read_unit(" ".join(words[:count])) for count in range(len(words), 0, -1))
    return next((unit for unit in units if unit and not unit.unproven), None)


def stem(word: str) -> str:
    """Return a noun without the ending in which its singular and plural differ."""
    return re.sub("(?:ies|es|s|ie|y|e)$", "", word.lower())


def _is_filler(word: str) -> bool:
    return bool(_LINKS.fullmatch(word) or _CLOSERS.fullmatch(word))


def _is_head(word: str) -> bool:
    """Whether a word's form shows that it names what was counted or measured."""
    is_german_noun = word.istitle() and not word.isascii() and word[-1].isascii()
    lower = word.lower()
    return bool(_measure(word) or _PLURAL.fullmatch(lower) or _UNMARKED_NOUNS.fullmatch(lower) or is_german_noun)


def _unproven(words: list[str]) -> Iterator[str]:
    """Yield the stems of the words that are not a counted noun, its adjectives, or what follows its "of" or "per"."""
    waiting, is_counted, free = list[str](), False, 0  # `free` is how many more words may be any noun
    for word in words:
        lower = word.lower()
        if lower in ("/", "per", "each") or (is_counted and lower in ("of", "a", "an", "the")):
            free = 2 if lower == "of" else 1
        elif _is_head(word):
            waiting, is_counted, free = [], True, int(_measure(word) == "ordinal")
        elif free and not _is_filler(lower) and not lower.endswith("ly"):
            free -= 1
        elif not _CLOSERS.fullmatch(lower):
            waiting.append(stem(word))
        if _LINKS.fullmatch(lower) or lower in ("/", "per", "each"):  # no later noun has these as its adjectives
            yield from waiting
            waiting = []
    yield from waiting


def _tokens(text: str) -> list[tuple[str, bool, int]] | None:
    """Split a unit into (word, whether it was set as text, power). None if it has other text, or too many words."""
    text = re.sub(r"\\frac\{ ?([^{}]*)\}\{ ?([^{}]*(?:\{\d\})?)\}", r"\1/\2", text)
    text = re.sub(rf"\\mu ?({UPRIGHT}?)", r"\1μ", text).replace(r"\Omega", "Ω").replace(r"\AA", "Å")
    for short, long in _ABBREVIATED.items():
        text = re.sub(rf"{UPRIGHT}?\b{short.replace(' ', f' {UPRIGHT}?')}\b", UPRIGHT + long, text)
    tokens, position = list[tuple[str, bool, int]](), 0
    while position < len(text):
        if not (token := _TOKEN.match(text, position)) or len(tokens) == _MOST_TOKENS:
            return None
        tokens.append((token[2], bool(token[1]), int(token[3] or token[4] or 1)))
        position = token.end()
    return tokens


def _measure(word: str) -> str | None:
    """Return the standard name of the unit of measure that a word or a symbol stands for, if any."""
    if word in _SYMBOLS or len(word) == 1:
        return _SYMBOLS.get(word) or _NAMES.get(word)
    lower = word.lower()
    return _NAMES.get(lower) or (_NAMES.get(lower.removesuffix("s")) if len(word) > 2 else None)


def _may_be_variables(word: str, is_upright: bool) -> bool:
    """Whether a unit's symbol, such as mg, could also be a product of variables."""
    return bool(_measure(word)) and not (is_upright or notation.is_word(word) or _NEVER_VARIABLES.fullmatch(word))


def _is_noun(word: str, is_in_text: bool, last_word: str) -> bool:
    if notation.is_word(word) or not word.isascii():
        return True
    is_adjective = len(word) == 3 and re.search("[aeiou]", word) and notation.is_word(last_word)  # 5 red apples
    return bool(is_adjective) or (len(word) > 1 and is_in_text)
