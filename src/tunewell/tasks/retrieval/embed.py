"""Embedding models, trained on pairs or triplets with in-batch negatives, or on scored pairs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from tunewell.data import columns, originals
from tunewell.data.columns import Roles, Shape
from tunewell.data.encoding import Cells, EncodedChunk, EncodedRow, Encoding, parse_rows, text_hash
from tunewell.data.examples import Example, Examples
from tunewell.data.holdout import families
from tunewell.data.labels import label_cells
from tunewell.data.order import permutation
from tunewell.data.rows import BadRow, Chunk, TooLong, joined
from tunewell.data.steps import StepPlan
from tunewell.errors import Refused
from tunewell.job import code
from tunewell.job.defaults import by_rows
from tunewell.job.schema import Job
from tunewell.job.unused_keys import useless
from tunewell.metrics import standard
from tunewell.metrics.evaluation import Baseline, Cases, Evaluation
from tunewell.metrics.row_scores import RowScores
from tunewell.models.heads import EMBEDDER
from tunewell.rendering.texts import TruncatingTokenizer
from tunewell.tasks.base import NO_DATA, CoupledTask, TaskData
from tunewell.tasks.detect.retrieval import RANKING_SHAPE, EmbedDetector
from tunewell.tasks.retrieval import losses, mining, pairs
from tunewell.tasks.retrieval.search import Search

if TYPE_CHECKING:
    from torch import Tensor

    from tunewell.models.spec import ModelSpec
    from tunewell.tasks.running import PredictBatches

EVALUATION_GROUP = 32  # In the evaluation's loss, this many rows are each other's negatives.


class _Parsed(NamedTuple):
    position: int  # of the row in its chunk; a row gives an example for each positive
    texts: list[str]
    score: str


class Embed(CoupledTask):
    """Learns one vector for each text, so that a query lies close to its positives.

    An example's segments are its anchor, its positive and its negatives. For predicting, and for a
    corpus, the roles hold only one side, and an example is a single text.
    """

    head = EMBEDDER
    shapes = (
        RANKING_SHAPE,
        Shape(("anchor", "positive", "score")),
    )
    detector = EmbedDetector()
    keys = ("data.corpus", "data.mine_negatives", "data.query_prefix", "data.passage_prefix")
    learning_rate_divisor = 2  # Training only refines what the model can already do.
    plots_untuned_model = True
    sides: ClassVar = {"query": "anchor", "passage": "positive"}

    def __init__(self, spec: ModelSpec, job: Job, roles: Roles, data: TaskData = NO_DATA) -> None:
        super().__init__(spec, job, roles, data)
        self._tokenize = TruncatingTokenizer(self.tokenizer, self.max_length, pairs=False)
        self._is_scored = "score" in roles
        # An evaluation in which no passage is wrong also searches the passages of these examples.
        self._rivals = None if self._is_scored else data.train
        query, passage = _prefixes(job, spec)
        # The prefix of an example's first text, and that of its other texts.
        self._prefixes = [query if "anchor" in roles else passage, passage]
        self._unpooled_lengths = [self._unpooled_length(prefix) for prefix in self._prefixes]

    @cached_property
    def _pool(self) -> mining.Pool:
        assert self.data.train is not None
        count = self.job.data.mine_negatives or 0
        return mining.Pool(self.data.train, self.data.corpus, count, self._text_at)

    def _unpooled_length(self, prefix: str) -> int:
        """Return how many leading tokens the pooling skips, as some models skip the prefix."""
        if not prefix or self.spec.sentences.pooling.get("include_prompt", True):
            return 0
        ids = self.tokenizer(self._cased(prefix))["input_ids"]
        is_closed = ids and ids[-1] in self.tokenizer.all_special_ids
        return len(ids) - 1 if is_closed else len(ids)

    def _cased(self, text: str) -> str:
        """Put a text in lower case if the model expects that."""
        return text.lower() if self.spec.sentences.lower_case else text

    @classmethod
    def sides_differ(cls, job: Job, spec: ModelSpec) -> bool:
        """Return whether queries and passages get different prefixes."""
        query, passage = _prefixes(job, spec)
        return query != passage

    @classmethod
    def configure(cls, job: Job, spec: ModelSpec, roles: Roles) -> None:
        """Resolve the prefixes, and record them and the length in the model's saved layout."""
        if code.is_reference(job.eval.metric) and "score" not in roles:
            raise Refused(
                "eval.metric: a function of your own judges cosines against data.columns.score, "
                "which these rows lack. Choose one of ndcg@10, mrr@10, recall@10 and loss."
            )
        if job.data.mine_negatives and "score" in roles:
            raise useless("data.mine_negatives", "scored pairs have no negatives")
        job.data.query_prefix, job.data.passage_prefix = _prefixes(job, spec)
        spec.sentences.set_prefixes(job.data.query_prefix, job.data.passage_prefix)
        spec.sentences.max_length = job.data.max_length

    @classmethod
    def default_max_length(cls, spec: ModelSpec) -> int:
        return spec.sentences.max_length or super().default_max_length(spec)

    def default_batch_size(self, rows: int) -> int:
        return by_rows(rows, {500: 16, 20_000: 32}, 128)  # A larger step has more negatives.

    def cache_key(self) -> dict[str, Any]:
        layout = self.spec.sentences
        return super().cache_key() | {"lower_case": layout.lower_case, "pooling": layout.pooling}

    def encode_chunk(self, chunk: Chunk) -> EncodedChunk:
        by_row, faults = parse_rows(chunk, self.roles, self._parse)
        parsed = [row._replace(position=at) for at, rows in by_row.items() for row in rows]
        # A row's negatives recur with each of its positives, so each text is tokenized only once.
        distinct = list(dict.fromkeys(key for row in parsed for key in _with_sides(row.texts)))
        result = self._tokenize(
            [[self._cased(self._prefixes[side] + text)] for side, text in distinct]
        )
        lost_tokens = dict(zip(distinct, result.lost_tokens, strict=True))
        encodings = {}
        for (side, text), ids in zip(distinct, result.ids, strict=True):
            pooling_mask = np.arange(len(ids)) >= self._unpooled_lengths[side]
            encodings[side, text] = Encoding(ids, {"pooling_mask": pooling_mask})

        rows = []
        for row in parsed:
            keys = _with_sides(row.texts)
            segments = [encodings[key] for key in keys]
            lost = sum(lost_tokens[key] for key in keys)
            if lost and not self.truncates:
                faults[row.position] = TooLong(f"a text has more than {self.max_length:,} tokens")
            elif not all(np.count_nonzero(segment.fields["pooling_mask"]) for segment in segments):
                faults[row.position] = BadRow("a text gives no tokens", "Fill it in")
            hashes = [text_hash(text.strip()) for text in row.texts]
            example = EncodedRow(row.position, segments, text_hash(repr(hashes[:2])), lost)
            example.label = row.score
            example.segment_hashes = hashes
            rows.append(example)
        rows = [row for row in rows if row.position not in faults]
        return EncodedChunk.of(rows, faults, self.field_types)

    def _parse(self, cells: Cells) -> list[_Parsed]:
        """Return the texts of each example that a row gives. The caller fills in the position."""
        if len({"anchor", "positive"} & set(cells)) == 1:  # Only one side is to be embedded.
            role = "anchor" if "anchor" in cells else "positive"
            return [_Parsed(0, [joined(cells[role], role)], "")]
        score = label_cells.of_row(cells, self.roles)
        return [_Parsed(0, texts, score) for texts in pairs.texts_of(cells)]

    def input_identities(self, examples: Examples) -> np.ndarray:
        if self._is_scored:
            return super().input_identities(examples)
        # Rows that share a query or a passage stay together.
        return families(examples.hashes_of_segment(0), examples.hashes_of_segment(1))

    def check_data(self, train: Examples) -> None:
        """Refuse examples that would give no step a gradient, for lack of anything to compare."""
        if self.job.data.mine_negatives and self._pool.search.has_wrong_passages:
            return
        if self._is_scored and (train.labels == train.labels[0]).all():
            pair = {role: self.roles[role] for role in ("anchor", "positive")}
            raise Refused(
                f"Every training pair has the score {train.labels[0]:g}, so none can be ranked "
                "above another. Add pairs with other scores. If all of these match, train on them "
                f"as positive pairs: {columns.columns_override(pair, replaced=['score'])}"
            )
        one_epoch = self.job.train.model_copy(update={"steps": None, "epochs": 1})
        plan = StepPlan(train.lengths, one_epoch)
        if self._is_scored and plan.steps < len(train):
            return
        steps = (train.take(plan.examples(step)) for step in range(1, plan.steps + 1))
        if not self._is_scored and any(map(losses.has_negative, steps)):
            return
        if plan.steps == len(train):
            raise Refused(
                "A step of one example has nothing to be compared with, so nothing would be "
                "learned. Raise train.batch_size (the memory stays the same), or add "
                "data.columns.negative."
            )
        raise Refused(
            "No query has a negative to be compared with, as when all rows share one query or one "
            "passage, so nothing would be learned. Add other pairs, or data.columns.negative."
        )

    def _text_at(self, examples: Examples, position: int, segment: int) -> str:
        """Decode one segment of an example, without the passages' prefix."""
        tokens = examples.take([position])[0].segments()[segment].tokens.tolist()
        text = self.tokenizer.decode(tokens, skip_special_tokens=True)
        return str(text).strip().removeprefix(self._prefixes[1].strip())

    def mine_negatives(self, predict_batches: PredictBatches) -> np.ndarray:
        """Find the wrong passages that the untuned model embeds closest to each query."""
        pool = self._pool
        count = self.job.data.mine_negatives or 0
        vectors = pool.search.embed(lambda texts: predict_batches(self.outputs, texts))
        queries, passages = np.split(vectors, [len(pool.search.queries)])
        rankings = standard.search(queries, passages, pool.known(), count + mining.SPARE_CANDIDATES)
        return pool.table(pool.without_near_copies(rankings))

    def make_step(self, examples: list[Example], seed: int, step: int) -> list[Example]:
        """Add the mined negatives, if the job asks for any, to each example."""
        if not self.job.data.mine_negatives or self.data.train is None:
            return examples
        search = self._pool.search
        extended = []
        for example in examples:
            passages = self._pool.negatives_of(example)
            places = [search.passages[passage] for passage in passages]
            segments = [rows.take([at])[0].segments()[segment] for rows, at, segment in places]
            hashes = (*example.hashes, *(search.passage_hashes[each] for each in passages))
            extended.append(replace(example.with_segments(segments), hashes=hashes))
        return extended

    def coupled_loss(self, outputs: Tensor, examples: list[Example]) -> Tensor:
        import torch.nn.functional as F

        vectors = F.normalize(outputs, dim=-1)  # [segments, width]
        if self._is_scored:
            return losses.cosent(vectors, examples)
        return losses.contrastive(vectors, examples)

    @property
    def metrics(self) -> Mapping[str, bool]:
        if self._is_scored:
            return {"spearman": True, "pearson": True, "loss": False}
        return {"ndcg@10": True, "mrr@10": True, "recall@10": True, "loss": False}

    def evaluate(self, predict_batches: PredictBatches, examples: Examples) -> Evaluation:
        """Score the retrieval, or for scored pairs the correlation. Each text is embedded once."""
        search = Search(examples, self.data.corpus, self._rivals)
        vectors = search.embed(lambda texts: predict_batches(self.outputs, texts))
        if self._is_scored:
            pair_vectors = vectors[np.array(search.places)]  # [examples, 2, width]
            evaluation = _judge_cosines(pair_vectors.prod(1).sum(1), examples.labels)
        else:
            evaluation = search.evaluate(vectors, self._own_texts)
        loss = self._losses_in_groups(examples, vectors, search.places)
        evaluation.row_scores["loss"] = loss
        evaluation.scores["loss"] = loss.score()
        return evaluation

    def _losses_in_groups(
        self, examples: Examples, vectors: np.ndarray, places: list[list[int]]
    ) -> RowScores:
        """Compute the loss in fixed groups of examples, so that it ignores the batch size.

        `places` has, for each example, the rows of `vectors` that belong to its texts.
        """
        import torch

        order = permutation(len(examples), "evaluation")
        groups = np.split(order, range(EVALUATION_GROUP, len(order), EVALUATION_GROUP))
        values = []
        for group in groups:
            outputs = torch.from_numpy(vectors[np.concatenate([places[row] for row in group])])
            values.append(self.coupled_loss(outputs, examples.take(group)).item())
        # A group's loss is one number, so its first row stands for it.
        firsts = np.array([group[0] for group in groups])
        sizes = np.array([len(group) for group in groups])
        return RowScores.of("mean", firsts, values=np.array(values), weights=sizes)

    def baseline(self, train: Examples, examples: Examples) -> Baseline | None:
        if self.metric.name not in self.metrics or self.metric.name == "loss":
            return None
        if self._is_scored:
            return Baseline("Guessing at random", 0.0)
        scores = Search(examples, self.data.corpus, self._rivals).scores_by_chance()
        return Baseline("Ranking at random", scores[self.metric.name])

    def input_text(self, examples: Examples, position: int) -> str:
        texts = self._own_texts(examples, position)
        return "\n\n".join(texts) if self._is_scored else texts[0]

    def _own_texts(self, examples: Examples, position: int) -> list[str]:
        """Return the text of each of an example's segments, from its file where possible."""
        (example,) = examples.take([position])
        cells = originals.cells_of(examples, position)
        texts = [text for row in self._parse(cells) for text in row.texts] if cells else []
        by_hash = {text_hash(text.strip()): text for text in texts}
        segments = zip(example.hashes, example.segments(), strict=True)
        return [by_hash.get(key) or self._decode(segment.tokens) for key, segment in segments]

    def describe(self, example: Example) -> dict[str, Any]:
        texts = [self._decode(segment.tokens) for segment in example.segments()]
        pieces = []
        roles = ["anchor", "positive"] + ["negative"] * (len(texts) - 2)
        for role, text in zip(roles, texts, strict=True):
            is_supervised = role == "positive" and not self._is_scored
            pieces += [(f"{role}: ", False), (text, is_supervised), ("\n", False)]
        supervised = f"{example.label:g}" if self._is_scored else texts[1]
        return {"text": "\n".join(texts), "supervised": supervised, "pieces": pieces[:-1]}


