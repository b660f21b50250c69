"""What the tasks that learn from a chosen and a rejected answer share: DPO and reward models."""

import math
from typing import Any

import numpy as np

from tunewell.data.chat.conversations import Conversation, preference_of
from tunewell.data.columns import Roles, Shape
from tunewell.data.encoding import Cells
from tunewell.metrics.evaluation import Cases, Evaluation
from tunewell.metrics.row_scores import RowScores

SHAPES = (
    Shape(("chosen", "rejected"), optional=("prompt", "context", "system", "history", "tools")),
)
# The scores of a model that has no preference between the two answers.
INDIFFERENT = {"loss": math.log(2), "accuracy": 0.5, "margin": 0.0}


def read_pair(cells: Cells, roles: Roles) -> list[Conversation]:
    """Build a row's chosen and rejected conversation, or raise `BadRow`."""
    # Column detection marks an implicit prompt by naming the chosen column as the prompt's too.
    return preference_of(cells, hold_prompt=roles.get("prompt") == roles["chosen"])


def conversation_roles(roles: Roles) -> Roles:
    """Return the roles by which to choose a template. Answers without a prompt are whole chats."""
    return roles if "prompt" in roles else {"messages": ["chosen"]}


def evaluate_pairs(margins: np.ndarray, losses: np.ndarray) -> Evaluation:
    """Build an evaluation from each pair's margin and loss.

    A margin is the chosen answer's reward minus the rejected answer's.
    """
    scores = {
        "loss": RowScores.of("mean", values=losses),
        "accuracy": RowScores.of("share", values=margins > 0),
        "margin": RowScores.of("mean", values=margins),
    }
    evaluation = Evaluation.of(scores)

    def describe(row: int) -> dict[str, Any]:
        preferred = "chosen" if margins[row] > 0 else "rejected"
        return {"label": "chosen", "predicted": preferred, "margin": float(margins[row])}

    badness = np.where(margins > 0, 0, 1 - margins)
    evaluation.cases = Cases(np.arange(len(margins)), badness, describe, "confident_errors")
    return evaluation
