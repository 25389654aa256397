"""Comparison of an answer's value with the gold one.

Like is compared with like. `same` and its helpers list each case in which values of different types can be equal.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass, replace
from fractions import Fraction

from moerl.rewards.mathematics import formulas, notation
from moerl.rewards.mathematics.reading import intervals_of, scaled
from moerl.rewards.mathematics.values import (
    Chain,
    Choice,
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
    leading_unit,
    stem,
)

_ROUNDED_PLACES, _ROUNDED_DIGITS, _FLOAT_DIGITS = 6, 5, 15


def is_right(gold: Value, answers: list[Value]) -> bool:
    """Whether the marked answers are right: each by itself, or as one of the parts that together are."""
    whole = [answer for answer in answers if same(gold, answer)]
    parts = [answer for answer in answers if answer not in whole]
    if len(parts) == 1 or not _agree(whole):
        return False
    items = [item for part in parts for item in _items(part)]
    # A single value may be repeated in another spelling, but lists that overlap are rival answers.
    return not parts or same(gold, Several(tuple(items), "or" if len(items) == len(parts) else "and"))


def has_wrong_scale(gold: Value, answer: Value, asks_for_percent: bool) -> bool:
    """Whether a percentage matches a bare number only on the scale that the problem rules out."""
    gold, answer = (value.value if isinstance(value, Named) else value for value in (gold, answer))
    if not (isinstance(gold, Number) and gold.value and isinstance(answer, Quantity) and answer.unit.is_percent):
        return False
    is_as_written = same(gold, answer.amount)
    if abs(gold.value) < 1:
        return is_as_written and not asks_for_percent
    return not is_as_written and asks_for_percent and abs(gold.value) > 1


def unproven_words(value: object) -> set[str]:
    """Return the `Unit.unproven` stems of all the units in a value."""
    if isinstance(value, Unit):
        return set(value.unproven)
    parts = vars(value).values() if is_dataclass(value) else value if isinstance(value, tuple) else ()
    return set[str]().union(*map(unproven_words, parts))


def with_unit_after(gold: Value, answer: Value, clause: str, is_about_percent: bool) -> Value:
    """Return a boxed number with the unit that follows the box, where that makes a difference.

    Prose says more than a unit does, so the gold answer's noun may come anywhere in the `clause`.
    """
    gold, bare = (value.value if isinstance(value, Named) else value for value in (gold, answer))
    unit = leading_unit(clause) if isinstance(bare, Number | Formula) else None
    if unit is None or unit.is_required:
        return answer
    if not isinstance(gold, Quantity):
        is_changed = unit.is_percent and not (is_about_percent and same(gold, bare))
        return scaled(bare, Fraction(1, 100)) if is_changed and isinstance(bare, Number | Formula) else answer
    if gold.unit.measures and unit.measures:
        is_rate = unit.measures < gold.unit.measures and re.search(r"\b(?:an?|each|every|per)\b", clause)
        is_gold_unit = is_rate or gold.unit.measures == {pair for pair in unit.measures if pair[1] > 0}
        return answer if is_gold_unit else Quantity(bare, replace(unit, nouns=unit.nouns & {"°c", "°f"}))
    named = gold.unit.nouns | {stem(name) for name, _ in gold.unit.measures}
    is_other = (unit.nouns or unit.measures) and named.isdisjoint(map(stem, re.findall(r"[^\W\d_]+", clause)))
    return Quantity(bare, unit) if is_other else answer


def restates(answer: Value, rival: Value) -> bool:
    """Whether what follows an answer's "or" is that answer again: respelt, rounded, or in another unit of measure."""
    answer, rival = (value.usual if isinstance(value, Either) else value for value in (answer, rival))
    if isinstance(answer, Quantity) and isinstance(rival, Quantity) and answer.unit.measures and rival.unit.measures:
        is_converted = answer.unit.measures != rival.unit.measures and not same(answer.amount, rival.amount)
        if is_converted:
            return True
    amount = rival.amount if isinstance(rival, Quantity) else rival
    is_rounded = isinstance(amount, Number) and amount.last_place is not None and _is_near(answer, rival)
    return is_rounded or _agree([answer, rival])


