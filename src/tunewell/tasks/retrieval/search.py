"""Evaluates an embedding model by letting each query search all the passages."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from tunewell.data.examples import Example, Examples
from tunewell.data.order import permutation
from tunewell.errors import Refused
from tunewell.metrics import standard
from tunewell.metrics.evaluation import Cases, Evaluation

TRIES_BY_CHANCE = 2000  # queries that are ranked at random, for the trivial baseline
TRAINING_ROWS_AS_RIVALS = 200


class Search:
    """A split's distinct queries and passages, and those of a corpus."""

    def __init__(
        self, examples: Examples, corpus: Examples | None, train: Examples | None = None
    ) -> None:
        """If every passage is right for every query, some of `train` are added to be ranked."""
        # By a text's hash: its examples, its position there, and its segment.
        queries: dict[int, tuple[Examples, int, int]] = {}
        passages: dict[int, tuple[Examples, int, int]] = {}
        rows = examples.all()
        for position, row in enumerate(rows):
            queries.setdefault(row.hashes[0], (examples, position, 0))
            for segment, text in enumerate(row.hashes[1:], 1):
                passages.setdefault(text, (examples, position, segment))
        if corpus:
            for position, text in enumerate(corpus.hashes_of_segment(0).tolist()):
                passages.setdefault(text, (corpus, position, 0))
        pairs = {row.hashes[:2] for row in rows}
        pairs |= {(text, text) for text in queries if text in passages}
        self.has_wrong_passages = len(pairs) < len(queries) * len(passages)
        if train and not self.has_wrong_passages:
            count = len(passages)
            for position in permutation(len(train), "rivals")[:TRAINING_ROWS_AS_RIVALS].tolist():
                for segment, text in enumerate(train.take([position])[0].hashes[1:], 1):
                    passages.setdefault(text, (train, position, segment))
            self.has_wrong_passages = len(passages) > count
        self.queries, self.passages = list(queries.values()), list(passages.values())
        self.passage_hashes = list(passages)

        query_index = {text: index for index, text in enumerate(queries)}
        passage_index = {text: index for index, text in enumerate(passages)}
        # For each row, where its texts' vectors are.
        self.places = [
            [query_index[row.hashes[0]], *(len(queries) + passage_index[t] for t in row.hashes[1:])]
            for row in rows
        ]
        relevant = defaultdict(set)
        for row in rows:
            relevant[row.hashes[0]].add(passage_index[row.hashes[1]])
        self.relevant = [relevant[text] for text in queries]
        # A query may not retrieve its own text.
        self.selves = [
            {passage_index[text]} - relevant[text] if text in passage_index else set()
            for text in queries
        ]
        self.positions = np.array([position for _, position, _ in self.queries])

    def segments(self) -> list[Example]:
        """The queries, and then the passages."""
        return [
            examples.take([position])[0].segments()[segment]
            for examples, position, segment in self.queries + self.passages
        ]

    def embed(self, run_model: Callable[[list[Example]], np.ndarray]) -> np.ndarray:
        """A unit vector for each of `segments`."""
        vectors = run_model(self.segments())
        return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)

    def evaluate(
        self, vectors: np.ndarray, own_texts: Callable[[Examples, int], list[str]]
    ) -> Evaluation:
        count = len(self.queries)
        return self.judge(standard.search(vectors[:count], vectors[count:], self.selves), own_texts)

    def judge(
        self, rankings: list[list[int]], own_texts: Callable[[Examples, int], list[str]]
    ) -> Evaluation:
        """A query has failed if its first passage is not one of its own."""
        if not self.has_wrong_passages:
            raise Refused(
                "Every passage of the rows to evaluate is right for every query, so any model "
                "would get a perfect score. Add rows with other passages, or set data.corpus."
            )
        rankings = [ranked[: standard.DEPTH] for ranked in rankings]
        scores = standard.retrieval(rankings, self.relevant, self.positions)
        reciprocal_ranks = scores[f"mrr@{standard.DEPTH}"].columns["values"]

        def text_of(passage: int) -> str:
            examples, position, segment = self.passages[passage]
            return own_texts(examples, position)[segment]

        def describe(query: int) -> dict[str, Any]:
            reciprocal = reciprocal_ranks[query]
            return {
                "label": text_of(min(self.relevant[query])),
                "predicted": text_of(rankings[query][0]),
                "rank": round(1 / reciprocal) if reciprocal else f"over {standard.DEPTH}",
            }

        evaluation = Evaluation.of(scores)
        evaluation.cases = Cases(self.positions, 1 - reciprocal_ranks, describe, "failed_queries")
        return evaluation

    def scores_by_chance(self) -> dict[str, float]:
        queries = np.arange(TRIES_BY_CHANCE) % len(self.queries)
        order, depth = (
            permutation(len(self.passages), "chance"),
            min(standard.DEPTH, len(self.passages)),
        )
        starts = np.random.default_rng(0).integers(len(order), size=len(queries))
        rankings = [order.take(range(at, at + depth), mode="wrap").tolist() for at in starts]
        scores = standard.retrieval(rankings, [self.relevant[query] for query in queries], queries)
        return {name: each.score() for name, each in scores.items()}
