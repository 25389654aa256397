r"""What qualifies an answer: the words that change a value or take it back, and the text around a box.

English has few such words, so they are listed, while the nouns that it can count are not. `in_context` reads outwards
from a box: first the formula that the box is a part of, and then the words on either side of that formula.
"""

import re
from typing import NamedTuple

NUMBER_WORDS = {
    word: value
    for words, values in (
        ("zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen", range(15)),
        ("fifteen sixteen seventeen eighteen nineteen", range(15, 20)),
        ("twenty thirty forty fifty sixty seventy eighty ninety", range(20, 100, 10)),
    )
    for word, value in zip(words.split(), values, strict=True)
}
SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7}
SCALES |= {"billion": 10**9, "trillion": 10**12, "quadrillion": 10**15, "万": 10**4, "亿": 10**8}

# Each of these is a pattern for one word or phrase, in lower case.
_SPELT = rf"(?:{'|'.join(NUMBER_WORDS)})"
_PART = (
    r"quarter|third|(?:four|fif|six|seven|eigh|nin|ten|eleven|twelf|dozen|hundred|thousand|\w+(?:teen|tie|illion))th"
)
PARTS = rf"halfs?|halves|(?:{_PART})s?"
"""The names of fractions."""
MULTIPLES = (
    rf"(?:{'|'.join(SCALES)}|[a-z]+illion|myriad|lac|googol|googolplex|milliard)s?|[mbt]n|[mb]ln|mil|mio|mille|thou"
    rf"|tens|twos|threes|fours|fives|sixes|sevens|eights|nines|twelves|(?:million|milliard|billion)(?:en|es|e|i)"
    r"|millones|tausend"
    r"|тысяч\w*|миллион\w*|миллиард\w*"
)
"""The words that multiply the number before them."""
OPERATIONS = (
    "squared|cubed|doubled|tripled|trebled|quadrupled|halved|negated|inverted|reversed|backwards?|factorials?"
    "|repeating|recurring|below zero"
)
"""The words that make another number of the one before them."""
DOUBTS = (
    "maybe|perhaps|possibly|probably|presumably|supposedly|allegedly|apparently|hopefully|(?:most |un)?likely|ish"
    "|thereabouts|give or take|more or less|plus or minus|i (?:think|guess|believe|suppose)|(?:i'm |i am )?not sure"
)
"""The words with which a writer will not stand by a value."""
BOUNDS = "at (?:the )?(?:very )?(?:least|most|best|worst)|(?:at (?:a )?)?(?:minimum|maximum)|max|tops"
COMPARATIVES = "more|less|fewer"

