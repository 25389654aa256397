"""The parts of a reply: its reasoning, and the answers that it marks as final.

Reasoning lies between <think> and </think>. A prompt may open it for the reply (the "opening"), or close it beforehand.
An answer is marked by a box, <answer> tags, a label or "the answer is". Nothing is guessed from unmarked text.
"""

import itertools
import re
from typing import Any, NamedTuple

from moerl.data.qualifiers import Marked, after_retraction, in_context

OPEN, CLOSE = "<think>", "</think>"
# Where a message may hold its reasoning apart from its content. Each template reads one of them at most.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
# gpt-oss writes a reply as messages, each on a channel. This is the harmony format.
ANALYSIS_CHANNEL, END_OF_CALL = "<|channel|>analysis<|message|>", "<|call|>"
CHANNEL_MARKS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|return|>", END_OF_CALL)
_CALL = "<call to="  # what a message to a tool begins with, once its marks are tags
_MESSAGE_END = re.compile(r"<\|(?:end|return|call)\|>|(?=<\|start\|>)")
_FIRST_HEADER = re.compile(r"\s*(?:<\|start\|>)?(?:assistant)?(?: ?to=[^\s<]+ ?)?<\|channel\|>")
# What is left of the marks after a decoder has skipped special tokens.
_SKIPPED_MARKS = re.compile(r"(?:assistant)?analysis(.*?)(?:assistantfinal(.*))?", re.DOTALL)

_EMPTY_REASONING = re.compile(rf"\A\s*(?:{OPEN})?\s*{CLOSE}\s*")
_LEADING_REASONING = re.compile(rf"\s*(?:{OPEN}\s*)?(.*?{CLOSE}\s*)", re.DOTALL)

_BOX_PARTS = re.compile(
    r"\\(?:boxed|fbox|framebox)\s*\{|\\boxed +(?P<bare>-?\d+(?:\.\d+)?|[A-Za-z])(?=\s*(?:\$|\Z))|\\.|[{}]", re.DOTALL
)
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)

_CUT_OFF = re.compile(r"(?:\\boxed\{([^{}\n]+)|<answer>([^<\n]+))\Z")
_MOST_IN_CONTEXT = 64  # marks, since a reply that repeats itself may have thousands

_KIND = r"(?:(?:final|correct|best) )?"
# "Answer:" opens a line, after any Markdown or emoji. "Final answer:" may also follow a sentence.
_LABEL = re.compile(
    rf"(?:^[^\w\n]{{0,12}}{_KIND}|\bfinal )answer[*_ ]{{0,3}}:|\b(?:the|my|our) {_KIND}answer is[*_ ]{{0,3}}:"
    r"|^(?:[^\w\n]{0,12}final |[#* ]{2,12})answer[*_ \r]{0,4}$",
    re.MULTILINE | re.IGNORECASE,
)
_STATEMENT = re.compile(rf"\b(?:the|my|our) (?:{_KIND}answer|correct (?:option|choice)) is\b", re.IGNORECASE)
_DOUBT = re.compile(r"(?:\b(?:not|if|whether|unless|doubt|suppose|assum\w+)|n't)\b[^.,:;\n]*\Z", re.IGNORECASE)
# What follows a marker: a block of display mathematics, or else a line. A next line that opens with "or" is part of it.
_MARKED = re.compile(r"(?:\*\*|__)?\s*(\$\$.*?\$\$[^\n]*|\\\[.*?\\\][^\n]*|[^\n]*(?:\n\s*or\b[^\n]*)*)", re.S | re.I)
_SIGN_OFF = re.compile(r"\b(?:I hope (?:it|this|that) (?:is correct|helps)|Hope (?:this|that) helps)[.!]?\s*$")
_REASON = re.compile(r",? (?:because|since) .*", re.DOTALL)
_EMPHASIS = re.compile(r"(?<![\w)])(\*\*|__|`)(.+?)\1")
_PROSE = re.compile(r"[A-Za-z]{2,} [a-z]{2,} [a-z]{2,}|:\s*$")
_VALUE = re.compile(r"[\W_]*(?:\d|[A-J]\b(?! [a-z]{2,} (?<!because )(?<!since ))|[a-z]+\{)")
_LONGEST_LINE = 2000
# After ####, only a number: anything else is a Markdown heading.
_GSM8K_LINE = re.compile(r"(?:^| )#### *([-$]*\d[\d,./]*) *\r?$", re.MULTILINE)
_GSM8K_FINAL_LINE = re.compile(r"(?:^|\n)#### *(.+?)\s*$")

