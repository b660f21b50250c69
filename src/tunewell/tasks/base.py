"""The base class of all tasks, and the two kinds of task that the trainer treats specially."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, TypeGuard, TypeVar

import numpy as np

from tunewell.data import columns, originals
from tunewell.data.columns import Roles, Shape
from tunewell.data.encoding import Cells, EncodedChunk, Encoding, Row
from tunewell.data.examples import Example, Examples
from tunewell.data.labels.targets import Targets
from tunewell.data.rows import Chunk
from tunewell.errors import Refused
from tunewell.job import code
from tunewell.job.defaults import HEAD_ONLY_RATE, by_rows, learning_rate
from tunewell.job.schema import Job
from tunewell.metrics.evaluation import Baseline, Evaluation
from tunewell.metrics.row_scores import RowScores
from tunewell.models.heads import Head
from tunewell.rendering.renderer import PlainRenderer, Renderer
from tunewell.tasks import display, row_encoding
from tunewell.tasks.detect.base import ColumnDetector
from tunewell.tasks.metric_choice import Metric, choose_metric
from tunewell.tasks.protocols import HasExampleLosses

if TYPE_CHECKING:
    from torch import Tensor

    from tunewell.models.batch import Batch
    from tunewell.models.network import Network
    from tunewell.models.spec import ModelSpec
    from tunewell.tasks.running import PredictBatches, Runner

    # A batch's summed loss, perhaps with other sums to log, by name.
    Loss = Tensor | tuple[Tensor, dict[str, Tensor]]

AnyTask = TypeVar("AnyTask", bound="Task")
# One row's examples, each with the model's outputs for it.
Reading = list[tuple[Example, "Tensor"]]
SAMPLES_FOR_A_METRIC = 100
REWARD = "reward"  # The metric's name, for a task that has rewards.
ANSWER_METRICS = ("exact_match", "chrf", "bleu", "rouge_l", "tool_calls")
# Every other key under `data`, and every other key of a task, is part of the token cache's key.
# These can't change a row's tokens, or reach the key by another way, as the template does.
KEYS_OUTSIDE_THE_CACHE = frozenset({
    "data.train", "data.eval", "data.test", "data.corpus", "data.holdout", "data.group_by",
    "data.labels", "data.label_type", "data.label_separator", "data.ignore_columns",
    "data.out_of_scope",
    "data.columns", "data.on_bad_row", "data.template", "train.beta",
    "train.class_weights", "train.label_smoothing", "eval.samples", "eval.threshold",
    "eval.calibrate", "eval.turns", "eval.beams", "data.mine_negatives", "train.mask_rate",
    "distill", "grpo", "train.loss", "train.gamma", "train.vision", "data.augment",
    "train.fit_head", "train.token_dropout", "train.freeze", "eval.folds", "eval.slices",
})  # fmt: skip


@dataclass
class Step:
    """The examples that one step trains on, and any metrics to log with that step."""

    examples: list[Example]
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class TaskData:
    """What a task is told about its data, which is known only once the rows have been read."""

    targets: Targets | None = None  # The classes or the kind of number that the labels stand for.
    train: Examples | None = None  # Only a task that is going to train has these.
    corpus: Examples | None = None  # The passages of `data.corpus`.


NO_DATA = TaskData()


class Task:
    """A task sets `head` and `shapes`, and defines `encode`, `loss` and `predict`.

    Everything else has a default, and `protocols.py` has the abilities that few tasks need.
    tunewell reads the `label` or `score` role itself, into `batch.labels`.

    Example:
        >>> class Sign(Task):
        ...     head = CLASSIFIER
        ...     shapes = (Shape(("text", "score")),)
        ...
        ...     def encode(self, row):
        ...         return Encoding(self.tokenizer(row["text"])["input_ids"])
        ...
        ...     def loss(self, network, batch):
        ...         margins = network.class_logits(batch)[:, 0] * batch.labels.sign()
        ...         return (1 - margins).relu().sum()
        ...
        ...     def predict(self, output):
        ...         return {"positive": bool(output[0] > 0)}
    """

    head: ClassVar[Head]
    # The sets of column roles that the task can train on.
    shapes: ClassVar[Sequence[Shape]]
    # Finds those roles among a file's columns. The default goes by the roles' names.
    detector: ClassVar[ColumnDetector] = ColumnDetector()
    # The job keys that this task reads and that other tasks refuse.
    keys: ClassVar[Sequence[str]] = ()
    # Any values that an example keeps for each token beyond the head's, with their NumPy types.
    token_fields: ClassVar[Mapping[str, type]] = {}
    # The role that each value of `--side` stands for.
    sides: ClassVar[Mapping[str, str]] = {}

    # The usual default learning rate is divided by this.
    learning_rate_divisor: ClassVar[float] = 1
    uses_dropout: ClassVar[bool] = True
    # Whether `loss` keeps its tensors' shapes fixed and ignores the rows that only fill a batch.
    runs_on_xla = False
    # Whether the training loss falls as the model learns, so that the verdict may judge by it.
    loss_shows_progress: ClassVar[bool] = True
    # Whether the untuned model's metrics are logged as step 0.
    plots_untuned_model: ClassVar[bool] = False

    # Whether `evaluate` returns a prediction for each row, as a user's metric function needs.
    has_predictions: ClassVar[bool] = True
    # Whether a row's examples are windows that are scored together, and so count as one row.
    scores_whole_rows: ClassVar[bool] = False
    # Whether the rows have labels, so that the job keys about labels apply.
    reads_labels: ClassVar[bool] = True
    # Whether the token cache keeps all of a file's columns, as reward functions need.
    reads_every_column: ClassVar[bool] = False
    # Whether rows go through a chat template although the head generates no text.
    reads_conversations: ClassVar[bool] = False

    def __init__(self, spec: ModelSpec, job: Job, roles: Roles, data: TaskData = NO_DATA) -> None:
        """Build a task that is ready for use. No other code assigns to it afterwards.

        Args:
            spec: The model, without its weights.
            job: The job, whose defaults `configure` has filled in.
            roles: The columns for each role. For predicting, the answer's role is absent.
            data: What is known once the rows are read. A task that only encodes needs none.
        """
        self.spec = spec
        self.job = job
        self.roles = roles
        self.data = data
        self.tokenizer = spec.tokenizer
        self.targets = data.targets or Targets("number" if "score" in roles else "none")
        self.max_length = job.data.max_length or 0
        # If this is false, a row that is too long is skipped or refused.
        self.truncates = job.data.on_too_long in ("truncate", "split")
        self.wanted = columns.names_in(roles)  # The names of the columns to read.
        self.field_types = {self.head.token_field: np.uint8, **self.token_fields}

    # Job keys and their defaults

    @classmethod
    def configure(cls, job: Job, spec: ModelSpec, roles: Roles) -> None:
        """Fill in the job's defaults that depend on the model, and refuse invalid settings."""
        metric = (job.eval.metric or "").removeprefix("eval/")
        needs_answers = metric in ANSWER_METRICS or code.is_reference(metric) or job.eval.turns
        if "eval.samples" in own_keys(cls) and needs_answers:
            job.eval.samples = job.eval.samples or SAMPLES_FOR_A_METRIC

    @classmethod
    def default_max_length(cls, spec: ModelSpec) -> int:
        """Return the default for `data.max_length`, before the model's own limit applies."""
        return cls.head.default_max_length

    def default_epochs(self, rows: int) -> int:
        """Return the default for `train.epochs`, given the number of training examples."""
        return by_rows(rows, {5000: 3, 50_000: 2}, 1)

    def default_batch_size(self, rows: int) -> int:
        """Return the default batch size. It is smaller for few rows, to give enough steps."""
        return by_rows(rows, {500: 8}, 16)

    def default_learning_rate(self, rows: int) -> float:
        """Return the default learning rate, which depends on the model's size and on LoRA."""
        train = self.job.train
        if train.freeze == "all" and not train.fit_head and not self.scores_untuned_model:
            return HEAD_ONLY_RATE
        rate = learning_rate(self.job.lora is not None, self.spec.size.layer_weights)
        return rate / self.learning_rate_divisor

    # Rows to examples

    def encode(self, row: Row) -> Encoding | list[Encoding]:
        """Tokenize one row, as one text or as several that the model reads separately.

        Raise `BadRow` for a row that can't be used. tunewell applies `data.max_length`.
        """
        raise NotImplementedError

    def encode_chunk(self, chunk: Chunk) -> EncodedChunk:
        """Tokenize a chunk of a few thousand rows.

        The default calls `encode` on each row. Override this to tokenize them in one call.
        """
        return row_encoding.encode(self, chunk)

    def cache_key(self) -> dict[str, Any]:
        """Return the settings that affect tokenization, so that a change invalidates the cache.

        The rows, the tokenizer and the task's own code are part of the cache's key already.
        """
        keys = {f"data.{name}" for name in type(self.job.data).model_fields}
        keys.update(own_keys(type(self)))
        settings = {key: attrgetter(key)(self.job) for key in keys - KEYS_OUTSIDE_THE_CACHE}
        return settings | {"roles": self.roles}

    def input_identities(self, examples: Examples) -> np.ndarray:
        """Return a hash for each example. Equal hashes stay on one side of the holdout."""
        return examples.column("texts")

    def check_data(self, train: Examples) -> None:
        """Refuse training examples from which nothing can be learned, before a new run starts."""

    # Training

    def make_step(self, examples: list[Example], seed: int, step: int) -> list[Example]:
        """Return the examples to train on in this step, for instance with tokens masked.

        Every worker calls this, and all must get the same result.
        """
        return examples

    def prepare_step(self, runner: Runner, examples: list[Example], seed: int, step: int) -> Step:
        """Prepare a step's examples, with the model's help if needed. It is called once a step.

        The default calls `make_step`, which is enough for a task that needs no model for this.
        """
        return Step(self.make_step(examples, seed, step))

    def loss(self, network: Network, batch: Batch) -> Loss:
        """Return the sum, not the mean, of the batch's losses.

        The trainer divides it by the number of targets in the whole step. Targets are supervised
        tokens for a language model, and examples for any other model.
        """
        raise NotImplementedError

    # Evaluating and predicting

    @property
    def metrics(self) -> Mapping[str, bool]:
        """Maps each metric of `evaluate` to whether higher is better. The default is first."""
        return {"loss": False}

    @cached_property
    def metric(self) -> Metric:
        """The metric that chooses the best model. Reading it executes a user's metric file."""
        return choose_metric(self.job.eval.metric, self.metrics, self.has_predictions)

    def outputs(self, network: Network, batch: Batch) -> Tensor:
        """Run the model, and return one row for each segment, which `predict` then reads."""
        return network.outputs(batch)

    def evaluate(self, predict_batches: PredictBatches, examples: Examples) -> Evaluation:
        """Compute the metrics on these examples.

        The default computes the loss, any generation metrics, and the predictions that a user's
        metric function needs.
        """
        import torch

        from tunewell.tasks import generation_eval

        evaluation = Evaluation({})
        if self.head.is_generative and self.job.eval.samples:
            evaluation = generation_eval.answer(self, predict_batches, examples)
        elif self.metric.function:
            first_segments = [example.segments()[0] for example in examples.all()]
            outputs = torch.from_numpy(predict_batches(self.outputs, first_segments))
            evaluation.predictions = [self.predict(output) for output in outputs]
            evaluation.references = [self.targets.value_of(label) for label in examples.labels]
        losses = losses_by_row(self, predict_batches, examples)
        evaluation.scores = {"loss": losses.score()} | evaluation.scores
        if isinstance(self, HasExampleLosses):
            evaluation.row_scores["loss"] = losses
        return evaluation

    @property
    def scores_untuned_model(self) -> bool:
        """Whether to evaluate before the first step. That is pointless with a random head."""
        return self.head.can_score_untuned(self.spec, self.targets.names)

    def baseline(self, train: Examples, examples: Examples) -> Baseline | None:
        """Score the best method that ignores the inputs, such as giving the commonest label.

        The score is that of `self.metric` on `examples`. Returns None if the task has no such
        method.
        """
        return None

    def input_text(self, examples: Examples, position: int) -> str:
        """Return an example's input as its file has it, or decoded if the file is gone."""
        cells = columns.without_answers(originals.cells_of(examples, position) or {})
        if not cells and self.tokenizer is None:
            return str(self.describe(examples.take([position])[0])["text"])
        if not cells or "input_ids" in cells:
            tokens = examples.take([position])[0].segments()[0].tokens
            return str(self.tokenizer.decode(tokens.tolist(), skip_special_tokens=True))
        return display.cells_as_text(cells)

    def predict(self, output: Tensor) -> dict[str, Any]:
        """Turn one row of `outputs` into a prediction. Language models generate instead."""
        return {self.head.output_name: output.double().round(decimals=8).tolist()}

    def predict_row(self, cells: Cells, reading: Reading) -> dict[str, Any]:
        """Return the prediction for one input row, from its cells and its examples' outputs.

        Override this if the prediction needs the row's text, or if a row gives several examples.
        """
        return self.predict(reading[0][1])

    @cached_property
    def renderer(self) -> Renderer | None:
        """Builds a language model's prompts and parses its responses. Other tasks have none."""
        if not self.head.is_generative:
            return None
        return PlainRenderer(
            self.tokenizer, lambda cells: row_encoding.segments_of_row(self, cells)[0].tokens
        )

    def describe(self, example: Example) -> dict[str, Any]:
        """Describe an example for `tunewell plan`.

        The result has its `text`, the part that is `supervised`, and `pieces`, which are pairs of a
        text and whether it is supervised.
        """
        if "loss_mask" in example.fields:
            return display.with_loss_mask(self.tokenizer, example)
        text = "\n".join(self._decode(segment.tokens) for segment in example.segments())
        supervised = self.targets.text_of(example.label)
        return {"text": text, "supervised": supervised, "pieces": [(text, False)]}

    def _decode(self, tokens: np.ndarray) -> str:
        return display.decode(self.tokenizer, tokens)


