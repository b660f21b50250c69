"""Finds wrong labels: each row is judged by a model that was trained without it."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tunewell import engines
from tunewell.console import Bar, muted, say, short_path
from tunewell.data.examples import Examples
from tunewell.data.holdout import families
from tunewell.data.identities import Identities
from tunewell.data.order import scrambled, seed_of
from tunewell.engines.world import World
from tunewell.errors import Diverged, Failed, Refused
from tunewell.inference import tables
from tunewell.job import code, loading
from tunewell.judging.mistakes import located
from tunewell.models.loading.libraries import quiet_libraries
from tunewell.prepare.ancestors import from_unseen_model
from tunewell.prepare.examples import Prepared, prepare
from tunewell.prepare.inputs import Inputs, open_inputs
from tunewell.prepare.repeats import Division
from tunewell.runs import consent
from tunewell.runs.checkpoints import Checkpoints, State
from tunewell.runs.folder import RunFolder
from tunewell.tasks.base import Task, with_data
from tunewell.tasks.protocols import AuditsLabels
from tunewell.training import microbatches, setup
from tunewell.training.callbacks import MetricsLog
from tunewell.training.trainer import Trainer

CHANGEABLE = (
    "compute.device",
    "compute.precision",
    "compute.micro_batch_tokens",
    "trust_remote_code",
)
FOLDS = 3
# Each fold trains for this share of the run's steps. Stopping early also keeps the model from
# memorising wrong labels.
SHARE_OF_STEPS = 0.5
LOGITS_AT_ONCE = 2**22
ROWS_AT_ONCE = 4096
Block = tuple[np.ndarray, np.ndarray]  # some rows' positions, and a model's outputs for them


def audit(folder: RunFolder, overrides: Sequence[str], to: Path | None) -> dict[str, Any]:
    """Find likely label errors in a run's training data, by cross-validation.

    The result also lists the texts that have conflicting labels, and the training rows that occur
    in the test set. With `to`, the suspect rows are written to that file.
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

    with quiet_libraries():
        prepared, steps = _prepare_folds(folder, inputs, overrides)
        task = prepared.task
        examples = _training_rows(prepared)
        found = _suspects(task, examples, _out_of_sample_outputs(prepared, examples, steps))
    suspected = examples.subset(np.array([each.pop("position") for each in found], np.int64))
    suspects = [located(task, suspected, index) | each for index, each in enumerate(found)]
    if to:
        tables.write_records(to, suspects)
    return {
        "rows": len(examples),
        "suspects": suspects,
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
    return train.joined(held_out)


def _suspects(task: Task, examples: Examples, blocks: Iterator[Block]) -> list[dict[str, Any]]:
    """Return the rows with a doubtful label, worst first, without keeping the logits."""
    assert isinstance(task, AuditsLabels)
    if task.targets.kind == "number":  # Each error is judged against those of all rows.
        all_positions, all_outputs = zip(*blocks, strict=True)
        blocks = iter([(np.concatenate(all_positions), np.concatenate(all_outputs))])
    found = []
    for positions, outputs in blocks:
        for suspect in task.suspects(outputs, examples.subset(positions)):
            found.append(suspect | {"position": int(positions[suspect["position"]])})
    found.sort(key=lambda suspect: (-suspect["confidence"], suspect["position"]))
    return [suspect | {"confidence": round(suspect["confidence"], 6)} for suspect in found]


def _out_of_sample_outputs(prepared: Prepared, examples: Examples, steps: int) -> Iterator[Block]:
    """Yield blocks of row positions and their outputs, from models trained on the other folds."""
    identities = prepared.task.input_identities(examples)
    if prepared.job.data.group_by:
        identities = families(identities, examples.column("groups"))
    # Duplicates go into the same fold, or a wrong label would be confirmed by its own copy.
    _, ranks = np.unique(scrambled(identities, seed_of("audit")), return_inverse=True)
    if ranks.max() + 1 < FOLDS:
        raise Refused(f"audit needs at least {FOLDS} different texts or groups. Add rows.")
    folds = [np.flatnonzero(ranks % FOLDS == fold) for fold in range(FOLDS)]

    job = prepared.job.model_copy(deep=True)
    job.train.steps = steps
    job.train.epochs = None
    if isinstance(job.train.warmup, int):
        job.train.warmup = math.ceil(SHARE_OF_STEPS * job.train.warmup)
    for source in job.data.sources("train"):
        source.weight = None
    outputs_per_row = max(1, len(prepared.task.targets.names))
    rows_at_once = min(ROWS_AT_ONCE, math.ceil(LOGITS_AT_ONCE / outputs_per_row))
    for number, fold in enumerate(folds, 1):
        others = examples.subset(np.setdiff1d(np.arange(len(examples)), fold))
        task = with_data(prepared.task, train=others)
        engine = _train(
            replace(prepared, job=job, task=task, division=Division({"train": others})),
            f"Fold {number} of {FOLDS}",
        )
        with Bar("Evaluating", len(fold)) as bar:
            for start in range(0, len(fold), rows_at_once):
                positions = fold[start : start + rows_at_once]
                rows = examples.take(positions)
                yield (
                    positions,
                    microbatches.predict_batches(engine, prepared.task.outputs, rows, None),
                )
                done = start + len(positions)
                bar.show(done, f"{done / len(fold):.0%}")
        del engine


def _train(prepared: Prepared, title: str) -> engines.Engine:
    """Train a model for one fold, keeping no files, and return the engine that holds it.

    It learns from the labels alone, without distillation, since a teacher may have seen the rows.
    """
    with muted():
        ready = setup.get_ready(prepared, None, World())
    engine = engines.start(ready.network, ready.compute_plan, prepared.job, World())
    steps = prepared.plan.steps
    with tempfile.TemporaryDirectory() as scratch, Bar(title, steps) as bar:
        folder = RunFolder(Path(scratch))
        log = MetricsLog(folder, prepared.job, is_main=False)
        with muted():
            trainer = Trainer(
                prepared, engine, folder, Checkpoints(folder.checkpoints, 1), log, State()
            )
        for step in range(1, steps + 1):
            try:
                with muted():
                    trainer.train_step(step)
            except Diverged as error:
                raise Failed(
                    f"{error}. Add compute.precision=fp32, or audit a run with a lower rate."
                ) from None
            bar.show(step, f"step {step}/{steps}")
    return engine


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
