"""Finding the answers that a text marks as final. Nothing is guessed from unmarked text."""

import re

_BOX_PARTS = re.compile(r"\\(?:boxed|fbox)\s*\{|\\.|[{}]", re.DOTALL)
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
# After ####, only a number: anything else is a Markdown heading.
_LINE = re.compile(r"^[ *]*(?:final )?answer\**:(.*)$|(?:^| )#### *([-$]*\d[\d,./]*) *$", re.MULTILINE | re.IGNORECASE)
_GSM8K_FINAL_LINE = re.compile(r"(?:^|\n)#### *(.+?)\s*$")


def boxed(text: str) -> list[str]:
    """The contents of each outermost, closed box."""
    contents, depth, start = [], 0, 0
    for part in _BOX_PARTS.finditer(text) if "box" in text else ():
        if len(part[0]) > 2 or (part[0] == "{" and depth):
            start = start if depth else part.end()
            depth += 1
        elif part[0] == "}" and depth:
            depth -= 1
            if not depth:
                contents.append(text[start : part.start()].strip())
    return contents


def gold_in(text: str) -> str:
    """The final answer of a worked solution, or the text itself if it marks none."""
    if final := _GSM8K_FINAL_LINE.search(text):
        return re.sub(r"(?<=\d),(?=\d{3})", "", final[1])
    return boxes[-1] if (boxes := boxed(text)) else text


def without_text_command(answer: str) -> str:
    """Words in a box are usually written as \\text{words}."""
    return re.sub(r"^\\(?:text|textbf|mathrm)\{([^{}]*)\}$", r"\1", answer).strip()


def without_reasoning(reply: str) -> str:
    """Reasoning that never ends leaves nothing."""
    return reply.rpartition("</think>")[2].partition("<think>")[0]


def final_answers(reply: str) -> list[str]:
    """The distinct ones, under the clearest kind of mark that it uses. More than one is a hedge."""
    reply = without_reasoning(reply)
    tagged = [answer.strip() for answer in _TAGGED.findall(reply)]
    lines = ["".join(groups).strip("* \t\r") for groups in _LINE.findall(reply)]
    return next((list(dict.fromkeys(filter(None, found))) for found in (boxed(reply), tagged, lines) if any(found)), [])
