"""Tokenizes a job's sources and divides them into splits."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tunewell.console import warn
from tunewell.data import cache, columns, labels, survey
from tunewell.data.columns import Roles
from tunewell.data.examples import Examples, segments_of
from tunewell.data.holdout import families, held_out
from tunewell.data.sources import Rows
from tunewell.data.steps import StepPlan
from tunewell.data.targets import Targets, strata
from tunewell.errors import Refused, listed, nearest
from tunewell.hardware.compute_plan import count_workers
from tunewell.hardware.memory import Workload
from tunewell.job import defaults, zero
from tunewell.job.loading import TEMPLATES
from tunewell.job.schema import WRITING, Columns, Data, Job
from tunewell.job.values import count_of
from tunewell.models import adapters
from tunewell.models.spec import ModelSpec
from tunewell.prepare.inputs import Inputs, first_chunk, require_columns
from tunewell.tasks import classes
from tunewell.tasks.base import Coupled, Task
from tunewell.tasks.building import task_for
from tunewell.tasks.classify import Classify
from tunewell.tasks.embed import Embed

Skipped = list[dict[str, Any]]


@dataclass
class Prepared:
    job: Job  # with every default filled in
    spec: ModelSpec
    task: Task
    targets: Targets
    splits: dict[str, Examples]
    skipped: Skipped
    fingerprints: dict[str, str]  # by job key, of each file whose change would change the result
    facts: dict[str, Any]

    @cached_property
    def plan(self) -> StepPlan:
        return StepPlan(self.splits["train"].lengths, self.job.train)

    @cached_property
    def workload(self) -> Workload:
        job, size, lengths = self.job, self.spec.size, self.splits["train"].lengths
        stage, offload = zero.stage_and_offload(job)
        rate = 0.0 if job.task == "dpo" else job.train.dropout
        step = job.train.batch_tokens or (job.train.batch_size or 1) * lengths.mean()
        longest = int(lengths.max())
        if job.task == "embed":  # whose segments go through apart
            longest = min(longest, job.data.max_length or longest)
        return Workload(
            size if rate is None else replace(size, drops_scores=rate > 0),
            longest,
            adapters.count(job.lora, self.spec) if job.lora else size.weights,
            job.train.optimizer,
            quantized=bool(job.lora and job.lora.quantize),
            writes=job.task in WRITING,
            zero_stage=stage,
            offload=offload,
            step_tokens=max(longest, int(min(step, lengths.sum(dtype=np.int64)))),
            step_examples=self._step_examples(),
            whole_logits=self.spec.config.is_encoder_decoder
            or adapters.adapts_output_layer(job.lora, self.spec),
            lora_dropout=bool(job.lora and job.lora.dropout),
        )

    def _step_examples(self) -> int:
        """The most in any of the first steps. A task that couples them schedules each segment."""
        steps = range(1, min(self.plan.steps, 100) + 1)
        largest = max((self.plan.examples(step) for step in steps), key=len)
        if isinstance(self.task, Coupled):
            return len(segments_of(self.splits["train"].take(largest)))
        return len(largest)

    def workers(self) -> int:
        """How many this machine would start."""
        step, lengths = len(self.plan.examples(1)), self.splits["train"].lengths
        tokens = int(self.plan.steps * step * lengths.mean())
        return count_workers(self.job.compute, self.workload, step, tokens)


def prepare(inputs: Inputs, expected: dict[str, str] | None = None) -> Prepared:
    """`expected` holds the fingerprints of a run that is being resumed."""
    job, data = inputs.job, inputs.job.data
    spec = ModelSpec(inputs.model, job.task, job.trust_remote_code)
    task = task_for(spec, job, inputs.roles)
    job.lora = job.lora and adapters.settle(job.lora, spec)
    if isinstance(data.labels, str):
        data.labels = labels.from_file(Path(data.labels))

    fingerprints = {f"data.{split}": rows.fingerprint() for split, rows in inputs.rows.items()}
    if data.template not in TEMPLATES:
        fingerprints["data.template"] = f"{cache.text_hash(str(spec.tokenizer.chat_template)):x}"
    for key, fingerprint in (expected or {}).items():
        if fingerprints.get(key) != fingerprint:
            split = key.removeprefix("data.")
            changed = inputs.rows[split].title if split in inputs.rows else data.template
            raise Refused(
                f"{key} ({changed}) has changed since the "
                "run began. Restore it to resume, or train a new run on the new data."
            )

    sources = {split: rows for split, rows in inputs.rows.items() if split != "corpus"}
    caches = {
        split: tokenized(rows, fingerprints[f"data.{split}"], spec, task, data, split == "train")
        for split, rows in sources.items()
    }
    targets = Targets("number" if "score" in inputs.roles else "none")
    if isinstance(task, Classify):
        targets = task.targets = classes.settle(
            job, inputs.roles, caches["train"], sources["train"]
        )
    job.eval.metric = _metric(job.eval.metric, task)
    skipped: Skipped = []
    splits = {
        split: usable(caches[split], rows.title, targets, data, skipped)
        for split, rows in sources.items()
    }
    if isinstance(task, Embed) and "corpus" in inputs.rows:
        task.corpus = corpus(inputs.rows["corpus"], spec, job, skipped)
    if data.eval is None:
        splits |= _hold_out(splits["train"], job, targets)
    if isinstance(task, Classify):
        task.class_weights = classes.weigh(splits["train"], job, targets)
        targets.priors = classes.priors(splits["train"], targets, task.class_weights)
    if job.eval.patience and "eval" not in splits:
        raise Refused("eval.patience needs rows to evaluate. Set data.eval or data.holdout.")
    count, size = len(splits["train"]), spec.size
    defaults.fill(job.train, spec.task, job.lora is not None, count, size.layer_weights)

    if isinstance(task, Embed):
        _require_negatives(splits["train"], job, inputs.roles)

    facts = survey.survey(splits, targets)
    facts["skipped"] = len(skipped)
    facts["warnings"] = survey.warnings(facts, skipped, data.max_length or 0)
    for warning in facts["warnings"]:
        warn(warning)
    return Prepared(job, spec, task, targets, splits, skipped, fingerprints, facts)


def tokenized(
    rows: Rows,
    fingerprint: str,
    spec: ModelSpec,
    task: Task,
    data: Data,
    grouped: bool = False,
) -> cache.Cache:
    keys = {"columns", "loss_on", "max_length", "on_too_long", "query_prefix", "passage_prefix"}
    layout = spec.sentences if spec.task == "embed" else None
    settings = data.model_dump(include=keys) | {
        "task": [spec.task, layout and [layout.lower_case, layout.pooling]],
        "tokenizer": spec.tokenizer_fingerprint(),
        "model": [spec.config.model_type, spec.needed_rows],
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
    source: cache.Cache, title: str, targets: Targets, data: Data, skipped: Skipped
) -> Examples:
    """The cache's examples whose label has a meaning. Adds all the rows left out to `skipped`."""
    left_out = list(source.skipped())
    meanings, faults = targets.meanings(source.label_texts)
    known = ~np.isin(source.columns["labels"], list(faults))
    for example in np.flatnonzero(~known).tolist():
        fault, place = faults[source.columns["labels"][example]], source.place(example)
        if data.on_bad_row == "refuse":
            raise cache.refusal(survey.where(place), fault)
        left_out.append(place | {"reason": fault.cause})
    if not known.any():
        why = f" At {survey.where(left_out[0])}, {left_out[0]['reason']}." if left_out else ""
        raise Refused(
            f"{title} has no usable row.{why} Correct the rows, or raise data.max_length."
        )
    skipped += left_out
    return Examples(source, np.flatnonzero(known), meanings)


