"""What a reward returns is read rightly, or refused with the cause."""

import asyncio
import itertools
import math
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch

from tunewell.tasks.grpo import reward_call


def outcome_of(function):
    return reward_call.call(function, {"completions": ["a", "b"]}, {})


async def coroutine():
    return [1, 0]


async def asynchronous_generator():
    yield 1
    yield 0


@pytest.mark.parametrize(
    "function",
    [
        lambda: [1, 0], lambda: (True, False), lambda: (n for n in (1, 0)), lambda: [Decimal(1), 0],
        lambda: np.array([True, False]), lambda: np.array([[1], [0]]), lambda: [np.float32(1), 0],
        lambda: torch.tensor([[1.0], [0.0]], requires_grad=True).bfloat16(),
        lambda: [torch.ones(()), torch.zeros(1)], lambda: {"x": 1, "y": 0}.values(),
        lambda: pd.Series([1, 0], index=[7, 8]), lambda: pd.DataFrame({5: [1, 0]}),
        coroutine, lambda: coroutine(), asynchronous_generator,
    ],
)  # fmt: skip
def test_any_sequence_of_numbers_is_read(function):
    assert outcome_of(function)["rewards"] == [1, 0]


def test_none_marks_a_completion_to_which_the_reward_does_not_apply():
    first, second = outcome_of(lambda: [None, 2])["rewards"]
    assert math.isnan(first) and second == 2


def test_a_coroutine_is_awaited_although_a_loop_is_running_as_in_a_notebook():
    async def cell():
        return outcome_of(coroutine)

    assert asyncio.run(cell())["rewards"] == [1, 0]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda: {0: 0.5, 1: 0.7}, "a dict"), (lambda: {0, 1}, "a set"),
        (lambda: {0: 5, 1: 7}.keys(), "a set"), (lambda: "10", "returned '10'"),
        (lambda: b"10", "returned b'10'"), (lambda: ["1", "0"], "'1' as a reward"),
        (lambda: np.array(["1", "0"]), "'1' as a reward"), (lambda: None, "returned None"),
        (lambda: 1.0, "returned 1.0"), (lambda: torch.ones(()), "shape []"),
        (lambda: np.ones((2, 2)), "shape [2, 2]"), (lambda: torch.ones(1, 2), "shape [1, 2]"),
        (lambda: pd.DataFrame({0: [1, 1], 1: [1, 1]}), "shape [2, 2]"),
        (lambda: ([1, 0], {"x": 1}), "[1, 0] as a reward"), (lambda: [{"a": 1}] * 2, "as a reward"),
        (lambda: [1, math.nan], "returned nan"), (lambda: [1, -math.inf], "returned -inf"),
        (lambda: [1], "1 reward for 2"), (lambda: itertools.count(), "more than 2 rewards"),
        (lambda: (1 / n for n in (1, 0)), "ZeroDivisionError"), (lambda: np.ones(2) * 1j, "1j"),
    ],
)  # fmt: skip
def test_anything_else_is_refused_with_its_cause(function, cause):
    assert cause in outcome_of(function)["fault"][0]