def is_hedge(answers: list[Value]) -> bool:
    """Whether the marked answers disagree, or one of them offers alternatives with "or"."""
    return not _agree(answers) or any(_is_joined_by(answer, "or") for answer in answers)


def same(gold: Value, answer: Value) -> bool:
    """Whether an answer has the gold value. The order matters: it may be more solved than the gold one, not less."""
    if gold == answer:
        return True
    match gold, answer:
        case Either(), Either():
            return same(gold.usual, answer) or same(gold.unusual, answer.usual)
        case Either(), _:
            return same(gold.usual, answer) or same(gold.unusual, answer)
        case _, Either():
            return same(gold, answer.usual) or same(gold, answer.unusual)
        case Chain(), _:
            return any(same(item, answer) for item in gold.items)
        case _, Chain():
            return _chain_holds(answer) and any(same(gold, item) for item in answer.items)
        case (Choice(), _) | (_, Choice()) if not isinstance(gold, Several) and not isinstance(answer, Several):
            return _same_choice(gold, answer)
        case (Named() | Relation(), Named() | Relation()):
            return _same_statement(gold, answer)
        case (Several(), _) | (_, Several()):
            return _same_collection(gold, answer)
        case Named(), _:
            return gold.is_variable and same(gold.value, answer)
        case _, Named():
            return same(gold, answer.value)
        case (Quantity(), _) | (_, Quantity()):
            return _same_quantity(gold, answer)
        case (Region(), _) | (_, Region()):
            return _same_region(gold, answer)
        case Numeral(digits), Number(value):  # the problem names the base
            return digits == str(value)
        case Formula(), Formula():
            return formulas.same(gold.text, answer.text)
        case Ratio(), Ratio():
            return _in_order(gold.quotients, answer.quotients)
        case Matrix(), Matrix():
            return _in_order(gold.rows, answer.rows)
        case (Tuple() | Matrix(), Tuple() | Matrix()):
            return _in_order(_coordinates(gold), _coordinates(answer))
    return _same_scalar(gold, answer) or _same_scalar(answer, gold)


def _same_scalar(one: Value, other: Value) -> bool:
    """Whether two single values are equal. Each pair of types is listed one way round, so `same` tries both."""
    match one, other:
        case Number(), Number():
            return one.value == other.value or _is_rounding(one, other.value, other.last_place is not None)
        case Number(), Formula():
            if formulas.same(str(one.value), other.text):
                return True
            exact = formulas.approximation(other.text) if one.last_place else None
            return exact is not None and _is_rounding(one, exact, "." in other.text)
        case Numeral(digits, 10), Number(value):
            return (digits or "0") == str(value)
        case Ratio((quotient,)), Number() | Formula():
            return same(quotient, other)
        case Time(is_of_day=True), Time(is_of_day=False):
            is_same_hour = other.hour in (one.hour, one.hour % 12 or 12)
            return is_same_hour and (one.minute, one.second) == (other.minute, other.second)
        case Time(hour, 0, 0), Number():
            return other.value in (hour, hour % 12 or 12)
        case Text(), Formula():
            return one.words == re.sub("[ *]", "", notation.plain(other.text))
    return False


def _is_rounding(decimal: Number, exact: Fraction, is_decimal_too: bool) -> bool:
    """Whether `decimal` is a close enough rounding of `exact`, as 0.333333 is of a third.

    Two decimals must be equal, but for the noise at the end of a printed float.
    """
    if decimal.last_place is None:
        return False
    error, digits = abs(decimal.value - exact), abs(decimal.value) / decimal.last_place
    if digits >= 10**_FLOAT_DIGITS and (not is_decimal_too or abs(exact) / decimal.last_place % 1000 == 0):
        return error <= abs(exact) / 10**_FLOAT_DIGITS
    is_precise = decimal.last_place <= Fraction(1, 10**_ROUNDED_PLACES) and digits >= 10 ** (_ROUNDED_DIGITS - 1)
    return is_precise and not is_decimal_too and error <= decimal.last_place / 2


