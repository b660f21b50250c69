r"""Tells whether a completion's final answer is the true one.

math-verify extracts and compares mathematics. This module adds what it doesn't know: the marks
`<answer>` and `####`, true answers without `$`, hedging in prose, and answers that are words,
which it would read as products of letters, so that "listen" would equal "silent".

math-verify's timeouts work only in a main thread, so this is called in a `RewardProcess`.
"""

import functools
import itertools
import logging
import re
from typing import Any, NamedTuple

from tunewell.tasks.grpo import answer_notation
from tunewell.tasks.grpo.answer_notation import NUMBER

DECIMALS = 6  # to which math-verify rounds when it compares a decimal number
LONGEST_NAME = 8  # in words: a longer text with several numbers is taken for a worked solution
LONGEST_TEXT = 40  # in words: nobody can be expected to repeat a longer true answer exactly
# How a final answer is set apart: as in MATH, in DeepSeek's format, and in GSM8K.
_MARK = re.compile(
    r"\\(?:boxed|fbox)\s*\{|<answer>(?P<tagged>.*?)</answer>|####[ \t]*(?P<line>[^\n]*)", re.DOTALL
)
_BETWEEN_ALTERNATIVES = re.compile(
    r"(?:[\s$,;{}]|\\[()\[\],; ]|\\q?quad|\\text|\b(?:or|and|maybe|perhaps|possibly)\b|\b\w\s*=)*"
)
_OR = r",?\s+or\s+(?:(?:maybe|perhaps|possibly)\s+)?"
_LISTED_NUMBERS = re.compile(rf"(?<![\w.,/^]){NUMBER}(?:(?:{_OR}|,\s+){NUMBER})+(?![\w/^])")
_LATEX_COMMAND = re.compile(
    r"\\(?:text\w*|math\w+|mbox|operatorname|begin|end)\{[^{}]*\}|\\[A-Za-z]+"
)
_LATEX_TEXT = re.compile(r"\\(?:text\w*|math(?:rm|bf|it)|mbox)\s*\{([^{}]*)\}")
_LATEX_DELIMITED = re.compile(r"\$[^$]+\$|\\\(.+\\\)|\\\[.+\\\]", re.DOTALL)
_LAYOUT = re.compile(r"\$|(?<!\w)\s+|\s+(?!\w)")  # which doesn't change what LaTeX means
_DERIVATION = re.compile(r"\\begin\{(?:align|gather)|\\(?:Leftright|Right)arrow|\\implies")
_FUNCTION = re.compile(r"(?<![a-z])(?:sqrt|(?:arc)?(?:sin|cos|tan)h?|log|ln|exp|pi)(?![a-z])")
# Three letters, or two that stand between spaces as "is" does and the "xy" of "xy + 1" doesn't.
_WORD = re.compile(r"[^\W\d_]{3,}|(?:^|(?<=[\w,.] ))[^\W\d_]{2}(?=:| [\w$\\]| -\d|\.?$)")
_ONLY_LETTERS = re.compile(r"[^\W\d_]+(?:(?:[ '’]|[,.] ?|(?<=\w\w)-)[^\W\d_]+)*")
_DATE_OR_TIME = re.compile(r"\d+([-/.])\d+(?:\1\d+)+|\d\d?(?::[0-5]\d)+(?: ?[ap]\.?m)?")
_CODE = re.compile(r"[a-z]+\d[a-z\d]*")  # such as H2O or B12
_QUANTITY = re.compile(rf"[$€£]?{NUMBER}(?: ?[a-z°²/]+)+\.?")
_ANSWER_IS = re.compile(r"\banswer\b[\s*]*(?:is\b:?|:)", re.IGNORECASE)
_VALUE = rf"(?:\$\$[^$]+\$\$|\$[^$]+\$(?!\d)|\\\(.+?\\\)|\\\[.+?\\\]|\\?[$€£]?{NUMBER}(?:/\d+)?)"
_NEGATION = (
    r"(?:(?:\b(?:not|never|cannot|neither|nor)|n['’]t)(?: be| equals?(?: to)?| exactly)?"
    r"|\b(?:other than|anything but)|不是|不等于)[\s*~}]*"
)
# A bound is no answer either, unless it is marked as one: "She needs at least \boxed{5}."
_BOUND = r"\b(?:(?:more|less|fewer|greater|smaller|larger) than|(?<=is )at (?:least|most))[\s*~}]*"
_ENDS_IN_NEGATION = re.compile(rf"{_NEGATION}(?:\$+|\\[(\[])?\s*$", re.IGNORECASE)
_DENIED_AFTERWARDS = re.compile(
    r"(?:[\s*$]|\\[)\]]|\\text\{)*(?:is(?: not|n['’]t) (?:the (?:\w+ )?answer|right|correct)"
    r"|is (?:wrong|incorrect))\b",
    re.IGNORECASE,
)
_DENIED_VALUE = re.compile(
    rf"(?:{_NEGATION}|{_BOUND}){_VALUE}(?:{_OR}{_VALUE})*"
    rf"|(?<!\d){_VALUE}{_DENIED_AFTERWARDS.pattern}",
    re.IGNORECASE,
)
# In prose, this is a word with a LaTeX command, or a product such as 4t.
_BARE_EXPRESSION = re.compile(r"[^\s$]*\\[A-Za-z]\S*(?<![.,])|(?<!\S)-?\d+[a-z](?=[.,]?(?:\s|$))")


