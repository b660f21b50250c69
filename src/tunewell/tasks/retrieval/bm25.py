"""BM25, which ranks passages by the tokens that they share with a query."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

# BM25's usual settings: how soon repeats of a token stop counting, and how much length matters.
K1 = 1.2
B = 0.75


def bm25(queries: list[list[int]], passages: list[list[int]]) -> Iterator[np.ndarray]:
    """Yield each query's scores for all passages, as [passages]. Texts are lists of token ids."""
    mean_length = sum(map(len, passages)) / len(passages)
    postings = defaultdict(list)  # For each token, its passages and its damped frequency in each.
    for index, tokens in enumerate(passages):
        damping = K1 * (1 - B + B * len(tokens) / max(1, mean_length))
        for token, count in Counter(tokens).items():
            postings[token].append((index, count / (count + damping)))
    weights = {}
    for token, pairs in postings.items():
        indices, values = map(np.array, zip(*pairs, strict=True))
        rarity = math.log(1 + (len(passages) - len(pairs) + 0.5) / (len(pairs) + 0.5))
        weights[token] = indices, rarity * values

    for tokens in queries:
        scores = np.zeros(len(passages))
        for token in sorted({token for token in tokens if token in weights}):
            indices, values = weights[token]
            scores[indices] += values
        yield scores