def _chain_holds(chain: Chain) -> bool:
    """Whether all the values of a chain agree. Every pair is checked, since step by step 5 = 5% = 0.05 would hold."""
    first, steps = chain.items[0], zip(chain.signs, chain.items[1:], strict=True)
    return _agree([first, *(item for sign, item in steps if sign != r"\approx" or not _is_near(first, item))])


def _is_near(one: Value, other: Value) -> bool:
    """Whether `other` is a number that equals `one` to within its last digit."""
    one, other = (value.amount if isinstance(value, Quantity) else value for value in (one, other))
    exact = formulas.approximation(one.text) if isinstance(one, Formula) else None
    if isinstance(one, Number):
        exact = one.value
    return exact is not None and isinstance(other, Number) and abs(exact - other.value) < (other.last_place or 0.5)


def _same_quantity(gold: Value, answer: Value) -> bool:
    if isinstance(gold, Quantity) and isinstance(answer, Quantity):
        return gold.unit.matches(answer.unit) and same(gold.amount, answer.amount)
    return any(same(one, other) for one in _without_unit(gold) for other in _without_unit(answer))


def _without_unit(value: Value) -> list[Value]:
    """Return what a value may be worth against one with no unit, since the problem may have named the unit."""
    if not isinstance(value, Quantity):
        return [value]
    if value.unit.is_percent and isinstance(value.amount, Number | Formula):
        return [value.amount, scaled(value.amount, Fraction(1, 100))]
    if value.unit.measures == {("degree", 1)} and _is_multiple_of_pi(value.amount):  # bare, it is in radians
        return []
    return [] if value.unit.is_required else [value.amount]


def _is_multiple_of_pi(value: Value) -> bool:
    if not (isinstance(value, Formula) and r"\pi" in value.text):
        return False
    factor = formulas.approximation(rf"({value.text})/\pi")
    return factor is not None and abs(factor - factor.limit_denominator(1000)) < 1e-20


def _same_choice(gold: Value, answer: Value) -> bool:
    match gold, answer:
        case Choice(letter, content), Choice(other_letter, other):
            return letter == other_letter and (content is None or other is None or same(content, other))
        case (Choice(letter), Formula(text)) | (Formula(text), Choice(letter)) if len(notation.plain(text)) == 1:
            return notation.plain(text) == letter.lower()
        case Choice(_, content), _ if content is not None:
            return same(content, answer)
        case _, Choice(_, content) if content is not None:
            return same(gold, content)
        case Named(), _:
            return gold.is_variable and same(gold.value, answer)
        case _, Named():
            return same(gold, answer.value)
    return False


def _same_statement(gold: Named | Relation, answer: Named | Relation) -> bool:
    """Whether two equations or inequalities say the same."""
    if isinstance(gold, Named):
        if isinstance(answer, Named) and gold.name == answer.name and same(gold.value, answer.value):
            return True
        if gold.is_solved:
            return False
    expected, given = (value.relation if isinstance(value, Named) else value for value in (gold, answer))
    if expected is None or given is None or expected.sign != given.sign:
        return False
    return formulas.proportional(expected.difference, given.difference, keeps_sign=expected.sign in ("<", r"\le"))


def _same_region(gold: Value, answer: Value) -> bool:
    def same_interval(one: Interval, other: Interval) -> bool:
        has_same_ends = (one.has_low, one.has_high) == (other.has_low, other.has_high)
        return has_same_ends and same(one.low, other.low) and same(one.high, other.high)

    return _in_any_order(intervals_of(gold), intervals_of(answer), same_interval)


