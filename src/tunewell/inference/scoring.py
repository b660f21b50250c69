"""Evaluates a model on a file, for `eval` and `compare`."""

import gc
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tunewell.console import warn
from tunewell.data.cache import Cache
from tunewell.data.checks import survey
from tunewell.data.examples import Example, Examples
from tunewell.data.identities import Identities, among
from tunewell.data.labels import label_names, out_of_scope, targets
from tunewell.data.sources.stream import Rows
from tunewell.errors import Refused, plural
from tunewell.inference import missing_labels
from tunewell.inference.new_rows import NewRows
from tunewell.inference.predictor import Predictor
from tunewell.job import code
from tunewell.judging import copies, mistakes, outcomes, slices, verdict
from tunewell.metrics.evaluation import Evaluation
from tunewell.models import generation_config
from tunewell.models.fast import check
from tunewell.models.loading import model_loading
from tunewell.models.loading.libraries import quiet_libraries
from tunewell.prepare import slice_columns
from tunewell.prepare.examples import lineage_of
from tunewell.prepare.repeats import about_unknown
from tunewell.prepare.sources import OpenSource
from tunewell.prepare.tokenizing import (
    Skipped,
    read_corpus,
    reading_warnings,
    tokenize,
    usable_examples,
)
from tunewell.tasks.base import (
    ANSWER_METRICS,
    ReferenceTask,
    Task,
    count_rows,
    has_reference,
    own_keys,
    with_data,
)
from tunewell.tasks.evaluating import why_no_row_scores
from tunewell.tasks.saved import build_saved
from tunewell.training import precompute, runner


@dataclass
class Scored:
    """A model's evaluation on one file."""

    task: Task
    examples: Examples
    evaluation: Evaluation
    skipped: int
    was_trained_on: np.ndarray  # a flag for each example
    # This is False if tunewell didn't train the model, or if some of its training rows are unknown.
    knows_training_rows: bool
    observed: np.ndarray  # each scored row's observation number, which duplicates share
    trained_slices: list[str]  # the run's own `eval.slices`

    def result(self, details: bool) -> dict[str, Any]:
        """Return what `eval` reports. `details` adds the interval and the tables."""
        task, evaluation = self.task, self.evaluation
        in_scope = self.examples.in_scope()
        result: dict[str, Any] = evaluation.scores | {"rows": count_rows(task, in_scope)}
        if len(in_scope) < len(self.examples):
            result["out_of_scope_rows"] = len(self.examples) - len(in_scope)
        answered = verdict.answered_prompts(task, evaluation)
        if answered is not None:
            result["rows"] = verdict.scored_rows(task, self.examples, evaluation)
            result["answered"] = answered
            losses = evaluation.row_scores.get("loss") or self.examples
            if len(losses) != result["rows"]:
                result["loss_rows"] = len(losses)
        result["skipped"] = self.skipped
        if self.knows_training_rows or self.was_trained_on.any():
            result["trained_on"] = count_rows(task, self.examples.subset(self.was_trained_on))
        columns = task.job.eval.slices or (self._inherited_slices() if details else [])
        if columns:
            try:
                result["slices"] = slices.measure(task.metric, self.examples, evaluation, columns)
            except slices.LeftOut as reason:
                warn(str(reason))
        if not details:
            return result
        interval = verdict.interval_of(task.metric, evaluation, self.observed)
        if interval:
            result |= {"metric": task.metric.name, "interval": list(interval)}
        return result | mistakes.details(task, self.examples, evaluation)

    def _inherited_slices(self) -> list[str]:
        """Return those of the run's own `eval.slices` by which these rows can be scored."""
        if not self.trained_slices or why_no_row_scores(self.task):
            return []
        missing = slice_columns.missing(self.examples.cache, self.trained_slices)
        return [name for name in self.trained_slices if name not in {each for _, each in missing}]

    def outcomes(self) -> outcomes.Outcomes:
        """Return the per-row results that `compare` needs."""
        return outcomes.record(self.task, self.examples, self.evaluation, self.was_trained_on)

    def mistakes(self) -> list[dict[str, Any]]:
        """List the rows that the model got wrong, worst first."""
        if self.evaluation.cases is None:
            fix = (
                "Add eval.metric=exact_match"
                if "eval.samples" in own_keys(type(self.task))
                else "Leave it out"
            )
            raise Refused(f"--errors: the loss alone can't tell which rows are wrong. {fix}.")
        return mistakes.listed(self.task, self.examples, self.evaluation)


