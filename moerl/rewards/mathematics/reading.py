r"""The reader that turns an answer's text into a typed value, from its outermost structure inwards.

`x = 3 \text{ or } x = 8` becomes `Several` values, each a `Number` that is `Named` x. Nothing is dropped on the way:
text that fits no type stays in a `Formula`, where it keeps the answer from matching.

`read` normalises the text, and `_read_value` tries the readers in turn. Each returns None for text not of its type.
"""

import functools
import itertools
import math
import re
from dataclasses import replace
from fractions import Fraction

from moerl.data.qualifiers import NUMBER_WORDS
from moerl.rewards.mathematics import notation
from moerl.rewards.mathematics.notation import UPRIGHT, plain, split
from moerl.rewards.mathematics.values import (
    CURRENCIES,
    Chain,
    Choice,
    Date,
    Either,
    Formula,
    Interval,
    Matrix,
    Named,
    Number,
    Numeral,
    Quantity,
    Ratio,
    Region,
    Relation,
    Several,
    Text,
    Time,
    Tuple,
    Unit,
    Value,
    read_unit,
)

# Single values.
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
        r"(?P<year>\d{4})([-/])(?P<month>\d\d?)\2(?P<day>\d\d?)(?:[ t]00:00(?::00(?:\.0+)?)?z?)?",
        r"(?P<month>\d\d?)([-/.])(?P<day>\d\d?)\2(?P<year>\d{4})",
        r"(?P<month>\d\d?)/(?P<day>\d\d?)/(?P<year>\d\d)",
        r"(?P<day>\d\d?)([-/.])(?P<month>\d\d?)\2(?P<year>\d{4})",
        r"(?P<day>\d\d?)/(?P<month>\d\d?)/(?P<year>\d\d)",
        rf"{_MONTH} (?:the )?{_DAY}{_YEAR}",
        rf"(?:the )?{_DAY} (?:of )?{_MONTH}{_YEAR}",
    )
]

