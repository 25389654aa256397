"""Comparison of formulas with math-verify's parser and its symbolic equivalence, without their lenient readings.

The parser is shown only a formula's shape, with a placeholder for each number and variable. Left to itself it reads
2(3) as 5, n(n+1) as a function, R as r and I as the imaginary unit, and works out powers of any size.
"""

import functools
import logging
import random
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import sympy
from latex2sympy2_extended import latex2sympy
from math_verify import verify

from moerl.rewards.mathematics import notation
from moerl.rewards.mathematics.notation import BRACED, FUNCTIONS, UPRIGHT
from moerl.rewards.mathematics.reading import read_number

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own wall-clock limit is off

type Expression = Any

_FUNCTION = rf"\\(?:{FUNCTIONS})(?![A-Za-z])"
_GROUP = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_NUMBER = r"(?:\d+\.?\d*|\.\d+)"
_ARGUMENT = rf"{BRACED}|\w|\\[A-Za-z]+"
# Shorthand, spelt out as the parser needs it.
_REWRITES = [
    (re.compile(pattern), spelling)
    for pattern, spelling in (
        (r"\{([^{}]*)\\over(?![a-z])([^{}]*)\}|^([^{}]*)\\over(?![a-z])([^{}]*)$", r"\\frac{\1\3}{\2\4}"),
        (r"\{([^{}]*)\\choose([^{}]*)\}|^([^{}]*)\\choose([^{}]*)$", r"\\binom{\1\3}{\2\4}"),
        (rf"(\\frac|\\binom) ?(?!{BRACED} ?\{{)({_ARGUMENT}) ?({_ARGUMENT})", r"\1{\2}{\3}"),
        (r"\{\{(\d+)\}\}", r"{\1}"),
        (rf"(\\sqrt(?:\[\w+\])?) ?({_GROUP}|{_NUMBER}|[A-Za-z]|\\pi)", r"\1{\2}"),
        (rf"\^ ?({_GROUP}|[-+] ?(?:{_NUMBER}|[A-Za-z]))", r"^{\1}"),
        (r"\\(sin|cos|tan|cot|sec|csc) ?\^\{-1\}", r"\\arc\1"),
        (rf"({_FUNCTION}) ?({BRACED})", r"\1(\2)"),
        (r"(\\log) ?_ ?(\d+|[A-Za-z])", r"\1_{\2}"),
        (rf"(?<![\w.^_])({_NUMBER})[eE]([-+]?\d+)", r"(\1*10^{\2})"),
        (r"(?<![\w.^_/])(\d+)/(\d+) (?=[A-Za-z\\])", r"(\1/\2)"),
        (rf"({_NUMBER}) ?%", r"(\1/100)"),
        (rf"({_NUMBER}) ?°", r"{(\1*\\pi/180)}"),
    )
]
_TOKEN = re.compile(
    r"(?P<number>(?<![_^])\d+ ?\\frac\{\d+\}\{\d+\}|\d*\.\d*\\overline\{\d+\}|" + _NUMBER + ")"
    r"|(?P<constant>\\pi|\\infty|[ei](?! ?[_']))"
    rf"|(?P<variable>{notation.VARIABLE})"
    rf"|{_FUNCTION}|\\(?:frac|binom|sqrt|[lr]floor|[lr]ceil|max|min)(?![A-Za-z])|[-+*/^_!|,()\[\]{{}} ]"
)
# Text that would otherwise be multiplied out: words, numbers side by side, H2O, 5 R 3, and lettered parts.
_NOT_A_FORMULA = re.compile(
    rf"{UPRIGHT}[A-Za-z]{{2}}|(?:^|[ (])(?:or|and|not|if|is) |(?<![\w.^_]){_NUMBER} \d|\d\.\d*\.|!!"
    r"|(?<![\\A-Za-z])[A-Za-z]+ ?\d+(?![\d^])|(?:^| )\([A-Ja-j]\) .* \([A-Ja-j]\) "
)
_CONSTANTS = {r"\pi": sympy.pi, r"\infty": sympy.oo, "e": sympy.E, "i": sympy.I}
_MOST_BITS = 200_000
_HUGE = sympy.Function("huge")


def _or_none[**P, T](function: Callable[P, T]) -> Callable[P, T | None]:
    """Make a function return None where it would raise anything but MemoryError.

    The parser and sympy refuse nonsense with exceptions of any class. As a fault, nonsense would escape its penalty.
    """

    @functools.wraps(function)
    def attempt(*arguments: P.args, **options: P.kwargs) -> T | None:
        try:
            return function(*arguments, **options)
        except MemoryError:
            raise
        except Exception:
            return None

    return attempt


def same(gold: str, answer: str) -> bool:
    """Whether two formulas are spelt alike or are equivalent."""
    if notation.spelling(gold) == notation.spelling(answer):
        return True
    expected, given = _parse(gold), _parse(answer)
    return expected is not None and given is not None and bool(_equivalent(expected, given))


def proportional(gold: str, answer: str, keeps_sign: bool) -> bool:
    """Whether one formula is a rational multiple of the other, so that both equal zero at the same points.

    With `keeps_sign`, as for an inequality, the factor must be positive.
    """
    if notation.spelling(gold) == notation.spelling(answer):
        return True
    expected, given = _parse(gold), _parse(answer)
    if expected is None or given is None or not expected.free_symbols or expected.free_symbols != given.free_symbols:
        return False
    point = _random_point(expected.free_symbols, 0)
    factor = _evaluate(expected / given, point, 30)
    if factor is None or not factor.is_Float or not 1e-12 < abs(factor) < 1e12 or (keeps_sign and factor < 0):
        return False
    return bool(_equivalent(expected, sympy.Rational(str(factor)).limit_denominator(10**12) * given))


