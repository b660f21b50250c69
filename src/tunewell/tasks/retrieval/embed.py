"""Embeddings, from pairs or triplets with the whole step as negatives, or from scored pairs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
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
from tunewell.tasks.retrieval import mining, pairs
from tunewell.tasks.retrieval.search import Search

if TYPE_CHECKING:
    from torch import Tensor

    from tunewell.models.spec import ModelSpec
    from tunewell.tasks.running import PredictBatches

SCALE = 20.0  # of cosines, as in sentence-transformers
EVALUATION_GROUP = 32  # rows that are each other's negatives in the evaluation's loss


class _Parsed(NamedTuple):
    position: int  # of its row, which gives an example for each of its positives
    texts: list[str]
    score: str


class Embed(CoupledTask):
    """An example's segments are its anchor, its positive and its negatives.

    For predicting, and for a corpus, the roles hold one side alone.
    """

    head = EMBEDDER
    shapes = (
        RANKING_SHAPE,
        Shape(("anchor", "positive", "score")),
    )
    detector = EmbedDetector()
    keys = ("data.corpus", "data.mine_negatives", "data.query_prefix", "data.passage_prefix")
    learning_rate_divisor = 2  # it refines what the model can already do
    plots_untuned_model = True
    sides: ClassVar = {"query": "anchor", "passage": "positive"}

    def __init__(self, spec: ModelSpec, job: Job, roles: Roles, data: TaskData = NO_DATA) -> None:
        super().__init__(spec, job, roles, data)
        self._tokenize = TruncatingTokenizer(self.tokenizer, self.max_length, pairs=False)
        self._is_scored = "score" in roles
        self._train: Examples | None = None  # whose passages a small evaluation searches too
        query, passage = _prefixes(job, spec)
        self._prefixes = [query if "anchor" in roles else passage, passage]  # first, and later
        self._unpooled_lengths = [self._unpooled_length(prefix) for prefix in self._prefixes]
        if data.train is not None:
            self._read_training_set(data.train)

    def _unpooled_length(self, prefix: str) -> int:
        """Some models leave the prefix's tokens out of the pooling."""
        if not prefix or self.spec.sentences.pooling.get("include_prompt", True):
            return 0
        ids = self.tokenizer(self._cased(prefix))["input_ids"]
        is_closed = ids and ids[-1] in self.tokenizer.all_special_ids
        return len(ids) - 1 if is_closed else len(ids)

    def _cased(self, text: str) -> str:
        return text.lower() if self.spec.sentences.lower_case else text

    @classmethod
    def sides_differ(cls, job: Job, spec: ModelSpec) -> bool:
        query, passage = _prefixes(job, spec)
        return query != passage

    @classmethod
    def configure(cls, job: Job, spec: ModelSpec, roles: Roles) -> None:
        """Also records the prefixes and the length in the layout that is saved with the model."""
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
        return by_rows(rows, {500: 16, 20_000: 32}, 128)  # the other examples are the negatives

    def cache_key(self) -> dict[str, Any]:
        layout = self.spec.sentences
        return super().cache_key() | {"lower_case": layout.lower_case, "pooling": layout.pooling}

    def encode_chunk(self, chunk: Chunk) -> EncodedChunk:
        by_row, faults = parse_rows(chunk, self.roles, self._parse)
        parsed = [row._replace(position=at) for at, rows in by_row.items() for row in rows]
        sides = [(min(i, 1), text) for row in parsed for i, text in enumerate(row.texts)]
        distinct = list(dict.fromkeys(sides))  # a row's negatives recur with each positive
        result = self._tokenize([[self._cased(self._prefixes[s] + text)] for s, text in distinct])
        encodings, lost_tokens = {}, dict(zip(distinct, result.lost_tokens, strict=True))
        for (side, text), ids in zip(distinct, result.ids, strict=True):
            pooling_mask = np.arange(len(ids)) >= self._unpooled_lengths[side]
            encodings[side, text] = Encoding(ids, {"pooling_mask": pooling_mask})

        rows = []
        for row in parsed:
            keys = [(min(index, 1), text) for index, text in enumerate(row.texts)]
            segments, lost = [encodings[key] for key in keys], sum(lost_tokens[key] for key in keys)
            if lost and not self.truncates:
                faults[row.position] = TooLong(f"a text has more than {self.max_length:,} tokens")
            elif not all(np.count_nonzero(segment.fields["pooling_mask"]) for segment in segments):
                faults[row.position] = BadRow("a text gives no tokens", "Fill it in")
            hashes = [text_hash(text.strip()) for text in row.texts]
            example = EncodedRow(row.position, segments, text_hash(repr(hashes[:2])), lost)
            example.label, example.segment_hashes = row.score, hashes
            rows.append(example)
        rows = [row for row in rows if row.position not in faults]
        return EncodedChunk.of(rows, faults, self.field_types)

    def _parse(self, cells: Cells) -> list[_Parsed]:
        if len({"anchor", "positive"} & set(cells)) == 1:  # one side alone
            role = "anchor" if "anchor" in cells else "positive"
            return [_Parsed(0, [joined(cells[role], role)], "")]
        score = label_cells.of_row(cells, self.roles)
        return [_Parsed(0, texts, score) for texts in pairs.texts_of(cells)]

    def input_identities(self, examples: Examples) -> np.ndarray:
        if self._is_scored:
            return super().input_identities(examples)
        # Rows that share a query or a passage.
        return families(examples.hashes_of_segment(0), examples.hashes_of_segment(1))

    def _read_training_set(self, train: Examples) -> None:
        if not self._is_scored:
            self._train = train
        if self.job.data.mine_negatives:
            self._pool = mining.Pool(train, self.data.corpus, self._text_at)
            train.mined_negatives = self._pool.stand_in(self.job.data.mine_negatives)

    def check_data(self, train: Examples) -> None:
        """Refuses rows of which no step would have a gradient, since the loss compares them."""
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
        if not self._is_scored and any(map(_has_negative, steps)):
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
        tokens = examples.take([position])[0].segments()[segment].tokens.tolist()
        text = self.tokenizer.decode(tokens, skip_special_tokens=True)
        return str(text).strip().removeprefix(self._prefixes[1].strip())

    def mine_negatives(self, predict_batches: PredictBatches) -> np.ndarray:
        pool, count = self._pool, self.job.data.mine_negatives or 0
        vectors = pool.search.embed(lambda texts: predict_batches(self.outputs, texts))
        queries, passages = np.split(vectors, [len(pool.search.queries)])
        rankings = standard.search(queries, passages, pool.known(), count + mining.SPARE_CANDIDATES)
        return pool.table(pool.without_near_copies(rankings), count)

    def make_step(self, examples: list[Example], seed: int, step: int) -> list[Example]:
        train = self.data.train
        if train is None or train.mined_negatives is None:
            return examples
        search, extended = self._pool.search, []
        for example in examples:
            passages = self._pool.negatives_of(example, train.mined_negatives)
            places = [search.passages[passage] for passage in passages]
            segments = [rows.take([at])[0].segments()[segment] for rows, at, segment in places]
            hashes = (*example.hashes, *(search.passage_hashes[each] for each in passages))
            extended.append(replace(example.with_segments(segments), hashes=hashes))
        return extended

    def coupled_loss(self, outputs: Tensor, examples: list[Example]) -> Tensor:
        import torch
        import torch.nn.functional as F

        device = outputs.device
        vectors = F.normalize(outputs, dim=-1)  # [segments, width]
        is_anchor = np.concatenate([np.arange(len(e.sizes)) == 0 for e in examples])
        starts = np.flatnonzero(is_anchor)
        with torch.autocast(device.type, enabled=False):
            if self._is_scored:
                scores = torch.tensor([float(e.label) for e in examples], device=device)
                return _cosent(vectors.unflatten(0, (-1, 2)), scores) * len(examples)
            anchors = vectors[torch.from_numpy(starts).to(device)]
            candidates = vectors[torch.from_numpy(np.flatnonzero(~is_anchor)).to(device)]
            logits = SCALE * anchors @ candidates.T
        own = starts - np.arange(len(examples))  # each positive's place among the candidates
        positives = torch.from_numpy(own).to(device)
        ignored = torch.from_numpy(_false_negatives(examples, own)).to(device)
        return F.cross_entropy(logits.masked_fill(ignored, -torch.inf), positives, reduction="sum")

    @property
    def metrics(self) -> Mapping[str, bool]:
        if self._is_scored:
            return {"spearman": True, "pearson": True, "loss": False}
        return {"ndcg@10": True, "mrr@10": True, "recall@10": True, "loss": False}

    def evaluate(self, predict_batches: PredictBatches, examples: Examples) -> Evaluation:
        """Each distinct text of each side is embedded once."""
        import torch

        search = Search(examples, self.data.corpus, self._train)
        vectors = search.embed(lambda texts: predict_batches(self.outputs, texts))
        if self._is_scored:
            evaluation = _judge_cosines(
                vectors[np.array(search.places)].prod(1).sum(1), examples.labels
            )
        else:
            evaluation = search.evaluate(vectors, self._own_texts)
        order, losses = permutation(len(examples), "evaluation"), np.zeros(len(examples))
        groups = np.split(order, range(EVALUATION_GROUP, len(order), EVALUATION_GROUP))
        for group in groups:
            outputs = torch.from_numpy(
                vectors[np.concatenate([search.places[row] for row in group])]
            )
            losses[group[0]] = self.coupled_loss(outputs, examples.take(group)).item()
        # A group's loss is one number, so its first row stands for it.
        firsts, sizes = np.array([group[0] for group in groups]), np.array(list(map(len, groups)))
        evaluation.row_scores["loss"] = RowScores.of(
            "mean", firsts, values=losses[firsts], weights=sizes
        )
        evaluation.scores["loss"] = evaluation.row_scores["loss"].score()
        return evaluation

    def baseline(self, train: Examples, examples: Examples) -> Baseline | None:
        if self.metric.name not in self.metrics or self.metric.name == "loss":
            return None
        if self._is_scored:
            return Baseline("Guessing at random", 0.0)
        scores = Search(examples, self.data.corpus, self._train).scores_by_chance()
        return Baseline("Ranking at random", scores[self.metric.name])

    def input_text(self, examples: Examples, position: int) -> str:
        texts = self._own_texts(examples, position)
        return "\n\n".join(texts) if self._is_scored else texts[0]

    def _own_texts(self, examples: Examples, position: int) -> list[str]:
        """The text of each of an example's segments."""
        (example,), cells = examples.take([position]), originals.cells_of(examples, position)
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


