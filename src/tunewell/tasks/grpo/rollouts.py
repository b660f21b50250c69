"""Prompts with their sampled answers and rewards, and what follows from those."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tunewell.data.chat.conversations import Conversation
from tunewell.metrics.row_scores import RowScores
from tunewell.tasks.base import REWARD

EPSILON = 1e-4  # added to a group's standard deviation, as in TRL


@dataclass
class Group:
    """One prompt with its sampled answers."""

    where: str
    prompt: Any  # a text or a list of messages, as TRL gives it
    conversation: Conversation
    columns: dict[str, Any]
    texts: list[str] = field(default_factory=list)
    answers: list[str] = field(default_factory=list)  # the texts without their reasoning
    token_ids: list[list[int]] = field(default_factory=list)


@dataclass
class Rollout:
    """NaN stands for an answer to which a reward, or every reward, doesn't apply."""

    groups: list[Group]
    rewards: np.ndarray  # [groups, samples]: the weighted sum
    by_reward: np.ndarray  # [groups, samples, rewards]
    names: list[str]
    is_cut_off: np.ndarray  # [groups, samples]
    logged: dict[str, float]  # by the rewards themselves

    def advantages(self) -> np.ndarray:
        """[groups, samples]: how many standard deviations each answer lies above its group."""
        advantages = np.zeros_like(self.rewards)
        for own, rewards in zip(advantages, self.rewards, strict=True):
            known = rewards[~np.isnan(rewards)]
            if len(known) > 1 and known.min() < known.max():
                own[~np.isnan(rewards)] = (known - known.mean()) / (known.std(ddof=1) + EPSILON)
        return advantages

    def unapplied(self) -> list[str]:
        """Returns the names of the rewards that gave None for every answer."""
        is_unapplied = np.isnan(self.by_reward).all((0, 1))
        return [name for name, flag in zip(self.names, is_unapplied, strict=True) if flag]

    def scores(
        self, positions: np.ndarray | None = None, required: Container[str | None] = ()
    ) -> dict[str, RowScores]:
        """Each is a mean over the answers, with a row for each group.

        A reward that applied to no answer has no mean, and is left out unless it is `required`.
        """
        by_answer = {
            REWARD: self.rewards,
            **{f"{REWARD}/{name}": self.by_reward[..., n] for n, name in enumerate(self.names)},
            "length": np.array([list(map(len, group.token_ids)) for group in self.groups]),
            "cut_off": self.is_cut_off,
            "no_spread": ~self.advantages().any(1, keepdims=True),
        }
        return {
            name: RowScores.of(
                "mean", positions, values=np.nansum(values, 1), weights=(~np.isnan(values)).sum(1)
            )
            for name, values in by_answer.items()
            if name in required or not np.isnan(values).all()
        }