class _Mark(NamedTuple):
    start: int
    end: int
    content: str


def load_math_verify() -> None:
    """Import math-verify, which takes a second or two."""
    # Its warning about a timeout would print the whole completion.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    _parse("1")


def after_reasoning(text: str) -> str:
    """Return what follows `<think>` tags. Reasoning that was cut off leaves no answer."""
    return text.rpartition("</think>")[2].partition("<think>")[0].strip()


def is_right(completion: str, true_answer: str) -> bool:
    """Compare the final answers of two texts, each of which may be a whole solution."""
    given = _final_answer(completion)
    true = _final_answer(true_answer)
    if not _as_text(given):
        return False
    if _LAYOUT.sub("", given) == _LAYOUT.sub("", true):
        return True
    if _as_text(given) == _as_text(true) and not _LATEX_COMMAND.search(true):
        return True
    if _is_text(answer_notation.without_unit(true)):
        return _as_text(_ANSWER_IS.split(given)[-1]) == _as_text(_ANSWER_IS.split(true)[-1])

    # "5 (million)" is true as 5 and as 5 million. Outside LaTeX, a true 2e-1 can only be 0.2.
    trues = {true, answer_notation.with_scale_applied(true)}
    if "$" in true or "\\" in true:
        trues.add(answer_notation.with_eulers_number(true))
    given = answer_notation.with_scale_applied(given)
    givens = {given, answer_notation.with_eulers_number(given)}
    return any(_are_equal(*pair) for pair in itertools.product(trues, givens))


def _are_equal(true: str, given: str) -> bool:
    """Have math-verify compare two final answers."""
    from math_verify import verify

    true = answer_notation.with_plain_numbers(true)
    given = _DENIED_VALUE.sub(" ", answer_notation.with_plain_numbers(given))
    # Small numbers need more places, or 0.0000001 would be rounded to 0.
    zeros = re.findall(r"(?<![1-9])\.(0{3,})[1-9]", true) + re.findall(r"\b0\.(0{6,})[1-9]", given)
    decimals = DECIMALS + max(map(len, zeros), default=0)
    return bool(verify(_parse(true), _parse(given), float_rounding=decimals))


def doubt_about(true_answer: str) -> str | None:
    """Return why no final answer can be read from a true answer with certainty, or else None."""
    final = _final_answer(true_answer)
    if not final:
        return "its marked answer is empty, unfinished or denied"
    marks = _marks(true_answer)
    if marks:
        values = {"".join(_final_answer(mark.content).split()) for mark in marks}
        if len(values) > len({"".join(value.split()) for value in _last_values(true_answer)}):
            return "it marks several different answers"
        return None

    final = answer_notation.with_plain_numbers(_ANSWER_IS.split(final)[-1].strip())
    final = answer_notation.without_unit(final)
    length = len(final.split())
    if _is_text(final):
        is_solution = length > LONGEST_NAME and len(re.findall(NUMBER, final)) > 1
        is_solution = is_solution or length > LONGEST_TEXT
    else:
        prose, count = re.subn(_VALUE, " ", final, flags=re.DOTALL)
        prose = re.sub(r"\b(?:or|and)\b", " ", prose)
        is_prose = _has_words(final) and _has_words(prose.strip())
        is_working = "\\" not in final and "\n" in final and "=" in final
        is_derivation = bool(_DERIVATION.search(final)) and final.count("=") > 2
        is_solution = is_derivation or (count > 1 and (is_prose or is_working))
    return "it is a longer text, and no part is marked as the answer" if is_solution else None


def _final_answer(text: str) -> str:
    """Return what the last mark holds, or else the whole text.

    Marks that follow each other as alternatives make a list, which no single value equals.
    """
    if not _marks(text):
        return text.strip()
    return ", ".join(_last_values(text))


