"""Text classification: single-label, multi-label, or regression."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tunewell.console import say, warn
from tunewell.data import columns
from tunewell.data.checks import survey
from tunewell.data.columns import Roles, Shape
from tunewell.data.encoding import EncodedChunk
from tunewell.data.examples import Example, Examples
from tunewell.data.labels import targets
from tunewell.data.media import kinds
from tunewell.data.rows import Chunk
from tunewell.errors import Refused, quoted
from tunewell.job.defaults import by_rows
from tunewell.job.schema import Job
from tunewell.job.unused_keys import useless
from tunewell.metrics.evaluation import Baseline, Evaluation
from tunewell.models.heads import CLASSIFIER
from tunewell.models.loading import pooling_layer
from tunewell.models.loading.sentence_files import has_sentence_modules
from tunewell.rendering.texts import TruncatingTokenizer
from tunewell.tasks import distillation, label_setup
from tunewell.tasks.base import NO_DATA, Task, TaskData
from tunewell.tasks.classify import calibration, class_scores, encoding, rejection, token_dropout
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
# The confidence that each class must reach, and the logit that a text's likeliest class must reach.
Thresholds = tuple[np.ndarray | None, float | None]


class Classify(Task):
    """Learns one label, several labels or a number for each text or pair of texts.

    Its shapes and keys include those of its variants, which classify media and rerank passages.
    """

    head = CLASSIFIER
    shapes = (
        Shape(("text", "label"), optional=("text_pair",)),
        Shape(("text", "score"), optional=("text_pair",)),
        Shape(("input_ids", "label")),
        Shape(("input_ids", "score")),
        *(Shape((role, answer)) for role in kinds.roles() for answer in ("label", "score")),
        *Reranker.shapes,
    )
    detector = ClassifyDetector()
    keys = (
        "train.class_weights", "train.label_smoothing", "eval.threshold", "eval.calibrate",
        "distill", "data.max_image_size", "data.image_args", "data.augment", "train.fit_head",
        "train.token_dropout", "data.out_of_scope", *Reranker.keys,
    )  # fmt: skip
    runs_on_xla = True

    def __init__(self, spec: ModelSpec, job: Job, roles: Roles, data: TaskData = NO_DATA) -> None:
        super().__init__(spec, job, roles, data)
        if "text" in roles or "input_ids" in roles:
            is_pair = "text_pair" in roles
            self._tokenize = TruncatingTokenizer(self.tokenizer, self.max_length, pairs=is_pair)
        if "input_ids" in roles:
            self.wanted += encoding.BESIDE_INPUT_IDS
        self._class_weights: list[float] | None = None
        self._weights_on_device: Tensor | None = None
        if data.train is not None:
            self._weigh_classes(data.train)
            priors = label_setup.priors(
                data.train.labelled(), self.targets.kind, self._class_weights
            )
            self.targets = replace(self.targets, priors=priors)
            if job.eval.threshold is None and self.targets.least_logit is None:
                self.targets.least_logit = rejection.inherited_logit(spec.config, job, self.targets)
            if job.train.fit_head and "text" in roles:
                self.targets.settings = {pooling_layer.CONFIG_KEY: _pooling_for(spec, job)}
            if data.train.soft_meanings is not None:
                self.runs_on_xla = False

    def _weigh_classes(self, train: Examples) -> None:
        """Resolve `train.class_weights`, and let each training example count by its weight."""
        asked = self.job.train.class_weights
        if not asked:
            return
        labels = train.labelled().labels
        self._class_weights = targets.class_weights(asked, self.targets.names, labels)
        if self.targets.kind == "single":
            # The trainer divides by `num_targets`, so a step's loss is a weighted mean.
            weights = np.array(self._class_weights)[train.labels]
            train.num_targets = np.where(train.has_label, weights, 1.0)

    @classmethod
    def configure(cls, job: Job, spec: ModelSpec, roles: Roles) -> None:
        if job.data.mine_negatives or job.data.corpus:
            key = "data.mine_negatives" if job.data.mine_negatives else "data.corpus"
            raise useless(key, "it is for rows of a query and its positive, and these have labels")
        if job.train.token_dropout and "text" not in roles:
            raise useless("train.token_dropout", "it is for rows of text")

    def default_epochs(self, rows: int) -> int:
        # An embedding model under a fitted head starts near its best, and soon overfits.
        is_fitted = self.job.train.fit_head and self.targets.kind == "single"
        few = 500 if is_fitted and has_sentence_modules(self.spec.source) else 1000
        return by_rows(rows, {few: 10, 20_000: 5, 200_000: 3}, 2)

    def default_batch_size(self, rows: int) -> int:
        return by_rows(rows, {500: 8, 5000: 16}, 32)

    def encode_chunk(self, chunk: Chunk) -> EncodedChunk:
        if "input_ids" in self.roles:
            return encoding.encode_token_ids(self, chunk)
        return encoding.encode_texts(self, chunk, self._tokenize)

    def check_data(self, train: Examples) -> None:
        """Refuse rows that all have the same answer, which a model can learn without its input.

        Also warn if the base model's rejection of out-of-scope texts is not fitted anew.
        """
        if warning := rejection.about_base_model(self.spec.config, self.job, self.targets):
            warn(warning)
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

    def make_step(self, examples: list[Example], seed: int, step: int) -> list[Example]:
        rate = self.job.train.token_dropout
        if rate is None and "text" in self.roles and self.data.train is not None:
            rate = token_dropout.default_rate(self.targets, len(self.data.train))
        if not rate:
            return examples
        special = self.tokenizer.all_special_ids
        return [token_dropout.apply(each, rate, special, seed, step) for each in examples]

    def loss(self, network: Network, batch: Batch) -> Tensor:
        logits = network.class_logits(batch)  # [examples, classes]
        if self._class_weights and self._weights_on_device is None:
            # The weights are copied only once, since each copy waits for the GPU.
            self._weights_on_device = logits.new_tensor(self._class_weights)
        smoothing = self.job.train.label_smoothing or 0.0
        labels = batch.labels
        if batch.examples[0].soft_label is not None:
            labels = batch.to_tensor(np.array([e.soft_label for e in batch.examples]), np.float32)
        losses = self._losses(logits, labels, self._weights_on_device, smoothing)
        if batch.present is not None:  # Under XLA, some rows are only padding.
            losses = losses * batch.present
        if not distillation.has_teacher(batch):
            return losses.sum()
        has_label = batch.to_tensor(np.array([example.has_label for example in batch.examples]))
        label_loss = (losses * has_label).sum()
        return distillation.mix_classes(self.job, self.targets.kind, label_loss, logits, batch)

    def teacher_outputs(
        self, teacher: Task, predict_batches: PredictBatches, own: Examples, theirs: Examples
    ) -> list[np.ndarray]:
        """Return the teacher's logits for each example, as [1, classes]."""
        return list(predict_batches(teacher.outputs, theirs.all())[:, None])

    def _losses(
        self, logits: Tensor, labels: Tensor, weights: Tensor | None, smoothing: float
    ) -> Tensor:
        """Return each example's loss, as [examples]. `weights` has a weight for each class."""
        import torch.nn.functional as F

        if self.targets.kind == "single":
            return F.cross_entropy(
                logits, labels, weights, reduction="none", label_smoothing=smoothing
            )
        if self.targets.kind == "number":
            return F.mse_loss(logits[:, 0], labels, reduction="none")
        flags = labels.float()
        if smoothing:  # Each label is a choice between two classes.
            flags = flags * (1 - smoothing) + smoothing / 2
        losses = F.binary_cross_entropy_with_logits(
            logits, flags, reduction="none", pos_weight=weights
        )
        return losses.mean(1)

    @property
    def metrics(self) -> Mapping[str, bool]:
        return METRICS[self.targets.kind]

    def evaluate(self, predict_batches: PredictBatches, examples: Examples) -> Evaluation:
        """Score the model. The loss has no class weights or smoothing, so that runs compare."""
        return self._score_logits(predict_batches(self.outputs, examples.all()), examples)

    def _score_logits(self, logits: np.ndarray, examples: Examples) -> Evaluation:
        """Compute the metrics from [examples, classes] logits, with temperature and thresholds."""
        if self.targets.temperature != 1:
            logits = logits / self.targets.temperature
        thresholds, least_logit = self._thresholds()
        if thresholds is None and least_logit is None and self.job.eval.threshold == "auto":
            # Until `calibrate` has fixed the thresholds, each evaluation fits its own.
            thresholds, least_logit = self._fit_thresholds(logits, examples.labels)
        rejects = least_logit is not None or (thresholds is not None and bool(thresholds.any()))
        true = examples.labels
        if examples.is_out_of_scope.any():
            evaluation = rejection.evaluate(logits, true, self.targets, thresholds, least_logit)
            findings = rejection.findings(evaluation, examples.is_out_of_scope, rejects)
            evaluation.findings = findings + evaluation.findings
            if self.data.train is None and not self.job.distill:  # `eval` has no verdict.
                say(" ".join(findings))
        else:
            evaluation = class_scores.evaluate(logits, true, self.targets, thresholds, least_logit)
            if thresholds is not None and not rejects:
                evaluation.findings.append(rejection.AUTO_REJECTS_NOTHING)
        absent = survey.absent_labels(examples, self.targets)
        evaluation.findings += survey.about_absent_labels(absent, "evaluated")
        return evaluation

    def _thresholds(self) -> Thresholds:
        """Return the job's number as the confidence for each class, or else what was fitted."""
        if isinstance(self.job.eval.threshold, float):
            return np.full(len(self.targets.names), self.job.eval.threshold), None
        fitted = np.array(self.targets.thresholds) if self.targets.thresholds else None
        return fitted, self.targets.least_logit

    def _fit_thresholds(self, logits: np.ndarray, true: np.ndarray) -> Thresholds:
        """Fit a least logit if some rows are out of scope, and else a confidence for each class."""
        if self.targets.kind == "multiple":
            probs = calibration.probabilities(logits, "multiple")
            return calibration.fit_thresholds(probs, true, self.metric.name), None
        is_out = true == targets.OUT_OF_SCOPE
        classes = len(self.targets.names)
        if not is_out.any():
            confidence = calibration.confidences(logits)
            threshold = calibration.fit_abstention(confidence, logits.argmax(1) == true)
            return np.full(classes, threshold), None
        least_logit = rejection.fit_threshold(logits.max(1), is_out)
        if least_logit is None:  # The zeros record that it was fitted, and rejects nothing.
            return np.zeros(classes), None
        return None, least_logit

    def calibrate(self, evaluation: Evaluation, examples: Examples) -> Evaluation:
        """Fit the temperature and thresholds that the job asks for, and keep them in `targets`."""
        settings = self.job.eval
        targets = self.targets
        logits = evaluation.outputs
        assert logits is not None
        if settings.calibrate:
            in_scope = ~examples.is_out_of_scope
            targets.temperature = calibration.fit_temperature(
                logits[in_scope], examples.labels[in_scope], targets.kind
            )
            if targets.least_logit is not None:  # It is the base model's.
                targets.least_logit /= targets.temperature
        if settings.threshold == "auto":
            calibrated = logits / targets.temperature
            fitted, targets.least_logit = self._fit_thresholds(calibrated, examples.labels)
            targets.thresholds = None if fitted is None else fitted.tolist()
        return self._score_logits(logits, examples) if settings.calibrate else evaluation

    def baseline(self, train: Examples, examples: Examples) -> Baseline:
        """Return the best score that a constant answer gets on the examples."""
        metric = self.metric
        true = examples.in_scope().labels
        answers = class_scores.constant_answers(train.labels, true, self.targets)
        scores = {method: metric.score_of(evaluation) for method, evaluation in answers.items()}
        best = max(scores, key=lambda method: metric.gain(scores[method], 0))
        if metric.name == "loss" and self.targets.kind != "number":
            return Baseline("Guessing by the labels' frequencies", scores[best])
        return Baseline(best, scores[best])

    def suspects(self, outputs: np.ndarray, examples: Examples) -> list[dict[str, Any]]:
        """List the examples whose label the model finds unlikely, given their logits."""
        return class_scores.suspects(outputs, examples.labels, self.targets)

    def predict(self, output: Tensor) -> dict[str, Any]:
        """Turn one row's logits into a number, a label, or a list of labels.

        A single label is None if its confidence or its logit is below the threshold.
        """
        if self.targets.kind == "number":
            return {"value": float(f"{output[0]:.7g}")}
        thresholds, least_logit = self._thresholds()
        if self.targets.kind == "single":
            best = self._top_classes(output, 1)[0]
            if least_logit is not None:
                best["logit"] = round(float(output.max()), 6)
            is_answered = calibration.is_answered(output.numpy()[None], thresholds, least_logit)[0]
            return best if is_answered else best | {"label": None}
        probs = calibration.probabilities(output.numpy(), self.targets.kind)
        is_given = probs >= (calibration.DEFAULT_THRESHOLD if thresholds is None else thresholds)
        likeliest_first = np.argsort(-probs, kind="stable").tolist()
        return {"labels": [self.targets.names[i] for i in likeliest_first if is_given[i]]}

    def rank(self, output: Tensor, count: int) -> list[dict[str, Any]] | None:
        """Return the `count` likeliest classes of one row, or None for a regression."""
        return None if self.targets.kind == "number" else self._top_classes(output, count)

    def _top_classes(self, logits: Tensor, count: int) -> list[dict[str, Any]]:
        """Return the `count` likeliest classes of one row, each with its confidence."""
        probs = logits.softmax(-1) if self.targets.kind == "single" else logits.sigmoid()
        best = probs.topk(min(count, len(probs)))
        return [
            {"label": self.targets.names[index], "confidence": round(prob, 6)}
            for index, prob in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]


def _pooling_for(spec: ModelSpec, job: Job) -> str:
    """Return the pooling under a fitted head: the model's trained one, or else the mean."""
    from tunewell.models import sentences  # It imports torch.

    if saved := pooling_layer.pooling_of(spec.config):
        return saved
    if job.lora or spec.source.base or spec.config.model_type not in pooling_layer.FAMILIES:
        return "stock"
    return "first" if sentences.pools_first_token(spec.source) else "mean"
