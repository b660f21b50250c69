"""What a task gives the trainer and the commands, and the default for all but a few parts."""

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
from tunewell.job.defaults import by_rows, learning_rate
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
Reading = list[tuple[Example, "Tensor"]]  # one row's examples, each with its row of `outputs`
SAMPLES_FOR_A_METRIC = 100
REWARD = "reward"  # in a step's line, if the task has one
ANSWER_METRICS = ("exact_match", "chrf", "bleu", "rouge_l", "tool_calls")
# Every other key under `data`, and every other key of a task, is part of the token cache's key.
# These can't change a row's tokens, or reach the key by another way, as the template does.
KEYS_OUTSIDE_THE_CACHE = frozenset({
    "data.train", "data.eval", "data.test", "data.corpus", "data.holdout", "data.group_by",
    "data.labels", "data.label_type", "data.label_separator", "data.ignore_columns",
    "data.columns", "data.on_bad_row", "data.template", "train.beta",
    "train.class_weights", "train.label_smoothing", "eval.samples", "eval.threshold",
    "eval.calibrate", "eval.turns", "eval.beams", "data.mine_negatives", "train.mask_rate",
    "distill", "grpo", "train.loss", "train.gamma", "train.vision", "data.augment",
})  # fmt: skip


@dataclass
class Step:
    examples: list[Example]
    metrics: dict[str, float] = field(default_factory=dict)  # for the step's line of metrics


@dataclass(frozen=True)
class TaskData:
    """What a task is told about its data, which is known only once the rows have been read."""

    targets: Targets | None = None  # The classes or the kind of number that the labels stand for.
    train: Examples | None = None  # Only a task that is going to train has these.
    corpus: Examples | None = None  # The passages of `data.corpus`.


NO_DATA = TaskData()


