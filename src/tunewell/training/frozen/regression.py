"""Fits a logistic or ridge regression on frozen features, and chooses its L2 penalty.

A penalty here is scikit-learn's 1 / C, for features that are centred and of unit length.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

STRONG_PENALTY = 1.0
USUAL_PENALTY = 0.1
WEAK_PENALTY = 0.01
CLEAR_GAIN = 0.7
FOLDS = 3
MAX_ROWS_TO_CHOOSE = 1500
ITERATIONS_TO_CHOOSE = 30


@dataclass(frozen=True)
class Rows:
    """The rows that a regression is fitted on."""

    features: Tensor  # [rows, features]
    labels: Tensor  # [rows] of class indices or numbers, or [rows, outputs] of flags
    weights: Tensor  # [rows]: how much each row counts, if it has a single label
    kind: str  # single, multiple or number
    outputs: int

    def subset(self, indices: Tensor) -> "Rows":
        return replace(
            self,
            features=self.features[indices],
            labels=self.labels[indices],
            weights=self.weights[indices],
        )

    def loss(self, logits: Tensor) -> Tensor:
        """Return the sum of the rows' losses, given [rows, outputs] logits in float64."""
        if self.kind == "single":
            losses = F.cross_entropy(logits, self.labels.long(), reduction="none")
            return (losses * self.weights).sum()
        if self.kind == "multiple":
            return F.binary_cross_entropy_with_logits(logits, self.labels.double(), reduction="sum")
        return (logits[:, 0] - self.labels).square().sum() / 2


def choose_penalty(rows: Rows, clear_gain: float = CLEAR_GAIN) -> float:
    """Choose the penalty of a head that fine-tuning will start from, by cross-validation.

    Where the frozen features tell the labels apart badly, a weakly penalised head learns the rows
    by heart, and fine-tuning then has little left to learn from. So the strong penalty is kept
    unless the usual one is clearly better on rows that it wasn't fitted on: its loss there must be
    below the share `clear_gain` of the strong one's.
    """
    count = len(rows.labels)
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(count, generator=generator)
    if rows.kind == "single":
        _, rows_of_class = rows.labels.unique(return_counts=True)
        if rows_of_class.median() < FOLDS:
            # These are too few to cross-validate. A penalty would only favour the commoner classes.
            return WEAK_PENALTY
        order = order[: max(MAX_ROWS_TO_CHOOSE, FOLDS * rows.outputs)]
        order = order[rows.labels[order].argsort(stable=True)]  # This stratifies the folds.
    elif count < FOLDS:
        return STRONG_PENALTY
    else:
        order = order[:MAX_ROWS_TO_CHOOSE]
    sample = rows.subset(order)
    usual_loss = _cross_validated_loss(sample, USUAL_PENALTY)
    strong_loss = _cross_validated_loss(sample, STRONG_PENALTY)
    return USUAL_PENALTY if usual_loss < clear_gain * strong_loss else STRONG_PENALTY


def _cross_validated_loss(rows: Rows, penalty: float) -> float:
    """Return the sum of the rows' losses, each under a head that was fitted on the other folds."""
    fold_of_row = torch.arange(len(rows.labels)) % FOLDS
    total = 0.0
    for fold in range(FOLDS):
        head = fit(rows.subset(fold_of_row != fold), penalty, ITERATIONS_TO_CHOOSE)
        unseen = rows.subset(fold_of_row == fold)
        logits = F.linear(unseen.features, head[:, :-1], head[:, -1])
        total += unseen.loss(logits.double()).item()
    return total


def fit(rows: Rows, penalty: float, iterations: int = 500) -> Tensor:
    """Fit a regression, and return its [outputs, features] weight with the bias as a last column.

    It is computed in float64, so that it ends in the same place on any machine.
    """
    mean = rows.features.double().mean(0)
    centred = rows.features - mean
    length = centred.square().sum(1).mean().sqrt().clamp(min=1e-6)
    scaled = F.pad(centred / length, (0, 1), value=1.0)
    offset = _constant_logits(rows)
    head = scaled.new_zeros(rows.outputs, scaled.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [head], max_iter=iterations, tolerance_change=1e-14, line_search_fn="strong_wolfe"
    )

    def penalised_loss() -> Tensor:
        optimizer.zero_grad()
        loss = rows.loss(scaled @ head.T + offset) + penalty / 2 * head.square().sum()
        loss.backward()
        return loss

    optimizer.step(penalised_loss)
    weight = head.detach()[:, :-1] / length
    bias = head.detach()[:, -1] - weight @ mean + offset
    return torch.cat([weight, bias[:, None]], 1).float()


def _constant_logits(rows: Rows) -> Tensor | float:
    """Return the output towards which the penalty pulls: the mean, or each label's log-odds."""
    if rows.kind == "number":
        return rows.labels.double().mean()
    if rows.kind == "multiple":
        return torch.logit((rows.labels.double().sum(0) + 0.5) / (len(rows.labels) + 1))
    return 0.0
