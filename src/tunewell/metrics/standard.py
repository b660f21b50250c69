"""Classification, regression and retrieval metrics, by their standard definitions."""

from collections import Counter
from typing import Any

import numpy as np

from tunewell.metrics.evaluation import Evaluation
from tunewell.metrics.row_scores import RowScores

# The share of all rows that are answered rightly, where rejection is right for out-of-scope ones.
WITH_REJECTION = "accuracy_with_rejection"
CONFUSIONS = 10
DEPTH = 10  # Retrieval metrics look at this many passages of each ranking.
SIMILARITIES_AT_ONCE = 2**24
_GAINS = 1 / np.log2(np.arange(DEPTH) + 2)


def single_label(true: np.ndarray, predicted: np.ndarray, names: list[str]) -> Evaluation:
    """Score single-label predictions, given as a class index for each row."""
    wrong = true != predicted
    counts = [np.bincount(c, minlength=len(names)) for c in (true, predicted, true[~wrong])]
    seen = counts[0] + counts[1] > 0
    classes = [each for each, occurs in zip(per_class(names, *counts), seen, strict=True) if occurs]
    mistakes = Counter(zip(true[wrong].tolist(), predicted[wrong].tolist(), strict=True))
    scores = {
        "accuracy": RowScores.of("share", values=~wrong),
        "macro_f1": RowScores.of("macro_f1", true=true, predicted=predicted),
    }
    evaluation = Evaluation.of(scores, per_class=classes, confusions=_commonest(mistakes, names))
    evaluation.totals["confusions"] = len(mistakes)
    return evaluation


def multi_label(true: np.ndarray, predicted: np.ndarray, names: list[str]) -> Evaluation:
    """Score multi-label predictions, given as booleans of shape [rows, classes].

    A confusion is counted for each pair of a missed label and a wrongly given one in a row.
    """
    classes = per_class(names, true.sum(0), predicted.sum(0), (true & predicted).sum(0))
    mistakes, total = _confusions_of_flags(true, predicted)
    scores = flag_scores(true, predicted)
    evaluation = Evaluation.of(scores, per_class=classes, confusions=_commonest(mistakes, names))
    evaluation.totals["confusions"] = total
    return evaluation


def _confusions_of_flags(
    true: np.ndarray, predicted: np.ndarray
) -> tuple[Counter[tuple[int, int]], int]:
    """Returns each missed label's commonest confusions, and how many different ones there are.

    Keeping all of them would take memory in proportion to the square of the number of classes.
    """
    total = 0
    mistakes: Counter[tuple[int, int]] = Counter()
    is_missed = true & ~predicted
    for missed in np.flatnonzero(is_missed.any(0)).tolist():
        rows = np.flatnonzero(is_missed[:, missed])
        counts = (predicted[rows] & ~true[rows]).sum(0)
        extras = np.flatnonzero(counts)
        total += len(extras)
        for extra in extras[np.argsort(-counts[extras], kind="stable")[:CONFUSIONS]].tolist():
            mistakes[missed, extra] = int(counts[extra])
    return mistakes, total


def flag_scores(true: np.ndarray, predicted: np.ndarray) -> dict[str, RowScores]:
    """Compute macro-F1, micro-F1 and exact-match accuracy from [rows, classes] booleans."""
    hits = (true & predicted).sum(1)
    given = true.sum(1) + predicted.sum(1)
    return {
        "macro_f1": RowScores.of("macro_f1", true=true, predicted=predicted),
        "micro_f1": RowScores.of("mean", values=2 * hits, weights=given),
        "accuracy": RowScores.of("share", values=(true == predicted).all(1)),
    }


def numbers(true: np.ndarray, predicted: np.ndarray) -> Evaluation:
    """Score a regression by its errors and its correlations."""
    errors = np.abs(predicted - true)
    scores = {
        "mse": RowScores.of("mean", values=errors**2),
        "mae": RowScores.of("mean", values=errors),
    }
    return Evaluation.of(scores | correlations(true, predicted))


def correlations(true: np.ndarray, predicted: np.ndarray) -> dict[str, RowScores]:
    """Return Spearman's and Pearson's correlation between true and predicted values."""
    names = ("spearman", "pearson")
    return {name: RowScores.of(name, true=true, predicted=predicted) for name in names}


def search(
    queries: np.ndarray, passages: np.ndarray, excluded: list[set[int]], depth: int = DEPTH
) -> list[list[int]]:
    """Return the indices of each query's `depth` best passages, by the dot product.

    `queries` is [queries, width] and `passages` is [passages, width]. `excluded` has, for each
    query, the passages that must not be returned.
    """
    depth = min(depth, len(passages))
    rankings = []
    block = max(1, SIMILARITIES_AT_ONCE // len(passages))
    for start in range(0, len(queries), block):
        for query, similarities in enumerate(queries[start : start + block] @ passages.T, start):
            similarities[list(excluded[query])] = -np.inf
            best = np.sort(np.argpartition(-similarities, depth - 1)[:depth])
            ranked = best[np.argsort(-similarities[best], kind="stable")].tolist()
            rankings.append([passage for passage in ranked if passage not in excluded[query]])
    return rankings


def retrieval(
    rankings: list[list[int]], relevant: list[set[int]], positions: np.ndarray
) -> dict[str, RowScores]:
    """Compute nDCG, MRR and recall from each query's ranking and its relevant passages."""
    ndcg, mrr, recall = np.zeros((3, len(rankings)))
    for query, (ranked, wanted) in enumerate(zip(rankings, relevant, strict=True)):
        hits = [rank for rank, passage in enumerate(ranked) if passage in wanted]
        if hits:
            ndcg[query] = _GAINS[hits].sum() / _GAINS[: len(wanted)].sum()
            mrr[query] = 1 / (hits[0] + 1)
            recall[query] = len(hits) / len(wanted)
    by_name = {"ndcg": ndcg, "mrr": mrr, "recall": recall}
    return {
        f"{name}@{DEPTH}": RowScores.of("mean", positions, values=values)
        for name, values in by_name.items()
    }


def per_class(names: list[str], *counts: np.ndarray) -> list[dict[str, Any]]:
    """List each class's precision, recall and F1.

    `counts` are three arrays, which say how often each class is true, is predicted, and is both.
    """
    return [
        {
            "label": name,
            "precision": right / max(1, predicted),
            "recall": right / max(1, true),
            "f1": 2 * right / max(1, true + predicted),
            "rows": true,
        }
        for name, true, predicted, right in zip(names, *(c.tolist() for c in counts), strict=True)
    ]


def _commonest(mistakes: Counter[tuple[int, int]], names: list[str]) -> list[dict[str, Any]]:
    """List the most frequent confusions, with their classes' names."""
    ranked = sorted(mistakes.items(), key=lambda item: (-item[1], item[0]))[:CONFUSIONS]
    return [{"label": names[a], "predicted": names[b], "rows": rows} for (a, b), rows in ranked]