class Task:
    """A task sets `head` and `shapes`, and defines `encode`, `loss` and `predict`.

    All else has a default. tunewell reads the `label` or `score` role itself, into `batch.labels`.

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
    shapes: ClassVar[Sequence[Shape]]  # the sets of column roles that it trains on
    detector: ClassVar[ColumnDetector] = ColumnDetector()  # which finds those in a file
    keys: ClassVar[Sequence[str]] = ()  # job keys that it reads, and that other tasks refuse
    token_fields: ClassVar[Mapping[str, type]] = {}  # beyond the head's, with their NumPy types
    learning_rate_divisor: ClassVar[float] = 1  # of the default rate
    uses_dropout: ClassVar[bool] = True
    plots_untuned_model: ClassVar[bool] = False  # whether its scores are step 0 of the metrics
    runs_on_xla = False  # whether `loss` keeps fixed shapes and heeds `present`
    has_predictions: ClassVar[bool] = True  # whether `evaluate` gives them, for a user's metric
    loss_shows_progress: ClassVar[bool] = True  # whether it falls as the model learns
    reads_labels: ClassVar[bool] = True
    scores_whole_rows: ClassVar[bool] = False
    reads_every_column: ClassVar[bool] = False
    reads_conversations: ClassVar[bool] = False  # through a template, although it doesn't write
    sides: ClassVar[Mapping[str, str]] = {}  # the role that each value of `--side` stands for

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
        """Writes into the job the defaults that depend on the model, and refuses what can't be."""
        metric = (job.eval.metric or "").removeprefix("eval/")
        needs_answers = metric in ANSWER_METRICS or code.is_reference(metric) or job.eval.turns
        if "eval.samples" in own_keys(cls) and needs_answers:
            job.eval.samples = job.eval.samples or SAMPLES_FOR_A_METRIC

    @classmethod
    def default_max_length(cls, spec: ModelSpec) -> int:
        """Before the model's own limit is applied."""
        return cls.head.default_max_length

    def default_epochs(self, rows: int) -> int:
        return by_rows(rows, {5000: 3, 50_000: 2}, 1)

    def default_batch_size(self, rows: int) -> int:
        """Small sets get small steps, so that there are enough of them."""
        return by_rows(rows, {500: 8}, 16)

    def default_learning_rate(self, rows: int) -> float:
        rate = learning_rate(self.job.lora is not None, self.spec.size.layer_weights)
        return rate / self.learning_rate_divisor

    # Rows to examples

    def encode(self, row: Row) -> Encoding | list[Encoding]:
        """Tokenizes one row, as one text or as several that the model reads separately.

        Raise `BadRow` for a row that can't be used. tunewell applies `data.max_length`.
        """
        raise NotImplementedError

    def encode_chunk(self, chunk: Chunk) -> EncodedChunk:
        """Encodes some thousand rows. A task overrides this to tokenize them in one call."""
        return row_encoding.encode(self, chunk)

    def cache_key(self) -> dict[str, Any]:
        """All that `encode` depends on, beside the rows, the tokenizer and the task's own code."""
        keys = {f"data.{name}" for name in type(self.job.data).model_fields} | set(
            own_keys(type(self))
        )
        settings = {key: attrgetter(key)(self.job) for key in keys - KEYS_OUTSIDE_THE_CACHE}
        return settings | {"roles": self.roles}

    def input_identities(self, examples: Examples) -> np.ndarray:
        """Examples with the same number here stay on one side of a holdout."""
        return examples.column("texts")

    def check_data(self, train: Examples) -> None:
        """Refuse training examples from which nothing can be learned, before a new run starts."""

    # Training

    def make_step(self, examples: list[Example], seed: int, step: int) -> list[Example]:
        """Turns a step's examples into those trained on. Every worker must get the same."""
        return examples

    def prepare_step(self, runner: Runner, examples: list[Example], seed: int, step: int) -> Step:
        """Like `make_step`, for a task that needs the model for it. It is called once a step."""
        return Step(self.make_step(examples, seed, step))

    def loss(self, network: Network, batch: Batch) -> Loss:
        """The *sum* of the batch's losses, which the trainer divides by the step's targets.

        Those are its supervised tokens for a language model, and otherwise its examples.
        """
        raise NotImplementedError

    # Evaluating and predicting

    @property
    def metrics(self) -> Mapping[str, bool]:
        """Whether higher is better, for each score of `evaluate`. The first is the default."""
        return {"loss": False}

    @cached_property
    def metric(self) -> Metric:
        """The metric that chooses the best model. Reading it executes a user's metric file."""
        return choose_metric(self.job.eval.metric, self.metrics, self.has_predictions)

    def outputs(self, network: Network, batch: Batch) -> Tensor:
        """A row for each segment, from which `predict` makes a result."""
        return network.outputs(batch)

    def evaluate(self, predict_batches: PredictBatches, examples: Examples) -> Evaluation:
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
        """Whether a run starts with an evaluation. A new head would only guess."""
        return self.head.can_score_untuned(self.spec, self.targets.names)

    def baseline(self, train: Examples, examples: Examples) -> Baseline | None:
        """The best that can be done on the `examples` without reading them, by `self.metric`."""
        return None

    def input_text(self, examples: Examples, position: int) -> str:
        """An example's input as its file has it; failing that, as its tokens decode."""
        cells = columns.without_answers(originals.cells_of(examples, position) or {})
        if not cells and self.tokenizer is None:
            return str(self.describe(examples.take([position])[0])["text"])
        if not cells or "input_ids" in cells:
            tokens = examples.take([position])[0].segments()[0].tokens
            return str(self.tokenizer.decode(tokens.tolist(), skip_special_tokens=True))
        return display.cells_as_text(cells)

    def predict(self, output: Tensor) -> dict[str, Any]:
        """The result for one row of `outputs`. A language model writes an answer instead."""
        return {self.head.output_name: output.double().round(decimals=8).tolist()}

    def predict_row(self, cells: Cells, reading: Reading) -> dict[str, Any]:
        """For a task whose result needs the row's text, or whose rows give several examples."""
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
        """For `plan`: the `text`, what is `supervised`, and `pieces` of (text, is supervised)."""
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
        """The summed loss, from a row of outputs for each of the examples' segments."""
        raise NotImplementedError

    def loss(self, network: Network, batch: Batch) -> Tensor:
        return self.coupled_loss(self.outputs(network, batch), batch.examples)


class ReferenceTask(Task):
    """A task that compares the model with its untuned self.

    That model's scores are worked out before the first step, and become the examples' labels.
    """

    uses_dropout = False  # which would make the model differ from its reference
    reference_width: ClassVar[int]

    @property
    def needs_reference(self) -> bool:
        return True

    @property
    def scores_untuned_model(self) -> bool:
        return not self.needs_reference  # beside itself, it gains nothing

    def reference_scores(self, network: Network, batch: Batch) -> Tensor:
        """[examples, reference_width]."""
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
    return isinstance(task, ReferenceTask) and task.needs_reference


def require_no_dropout(job: Job, spec: ModelSpec, why: str) -> None:
    # An earlier adapter brings its own rate, which is set to 0 when it is loaded.
    new_adapter_drops = job.lora and job.lora.dropout and not spec.source.base
    if job.train.dropout or new_adapter_drops:
        key = "train.dropout" if job.train.dropout else "lora.dropout"
        raise Refused(f"{key}: {job.task} trains without dropout, {why}. Remove the key.")


def split_loss(result: Loss) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss, and the other sums that came with it."""
    return result if isinstance(result, tuple) else (result, {})
