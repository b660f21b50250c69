"""The rewards that a job can name without writing a function. Each has TRL's signature."""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from typing import Any

from tunewell.data.rows import folded
from tunewell.errors import Refused, listed, quoted

_NUMBER = re.compile(r"(?<![\d.])-?\d+(?:,\d{3})*(?:\.\d+)?")
# How a final answer is set apart: as in MATH, in DeepSeek's format, and in GSM8K.
_MARKED = re.compile(
    r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}|<answer>(.*?)</answer>|####([^\n]*)", re.DOTALL
)
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)
ANSWER_COLUMNS = ("answer", "solution")


def build(
    name: str, argument: str | None, columns: list[str], max_new_tokens: int
) -> Callable[..., Any]:
    """`argument` is what follows the name's colon."""
    if name == "answer":
        wanted = [folded(argument)] if argument else ANSWER_COLUMNS
        found = [column for each in wanted for column in columns if folded(column) == each]
        if not found:
            raise Refused(
                f"grpo.rewards: answer needs the column {quoted(wanted[0])}, and beside the prompt "
                f"the rows have {listed(columns) or 'none'}. Name one, as in answer:COLUMN."
            )
        return partial(_answer_is_right, found[0])
    if name == "regex":
        try:
            return partial(_matches, re.compile(argument or "(", re.DOTALL))
        except re.error as error:
            cause = f"{quoted(argument)} is not a regular expression ({error})"
            raise Refused(f"grpo.rewards: {cause}. Write regex:PATTERN.") from None
    if name == "length" and (argument or "0").isdecimal():
        return partial(_length, int(argument or 0), max_new_tokens)
    if argument is None:
        return _is_json
    raise Refused(
        f"grpo.rewards: {name} can't take {quoted(argument)}. Write json, length or length:40."
    )


def text_of(completion: Any) -> str:
    return str(completion if isinstance(completion, str) else completion[-1]["content"])


def _after_reasoning(completion: Any) -> str:
    return text_of(completion).rpartition("</think>")[2].strip()


def _final_answer(text: str) -> str:
    marked = _MARKED.findall(text)
    return "".join(marked[-1]).strip() if marked else text


def _answer_is_right(column: str, /, completions: list[Any], **columns: Any) -> list[float | None]:
    rewards: list[float | None] = []
    for completion, cell in zip(completions, columns[column], strict=True):
        true = "" if cell is None else _final_answer(str(cell).strip())
        rewards.append(
            float(_agree(_final_answer(_after_reasoning(completion)), true)) if true else None
        )
    return rewards


def _agree(given: str, true: str) -> bool:
    """A number is compared with the last that was written, and a text without regard to case."""
    if _NUMBER.fullmatch(true):
        numbers = [Decimal(each.replace(",", "")) for each in [true, *_NUMBER.findall(given)[-1:]]]
        return len(numbers) == 2 and numbers[0] == numbers[1]
    given, true = (" ".join(text.casefold().split()).rstrip(".") for text in (given, true))
    return given == true


def _matches(pattern: re.Pattern[str], /, completions: list[Any], **_: Any) -> list[float]:
    return [float(pattern.search(text_of(each)) is not None) for each in completions]


def _is_json(completions: list[Any], **_: Any) -> list[float]:
    """An object or an array, perhaps in a code block. A bare number would be too easy."""
    rewards = []
    for text in map(_after_reasoning, completions):
        fenced = _FENCED.fullmatch(text)
        try:
            rewards.append(
                float(isinstance(json.loads(fenced[1] if fenced else text), dict | list))
            )
        except (ValueError, RecursionError):
            rewards.append(0.0)
    return rewards


def _length(wanted: int, longest: int, /, completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [1 - abs(len(ids) - wanted) / longest for ids in completion_ids]