_NEXT_STEP = re.compile(r"\b(?:so|thus|hence|therefore|then|finally|giv\w+|answers?)\b|\\(?:implies|Rightarrow)", re.I)
_SENTENCE_END = re.compile(r"[.!?][$\\\])]*\s|\n\s*\n")
_FURTHER_VALUE = re.compile(
    r"\b(?:(?:an)?other|second|third|remaining) (?:(?:root|value|one|possibility|case)\b|(?:solution )?is\b)"
    r"|\bcase \w+[:.]|\balso\b|\(\s*(?:[b-e]|ii+)\s*\)\s",
    re.IGNORECASE,
)


class _Box(NamedTuple):
    r"""A `\boxed{}` or a pair of answer tags, and where it lies in the text."""

    content: str
    start: int
    end: int


def marked_answers(reply: str) -> list[Marked]:
    """A reply's answers under the clearest kind of mark that it uses, and any value marked after those."""
    reply = without_reasoning(reply)
    tags = [_Box(tag[1].strip(), *tag.span()) for tag in _TAGGED.finditer(reply) if tag[1].strip()]
    if marks := _boxes(reply) or tags:
        earlier, last = marks[:-_MOST_IN_CONTEXT], marks[-_MOST_IN_CONTEXT:]
        found = [Marked(mark.content) for mark in earlier]
        found += [in_context(content, reply[:start], reply[end:]) for content, start, end in last]
    else:
        found = list(map(Marked, list(filter(None, _labelled(reply))) or filter(None, _stated(reply))))
    later = _afterthoughts(reply, [answer.value for answer in found]) if found else []
    return list(dict.fromkeys([*found, *map(Marked, later)]))


def final_answers(reply: str) -> list[str]:
    """The distinct texts of a reply's marked answers."""
    return list(dict.fromkeys(answer.text for answer in marked_answers(reply)))


def gold_answer_in(text: str) -> str:
    """The final answer of a worked solution, or the text itself if it marks none."""
    solution = text.rpartition(CLOSE)[2]
    final, boxes = _GSM8K_FINAL_LINE.search(solution), _boxes(solution)
    if final and (not boxes or _GSM8K_LINE.fullmatch(final[0].strip())):
        number = _GSM8K_LINE.fullmatch(final[0].strip())
        return re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", final[1]) if number else final[1]
    if boxes:
        return ", ".join(_final_boxes(solution, boxes))
    last_line = solution.rstrip().rpartition("\n")[2]
    stated = [answer for answer in _stated(last_line) if re.search(r"[\d$]|^\(?[A-J]\)?$", answer)]
    marked = _tagged(solution) or _GSM8K_LINE.findall(solution) or _after_marker(_LABEL, last_line) or stated
    return marked[-1] if marked and marked[-1] else text


def without_text_command(answer: str) -> str:
    r"""The answer without `\text{}` and the like, in which a box's words are usually written."""
    return re.sub(r"\\(?:text(?:bf|it|rm|tt)?|math(?:rm|bf)|mbox)\{([^{}]*)\}", r"\1", answer).strip()


def without_reasoning(reply: str) -> str:
    """The reply's text after its reasoning. Reasoning that never ends leaves nothing."""
    return reply.rpartition(CLOSE)[2].partition(OPEN)[0]


def reasoning_and_content(reply: str) -> tuple[str | None, str]:
    """A reply's reasoning, if it has any, and the text after it. Reasoning that never ends is the whole reply."""
    if OPEN not in reply and CLOSE not in reply:
        return None, reply
    reasoning, _, content = (reply, "", "") if has_open_reasoning(reply) else reply.rpartition(CLOSE)
    return reasoning.replace(OPEN, "").replace(CLOSE, "\n").strip() or None, content.strip()


def has_open_reasoning(text: str) -> bool:
    """Whether the text ends inside reasoning."""
    return text.rfind(OPEN) > text.rfind(CLOSE)


def opening_in(generation_prompt: str) -> str:
    """The prompt's part inside open reasoning, from the tag on. Empty if the reply begins outside reasoning."""
    return generation_prompt[generation_prompt.rfind(OPEN) :] if has_open_reasoning(generation_prompt) else ""


def opening_without_template(prompt: str, turns: list[dict[str, Any]]) -> str:
    """The opening of the reply after `turns`, for a model without a chat template.

    Only a tag that ends the prompt opens reasoning; one further back is a mention. Nothing but the model closes it.
    """
    opening = opening_in(prompt) if prompt.rstrip().endswith(OPEN) else ""
    if not turns:
        return opening
    written = (turn["content"] for turn in reversed(turns) if turn["role"] == "assistant")
    latest = next((text for text in written if OPEN in text or CLOSE in text), opening)
    return OPEN if has_open_reasoning(latest) else ""


