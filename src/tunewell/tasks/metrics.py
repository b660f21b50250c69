"""Scores from a model's outputs, as scikit-learn and the retrieval literature define them."""

from collections import Counter
from typing import Any

import numpy as np

from tunewell.tasks.base import Evaluation

CONFUSIONS = 10
DEPTH = 10  # of a ranking
SIMILARITIES_AT_ONCE = 2**24


def one_label(true: np.ndarray, given: np.ndarray, names: list[str]) -> Evaluation:
    counts = [np.bincount(c, minlength=len(names)) for c in (true, given, true[true == given])]
    classes = _per_class(names, *counts)
    seen = counts[0] + counts[1] > 0
    classes = [figures for figures, occurs in zip(classes, seen, strict=True) if occurs]
    wrong = true != given
    mistakes = Counter(zip(true[wrong].tolist(), given[wrong].tolist(), strict=True))
    scores = {"accuracy": float(np.mean(~wrong)), "macro_f1": _mean_f1(classes)}
    return Evaluation(scores, {"per_class": classes, "confusions": _commonest(mistakes, names)})


def several_labels(true: np.ndarray, given: np.ndarray, names: list[str]) -> Evaluation:
    """A confusion is a label that was missed, beside one that was given in its place."""
    classes = _per_class(names, true.sum(0), given.sum(0), (true & given).sum(0))
    mistakes = Counter(
        (missed, extra)
        for one, other in zip(true & ~given, given & ~true, strict=True)
        for missed in np.flatnonzero(one).tolist()
        for extra in np.flatnonzero(other).tolist()
    )
    scores = {
        "macro_f1": _mean_f1(classes),
        "micro_f1": float(2 * (true & given).sum() / max(1, true.sum() + given.sum())),
        "accuracy": float((true == given).all(1).mean()),
    }
    return Evaluation(scores, {"per_class": classes, "confusions": _commonest(mistakes, names)})


def correlations(true: np.ndarray, given: np.ndarray) -> dict[str, float]:
    """0 where either side is constant."""
    return {"spearman": _pearson(_ranks(true), _ranks(given)), "pearson": _pearson(true, given)}


def retrieval(
    queries: np.ndarray, passages: np.ndarray, relevant: list[set[int]], own: list[int | None]
) -> dict[str, float]:
    """For unit vectors. `own` is a query's own text among the passages, which it can't retrieve."""
    depth = min(DEPTH, len(passages))
    gains = 1 / np.log2(np.arange(DEPTH) + 2)
    totals, block = np.zeros(3), max(1, SIMILARITIES_AT_ONCE // len(passages))
    for start in range(0, len(queries), block):
        for query, similar in enumerate(queries[start : start + block] @ passages.T, start):
            if own[query] is not None and own[query] not in relevant[query]:
                similar[own[query]] = -np.inf
            best = np.sort(np.argpartition(-similar, depth - 1)[:depth])
            ranked = best[np.argsort(-similar[best], kind="stable")].tolist()
            if hits := [rank for rank, found in enumerate(ranked) if found in relevant[query]]:
                wanted = len(relevant[query])
                ndcg = gains[hits].sum() / gains[:wanted].sum()
                totals += ndcg, 1 / (hits[0] + 1), len(hits) / wanted
    names = (f"{name}@{DEPTH}" for name in ("ndcg", "mrr", "recall"))
    return dict(zip(names, (totals / len(queries)).tolist(), strict=True))


def _per_class(names: list[str], *counts: np.ndarray) -> list[dict[str, Any]]:
    return [
        {
            "label": name,
            "precision": right / max(1, given),
            "recall": right / max(1, true),
            "f1": 2 * right / max(1, true + given),
            "rows": true,
        }
        for name, true, given, right in zip(names, *(c.tolist() for c in counts), strict=True)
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
    return float(x @ y / spread) if (spread := np.sqrt((x @ x) * (y @ y))) else 0.0