def corpus(rows: Rows, spec: ModelSpec, job: Job, skipped: Skipped) -> Examples:
    """Passages alone, in the positives' column or in one of a usual name."""
    job, sample = job.model_copy(deep=True), first_chunk(rows, {})
    roles = {"positive": columns.texts_in(sample, job.data.columns.positive, "data.corpus")}
    require_columns(rows, roles)
    job.data.columns = Columns.model_validate(roles)
    filled = tokenized(rows, rows.fingerprint(), spec, Embed(spec, job, roles), job.data)
    return usable(filled, rows.title, Targets(), job.data, skipped)


def _require_negatives(train: Examples, job: Job, roles: Roles) -> None:
    one_epoch = job.train.model_copy(update={"steps": None, "epochs": 1})
    if "negative" not in roles and StepPlan(train.lengths, one_epoch).steps == len(train):
        raise Refused(
            "A step of one example has nothing to be compared with, so nothing would be learned. "
            "Raise train.batch_size (the memory stays the same), or add data.columns.negative."
        )


def _metric(asked: str | None, task: Task) -> str:
    metric = (asked or next(iter(task.metrics))).removeprefix("eval/")
    if metric not in task.metrics:
        raise Refused(
            f"eval.metric: this task has no {metric}.{nearest(metric, task.metrics)} "
            f"Choose one of {listed(task.metrics)}."
        )
    return metric


def _hold_out(examples: Examples, job: Job, targets: Targets) -> dict[str, Examples]:
    data = job.data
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
    texts = examples.column("texts")
    if job.task == "embed" and targets.kind == "none":  # rows that share a query or a passage
        texts = families(*examples.column("hashes").T[:2])
    mask = held_out(texts, groups, strata(examples.labels), wanted, job.train.seed)
    if mask.any():
        return {"train": examples.subset(~mask), "eval": examples.subset(mask)}
    cause = "No row can be held out without splitting copies or a group, or emptying a label."
    if asked:
        raise Refused(f"data.holdout: {cause} Give data.eval, or set data.holdout=0.")
    warn(f"{cause} Nothing is evaluated.")
    data.holdout = 0
    return {}
