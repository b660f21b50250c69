"""Hard negatives: passages that look relevant to a query, and are not its own."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from tunewell.console import say, warn
from tunewell.data.examples import Example, Examples
from tunewell.errors import plural
from tunewell.tasks.retrieval.search import Search

SPARE_CANDIDATES = 20  # for each query, beyond the negatives that are asked for
NEAR_COPY = 0.8  # the share of the shorter text's runs of characters that the longer one has
RUN = 4
NONE = -1
K1, B = 1.2, 0.75  # BM25's usual settings


class Pool:
    """The training rows' passages and the corpus's, from which negatives are taken."""

    def __init__(
        self, train: Examples, corpus: Examples | None, text_of: Callable[[Examples, int, int], str]
    ) -> None:
        """`text_of` gives the text at a place of `Search`."""
        self.train, self.search = train, Search(train, corpus)
        self.passage_text = lambda passage: text_of(*self.search.passages[passage])
        self._runs = functools.lru_cache(4096)(lambda passage: _runs(self.passage_text(passage)))

    def known(self) -> list[set[int]]:
        """For each query, the passages that are its own text, or that its rows name already."""
        search, first_passage = self.search, len(self.search.queries)
        known = [set(selves) for selves in search.selves]
        for query, *passages in search.places:
            known[query].update(place - first_passage for place in passages)
        return known

    def without_near_copies(self, rankings: list[list[int]]) -> list[list[int]]:
        """A near-copy of a positive answers the query too."""
        return [
            [each for each in ranked if not any(self._is_copy(each, own) for own in positives)]
            for ranked, positives in zip(rankings, self.search.relevant, strict=True)
        ]

    def _is_copy(self, first: int, second: int) -> bool:
        one, other = self._runs(first), self._runs(second)
        return len(one & other) >= NEAR_COPY * min(len(one), len(other))

    def table(self, rankings: list[list[int]], count: int) -> np.ndarray:
        """[training examples, count]: the first of each query's ranking, filled up with `NONE`."""
        table = np.full((len(self.train), count), NONE)
        for row, (query, *_) in enumerate(self.search.places):
            chosen = rankings[query][:count]
            table[row, : len(chosen)] = chosen
        passages = plural(len(self.search.passages), "passage")
        say(f"Mined {plural(int((table != NONE).sum()), 'negative')} among {passages}.")
        short = int((table[:, -1] == NONE).sum())
        if short:
            warn(f"{plural(short, 'row')} got fewer than {count}. data.corpus adds passages.")
        return table

    def negatives_of(self, example: Example, table: np.ndarray) -> list[int]:
        row = table[np.searchsorted(self.train.ids, example.id)]
        return list(row[row != NONE].tolist())

    def stand_in(self, count: int) -> np.ndarray:
        """A table of any passages, on which steps take as long as on the mined ones."""
        return np.arange(len(self.train) * count).reshape(-1, count) % len(self.search.passages)


def _runs(text: str) -> set[str]:
    plain = " ".join(text.casefold().split())
    return {plain[start : start + RUN] for start in range(max(1, len(plain) - RUN + 1))}


def bm25(queries: list[list[int]], passages: list[list[int]]) -> Iterator[np.ndarray]:
    """Yields each query's scores for all passages, by the tokens that they share."""
    mean_length, postings = sum(map(len, passages)) / len(passages), defaultdict(list)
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
            scores[weights[token][0]] += weights[token][1]
        yield scores
