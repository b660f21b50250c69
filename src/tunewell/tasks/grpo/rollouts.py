"""Groups of sampled completions with their rewards, advantages and metrics."""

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
    """One prompt with its sampled completions, and the other columns of its row."""

    where: str  # the row's place in its file, for messages
    prompt: Any  # a text or a list of messages, as TRL gives it
    conversation: Conversation
    columns: dict[str, Any]
    texts: list[str] = field(default_factory=list)
    answers: list[str] = field(default_factory=list)  # the texts without their reasoning
    token_ids: list[list[int]] = field(default_factory=list)


@dataclass
class Rollout:
    """A batch of groups with their rewards. NaN marks a completion that has got no reward."""

    groups: list[Group]
    rewards: np.ndarray  # [groups, samples]: the weighted sum
    by_reward: np.ndarray  # [groups, samples, rewards]
    names: list[str]
    is_cut_off: np.ndarray  # [groups, samples]
    logged: dict[str, float]  # what the rewards have passed to `log_metric`

    def advantages(self) -> np.ndarray:
        """Return each completion's advantage, as [groups, samples].

        That is the number of standard deviations by which its reward lies above its group's mean.
        """
        advantages = np.zeros_like(self.rewards)
        for own, rewards in zip(advantages, self.rewards, strict=True):
            known = rewards[~np.isnan(rewards)]
            if len(known) > 1 and known.min() < known.max():
                own[~np.isnan(rewards)] = (known - known.mean()) / (known.std(ddof=1) + EPSILON)
        return advantages

    def unapplied(self) -> list[str]:
        """Return the names of the rewards that gave None for every completion."""
        is_unapplied = np.isnan(self.by_reward).all((0, 1))
        return [name for name, flag in zip(self.names, is_unapplied, strict=True) if flag]

    def scores(
        self, positions: np.ndarray | None = None, required: Container[str | None] = ()
    ) -> dict[str, RowScores]:
        """Return the rollout's metrics. Each is a mean over completions, with a row for each group.

        A reward that applied to no completion has no mean, and is left out unless it is `required`.
        """
        by_completion = {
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
            for name, values in by_completion.items()
            if name in required or not np.isnan(values).all()
        }
