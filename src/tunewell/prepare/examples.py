"""Tokenizes a job's sources and divides them into splits."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tunewell.console import warn
from tunewell.data import labels, survey
from tunewell.data.encoding import text_hash
from tunewell.data.examples import Examples, segments_of
from tunewell.data.holdout import held_out
from tunewell.data.steps import StepPlan
from tunewell.data.targets import strata
from tunewell.errors import Refused
from tunewell.hardware.compute_plan import count_workers
from tunewell.hardware.memory import Workload
from tunewell.job import defaults, zero
from tunewell.job.loading import TEMPLATES
from tunewell.job.schema import Job
from tunewell.job.values import count_of
from tunewell.models import adapters
from tunewell.models.spec import ModelSpec
from tunewell.prepare.inputs import Inputs
from tunewell.prepare.tokenizing import Skipped, read_corpus, tokenize, usable_examples
from tunewell.tasks import building, classes
from tunewell.tasks.base import CoupledTask, Task
from tunewell.tasks.choosing import choose_metric


@dataclass
class Prepared:
    job: Job  # with every default filled in
    spec: ModelSpec
    task: Task
    splits: dict[str, Examples]
    skipped: Skipped
    fingerprints: dict[str, str]  # by job key, of each file whose change would change the result
    facts: dict[str, Any]

    @cached_property
    def plan(self) -> StepPlan:
        return StepPlan(self.splits["train"].lengths, self.job.train)

    @cached_property
    def workload(self) -> Workload:
        job, task, size = self.job, self.task, self.spec.size
        lengths = self.splits["train"].lengths
        stage, offload = zero.stage_and_offload(job)
        dropout = job.train.dropout if task.uses_dropout else 0.0
        step = job.train.batch_tokens or (job.train.batch_size or 1) * lengths.mean()
        longest = int(lengths.max())
        if isinstance(task, CoupledTask):  # whose segments are scheduled one by one
            longest = min(longest, task.max_length)
        return Workload(
            size if dropout is None else replace(size, drops_scores=dropout > 0),
            longest,
            adapters.count(job.lora, self.spec) if job.lora else size.weights,
            job.train.optimizer,
            quantized=bool(job.lora and job.lora.quantize),
            writes=task.head.is_generative,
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
        if isinstance(self.task, CoupledTask):
            return len(segments_of(self.splits["train"].take(largest)))
        return len(largest)

    def workers(self) -> int:
        """How many this machine would start."""
        step, lengths = len(self.plan.examples(1)), self.splits["train"].lengths
        tokens = int(self.plan.steps * step * lengths.mean())
        return count_workers(self.job.compute, self.workload, step, tokens)


def prepare(inputs: Inputs, expected: dict[str, str] | None = None) -> Prepared:
    """Tokenizes the job's rows, and fills in its remaining defaults.

    `expected` holds the fingerprints of a run that is being resumed.
    """
    job, data, roles = inputs.job, inputs.job.data, inputs.roles
    spec = ModelSpec(inputs.model, inputs.task_class.head, job.trust_remote_code)
    building.configure(inputs.task_class, job, spec, roles)
    task = inputs.task_class(spec, job, roles)
    if job.lora:
        job.lora = adapters.settle(job.lora, spec)
    if isinstance(data.labels, str):
        data.labels = labels.from_file(Path(data.labels))
    fingerprints = _fingerprints(inputs, spec)
    _require_unchanged(inputs, fingerprints, expected or {})

    sources = {split: rows for split, rows in inputs.rows.items() if split != "corpus"}
    caches = {
        split: tokenize(task, rows, fingerprints[f"data.{split}"], grouped=split == "train")
        for split, rows in sources.items()
    }
    if task.head.output == "pooled" and ("label" in roles or "score" in roles):
        task.targets = classes.settle(job, roles, caches["train"], sources["train"].title)
    task.metric = choose_metric(job.eval.metric, task)
    if not task.metric.function:
        job.eval.metric = task.metric.name
    skipped: Skipped = []
    splits = {
        split: usable_examples(caches[split], rows.title, task.targets, data.on_bad_row, skipped)
        for split, rows in sources.items()
    }
    if "corpus" in inputs.rows:
        task.corpus = read_corpus(task, inputs.rows["corpus"], skipped)
    if data.eval is None:
        splits |= _hold_out(splits["train"], job, task)
    if job.eval.patience and "eval" not in splits:
        raise Refused("eval.patience needs rows to evaluate. Set data.eval or data.holdout.")
    _fill_in_defaults(job, task, len(splits["train"]))
    task.inspect(splits["train"])

    facts = survey.survey(splits, task.targets)
    facts["skipped"] = len(skipped)
    facts["warnings"] = survey.warnings(facts, skipped, task.max_length)
    for warning in facts["warnings"]:
        warn(warning)
    return Prepared(job, spec, task, splits, skipped, fingerprints, facts)


def _fingerprints(inputs: Inputs, spec: ModelSpec) -> dict[str, str]:
    fingerprints = {f"data.{split}": rows.fingerprint() for split, rows in inputs.rows.items()}
    if inputs.job.data.template not in TEMPLATES:  # it is a file
        fingerprints["data.template"] = f"{text_hash(str(spec.tokenizer.chat_template)):x}"
    return fingerprints


def _require_unchanged(inputs: Inputs, now: dict[str, str], expected: dict[str, str]) -> None:
    changed = [key for key, fingerprint in expected.items() if now.get(key) != fingerprint]
    if changed:
        rows = inputs.rows.get(changed[0].removeprefix("data."))
        file = rows.title if rows else inputs.job.data.template
        raise Refused(
            f"{changed[0]} ({file}) has changed since the run began. "
            "Restore it to resume, or train a new run on the new data."
        )


def _fill_in_defaults(job: Job, task: Task, rows: int) -> None:
    train = job.train
    if train.batch_size is None and train.batch_tokens is None:
        train.batch_size = task.default_batch_size(rows)
    if train.epochs is None and train.steps is None:
        train.epochs = task.default_epochs(rows)
    if train.learning_rate is None:
        rate = defaults.learning_rate(job.lora is not None, task.spec.size.layer_weights)
        train.learning_rate = rate / task.learning_rate_divisor


def _hold_out(examples: Examples, job: Job, task: Task) -> dict[str, Examples]:
    """Returns the train and eval splits, or nothing if no row is held out."""
    data = job.data
    was_asked = data.holdout is not None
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
    identities = task.input_identities(examples)
    mask = held_out(identities, groups, strata(examples.labels), wanted, job.train.seed)
    if mask.any():
        return {"train": examples.subset(~mask), "eval": examples.subset(mask)}
    cause = "No row can be held out without splitting copies or a group, or emptying a label."
    if was_asked:
        raise Refused(f"data.holdout: {cause} Give data.eval, or set data.holdout=0.")
    warn(f"{cause} Nothing is evaluated.")
    data.holdout = 0
    return {}