def _same_collection(gold: Value, answer: Value) -> bool:
    """Whether two values are the same when at least one of them is `Several`."""
    gold_names, answer_names = _names(gold), _names(answer)
    all_names = gold_names + answer_names
    if gold_names and answer_names and not set(gold_names) & set(answer_names) and not _are_roots(all_names):
        return False
    has_several_unknowns = _is_system(gold_names) and not _are_roots(gold_names)
    if has_several_unknowns and _is_joined_by(answer, "or") and not _is_joined_by(gold, "or"):
        return False
    if isinstance(gold, Choice) and gold.content is not None:
        return same(gold.content, answer)
    if isinstance(answer, Choice) and answer.content is not None:
        return same(gold, answer.content)
    gold, answer = (
        value.value if isinstance(value, Named) and isinstance(value.value, Several | Region | Tuple) else value
        for value in (gold, answer)
    )
    if isinstance(gold, Region) or isinstance(answer, Region):
        if any(_is_joined_by(side, "set") and Tuple in map(type, _coordinates(side)) for side in (gold, answer)):
            return False  # points, not open intervals
        return len(set(all_names)) <= 1 and _same_region(gold, answer)
    if isinstance(gold, Tuple) and isinstance(answer, Several):
        is_point = answer.joiner == "," or _is_system(_names(answer))
        if is_point and _in_order(gold.items, _coordinates(answer)):
            return True
    if isinstance(answer, Tuple) and isinstance(gold, Several) and _is_system(gold_names):
        return _in_order(_coordinates(gold), answer.items)

    expected, given = _items(gold), _items(answer)
    is_half_named = bool(gold_names) != bool(answer_names) and not _are_roots(all_names)
    if is_half_named or (len(expected) > 1 and all(isinstance(item, Text) for item in expected)):
        return _in_order(_coordinates(gold), _coordinates(answer))
    if isinstance(answer, Several) and answer.joiner in ("or", "set") and len(given) > len(expected):
        # It may say one value twice, in two spellings.
        groups = [[item for item in given if same(wanted, item)] for wanted in expected]
        return sum(map(len, groups)) == len(given) and all(group and _agree(group) for group in groups)
    return _in_any_order(expected, given, same)


def _items(value: Value) -> tuple[Value, ...]:
    return value.items if isinstance(value, Several) else (value,)


def _names(value: Value) -> list[str]:
    """Return the names of a value's items if they all have one, or else none."""
    items = _items(value)
    names = [item.name for item in items if isinstance(item, Named)]
    return names if len(names) == len(items) else []


def _are_roots(names: list[str]) -> bool:
    """Whether the names are those of values of one variable, in no order, as x, x_1 and x_2 are."""
    return len({name.partition("_")[0] for name in names}) == 1


def _is_system(names: list[str]) -> bool:
    """Whether there are several names and all differ, as in the solution of a system of equations."""
    return len(set(names)) == len(names) > 1


def _coordinates(value: Value) -> tuple[Value, ...]:
    """Return a value's items as a vector. Those named like coordinates (x, y or x_1, x_2) are sorted by name."""
    match value:
        case Matrix(rows) if len(rows) == 1 or all(len(row.items) == 1 for row in rows):
            return tuple(item for row in rows for item in row.items)
        case Several(items) if _is_system(names := _names(value)) and (_are_roots(names) or set(names) <= {*"abcdxyz"}):
            return tuple(items[names.index(name)] for name in sorted(names))
        case Several(items) | Tuple(items):
            return items
    return (value,)


def _is_joined_by(value: Value, joiner: str) -> bool:
    return isinstance(value, Several) and value.joiner == joiner


def _agree(answers: Sequence[Value]) -> bool:
    """Whether every two of the values are the same, in one direction or the other."""
    return all(same(one, other) or same(other, one) for one, other in itertools.combinations(answers, 2))


def _in_order(expected: Sequence[Value], given: Sequence[Value]) -> bool:
    return len(expected) == len(given) and all(map(same, expected, given))


def _in_any_order[T](expected: Sequence[T], given: Sequence[T], is_match: Callable[[T, T], bool]) -> bool:
    if len(expected) != len(given):
        return False
    unmatched = list(given)
    for wanted in expected:
        found = wanted if wanted in unmatched else next((item for item in unmatched if is_match(wanted, item)), None)
        if found is None:
            return False
        unmatched.remove(found)
    return True
