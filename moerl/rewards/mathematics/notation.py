"""One spelling for the many ways in which LaTeX, Unicode and plain text write the same mathematics.

`normalise` produces that spelling. The other functions split and inspect text without parsing it.
"""

import re
from collections.abc import Iterator

UPRIGHT = "\x02"
"""The mark before a word that was set as text. It tells the unit in `5\\text{ m}` from the variable in `5 m`."""

GREEK = (
    "alpha|beta|gamma|delta|epsilon|zeta|eta|theta|iota|kappa|lambda|mu|nu|xi|rho|sigma|tau|upsilon|phi|chi|psi|omega"
    "|Gamma|Delta|Theta|Lambda|Xi|Pi|Sigma|Phi|Psi|Omega|hbar|ell"
)
FUNCTIONS = "(?:arc)?(?:sin|cos|tan)h?|(?:arc)?(?:cot|csc|sec)|ln|log|exp"
BRACED = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"

_LETTER = rf"(?:[A-Za-z]|\\(?:{GREEK})(?![A-Za-z]))"
_SUBSCRIPT = rf"(?:\s*_\s*(?:{BRACED}|\d+|[A-Za-z]|\\[A-Za-z]+))?"
_ACCENTED = rf"\\(?:d?dot|hat|bar|vec|tilde|overline)\s*(?:\{{\s*{_LETTER}+\s*\}}|{_LETTER})"
_SYMBOL = rf"(?:{_ACCENTED}|{_LETTER}){_SUBSCRIPT}'*"
_ORDER = r"\s*(?:\^\{?\d\}?)?\s*"
_DIFFERENTIAL = rf"\s*{UPRIGHT}?(?:d|\\partial){_ORDER}{_SYMBOL}{_ORDER}"
_ARGUMENT = rf"\s*(?:{_SYMBOL}|\d+)\s*"
VARIABLE = (
    rf"\\frac\{{{_DIFFERENTIAL}\}}\{{{_DIFFERENTIAL}\}}"
    rf"|\\angle(?:\s*[A-Z]{_SUBSCRIPT})+"
    r"|f'*\((?:[^()]|\([^()]*\))*\)"
    rf"|{_SYMBOL}(?:\({_ARGUMENT}(?:,{_ARGUMENT})*\))?"
)
"""A pattern for one unknown: a letter with its marks, a derivative, an angle, or a function's value such as u(t)."""
AMBIGUOUS_DATE = re.compile(
    r"(?<![\d./-])0?(?P<first>[1-9]|1[0-2])(?P<mark>[-/.])(?!0?(?P=first)(?P=mark))0?(?P<second>[1-9]|1[0-2])(?P=mark)"
    r"(?P<year>\d{4}|(?<=/)\d\d)(?![\d/])"
)
"""A date in figures that is one day if its month comes first, and another if its day does."""

