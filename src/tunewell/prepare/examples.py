"""Tokenizes a job's sources and divides them into splits."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from tunewell.console import muted, warn
from tunewell.data.cache import Cache
from tunewell.data.checks import survey
from tunewell.data.columns import Roles
from tunewell.data.examples import Examples, segments_of
from tunewell.data.identities import Identities, distinct
from tunewell.data.labels import label_names
from tunewell.data.labels.out_of_scope import require_rows
from tunewell.data.labels.targets import Targets
from tunewell.data.mixture import Mixture
from tunewell.data.rows import folded
from tunewell.data.steps import StepPlan
from tunewell.errors import Refused
from tunewell.hardware.compute_plan import count_workers
from tunewell.hardware.memory import Workload
from tunewell.job import code, zero
from tunewell.job.schema import Job
from tunewell.models import adapters, freezing, languages, quantized
from tunewell.models.loading.source import ModelSource
from tunewell.models.spec import ModelSpec
from tunewell.prepare import lineage, out_of_scope, slice_columns, starting_point
from tunewell.prepare.fingerprints import media_key, media_kind_of, of_inputs, require_unchanged
from tunewell.prepare.holding_out import RARE_LABELS
from tunewell.prepare.inputs import Inputs, open_inputs
from tunewell.prepare.lineage import Lineage
from tunewell.prepare.repeats import DIVISION, Division, divide
from tunewell.prepare.teacher import Teacher
from tunewell.prepare.tokenizing import (
    Skipped,
    read_corpus,
    reading_warnings,
    tokenize,
    usable_examples,
)
from tunewell.runs import consent
from tunewell.runs.folder import RunFolder
from tunewell.tasks import building, label_setup
from tunewell.tasks.base import CoupledTask, Task, count_rows, with_data
from tunewell.tasks.protocols import SamplesRollouts


@dataclass
class Prepared:
    """A job whose data is tokenized and split, with the task that will train on it."""

    job: Job  # with every default filled in
    spec: ModelSpec
    task: Task
    division: Division
    skipped: Skipped
    fingerprints: dict[str, str]  # by job key, of each file whose change would change the result
    facts: dict[str, Any]
    teacher: Teacher | None = None

    @property
    def splits(self) -> dict[str, Examples]:
        """The examples of each split, by name.

        Eval and test rows whose input is also trained on are left out, unless the job keeps them.
        """
        return self.division.splits

    @property
    def scored_splits(self) -> list[str]:
        """The names of the splits on which the finished model is evaluated."""
        return [split for split in self._splits_to_score if split in self.splits]

    @property
    def scored_with_repeats(self) -> dict[str, Examples]:
        """The evaluated splits that overlap the training data, with the overlap put back."""
        whole = self.division.with_repeats
        return {split: whole[split] for split in self._splits_to_score if split in whole}

    @property
    def _splits_to_score(self) -> list[str]:
        """The splits that may be evaluated. A sweep's trial never looks at the test rows."""
        return ["eval"] if self.job.trial else ["eval", "test"]

    def all_rows(self, split: str) -> Examples | None:
        """Return a split with any rows that overlap the training data, or None if it is absent."""
        return self.division.with_repeats.get(split) or self.splits.get(split)

    def for_fold(self, train: Examples, held: Examples) -> "Prepared":
        """Return the job of one fold, which knows nothing that was fitted on the `held` rows."""
        targets = replace(self.task.targets, fitted_head=None)
        task = with_data(self.task, targets=targets, train=train)
        return replace(self, task=task, division=Division({"train": train, "test": held}))

    def cross_validated(self) -> "Prepared":
        """Return the job with the training rows that its folds score as its `eval` split."""
        division = self.division
        assert division.folds is not None
        splits = division.splits | {"eval": division.folds.scored(self.splits["train"])}
        is_repeat = division.is_repeat
        if division.folds.scores_repeats:
            is_repeat = is_repeat | {"eval": division.folds.is_repeat}
        else:
            is_repeat = is_repeat | {"eval": np.zeros_like(division.folds.is_repeat)}
        return replace(self, division=replace(division, splits=splits, is_repeat=is_repeat))

    @cached_property
    def plan(self) -> StepPlan:
        """The examples and the learning rate of every step."""
        train = self.splits["train"]
        weights = [source.weight for source in self.job.data.sources("train") if source.weight]
        mixture = Mixture(train.column("sources"), weights) if len(weights) > 1 else None
        return StepPlan(train.lengths, self.job.train, mixture)

    @cached_property
    def workload(self) -> Workload:
        """The sizes from which a worker's memory is estimated."""
        job, task, size = self.job, self.task, self.spec.size
        if self.spec.media and self.spec.is_shown_media:
            size = self.spec.media.with_tower(size)
        lengths = self.splits["train"].lengths
        stage, offload = zero.stage_and_offload(job)
        dropout = job.train.dropout if task.uses_dropout else 0.0
        step = job.train.batch_tokens or (job.train.batch_size or 1) * lengths.mean()
        cached_tokens = lengths.sum(dtype=np.int64)
        lengths = np.repeat(lengths, 1 + (job.data.mine_negatives or 0))
        if isinstance(task, SamplesRollouts):
            lengths = task.trained_lengths(lengths)
        step *= lengths.sum(dtype=np.int64) / cached_tokens
        longest = int(lengths.max())
        if isinstance(task, CoupledTask):  # Its examples' segments are scheduled one by one.
            longest = min(longest, task.max_length)
        workload = Workload(
            size if dropout is None else replace(size, drops_scores=dropout > 0),
            longest,
            adapters.count(job.lora, self.spec) if job.lora else size.weights,
            job.train.optimizer,
            quantized=bool(job.lora and job.lora.quantize),
            writes=task.head.scores_vocabulary,
            zero_stage=stage,
            offload=offload,
            step_tokens=max(longest, int(min(step, lengths.sum(dtype=np.int64)))),
            step_examples=self._step_examples(),
            whole_logits=self.spec.config.is_encoder_decoder
            or adapters.adapts_output_layer(job.lora, self.spec),
            lora_dropout=bool(job.lora and job.lora.dropout),
        )
        adds_tokens = bool(self.spec.added_ids)
        return freezing.reduced(workload, self.spec.meta_model, adds_tokens=adds_tokens)

    def _step_examples(self) -> int:
        """Return the most examples in any of the first 100 steps.

        If the loss couples a step's examples, as a contrastive one does, count their sequences.
        """
        steps = range(1, min(self.plan.steps, 100) + 1)
        largest = max((self.plan.examples(step) for step in steps), key=len)
        if isinstance(self.task, CoupledTask):
            return len(segments_of(self.splits["train"].take(largest)))
        return len(largest)

    def workers(self) -> int:
        """Return how many workers this machine would start for the job."""
        step, lengths = len(self.plan.examples(1)), self.splits["train"].lengths
        tokens = int(self.plan.steps * step * lengths.mean())
        return count_workers(self.job.compute, self.workload, step, tokens)


