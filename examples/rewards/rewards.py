"""Each function gives a number for each sampled answer. Higher is better."""

import re
from typing import Any


def right(completions: list[Any], answer: list[int], **_: Any) -> list[float]:
    """1 if the last number written is the row's `answer`."""
    rewards = []
    for (message,), true in zip(completions, answer, strict=True):
        numbers = re.findall(r"\d+", message["content"])
        rewards.append(float(numbers[-1:] == [str(true)]))
    return rewards


def short(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [1 - len(ids) / 16 for ids in completion_ids]