_HERE = "\x00"  # stands for the box
_REACH = 160  # how many characters on either side are read
_BRACED = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
_TEXT = r"\\(?:text(?:bf|it|rm|tt|sf|normal)?|math(?:rm|bf|it|sf)|mbox|emph|operatorname)\s*"
# These leave formulas, words and punctuation, without the typesetting. A semicolon stands for any other break.
_UNSET = [
    (re.compile(pattern), spelling)
    for pattern, spelling in (
        (r"\\\\|\\(?:begin|end|tag|label|[hv]space)\*?\{[^{}]*\}|</?[a-z]+>", ";"),
        (r"\\n(?![a-z])", ";"),  # a line break that was written as its escape
        (r"\\(?:text)?color(?:box)?\{\w+\}|\\(?:left|right|[bB]igg?[lr]?)(?![A-Za-z])\.?", ""),
        (r"\\(?:boldsymbol|bm|underline|(?:display|text)style|[lL]arge|LARGE|[hH]uge|small|bf|rm)(?![A-Za-z])", ""),
        (r"(?<=\x00)\s*(?:\\\]|\$\$)\s*(?=[a-z]{2})", " "),  # the sentence goes on after a display
        (r"\^\s*\{(?:\s*\\prime)+\s*\}", "'"),
        (r"\^\s*\{?\s*\\circ\s*\}?|\\(?:text)?degree", "°"),
        (rf"\^\s*\{{\s*(?:{_TEXT}\{{)?(?:st|nd|rd|th)\}}?\}}", " th"),
        (rf"\\[dt]?frac\s*\{{\s*({_TEXT}{_BRACED})\s*\}}\s*\{{\s*({_TEXT}{_BRACED}(?:\^\S)?)\s*\}}", r"\1/\2"),
        (rf"{_TEXT}\{{\s*{_HERE}\s*\}}", _HERE),
        (rf"{_TEXT}({_BRACED})", lambda text: f" {text[1][1:-1]} "),
        (r"!(?!!*\s*(?:\$|\\[)\]]))(?<!\\!)", "."),  # only in a formula is it a factorial
        (r"(?:\$|\\[(\[])\s*[-\u2212]\s+(?=\x00)", " -"),
        (r"(?<=\x00)\*\*(?=\d)", "^"),
        (r"\\?\$|\\[()\[\],;: ]|\\q?quad|\*\*|__|[`~]", " "),
        (r"\\!|\\(?=%)", ""),
        (r"\{,\}", ","),
        (r"[^\S\n]+", " "),
    )
]
# A command belongs to the formula unless it relates two formulas, ends one or is a unit.
_NOT_IN_FORMULA = (
    r"\w*(?:arrow|box|square|mark|triangle|dots|skip)\w*|to|implies|iff|mapsto|therefore|because|approx|sim|simeq|equiv"
    r"|cong|[lg]eq?(?:slant)?|[lg]t|neq?|not|in|notin|mid|[pb]?mod|qed\w*|item|par|newline|hfill|no(?:number|tag|indent)"
    r"|bullet|star|colon|forall|mu|Omega|AA|euro|pounds|text\w*|math(?:rm|bf)"
)
_TOKEN = re.compile(
    rf"(?P<space> )|(?P<box>\\boxed ?{_BRACED})|(?P<sign>[-+\u2212±]|\\(?:pm|mp)(?![A-Za-z]))"
    r"|(?P<operator>[*/^_\u00d7÷·]|\\(?:times|cdot|div|over|choose|cup|cap|setminus)(?![A-Za-z]))"
    r"|(?P<word>[A-Za-z](?:\.[A-Za-z]\b\.?)+|(?!(?:pi|sqrt)\b)[A-Za-z]{2,})|(?P<number>\d+(?:[.,]\d+)*)"
    rf"|(?P<command>\\(?!(?:{_NOT_IN_FORMULA})(?![A-Za-z]))[A-Za-z]+|pi|sqrt|[π√∞!⁰¹²³⁴-⁹⁻½⅓⅔¼¾])|(?P<letter>[A-Za-z])"
    rf"|(?P<here>{_HERE})|(?P<open>\\\{{|[(\[{{])|(?P<close>\\\}}|[)\]}}])|(?P<joint>[.,:])|(?P<other>\\[A-Za-z]+|.)",
    re.DOTALL,
)
_OPERANDS = ("number", "command", "letter", "group", "box", "here")
_UNIT_LETTERS = "aAImsghlLKNJWVCFTtdM"  # after a space, these are words or units and not variables

