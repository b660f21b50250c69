"""The rewards that a job can name without writing a function. Each has TRL's signature."""

import json
import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from tunewell.errors import Refused, quoted
from tunewell.tasks.grpo import final_answer, true_answers
from tunewell.tasks.grpo.reward_process import ProcessDied, RewardProcess

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)
# These get each completion without its reasoning. The others judge all that the model wrote.
OF_THE_ANSWER = ("answer", "json")
# math-verify gives up after 5 seconds, unless it is stuck in native code, as on 9^{9^{9^9}}.
SECONDS_FOR_AN_ANSWER = 15


def build(
    name: str, argument: str | None, columns: list[str], max_new_tokens: int
) -> Callable[..., Any]:
    """`argument` is what follows the name's colon."""
    if name == "answer":
        return partial(_answer_is_right, true_answers.choose_column(argument, columns))
    if name == "regex":
        try:
            return partial(_matches, RewardProcess(), re.compile(argument or "(").pattern)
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
    return final_answer.after_reasoning(text_of(completion))


def _answer_is_right(column: str, /, completions: list[Any], **columns: Any) -> list[float | None]:
    cases = [
        (_after_reasoning(completion), true_answers.read(cell)[0])
        for completion, cell in zip(completions, columns[column], strict=True)
    ]
    grades = {case: _grade(*case) for case in dict.fromkeys(cases)}
    return [grades[case] for case in cases]


def _grade(answer: str, true_answer: str) -> float | None:
    if not true_answer:
        return None
    grader = _grader()
    grader.start()  # a failure to start is no fault of the answer's
    try:
        return float(
            grader.call(final_answer.is_right, answer, true_answer, seconds=SECONDS_FOR_AN_ANSWER)
        )
    except (TimeoutError, ProcessDied):  # the answer takes too much time or memory to work out
        return 0.0


@cache
def _grader() -> RewardProcess:
    return RewardProcess(set_up=lambda process: process.call(final_answer.load_math_verify))


def _matches(process: RewardProcess, pattern: str, /, completions: list[Any], **_: Any) -> Any:
    """A pattern may backtrack for hours with the GIL, so another process does the search."""
    return process.call(_search, pattern, list(map(text_of, completions)))


def _search(pattern: str, texts: list[str]) -> list[float]:
    return [float(re.search(pattern, text, re.DOTALL) is not None) for text in texts]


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
