"""Rerankers (cross-encoders), trained on each query's positives and negatives."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from tunewell.console import warn
from tunewell.data.columns import Roles
from tunewell.data.encoding import Cells, EncodedChunk, EncodedRow, Encoding, parse_rows, text_hash
from tunewell.data.examples import Example, Examples
from tunewell.data.holdout import families
from tunewell.data.labels.targets import Targets
from tunewell.data.rows import Chunk, TooLong, joined
from tunewell.errors import Refused, plural
from tunewell.job.schema import Job
from tunewell.job.unused_keys import useless
from tunewell.metrics import standard
from tunewell.metrics.evaluation import Baseline, Evaluation
from tunewell.metrics.row_scores import RowScores
from tunewell.models.heads import CLASSIFIER
from tunewell.rendering.texts import TruncatingTokenizer
from tunewell.tasks.base import NO_DATA, CoupledTask, TaskData
from tunewell.tasks.detect.retrieval import RANKING_SHAPE, RerankerDetector
from tunewell.tasks.retrieval import mining, pairs
from tunewell.tasks.retrieval.bm25 import bm25
from tunewell.tasks.retrieval.search import Search

if TYPE_CHECKING:
    from torch import Tensor

    from tunewell.models.spec import ModelSpec
    from tunewell.tasks.running import PredictBatches

RIVALS = 9  # In an evaluation, a query whose rows name no negative is ranked against this many.
SHORTLIST = 3  # The model ranks this many times as many passages as are to be mined.
KEYS_FOR_LABELS = (
    "data.labels", "data.label_separator", "train.class_weights", "train.label_smoothing",
    "eval.threshold", "eval.calibrate", "distill", "data.out_of_scope", "train.token_dropout",
)  # fmt: skip


class Reranker(CoupledTask):
    """Learns to score a query together with a passage.

    An example has one segment for the query with its positive, and one for the query with each
    negative. Its `hashes` and its reference list the query first, and then those passages.
    """

    head = CLASSIFIER
    shapes = (RANKING_SHAPE,)
    detector = RerankerDetector()
    keys = ("data.corpus", "data.mine_negatives")
    learning_rate_divisor = 2
    has_predictions = False

    def __init__(self, spec: ModelSpec, job: Job, roles: Roles, data: TaskData = NO_DATA) -> None:
        super().__init__(spec, job, roles, data)
        self.targets = data.targets or Targets("number")
        self._tokenize = TruncatingTokenizer(self.tokenizer, self.max_length, pairs=True)

    @cached_property
    def _pool(self) -> mining.Pool:
        assert self.data.train is not None
        count = self.job.data.mine_negatives or 0
        return mining.Pool(self.data.train, self.data.corpus, count, _text_at)

    @classmethod
    def configure(cls, job: Job, spec: ModelSpec, roles: Roles) -> None:
        for key in KEYS_FOR_LABELS:
            if attrgetter(key)(job) and job.data.columns.positive:
                raise useless(key, "a reranker learns from positives and negatives")
        job.data.label_type = "number"

    def encode_chunk(self, chunk: Chunk) -> EncodedChunk:
        by_row, faults = parse_rows(chunk, self.roles, self._parse)
        rows = []
        for position, groups in by_row.items():
            for texts in groups:
                segments, lost_tokens = self._encode_pairs(texts[0], texts[1:] or texts)
                if lost_tokens and not self.truncates:
                    faults[position] = TooLong(f"a pair has more than {self.max_length:,} tokens")
                hashes = [text_hash(text.strip()) for text in texts]
                row = EncodedRow(position, segments, text_hash(repr(hashes[:2])), lost_tokens)
                row.label = "1"
                row.segment_hashes = hashes
                row.reference = json.dumps(texts)
                rows.append(row)
        rows = [row for row in rows if row.position not in faults]
        return EncodedChunk.of(rows, faults, self.field_types)

    def _parse(self, cells: Cells) -> list[list[str]]:
        """Return the texts of each example that a row gives: the query and then its passages."""
        if "anchor" not in cells:  # This is a row of the corpus.
            return [[joined(cells["positive"], "passage")]]
        return pairs.texts_of(cells)

    def _encode_pairs(self, query: str, passages: list[str]) -> tuple[list[Encoding], int]:
        """Tokenize the query with each passage. Also return how many tokens were truncated."""
        result = self._tokenize([[query, passage] for passage in passages])
        types = result.types or [[0] * len(ids) for ids in result.ids]
        segments = [
            Encoding(np.array(ids, np.int32), {"token_type_ids": np.array(own, np.uint8)})
            for ids, own in zip(result.ids, types, strict=True)
        ]
        return segments, sum(result.lost_tokens)

    def _pairs(self, query: str, passages: list[str]) -> list[Example]:
        """Build one example, of a single segment, for the query with each passage."""
        segments, _ = self._encode_pairs(query, passages)
        examples = []
        for segment in segments:
            fields = {name: np.asarray(values) for name, values in segment.fields.items()}
            examples.append(Example(0, np.asarray(segment.tokens), fields))
        return examples

    def input_identities(self, examples: Examples) -> np.ndarray:
        return families(examples.hashes_of_segment(0), examples.hashes_of_segment(1))

    def check_data(self, train: Examples) -> None:
        """Refuse training rows that have no negatives at all, and warn if only some have none."""
        alone = int((train.column("hash_counts") == 2).sum())
        passages = (set(train.take([row])[0].hashes[1:]) for row in range(len(train)))
        if self.job.data.mine_negatives:
            if not self._pool.search.has_wrong_passages:
                raise Refused(
                    "Every passage is right for every query, so there is no negative to mine. "
                    "Add other pairs, or set data.corpus."
                )
        elif not any(len(distinct) > 1 for distinct in passages):
            raise Refused(
                "A reranker needs negatives, and these rows have none but their own positives. "
                "Set data.mine_negatives=3, or name data.columns.negative."
            )
        elif alone:
            rows = plural(alone, "row")
            warn(f"{rows} without a negative will teach nothing. Set data.mine_negatives.")

    def _word_scores(self, search: Search) -> Iterator[np.ndarray]:
        """Yield each query's BM25 scores for all passages."""
        queries, passages = (
            self.tokenizer([_text_at(*at).lower() for at in places], add_special_tokens=False)
            for places in (search.queries, search.passages)
        )
        return bm25(queries["input_ids"], passages["input_ids"])

    def _shortlists(self, search: Search, excluded: list[set[int]], depth: int) -> list[list[int]]:
        """Return each query's `depth` best passages by BM25, except for those `excluded` for it."""
        shortlists = []
        for scores, unwanted in zip(self._word_scores(search), excluded, strict=True):
            best = np.argsort(-scores, kind="stable")[: depth + len(unwanted)].tolist()
            shortlists.append([passage for passage in best if passage not in unwanted][:depth])
        return shortlists

    def _score(
        self, predict_batches: PredictBatches, search: Search, candidates: list[list[int]]
    ) -> list[np.ndarray]:
        """Run the model on each query's candidate passages, and return their scores by query."""
        examples = []
        for query, passages in zip(search.queries, candidates, strict=True):
            texts = [_text_at(*search.passages[passage]) for passage in passages]
            examples += self._pairs(_text_at(*query), texts)
        scores = predict_batches(self.outputs, examples)[:, 0] if examples else np.zeros(0)
        return np.split(scores, np.cumsum(list(map(len, candidates)))[:-1])

    def mine_negatives(self, predict_batches: PredictBatches) -> np.ndarray:
        """Find each query's hardest negatives.

        Scoring every pair would take too long, so the model only ranks a shortlist from BM25.
        """
        pool = self._pool
        depth = SHORTLIST * (self.job.data.mine_negatives or 0)
        rankings = self._shortlists(pool.search, pool.known(), depth + mining.SPARE_CANDIDATES)
        rankings = [ranked[:depth] for ranked in pool.without_near_copies(rankings)]
        if self.scores_untuned_model:  # A new head would only shuffle the shortlist.
            scores = self._score(predict_batches, pool.search, rankings)
            rankings = list(map(_best_first, rankings, scores))
        return pool.table(rankings)

    def make_step(self, examples: list[Example], seed: int, step: int) -> list[Example]:
        """Add the mined negatives, if the job asks for any, to each example."""
        if not self.job.data.mine_negatives or self.data.train is None:
            return examples
        pool = self._pool
        extended = []
        for example in examples:
            query = _text_at(pool.train, int(np.searchsorted(pool.train.ids, example.id)), 0)
            texts = [pool.passage_text(passage) for passage in pool.negatives_of(example)]
            extended.append(example.with_segments(self._pairs(query, texts)))
        return extended

    def coupled_loss(self, outputs: Tensor, examples: list[Example]) -> Tensor:
        """Return the summed cross-entropy of each positive among its example's passages."""
        import torch

        scores = outputs[:, 0].split([len(example.sizes) or 1 for example in examples])
        return torch.stack([own.logsumexp(0) - own[0] for own in scores]).sum()

    @property
    def metrics(self) -> Mapping[str, bool]:
        return {"ndcg@10": True, "mrr@10": True, "recall@10": True, "loss": False}

    def _candidates(self, search: Search) -> list[list[int]]:
        """Return the passages to rank for each query: its negatives, and then its positives.

        A query without negatives gets BM25's best. The positives come last, so that they lose ties.
        """
        negatives: list[set[int]] = [set() for _ in search.queries]
        for query, _, *others in search.places:
            negatives[query].update(place - len(search.queries) for place in others)
        excluded = list(map(set.union, search.relevant, search.selves))
        rivals = self._shortlists(search, excluded, RIVALS)
        return [
            (sorted(own - positives) or best) + sorted(positives)
            for own, best, positives in zip(negatives, rivals, search.relevant, strict=True)
        ]

    def evaluate(self, predict_batches: PredictBatches, examples: Examples) -> Evaluation:
        search = Search(examples, self.data.corpus, self.data.train)
        candidates = self._candidates(search)
        scores = self._score(predict_batches, search, candidates)
        rankings = list(map(_best_first, candidates, scores))
        evaluation = search.judge(rankings, lambda rows, at: json.loads(rows.reference(at)))
        losses = [
            _query_loss(own, len(positives))
            for own, positives in zip(scores, search.relevant, strict=True)
        ]
        loss = RowScores.of("mean", search.positions, values=np.array(losses))
        evaluation.scores["loss"] = loss.score()
        evaluation.row_scores["loss"] = loss
        return evaluation

    def baseline(self, train: Examples, examples: Examples) -> Baseline | None:
        if self.metric.name == "loss":
            return None
        search = Search(examples, self.data.corpus, self.data.train)
        by_words = zip(self._candidates(search), self._word_scores(search), strict=True)
        rankings = [_best_first(own, scores[own])[: standard.DEPTH] for own, scores in by_words]
        scores = standard.retrieval(rankings, search.relevant, search.positions)
        return Baseline("Ranking by shared words (BM25)", scores[self.metric.name].score())

    def input_text(self, examples: Examples, position: int) -> str:
        return _text_at(examples, position, 0)

    def describe(self, example: Example) -> dict[str, Any]:
        positive, *negatives = (self._decode(segment.tokens) for segment in example.segments())
        pieces = [("positive: ", False), (positive, True)]
        pieces += [(f"\nnegative: {text}", False) for text in negatives]
        return {"text": "\n".join([positive, *negatives]), "supervised": positive, "pieces": pieces}


def _query_loss(scores: np.ndarray, positives: int) -> Any:
    """Return the mean cross-entropy of each of a query's positives against all its negatives.

    `scores` has the negatives first, and ends with the scores of the `positives` positives.
    """
    of_positives = scores[-positives:]
    of_negatives = np.logaddexp.reduce(scores[:-positives])
    return np.mean(np.logaddexp(of_positives, of_negatives) - of_positives)


def _text_at(examples: Examples, position: int, index: int) -> str:
    """Return one text of an example. Index 0 is the query, and the others are its passages."""
    return str(json.loads(examples.reference(position))[index])


def _best_first(passages: list[int], scores: np.ndarray) -> list[int]:
    """Sort passages by their scores, from high to low. Ties keep their order."""
    return [passages[index] for index in np.argsort(-scores, kind="stable")]