class CoupledTask(Task):
    """A task whose loss needs the `outputs` of a whole step at once, as a contrastive one does."""

    def coupled_loss(self, outputs: Tensor, examples: list[Example]) -> Tensor:
        """Return the step's summed loss, given one row of outputs for each segment."""
        raise NotImplementedError

    def loss(self, network: Network, batch: Batch) -> Tensor:
        return self.coupled_loss(self.outputs(network, batch), batch.examples)


class ReferenceTask(Task):
    """A task whose loss compares the policy with a reference, which is the untuned model.

    The reference's scores are precomputed before the first step, and become the examples' labels.
    """

    uses_dropout = False  # Dropout would make the policy differ from its reference at step 0.
    reference_width: ClassVar[int]

    @property
    def needs_reference(self) -> bool:
        """Whether the job's loss uses the reference at all. SimPO and ORPO don't."""
        return True

    @property
    def scores_untuned_model(self) -> bool:
        # At step 0 the policy equals the reference, so there is nothing to evaluate.
        return not self.needs_reference

    def reference_scores(self, network: Network, batch: Batch) -> Tensor:
        """Return the log-probabilities to precompute, as [examples, reference_width]."""
        raise NotImplementedError


def with_data(task: AnyTask, **known: Any) -> AnyTask:
    """Build a task anew, with these fields of its `TaskData` replaced."""
    return type(task)(task.spec, task.job, task.roles, replace(task.data, **known))


