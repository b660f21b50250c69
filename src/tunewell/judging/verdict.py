"""Builds a finished run's verdict: its score beside baselines, and advice on plain problems."""

import math
import statistics
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from tunewell.data.examples import Examples
from tunewell.data.folds import Folds
from tunewell.errors import Failed, plural
from tunewell.judging import baselines, copies, intervals, tfidf
from tunewell.metrics.evaluation import Baseline, Evaluation
from tunewell.tasks.base import REWARD, CoupledTask, Task, count_rows
from tunewell.tasks.metric_choice import Metric

PREFIX = "verdict/"  # The verdict's keys in the summary start with this.
NOTHING_EVALUATED = (
    "Nothing was evaluated, so its quality is unknown. Give rows in data.eval, or hold some "
    "out with data.holdout if no earlier run has trained on them."
)
# It replaces all other findings, since they would judge a model that is only half trained.
PRUNED = (
    "The sweep pruned this trial: it was behind the other trials, and was stopped early. "
    "Its scores are those of an unfinished model."
)
STILL_IMPROVING = "It was still improving when it ended. Try more train.epochs."
KEPT_THE_START = (
    "Training did not beat its starting point, so the model is the frozen one with a fitted head. "
    "For a better one, add rows, or try another model or a lower train.learning_rate."
)
FEWEST_ROWS = 30
WIDEST_INTERVAL = 0.15  # as a share of the metric's scale
SECONDS_FOR_A_USERS_METRIC = 5


@dataclass
class Verdict:
    """A run's final score, with its confidence interval, baselines' scores and advice.

    `frozen` is the score of the frozen model under a fitted head, before any step. `findings` are
    sentences about problems, and what to try.
    """

    metric: str
    higher_is_better: bool
    split: str
    rows: int
    source: str  # the rows' files; empty for a holdout
    score: float
    interval: list[float] | None = None
    baseline: float | None = None
    baseline_method: str | None = None
    tfidf: float | None = None
    tfidf_sample: int | None = None  # how many rows TF-IDF learned from, if not all
    tfidf_left_out: str | None = None  # why TF-IDF has no score
    frozen: float | None = None
    frozen_sample: int | None = None  # how many rows its head learned from, if not all
    untuned: float | None = None
    teacher: float | None = None
    has_new_head: bool = False
    # A repeat is a row whose input was trained on, by this run or by one of its ancestors.
    repeats_left_out: int | None = None
    score_with_repeats: float | None = None
    repeats_scored: int | None = None
    folds: int | None = None  # how many, if the run is cross-validated
    cross_validated: float | None = None  # the score of their pooled outputs
    cross_validated_rows: int | None = None  # how many rows they score, if not all
    fold_scores: list[float] | None = None
    fits_thresholds: bool | None = None  # on those outputs
    findings: list[str] = field(default_factory=list)

    def to_summary(self) -> dict[str, Any]:
        """Return the fields that are not None, as entries for the run's summary."""
        return {PREFIX + key: value for key, value in asdict(self).items() if value is not None}

    @classmethod
    def from_summary(cls, summary: dict[str, Any]) -> "Verdict | None":
        """Rebuild the verdict from a run's summary, or return None if that has no score."""
        known = {
            key: summary[PREFIX + key] for key in cls.__annotations__ if PREFIX + key in summary
        }
        if summary.get("pruned"):
            known["findings"] = [PRUNED]
        return cls(**known) if known.get("score") is not None else None

    def lines(self) -> list[str]:
        """Return sentences that state the score and its baselines, without the findings."""
        score = f"{self.metric} {figure(self.score)}"
        if self.interval:
            score += f" (95% interval {' to '.join(map(figure, self.interval))})"
        rows = f"{plural(self.rows, f'{self.split} row')} of {self.source}"
        if not self.source:
            rows = plural(self.rows, "held-out row")
        if self.split == "eval" and self.folds:
            rows = f"{plural(self.rows, 'training row')}, by {self.folds}-fold cross-validation"
            rows += ", which also chose the thresholds" * bool(self.fits_thresholds)
        elif self.split == "eval":
            rows += ", which also chose the model"
        lines = [f"{score} on {rows}."]
        if self.repeats_left_out:
            lines[0] += f" That leaves out {_repeats(self.repeats_left_out)}."
        if self.repeats_left_out and self.score_with_repeats is not None:
            lines[0] += f" On all rows it gets {figure(self.score_with_repeats)}."
        if self.repeats_scored:
            lines[0] += (
                f" That is no held-out score: the {self.split} data has "
                f"{_repeats(self.repeats_scored)}."
            )
        if self.folds:
            lines.append(self._about_folds())
        others = []
        if self.baseline is not None:
            others.append(f"{self.baseline_method} gets {figure(self.baseline)}.")
        if self.tfidf is not None:
            others.append(f"TF-IDF with a linear model gets {figure(self.tfidf)}.")
        if self.tfidf_sample:
            others.append(f"It learned from a sample of {self.tfidf_sample:,} training rows.")
        if self.tfidf_left_out:
            others.append(f"TF-IDF is left out, since {self.tfidf_left_out}.")
        if self.frozen is not None:
            others.append(f"The frozen model with a fitted head gets {figure(self.frozen)}.")
        if self.frozen_sample:
            others.append(f"That head learned from {self.frozen_sample:,} training rows.")
        if self.untuned is not None:
            others.append(f"The untuned model gets {figure(self.untuned)}.")
        elif self.has_new_head and self.frozen is None:
            others.append("The untuned model has no head for this, and could only guess.")
        if self.teacher is not None:
            others.append(f"The teacher gets {figure(self.teacher)}.")
        return [*lines, " ".join(others)] if others else lines

    def _about_folds(self) -> str:
        """Describe the cross-validation: where its score comes from, and how the folds differ."""
        line = "Each row was scored by a model that trained without it, and the saved one on all."
        if self.split != "eval" and self.cross_validated is not None:
            rows = "the training rows"
            if self.cross_validated_rows:
                rows = f"the {plural(self.cross_validated_rows, 'training row')} that are new to it"
            line = (
                f"By {self.folds}-fold cross-validation on {rows}, it gets "
                f"{figure(self.cross_validated)}."
            )
        if self.fold_scores:
            line += (
                f" The folds score from {figure(min(self.fold_scores))} to "
                f"{figure(max(self.fold_scores))}, with a standard deviation of "
                f"{figure(statistics.stdev(self.fold_scores))}."
            )
        return line


