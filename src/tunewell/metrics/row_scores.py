"""Keeps a metric as a formula over per-row values, so that it can be bootstrapped."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass
class RowScores:
    """The per-row values from which one metric is computed.

    A row here is whatever counts as one observation: a text, a query or a generated answer.
    """

    formula: str  # A key of `FORMULAS`. Run folders store it, so the keys must not change.
    columns: dict[str, np.ndarray]  # The formula's arguments, with an entry for each row.
    positions: np.ndarray  # The position of each row's example in its split.

    @classmethod
    def of(
        cls, formula: str, positions: np.ndarray | None = None, **columns: np.ndarray
    ) -> "RowScores":
        """Build the scores from a formula's name and its arguments.

        Without `positions`, there must be one row for each example, in order.
        """
        if positions is None:
            positions = np.arange(len(next(iter(columns.values()))))
        return cls(formula, columns, positions)

    def __len__(self) -> int:
        return len(self.positions)

    def take(self, rows: np.ndarray) -> "RowScores":
        """Select rows by index. An index may repeat, as it does in a bootstrap sample."""
        columns = {name: values[rows] for name, values in self.columns.items()}
        return RowScores(self.formula, columns, self.positions[rows])

    def score(self) -> float:
        """Compute the metric over all rows."""
        return float(FORMULAS[self.formula](**self.columns))


def _mean(values: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Divide the values' sum by their number, or by the sum of the weights if there are any.

    With weights, each value must already be a sum over that many tokens or labels.
    """
    total = len(values) if weights is None else weights.sum(dtype=np.float64)
    return float(values.sum(dtype=np.float64) / total) if total else 0.0


def perplexity(loss: float) -> float:
    """Convert a mean loss in nats to a perplexity."""
    return math.exp(min(loss, 700))  # A greater exponent would overflow.


def f1_by_class(true: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's F1, and the mean of its true count and its predicted count.

    Single-label inputs are [rows], and the result covers only the classes that occur. Multi-label
    inputs are [rows, classes], and the result covers all classes.
    """
    if true.ndim == 2:
        hits = (true & predicted).sum(0)
        both = true.sum(0) + predicted.sum(0)
        return 2 * hits / np.maximum(both, 1), both / 2
    both = np.bincount(np.concatenate([true, predicted]))
    hits = np.bincount(true[true == predicted], minlength=len(both))
    return 2 * hits[both > 0] / both[both > 0], both[both > 0] / 2


def _macro_f1(true: np.ndarray, predicted: np.ndarray) -> float:
    return float(np.mean(f1_by_class(true, predicted)[0]))


def _pearson(true: np.ndarray, predicted: np.ndarray) -> float:
    """Return Pearson's correlation, or 0 if either input is constant."""
    x = true.astype(np.float64) - true.mean(dtype=np.float64)
    y = predicted.astype(np.float64) - predicted.mean(dtype=np.float64)
    spread = np.sqrt((x @ x) * (y @ y))
    return float(x @ y / spread) if spread else 0.0


def _ranks(values: np.ndarray) -> np.ndarray:
    """Rank the values from 1 upwards. Ties share their mean rank."""
    _, place, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[place]


def _chrf(counts: np.ndarray) -> float:
    from sacrebleu.metrics import CHRF

    # sacrebleu has no public way to score these counts, so pyproject.toml bounds its version.
    return CHRF()._compute_score_from_stats(counts.sum(0).tolist()).score


def _bleu(counts: np.ndarray) -> float:
    from sacrebleu.metrics import BLEU

    length, reference_length, *ngrams = counts.sum(0).tolist()
    # The first four counts are the matching n-grams of each order, and the others all n-grams.
    bleu = BLEU.compute_bleu(ngrams[:4], ngrams[4:], length, reference_length, smooth_method="exp")
    return bleu.score


FORMULAS: dict[str, Callable[..., float]] = {
    "share": _mean,  # The values are 0 or 1, which allows a better interval.
    "mean": _mean,
    "perplexity": lambda values, weights: perplexity(_mean(values, weights)),
    "macro_f1": _macro_f1,
    "pearson": _pearson,
    "spearman": lambda true, predicted: _pearson(_ranks(true), _ranks(predicted)),
    "chrf": _chrf,
    "bleu": _bleu,
}
