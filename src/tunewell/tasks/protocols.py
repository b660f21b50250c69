"""Abilities that only some tasks have.

A task has an ability if it defines the protocol's methods, so callers test for one with
`isinstance`, and no task inherits from these classes.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from tunewell.data.examples import Examples
    from tunewell.job.schema import Job
    from tunewell.metrics.evaluation import Evaluation
    from tunewell.models.batch import Batch
    from tunewell.models.network import Network
    from tunewell.models.spec import ModelSpec
    from tunewell.tasks.running import PredictBatches


@runtime_checkable
class HasExampleLosses(Protocol):
    """A task that can tell each example's own loss, which gives the loss a confidence interval."""

    def example_losses(self, network: Network, batch: Batch) -> Tensor:
        """Return each example's summed loss, as [examples]."""


@runtime_checkable
class Distils(Protocol):
    """A task that can learn from a teacher's outputs. It lists `distill` among its `keys`."""

    def teacher_outputs(
        self, teacher: Any, predict_batches: PredictBatches, own: Examples, theirs: Examples
    ) -> list[np.ndarray]:
        """Return the teacher's outputs for each of the student's examples, as [targets, width].

        Args:
            teacher: The task that reads rows for the teacher.
            predict_batches: Runs the teacher's model.
            own: The examples as the student tokenizes them.
            theirs: The same rows as the teacher tokenizes them.
        """


@runtime_checkable
class MinesNegatives(Protocol):
    """A task that can train on hard negatives. It lists `data.mine_negatives` among its `keys`."""

    def mine_negatives(self, predict_batches: PredictBatches) -> np.ndarray:
        """Find hard negatives for the training examples with the untuned model.

        The trainer stores the result, and attaches it to those examples as `mined_negatives`.
        """


@runtime_checkable
class Calibrates(Protocol):
    """A task that fits a temperature or thresholds once the weights are final."""

    def calibrate(self, evaluation: Evaluation, examples: Examples) -> Evaluation:
        """Fit them on the best model's evaluation, and return that evaluation with them applied."""


@runtime_checkable
class AuditsLabels(Protocol):
    """A task whose labels `tunewell audit` can check."""

    def suspects(self, outputs: np.ndarray, examples: Examples) -> list[dict[str, Any]]:
        """List the examples whose label looks wrong, given out-of-sample model outputs."""


@runtime_checkable
class Ranks(Protocol):
    """A task that can list several answers for a row, for `--top-k`."""

    def rank(self, output: Tensor, count: int) -> list[dict[str, Any]] | None:
        """Return the `count` likeliest answers for one row of outputs, or None for a regression."""


@runtime_checkable
class HasSides(Protocol):
    """A task that reads a lone text either as a query or as a passage, for `--side`."""

    @classmethod
    def sides_differ(cls, job: Job, spec: ModelSpec) -> bool:
        """Tell whether the same text gets another result as a query than as a passage."""


@runtime_checkable
class SamplesRollouts(Protocol):
    """A task that trains on answers which the model samples, and which reward functions score."""

    def trained_lengths(self, lengths: np.ndarray) -> np.ndarray:
        """Return the greatest lengths of the sequences that prompts of these lengths lead to."""

    def try_rewards(self) -> None:
        """Call each reward function once on a made-up answer, so that `plan` finds its faults."""