# Structures of values, and quantities.
_BELOW_ALL, _ABOVE_ALL = Formula(r"-\infty"), Formula(r"\infty")
_REALS = r"\\mathbb ?\{?R\}?"
_OR, _AND = (rf",? ?(?<![A-Za-z{UPRIGHT}]){UPRIGHT}?{word}(?![A-Za-z])" for word in ("(?:or|OR|或)", "(?:and|和)"))
_THOUSANDS = re.compile(r"(?<![\d.^_])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
_LEAD_IN = re.compile(rf"^(?:\\approx|=|{UPRIGHT}?(?:approximately |about |exactly |answer ?:)) ?", re.IGNORECASE)
_CHOICE = re.compile(
    rf"(?:{UPRIGHT}?(?i:option|choice) )?(?:[(\[] ?{UPRIGHT}?([A-Ja-j]) ?[)\]][.:]?"
    rf"|{UPRIGHT}?([A-J])(?: ?[.:)]| -(?= {UPRIGHT}?[A-Z][a-z]{{2}})|$"
    rf"|(?= \({UPRIGHT}?(?:[\d.]+\)|[A-Za-z]{{4}})))|{UPRIGHT}?([a-j])\))"
    r"(?: (.+)|((?<=\))[\d$].*))?"
)
_ANOTHER_CHOICE = re.compile(
    r"(?<![\w)}])\([A-Ja-j]\)|(?:^| )[A-J][.:)] |\b(?:or|and|maybe|perhaps|possibly) \(?[A-J]\b"
    r"|(?i:\b(?:also|actually|rather|instead|wait|no|option|choice|(?:answer|option|choice) is)),? \(?[A-J]\b"
    r"|^\(?[A-J](?:\W+[A-J])*\W*$"
    r"|^\(?(?:or|and|maybe|perhaps|is(?! (?:the )?(?:correct|right))|(?:wrong|incorrect)\)?$)\b|^[,;/*+=^]"
)
_MATRIX = re.compile(r"(.*?)[(\[]? ?\\begin\{([pb]?matrix|array)\}(?:\{[lcr| ]+\})?(.*)\\end\{\2\} ?[)\]]?")
_COMMAND_END = "(?![A-Za-z])"
_INEQUALITY = rf"[<>]|\\(?:le|ge|ne){_COMMAND_END}"
_MIRRORED = {">": "<", r"\ge": r"\le"}
_NAME = re.compile(rf"{notation.VARIABLE}|[A-Z] ?[A-Z]|[A-Za-z]{{4,}}(?: [A-Za-z]{{2,}})*(?<=[a-z])")
_DENIAL = re.compile(r"\b(?:not|never|cannot|wrong)\b", re.IGNORECASE)
_CURRENCY = re.compile(rf"(-?) ?({'|'.join(map(re.escape, CURRENCIES))})\.? ?(?=[-\d.\\])(.+)")
_UNIT_START = re.compile(rf"(?<![A-Za-z{UPRIGHT}])(?:{UPRIGHT}|[^\W\d_]|\\(?:mu|Omega|AA|frac))|[°%$€£¥₹¢/]|(?<= )\(")
_LONGEST_UNIT = 80


@functools.lru_cache(maxsize=4096)
def read(text: str) -> Value:
    """Read an answer's text into a value. If commas may group thousands or separate items, both readings stay."""
    text = notation.normalise(text)
    outer = set(notation.outer_positions(text))

    def joined(number: re.Match[str]) -> str:
        """Drop a number's commas, unless they may separate a tuple's items, as in (2,251). No item is written 000."""
        in_braces = re.search(r"(?<!\\)\{$", text[: number.start()]) and number.start() > 1
        is_one_number = number.start() in outer or in_braces or ",0" in number[0]
        return number[0].replace(",", "") if is_one_number else number[0]

    grouped = _THOUSANDS.sub(joined, text)
    if grouped == text or re.search(r",0\d\d", text):
        return _read_value(grouped)
    return Either(_read_value(grouped), _read_value(text))


def read_number(text: str) -> Number | None:
    """Read a decimal, a fraction, a mixed number, a repeating decimal, or a number below 100 in words."""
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


def intervals_of(value: Value) -> tuple[Interval, ...]:
    """Return a value as intervals of the real line. A single value is an interval of one point."""
    match value:
        case Region(intervals):
            return intervals
        case Tuple((low, high)):
            return (Interval(low, high),)
        case Several(items, joiner) if joiner != "and":
            return tuple(interval for item in items for interval in intervals_of(item))
        case Named(_, inner):
            return intervals_of(inner)
    return (Interval(value, value, True, True),)


def scaled(value: Number | Formula, factor: Fraction) -> Number | Formula:
    """Return a number or a formula multiplied by `factor`."""
    if isinstance(value, Number):
        return Number(value.value * factor, value.last_place and value.last_place * factor)
    return Formula(f"({value.text})*({factor})")


def _read_value(text: str) -> Value:
    """Read normalised text with the first reader that accepts it, or else as a `Formula`."""
    text = _LEAD_IN.sub("", text.strip())
    for scalar in (read_number, _read_numeral, _read_time, _read_date, _read_dashed):
        if value := scalar(plain(text)):
            return value
    for reader in (
        _read_choice, _read_several, _read_equation, _read_inequality, _read_plus_minus,
        _read_region, _read_bracketed, _read_matrix, _read_ratio, _read_compound,
    ):  # fmt: skip
        if value := reader(text):
            return value
    return _read_quantity(text) or _read_words(plain(text)) or Formula(text)


def _number_in_words(text: str) -> Number | None:
    match [NUMBER_WORDS.get(word) for word in re.split("[ -]", text.lower())]:
        case [int(value)]:
            return Number(Fraction(value))
        case [int(tens), int(ones)] if tens >= 20 and 0 < ones < 10:
            return Number(Fraction(tens + ones))
    return None


def _read_numeral(text: str) -> Numeral | None:
    """Read digits with their base, such as 0x1F, 101_2 or "101 in base 2"."""
    if found := re.fullmatch("0(?:x([0-9a-fA-F]+)|b([01]+))", text):
        return Numeral((found[1] or found[2]).upper().lstrip("0"), 16 if found[1] else 2)
    if not (found := _NUMERAL.fullmatch(text)):
        return None
    digits, name = found["digits"], found["low"] or found["spelt"]
    base = int(name) if name.isdigit() else NUMBER_WORDS.get(name, 0)
    if base < 2 or (base <= 10 and re.search("[A-F]", digits)):  # 2A_1 is a multiple of a variable
        return None
    return Numeral(found["sign"] + digits.lstrip("0"), base)


def _read_time(text: str) -> Value | None:
    """Read a time on the clock. One such as 3:10 may also be a ratio."""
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


def _read_date(text: str) -> Date | None:
    """Read a date. One whose figures could be in either order equals only the same figures."""
    for found in filter(None, (pattern.fullmatch(text.lower()) for pattern in _DATES)):
        name, day = found["month"], int(found["day"])
        by_name = next((place for place, month in enumerate(_MONTHS, 1) if month.startswith(name)), 0)
        month = int(name) if name.isdigit() else by_name
        if 1 <= month <= 12 and 1 <= day <= 31:
            is_ambiguous = bool(notation.AMBIGUOUS_DATE.fullmatch(text))
            return Date(int(found["year"]) if found["year"] else None, month, day, is_ambiguous)
    return None


def _read_dashed(text: str) -> Either | None:
    """Read numbers joined by dashes. 10-20 is more often a range or a score than a difference, and is not 20-30."""
    if not re.fullmatch(r"\d+(?: ?- ?\d+)+", text):
        return None
    return Either(Text(text.replace(" ", "")), Formula(text))


def _read_words(text: str) -> Text | None:
    """Read words. Three letters in a row are taken as text, or an anagram would pass as the same product."""
    runs = re.findall(r"[^\W\d_]+", text)
    if not re.fullmatch(r"""(?:[^\W\d_]|[ .'"!-])+""", text) or not runs:
        return None
    if re.search("[-!']", text) and not any(notation.is_word(run) or run.lower() in ("yes", "no") for run in runs):
        return None
    if max(map(len, runs)) < 3 and text.isascii() and runs[0].lower() != "no":
        return None
    return Text(" ".join(runs).casefold())


def _read_choice(text: str) -> Choice | None:
    """Read a multiple-choice letter and any content after it, unless that content offers another choice."""
    if not (found := _CHOICE.fullmatch(text)):
        return None
    letter, content = (found[1] or found[2] or found[3]).upper(), found[4] or found[5]
    if content is None:
        return Choice(letter)
    if re.fullmatch("(?i:both|neither) [A-J] (?:and|nor) [A-J]", plain(content)):  # an option about the others
        return Choice(letter, Formula(content))
    return None if _ANOTHER_CHOICE.search(plain(content)) else Choice(letter, _read_value(content))


def _read_several(text: str) -> Value | None:
    """Read values that are separated by commas, semicolons, "and" or "or"."""
    cases, _ = split(text, f"{_OR}|;")
    if len(cases) > 1 and all(case.count("=") > 1 for case in cases):  # x = 1, y = 2 or x = 2, y = 1
        return Several(tuple(map(_read_value, cases)), "or")
    parts, separators = split(text, f"{_OR}|{_AND}|[,;]")
    if len(parts) == 1 or not all(parts):
        return None
    items = _read_items(parts)
    if isinstance(first := items[0], Named) and not any(isinstance(item, Named) for item in items[1:]):
        items = (first, *(Named(first.name, item) for item in items[1:]))
    if any(re.search("or|OR|或", separator) for separator in separators):
        return Several(items, "or")
    if set(separators) <= {",", ";"}:
        return Several(items, ",")
    return _join_bounds(items) or Several(items, "and")


def _read_items(parts: list[str]) -> tuple[Value, ...]:
    return tuple(_read_value(signed) for part in parts for signed in _with_each_sign(part))


def _with_each_sign(text: str) -> list[str]:
    r"""Return the text once for each choice of signs. Each \pm is chosen separately, unless a \mp ties them."""
    if not re.search(rf"\\(?:pm|mp){_COMMAND_END}", text) or text.count(r"\pm") > 4:
        return [text]
    if r"\mp" in text:
        return [text.replace(r"\pm", one).replace(r"\mp", other) for one, other in ("+-", "-+")]
    return [signed for sign in "+-" for signed in _with_each_sign(text.replace(r"\pm", sign, 1))]


def _read_plus_minus(text: str) -> Several | None:
    r"""Read a value with \pm as the values that it stands for."""
    if text.startswith(r"\{") or len(texts := _with_each_sign(text)) == 1:
        return None
    return Several(tuple(map(_read_value, texts)), ",")


def _join_bounds(items: tuple[Value, ...]) -> Named | None:
    """Join two bounds on one variable, such as x > 1 and x < 3, into an interval."""
    match items:
        case (Named(name, Region((one,))), Named(other_name, Region((other,)))) if name == other_name:
            for low, high in ((one, other), (other, one)):
                if low.high == _ABOVE_ALL and high.low == _BELOW_ALL:
                    return Named(name, Region((Interval(low.low, high.high, low.has_low, high.has_high),)))
    return None


def _is_name(text: str) -> bool:
    """Whether the text names one quantity: a variable, a segment such as AB, or words."""
    is_product = len(text) >= 4 and text.isalpha() and not notation.is_word(text)
    return bool(_NAME.fullmatch(plain(text))) and not is_product and not _DENIAL.search(plain(text))


def _is_label(text: str) -> bool:
    r"""Whether the text may be what was asked for, like m + n or \sin x, and not an equation's side, like 2x or |x|."""
    operators = re.sub(rf"\\(?:frac|{notation.FUNCTIONS})|{notation.VARIABLE}", "", plain(text))
    return bool(re.fullmatch(r"[-+*/:(){}\[\], ]*", operators)) and not _DENIAL.search(plain(text))


def _is_constant(text: str) -> bool:
    value = _read_value(text)
    amount = value.amount if isinstance(value, Quantity) else value
    return isinstance(amount, Number) or not notation.has_variable(amount.text if isinstance(amount, Formula) else text)


def _read_equation(text: str) -> Value | None:
    r"""Read sides joined by =, \approx or \in: as named values, a chain of equal constants, or a relation."""
    sides, signs = split(text, rf"=|\\(?:approx|in){_COMMAND_END}")
    if len(sides) == 1 or not all(sides):
        return None
    if several := _read_plus_minus(text):
        return several
    if len(sides) == 2 and _is_name(sides[1]) and _is_constant(sides[0]):
        sides.reverse()
    left, values = sides[0], tuple(map(_read_value, sides[1:]))
    if not _is_name(left) and all(map(_is_constant, sides)):
        return Chain((_read_value(left), *values), tuple(signs))
    value = values[0] if len(values) == 1 else Chain(values, tuple(signs[1:]))
    if (names := notation.enclosed(left)) and isinstance(value, Tuple) and signs == ["="]:
        coordinates = zip(split(names[1], ",")[0], value.items, strict=False)
        if len(named := [Named(notation.spelling(name), item) for name, item in coordinates]) == len(value.items):
            return Several(tuple(named), ",")
    relation = Relation(f"({left})-({sides[1]})", "=") if signs == ["="] else None
    if _is_name(left):
        is_solved = _is_constant(sides[-1])
        is_product = not is_solved and re.fullmatch("[A-Z] ?[A-Z]", left)  # AB = 5 is a length, but PV = nRT a law
        return Named(notation.spelling(left), value, relation, not is_product, is_solved)
    if _is_label(left):
        return Named(notation.spelling(left), value, relation, is_variable=False, is_solved=False)
    return relation


def _read_inequality(text: str) -> Value | None:
    """Read an inequality as the region that it allows a variable, or else as a relation."""
    sides, signs = split(text, _INEQUALITY)
    if len(sides) == 1 or not all(sides):
        return None
    if all(sign in _MIRRORED for sign in signs):
        sides, signs = sides[::-1], [_MIRRORED[sign] for sign in reversed(signs)]
    closed = [sign == r"\le" for sign in signs]
    if len(sides) == 3 and set(signs) <= {"<", r"\le"} and _is_name(sides[1]):
        return Named(
            notation.spelling(sides[1]), Region((Interval(_read_value(sides[0]), _read_value(sides[2]), *closed),))
        )
    if len(sides) > 2:
        return None
    relation = Relation(f"({sides[0]})-({sides[1]})", signs[0])
    for name, bound in (sides, sides[::-1]):
        if _is_name(name):
            below = Interval(_BELOW_ALL, _read_value(bound), has_high=closed[0])
            above = Interval(_read_value(bound), _ABOVE_ALL, has_low=closed[0])
            allowed = below if name == sides[0] else above
            intervals = (below, above) if signs == [r"\ne"] else (allowed,)
            return Named(notation.spelling(name), Region(intervals), relation, is_solved=_is_constant(bound))
    return relation


def _read_region(text: str) -> Value | None:
    """Read the real line, the empty set, a union, or the real line without one point."""
    if re.fullmatch(rf"{_REALS}|(?i:all real(?: number)?s)", plain(text)):
        return Region((Interval(_BELOW_ALL, _ABOVE_ALL),))
    if re.fullmatch(r"\\emptyset|\\?\{ ?\\?\}|(?i:no (?:real )?(?:solution|root)s?|(?:the )?empty set)", plain(text)):
        return Several((), "set")
    if len(parts := split(text, rf"\\cup{_COMMAND_END}|(?<=[)\]] )U|(?<=[)\]])U")[0]) > 1:
        return Region(tuple(interval for part in parts for interval in intervals_of(_read_value(part))))
    if excluded := re.fullmatch(rf"{_REALS} ?(?:\\setminus|-) ?\\\{{([^,]+)\\\}}", text):
        point = _read_value(excluded[1])
        return Region((Interval(_BELOW_ALL, point), Interval(point, _ABOVE_ALL)))
    return None


def _read_bracketed(text: str) -> Value | None:
    """Read text in one pair of brackets: a set, a tuple, an interval, a matrix, or a single value."""
    if not (brackets := notation.enclosed(text)):
        return None
    opening, content, closing = brackets
    parts, pair = split(content, "[,;]")[0], opening + closing
    if pair == r"\{\}" and (builder := re.fullmatch(rf"[a-z] ?(?:\\in ?{_REALS} ?)?[|:](.+)", content)):
        return Region(intervals_of(_read_value(builder[1])))
    if not all(parts):
        return None
    if pair == r"\{\}" or (pair == "{}" and len(parts) > 1):
        return Several(_read_items(parts), "set")
    if len(parts) == 1:
        return _read_value(content) if pair in ("()", "{}") else None
    items = tuple(map(_read_value, parts))
    if pair == "[]" and all(part.startswith("[") for part in parts):
        return Matrix(tuple(Tuple(tuple(map(_read_value, split(part[1:-1], ",")[0]))) for part in parts))
    if pair == "()" or (pair == "[]" and len(items) > 2):
        return Tuple(items)
    if pair in ("[]", "[)", "(]") and len(items) == 2:
        return Region((Interval(items[0], items[1], opening == "[", closing == "]"),))
    return None


def _read_matrix(text: str) -> Matrix | None:
    if not (found := _MATRIX.fullmatch(text)) or r"\begin" in found[3]:
        return None
    factor = found[1].strip(" *")
    rows = [row.split("&") for row in re.split(r"\\\\(?:\[\w+\])?", found[3]) if row.strip()]
    if factor:
        rows = [[f"({'-1' if factor == '-' else factor})*({cell})" for cell in row] for row in rows]
    return Matrix(tuple(Tuple(tuple(map(_read_value, row))) for row in rows))


def _read_ratio(text: str) -> Ratio | None:
    terms = split(text, ":")[0]
    if len(terms) == 1 or not all(terms):
        return None
    return Ratio(tuple(Formula(f"({top})/({bottom})") for top, bottom in itertools.pairwise(terms)))


def _read_compound(text: str) -> Several | None:
    """Read several quantities in a row, such as "3 hours 20 minutes"."""
    parts = re.split(r"(?<=[a-z.]) (?=\d)", text)
    readings = [_read_quantity(part) for part in parts] if len(parts) > 1 else []
    amounts = tuple(value.unusual if isinstance(value, Either) else value for value in readings if value)
    is_measured = all(isinstance(value, Quantity) and isinstance(value.amount, Number) for value in amounts)
    return Several(amounts, "and") if is_measured and len(amounts) == len(parts) > 1 else None


def _read_quantity(text: str) -> Value | None:
    """Read an amount with a currency before it or a unit after it."""
    if money := _CURRENCY.fullmatch(text.removeprefix(UPRIGHT)):
        value = _read_value(money[1] + money[3])
        priced = value if isinstance(value, Quantity) else Quantity(value, Unit())
        return Quantity(priced.amount, priced.unit.with_currency(money[2]))
    for position in notation.outer_positions(text):
        if not position or len(text) - position > _LONGEST_UNIT or not _UNIT_START.match(text, position):
            continue
        if _is_amount(text[:position].strip()) and (unit := read_unit(text[position:])):
            return _with_unit(text, position, unit)
    return None


def _is_amount(text: str) -> bool:
    has_open_reasoning = re.search(r"(?:[-+*/^_=]|\\(?!pi$)[A-Za-z]+)$", text)
    return not has_open_reasoning and bool(re.search(r"\d|\\pi", text) or read_number(plain(text)))


def _with_unit(text: str, position: int, unit: Unit) -> Value | None:
    """Read the amount before `position` and give it `unit`. A unit that may be variables gives both readings."""
    head, tail = text[:position].strip(), text[position:]
    value = _read_value(head)
    amount = value.usual if isinstance(value, Either) else value
    if isinstance(amount, Formula):
        is_compound = len(split(head[1:], "[-+]")[0]) > 1 or re.search(notation.FUNCTIONS, head)
        if is_compound and (unit.scale > 1 or tail[0] in "°%"):  # these belong to the last number: \sin 30°
            return None
        if notation.has_variable(head) and not re.search(rf"{UPRIGHT}\w\w|\w{{4}}|[°%]", tail):
            unit = replace(unit, may_be_variables=True, is_required=True)
    elif not isinstance(amount, Number) and (unit.scale > 1 or not isinstance(amount, Tuple | Region | Time)):
        return None
    is_singular = isinstance(amount, Number) and 0 < amount.value <= 1 and unit.scale == 1
    if is_singular and re.fullmatch(r"(?!(?:more|less|fewer)$)[a-z]+(?<!ly)(?<!ed)", plain(tail).strip("() ")):
        unit = replace(unit, unproven=frozenset())  # one of a thing has no plural's ending to show
    if unit.scale > 1 and isinstance(amount, Number | Formula):
        amount, unit = scaled(amount, Fraction(unit.scale)), replace(unit, scale=1)
    if unit.may_be_variables:
        return Either(Formula(text), Quantity(amount, unit))
    return Quantity(amount, unit) if unit.measures or unit.nouns else amount
