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
# These get each completion without its reasoning. The others judge all that was generated.
OF_THE_ANSWER = ("answer", "json")
# math-verify gives up after 5 seconds, unless it is stuck in native code, as on 9^{9^{9^9}}.
SECONDS_FOR_AN_ANSWER = 15


def build(
    name: str, argument: str | None, columns: list[str], max_new_tokens: int
) -> Callable[..., Any]:
    """Return the built-in reward `name`. `argument` is what follows its colon in the job."""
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
    """Return the text of a completion, which TRL gives as a string or as a list of messages."""
    return str(completion if isinstance(completion, str) else completion[-1]["content"])


def _after_reasoning(completion: Any) -> str:
    return final_answer.after_reasoning(text_of(completion))


def _answer_is_right(column: str, /, completions: list[Any], **columns: Any) -> list[float | None]:
    """The reward `answer`: 1 if a completion's final answer is the one in `column`, or else 0."""
    cases = [
        (_after_reasoning(completion), true_answers.read(cell)[0])
        for completion, cell in zip(completions, columns[column], strict=True)
    ]
    grades = {case: _grade(*case) for case in dict.fromkeys(cases)}
    return [grades[case] for case in cases]


def _grade(answer: str, true_answer: str) -> float | None:
    """Compare one answer with the true one. Return None if the row has no true answer."""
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
    """Return the process in which math-verify runs."""
    return RewardProcess(set_up=lambda process: process.call(final_answer.load_math_verify))


def _matches(process: RewardProcess, pattern: str, /, completions: list[Any], **_: Any) -> Any:
    """The reward `regex`: 1 if the pattern is found in a completion, or else 0.

    A pattern may backtrack for hours while it holds the GIL, so another process searches.
    """
    return process.call(_search, pattern, list(map(text_of, completions)))


def _search(pattern: str, texts: list[str]) -> list[float]:
    return [float(re.search(pattern, text, re.DOTALL) is not None) for text in texts]


def _is_json(completions: list[Any], **_: Any) -> list[float]:
    """The reward `json`: 1 for a JSON object or array, perhaps in a code block, or else 0.

    A bare number is valid JSON too, but would be too easy.
    """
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
    """The reward `length`: 1 at the `wanted` number of tokens, and less the further from it."""
    return [1 - abs(len(ids) - wanted) / longest for ids in completion_ids]
