"""Evaluates retrieval, by letting each query search all the passages."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from tunewell.data.examples import Example, Examples
from tunewell.data.order import permutation
from tunewell.errors import Refused
from tunewell.metrics import standard
from tunewell.metrics.evaluation import Cases, Evaluation

TRIES_BY_CHANCE = 2000  # The baseline averages over this many random rankings.
TRAINING_ROWS_AS_RIVALS = 200

# Where a text is stored: its examples, its position among them, and its segment.
Location = tuple[Examples, int, int]


class Search:
    """The distinct queries and passages of a split, together with the passages of a corpus.

    Attributes:
        queries, passages: The location of each distinct text.
        places: For each example, the indices of its texts in `queries + passages`.
        relevant: For each query, its positives, as indices into `passages`.
        selves: For each query, the passage that has the query's own text, if there is one.
        positions: For each query, the position of its first example.
        has_wrong_passages: Whether any query could retrieve a passage that is not its positive.
    """

    def __init__(
        self, examples: Examples, corpus: Examples | None, train: Examples | None = None
    ) -> None:
        """Collect the texts. If no passage is wrong for any query, add some from `train`."""
        # Both are keyed by the text's hash.
        queries: dict[int, Location] = {}
        passages: dict[int, Location] = {}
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
        self.queries = list(queries.values())
        self.passages = list(passages.values())
        self.passage_hashes = list(passages)

        query_index = {text: index for index, text in enumerate(queries)}
        passage_index = {text: index for index, text in enumerate(passages)}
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
        """Return each distinct text as an example: first the queries, and then the passages."""
        return [
            examples.take([position])[0].segments()[segment]
            for examples, position, segment in self.queries + self.passages
        ]

    def embed(self, run_model: Callable[[list[Example]], np.ndarray]) -> np.ndarray:
        """Return the unit vectors of the queries and then the passages, as [texts, width]."""
        vectors = run_model(self.segments())
        return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)

    def evaluate(
        self, vectors: np.ndarray, own_texts: Callable[[Examples, int], list[str]]
    ) -> Evaluation:
        """Rank the passages by their cosine with each query, and score those rankings.

        `vectors` is the result of `embed`. `own_texts` returns the texts of one example.
        """
        count = len(self.queries)
        return self.judge(standard.search(vectors[:count], vectors[count:], self.selves), own_texts)

    def judge(
        self, rankings: list[list[int]], own_texts: Callable[[Examples, int], list[str]]
    ) -> Evaluation:
        """Compute the retrieval metrics of each query's ranking of the passages.

        A query counts as failed if its first passage is not one of its positives. `own_texts`
        returns the texts of one example, for the list of such queries.
        """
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
        """Return the retrieval metrics of random rankings."""
        queries = np.arange(TRIES_BY_CHANCE) % len(self.queries)
        order = permutation(len(self.passages), "chance")
        depth = min(standard.DEPTH, len(self.passages))
        starts = np.random.default_rng(0).integers(len(order), size=len(queries))
        rankings = [order.take(range(at, at + depth), mode="wrap").tolist() for at in starts]
        scores = standard.retrieval(rankings, [self.relevant[query] for query in queries], queries)
        return {name: each.score() for name, each in scores.items()}
