"""Makes sure, before the first trial, that a sweep's scores can be compared with each other.

They can if every trial is scored on the same rows, against the same answers, by a metric whose
scale doesn't depend on a searched key. What a key does to a metric is known from its name. What it
does to the rows and their tokens is found out by preparing the data with each of its values.
"""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tunewell.console import muted, say
from tunewell.data.columns import ANSWER_ROLES
from tunewell.errors import Refused
from tunewell.job import text
from tunewell.job.schema import Job
from tunewell.tasks.base import REWARD
from tunewell.workflows.sweep.jobs import trial_job

# These keys change what the model is asked to do, so no metric can compare the trials.
CHANGE_THE_QUESTION = (
    "task",
    "data.label_type",
    "data.label_separator",
    "data.target_language",
    "data.corpus",
    "train.mask_rate",
    "grpo.temperature",  # The evaluation samples at this temperature too.
    *(f"data.columns.{role}" for role in (*ANSWER_ROLES, "positive")),
)
SCALE_THE_PREFERENCE_LOSS = ("train.loss", "train.beta", "train.gamma")
SCALE_THE_REWARD = ("grpo.weights", "grpo.rewards")
CHOOSE_THE_PROMPTS = ("eval.samples", "eval.turns")
MAY_CHANGE_THE_EXAMPLES = ("data", "model", "revision", "train.seed")
CHOOSE_THE_HOLDOUT = ("data.holdout", "data.group_by", "data.train", "train.seed")
LOSSES = ("loss", "perplexity")


@dataclass(frozen=True)
class _Scoring:
    """What the trials with one value of a key would be scored on."""

    metric: str
    learns_preferences: bool  # Then its accuracy compares whole answers, and counts no tokens.
    scores_answers: bool  # Whether the task has metrics of generated answers.
    fills_masks: bool
    is_held_out: bool
    rows: frozenset[tuple[Any, ...]]  # each by its file and line
    tokens: str  # a hash of the tokens that count in the loss


def ranked_fairly(job: Job) -> Job:
    """Return the job with a metric that can rank its sweep's trials, or refuse the sweep.

    The default metric becomes accuracy if a searched key changes the scale of a preference loss.
    """
    assert job.sweep
    metric = job.eval.metric and job.eval.metric.removeprefix("eval/")
    first_values = {key: _values(candidates)[0] for key, candidates in job.sweep.space.items()}
    needs_accuracy = None
    for key, candidates in job.sweep.space.items():
        jobs = _jobs(job, first_values, key, _values(candidates))
        changed = _changed_keys(jobs)
        _require_same_question(changed, metric)
        needs_accuracy = needs_accuracy or _first_of(changed, SCALE_THE_PREFERENCE_LOSS)
        if not _first_of(changed, MAY_CHANGE_THE_EXAMPLES):
            continue
        scorings = list(_scorings(jobs))
        if job.ray and not scorings:  # Only its cluster can read the data, or the model.
            _require_same_rows_by_name(job, changed, metric)
        _require_same_rows(key, scorings)
        if len({scoring.tokens for scoring in scorings}) > 1:
            if scorings[0].learns_preferences:
                needs_accuracy = needs_accuracy or key
            else:
                _require_metric_without_tokens(key, scorings[0])

    if needs_accuracy and metric in ("loss", "margin"):
        raise _refusal(needs_accuracy, f"the scale of the {metric}", "Set eval.metric=accuracy")
    if needs_accuracy and metric is None:
        say(f"The trials are ranked by accuracy, since {needs_accuracy} changes the loss's scale.")
        return job.model_copy(update={"eval": job.eval.model_copy(update={"metric": "accuracy"})})
    return job


def _values(candidates: list[Any] | dict[str, Any]) -> list[Any]:
    """Returns the values of a list, or the two ends of a range."""
    if isinstance(candidates, dict):
        return list(next(iter(candidates.values())))
    return candidates


def _jobs(job: Job, first_values: dict[str, Any], key: str, values: list[Any]) -> list[Job]:
    """Return a job for each value of `key`, with the other searched keys at their first values."""
    jobs = []
    for value in values:
        try:
            jobs.append(trial_job(job, first_values | {key: value}))
        except Refused:  # Only the combination is invalid: each value alone has been checked.
            jobs.append(trial_job(job, {key: value}))
    return jobs


def _changed_keys(jobs: list[Job]) -> list[str]:
    """Returns the dotted keys in which the jobs differ. A searched key may be a whole section."""
    settings = [dict(text.flat(job.model_dump(exclude_none=True))) for job in jobs]
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if any(each.get(key) != settings[0].get(key) for each in settings)]


