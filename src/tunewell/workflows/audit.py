"""Finds wrong labels: each row is judged by a model that was trained without it."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tunewell.console import Bar, muted, say, short_path
from tunewell.data.examples import Examples
from tunewell.data.identities import Identities
from tunewell.engines import Engine
from tunewell.engines.world import World
from tunewell.errors import Diverged, Failed, Refused, plural
from tunewell.hardware.compute_plan import ComputePlan
from tunewell.inference import tables
from tunewell.job import code, loading
from tunewell.job.schema import Job
from tunewell.judging.mistakes import located, with_other_columns
from tunewell.models.loading.libraries import quiet_libraries
from tunewell.prepare.ancestors import from_unseen_model
from tunewell.prepare.examples import Prepared, prepare
from tunewell.prepare.folds import divide
from tunewell.prepare.inputs import Inputs, open_inputs
from tunewell.runs import consent
from tunewell.runs.folder import RunFolder
from tunewell.tasks.base import Task
from tunewell.tasks.protocols import AuditsLabels
from tunewell.training import microbatches, setup
from tunewell.training.folds import START, FoldTrainer, stored_outputs

CHANGEABLE = (
    "compute.device",
    "compute.precision",
    "compute.micro_batch_tokens",
    "trust_remote_code",
)
FOLDS = 3
# With few rows, a model misses a third of them too much, and more folds cost little.
FEW_ROWS = 2000
FOLDS_OF_FEW_ROWS = 5
# Each fold trains for this share of the run's steps. Stopping early also keeps the model from
# memorising wrong labels.
SHARE_OF_STEPS = 0.5
LOGITS_AT_ONCE = 2**22
ROWS_AT_ONCE = 4096
# A label is suspect from this probability of being wrong on. Reading a row costs less than missing
# a wrong label, so it is below a half.
SUSPECT_FROM = 0.25


def audit(folder: RunFolder, overrides: Sequence[str], to: Path | None) -> dict[str, Any]:
    """Find likely label errors in a run's training data, by cross-validation.

    The result also lists the other rows on which the model disagrees, the texts that have
    conflicting labels, and the training rows that occur in the test set. With `to`, the suspect
    rows are written to that file.
    """
    loading.require_only(overrides, CHANGEABLE, "for audit")
    if folder.kind == "merge" or folder.remote_path():
        raise Refused(
            f"audit needs the run that trained {folder.path.name}, and its data, on this machine."
        )
    here = {
        "compute": {"engine": "native", "workers": 1, "deepspeed": None},
        "slurm": None,
        "ray": None,
    }
    unused = {"train": {"callbacks": None}, "eval": {"metric": None}}
    job = consent.job_of(folder, here, unused, *overrides, needs=["task", "data", consent.KEY])
    with muted():
        inputs = open_inputs(job)
    if not issubclass(inputs.task_class, AuditsLabels):
        raise Refused(
            f"audit checks a classifier's labels, and this run is of {code.name_of(str(job.task))}."
        )
    if to:
        tables.require_writable(to, [s.rows for split in inputs.sources.values() for s in split])

    with quiet_libraries(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        prepared, steps = _prepare_folds(folder, inputs, overrides)
        task = prepared.task
        examples = _training_rows(prepared)
        outputs = _outputs_of_own_folds(folder, prepared, examples)
        if outputs is None:
            outputs = _cross_validate(prepared, examples, steps, Path(scratch))
        found = _disagreements(task, examples, outputs)
    suspects = [row for row in found if row["confidence"] >= SUSPECT_FROM]
    if to:
        tables.write_records(to, suspects)
    return {
        "rows": len(examples),
        "suspects": suspects,
        "disputed": found[len(suspects) :],
        "conflicts": _conflicts(task, examples),
        "shared_with_test": _shared(task, examples, prepared.all_rows("test")),
    }


def _prepare_folds(
    folder: RunFolder, inputs: Inputs, overrides: Sequence[str]
) -> tuple[Prepared, int]:
    """Prepare the run's job for cross-validation, and return it with the steps to train a fold.

    If the run started from a model that may have seen its rows, an earlier model is used instead.
    """
    fingerprints = folder.read_setup().fingerprints or {}
    job = inputs.job.model_copy(deep=True)
    with muted():
        prepared = prepare(inputs, fingerprints)
    steps = folder.read_summary().steps or prepared.plan.steps
    examples = _training_rows(prepared)
    hashes = Identities(examples.cache).of(examples)
    earlier = from_unseen_model(job, inputs.model, hashes, overrides)
    if earlier:
        of_data = {key: value for key, value in fingerprints.items() if key.startswith("data.")}
        with muted():
            prepared = prepare(open_inputs(earlier), of_data)
        steps = max(steps, prepared.plan.steps)
        name = (
            short_path(Path(earlier.model)) if Path(earlier.model).is_absolute() else earlier.model
        )
        say(
            f"The model that {folder.path.name} started from may have seen these rows, "
            f"so the audit starts from {name}."
        )
    return prepared, math.ceil(SHARE_OF_STEPS * steps)


def _training_rows(prepared: Prepared) -> Examples:
    """Return the labelled training rows, together with any that were held out of the same data."""
    train = prepared.splits["train"].labelled()
    held_out = prepared.all_rows("eval")
    if held_out is None or held_out.cache is not train.cache:
        return train
    return train.joined(held_out.in_scope())


def _disagreements(task: Task, examples: Examples, outputs: np.ndarray) -> list[dict[str, Any]]:
    """List the rows on which the outputs contradict the label, the likeliest to be wrong first."""
    assert isinstance(task, AuditsLabels)
    found = task.suspects(outputs, examples)
    found.sort(key=lambda each: (-each["confidence"], each["position"]))
    rows = examples.subset(np.array([each.pop("position") for each in found], np.int64))
    records = [
        located(task, rows, index) | each | {"confidence": round(each["confidence"], 6)}
        for index, each in enumerate(found)
    ]
    return with_other_columns(records, rows)


def _outputs_of_own_folds(
    folder: RunFolder, prepared: Prepared, examples: Examples
) -> np.ndarray | None:
    """Return a cross-validated run's outputs, unless any comes from a model that saw the row."""
    own = prepared.division.folds
    if own is None or own.is_repeat.any() or prepared.division.unknown:
        return None
    pooled = stored_outputs(folder, own.count)
    if pooled is None:
        return None
    if folder.read_summary().best_step == 0:  # The fitted heads beat the trained models.
        pooled.stage = START
    say(f"The run's own {own.count} folds have scored every row, so nothing is trained.")
    return pooled(prepared.task.outputs, examples.all())