def _repeats(count: int) -> str:
    return f"{plural(count, 'row')} whose input was also trained on"


def figure(value: float) -> str:
    """Format a score with four decimals, or with two if its magnitude is 10 or more."""
    return f"{value:.4f}" if abs(value) < 10 else f"{value:,.2f}"


def judge(
    task: Task,
    splits: dict[str, Examples],
    split: str,
    evaluation: Evaluation,
    untuned: dict[str, float],
    history: list[dict[str, Any]],
    best_step: int,
    *,
    frozen: float | None = None,
    seconds_for_tfidf: float = 0,
    folds: Folds | None = None,
) -> Verdict:
    """Build the verdict on a run's best model, from its `evaluation` on one of the splits.

    Args:
        untuned: The scores before tuning, by keys such as `eval/loss`.
        history: The lines of `metrics.jsonl`.
        best_step: This is 0 if the run has kept its fitted starting point.
        frozen: The score of the frozen model under a fitted head, on the same rows.
        seconds_for_tfidf: From `tfidf.allowance`. With 0, that baseline is not fitted.
        folds: Those of a cross-validated run, whose `eval` split is made of its training rows.
    """
    metric, examples = task.metric, splits[split]
    is_held_out = split == "eval" and task.job.data.eval is None
    baseline = None
    if splits["train"].has_label.any():
        with suppress(Failed):  # A user's metric may fail on a constant prediction.
            if folds and split == "eval" and not task.head.scores_labels:
                baseline = _baseline_by_folds(task, splits["train"], folds)
            else:
                baseline = task.baseline(splits["train"].labelled(), examples)
    observed = observations_of(metric, examples, evaluation)
    interval = interval_of(metric, evaluation, observed)
    verdict = Verdict(
        metric.name,
        metric.higher_is_better,
        split,
        rows=scored_rows(task, examples, evaluation),
        source="" if is_held_out else ", ".join(each.title for each in examples.cache.sources),
        score=evaluation.scores[metric.name],
        interval=list(interval) if interval else None,
        baseline=baseline.score if baseline else None,
        baseline_method=baseline.method if baseline else None,
        frozen=frozen,
        untuned=untuned.get(f"{split}/{metric.name}"),
        has_new_head=not task.head.is_generative and not task.scores_untuned_model,
    )
    if folds:
        verdict.folds = folds.count
        verdict.fits_thresholds = (
            task.targets.kind == "multiple" and task.job.eval.threshold == "auto"
        )
    about_tfidf = None
    if seconds_for_tfidf and baselines.apply_to(task, splits["train"]):
        try:
            rival = tfidf.measure(task, splits, split, seconds_for_tfidf, folds)
        except baselines.LeftOut as reason:
            verdict.tfidf_left_out = str(reason)
        else:
            verdict.tfidf = rival.score
            verdict.tfidf_sample = rival.sample_size
            about_tfidf = _beside_tfidf(verdict, metric, evaluation, rival, observed)
    about_frozen = _beside_frozen(verdict, task) or (KEPT_THE_START if best_step == 0 else None)
    if not task.loss_shows_progress:
        history = [line for line in history if "loss" not in line]
    overfitting = _about_overfitting(history, best_step)
    # No two findings may advise opposite changes.
    wants_more_epochs = (
        not _is_no_better(verdict, metric, verdict.untuned)
        and not about_frozen
        and not _is_perfect(verdict, evaluation)
        and _is_still_improving(verdict, metric, history, best_step)
    )
    findings = [
        *evaluation.findings,
        _beside_others(verdict, metric, evaluation, overfits=bool(overfitting)),
        about_tfidf,
        about_frozen,
        overfitting,
        STILL_IMPROVING if wants_more_epochs else None,
        copies.note(observed),
        _about_the_size(verdict, task, copies.count(observed)),
    ]
    verdict.findings = [finding for finding in findings if finding]
    return verdict