def _last_values(text: str) -> list[str]:
    """Return the distinct values of the last mark and of the marks that are listed with it."""
    marks = _marks(text)
    last = marks.pop()
    if _DENIED_AFTERWARDS.match(text, last.end):
        return []
    values = [last.content]
    while marks and _BETWEEN_ALTERNATIVES.fullmatch(text, marks[-1].end, last.start):
        last = marks.pop()
        values.insert(0, last.content)
    if _ENDS_IN_NEGATION.search(text, 0, last.start):
        return _last_values(text[: last.start]) if marks else []
    return list(dict.fromkeys(map(_final_answer, values)))


def _marks(text: str) -> list[_Mark]:
    """Find the outermost marks, in order."""
    marks = []
    position = 0
    while match := _MARK.search(text, position):
        position = match.end()
        if match["tagged"] is not None:
            marks.append(_Mark(*match.span(), match["tagged"]))
        elif match["line"] is not None:
            is_heading = _has_words(match["line"]) and text[position:].strip()  # in Markdown
            if not is_heading:
                marks.append(_Mark(*match.span(), match["line"]))
        else:
            end = _closing_brace(text, position)
            if end is None:  # it was cut off, so what it holds so far is no answer
                return [*marks, _Mark(match.start(), len(text), "")]
            marks.append(_Mark(match.start(), end + 1, text[position:end]))
            position = end + 1
    return marks


def _closing_brace(text: str, start: int) -> int | None:
    """Return the position of the brace that closes the group whose content begins at `start`."""
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return None


def _has_words(text: str) -> bool:
    """Whether a text is prose, rather than one bare expression."""
    return bool(_WORD.search(_FUNCTION.sub("+", _LATEX_COMMAND.sub("+", text))))


def _is_text(true: str) -> bool:
    """Whether a true answer is a word, a name, a choice's letter or a date, and no mathematics."""
    final = _ANSWER_IS.split(true)[-1].strip()
    text = _as_text(final)
    if _DATE_OR_TIME.fullmatch(text) or _CODE.fullmatch(text):
        return True
    if _LATEX_DELIMITED.search(final) and not _LATEX_TEXT.search(final) and len(text) > 1:
        return False
    if _ONLY_LETTERS.fullmatch(text):
        return True
    is_solution = "=" in final or "\\" in final or final != true
    return _has_words(final) and not is_solution and not _QUANTITY.fullmatch(final)


def _as_text(text: str) -> str:
    """Return a text without its case, its formatting and its full stop."""
    text = re.sub(r"\\[,;! ]", " ", _LATEX_TEXT.sub(r"\1", text))
    text = " ".join(text.casefold().split())
    text = text.lstrip(" *$\"'`").rstrip(" *$\"'`.")
    choice = re.fullmatch(r"\(?([a-z])\)", text)
    return choice[1] if choice else text


@functools.lru_cache(maxsize=1024)  # a true answer recurs for each of its prompt's samples
def _parse(text: str) -> list[Any]:
    """Return math-verify's reading of a text, which is empty if it finds no mathematics."""
    from math_verify import parse

    text = answer_notation.without_unit(text.strip())
    if re.fullmatch(r"\d{1,3}(?: \d{3})+", text):  # thousands
        text = text.replace(" ", "")
    elif re.fullmatch(rf"{NUMBER}(?: +{NUMBER})+", text):  # which math-verify would add up
        text = ", ".join(text.split())
    elif _has_words(text):
        text = _alternatives_in(text) or text
    is_delimited = _LATEX_DELIMITED.search(text)
    if not is_delimited and not _has_words(text) and "\n" not in text:
        # Undelimited, math-verify would read 2\sqrt{2} as 2, and find nothing in x^2.
        latex = answer_notation.keeping_variables(text.strip("*").rstrip("."))
        whole = parse(rf"\boxed{{{latex}}}", fallback_mode="no_fallback")
        if whole:
            return list(whole)
    if not is_delimited:
        text = _BARE_EXPRESSION.sub(r"$\g<0>$", text)
    text = answer_notation.keeping_variables_in_prose(text)
    # It overlooks a number that directly follows a colon, a bracket or a Chinese word.
    return list(parse(text) or parse(re.sub(r"(?<=[:(\u3000-\uffff])(?=-?\d)", " ", text)))


def _alternatives_in(prose: str) -> str | None:
    """Return the numbers as a list if the prose ends by hedging, as in "It is 41 or 42."."""
    *before, final = _ANSWER_IS.split(prose)
    for match in _LISTED_NUMBERS.finditer(final):
        numbers = re.findall(NUMBER, match[0])
        is_announced = bool(before) and not re.search(r"\d", final[: match.start()])
        is_last = not re.search(r"\d", final[match.end() :])
        if is_last and (is_announced or "or" in match[0] or len(numbers) > 2):
            return ", ".join(dict.fromkeys(number.replace(",", "") for number in numbers))
    return None
