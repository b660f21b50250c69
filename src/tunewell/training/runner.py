"""Runs the model without gradients on all workers, for evaluation and rollouts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from tunewell.console import muted
from tunewell.data.examples import Example, Examples
from tunewell.engines import Engine
from tunewell.engines.native import Native
from tunewell.metrics.evaluation import Evaluation
from tunewell.models.loading import model_loading
from tunewell.models.loading.assembly import assemble
from tunewell.models.network import Network, Objective
from tunewell.tasks.base import Task, losses_by_row
from tunewell.training import microbatches


class EngineRunner:
    """The `tasks.running.Runner` that a task gets during training.

    All workers must call it together. With a `title`, each call shows a progress bar.
    """

    def __init__(
        self,
        engine: Engine,
        task: Task,
        *,
        title: str | None = None,
        steps: int = 0,
        is_dry_run: bool = False,
    ) -> None:
        self._engine = engine
        self._task = task
        self._title = title
        self.device = engine.compute_plan.device
        self.steps = steps
        self.is_dry_run = is_dry_run

    def __call__(self, objective: Objective, examples: list[Example]) -> np.ndarray:
        """Compute `objective` for each example with the model that is being trained."""
        return microbatches.predict_batches(self._engine, objective, examples, self._title)

    def from_main(self, decide: Callable[[], Any]) -> Any:
        """Call `decide` on the main worker alone, and return its result on every worker."""
        return self._engine.world.from_main(decide)

    def untuned(self, objective: Objective, examples: list[Example]) -> np.ndarray:
        """Compute `objective` for each example with the model as it was before training.

        A new LoRA adapter is switched off for that. Any other run loads a second model on each
        worker.
        """
        if self._task.job.lora and not self._task.spec.source.base:
            with _without_adapter(self._engine.network):
                return self(objective, examples)
        return microbatches.predict_batches(self._untuned_engine, objective, examples, self._title)

    @cached_property
    def _untuned_engine(self) -> Engine:
        """An engine around a second copy of the starting model, which is never sharded."""
        task = self._task
        engine = self._engine
        plan = replace(engine.compute_plan, engine="native", recompute=False, replicas=1)

        def load(dtype: torch.dtype) -> Any:
            return model_loading.for_training(
                task.spec,
                dtype,
                job=task.job,
                targets=task.targets,
                use_dropout=False,
                device=plan.device,
            )

        probe_batch = engine.network.probe_batch
        with muted():
            network, plan = assemble(
                task.spec,
                load,
                plan,
                probe_batch.objective,
                probe_batch.examples,
                training=False,
                from_main=self.from_main,
            )
        return Native(network, plan, task.job, engine.world)


@contextmanager
def _without_adapter(network: Network) -> Iterator[None]:
    """Switch the LoRA adapter off within the block, so that the network is its base model."""
    tuner = network.model.base_model
    with _keeping_trainable_weights(network):
        tuner.disable_adapter_layers()
    try:
        yield
    finally:
        with _keeping_trainable_weights(network):
            tuner.enable_adapter_layers()


@contextmanager
def _keeping_trainable_weights(network: Network) -> Iterator[None]:
    """Undo the block's changes to `requires_grad`, which a sharded engine must never see."""
    flags = [(weight, weight.requires_grad) for weight in network.parameters()]
    yield
    for weight, requires_grad in flags:
        if weight.requires_grad != requires_grad:
            weight.requires_grad_(requires_grad)


def evaluate(engine: Engine, task: Task, examples: Examples) -> Evaluation:
    """Compute the task's metrics on these examples, with the user's own metric if there is one.

    For a mixture of sources, the result also has the loss on each source.
    """
    runner = EngineRunner(engine, task, title="Evaluating")
    evaluation = task.evaluate(runner, examples)
    if len(examples.cache.sources) > 1:
        for name, part in examples.in_scope().by_source().items():
            evaluation.scores[f"loss/{name}"] = _loss(runner, task, part)
    add_users_score(engine, task, evaluation)
    return evaluation


def _loss(runner: EngineRunner, task: Task, examples: Examples) -> float:
    """Evaluate the loss alone, without generating the answers that other metrics need."""
    if task.job.eval.samples and task.has_predictions:
        return losses_by_row(task, runner, examples).score()
    return task.evaluate(runner, examples).scores["loss"]


def add_users_score(engine: Engine, task: Task, evaluation: Evaluation) -> None:
    """Add the scores of the user's metric function to an evaluation, if the job names one."""
    metric = task.metric
    if metric.function:
        # One worker computes them, so all agree on the best step even if the function is random.
        evaluation.scores |= engine.world.from_main(lambda: metric.compute_all(evaluation))
