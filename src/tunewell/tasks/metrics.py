"""Scores from a model's outputs, as scikit-learn and the retrieval literature define them."""

from collections import Counter
from typing import Any

import numpy as np

from tunewell.tasks.base import Evaluation

CONFUSIONS = 10
DEPTH = 10  # of a ranking
SIMILARITIES_AT_ONCE = 2**24


def one_label(true: np.ndarray, predicted: np.ndarray, names: list[str]) -> Evaluation:
    counts = [
        np.bincount(c, minlength=len(names)) for c in (true, predicted, true[true == predicted])
    ]
    classes = _per_class(names, *counts)
    seen = counts[0] + counts[1] > 0
    classes = [figures for figures, occurs in zip(classes, seen, strict=True) if occurs]
    wrong = true != predicted
    mistakes = Counter(zip(true[wrong].tolist(), predicted[wrong].tolist(), strict=True))
    scores = {"accuracy": float(np.mean(~wrong)), "macro_f1": _mean_f1(classes)}
    return Evaluation(scores, {"per_class": classes, "confusions": _commonest(mistakes, names)})


def several_labels(true: np.ndarray, predicted: np.ndarray, names: list[str]) -> Evaluation:
    """A confusion is a label that was missed, beside one that was given in its place."""
    classes = _per_class(names, true.sum(0), predicted.sum(0), (true & predicted).sum(0))
    mistakes = Counter(
        (missed, extra)
        for one, other in zip(true & ~predicted, predicted & ~true, strict=True)
        for missed in np.flatnonzero(one).tolist()
        for extra in np.flatnonzero(other).tolist()
    )
    scores = {
        "macro_f1": _mean_f1(classes),
        "micro_f1": float(2 * (true & predicted).sum() / max(1, true.sum() + predicted.sum())),
        "accuracy": float((true == predicted).all(1).mean()),
    }
    return Evaluation(scores, {"per_class": classes, "confusions": _commonest(mistakes, names)})


def correlations(true: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """0 where either side is constant."""
    return {
        "spearman": _pearson(_ranks(true), _ranks(predicted)),
        "pearson": _pearson(true, predicted),
    }


def retrieval(
    queries: np.ndarray, passages: np.ndarray, relevant: list[set[int]], selves: list[int | None]
) -> dict[str, float]:
    """Ranks the passages for each query, by the product of their unit vectors.

    `selves` holds where a query's own text is among the passages, since it may not retrieve that.
    """
    depth = min(DEPTH, len(passages))
    gains = 1 / np.log2(np.arange(DEPTH) + 2)
    ndcg = mrr = recall = 0.0
    block = max(1, SIMILARITIES_AT_ONCE // len(passages))
    for start in range(0, len(queries), block):
        for query, similarities in enumerate(queries[start : start + block] @ passages.T, start):
            if selves[query] is not None and selves[query] not in relevant[query]:
                similarities[selves[query]] = -np.inf
            best = np.sort(np.argpartition(-similarities, depth - 1)[:depth])
            ranked = best[np.argsort(-similarities[best], kind="stable")].tolist()
            hits = [rank for rank, passage in enumerate(ranked) if passage in relevant[query]]
            if hits:
                ndcg += gains[hits].sum() / gains[: len(relevant[query])].sum()
                mrr += 1 / (hits[0] + 1)
                recall += len(hits) / len(relevant[query])
    totals = {"ndcg": ndcg, "mrr": mrr, "recall": recall}
    return {f"{name}@{DEPTH}": float(total / len(queries)) for name, total in totals.items()}


def _per_class(names: list[str], *counts: np.ndarray) -> list[dict[str, Any]]:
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


def _mean_f1(classes: list[dict[str, Any]]) -> float:
    return float(np.mean([figures["f1"] for figures in classes]))


def _commonest(mistakes: Counter[tuple[int, int]], names: list[str]) -> list[dict[str, Any]]:
    ranked = sorted(mistakes.items(), key=lambda item: (-item[1], item[0]))[:CONFUSIONS]
    return [{"label": names[a], "predicted": names[b], "rows": rows} for (a, b), rows in ranked]


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties share their mean rank."""
    _, place, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[place]


def _pearson(x: np.ndarray, y: np.ndarray) -> float:
    x, y = (v.astype(np.float64) - v.mean(dtype=np.float64) for v in (x, y))
    spread = np.sqrt((x @ x) * (y @ y))
    return float(x @ y / spread) if spread else 0.0
