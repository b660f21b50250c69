"""Tokenizes a job's sources and divides them into splits."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tunewell.data import cache, labels, survey
from tunewell.data.columns import Roles
from tunewell.data.examples import Examples
from tunewell.data.holdout import held_out
from tunewell.data.rows import BadRow, folded
from tunewell.data.sources import Rows
from tunewell.errors import Refused, listed, nearest
from tunewell.job import defaults
from tunewell.job.loading import TEMPLATES
from tunewell.job.schema import Data, Job
from tunewell.job.values import count_of
from tunewell.models import adapters
from tunewell.models.blueprint import Blueprint
from tunewell.prepare.inputs import Inputs
from tunewell.progress import warn
from tunewell.tasks import TASKS
from tunewell.tasks.protocol import Task

Skipped = list[dict[str, Any]]


@dataclass
class Prepared:
    job: Job  # with every default filled in
    blueprint: Blueprint
    task: Task
    splits: dict[str, Examples]
    skipped: Skipped
    fingerprints: dict[str, str]  # by job key, of each file whose change would change the result
    facts: dict[str, Any]


def prepare(inputs: Inputs, expected: dict[str, str] | None = None) -> Prepared:
    """`expected` holds the fingerprints of a run that is being resumed."""
    job, data = inputs.job, inputs.job.data
    blueprint = Blueprint(inputs.model, job.task, job.trust_remote_code)
    task = task_for(blueprint, data, inputs.roles)
    job.lora = job.lora and adapters.settle(job.lora, blueprint)
    job.eval.metric = _metric(job.eval.metric, task)
    given = labels.from_file(Path(data.labels)) if isinstance(data.labels, str) else data.labels

    fingerprints = {f"data.{split}": rows.fingerprint() for split, rows in inputs.rows.items()}
    if data.template not in TEMPLATES:
        fingerprints["data.template"] = (
            f"{cache.text_hash(str(blueprint.tokenizer.chat_template)):x}"
        )
    for key, fingerprint in (expected or {}).items():
        if fingerprints.get(key) != fingerprint:
            split = key.removeprefix("data.")
            changed = inputs.rows[split].title if split in inputs.rows else data.template
            raise Refused(
                f"{key} ({changed}) has changed since the "
                "run began. Restore it to resume, or train a new run on the new data."
            )

    caches = {
        split: tokenized(
            rows, fingerprints[f"data.{split}"], blueprint, task, data, split == "train"
        )
        for split, rows in inputs.rows.items()
    }
    naming: labels.Naming = []
    if job.task == "classify":
        naming = data.labels = _naming(given, caches["train"], inputs)
    skipped: Skipped = []
    splits = {
        split: usable(caches[split], rows.title, naming, data, skipped)
        for split, rows in inputs.rows.items()
    }
    if data.eval is None:
        splits |= _hold_out(splits["train"], data, job.train.seed)
    if job.eval.patience and "eval" not in splits:
        raise Refused("eval.patience needs rows to evaluate. Set data.eval or data.holdout.")
    count, size = len(splits["train"]), blueprint.size
    defaults.fill(job.train, blueprint.task, job.lora is not None, count, size.layer_weights)

    facts = survey.survey(splits, labels.names_of(naming))
    facts["skipped"] = len(skipped)
    facts["warnings"] = survey.warnings(facts, skipped, data.max_length or 0)
    for warning in facts["warnings"]:
        warn(warning)
    return Prepared(job, blueprint, task, splits, skipped, fingerprints, facts)


def task_for(blueprint: Blueprint, data: Data, roles: Roles) -> Task:
    """Also fills in `data.max_length`."""
    limit = blueprint.length_limit
    if data.max_length and limit and data.max_length > limit:
        raise Refused(
            f"data.max_length is {data.max_length:,}, but {blueprint.source.name} takes at most "
            f"{limit:,} tokens. Set it to {limit} or less."
        )
    data.max_length = data.max_length or defaults.max_length(blueprint.task, limit)
    blueprint.add_tokens(data.added_tokens or [])
    return TASKS[blueprint.task](blueprint, data, roles)


def tokenized(
    rows: Rows,
    fingerprint: str,
    blueprint: Blueprint,
    task: Task,
    data: Data,
    grouped: bool = False,
) -> cache.Cache:
    settings = data.model_dump(include={"columns", "loss_on", "max_length", "on_too_long"}) | {
        "task": blueprint.task,
        "tokenizer": blueprint.tokenizer_fingerprint(),
        "model": [blueprint.config.model_type, blueprint.needed_rows],
    }
    recipe = cache.Recipe(
        task.encode,
        task.wanted,
        settings,
        group_by=data.group_by if grouped else None,
        skip_bad_rows=data.on_bad_row == "skip",
        refuse_too_long=data.on_too_long == "refuse",
    )
    return cache.filled(rows, fingerprint, recipe)


def usable(
    source: cache.Cache, title: str, naming: labels.Naming, data: Data, skipped: Skipped
) -> Examples:
    """The cache's examples whose label is a class. Adds all the rows left out to `skipped`."""
    left_out = list(source.skipped())
    found = labels.classes_of(source.label_texts, naming) if naming else [0]
    classes = np.array([-1 if isinstance(c, BadRow) else c for c in found], dtype=np.int64)
    known = classes[source.columns["labels"]] >= 0
    for example in np.flatnonzero(~known).tolist():
        fault, place = found[source.columns["labels"][example]], source.place(example)
        assert isinstance(fault, BadRow)
        if data.on_bad_row == "refuse":
            raise cache.refusal(survey.where(place), fault)
        left_out.append(place | {"reason": fault.cause})
    if not known.any():
        why = f" At {survey.where(left_out[0])}, {left_out[0]['reason']}." if left_out else ""
        raise Refused(
            f"{title} has no usable row.{why} Correct the rows, or raise data.max_length."
        )
    skipped += left_out
    return Examples(source, np.flatnonzero(known), classes)