def _baseline_by_folds(task: Task, train: Examples, folds: Folds) -> Baseline | None:
    """Return the task's baseline as a mean over the folds, since it may learn rows by heart."""
    scores = []
    sizes = []
    for others, held in folds.splits(train):
        baseline = task.baseline(others, held)
        if baseline is None:
            return None
        scores.append(baseline.score)
        sizes.append(len(held.in_scope()))
    return baseline and Baseline(baseline.method, float(np.average(scores, weights=sizes)))


def answered_prompts(task: Task, evaluation: Evaluation) -> int | None:
    """Count the prompts that the model answered in an evaluation, or return None if there are none.

    The generation metrics come from those prompts alone, and not from the whole split.
    """
    for name in ("exact_match", REWARD):
        if task.head.is_generative and name in evaluation.row_scores:
            return len(evaluation.row_scores[name])
    return None


def scored_rows(task: Task, examples: Examples, evaluation: Evaluation) -> int:
    """Count the rows, queries or answers from which the task's main metric was computed."""
    metric = task.metric
    rows = evaluation.row_scores.get(metric.name)
    if metric.function:
        return answered_prompts(task, evaluation) or count_rows(task, examples.in_scope())
    if rows is None or (metric.name == "loss" and isinstance(task, CoupledTask)):
        return len(examples)  # A contrastive loss has one value for a whole group of rows.
    return len(rows)


def positions_of(metric: Metric, examples: Examples, evaluation: Evaluation) -> np.ndarray | None:
    """Return the position of the example of each row behind the metric, or None if unknown."""
    if not metric.function:
        rows = evaluation.row_scores.get(metric.name)
        return None if rows is None else rows.positions
    if evaluation.cases and len(evaluation.cases.positions) == len(evaluation.predictions):
        return evaluation.cases.positions
    in_scope = np.flatnonzero(~examples.is_out_of_scope)
    return in_scope if len(in_scope) == len(evaluation.predictions) else None


def observations_of(metric: Metric, examples: Examples, evaluation: Evaluation) -> np.ndarray:
    """Return an observation number for each row behind the metric. Duplicates share one."""
    positions = positions_of(metric, examples, evaluation)
    if positions is None:
        if metric.function:
            return np.arange(len(evaluation.predictions))
        positions = np.arange(len(examples))
    return copies.observations(copies.originals_of(examples), positions)