def _cross_validate(
    prepared: Prepared, examples: Examples, steps: int, scratch: Path
) -> np.ndarray:
    """Return each row's outputs from a model that trained for `steps` on the other folds.

    They are kept in a file in `scratch`, since with many classes they may not fit in memory.
    """
    task = prepared.task
    count = FOLDS_OF_FEW_ROWS if len(examples) < FEW_ROWS else FOLDS
    # Duplicates go into the same fold, or a wrong label would be confirmed by its own copy.
    folds = replace(divide(examples, task, count, np.empty(0, np.uint64)), scores_repeats=True)
    splits = [(train, held) for train, held in folds.splits(examples) if len(held)]
    if len(splits) < FOLDS:
        raise Refused(f"audit needs at least {FOLDS} different texts or groups. Add rows.")

    prepared = replace(prepared, job=_shortened(prepared.job, steps))
    with muted():
        compute_plan = setup.choose_plan(prepared, None, World())
    width = len(task.targets.names)
    outputs = np.memmap(scratch / "outputs", np.float32, "w+", shape=(len(examples), width))
    rows_at_once = min(ROWS_AT_ONCE, math.ceil(LOGITS_AT_ONCE / width))
    for number, (train, held) in enumerate(splits, 1):
        say(f"Fold {number} of {len(splits)}: {plural(steps, 'step')}.")
        engine = _train(prepared.for_fold(train, held), compute_plan, scratch)
        fold = np.flatnonzero(np.isin(examples.ids, held.ids))
        with Bar("Evaluating", len(fold)) as bar:
            for start in range(0, len(fold), rows_at_once):
                positions = fold[start : start + rows_at_once]
                rows = examples.take(positions)
                outputs[positions] = microbatches.predict_batches(engine, task.outputs, rows, None)
                done = start + len(positions)
                bar.show(done, f"{done / len(fold):.0%}")
        del engine
    return np.asarray(outputs)


def _shortened(job: Job, steps: int) -> Job:
    """Return a copy of the job that trains for `steps` without saving, on each row equally."""
    job = job.model_copy(deep=True)
    job.train.steps = steps
    job.train.epochs = None
    job.save.every = steps
    if isinstance(job.train.warmup, int):
        job.train.warmup = math.ceil(SHARE_OF_STEPS * job.train.warmup)
    for source in job.data.sources("train"):
        source.weight = None
    return job


def _train(fold: Prepared, compute_plan: ComputePlan, scratch: Path) -> Engine:
    """Train the model of one fold, and return the engine that holds it.

    It learns from the labels alone, without distillation, since a teacher may have seen the rows.
    """
    trainer = FoldTrainer.start(fold, compute_plan, RunFolder(scratch), World(), scratch / "saved")
    try:
        trainer.run(stop_is_asked=lambda: False)
    except Diverged as error:
        raise Failed(
            f"{error}. Add compute.precision=fp32, or audit a run with a lower rate."
        ) from None
    return trainer.engine


def _conflicts(task: Task, examples: Examples) -> list[dict[str, Any]]:
    """List the texts that occur with more than one label, each with the rows that hold it."""
    positions = defaultdict(list)
    for position, text in enumerate(examples.column("texts").tolist()):
        positions[text].append(position)
    groups = [
        group
        for group in positions.values()
        if len(group) > 1 and (examples.labels[group] != examples.labels[group[0]]).any()
    ]
    involved = examples.subset(
        np.array([position for group in groups for position in group], np.int64)
    )
    rows = (
        located(task, involved, index) | {"label": task.targets.value_of(label)}
        for index, label in enumerate(involved.labels)
    )
    conflicts = []
    for group in groups:
        copies = [next(rows) for _ in group]
        texts = [copy.pop("text") for copy in copies]
        conflicts.append({"text": texts[0], "rows": copies})
    return conflicts


def _shared(task: Task, examples: Examples, test: Examples | None) -> list[dict[str, Any]]:
    """List the rows whose text is also in the test set, each with its file and line there."""
    if test is None:
        return []
    in_test = dict(zip(test.column("texts").tolist(), test.ids.tolist(), strict=True))
    shared = examples.subset(np.isin(examples.column("texts"), test.column("texts")))
    rows = []
    for index, text in enumerate(shared.column("texts").tolist()):
        file, line = test.cache.place(in_test[text]).values()
        rows.append(located(task, shared, index) | {"test_file": file, "test_line": line})
    return rows