def _first_of(changed: list[str], names: tuple[str, ...]) -> str | None:
    """Returns the first changed key that is one of `names`, or lies in such a section."""
    sections = tuple(f"{name}." for name in names)
    return next((key for key in changed if key in names or key.startswith(sections)), None)


def _require_same_question(changed: list[str], metric: str | None) -> None:
    """Refuse searched keys that change what the metric measures, its scale or its prompts."""
    if key := _first_of(changed, (*CHANGE_THE_QUESTION, "eval.metric")):
        raise _refusal(key, "what the score measures", "Run one sweep for each of its values")
    if (key := _first_of(changed, SCALE_THE_REWARD)) and metric in (None, REWARD, "loss"):
        fix = "Rank by one reward that all trials have, with eval.metric=reward/NAME"
        raise _refusal(key, "the scale of the reward", fix)
    if key := _first_of(changed, CHOOSE_THE_PROMPTS):
        raise _refusal(key, "which prompts are scored", "Give it one value in the job")


def _scorings(jobs: list[Job]) -> Iterator[_Scoring]:
    """Yield how each job would be scored: by which metric, and on which rows and tokens.

    This prepares the job's data, which its trial then finds in the token cache. A job that is
    refused, or has no evaluation rows, is skipped.
    """
    from tunewell.models.loading.libraries import quiet_libraries
    from tunewell.prepare.examples import prepare
    from tunewell.prepare.inputs import open_inputs
    from tunewell.tasks.base import own_keys

    for job in jobs:
        # A job that is refused becomes a failed trial, which says why and has no score.
        with suppress(Refused), muted(), quiet_libraries():
            prepared = prepare(open_inputs(job))
            examples = prepared.splits.get("eval")
            if examples is None:
                continue
            digest = hashlib.sha256()
            for example in examples.all():
                if "loss_mask" in example.fields:
                    digest.update(example.tokens[example.fields["loss_mask"] > 0].tobytes())
            yield _Scoring(
                metric=prepared.task.metric.name,
                learns_preferences="train.beta" in own_keys(type(prepared.task)),
                scores_answers="eval.turns" in own_keys(type(prepared.task)),
                fills_masks=prepared.task.head.reads_mask_token,
                is_held_out=prepared.job.data.eval is None,
                rows=frozenset(tuple(examples.cache.place(each).values()) for each in examples.ids),
                tokens=digest.hexdigest(),
            )


def _require_same_rows(key: str, scorings: list[_Scoring]) -> None:
    """Refuse to search `key` if its values lead to different metrics or evaluation rows."""
    if len({scoring.metric for scoring in scorings}) > 1:
        raise _refusal(key, "the metric", "Set eval.metric to one that all trials have")
    if len({scoring.rows for scoring in scorings}) > 1:
        fix = "Search only values under which the same rows of data.eval are scored"
        if any(scoring.is_held_out for scoring in scorings):
            fix = "Put the rows to score in a file of their own, and name it in data.eval"
        raise _refusal(key, "which rows are scored", fix)


def _require_same_rows_by_name(job: Job, changed: list[str], metric: str | None) -> None:
    """Refuse searched keys that usually change the scored rows or tokens, judging by their names.

    This is the fallback when only the cluster can read the data.
    """
    if key := _first_of(changed, ("data.eval",)):
        raise _refusal(key, "which rows are scored", "Give it one value in the job")
    if job.data.eval is None and (key := _first_of(changed, CHOOSE_THE_HOLDOUT)):
        raise _refusal(key, "which rows are held out", "Name the rows to score in data.eval")
    key = _first_of(changed, ("model", "data.template", "data.max_length", "data.loss_on"))
    if key and metric in (None, *LOSSES):
        fix = "Set eval.metric to another metric, such as accuracy or chrf"
        raise _refusal(key, "which tokens a loss counts", fix)


def _require_metric_without_tokens(key: str, scoring: _Scoring) -> None:
    """Refuse to sweep over `key`, which changes the tokens, if the metric is a mean over tokens.

    Such a mean is lower for some tokenizers, templates and lengths than for others, so it can't
    rank the trials.
    """
    cause = f"the tokens over which the {scoring.metric} is averaged"
    if scoring.fills_masks:  # Every metric of a masked language model is such a mean.
        raise _refusal(key, cause, "Run one sweep for each of its values")
    if scoring.metric in LOSSES:
        fix = "Set eval.metric to another of the task's metrics"
        if scoring.scores_answers:
            fix = "If the rows have replies, rank by the model's own with eval.metric=chrf"
        raise _refusal(key, cause, fix)


def _refusal(key: str, effect: str, fix: str) -> Refused:
    return Refused(
        f"sweep.space: {key} changes {effect}, so the trials' scores could not be compared. "
        f"{fix}, or remove the key from sweep.space."
    )