_VALUE = (
    rf"(?:[a-z] ?= ?)?(?:(?: ?[-+*\u00d7])? ?(?:\d+(?:[.,/:]\d+)*|\.\d+|\\[dt]?frac\d\d"
    rf"|\\(?:[dt]?frac|sqrt|pi|infty)(?:{_BRACED})*|\^(?:{_BRACED}|\d+)|{_SPELT}\b))++(?: ?[%°])?"
)
_OPTION = r"(?-i:\(?[A-H]\b\)?)"
_END = r"(?= ?(?:[.,;:)?\n]|\Z))"
_NOUNS = rf"(?: ?[%°])?(?: (?!(?:{_SPELT}|or|and|with|that|which|of|by|for|is|are|ha(?:s|ve|d))\b)[a-z]+\b){{0,2}}?"
_BREAK = r"[ ,;(\u2013\u2014-]*"
# A larger unit and then a smaller one, as in "3 hours and 20 minutes".
_SMALLER_UNITS = {"year": "month", "week": "day", "day": "hour", "hour|hr": "minute|min", "minute|min": "second|sec"}
_SMALLER_UNITS |= {"feet|foot|ft": "inche?", "pound|lb": "ounce|oz", "dollar": "cent"}
_COMPOUND = "|".join(rf"(?:{large})s?(?: and)? {_VALUE} (?:{small})s?\b" for large, small in _SMALLER_UNITS.items())
_CHANGING_AFTER = re.compile(
    rf"(?:[ -]?(?:(?:{MULTIPLES}|{OPERATIONS}|halves|(?:{_PART})s)\b|[十百千万亿]+|(?:{PARTS}|gross|grand|score){_END})"
    rf"| \((?:in )?(?:{MULTIPLES}|{OPERATIONS})\b[a-z ]*\)|,? (?:in )?(?:{MULTIPLES})\b"
    rf"| (?:plus|minus|point|choose|(?:multiplied|divided) by|(?:raised )?to the power(?: of)?) (?:{_VALUE}|[a-z]+)"
    rf"| (?:raised )?to the (?:\S+ power|(?:\d+ ?[a-z]{{0,2}}|second|{_PART}){_END})"
    rf"| (?:times|over|to|through) {_VALUE}{_END}|{_NOUNS} and (?:an? |{_SPELT}[ -])(?:{PARTS})\b"
    rf"| (?:{_COMPOUND})| (?:in base \w+|\((?:in )?base \w+\))| ?‰| per mille?\b"
    rf"| (?:{COMPARATIVES}) than {_VALUE}{_END}| ?\+{_END})+",
    re.IGNORECASE,
)
_CHANGING_BEFORE = re.compile(
    rf"(?:(?:\b(?:negative|minus|twice|thrice|double|triple|half|(?:{_VALUE}) (?:plus|times|over|point)"
    rf"|(?:multiplied|divided) by|(?:{PARTS}|root|square|cube|reciprocal|inverse|negative|factorial|power) of"
    rf"|(?<!no )(?<!not )(?:{COMPARATIVES}|greater|larger|smaller) than)"
    rf"|(?:\bnot|n't|\bcannot|\bnever)(?: be| equal(?: to)?)?|\b(?:rather than|instead of|anything but)"
    r"|\\neq?|≠|\\not ?=|不是) ?)+\Z",
    re.IGNORECASE,
)
_DENIAL = (
    r"(?:(?:which|this|that|it|but) )*(?:is|was|would be|seems|must be|(?:may|might) be) (?:wrong|incorrect|false"
    r"|invalid|a mistake|a guess)|(?:(?:which|this|that|it|but) )*(?:is not|isn't|cannot be|can't be) "
    rf"(?:right|correct|it{_END}|(?:the|my) (?:\w+ )?answer)"
)
_DOUBT_AFTER = re.compile(
    rf"{_NOUNS}(?:{_BREAK}(?:(?:{DOUBTS}|{BOUNDS}|too (?:many|few|much)){_END}"
    rf"|(?:or|and) (?:{COMPARATIVES}|so|greater|higher|lower|above|below|over|under|up|counting|thereabouts){_END})"
    rf"|{_BREAK}\.? ?(?:{_DENIAL})\b)| (?:less|fewer){_END}| ?(?:以[上下]|左右)",
    re.IGNORECASE,
)
_TURN = rf"or|{DOUBTS}|alternatively|actually|no|wait|rather|otherwise|(?:could|might|may)(?: also)? be|或者?"
_FILLER = rf"{_TURN}|but|though|else|even|also|it|it's|is|that|about|approximately|roughly|around|just|simply"
_RIVAL_AFTER = re.compile(
    rf"{_NOUNS}[\s.,;(\u2013\u2014-]*(?:(?:but|though|it|that) )*(?:{_TURN})(?:[ ,]+(?:{_FILLER})\b)*[ ,]*"
    rf"(?P<rival>(?:{_VALUE})(?: [a-z]+){{0,2}}|{_OPTION}){_END}"
    rf"|{_NOUNS}{_BREAK}or(?: (?:{_FILLER})\b)* (?P<begun>{_VALUE}(?:[^.,;\n]|[.,](?=\d))*)",
    re.IGNORECASE,
)
_OTHER_AFTER = re.compile(
    rf"{_BREAK}(?:and/)?or\b(?!,? (?:equivalently|in|as|to|when|written|expressed|put)\b)[^.,;\n]*", re.IGNORECASE
)
_RIVAL_BEFORE = re.compile(
    rf"(?<![\w.^{{/])(?!\^)(?P<rival>{_VALUE}(?: [a-z]+)?|{_OPTION}){_BREAK}(?:\bor\b|或者?) ?"
    rf"(?:(?:{_FILLER}) )*(?:[a-z] ?= ?)?\Z",
    re.IGNORECASE,
)
_CLAUSE = re.compile(r"(?:[^.,;:=\n\\]|\\(?:mu|Omega|AA|cdot)|\.(?=\w))*")
_SENTENCE = re.compile(
    r"(?P<before>(?:[^\W\d_]+(?:['\u2019]s|[.,])? ){2,}\\?\$?)(?P<number>\d+(?:[.,]\d+)*)(?P<after>\D*)", re.DOTALL
)
_NOT_PLAINLY = re.compile(
    rf"\b(?:{_SPELT}|{PARTS}|{MULTIPLES}|{OPERATIONS}|{DOUBTS}|{BOUNDS}|{COMPARATIVES}|no|not|never|n?or|n?either|if|but"
    r"|unless|except|besides|without|than|over|under|above|below|beyond|between|from|up to|about|around|almost|nearly"
    r"|roughly|approximately|might|may|could|plus|minus|times|sqrt|log|ln|sin|cos|tan|exp|pi|pick|choose|guess)\b"
    r"|(?<!total )(?<!sum )(?<!profit )(?<!cost )\b(?:of|to|by|after|before) \W*\Z",
    re.IGNORECASE,
)
_INTERJECTION = (
    r"(?:(?:but|oh|wait|no|actually|hold on|oops|hmm+|sorry|however|on second thoughts?)\b[\s,.!:\u2014-]*+)"
)
_RETRACTION = re.compile(
    rf"(?:\A\W*+|(?<![\w,;] )\b{_INTERJECTION}{{1,4}})"
    r"(?:that|this|it)(?:['\u2019]s| is| was| seems) (?:wrong|incorrect|not (?:right|correct)|a mistake)\b"
    rf"|(?<![\w,;] )\b{_INTERJECTION}{{0,4}}"
    r"(?:I (?:mis(?:counted|calculated|read)|made (?:an? )?(?:mistake|error)|was wrong)\b|scratch that|correction:)"
    rf"|(?<![\w,;] )\b{_INTERJECTION}{{1,4}}(?:it|that|the (?:answer|result|total)) should (?:actually )?be\b",
    re.IGNORECASE,
)


