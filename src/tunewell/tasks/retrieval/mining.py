"""Mines hard negatives: passages that look relevant to a query, but are not its positives."""

import functools
from collections.abc import Callable

import numpy as np

from tunewell.console import say, warn
from tunewell.data.examples import Example, Examples
from tunewell.errors import plural
from tunewell.tasks.retrieval.search import Search

SPARE_CANDIDATES = 20  # Each query retrieves this many more, since near-copies are dropped.
NEAR_COPY = 0.8  # A near-copy has this share of the shorter text's character n-grams.
NGRAM = 4
NONE = -1  # Pads the row of an example that has too few negatives.


class Pool:
    """The passages of the training rows and the corpus, from which negatives are mined."""

    def __init__(
        self,
        train: Examples,
        corpus: Examples | None,
        count: int,
        text_of: Callable[[Examples, int, int], str],
    ) -> None:
        """Collect the passages, in order to find `count` negatives for each example.

        `text_of` returns a text, given its examples, its position among them and its segment.
        """
        self.train = train
        self.search = Search(train, corpus)
        self._count = count
        self.passage_text = lambda passage: text_of(*self.search.passages[passage])
        self._ngrams = functools.lru_cache(4096)(
            lambda passage: _ngrams(self.passage_text(passage))
        )

    def known(self) -> list[set[int]]:
        """Return, for each query, the passages that can't be mined for it.

        These are its own text, and the positives and negatives that its rows already name.
        """
        search = self.search
        first_passage = len(search.queries)
        known = [set(selves) for selves in search.selves]
        for query, *passages in search.places:
            known[query].update(place - first_passage for place in passages)
        return known

    def without_near_copies(self, rankings: list[list[int]]) -> list[list[int]]:
        """Drop from each query's ranking the near-copies of its positives, which answer it too."""
        return [
            [each for each in ranked if not any(self._is_copy(each, own) for own in positives)]
            for ranked, positives in zip(rankings, self.search.relevant, strict=True)
        ]

    def _is_copy(self, first: int, second: int) -> bool:
        """Return whether two passages share most of their character n-grams."""
        one = self._ngrams(first)
        other = self._ngrams(second)
        return len(one & other) >= NEAR_COPY * min(len(one), len(other))

    def table(self, rankings: list[list[int]]) -> np.ndarray:
        """Return the best passages of each example's query, as [training examples, count].

        A row is padded with `NONE` if the query's ranking is too short.
        """
        count = self._count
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

    def negatives_of(self, example: Example) -> list[int]:
        """Return the passages that were mined as negatives for a training example.

        Before any are mined, steps only run to be timed, so arbitrary passages stand in for them.
        """
        position = int(np.searchsorted(self.train.ids, example.id))
        if self.train.mined_negatives is None:
            row = (position * self._count + np.arange(self._count)) % len(self.search.passages)
        else:
            row = self.train.mined_negatives[position]
        return list(row[row != NONE].tolist())


def _ngrams(text: str) -> set[str]:
    """Return a text's character n-grams, ignoring case and the kind of white space."""
    plain = " ".join(text.casefold().split())
    return {plain[start : start + NGRAM] for start in range(max(1, len(plain) - NGRAM + 1))}