def with_opening(opening: str, reply: str) -> str:
    """The reply as it would read if the model had opened its reasoning itself, with a tag."""
    if not opening and _FIRST_HEADER.match(reply):
        return channels_as_tags(reply)
    return reply if reply.lstrip().startswith(OPEN) else opening + reply


def channels_as_tags(reply: str) -> str:
    """A gpt-oss reply with all but its final channel between <think> and </think>.

    Reasoning stays open unless the last message is on the final channel. Tags that the model wrote mean nothing here.
    """
    text, is_open = "", False
    for message in filter(str.strip, _MESSAGE_END.split(reply)):
        header, has_body, body = message.replace(OPEN, "[think]").replace(CLOSE, "[/think]").partition("<|message|>")
        recipient, is_others = re.search(r"\bto=([^\s<]+)", header), re.match(r"<\|start\|>(?!assistant)", header)
        is_final = not recipient and re.findall(r"<\|channel\|>\s*(\w*)", header) == ["final"]
        is_shown = bool(has_body and (is_final or is_others)) and not (is_final and "<|channel|>" in body)
        if is_shown == is_open:
            text, is_open = text + (CLOSE if is_open else OPEN), not is_open
        elif text:
            text += "\n"
        if recipient and has_body and not is_others:
            text += f"{_CALL}{recipient[1]}>"
        text += body if has_body else re.sub(r"<\|\w+\|>", " ", header)
    return text if text else OPEN


def as_decoded(response: str, has_channels: bool) -> str:
    """A ready-made response as the sampler's ids for it would be decoded. `has_channels` is true for gpt-oss."""
    if _FIRST_HEADER.match(response):
        return channels_as_tags(response)
    if (skipped := _SKIPPED_MARKS.fullmatch(response)) and (has_channels or skipped[2] is not None):
        final = "" if skipped[2] is None else f"<|end|><|channel|>final<|message|>{skipped[2]}"
        return channels_as_tags(ANALYSIS_CHANNEL + skipped[1] + final)
    return response


def may_call_a_tool(reply: str) -> bool:
    """Whether a turn got as far as a call. gpt-oss makes its own calls before its final channel."""
    return not has_open_reasoning(reply) or _CALL in reply


def without_empty_reasoning(reply: str) -> str:
    """The reply without a leading block of reasoning that holds nothing."""
    return _EMPTY_REASONING.sub("", reply)


def split_reasoning(content: str) -> tuple[str, str]:
    """Split into the reasoning block (after the opening tag, through the closing one) and the answer."""
    found = _LEADING_REASONING.match(content) if CLOSE in content else None
    return (found[1], content[found.end() :]) if found else ("", content)


def reasoning_text(block: str) -> str:
    """The bare text of a block that `split_reasoning` returned."""
    return block.partition(CLOSE)[0].strip()


def close_reasoning(reasoning: str, opening: str) -> str:
    """The block that follows `opening`. Models that break the line after the first tag do so around the second."""
    return f"{reasoning}\n{CLOSE}\n\n" if opening.endswith("\n") else reasoning + CLOSE


def separate_reasoning(message: dict[str, Any]) -> str:
    """The reasoning that a message holds in a field apart from its content, if any."""
    return next((text for name in REASONING_FIELDS if isinstance(text := message.get(name), str) and text.strip()), "")


def inlined(message: dict[str, Any], opening: str = OPEN + "\n") -> dict[str, Any]:
    """The message with any separate reasoning at the start of its content."""
    rest = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
    if reasoning := separate_reasoning(message).strip():
        rest["content"] = opening + close_reasoning(reasoning, opening) + message["content"]
    return rest


def finished(opening: str, response: str) -> str:
    """A ready-made response with the reasoning of `opening` closed first, so that its answer counts."""
    if not opening:
        return response
    block, answer = split_reasoning(response)
    return (block or close_reasoning("", opening)) + answer


def _boxes(text: str) -> list[_Box]:
    """Each outermost box that is closed and not empty."""
    if "box" not in text:
        return []
    boxes, depth, start, inside = [], 0, 0, 0
    for part in _BOX_PARTS.finditer(text):
        if part["bare"]:
            if not depth:
                boxes.append(_Box(part["bare"], *part.span()))
        elif len(part[0]) > 2 or (part[0] == "{" and depth):
            if not depth:
                start, inside = part.span()
            depth += 1
        elif part[0] == "}" and depth:
            depth -= 1
            if not depth:
                boxes.append(_Box(text[inside : part.start()].strip(), start, part.end()))
    return [box for box in boxes if box.content]