class Marked(NamedTuple):
    """An answer that a reply marks, with what the text around the mark says about it."""

    value: str
    """The answer, with whatever changes or denies its value."""
    rivals: tuple[str, ...] = ()
    """The values that are offered in its place. One may be the same value in another form."""
    clause: str = ""
    """The rest of the clause, which may begin with a unit."""

    @property
    def text(self) -> str:
        return " or ".join((self.value, *self.rivals))


class _Token(NamedTuple):
    kind: str
    text: str
    is_spaced: bool


def in_context(content: str, before: str, after: str) -> Marked:
    """The answer `content`, whose mark stands between `before` and `after`."""
    line = before[-_REACH:].rpartition("\n")[2]
    text = f"{line.replace(_HERE, '')}{_HERE}{after[:_REACH].replace(_HERE, '')}"
    for pattern, spelling in _UNSET:
        text = pattern.sub(spelling, text)
    tokens = _grouped(text)
    start = end = next(at for at, token in enumerate(tokens) if token.kind == "here")
    while step := _reach_left(tokens, start):
        start -= step
    is_option = re.fullmatch(r"(?:\\\w+\{)?\(?[A-J]\)? ?\}?", content)  # its content may follow
    while (step := _reach_right(tokens, end)) and not (is_option and tokens[end + 1].is_spaced):
        end += step
    left, formula, right = map(_joined, (tokens[:start], tokens[start : end + 1], tokens[end + 1 :]))
    left, formula = left + " " * tokens[start].is_spaced, formula.strip()
    if not formula.strip(f"()[]{{}} {_HERE}"):
        formula = _HERE
    elif re.search(r"(?<=[^\\{(])[-+]", content) and re.search(rf"[^{{(]{_HERE}|{_HERE} ?[^-+)}}]", formula):
        content = f"({content})"

    if words := _CHANGING_BEFORE.search(left):
        formula, left = words[0] + formula, left[: words.start()]
    for pattern in (_CHANGING_AFTER, _DOUBT_AFTER):
        if words := pattern.match(right):
            formula, right = formula + words[0], right[words.end() :]
    rivals = [found["rival"]] if (found := _RIVAL_BEFORE.search(left)) else []
    if found := _RIVAL_AFTER.match(right):
        rivals.append(found["rival"] or found["begun"])
    elif (found := _OTHER_AFTER.match(right)) and not re.search("box|answer", found[0]):  # a mark speaks for itself
        rivals.append(found[0].partition("r")[2].strip(" )") or "something else")
    rivals = [rival.strip() for rival in rivals if rival.strip() != content]
    rivals = [rival for rival in rivals if is_option or not re.fullmatch(_OPTION, rival)]
    clause = found[0].strip() if (found := _CLAUSE.match(right)) else ""
    if re.search(r"\\\$[ $]*\Z", line) and "dollar" not in clause:
        clause = f"dollars {clause}"
    return Marked(formula.replace(_HERE, content), tuple(rivals), clause)