def prepare(inputs: Inputs, expected: dict[str, str] | None = None) -> Prepared:
    """Tokenize a job's rows, divide them into splits, and fill in the job's remaining defaults.

    When resuming, `expected` holds the hashes that the run stored of its data and models. A change
    in any of them is refused.
    """
    prepared, caches = _read_and_divide(inputs, expected)
    job, task, train = prepared.job, prepared.task, prepared.splits["train"]
    _resolve_evaluation(job, task, prepared.division)
    _fill_in_defaults(job, task, len(train))
    task = prepared.task = with_data(task, train=train)
    if expected is None:
        task.check_data(train)
        _check_slices(prepared)
    prepared.facts = _survey(prepared, inputs, caches)
    for warning in prepared.facts["warnings"]:
        warn(warning)
    return prepared


def _read_and_divide(
    inputs: Inputs, expected: dict[str, str] | None, began: float = math.inf
) -> tuple[Prepared, dict[str, Cache]]:
    """Tokenize the rows and make the splits. Return the result and each split's token cache.

    When an earlier run's splits are rebuilt, `began` is the time at which that run was created.
    """
    job, data = inputs.job, inputs.job.data
    spec = ModelSpec(inputs.model, inputs.task_class.head, job.trust_remote_code)
    if spec.head.is_generative:
        languages.resolve_for_training(spec, data, is_new=expected is None)
    task, task_for = _build_tasks(inputs, spec)
    if quantized.is_stored_in_4_bits(spec):
        job.lora = quantized.as_qlora(job.lora, spec)
    if job.lora:
        job.lora = adapters.resolve(job.lora, spec)
    if isinstance(data.labels, str):
        data.labels = label_names.from_file(Path(data.labels))
    teacher = Teacher.open(inputs.teacher, task) if inputs.teacher else None
    fingerprints = of_inputs(inputs, task)
    is_new = expected is None
    expected = expected or {}
    of_data = {key: value for key, value in expected.items() if key not in (RARE_LABELS, DIVISION)}
    of_files = {key: value for key, value in of_data.items() if not media_kind_of(key)}
    require_unchanged(inputs, fingerprints, of_files)

    caches = {
        split: tokenize([(task_for(s.roles), s.rows) for s in sources], grouped=split == "train")
        for split, sources in inputs.sources.items()
    }
    for split, cache in caches.items():
        if cache.media_kind:
            fingerprints[media_key(split, cache.media_kind)] = cache.media_fingerprint()
    require_unchanged(inputs, fingerprints, of_data)
    if spec.media and caches["train"].has_media:
        spec.media.fit(job, caches["train"])
    targets = _infer_targets(task, teacher, caches["train"], _title(inputs, "train"))
    task = with_data(task, targets=targets)
    if teacher:
        teacher = replace(teacher, student=task)
        teacher.class_places()  # This refuses classes that the teacher lacks.
    metric = task.metric  # A metric that the task lacks is refused here.
    require_rows(task.targets, [cell for cache in caches.values() for cell in cache.label_cells])
    skipped: Skipped = []
    splits = {
        split: usable_examples(
            cache,
            task.targets,
            data.on_bad_row,
            skipped,
            has_teacher=bool(teacher) and split == "train",
        )
        for split, cache in caches.items()
    }
    outside = out_of_scope.take_from_training(job, splits)
    if inputs.corpus:
        task = with_data(task, corpus=read_corpus(task, inputs.corpus, skipped))
    find_ancestors = functools.cache(partial(lineage_of, [inputs.model, inputs.teacher], began))
    if is_new:
        starting_point.resolve(task, splits, find_ancestors)
    division = divide(splits, task, fingerprints, expected, find_ancestors, outside)
    out_of_scope.settle(job, division, outside, skipped)
    if is_new:
        starting_point.resolve_best_by(job, division.splits)
    if not metric.function:
        job.eval.metric = metric.name
    return Prepared(job, spec, task, division, skipped, fingerprints, {}, teacher), caches


