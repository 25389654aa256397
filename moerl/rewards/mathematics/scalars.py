"""Reading single values from normalised text. Each reader gives None for text that is not of its type."""

import math
import re
from fractions import Fraction

from moerl.rewards.mathematics import notation
from moerl.rewards.mathematics.units import NUMBER_WORDS
from moerl.rewards.mathematics.values import Date, Either, Formula, Number, Numeral, Ratio, Text, Time, Value

_SIGN = r"(?P<sign>[-+]?) ?"
_DECIMAL = re.compile(
    rf"{_SIGN}(?P<digits>\d+\.?\d*|\.\d+)"
    r"(?:[eE](?P<e>[-+]?\d{1,3})| ?[*x] ?10 ?\^ ?(?:\{ ?(?P<braced>[-+]?\d{1,3}) ?\}|(?P<bare>-?\d{1,3})))?"
)
_FRACTION = re.compile(
    rf"{_SIGN}(?:(?P<whole>\d+)(?: | ?(?=\\)))?"
    r"(?:(?P<a>\d+) ?/ ?(?P<b>\d+)|\\frac ?(?:\{(?P<c>\d+)\}|(?P<d>\d)) ?(?:\{(?P<e>\d+)\}|(?P<f>\d)))"
)
_REPEATING = re.compile(rf"{_SIGN}(\d*)\.(\d*) ?\\(?:overline|bar|dot) ?(?:\{{(\d+)\}}|(\d))")
_NUMERAL = re.compile(
    r"(?P<sign>-?)\(?(?P<digits>\d[\dA-F.]*|[A-F][\dA-F]+)\)?"
    r"(?: ?_ ?\{? ?\(?(?:base )?(?P<low>\d+|[a-z]+)\)? ?\}?| \(?(?:in )?base[ -](?P<spelt>\d+|[a-z]+)\)?)"
)
_TIME = re.compile(r"(\d\d?)(?: ?: ?([0-5]\d)(?::([0-5]\d))?)? ?(?:([ap])(?:\. ?)?m\.?|(o'clock))?", re.IGNORECASE)
_MONTHS = ["january", "february", "march", "april", "may", "june", "july", "august", "september", "october"]
_MONTHS += ["november", "december"]
_DAY, _MONTH, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th)?", r"(?P<month>[a-z]{3,})\.?", r"(?:,? ?(?P<year>\d{4}))?"
_DATES = [
    re.compile(pattern)
    for pattern in (
        r"(?P<year>\d{4})([-/])(?P<month>\d\d?)\2(?P<day>\d\d?)",
        r"(?P<month>\d\d?)([-/])(?P<day>\d\d?)\2(?P<year>\d{4})",
        r"(?P<month>\d\d?)/(?P<day>\d\d?)/(?P<year>\d\d)",
        r"(?P<day>\d\d?)([-/.])(?P<month>\d\d?)\2(?P<year>\d{4})",
        rf"{_MONTH} (?:the )?{_DAY}{_YEAR}",
        rf"(?:the )?{_DAY} (?:of )?{_MONTH}{_YEAR}",
    )
]


def number(text: str) -> Number | None:
    if found := _DECIMAL.fullmatch(text):
        power = Fraction(10) ** int(found["e"] or found["braced"] or found["bare"] or 0)
        places = len(found["digits"].partition(".")[2])
        return Number(Fraction(found["sign"] + found["digits"]) * power, power / 10**places if places else None)
    if found := _FRACTION.fullmatch(text):
        top, bottom = int(found["a"] or found["c"] or found["d"]), int(found["b"] or found["e"] or found["f"])
        if not bottom or (found["whole"] and top >= bottom):  # a mixed number's fraction is proper
            return None
        size = int(found["whole"] or 0) + Fraction(top, bottom)
    elif found := _REPEATING.fullmatch(text):
        cycle = found[4] or found[5]
        size = Fraction(f"0{found[2]}.{found[3]}") + Fraction(int(cycle), (10 ** len(cycle) - 1) * 10 ** len(found[3]))
    else:
        return _number_in_words(text)
    return Number(-size if found["sign"] == "-" else size)


def _number_in_words(text: str) -> Number | None:
    match [NUMBER_WORDS.get(word) for word in re.split("[ -]", text.lower())]:
        case [int(value)]:
            return Number(Fraction(value))
        case [int(tens), int(ones)] if tens >= 20 and 0 < ones < 10:
            return Number(Fraction(tens + ones))
    return None


def numeral(text: str) -> Numeral | None:
    if found := re.fullmatch("0(?:x([0-9a-fA-F]+)|b([01]+))", text):
        return Numeral((found[1] or found[2]).upper().lstrip("0"), 16 if found[1] else 2)
    if not (found := _NUMERAL.fullmatch(text)):
        return None
    digits, name = found["digits"], found["low"] or found["spelt"]
    base = int(name) if name.isdigit() else NUMBER_WORDS.get(name, 0)
    if base < 2 or (base <= 10 and re.search("[A-F]", digits)):  # 2A_1 is a multiple of a variable
        return None
    return Numeral(found["sign"] + digits.lstrip("0"), base)


def time(text: str) -> Value | None:
    found = _TIME.fullmatch(text)
    if not found or not any(found.groups()[1:]) or int(found[1]) > (12 if found[4] else 24):
        return None
    hour, minute, second = (int(part or 0) for part in found.groups()[:3])
    if found[4]:
        return Time(hour % 12 + (12 if found[4] in "pP" else 0), minute, second, True)
    clock = Time(hour, minute, second, False)
    if minute >= 10 and not found[3] and math.gcd(hour, minute) == 1:  # a ratio would be in its lowest terms
        return Either(clock, Ratio((Formula(f"{hour}/{minute}"),)))
    return clock


def date(text: str) -> Date | None:
    """In figures, the month comes before the day unless it cannot."""
    for found in filter(None, (pattern.fullmatch(text.lower()) for pattern in _DATES)):
        name, day = found["month"], int(found["day"])
        by_name = next((place for place, month in enumerate(_MONTHS, 1) if month.startswith(name)), 0)
        month = int(name) if name.isdigit() else by_name
        if 1 <= month <= 12 and 1 <= day <= 31:
            return Date(int(found["year"]) if found["year"] else None, month, day)
    return None


def dashed(text: str) -> Either | None:
    """10-20 is more often a range or a score than a difference, and 20-30 is another."""
    if not re.fullmatch(r"\d+(?: ?- ?\d+)+", text):
        return None
    return Either(Text(text.replace(" ", "")), Formula(text))


def words(text: str) -> Text | None:
    """Three letters in a row are taken as text, or an anagram would pass as the same product."""
    runs = re.findall(r"[^\W\d_]+", text)
    if not re.fullmatch(r"""(?:[^\W\d_]|[ .'"!-])+""", text) or not runs:
        return None
    if re.search("[-!']", text) and not any(notation.is_word(run) or run.lower() in ("yes", "no") for run in runs):
        return None
    if max(map(len, runs)) < 3 and text.isascii() and runs[0].lower() != "no":
        return None
    return Text(" ".join(runs).casefold())