def number_in_sentence(text: str) -> Marked | None:
    """The one number that a sentence plainly states, as in "She makes $18 a day", read as if it were boxed."""
    found = _SENTENCE.fullmatch(text)
    if not found or _NOT_PLAINLY.search(found["before"]):
        return None
    return in_context(found["number"], re.sub(r"\\?\$\Z", r"\\$", found["before"]), found["after"])


def after_retraction(rest: str) -> str | None:
    """The last number of the text after an answer, if that takes the answer back. Empty if it then has no number."""
    if not (found := _RETRACTION.search(rest)):
        return None
    return next(reversed(re.findall(r"-?\d+(?:[.,/]\d+)*", rest[found.end() :])), "")


def _grouped(text: str) -> list[_Token]:
    """The text's tokens. Brackets that hold only a formula are one token, and others are punctuation."""
    tokens, opened, is_spaced = list[_Token](), list[int](), False
    for found in _TOKEN.finditer(text):
        kind = str(found.lastgroup)
        if kind != "space":
            tokens.append(_Token(kind, found[0], is_spaced))
        is_spaced = kind == "space"
        if kind == "open":
            opened.append(len(tokens) - 1)
        elif kind == "close" and opened:
            start = opened.pop()
            kinds = {token.kind for token in tokens[start + 1 : -1]}
            is_remark = tokens[start].text != "{" and not kinds.isdisjoint(("word", "other"))
            if not is_remark and not ("here" in kinds and kinds & {"word", "other"}):
                whole = _joined(tokens[start:]).strip()
                tokens[start:] = [_Token("here" if "here" in kinds else "group", whole, tokens[start].is_spaced)]
    return tokens


def _reach_left(tokens: list[_Token], start: int) -> int:
    """How many more tokens on its left belong to the formula that begins at `start`."""
    first, near, far = (_token_at(tokens, start - back) for back in range(3))
    touches = not first.is_spaced
    if near.kind in ("sign", "operator") and far.kind in _OPERANDS:
        return 2
    if near.kind == "sign":  # and not a bullet, a dash or a hyphen
        is_hyphen = far.kind == "word" and not near.is_spaced
        return int((touches and not is_hyphen) or far.text in ("=", "(") or near.text not in "-+")
    if near.kind == "joint":
        return 2 * (touches and not near.is_spaced and far.kind == "number")
    return int(near.kind == "command" or (touches and near.kind in ("number", "letter", "group")))


def _reach_right(tokens: list[_Token], end: int) -> int:
    """How many more tokens on its right belong to the formula that ends at `end`."""
    near, far, beyond, last = (_token_at(tokens, end + ahead) for ahead in range(1, 5))
    if near.kind in ("sign", "operator"):
        if near.text == "-" and near.is_spaced and far.is_spaced and beyond.kind == "word":
            return 0  # a dash before a remark
        if far.kind == "sign" and beyond.kind in _OPERANDS:
            return 3
        return 2 * (far.kind in _OPERANDS and not (near.text == "/" and far.text in ("h", "s", "d")))
    if near.kind == "joint":
        touches = not (near.is_spaced or far.is_spaced)
        is_ratio = near.text == ":" and near.is_spaced
        is_listed = near.text == "," and beyond.text in ("", ".", ",", "\n")
        return 2 * (far.kind == "number" and (touches or is_ratio or is_listed))
    if not near.is_spaced:
        if near.text in ("g", "m", "L") and far.text in ("of", "from"):
            return 0
        is_product = near.kind == "word" and re.fullmatch("[abcnpqrxyz]{2,3}(?<!yr)", near.text)
        return int(near.kind in ("number", "command", "letter", "group") or bool(is_product))
    if near.kind == "number":  # and not what was counted, as in "3-digit numbers"
        return int(far.kind != "word" and not (far.text == "-" and beyond.kind == "word") and last.text != "=")
    return int(near.kind == "command" or (near.kind == "letter" and near.text not in _UNIT_LETTERS and far.text != "="))


def _token_at(tokens: list[_Token], at: int) -> _Token:
    return tokens[at] if 0 <= at < len(tokens) else _Token("other", "", False)


def _joined(tokens: list[_Token]) -> str:
    return "".join(" " * token.is_spaced + token.text for token in tokens)