def interval_of(
    metric: Metric, evaluation: Evaluation, observed: np.ndarray
) -> intervals.Interval | None:
    """Return the metric's 95% confidence interval, or None if there is none.

    `observed` has each row's observation number, from `observations_of`.
    """
    if metric.function:
        return _interval_of_users_metric(metric, evaluation, observed)
    rows = evaluation.row_scores.get(metric.name)
    return None if rows is None else intervals.of_score(rows, metric.name, observed)


def _interval_of_users_metric(
    metric: Metric, evaluation: Evaluation, observed: np.ndarray
) -> intervals.Interval | None:
    """Return a bootstrap interval for the user's metric function, or None.

    A slow function, such as one that asks another model, gets no interval.
    """

    def score(rows: np.ndarray) -> float:
        predictions = [evaluation.predictions[row] for row in rows]
        references = [evaluation.references[row] for row in rows]
        try:
            return metric.compute(Evaluation({}, {}, predictions, references))
        except Failed:  # a resample may lack a class that it needs
            return math.nan

    rows, started = len(evaluation.predictions), time.perf_counter()
    score(np.arange(rows))
    if (time.perf_counter() - started) * intervals.MIN_RESAMPLES > SECONDS_FOR_A_USERS_METRIC:
        return None
    return intervals.of_function(score, observed)


def _is_no_better(verdict: Verdict, metric: Metric, other: float | None) -> bool:
    """Return whether there is an `other` score, and the verdict's score fails to beat it."""
    return other is not None and metric.gain(verdict.score, other) <= 1e-9


def _is_perfect(verdict: Verdict, evaluation: Evaluation) -> bool:
    """Whether no model could score higher on these rows. A reward has no known best value."""
    rows = evaluation.row_scores.get(verdict.metric)
    if rows is None or not verdict.higher_is_better or verdict.metric.startswith(REWARD):
        return False
    return verdict.score >= intervals.range_of(rows, verdict.metric)[1] - 1e-9


def _beside_others(
    verdict: Verdict, metric: Metric, evaluation: Evaluation, *, overfits: bool
) -> str | None:
    """Return advice if the model fails to beat the trivial baseline or the untuned model."""
    is_base_as_good = _is_no_better(verdict, metric, verdict.untuned)
    if is_base_as_good and _is_perfect(verdict, evaluation):
        return (
            "The base model is as good: it already has the best possible score, so these rows "
            f"can't show a gain. Give harder rows in data.{verdict.split}."
        )
    fix = "Try more train.epochs or another train.learning_rate"
    if overfits:
        fix = "Try another train.learning_rate"
    if _is_no_better(verdict, metric, verdict.baseline):
        return (
            f"It is no better than the baseline. {fix}, "
            "and check data.columns with `tunewell plan`."
        )
    if is_base_as_good:
        return "The base model is as good. Try a lower train.learning_rate, or more rows."
    low, high = verdict.interval or (math.inf, math.inf)
    if verdict.baseline is not None and low <= verdict.baseline <= high:
        return f"It may be no better than the baseline, which lies within the interval. {fix}."
    return None


def _beside_tfidf(
    verdict: Verdict,
    metric: Metric,
    evaluation: Evaluation,
    rival: baselines.Result,
    observed: np.ndarray,
) -> str | None:
    """Return advice if TF-IDF has the better score. The two are compared row by row."""
    lead = metric.gain(rival.score, verdict.score)
    if lead <= 1e-9:
        return None
    noise = _beside_the_interval(verdict, rival.score)
    ours = evaluation.row_scores.get(metric.name)
    theirs = rival.evaluation.row_scores.get(metric.name)
    if ours is not None and theirs is not None and not metric.function:
        difference = intervals.of_difference(ours, theirs, metric.name, observed)
        if difference:
            is_noise = difference[0] <= 0 <= difference[1]
            noise = ", which may be noise" if is_noise else ", which is more than noise"
    return (
        f"TF-IDF beats it by {figure(lead)}{noise}. Try a model that knows these texts' language "
        "and subject, more rows, or a higher data.max_length if texts are cut. "
        "Or use TF-IDF, which is far cheaper to run."
    )