def _judge_cosines(cosines: np.ndarray, scores: np.ndarray) -> Evaluation:
    evaluation = Evaluation.of(standard.correlations(scores, cosines))
    evaluation.predictions, evaluation.references = cosines.tolist(), scores.tolist()
    # The two have different scales, so a pair is as wrong as its two ranks are apart.
    true_ranks, ranks = (values.argsort(kind="stable").argsort() for values in (scores, cosines))
    evaluation.cases = Cases(
        np.arange(len(scores)),
        np.abs(true_ranks - ranks),
        lambda row: {"label": float(scores[row]), "predicted": float(cosines[row])},
        "confident_errors",
    )
    return evaluation


def _prefixes(job: Job, spec: ModelSpec) -> tuple[str, str]:
    """For queries and for passages: the job's, or else the model's own."""
    query, passage = spec.sentences.prefixes()
    if job.data.query_prefix is not None:
        query = job.data.query_prefix
    if job.data.passage_prefix is not None:
        passage = job.data.passage_prefix
    return query, passage


def _has_negative(examples: list[Example]) -> bool:
    """Whether any anchor of a step has a candidate to be pushed away from."""
    sizes = np.array([len(example.hashes) - 1 for example in examples])
    own = np.cumsum(sizes) - sizes
    return bool((~_false_negatives(examples, own)).sum() > len(examples))


def _false_negatives(examples: list[Example], own: np.ndarray) -> np.ndarray:
    """[anchors, candidates]: the anchor's own text, and a positive of any copy of the anchor."""
    anchors = np.array([example.hashes[0] for example in examples], np.uint64)
    candidates = np.array([text for example in examples for text in example.hashes[1:]], np.uint64)
    positives = candidates[own]
    is_false = anchors[:, None] == candidates
    is_positive = positives[:, None] == candidates
    for anchor in np.unique(anchors):
        copies = anchors == anchor
        is_false[copies] |= is_positive[copies].any(0)
    is_false[np.arange(len(own)), own] = False  # a row's own positive is its target
    return is_false


def _cosent(vectors: Tensor, scores: Tensor) -> Tensor:
    """CoSENT: a pair with a higher score should have a higher cosine, on any scale of scores."""
    import torch

    cosines = SCALE * (vectors[:, 0] * vectors[:, 1]).sum(-1)
    wrong_way = (cosines[:, None] - cosines)[scores[:, None] < scores]
    return torch.cat([cosines.new_zeros(1), wrong_way]).logsumexp(0)