def lineage_of(models: Iterable[ModelSource | None], before: float = math.inf) -> Lineage:
    """Return hashes of the rows that these models were trained on, by any chain of runs."""
    return lineage.of_models(models, _rebuild_lineage, before)


def _rebuild_lineage(run: RunFolder) -> Lineage:
    """Divide a run's data again, to find what it trained on. None of its code is executed."""
    job = consent.job_of(run, needs=["data"])
    setup = run.read_setup()
    if code.is_reference(job.task) or not setup.fingerprints:
        raise Refused(f"The rows of {run.path.name} can't be read again.")
    job.trust_remote_code = False
    job.eval.metric = None
    job.lora = None
    lost_base: tuple[str, ...] = ()
    if Path(job.model).is_absolute() and not Path(job.model).exists():
        lost_base = (Path(job.model.removesuffix("/model")).name,)
        job.model = str(run.model)  # The run's own model has the same tokenizer.
    of_data = {key: value for key, value in setup.fingerprints.items() if key.startswith("data.")}
    began = run.read_status().created or 0.0
    with muted():
        inputs = open_inputs(job)
        prepared, _ = _read_and_divide(inputs, of_data, began)
    train = prepared.splits["train"]
    if count_rows(prepared.task, train) != (setup.data or {}).get("rows", {}).get("train"):
        raise Refused(f"The rows of {run.path.name} are no longer divided as they were.")
    identities = Identities(train.cache)
    own = Lineage(identities.taught_by(train))
    held_out = prepared.all_rows("eval")
    if held_out and job.data.eval is None:
        own = replace(own, held_out=distinct(identities.of(held_out)))
    if lost_base:
        return own | Lineage(unknown=lost_base) | lineage_of([inputs.teacher], began)
    return own | lineage_of([inputs.model, inputs.teacher], began)


def _build_tasks(inputs: Inputs, spec: ModelSpec) -> tuple[Task, Callable[[Roles], Task]]:
    """Build the job's task, and a function that returns the task for any source's columns.

    These tasks know nothing of the data yet, and serve to tokenize it.
    """
    job, leading = inputs.job, inputs.job.data.columns.roles()
    all_roles = [source.roles for sources in inputs.sources.values() for source in sources]
    building.configure(inputs.task_class, job, spec, [*all_roles, leading])
    built = {_key(roles): inputs.task_class(spec, job, roles) for roles in [*all_roles, leading]}
    return built[_key(leading)], lambda roles: built[_key(roles)]


def _infer_targets(task: Task, teacher: Teacher | None, train: Cache, title: str) -> Targets:
    """Infer the label type and the classes from the training rows and any teacher."""
    job, roles = task.job, task.roles
    if teacher and task.head.has_classes:
        teacher.lend_labels(job, train)
    has_labels = teacher or any(role in roles for role in task.head.label_roles)
    if not (task.head.has_classes and has_labels):
        return task.targets
    return label_setup.infer(job, roles, train, title, task.head.label_kind)


