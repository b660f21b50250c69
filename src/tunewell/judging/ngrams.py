"""A linear model on the TF-IDF of word and character n-grams.

scikit-learn takes a second to import, so only the function that fits a baseline imports this.
"""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.linear_model import LogisticRegression, Ridge
from threadpoolctl import ThreadpoolController

Texts = Sequence[tuple[str, ...]]  # Each row has one text, or a pair.
C = 10  # the inverse strength of the penalty
MOST_FEATURES = 50_000  # for each of the two kinds: word n-grams and character n-grams
MOST_WEIGHTS = 500_000  # for each of the two kinds, over all classes
ROWS_AT_ONCE = 4096
# Thai, Japanese and Chinese have no spaces, so each of their characters counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
_THREAD_POOLS = ThreadpoolController()  # Finding them takes longer than fitting a few rows.


class _Features:
    """Turns texts into TF-IDF vectors. The first call decides the vocabulary and the weights."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._words = CountVectorizer(tokenizer=_words, token_pattern=None, ngram_range=(1, 2))
        self._characters = CountVectorizer(analyzer="char_wb", ngram_range=(2, 5))
        self._kept: list[np.ndarray] = []
        self._weights: list[TfidfTransformer] = []

    def __call__(self, rows: Texts) -> Any:
        """Return sparse [rows, features]. A pair gets both texts' vectors and their similarity."""
        width = len(rows[0])
        vectors = self._vectors([text for row in rows for text in row])
        if width == 1:
            return vectors
        first, second = vectors[0::2], vectors[1::2]
        similarity = sparse.csr_matrix(first.multiply(second).sum(1))
        return sparse.hstack([first, second, similarity], "csr")

    def _vectors(self, texts: list[str]) -> Any:
        is_first = not self._weights
        count = CountVectorizer.fit_transform if is_first else CountVectorizer.transform
        # Character n-grams stay within words, so it is enough to find those of each distinct word.
        splitter = CountVectorizer(analyzer=lambda text: text.split() or ["."])
        occurrences = splitter.fit_transform(texts)  # [texts, distinct words]
        spellings = count(self._characters, splitter.get_feature_names_out())
        tables = [count(self._words, texts), occurrences @ spellings]
        if is_first:
            for table in tables:
                commonest = np.argsort(-table.getnnz(0), kind="stable")[: self._most]
                self._kept.append(np.sort(commonest))
                self._weights.append(
                    TfidfTransformer(sublinear_tf=True).fit(table[:, self._kept[-1]])
                )
        parts = zip(tables, self._kept, self._weights, strict=True)
        weighted = [weights.transform(table[:, kept]) for table, kept, weights in parts]
        return sparse.hstack(weighted, "csr", np.float32)


def _words(text: str) -> list[str]:
    """Split a text into words. One that has none gets a blank, so that no vocabulary is empty."""
    return _WORD.findall(text) or [""]


def fit_and_predict(
    train: Texts,
    labels: np.ndarray,
    kind: str,
    outputs: int,
    class_weights: Sequence[float] | None,
    others: Texts,
) -> np.ndarray:
    """Fit logistic or ridge regression, and return its [others, outputs] logits or numbers.

    Args:
        labels: For each training row, a class, a flag for each class, or a number.
        kind: Which of those it is: `single`, `multiple` or `number`.
    """
    features = _Features(min(MOST_FEATURES, MOST_WEIGHTS // outputs))
    weights = np.array(class_weights or [1.0] * outputs)
    fit = {"single": _fit_classes, "multiple": _fit_flags, "number": _fit_number}[kind]
    # With one thread, the result doesn't depend on how many cores this worker has.
    with _THREAD_POOLS.limit(limits=1), warnings.catch_warnings(action="ignore"):
        matrix, bias = fit(features(train), labels, weights)  # [outputs, features], [outputs]
        starts = range(0, len(others), ROWS_AT_ONCE)
        blocks = [features(others[start : start + ROWS_AT_ONCE]) @ matrix.T for start in starts]
    return np.concatenate(blocks) + bias


def _fit_number(vectors: Any, labels: np.ndarray, _: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit a ridge regression, and return its weight matrix and bias."""
    # Single precision would lose the differences between large numbers.
    model = Ridge(solver="sparse_cg").fit(vectors.astype(np.float64), labels.astype(np.float64))
    return model.coef_[None], np.array([model.intercept_])


def _fit_classes(
    vectors: Any, labels: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a single-label logistic regression, and return its weight matrix and bias."""
    matrix = np.zeros((len(weights), vectors.shape[1]), np.float32)
    present = np.unique(labels)
    bias = np.zeros(len(weights), np.float32)
    if len(present) > 1:
        model = LogisticRegression(C=C, solver="newton-cg", max_iter=20)
        model.fit(vectors, labels, weights[labels])
        fitted = present[-len(model.coef_) :]  # Of two classes, only the second gets weights.
        matrix[fitted] = model.coef_
        bias[fitted] = model.intercept_
    # A class without rows stays below the mean of the others' logits, and so is never predicted.
    absent = np.setdiff1d(np.arange(len(weights)), present)
    matrix[absent] = matrix[present].mean(0)
    bias[absent] = bias[present].mean() - np.log(2 * len(labels))
    return matrix, bias


def _fit_flags(
    vectors: Any, flags: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a logistic regression for each label, and return the weight matrix and bias.

    A label that all rows have, or none, gets only a bias for its frequency.
    """
    matrix = np.zeros((len(weights), vectors.shape[1]), np.float32)
    counts = flags.sum(0)
    bias = np.log((counts + 0.5) / (len(flags) - counts + 0.5))
    for label in np.flatnonzero((counts > 0) & (counts < len(flags))):
        model = LogisticRegression(C=C, solver="newton-cg", max_iter=20)
        model.fit(vectors, flags[:, label], np.where(flags[:, label], weights[label], 1.0))
        matrix[label] = model.coef_[0]
        bias[label] = model.intercept_[0]
    return matrix, bias