def _after_marker(marker: re.Pattern[str], text: str) -> list[str]:
    """The answer that follows each use of a marker, as far as the next use."""
    answers = []
    for found, following in itertools.pairwise([*marker.finditer(text), None]):
        assert found is not None
        end = min(following.start() if following else len(text), found.end() + _LONGEST_LINE)
        marked = _MARKED.match(text, found.end(), end)
        if not marked or _DOUBT.search(text[max(0, found.start() - 40) : found.start()]):
            continue
        is_heading = "\n" in text[found.end() : marked.start(1)] and _PROSE.search(marked[1])  # over the working
        if not is_heading:
            answers.append(_bare_answer(marked[1]))
    return answers


def _bare_answer(line: str) -> str:
    """The line without a lead-in, a reason, a sign-off, Markdown's emphasis and the sentence's full stop."""
    line = _SIGN_OFF.sub("", line)
    line = _EMPHASIS.sub(r"\2", _REASON.sub("", line) if _VALUE.match(line) else line).strip("*✅ \t\r\n")
    if lead_in := _STATEMENT.match(line):
        line = line[lead_in.end() :].lstrip(": ")
    return re.sub(r"(?<!\.)(?<!\.[A-Za-z])\.$", "", line).strip("* ")


def _labelled(text: str) -> list[str]:
    return [*_after_marker(_LABEL, text), *_GSM8K_LINE.findall(text)]


def _stated(text: str) -> list[str]:
    return [answer for answer in _after_marker(_STATEMENT, text) if not re.search(r"\banswer\b", answer)]


def _tagged(text: str) -> list[str]:
    return [answer.strip() for answer in _TAGGED.findall(text)]


def _afterthoughts(reply: str, answers: list[str]) -> list[str]:
    """Other values that the reply marks after the last of `answers`, even one cut off, or gives on retracting it."""
    ends = [box.end for box in _boxes(reply)] or [found.end() for found in _TAGGED.finditer(reply)]
    rest = reply[ends[-1] :] if ends else reply.rpartition(answers[-1])[2]
    later = [*_tagged(rest), *_labelled(rest), *_stated(rest)]
    if cut := _CUT_OFF.search(rest[-_LONGEST_LINE:]):
        begun = (cut[1] or cut[2]).strip()
        if not any(answer.startswith(begun) for answer in answers):
            later.append(begun)
    repeats = re.compile(rf"(?<![\w.-])(?:{'|'.join(map(re.escape, answers))})(?!\w|\.\d)")
    others = [text for text in later if _VALUE.match(text) and not _PROSE.search(text) and not repeats.search(text)]
    instead = after_retraction(rest)
    return others if instead is None or repeats.fullmatch(instead) else [*others, instead or "something else"]


def _final_boxes(solution: str, boxes: list[_Box]) -> list[str]:
    """The last box, and those before it that hold further parts of the answer rather than steps towards it."""
    parts = [boxes[-1].content]
    for later, earlier in itertools.pairwise(reversed(boxes)):
        between = solution[earlier.end : later.start]
        is_listed = not _SENTENCE_END.search(between) and not _NEXT_STEP.search(between)
        names = [_variable_of(solution, box) for box in (earlier, later)]
        is_further = _FURTHER_VALUE.search(between) or (names[0] and names[0] == names[1])
        if not (is_listed or is_further) or re.fullmatch(r"[\s$]*(?:=|\\approx)[\s$]*", between):
            break
        parts.insert(0, earlier.content)
    return list({re.sub(r"\s|(?<=\\)[dt](?=frac)|^0+(?=\d)", "", part): part for part in parts}.values())


def _variable_of(solution: str, box: _Box) -> str | None:
    r"""The x of `x = \boxed{1}` or `\boxed{x = 1}`."""
    before = re.search(r"(?<![\w\\])([A-Za-z])(?:_\{?\d\}?)?\s*=[\s$]*$", solution[max(0, box.start - 20) : box.start])
    found = before or re.match(r"([A-Za-z])(?:_\{?\d\}?)?\s*=", box.content)
    return found[1] if found else None


def is_own(message: dict[str, Any]) -> bool:
    """Whether the model wrote this message of an episode. An agent, too, may write in the assistant's role."""
    return message["role"] == "assistant" and "from_agent" not in message