def _with_sides(texts: list[str]) -> list[tuple[int, str]]:
    """Pair each text of an example with its side, which is 0 for the first and 1 for the others."""
    return [(min(index, 1), text) for index, text in enumerate(texts)]


def _judge_cosines(cosines: np.ndarray, scores: np.ndarray) -> Evaluation:
    """Correlate each pair's cosine with its true score."""
    evaluation = Evaluation.of(standard.correlations(scores, cosines))
    evaluation.predictions = cosines.tolist()
    evaluation.references = scores.tolist()
    # Cosines and scores have different scales, so a pair's error is the distance of its two ranks.
    true_ranks = scores.argsort(kind="stable").argsort()
    ranks = cosines.argsort(kind="stable").argsort()
    evaluation.cases = Cases(
        np.arange(len(scores)),
        np.abs(true_ranks - ranks),
        lambda row: {"label": float(scores[row]), "predicted": float(cosines[row])},
        "confident_errors",
    )
    return evaluation


def _prefixes(job: Job, spec: ModelSpec) -> tuple[str, str]:
    """Return the prefixes of queries and of passages: the job's, or else the model's own."""
    query, passage = spec.sentences.prefixes()
    if job.data.query_prefix is not None:
        query = job.data.query_prefix
    if job.data.passage_prefix is not None:
        passage = job.data.passage_prefix
    return query, passage