_CHARACTERS = str.maketrans(
    dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{HYPHEN}\N{NON-BREAKING HYPHEN}", "-")
    | dict.fromkeys("\N{MULTIPLICATION SIGN}\N{MIDDLE DOT}\N{DOT OPERATOR}\N{ASTERISK OPERATOR}", "*")
    | dict.fromkeys("\N{DIVISION SIGN}\N{FRACTION SLASH}\N{DIVISION SLASH}", "/")
    | dict.fromkeys("\N{PRIME}\N{RIGHT SINGLE QUOTATION MARK}", "'")
    | dict.fromkeys("\N{MASCULINE ORDINAL INDICATOR}\N{RING OPERATOR}", "°")
    | {"\N{UNION}": r"\cup ", "\N{DOUBLE-STRUCK CAPITAL R}": r"\mathbb{R}", "\N{MICRO SIGN}": r"\mu "}
    | {"≤": r"\le ", "⩽": r"\le ", "≥": r"\ge ", "⩾": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "∈": r"\in "}
    | {"±": r"\pm ", "∓": r"\mp ", "∞": r"\infty ", "√": r"\sqrt ", "∛": r"\sqrt[3]", "∅": r"\emptyset "}
    | {"π": r"\pi ", "∠": r"\angle ", "⌊": r"\lfloor ", "⌋": r"\rfloor ", "⌈": r"\lceil ", "⌉": r"\rceil "}
    | {"⟨": "(", "⟩": ")", "℃": "°C", "℉": "°F", "。": ".", "、": ",", "~": " ", UPRIGHT: ""}
    | {chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5E)}  # full-width forms
    | {
        letter: f"\\{name} "
        for letter, name in zip("αβγδεζηθικλμνξρστυφχψωΓΔΘΛΞΠΣΦΨΩħℓ", GREEK.split("|"), strict=True)
    }
)
_UNSCRIPTED = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻ⁿ₀₁₂₃₄₅₆₇₈₉", "0123456789+-n0123456789")
_VULGAR = dict(zip("½⅓⅔¼¾⅕⅖⅗⅘⅙⅚⅛⅜⅝⅞", re.findall("..", "121323143415253545165618385878"), strict=True))
_COMMANDS = {
    "dfrac|tfrac|cfrac|nicefrac": r"\frac",
    "dbinom|tbinom": r"\binom",
    "leq|leqslant|leqq": r"\le",
    "geq|geqslant|geqq": r"\ge",
    "neq": r"\ne",
    "lt": "<",
    "gt": ">",
    "simeq": r"\approx",
    "times|cdot|ast": "*",
    "div": "/",
    "colon": ":",
    "lvert|rvert|vert|mid": "|",
    "langle": "(",
    "rangle": ")",
    "lbrack": "[",
    "rbrack": "]",
    "lbrace": r"\{",
    "rbrace": r"\}",
    "varnothing": r"\emptyset",
    "backslash": r"\setminus",
    "varepsilon": r"\epsilon",
    "varphi": r"\phi",
    "vartheta": r"\theta",
    "lg": r"\log_{10}",
    "lor|vee": " or ",
    "land|wedge": " and ",
    "degree|textdegree": "°",
    "euro": "€",
    "pounds": "£",
    "textdollar": "$",
    "quad|qquad|displaystyle|textstyle|rm|bf|it|[lL]arge|small": " ",
    "left|right|[bB]igg?[lr]?": "",
}
_SYNONYMS = [(re.compile(names), spelling) for names, spelling in _COMMANDS.items()]
_STYLED = re.compile(
    r"([_^]\s*)?\\(?:(text|textrm|textnormal|mathrm|mbox|operatorname)"
    rf"|text(?:bf|it|sf|tt)|math(?:bf|it|sf|tt)|boldsymbol|bm|underline|boxed|fbox)\s*({BRACED})"
)
_REWRITES = [
    (re.compile(pattern), spelling)
    for pattern, spelling in (
        (r"(?<=\d)(?:\{,\}|,\\!\s*)(?=\d{3}(?!\d))", ""),
        (r"(?<=\d)\{[,.]\}(?=\d)", "."),
        (r"(?<!\\)\\!", ""),
        (r"(?<!\\)\\[,;: ]", " "),
        (r"\\(?=[%#])", ""),
        (r"\s*\^\s*(?:\{\s*(?:\\circ|°)\s*\}|\\circ|°)|(?<=\d)\s*\\circ", "°"),
        (r"\{\s*\}°|\{°\}", "°"),
        (r"\^\s*\{\s*\\prime\s*\\prime\s*\}", "''"),
        (r"\^\s*(?:\{\s*\\prime\s*\}|\\prime)", "'"),
        (rf"(?<=\d)\^\{{\s*{UPRIGHT}?(st|nd|rd|th)\s*\}}", r"\1"),
        (r"((?<=1)st|(?<=2)nd|(?<=3)rd|(?<=\d)th)(?=[.,]?$| \W?[A-Za-z]{3})", rf"{UPRIGHT}\1"),
        (r"(?<=[\w)])\*\*(?=[\w(-])", "^"),
        (r"\\not ?=| != ", r"\\ne "),
        ("<=", r"\\le "),
        (">=", r"\\ge "),
        (r"\+/-", r"\\pm "),
        (r"\b(?:np|numpy|math|sympy)\.(?=[a-z]{2})", ""),
        (rf"(?<![\\A-Za-z{UPRIGHT}]){UPRIGHT}?(?!sec\b(?!\())({FUNCTIONS}|sqrt|pi)(?![A-Za-z])", r"\\\1"),
        (rf"(?<![\\A-Za-z{UPRIGHT}]){UPRIGHT}?(?:[Ii]nfinity|inf)\b", r"\\infty"),
        (r"\s+", " "),
    )
]
_SPACED_DIGITS = re.compile(r"(?<![\w.^_}])(?<!\\frac )(?<![_^] )\d{1,3}(?: \d{3})+(?!\d|/)")
_NESTING = re.compile(r"(\\begin\{\w+\*?\}|\\\{|[(\[{])|(\\end\{\w+\*?\}|\\\}|[)\]}])|\\[A-Za-z]+|\\.|.", re.DOTALL)
_SHORT_NOUNS = re.compile("m[ae]n|day|cup|egg|bo[xy]|bag|car|cat|dog|kid|pe[nt]|pie|to[ny]|way|row|gum|old|per|ohm|yen")
_MOST_WORDS = 40


