"""The training loop. A step is a set of examples; workers and micro-batches only schedule it."""

import math
import time
from collections.abc import Callable

import numpy as np
from torch import Tensor

from tunewell.console import Bar, format_metrics, say
from tunewell.data.examples import Example
from tunewell.engines import Engine
from tunewell.errors import BadReward, Diverged, StepAbandoned, plural
from tunewell.hardware.cpu import heap
from tunewell.job.values import seconds_of
from tunewell.metrics.evaluation import Evaluation
from tunewell.prepare.examples import Prepared
from tunewell.runs.checkpoints import Checkpoints, State
from tunewell.runs.folder import RunFolder
from tunewell.tasks.base import CoupledTask, Task
from tunewell.tasks.metric_choice import Metric
from tunewell.training import gradient_cache, microbatches, oom, results, runner
from tunewell.training.callbacks import MetricsLog
from tunewell.training.loss_scale import LossScaler
from tunewell.training.step_log import StepLog, StepResult

LOSS = Metric("loss", higher_is_better=False)


class Trainer:
    """Runs the training loop on one worker, with its evaluations and checkpoints.

    Every worker has a trainer, which advances `state`. The main worker alone writes the metrics.
    """

    def __init__(
        self,
        prepared: Prepared,
        engine: Engine,
        folder: RunFolder,
        checkpoints: Checkpoints,
        log: MetricsLog,
        state: State,
    ) -> None:
        self.prepared, self.engine, self.folder = prepared, engine, folder
        self.checkpoints, self.log, self.state = checkpoints, log, state
        self.job, self.task, self.plan = prepared.job, prepared.task, prepared.plan
        self.scaler = LossScaler(state, enabled=engine.compute_plan.precision == "fp16")
        self.runner = runner.EngineRunner(engine, self.task, steps=self.plan.steps)
        # This stays None if the best step came before the run was resumed.
        self.best_evaluation: Evaluation | None = None
        self.bar = Bar("Training", self.plan.steps, first_line=True)
        self.step_log = StepLog(log, self.bar, self.plan.steps, reads_late=engine.reads_late)

    def run(self, stop_is_asked: Callable[[], bool]) -> bool:
        """Train until the last step or early stopping. Return False if asked to stop first."""
        try:
            with self.bar:
                finished = self._train_until(stop_is_asked)
        finally:
            self.checkpoints.finish()
        if finished and self.is_hopeless():
            say("Stopped early: it is behind the sweep's other trials.")
        elif finished and self.state.step < self.plan.steps:
            evaluations = plural(self.state.evaluations_without_gain, "evaluation")
            say(f"Stopped early: no gain in {evaluations}.")
        return finished

    def _train_until(self, stop_is_asked: Callable[[], bool]) -> bool:
        state, gaps, saved_at = self.state, heap.Gaps(), time.monotonic()
        saved_step = state.step
        if state.owes_evaluation:
            self.evaluate()
            self.save()
        while not self._is_over():
            try:
                self.train_step(state.step + 1)
            # Every worker raises these, before the step changes anything.
            except (BadReward, StepAbandoned):
                if state.step > saved_step:
                    self.save()
                raise
            state.step += 1
            gaps.after_step()
            self.checkpoints.finish(wait=False)

            is_best = False
            if "eval" in self.prepared.splits and self._is_due(self.job.eval.every):
                try:
                    is_best = self.evaluate()
                except (BadReward, StepAbandoned):
                    state.owes_evaluation = True
                    self.save()
                    raise
            # The workers' clocks and signals differ, so all save or stop if any one of them would.
            save_is_due = self._is_due(self.job.save.every, time.monotonic() - saved_at)
            votes = self.engine.world.gather({"save": save_is_due, "stop": stop_is_asked()})
            stopping = any(vote["stop"] for vote in votes)
            if any(vote["save"] for vote in votes) or is_best or stopping or self._is_over():
                gaps.give_back()
                self.save()
                saved_at, saved_step = time.monotonic(), state.step
            if stopping:
                return False
        return True

    def evaluate(self) -> bool:
        """Evaluate on the `eval` split, log the metrics, and return whether they are the best."""
        self.step_log.flush()
        state = self.state
        examples = self.prepared.splits["eval"]
        with np.errstate(invalid="ignore"):  # A model that gives NaN is reported below.
            evaluation = runner.evaluate(self.engine, self.task, examples)
        state.owes_evaluation = False
        scores = evaluation.scores
        if not math.isfinite(scores["loss"]):
            raise Diverged(f"The evaluation's loss is not finite at step {state.step}")
        gain, has_lower_loss = math.inf, True
        if state.best_scores:
            criterion = LOSS if self.job.eval.best_by == "loss" else self.task.metric
            gain = criterion.gain(scores[criterion.name], state.best_scores[criterion.name])
            has_lower_loss = scores["loss"] < state.best_scores["loss"]
        state.evaluations_without_gain = 0 if gain > 0 else state.evaluations_without_gain + 1
        # Accuracy often ties on a small set, and then the loss decides.
        is_best = gain > 0 or (gain == 0 and has_lower_loss)
        if is_best:
            state.best_step, state.best_scores = state.step, scores
            self.best_evaluation = evaluation
        self.log.add({"step": state.step} | {f"eval/{k}": v for k, v in scores.items()})
        if self.engine.world.is_main and is_best:
            results.save_details(self.folder, self.task, examples, evaluation, state.step)
        remark = " (best so far)" if is_best else ""
        say(f"Step {state.step}: {format_metrics(scores)}{remark}")
        return is_best

    def save(self) -> None:
        """Write a checkpoint of the weights and the optimizer state."""
        self.step_log.flush()  # This raises if the loss or gradient was not finite.
        engine, world = self.engine, self.engine.world
        weights = world.as_activity(engine.weights())
        optimizer_state = world.as_activity(engine.optimizer_state())
        self.checkpoints.save(self.state, weights, optimizer_state)

    def restore(self) -> None:
        """Load the weights and optimizer state of the step in `state`, if the run is resuming."""
        step = self.state.step
        if step:
            self.engine.restore(
                self.checkpoints.load(step, "weights"), self.checkpoints.load(step, "optimizer")
            )

    def _is_over(self) -> bool:
        is_out_of_patience = self.state.evaluations_without_gain >= (
            self.job.eval.patience or math.inf
        )
        return self.state.step >= self.plan.steps or is_out_of_patience or self.is_hopeless()

    def is_hopeless(self) -> bool:
        """Tell whether this is a sweep's trial that has fallen behind the other trials."""
        state, trial, metric = self.state, self.job.trial, self.task.metric
        if not (trial and state.best_scores) or state.step == self.plan.steps:
            return False
        bars = [score for share, score in trial.bar if share <= state.step / self.plan.steps]
        is_behind = bool(bars) and metric.gain(state.best_scores[metric.name], bars[-1]) < 0
        return is_behind and self._is_due(self.job.eval.every)

    def _is_due(self, every: int | str, seconds_waited: float = 0.0) -> bool:
        """Tell whether an interval of steps, epochs or time ends with the current step."""
        step = self.state.step
        if step == self.plan.steps:
            return True
        if isinstance(every, int):
            return step % every == 0
        if every == "epoch":
            return self.plan.ends_epoch(step)
        return seconds_waited >= seconds_of(every)

    def train_step(self, step: int) -> None:
        """Run one optimizer step: accumulate its micro-batches' gradients, clip, update and log."""
        engine, task, started = self.engine, self.task, time.perf_counter()
        key = (self.job.train.seed, step)  # fixes every random draw of the step
        examples = self.prepared.splits["train"].take(self.plan.examples(step))
        prepared = task.prepare_step(self.runner, examples, *key)
        examples = prepared.examples
        learning_rate = self.plan.learning_rate(step)
        if engine.network.media and step < self.plan.steps:
            following = self.prepared.splits["train"].take(self.plan.examples(step + 1))
            first = microbatches.split(engine, following)[0]
            engine.network.media.read_ahead(first.examples, (self.job.train.seed, step + 1))
        self.scaler.start_step(step)
        while True:  # repeated only if memory runs out, or if scaled fp16 gradients overflow
            loss_scale = self.scaler.scale
            with oom.Catcher() as out_of_memory:
                sums = forward_backward(engine, task, examples, key, loss_scale)
                grad_norm = engine.update(learning_rate, loss_scale)  # clips, then updates
                result = StepResult(engine, sums, grad_norm, loss_scale)
            if out_of_memory.cause:
                longest = microbatches.longest(task, examples)
                oom.make_room(engine, self.folder, self.job.compute, longest, out_of_memory.cause)
            elif not self.scaler.back_off_if_overflowed(result):
                break
        self.step_log.add(step, examples, learning_rate, result, started, prepared.metrics)


def forward_backward(
    engine: Engine, task: Task, examples: list[Example], key: tuple[int, int], loss_scale: float = 1
) -> dict[str, Tensor]:
    """Accumulate a step's gradients over this worker's micro-batches.

    Return this worker's part of the loss and of any further terms, by name, multiplied by
    `loss_scale`. `key` is the seed and the step's number, which fix the dropout masks.
    """
    # Each micro-batch is divided by the whole step's count of targets, never by its own.
    loss_weight = loss_scale / float(np.sum([example.num_targets for example in examples]))
    if isinstance(task, CoupledTask):
        return {"loss": gradient_cache.forward_backward(engine, task, examples, key, loss_weight)}
    sums = microbatches.LossSums(engine, task)
    for micro_batch in microbatches.reading_ahead(
        engine, microbatches.split(engine, examples), key
    ):
        loss = engine.forward(sums.loss, micro_batch.examples, key, micro_batch.is_last)
        weight = engine.scalar(0.0 if micro_batch.is_filler else loss_weight)
        sums.add(weight)
        engine.backward(loss * weight)
    return sums.totals
