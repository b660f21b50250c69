"""One label, several labels or a number for each text or pair of texts."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tunewell.data import columns, tokenized
from tunewell.data.checks import survey
from tunewell.data.columns import Roles, Shape
from tunewell.data.encoding import Cells, EncodedChunk, concatenate, parse_rows, text_hash
from tunewell.data.examples import Examples
from tunewell.data.labels import label_cells, targets
from tunewell.data.rows import BadRow, Chunk, Remark, TooLong, joined
from tunewell.errors import Refused, quoted
from tunewell.job.defaults import by_rows
from tunewell.job.schema import Job
from tunewell.job.unused_keys import useless
from tunewell.metrics.evaluation import Baseline, Evaluation
from tunewell.models.heads import CLASSIFIER
from tunewell.rendering.texts import TruncatingTokenizer
from tunewell.tasks import distillation
from tunewell.tasks.base import NO_DATA, Task, TaskData
from tunewell.tasks.classify import calibration, class_scores, label_setup
from tunewell.tasks.detect.classify import ClassifyDetector
from tunewell.tasks.retrieval.reranker import Reranker

if TYPE_CHECKING:
    from torch import Tensor

    from tunewell.models.batch import Batch
    from tunewell.models.network import Network
    from tunewell.models.spec import ModelSpec
    from tunewell.tasks.running import PredictBatches

METRICS = {
    "single": {"accuracy": True, "macro_f1": True, "loss": False},
    "multiple": {"macro_f1": True, "micro_f1": True, "accuracy": True, "loss": False},
    "number": {"mse": False, "mae": False, "spearman": True, "pearson": True, "loss": False},
}
BESIDE_INPUT_IDS = ["attention_mask", "token_type_ids"]
_TOTAL = re.compile(
    r"(grand |sub)?totals?|sum(me)?|average|mean|gesamt(summe)?|totale|totaal|moyenne|mittelwert"
)


class _Parsed(NamedTuple):
    texts: list[str]
    label: str


class Classify(Task):
    head = CLASSIFIER
    shapes = (
        Shape(("text", "label"), optional=("text_pair",)),
        Shape(("text", "score"), optional=("text_pair",)),
        Shape(("input_ids", "label")),
        Shape(("input_ids", "score")),
        Shape(("image", "label")),
        Shape(("image", "score")),
        *Reranker.shapes,
    )
    detector = ClassifyDetector()
    keys = (
        "train.class_weights", "train.label_smoothing", "eval.threshold", "eval.calibrate",
        "distill", "data.max_image_size", "data.image_args", "data.augment", *Reranker.keys,
    )  # fmt: skip
    runs_on_xla = True

    def __init__(self, spec: ModelSpec, job: Job, roles: Roles, data: TaskData = NO_DATA) -> None:
        super().__init__(spec, job, roles, data)
        if self.head.reads_text:
            self._tokenize = TruncatingTokenizer(
                self.tokenizer, self.max_length, pairs="text_pair" in roles
            )
        self._label_columns = roles.get("label") or roles.get("score")
        self._class_weights: list[float] | None = None
        self._weights_on_device: Tensor | None = None
        if "input_ids" in roles:
            self.wanted += BESIDE_INPUT_IDS
        if data.train is not None:
            self._read_training_set(data.train)

    @classmethod
    def configure(cls, job: Job, spec: ModelSpec, roles: Roles) -> None:
        if job.data.mine_negatives or job.data.corpus:
            key = "data.mine_negatives" if job.data.mine_negatives else "data.corpus"
            raise useless(key, "it is for rows of a query and its positive, and these have labels")

    def default_epochs(self, rows: int) -> int:
        return by_rows(rows, {1000: 10, 20_000: 5, 200_000: 3}, 2)

    def default_batch_size(self, rows: int) -> int:
        return by_rows(rows, {500: 8, 5000: 16}, 32)

    def encode_chunk(self, chunk: Chunk) -> EncodedChunk:
        if "input_ids" in self.roles:
            return self._encode_ids(chunk)
        rows, faults = parse_rows(chunk, self.roles, self._parse)
        faults |= self._empty_labels({position: row.label for position, row in rows.items()})
        _remark_on_totals(chunk, rows)
        result = self._tokenize([row.texts for row in rows.values()])
        for position, ids, lost in zip(rows, result.ids, result.lost_tokens, strict=True):
            if lost and not self.truncates:
                faults[position] = TooLong(f"the row has more than {self.max_length:,} tokens")
            elif not ids:
                faults[position] = BadRow("the text gives no tokens", "Fill it in")

        is_good = [position not in faults for position in rows]
        good_rows = list(itertools.compress(rows.values(), is_good))
        good_ids = list(itertools.compress(result.ids, is_good))
        tokens = concatenate(good_ids, np.int32)
        types = np.zeros(len(tokens), np.uint8)
        if result.types:
            types = concatenate(list(itertools.compress(result.types, is_good)), np.uint8)
        return EncodedChunk(
            tokens=tokens,
            fields={"token_type_ids": types},
            lengths=np.array([len(ids) for ids in good_ids], np.int32),
            positions=np.array(list(itertools.compress(rows, is_good)), np.int64),
            num_targets=np.ones(len(good_rows), np.int32),
            texts=[text_hash("\x1f".join(map(str.strip, row.texts))) for row in good_rows],
            lost_tokens=np.array(list(itertools.compress(result.lost_tokens, is_good)), np.int32),
            labels=[row.label for row in good_rows],
            faults=faults,
        )

    def _parse(self, cells: Cells) -> _Parsed:
        texts = [joined(cells[role], role) for role in ("text", "text_pair") if role in cells]
        return _Parsed(texts, label_cells.of_row(cells, self.roles))

    def _encode_ids(self, chunk: Chunk) -> EncodedChunk:
        vocabulary = self.spec.vocabulary
        rows = tokenized.TokenRows(chunk, self.roles["input_ids"][0], BESIDE_INPUT_IDS, vocabulary)
        rows.require_framing()
        types = rows.beside.get("token_type_ids")
        known_types = getattr(self.spec.config, "type_vocab_size", 0)
        if types is not None and known_types:
            fault = BadRow(f"a token type is not one of the model's {known_types}")
            rows.reject(rows.count((types < 0) | (types >= known_types)) > 0, fault)
        labels, faults = self._labels(chunk)
        rows.faults = faults | self._empty_labels(labels) | rows.faults
        rows.limit(self.max_length, self.truncates, len(vocabulary.suffix_ids))
        rows.drop_faults()
        zeros = np.zeros(len(rows.tokens), np.uint8)
        return EncodedChunk(
            tokens=rows.tokens,
            fields={"token_type_ids": rows.beside.get("token_type_ids", zeros)},
            lengths=rows.lengths,
            positions=rows.positions,
            num_targets=np.ones_like(rows.lengths),
            texts=rows.hashes(),
            lost_tokens=rows.lost_tokens,
            labels=[label for position, label in labels.items() if position not in rows.faults],
            faults=rows.faults,
        )

    def _labels(self, chunk: Chunk) -> tuple[dict[int, str], dict[int, BadRow]]:
        roles = {"label": self._label_columns} if self._label_columns else {}
        if len(roles.get("label", ())) == 1:
            cells = chunk.cells(roles["label"][0])
            if set(map(type, cells)) == {int}:  # row by row, these would cost more than the ids
                return dict(enumerate(map(str, cells))), {}
        return parse_rows(chunk, roles, lambda cells: label_cells.of_row(cells, roles))

    def _empty_labels(self, labels: dict[int, str]) -> dict[int, BadRow]:
        """Among several labels a row, an empty cell means none. Elsewhere it is refused early."""
        data = self.job.data
        if not self._label_columns or data.on_bad_row != "refuse" or all(labels.values()):
            return {}
        if data.label_type == "multiple" or data.label_separator or self.job.distill:
            return {}
        if any(map(label_cells.may_be_several, labels.values())):
            return {}
        return {position: label_cells.EMPTY for position, label in labels.items() if not label}

    def _read_training_set(self, train: Examples) -> None:
        asked, labelled = self.job.train.class_weights, train.labelled()
        if train.soft_meanings is not None:
            self.runs_on_xla = False
        if asked:
            self._class_weights = targets.class_weights(asked, self.targets.names, labelled.labels)
            if self.targets.kind == "single":  # a step's loss is the weighted mean, as in torch
                weights = np.array(self._class_weights)[train.labels]
                train.num_targets = np.where(train.has_label, weights, 1.0)
        self.targets.priors = label_setup.priors(labelled, self.targets.kind, self._class_weights)

    def check_data(self, train: Examples) -> None:
        """Refuses rows that all have one answer, which a model learns without its input."""
        if self.job.distill:
            return
        answers = train.labels
        if train.soft_meanings is not None:
            answers = train.soft_meanings[train.column("labels")]
        if len(train) < 2 or (answers != answers[0]).any():
            return
        role = "score" if "score" in self.roles else "label"
        fix = f"Add rows with another {role}, or check data.columns.{role}."
        if "text_pair" in self.roles:
            pair = {"anchor": self.roles["text"], "positive": self.roles["text_pair"]}
            override = columns.columns_override(pair, replaced=self.roles)
            fix += f" If all pairs match, train a reranker: {override} data.mine_negatives=3"
        raise Refused(
            f"Every training row has the {role} {quoted(self.targets.text_of(train.labels[0]))}, "
            f"so there is nothing to tell apart. {fix}"
        )

    def loss(self, network: Network, batch: Batch) -> Tensor:
        logits = network.class_logits(batch)
        if self._class_weights and self._weights_on_device is None:
            # Once, since the copy waits for a GPU.
            self._weights_on_device = logits.new_tensor(self._class_weights)
        smoothing = self.job.train.label_smoothing or 0.0
        labels = batch.labels
        if batch.examples[0].soft_label is not None:
            labels = batch.to_tensor(np.array([e.soft_label for e in batch.examples]), np.float32)
        losses = self._losses(logits, labels, self._weights_on_device, smoothing)
        if batch.present is not None:  # under XLA, some rows stand for no example
            losses = losses * batch.present
        if not distillation.has_teacher(batch):
            return losses.sum()
        has_label = batch.to_tensor(np.array([example.has_label for example in batch.examples]))
        label_loss = (losses * has_label).sum()
        return distillation.mix_classes(self.job, self.targets.kind, label_loss, logits, batch)

    def teacher_outputs(
        self, teacher: Task, predict_batches: PredictBatches, own: Examples, theirs: Examples
    ) -> list[np.ndarray]:
        return list(predict_batches(teacher.outputs, theirs.all())[:, None])

    def _losses(
        self, logits: Tensor, labels: Tensor, weights: Tensor | None, smoothing: float
    ) -> Tensor:
        import torch.nn.functional as F

        if self.targets.kind == "single":
            return F.cross_entropy(
                logits, labels, weights, reduction="none", label_smoothing=smoothing
            )
        if self.targets.kind == "number":
            return F.mse_loss(logits[:, 0], labels, reduction="none")
        flags = labels.float()
        if smoothing:  # each label is a choice between two classes
            flags = flags * (1 - smoothing) + smoothing / 2
        losses = F.binary_cross_entropy_with_logits(
            logits, flags, reduction="none", pos_weight=weights
        )
        return losses.mean(1)

    @property
    def metrics(self) -> Mapping[str, bool]:
        return METRICS[self.targets.kind]

    def evaluate(self, predict_batches: PredictBatches, examples: Examples) -> Evaluation:
        """The loss is neither weighted nor smoothed, so that it compares across runs."""
        return self._judge(predict_batches(self.outputs, examples.all()), examples)

    def _judge(self, logits: np.ndarray, examples: Examples) -> Evaluation:
        if self.targets.temperature != 1:
            logits = logits / self.targets.temperature
        thresholds = self._thresholds()
        if thresholds is None and self.job.eval.threshold == "auto":  # until they are settled
            thresholds = self._fit_thresholds(logits, examples.labels)
        evaluation = class_scores.evaluate(logits, examples.labels, self.targets, thresholds)
        absent = survey.absent_labels(examples, self.targets)
        evaluation.findings += survey.about_absent_labels(absent, "evaluated")
        return evaluation

    def _thresholds(self) -> np.ndarray | None:
        """The job's number, or else what was settled."""
        if isinstance(self.job.eval.threshold, float):
            return np.full(len(self.targets.names), self.job.eval.threshold)
        return np.array(self.targets.thresholds) if self.targets.thresholds else None

    def _fit_thresholds(self, logits: np.ndarray, true: np.ndarray) -> np.ndarray:
        if self.targets.kind == "multiple":
            probs = calibration.probabilities(logits, "multiple")
            return calibration.fit_thresholds(probs, true, self.metric.name if self.metric else "")
        threshold = calibration.fit_abstention(
            calibration.confidences(logits), logits.argmax(1) == true
        )
        return np.full(len(self.targets.names), threshold)

    def calibrate(self, evaluation: Evaluation, examples: Examples) -> Evaluation:
        settings, logits, targets = self.job.eval, evaluation.outputs, self.targets
        assert logits is not None
        if settings.calibrate:
            targets.temperature = calibration.fit_temperature(logits, examples.labels, targets.kind)
        if settings.threshold == "auto":
            fitted = self._fit_thresholds(logits / targets.temperature, examples.labels)
            targets.thresholds = fitted.tolist()
        return self._judge(logits, examples) if settings.calibrate else evaluation

    def baseline(self, train: Examples, examples: Examples) -> Baseline:
        metric = self.metric
        answers = class_scores.constant_answers(train.labels, examples.labels, self.targets)
        scores = {method: metric.score_of(evaluation) for method, evaluation in answers.items()}
        best = max(scores, key=lambda method: metric.gain(scores[method], 0))
        if metric.name == "loss" and self.targets.kind != "number":
            return Baseline("Guessing by the labels' frequencies", scores[best])
        return Baseline(best, scores[best])

    def suspects(self, outputs: np.ndarray, examples: Examples) -> list[dict[str, Any]]:
        return class_scores.suspects(outputs, examples.labels, self.targets)

    def predict(self, output: Tensor) -> dict[str, Any]:
        if self.targets.kind == "number":
            return {"value": float(f"{output[0]:.7g}")}
        probs = calibration.probabilities(output.numpy(), self.targets.kind)
        thresholds = self._thresholds()
        if self.targets.kind == "single":
            best = self._best(output, 1)[0]
            abstains = thresholds is not None and probs.max() < thresholds[probs.argmax()]
            return best | {"label": None} if abstains else best
        is_given = probs >= (calibration.DEFAULT_THRESHOLD if thresholds is None else thresholds)
        likeliest_first = np.argsort(-probs, kind="stable").tolist()
        return {"labels": [self.targets.names[i] for i in likeliest_first if is_given[i]]}

    def rank(self, output: Tensor, count: int) -> list[dict[str, Any]] | None:
        return None if self.targets.kind == "number" else self._best(output, count)

    def _best(self, logits: Tensor, count: int) -> list[dict[str, Any]]:
        probs = logits.softmax(-1) if self.targets.kind == "single" else logits.sigmoid()
        best = probs.topk(min(count, len(probs)))
        return [
            {"label": self.targets.names[index], "confidence": round(prob, 6)}
            for index, prob in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]


def _remark_on_totals(chunk: Chunk, rows: dict[int, _Parsed]) -> None:
    for position, (texts, label) in rows.items():
        is_named_so = len(texts[0]) < 20 and _TOTAL.fullmatch(texts[0].strip(": ").lower())
        if is_named_so and isinstance(label_cells.numbers_of([label])[0], float):
            cause = "the text and its number look like a table's total"
            chunk.remark(position, Remark(cause, "If it is one, remove it", (texts[0],)))
