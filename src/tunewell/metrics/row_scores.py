"""A metric as a formula over its rows, so that it can be worked out again on a resample of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass
class RowScores:
    """The parts of one score. A row here is whatever counts once: a text, a query or an answer."""

    formula: str  # one of `FORMULAS`; it is stored in run folders
    columns: dict[str, np.ndarray]  # the formula's arguments, with an entry for each row
    positions: np.ndarray  # of each row's example in its split

    @classmethod
    def of(
        cls, formula: str, positions: np.ndarray | None = None, **columns: np.ndarray
    ) -> "RowScores":
        """Without `positions`, there is a row for each example."""
        if positions is None:
            positions = np.arange(len(next(iter(columns.values()))))
        return cls(formula, columns, positions)

    def __len__(self) -> int:
        return len(self.positions)

    def take(self, rows: np.ndarray) -> "RowScores":
        columns = {name: values[rows] for name, values in self.columns.items()}
        return RowScores(self.formula, columns, self.positions[rows])

    def score(self) -> float:
        return float(FORMULAS[self.formula](**self.columns))


def _mean(values: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Each value is a sum over as many tokens or labels as its weight says."""
    total = len(values) if weights is None else weights.sum(dtype=np.float64)
    return float(values.sum(dtype=np.float64) / total) if total else 0.0


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # beyond which it would overflow


def f1_by_class(true: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each class's F1, and the mean of how often it is true and is predicted.

    From a class for each row, it gives the classes that occur. From flags, it gives all classes.
    """
    if true.ndim == 2:
        hits, both = (true & predicted).sum(0), true.sum(0) + predicted.sum(0)
        return 2 * hits / np.maximum(both, 1), both / 2
    both = np.bincount(np.concatenate([true, predicted]))
    hits = np.bincount(true[true == predicted], minlength=len(both))
    return 2 * hits[both > 0] / both[both > 0], both[both > 0] / 2


def _macro_f1(true: np.ndarray, predicted: np.ndarray) -> float:
    return float(np.mean(f1_by_class(true, predicted)[0]))


def _pearson(true: np.ndarray, predicted: np.ndarray) -> float:
    """0 where either side is constant."""
    x, y = (v.astype(np.float64) - v.mean(dtype=np.float64) for v in (true, predicted))
    spread = np.sqrt((x @ x) * (y @ y))
    return float(x @ y / spread) if spread else 0.0


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties share their mean rank."""
    _, place, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[place]


def _chrf(counts: np.ndarray) -> float:
    from sacrebleu.metrics import CHRF

    return CHRF()._compute_score_from_stats(counts.sum(0).tolist()).score


def _bleu(counts: np.ndarray) -> float:
    from sacrebleu.metrics import BLEU

    return BLEU(tokenize="none")._compute_score_from_stats(counts.sum(0).tolist()).score


FORMULAS: dict[str, Callable[..., float]] = {
    "share": _mean,  # of rows that are right or wrong
    "mean": _mean,
    "perplexity": lambda values, weights: perplexity(_mean(values, weights)),
    "macro_f1": _macro_f1,
    "pearson": _pearson,
    "spearman": lambda true, predicted: _pearson(_ranks(true), _ranks(predicted)),
    "chrf": _chrf,
    "bleu": _bleu,
}