def count_rows(task: Task, examples: Examples) -> int:
    """Count examples as a user would: windows that are scored together are one row."""
    if task.scores_whole_rows:
        return len(np.unique(examples.column("rows")))
    return len(examples)


def own_keys(task: type[Task]) -> list[str]:
    """List the job keys that this task reads and that some other task would refuse."""
    of_head = task.head.job_keys(
        reads_labels=task.reads_labels, has_predictions=task.has_predictions
    )
    return [*task.keys, *of_head]


def losses_by_row(task: Task, predict_batches: PredictBatches, examples: Examples) -> RowScores:
    """Compute the loss of each example. Their weighted mean is the evaluation's loss."""

    def equal_shares(network: Network, batch: Batch) -> Tensor:
        loss, _ = split_loss(task.loss(network, batch))
        return (loss / len(batch.examples)).repeat(len(batch.examples))

    objective = task.example_losses if isinstance(task, HasExampleLosses) else equal_shares
    losses = predict_batches(objective, examples.all())
    return RowScores.of("mean", values=losses, weights=examples.num_targets)


def has_reference(task: Task) -> TypeGuard[ReferenceTask]:
    """Tell whether a task needs the reference model's scores."""
    return isinstance(task, ReferenceTask) and task.needs_reference


def require_no_dropout(job: Job, spec: ModelSpec, why: str) -> None:
    """Refuse a job that asks for dropout. `why` completes the message."""
    # An earlier adapter brings its own rate, which is set to 0 when it is loaded.
    new_adapter_drops = job.lora and job.lora.dropout and not spec.source.base
    if job.train.dropout or new_adapter_drops:
        key = "train.dropout" if job.train.dropout else "lora.dropout"
        raise Refused(f"{key}: {job.task} trains without dropout, {why}. Remove the key.")


def split_loss(result: Loss) -> tuple[Tensor, dict[str, Tensor]]:
    """Split what `Task.loss` returned into the loss and any further sums to log."""
    return result if isinstance(result, tuple) else (result, {})