def _key(roles: Roles) -> str:
    return repr(sorted(roles.items()))


def _title(inputs: Inputs, split: str) -> str:
    """Name a split's files, for a message."""
    return ", ".join(source.rows.title for source in inputs.sources[split])


def _survey(prepared: Prepared, inputs: Inputs, caches: dict[str, Cache]) -> dict[str, Any]:
    """Collect the facts about the data that `plan` and the report show, with their warnings."""
    task, splits = prepared.task, prepared.splits
    facts = survey.survey(splits, task.targets)
    facts["rows"] |= {split: count_rows(task, examples) for split, examples in splits.items()}
    facts["overlap"] = prepared.division.repeats
    facts["skipped"] = len(prepared.skipped)
    if kind := caches["train"].media_kind:
        facts[kind.plural] = int(caches["train"].media_counts[splits["train"].ids].sum())
    unread = [name for cache in caches.values() for tally in cache.tallies for name in tally.unread]
    slices = set(map(folded, prepared.job.eval.slices or ()))
    facts["unread_columns"] = [name for name in dict.fromkeys(unread) if name not in slices]
    if folds := prepared.division.folds:
        scored = folds.scored(splits["train"])
        facts["rows"]["eval"] = count_rows(task, scored)
        if scored.is_out_of_scope.any():
            facts["rows"]["eval_out_of_scope"] = int(scored.is_out_of_scope.sum())
        steps = sum(prepared.for_fold(*fold).plan.steps for fold in folds.splits(splits["train"]))
        facts["folds"] = {"count": folds.count, "steps": steps}

    warnings = survey.about_skipped(prepared.skipped)
    warnings += survey.Cuts.of(splits.values()).warnings(task.max_length)
    for split, cache in caches.items():
        for source, tally in zip(inputs.sources[split], cache.tallies, strict=True):
            warnings += reading_warnings(task, source, tally)
    if task.targets.kind == "number":
        warnings += survey.about_outliers(splits["train"].labelled())
    if len(inputs.sources["train"]) > 1:
        facts["sources"] = survey.shares(splits["train"], prepared.plan.uses())
        if inputs.sources["train"][0].rows.source.weight:
            warnings += survey.about_shares(facts["sources"])
    warnings += prepared.division.warnings()
    return facts | {"warnings": warnings + survey.warnings(facts, task.targets.kind)}


def _resolve_evaluation(job: Job, task: Task, division: Division) -> None:
    """Check the keys that need evaluation rows, and default to fitted multi-label thresholds."""
    has_rows = "eval" in division.splits or division.folds is not None
    needing_rows = {
        "eval.patience": job.eval.patience,
        "eval.threshold=auto": job.eval.threshold == "auto",
        "eval.calibrate": job.eval.calibrate,
        "A sweep": job.trial,
    }
    for key, is_set in needing_rows.items():
        if not is_set or has_rows:
            continue
        if "eval" not in division.with_repeats:
            raise Refused(f"{key} needs rows to evaluate. Set data.eval or data.holdout.")
        cause = f"{key} needs rows to evaluate, and every eval row is also trained on"
        if job.trial:
            raise Refused(f"{cause}. Give other rows in data.eval.")
        warn(f"{cause}, so it is left out.")
        setattr(job.eval, key.removeprefix("eval.").removesuffix("=auto"), None)
    has_thresholds = task.targets.kind == "multiple" and "eval.threshold" in task.keys
    if has_thresholds and has_rows:
        job.eval.threshold = job.eval.threshold or "auto"


def _check_slices(prepared: Prepared) -> None:
    """Refuse `eval.slices` if the rows of the verdict can't be scored by those columns."""
    names = prepared.job.eval.slices
    if not names:
        return
    if prepared.division.folds:
        prepared = prepared.cross_validated()
    if not prepared.scored_splits:
        raise Refused("eval.slices needs rows to evaluate. Set data.eval or data.holdout.")
    # A sweep's trials are judged on the evaluation rows, and its winner on the test rows.
    splits = [split for split in prepared.splits if split in (prepared.scored_splits[-1], "test")]
    caches = [prepared.splits[split].cache for split in splits]
    slice_columns.require_scorable(prepared.task, caches, names)


def _fill_in_defaults(job: Job, task: Task, rows: int) -> None:
    """Write the task's default batch size, epochs and learning rate into the job."""
    train = job.train
    if train.batch_size is None and train.batch_tokens is None:
        train.batch_size = task.default_batch_size(rows)
    if train.epochs is None and train.steps is None:
        train.epochs = task.default_epochs(rows)
    if train.learning_rate is None:
        train.learning_rate = task.default_learning_rate(rows)