def approximation(text: str) -> Fraction | None:
    """Return a formula's value to 40 digits, if it is a real constant between 1e-300 and 1e300 in size."""
    value = None if (expression := _parse(text)) is None else _evaluate(expression, {}, 40)
    return Fraction(str(value)) if value is not None and value.is_real and 1e-300 < abs(value) < 1e300 else None


@_or_none
def _equivalent(expected: Expression, given: Expression) -> bool:
    if expected == given:
        return True
    if expected.has(sympy.oo, -sympy.oo) or given.has(sympy.oo, -sympy.oo):
        return False
    # Most answers are wrong, and values show that far sooner than simplifying does.
    difference = expected - given
    difference = difference.xreplace({huge: sympy.Dummy() for huge in difference.atoms(_HUGE)})
    variables = difference.free_symbols
    if difference.is_Rational:
        return bool(difference == 0)
    if not variables:
        return _is_zero_at(difference, {})
    if not all(_is_zero_at(difference, _random_point(variables, seed)) for seed in range(2)):
        return False
    if not difference.has(sympy.Abs):  # as in physics, where roots and logarithms are split freely
        difference = difference.xreplace({old: sympy.Symbol(old.name, positive=True) for old in variables})
    return bool(verify(sympy.S.Zero, difference.rewrite([sympy.sinh, sympy.cosh], sympy.exp), timeout_seconds=None))


def _random_point(variables: set[Expression], seed: int) -> dict[Expression, Expression]:
    rng = random.Random(seed)
    return {variable: sympy.Rational(rng.randrange(300, 1700), 997) for variable in sorted(variables, key=str)}


@_or_none
def _evaluate(expression: Expression, point: dict[Expression, Expression], digits: int) -> Expression | None:
    """Return the expression's value at a point, or None if that is not a finite number."""
    value = expression.evalf(digits, subs=point, maxn=10 * digits)
    return value if value.is_number and value.is_finite else None


def _is_zero_at(difference: Expression, point: dict[Expression, Expression]) -> bool:
    """Whether `difference` is zero at a point.

    What is left of zero is rounding, which shrinks as digits are added. A true value, however small, stays.
    """
    rough, fine = _evaluate(difference, point, 30), _evaluate(difference, point, 60)
    if rough is None or fine is None:
        return bool(point)  # this point decides nothing
    return bool(fine == 0 or abs(fine) < abs(rough) / 10**10)


@functools.lru_cache(maxsize=4096)
@_or_none
def _parse(text: str) -> Expression | None:
    """Return the text as a sympy expression, or None if it is not a formula."""
    outside_subscripts = re.sub(rf"_ ?(?:{BRACED}|\w+)", "_", text)
    bare_words = re.findall(r"(?<![^ (])[A-Za-z]{4,}(?![^ )])", outside_subscripts)
    for pattern, spelling in _REWRITES:
        while (rewritten := pattern.sub(spelling, text)) != text:
            text = rewritten
    if _NOT_A_FORMULA.search(re.sub(rf"_ ?{BRACED}", "_", text)) or any(map(notation.is_word, bare_words)):
        return None
    if not (parts := _shape_and_leaves(notation.plain(text))) or (tree := _parse_shape(parts[0])) is None:
        return None
    expression = _build(tree, parts[1])
    return None if expression.has(sympy.nan, sympy.zoo) else expression


def _shape_and_leaves(text: str) -> tuple[str, dict[str, Expression]] | None:
    """Return the text with a placeholder for each number, constant and variable, and what each one stands for."""
    shape, leaves, position = "", dict[str, Expression](), 0
    while position < len(text):
        if not (token := _TOKEN.match(text, position)):
            return None
        position = token.end()
        if token["number"]:
            if not (number := read_number(token[0])):
                return None
            leaf = sympy.Rational(number.value.numerator, number.value.denominator)
        elif token["constant"]:
            leaf = _CONSTANTS[token[0]]
        elif token["variable"]:
            leaf = sympy.Symbol(re.sub("[{}]", "", notation.spelling(token[0])), real=True)
        else:
            shape += token[0]
            continue
        name = f"v{len(leaves)}"
        shape, leaves[name] = f"{shape}\\variable{{{name}}}", leaf
    return shape, leaves


@functools.lru_cache(maxsize=4096)
@_or_none
def _parse_shape(shape: str) -> Expression | None:
    tree = latex2sympy(shape, normalization_config=None)
    return tree if isinstance(tree, sympy.Expr) else None


def _build(node: Expression, leaves: dict[str, Expression]) -> Expression:
    """Return the tree with its numbers and variables put back. A number too large to work out stays a symbol."""
    if node.is_Symbol:
        return leaves[node.name]
    if not node.args:
        return node
    parts = [_build(part, leaves) for part in node.args]
    if _is_huge(node.func, parts):
        return _HUGE(sympy.Symbol(node.func.__name__), *parts)
    if node.is_Pow and parts[0].is_number and parts[0].is_negative and parts[1].is_Rational and parts[1].q % 2:
        return sympy.real_root(parts[0], parts[1].q) ** parts[1].p
    return node.func(*parts)


def _is_huge(function: Any, parts: list[Expression]) -> bool:
    """Whether a power, factorial, binomial or exponential would take too many bits to work out."""
    if function is sympy.Pow and parts[0] not in (0, 1, -1):
        numbers = parts[0].atoms(sympy.Rational)
        count, bits = parts[1], max((max(abs(number.p), number.q).bit_length() for number in numbers), default=1)
    elif function in (sympy.factorial, sympy.binomial, sympy.exp):
        count, bits = parts[-1], 16
    else:
        return False
    return bool(count.is_number and count.is_finite and abs(count.evalf()) * bits > _MOST_BITS)