def normalise(text: str) -> str:
    """Return LaTeX without delimiters, styles or spacing, with one command for each meaning. A `$` left is money."""
    text = text.translate(_CHARACTERS)
    text = re.sub("[⁰¹²³⁴-⁹⁺⁻ⁿ]+", lambda run: f"^{{{run[0].translate(_UNSCRIPTED)}}}", text)
    text = re.sub("[₀-₉]+", lambda run: f"_{{{run[0].translate(_UNSCRIPTED)}}}", text)
    text = re.sub(f"[{''.join(_VULGAR)}]", lambda sign: "\\frac{{{}}}{{{}}}".format(*_VULGAR[sign[0]]), text)
    if len(re.findall(r"(?<!\\)\$", text)) > 1 or not re.search(r"\$\s*-?[\d.]", text):
        text = re.sub(r"(?<!\\)\$", "", text)
    text = re.sub(r"(?<!\\)\\[()\[\]]|\\(?:left|right)\.", " ", text.replace(r"\$", "$"))
    text = re.sub(r"\\\\|\\([A-Za-z]+)", _synonym, re.sub(r"\\(?:text)?color\{\w+\}", "", text))
    while (unstyled := _STYLED.sub(_without_style, text)) != text:
        text = unstyled
    for pattern, spelling in _REWRITES:
        text = pattern.sub(spelling, text)
    text = _SPACED_DIGITS.sub(lambda number: number[0].replace(" ", ""), text)
    return re.sub(r"(?<!\.)[.,]$", "", text.strip("* ")).strip("* ")


def plain(text: str) -> str:
    """Remove the `UPRIGHT` marks."""
    return text.replace(UPRIGHT, "")


def spelling(text: str) -> str:
    """Return a key for comparing texts without understanding them. It ignores spacing and the case of words."""
    text = re.sub(r"(?<![\\A-Za-z])[A-Z][a-z]{2,}", lambda word: word[0].lower(), plain(text))
    text = re.sub(r"(?<!\d) | (?!\d)", "", text)
    return re.sub(r"(?<=[_^])\{(\w|\\[A-Za-z]+)\}(?!\d)", r"\1", text)


def outer_positions(text: str) -> Iterator[int]:
    """Yield where each character or command starts that no bracket encloses. An interval's brackets may differ."""
    depth = 0
    for part in _NESTING.finditer(text):
        if not depth:
            yield part.start()
        if part[1]:
            depth += 1
        elif part[2]:
            depth -= 1


def split(text: str, separator: str) -> tuple[list[str], list[str]]:
    """Split at the pattern `separator` outside all brackets, and return the parts and the separators."""
    pattern = re.compile(separator)
    if not pattern.search(text):  # the usual case, which needs no scan of the brackets
        return [text.strip()], []
    parts, separators, start = [], [], 0
    for position in outer_positions(text):
        if position >= start and (found := pattern.match(text, position)):
            parts.append(text[start:position].strip())
            separators.append(plain(found[0]).strip())
            start = found.end()
    return [*parts, text[start:].strip()], separators


def enclosed(text: str) -> tuple[str, str, str] | None:
    """Return the opening bracket, the content and the closing bracket, if one pair encloses the whole text."""
    parts = re.fullmatch(r"(\\\{|[(\[{])(.*?)(\\\}|[)\]}])", text)
    return (parts[1], parts[2].strip(), parts[3]) if parts and list(outer_positions(text)) == [0] else None


def is_word(letters: str) -> bool:
    """Whether letters that were not set as text are a word, such as "cups", and not a product, such as "mgh"."""
    if len(letters) <= 3:
        return bool(_SHORT_NOUNS.fullmatch(letters.lower()) or re.fullmatch("[A-Z]{2}s", letters))
    if not letters[1:].islower() or letters in "abcdefghijklmnopqrstuvwxyz":
        return bool(re.fullmatch("[A-Z]+s", letters))
    return bool(re.search("[^aeiou][aeiou]|[aeiou].*s$", letters, re.IGNORECASE))


def has_variable(text: str) -> bool:
    """Whether the text has a Latin or Greek letter other than the constants e and i, commands and the E of 1E5."""
    without_commands = re.sub(rf"\\(?!(?:{GREEK})\b)[A-Za-z]+|(?<=\d)E(?=[-+]?\d)", "", text)
    return bool(re.search(rf"(?![ei])(?:{_LETTER})", without_commands))


def has_paired_braces(text: str) -> bool:
    braces = re.sub(r"\\.|[^{}]", "", text)
    while "{}" in braces:
        braces = braces.replace("{}", "")
    return not braces


def is_prose(text: str) -> bool:
    """Whether the text has too many words to be a final answer."""
    return len(re.findall(r"(?<!\S)[^\W\d_]{2,}", text)) > _MOST_WORDS


def _synonym(command: re.Match[str]) -> str:
    return next((spelling for names, spelling in _SYNONYMS if names.fullmatch(command[1] or "")), command[0])


def _without_style(styled: re.Match[str]) -> str:
    r"""Return the content of a style command such as \text, with `UPRIGHT` before each word that it set as text."""
    script, is_upright, content = styled[1], styled[2], styled[3][1:-1]
    if is_upright:
        content = re.sub(r"(?<![^\s~/(])(?=[A-Za-z])", UPRIGHT, content)
    if script:
        return f"{script}{{{content}}}"
    if content[-1:].isalpha() and styled.string[styled.end() :][:1].isalpha():
        content += " "
    return f" {content}" if re.match(rf"[{UPRIGHT}A-Za-z]", content) else content