def _metric(asked: str | None, task: Task) -> str:
    metric = (asked or next(iter(task.metrics))).removeprefix("eval/")
    if metric not in task.metrics:
        raise Refused(
            f"eval.metric: this task has no {metric}.{nearest(metric, task.metrics)} "
            f"Choose one of {listed(task.metrics)}."
        )
    return metric


def _naming(given: labels.Naming | None, train: cache.Cache, inputs: Inputs) -> labels.Naming:
    column = inputs.roles["label"][0]
    if given is None and (names := train.class_names.get(folded(column))):
        given = {name: number for number, name in enumerate(names)}
    naming = (
        labels.for_cells(given, train.label_texts) if given else labels.from_data(train.label_texts)
    )
    if len(naming) < 2 and len(train):
        raise Refused(
            f"{inputs.rows['train'].title}: the column {column} has only the label "
            f"{listed(naming or train.label_texts)}, and a classifier needs two. "
            "Add rows of another, or check data.columns.label."
        )
    return naming


def _hold_out(examples: Examples, data: Data, seed: int) -> dict[str, Examples]:
    asked = data.holdout is not None
    if data.holdout is None:
        data.holdout = defaults.holdout(len(examples))
    wanted = count_of(data.holdout, len(examples))
    if wanted >= len(examples):
        raise Refused(
            f"data.holdout={data.holdout} leaves none of the {len(examples):,} rows for training. "
            "Lower it."
        )
    if not wanted:
        return {}
    groups = examples.column("groups") if data.group_by else None
    mask = held_out(examples.column("texts"), groups, examples.labels, wanted, seed)
    if mask.any():
        return {"train": examples.subset(~mask), "eval": examples.subset(mask)}
    cause = "No row can be held out without splitting copies or a group, or emptying a label."
    if asked:
        raise Refused(f"data.holdout: {cause} Give data.eval, or set data.holdout=0.")
    warn(f"{cause} Nothing is evaluated.")
    data.holdout = 0
    return {}