def evaluate(predictor: Predictor, new: NewRows, *, allows_missing_labels: bool = False) -> Scored:
    """Tokenize the rows, warn about any that the model has trained on, and evaluate them.

    With `allows_missing_labels`, a row whose label a built-in classifier lacks counts as wrong.
    Otherwise it is a bad row.
    """
    metric = new.job.eval.metric or ""
    is_asked_now = any(word.startswith("eval.metric=") for word in predictor.request.overrides)
    needs_answers = is_asked_now and (metric in ANSWER_METRICS or code.is_reference(metric))
    if (
        needs_answers
        and "eval.samples" in own_keys(predictor.task_class)
        and not new.job.eval.samples
    ):
        new.job.eval.samples = sys.maxsize  # every row
    media = predictor.spec.media
    new.expect_media(media.kind if media else None, alone=bool(predictor.spec.head.media))
    roles = new.roles_to_evaluate(predictor.task_name)
    rows, data = new.rows, new.job.data
    task = predictor.build_task(predictor.task_class, new.job, roles)
    chosen_metric = task.metric  # A metric that the task lacks is refused before any row is read.
    skipped: Skipped = []
    with quiet_libraries():
        cache = tokenize([(task, rows)])
        if new.job.eval.slices:
            slice_columns.require_scorable(task, [cache], new.job.eval.slices)
        meanings = _targets(task, cache)
        if meanings.kind == "tags":  # A tagger looks up the file's tags itself.
            task = with_data(task, targets=meanings)
        # A run's own key also suits a file that has no out-of-scope rows.
        if any(word.startswith("data.out_of_scope=") for word in predictor.request.overrides):
            out_of_scope.require_no_class(meanings)
            out_of_scope.require_rows(meanings, cache.label_cells)
        known = len(meanings.names)
        if allows_missing_labels and not code.is_reference(predictor.task_name):
            meanings = missing_labels.with_missing(meanings, cache.label_cells)
        examples = usable_examples(cache, meanings, data.on_bad_row, skipped)
        if data.corpus and "data.corpus" in task.keys:
            task = with_data(task, corpus=read_corpus(task, Rows(data.corpus, "corpus"), skipped))
        warnings = survey.about_skipped(skipped)
        warnings += survey.Cuts.of([examples]).warnings(task.max_length)
        warnings += survey.about_absent_labels(
            survey.absent_labels(examples, meanings), "evaluated"
        )
        warnings += reading_warnings(task, OpenSource(rows, roles), cache.tallies[0])
        lineage = lineage_of([predictor.spec.source])
        was_trained_on = np.zeros(len(examples), bool)
        if len(lineage.trained):
            was_trained_on = among(Identities(cache).of(examples), lineage.trained)
        if was_trained_on.any():
            seen = count_rows(task, examples.subset(was_trained_on))
            warnings.append(
                f"The model has trained on the input of {seen:,} of these "
                f"{plural(count_rows(task, examples), 'row')}, so these are not held-out scores."
            )
        if lineage.unknown:
            warnings.append(about_unknown(lineage.unknown))
        for warning in warnings:
            warn(warning)

        true = examples.labels
        if len(meanings.names) > known:
            examples.labels = missing_labels.without_missing(true, known)
        sample = examples.take(range(min(check.EXAMPLES, len(examples))))
        if has_reference(task):
            examples.labels = _reference_scores(predictor, task, examples, sample)
            gc.collect()  # Free the reference model before the trained one is loaded.
        engine = predictor.engine(task.head.probe_for(task.job), sample)
        if task.head.is_generative:
            config = generation_config.for_inference(task.spec, task.job)
            engine.network.core.generation_config = config
        evaluation = runner.evaluate(engine, task, examples)
        if len(meanings.names) > known:
            evaluation = missing_labels.rescored(evaluation, true, meanings, known)
    knows_training_rows = bool(len(lineage.trained)) and not lineage.unknown
    observed = verdict.observations_of(chosen_metric, examples, evaluation)
    if note := copies.note(observed):
        warn(note)
    trained = predictor.request.trained
    return Scored(
        task,
        examples,
        evaluation,
        len(skipped),
        was_trained_on,
        knows_training_rows,
        observed,
        trained_slices=(trained.eval.slices or []) if trained else [],
    )


def _targets(task: Task, cache: Cache) -> targets.Targets:
    """Map the file's label cells to the model's own classes."""
    if not task.head.has_classes:
        return task.targets
    if not set(task.head.label_roles) & set(task.roles):
        return targets.Targets()
    naming = task.job.data.labels
    if isinstance(naming, str):
        naming = label_names.from_file(Path(naming))
    if naming and label_names.names_of(naming) != task.targets.names:
        raise Refused("data.labels must name the model's own labels, in its order. Correct it.")
    naming = naming or task.targets.names
    texts = targets.spell(cache.label_cells, naming)
    inferred = targets.infer(task.targets.kind, texts, naming, task.job.data.label_separator)
    inferred.settings = task.targets.settings
    inferred.out_of_scope = task.targets.out_of_scope
    return inferred


def _reference_scores(
    predictor: Predictor, task: ReferenceTask, examples: Examples, sample: list[Example]
) -> np.ndarray:
    """Compute the reference log-probabilities, with the model that the run started from."""
    trained, name = predictor.request.trained, code.name_of(predictor.task_name)
    if trained is None or trained.task != predictor.task_name:
        raise Refused(
            f"Scoring these rows needs the reference model of a {name} run. Name such a run."
        )
    job = trained.model_copy(deep=True)
    job.trust_remote_code = predictor.spec.trust_remote_code
    if predictor.request.base and not Path(job.model).exists():
        job.model, job.revision = predictor.request.base, "main"
    spec = build_saved(job).spec
    if job.lora and not predictor.quantize:
        job.lora.quantize = None
        if not spec.source.base:  # a new adapter changes nothing yet
            job.lora = None

    def load(dtype: torch.dtype) -> Any:
        device = predictor.compute_plan.device
        return model_loading.for_training(
            spec, dtype, job=job, targets=task.targets, use_dropout=False, device=device
        )

    engine = predictor.start_engine(load, task.head.probe_for(task.job), sample)
    return precompute.reference(engine, task, examples, np.arange(len(examples)))