def _beside_frozen(verdict: Verdict, task: Task) -> str | None:
    """Return advice if the frozen model under a fitted head scores better than the trained one."""
    if verdict.frozen is None:
        return None
    lead = task.metric.gain(verdict.frozen, verdict.score)
    if lead <= 1e-6:
        return None
    if "text_pair" in task.roles:
        advice = "That baseline embeds each text alone, which needs far fewer rows. Add rows"
        if task.targets.kind == "number":
            advice += ", or set task=embed if the scores are similarities"
    elif task.job.lora and not task.head.media:
        advice = "An adapter can't add the layer that averages the tokens. Leave lora out"
    elif not task.job.train.fit_head and not task.head.media:
        advice = "To start from such a head, set train.fit_head=true"
    else:
        advice = "Try a lower train.learning_rate, or more rows"
    noise = _beside_the_interval(verdict, verdict.frozen)
    return f"The frozen model beats it by {figure(lead)}{noise}. {advice}."


def _beside_the_interval(verdict: Verdict, other: float) -> str:
    """Return a clause on whether another score differs by noise, where rows can't be paired."""
    if not verdict.interval:
        return ""
    low, high = verdict.interval
    return ", which is within the interval" if low <= other <= high else ", beyond the interval"


def _evaluations(history: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the lines of metrics that hold an evaluation, except that of step 0."""
    return [line for line in history if line.get("eval/loss") is not None and line["step"]]


def _about_overfitting(history: list[dict[str, Any]], best_step: int) -> str | None:
    """Return advice if the evaluation loss rose while the training loss kept falling."""
    evaluations = _evaluations(history)
    if not evaluations:
        return None
    last, lowest = evaluations[-1], min(evaluations, key=lambda line: line["eval/loss"])
    rise = last["eval/loss"] - lowest["eval/loss"]
    if (
        best_step < last["step"]
        and rise > 0.1 * abs(lowest["eval/loss"])
        and _training_loss_fell(history, lowest["step"])
    ):
        return (
            f"It overfits: the evaluation's loss rose from {figure(lowest['eval/loss'])} at step "
            f"{lowest['step']:,} to {figure(last['eval/loss'])}. The best step was kept. "
            "Try fewer train.epochs, or eval.patience, and above all more rows."
        )
    return None


def _is_still_improving(
    verdict: Verdict, metric: Metric, history: list[dict[str, Any]], best_step: int
) -> bool:
    """Return whether the last evaluation was the best, and the run was still gaining clearly."""
    evaluations = _evaluations(history)
    if not evaluations or best_step < evaluations[-1]["step"]:
        return False
    last = evaluations[-1]
    if len(evaluations) == 1:
        return _training_loss_fell(history, last["step"] * 3 // 4)
    before, key = evaluations[-2], f"eval/{metric.name}"
    noise = (verdict.interval[1] - verdict.interval[0]) / 2 if verdict.interval else math.inf
    fall = before["eval/loss"] - last["eval/loss"]
    return fall > 0.05 * abs(before["eval/loss"]) or metric.gain(last[key], before[key]) > noise


def _training_loss_fell(history: list[dict[str, Any]], step: int) -> bool:
    """Return whether the mean training loss after `step` is over 10% lower than before it.

    The steps after it are compared with equally many just before.
    """
    later = [line["loss"] for line in history if "loss" in line and line["step"] > step]
    earlier = [line["loss"] for line in history if "loss" in line and line["step"] <= step]
    if not later or not earlier:
        return False
    before = statistics.fmean(earlier[-len(later) :])
    return before - statistics.fmean(later) > 0.1 * abs(before)


def _about_the_size(verdict: Verdict, task: Task, copied: int) -> str | None:
    """Return advice if there are too few distinct rows, or the interval is too wide.

    `copied` is the number of scored rows that duplicate another.
    """
    scale = max(abs(verdict.score), abs(verdict.baseline or 0), float(verdict.higher_is_better))
    if verdict.metric in ("chrf", "bleu"):
        scale = 100
    low, high = verdict.interval or (0, 0)
    if verdict.rows - copied >= FEWEST_ROWS and high - low <= WIDEST_INTERVAL * scale:
        return None
    fix = (
        f"Give more rows in data.{verdict.split}"
        if verdict.source
        else "Raise data.holdout, or give data.eval"
    )
    if verdict.folds and verdict.split == "eval":
        fix = "Add rows"
    if verdict.rows == task.job.eval.samples:
        fix = "Raise eval.samples"
    rows = plural(verdict.rows - copied, "different row" if copied else "row")
    return f"With {rows}, the evaluation is too small to tell much. {fix}."
