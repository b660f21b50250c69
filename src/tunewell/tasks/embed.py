"""Embeddings, from pairs or triplets with the whole step as negatives, or from scored pairs."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from tunewell.data import columns, targets
from tunewell.data.columns import Header, Roles, Shape
from tunewell.data.encoding import Cells, EncodedChunk, EncodedRow, Encoding, parse_rows, text_hash
from tunewell.data.examples import Example, Examples
from tunewell.data.holdout import families
from tunewell.data.order import permutation
from tunewell.data.rows import BadRow, Chunk, TooLong, joined
from tunewell.data.steps import StepPlan
from tunewell.errors import Refused
from tunewell.job import code
from tunewell.job.defaults import by_rows
from tunewell.job.schema import Job
from tunewell.models.heads import EMBEDDER
from tunewell.tasks import metrics
from tunewell.tasks.base import CoupledTask, Evaluation
from tunewell.tasks.sft import Sft
from tunewell.tasks.texts import TruncatingTokenizer

if TYPE_CHECKING:
    from torch import Tensor

    from tunewell.models.spec import ModelSpec
    from tunewell.tasks.base import PredictBatches

SCALE = 20.0  # of cosines, as in sentence-transformers
EVALUATION_GROUP = 32  # rows that are each other's negatives in the evaluation's loss


class _Parsed(NamedTuple):
    texts: list[str]
    score: str


class Embed(CoupledTask):
    """An example's segments are its anchor, its positive and its negatives.

    For predicting, and for a corpus, the roles hold one side alone.
    """

    head = EMBEDDER
    shapes = (
        Shape(("anchor", "positive"), optional=("negative",)),
        Shape(("anchor", "positive", "score")),
    )
    keys = ("data.corpus", "data.query_prefix", "data.passage_prefix")
    learning_rate_divisor = 2  # it refines what the model can already do
    scores_untuned_model = True
    sides: ClassVar = {"query": "anchor", "passage": "positive"}

    def __init__(self, spec: ModelSpec, job: Job, roles: Roles) -> None:
        super().__init__(spec, job, roles)
        self._tokenize = TruncatingTokenizer(self.tokenizer, self.max_length, pairs=False)
        self._is_scored = "score" in roles
        self._segment_roles: list[str] = [role for role in ("anchor", "positive") if role in roles]
        self._segment_roles += ["negative" for _ in roles.get("negative", ())]
        query, passage = _prefixes(job, spec)
        self._prefixes = [query if role == "anchor" else passage for role in self._segment_roles]
        self._unpooled_lengths = [self._unpooled_length(prefix) for prefix in self._prefixes]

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
    def guess_roles(cls, header: Header) -> Roles:
        given = header.given
        if cls.fits(given):
            return given
        score = header.only(columns.SCORES)
        if not score and header.task_is_given:
            score = header.only(columns.LABELS)
        negatives = [n for n in header.free if re.fullmatch(r"(hard_)?negative(_?\d+)?", n)]
        others = [name for name in header.free if name not in score + negatives]

        pairs = list(itertools.product(columns.ANCHORS, columns.POSITIVES))
        if score or header.task_is_given:
            pairs += columns.PAIRS
        if header.task_is_given:  # then a question with its answer will do, or the only two columns
            questions, answers = columns.ANCHORS + columns.PROMPTS, ("context", *columns.RESPONSES)
            pairs += itertools.product(questions, answers)
            if len(others) == 2 and not given:
                pairs.append((others[0], others[1]))
        for anchor, positive in pairs:
            roles = {"anchor": [anchor], "positive": [positive]} | given
            if set(columns.names_in(roles)) <= {*others, *columns.names_in(given)}:
                if len(roles) == 2 and negatives:
                    roles["negative"] = negatives
                elif len(roles) == 2 and score:
                    roles["score"] = score
                return roles
        return {}

    @classmethod
    def suggest_roles(cls, names: list[str], sample: Chunk) -> dict[str, str]:
        exchange = Sft.suggest_roles(names, sample)
        return {"anchor": exchange["prompt"], "positive": exchange["response"]}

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
        parsed, faults = parse_rows(chunk, self.roles, _parse)
        result = self._tokenize([
            [self._cased(prefix + text)]
            for row in parsed.values()
            for prefix, text in zip(self._prefixes, row.texts, strict=True)
        ])  # fmt: skip
        width, rows = len(self._prefixes), []
        for index, (position, row) in enumerate(parsed.items()):
            span = slice(index * width, (index + 1) * width)
            segments = [
                Encoding(ids, {"pooling_mask": np.arange(len(ids)) >= unpooled})
                for ids, unpooled in zip(result.ids[span], self._unpooled_lengths, strict=True)
            ]
            is_cut = any(result.is_cut[span])
            if is_cut and self.job.data.on_too_long != "truncate":
                faults[position] = TooLong(f"a text has more than {self.max_length:,} tokens")
            elif not all(np.count_nonzero(segment.fields["pooling_mask"]) for segment in segments):
                faults[position] = BadRow("a text gives no tokens", "Fill it in")
            else:
                hashes = [text_hash(text.strip()) for text in row.texts]
                pair_hash = text_hash(repr(hashes[:2]))
                rows.append(
                    EncodedRow(segments, pair_hash, is_cut, label=row.score, segment_hashes=hashes)
                )
        return EncodedChunk.of(rows, faults, self.field_types)

    def input_identities(self, examples: Examples) -> np.ndarray:
        if self._is_scored:
            return super().input_identities(examples)
        hashes = examples.column("hashes")
        return families(hashes[:, 0], hashes[:, 1])  # rows that share a query or a passage

    def inspect(self, train: Examples) -> None:
        one_epoch = self.job.train.model_copy(update={"steps": None, "epochs": 1})
        if "negative" not in self.roles and StepPlan(train.lengths, one_epoch).steps == len(train):
            raise Refused(
                "A step of one example has nothing to be compared with, so nothing would be "
                "learned. Raise train.batch_size (the memory stays the same), or add "
                "data.columns.negative."
            )

    def coupled_loss(self, outputs: Tensor, examples: list[Example]) -> Tensor:
        import torch
        import torch.nn.functional as F

        device = outputs.device
        # [examples, segments, width]
        vectors = F.normalize(outputs, dim=-1).unflatten(0, (len(examples), -1))
        with torch.autocast(device.type, enabled=False):
            if self._is_scored:
                scores = torch.tensor([float(e.label) for e in examples], device=device)
                return _cosent(vectors, scores) * len(examples)
            logits = SCALE * vectors[:, 0] @ vectors[:, 1:].flatten(0, 1).T
        positives = torch.arange(len(examples), device=device) * (vectors.shape[1] - 1)
        ignored = torch.from_numpy(_false_negatives(examples)).to(device)
        return F.cross_entropy(logits.masked_fill(ignored, -torch.inf), positives, reduction="sum")

    @property
    def metrics(self) -> Mapping[str, bool]:
        if self._is_scored:
            return {"spearman": True, "pearson": True, "loss": False}
        return {"ndcg@10": True, "mrr@10": True, "recall@10": True, "loss": False}

    def evaluate(self, predict_batches: PredictBatches, examples: Examples) -> Evaluation:
        """Each distinct text of each side is embedded once."""
        import torch

        rows = examples.all()
        queries = {row.hashes[0]: row.segments()[0] for row in rows}
        passages: dict[int, Example] = {}
        for row in rows:
            passages.update(zip(row.hashes[1:], row.segments()[1:], strict=True))
        for row in self.corpus.all() if self.corpus else ():
            passages[row.hashes[0]] = row
        vectors = predict_batches(self.outputs, [*queries.values(), *passages.values()])
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        query_index = {text: index for index, text in enumerate(queries)}
        passage_index = {text: index for index, text in enumerate(passages)}
        # [rows, segments]: where each text's vector is
        places = np.array([
            [query_index[row.hashes[0]], *(len(queries) + passage_index[t] for t in row.hashes[1:])]
            for row in rows
        ])  # fmt: skip

        if self._is_scored:
            cosines = (vectors[places[:, 0]] * vectors[places[:, 1]]).sum(1)
            evaluation = Evaluation(metrics.correlations(examples.labels, cosines))
            evaluation.predictions = cosines.tolist()
            evaluation.references = examples.labels.tolist()
        else:
            relevant = defaultdict(set)
            for row in rows:
                relevant[row.hashes[0]].add(passage_index[row.hashes[1]])
            scores = metrics.retrieval(
                queries=vectors[: len(queries)],
                passages=vectors[len(queries) :],
                relevant=[relevant[text] for text in queries],
                selves=[passage_index.get(text) for text in queries],
            )
            evaluation = Evaluation(scores)

        order, loss = permutation(len(rows), "evaluation"), 0.0
        for group in np.split(order, range(EVALUATION_GROUP, len(rows), EVALUATION_GROUP)):
            outputs = torch.from_numpy(vectors[places[group].ravel()])
            loss += self.coupled_loss(outputs, [rows[index] for index in group]).item()
        evaluation.scores["loss"] = loss / len(rows)
        return evaluation

    def describe(self, example: Example) -> dict[str, Any]:
        texts = [self.decode(segment.tokens) for segment in example.segments()]
        pieces = []
        for role, text in zip(self._segment_roles, texts, strict=True):
            is_supervised = role == "positive" and not self._is_scored
            pieces += [(f"{role}: ", False), (text, is_supervised), ("\n", False)]
        supervised = f"{example.label:g}" if self._is_scored else texts[1]
        return {"text": "\n".join(texts), "supervised": supervised, "pieces": pieces[:-1]}


def _prefixes(job: Job, spec: ModelSpec) -> tuple[str, str]:
    """For queries and for passages: the job's, or else the model's own."""
    query, passage = spec.sentences.prefixes()
    if job.data.query_prefix is not None:
        query = job.data.query_prefix
    if job.data.passage_prefix is not None:
        passage = job.data.passage_prefix
    return query, passage


def _parse(cells: Cells) -> _Parsed:
    texts = [joined(cells[role], role) for role in ("anchor", "positive") if role in cells]
    texts += [joined([cell], "negative") for cell in cells.get("negative", ())]
    return _Parsed(texts, targets.text_of(cells["score"][0]) if "score" in cells else "")


def _false_negatives(examples: list[Example]) -> np.ndarray:
    """[anchors, candidates]: the anchor's own text, and a positive of any copy of the anchor."""
    texts = np.array([example.hashes for example in examples], np.uint64)
    anchors, positives, candidates = texts[:, 0], texts[:, 1], texts[:, 1:].ravel()
    is_false = anchors[:, None] == candidates
    is_positive = positives[:, None] == candidates
    for anchor in np.unique(anchors):
        copies = anchors == anchor
        is_false[copies] |= is_positive[copies].any(0)
    rows = np.arange(len(texts))
    is_false[rows, rows * (texts.shape[1] - 1)] = False  # a row's own positive is its target
    return is_false


def _cosent(vectors: Tensor, scores: Tensor) -> Tensor:
    """CoSENT: a pair with a higher score should have a higher cosine, on any scale of scores."""
    import torch

    cosines = SCALE * (vectors[:, 0] * vectors[:, 1]).sum(-1)
    wrong_way = (cosines[:, None] - cosines)[scores[:, None] < scores]
    return torch.cat([cosines.new_zeros(1), wrong_way]).logsumexp(0)
