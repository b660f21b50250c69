"""Writes the outputs of a finished run: the model, its card, the summary and the verdict."""

import json
import sys
import time
from contextlib import suppress
from importlib import metadata
from typing import Any

import torch
import transformers

from tunewell._version import VERSION
from tunewell.console import clock, format_metrics, say, shell_word, short_path
from tunewell.data.examples import Examples
from tunewell.data.labels.targets import Targets
from tunewell.engines import Engine
from tunewell.errors import plural
from tunewell.exporters import trained_model
from tunewell.exporters.card import write_card
from tunewell.exporters.checkpoint import export_checkpoint
from tunewell.files import atomic_folder, write_text
from tunewell.job import code
from tunewell.judging import mistakes, outcomes, slices, tfidf
from tunewell.judging.verdict import NOTHING_EVALUATED, PRUNED, Verdict, answered_prompts, judge
from tunewell.metrics.evaluation import Evaluation
from tunewell.prepare.examples import Prepared
from tunewell.runs import repeats
from tunewell.runs.checkpoints import Checkpoints, State
from tunewell.runs.folder import FORMAT, RunFolder
from tunewell.runs.records import EvaluationDetails, Summary
from tunewell.tasks.base import Task
from tunewell.training import precompute
from tunewell.training.frozen import baseline


def versions() -> dict[str, str]:
    """Return the versions of tunewell and its main libraries, as entries for the summary.

    They are read from the imported modules where possible, since package metadata may be missing.
    """
    installed = {
        "tunewell": VERSION,
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
    }
    if "peft" in sys.modules:
        installed["peft"] = sys.modules["peft"].__version__
    else:  # importing it would take seconds
        with suppress(metadata.PackageNotFoundError):
            installed["peft"] = metadata.version("peft")
    return {f"versions/{name}": version for name, version in installed.items()}


def save_details(
    folder: RunFolder, task: Task, examples: Examples, evaluation: Evaluation, step: int
) -> None:
    """Save an evaluation's tables, such as its mistakes, for the report of an unfinished run."""
    _save_tables(folder, _tables(task, examples, evaluation), step)


def _tables(task: Task, examples: Examples, evaluation: Evaluation) -> dict[str, Any]:
    """Return one split's tables, with the full lengths of the truncated ones under `totals`."""
    tables = mistakes.details(task, examples, evaluation)
    totals = mistakes.totals(evaluation)
    if totals:
        return tables | {"totals": totals}
    return tables


def _save_tables(folder: RunFolder, tables: dict[str, Any], step: int) -> None:
    if tables:
        folder.save(EvaluationDetails.from_dict({"step": step} | tables))


def finish(
    folder: RunFolder,
    prepared: Prepared,
    engine: Engine,
    state: State,
    evaluations: dict[str, Evaluation],
    extras: dict[str, Any],
) -> None:
    """Save the final model, its card and the run's summary, and print the results.

    The engine must hold the best weights, and `evaluations` maps each split to their evaluation.
    `extras` are further keys for the summary.
    """
    network, compute_plan, task = engine.network, engine.compute_plan, prepared.task
    untuned = precompute.untuned_scores(folder)
    scores = {
        f"{split}/{name}": value
        for split, evaluation in evaluations.items()
        for name, value in evaluation.scores.items()
    }
    shown = format_metrics(scores)
    scores |= {f"before/{key}": value for key, value in untuned.items()}
    job = prepared.job
    best = state.step if state.best_step is None else state.best_step
    steps = [line for line in folder.metrics() if "loss" in line]
    seconds = sum(line["seconds"] for line in steps)
    verdict = None
    if evaluations:
        verdict, extras = _verdict(folder, prepared, compute_plan.device, evaluations, best, extras)
        _keep_rows(folder, prepared, evaluations, best)
    scores |= _row_counts(prepared, evaluations)
    summary = {
        "task": code.name_of(str(job.task)),
        "steps": state.step,
        "best_step": best,
        **scores,
        **extras,
        **(verdict.to_summary() if verdict else {}),
        **_decisions(task.targets),
        "train/loss": steps[-1]["loss"],
        "train/seconds": seconds,
        "train/examples_per_second": sum(line["examples"] for line in steps) / seconds,
        **{f"rows/{split}": count for split, count in prepared.facts["rows"].items()},
        "rows/skipped": prepared.facts["skipped"],
        "rows/truncated": prepared.facts["truncated"],
        "fast_path": network.packed,
        "fast_paths": list(network.fast_paths),
        **{f"compute/{key}": value for key, value in compute_plan.recorded().items()},
        **versions(),
        "finished": time.time(),
    }
    with atomic_folder(folder.model) as temporary:
        if compute_plan.engine == "native":
            trained_model.save(temporary, network, prepared.spec, task.renderer, task.targets)
        else:
            weights = Checkpoints(folder.checkpoints, 1).load(best, "weights")
            export_checkpoint(temporary, job, weights, task.targets)
        base = prepared.spec.source.root.name
        write_card(temporary, job, prepared.spec.head, base, scores, prepared.facts)
    folder.save(Summary.from_dict(summary))

    shown = shown or format_metrics({"train/loss": steps[-1]["loss"]})
    say(f"Done: {plural(state.step, 'step')} in {clock(seconds)}. {shown}")
    if verdict:
        lines = [*verdict.lines(), *verdict.findings]
    elif prepared.scored_with_repeats:
        lines = prepared.division.caveats()
    else:
        lines = [NOTHING_EVALUATED]
    for line in [*lines, *repeats.about_only_scores(summary)]:
        say(line)
    source = (job.data.sources("test") or job.data.sources("eval") or job.data.sources("train"))[0]
    command = f"tunewell predict {shell_word(folder.path)} "
    command += "DATA" if source.title else shell_word(source.path[0])
    origin = f"step {best:,}" if best else "before the first step"
    say(f"The model, from {origin}, is in {short_path(folder.model)}")
    contents = "mistakes, curves and results" if verdict else "curves"
    say(f"Its {contents} are in {short_path(folder.report)}")
    say(f"Try: {command}")


def _verdict(
    folder: RunFolder,
    prepared: Prepared,
    device: str,
    evaluations: dict[str, Evaluation],
    best_step: int,
    extras: dict[str, Any],
) -> tuple[Verdict, dict[str, Any]]:
    """Judge the model on its last split. Also return `extras` with the baselines and the slices."""
    task = prepared.task
    extras = dict(extras)
    split = list(evaluations)[-1]
    history = folder.metrics()
    seconds_for_tfidf = 0.0
    frozen_sample = None
    if not extras.get("pruned"):
        tokens = sum(line["tokens"] for line in history if "loss" in line)
        seconds_for_tfidf = tfidf.allowance(prepared.spec.size.layer_weights, tokens, device)
        start = extras.get("baseline/frozen")
        rival = baseline.measure(prepared, split, device)
        if rival and (start is None or task.metric.gain(rival.score, start) > 0):
            extras["baseline/frozen"] = rival.score
            frozen_sample = rival.sample_size
    verdict = judge(
        task,
        prepared.splits,
        split,
        evaluations[split],
        precompute.untuned_scores(folder),
        history,
        best_step,
        frozen=extras.get("baseline/frozen"),
        seconds_for_tfidf=seconds_for_tfidf,
        folds=prepared.division.folds,
    )
    verdict.frozen_sample = frozen_sample
    if verdict.tfidf is not None:
        extras["baseline/tfidf"] = verdict.tfidf
    verdict.teacher = extras.get(f"teacher/{split}/{verdict.metric}")
    verdict.repeats_scored = int(prepared.division.scored_repeats(split).sum()) or None
    if split in prepared.scored_with_repeats:
        verdict.repeats_left_out = prepared.division.repeats[split]
        verdict.score_with_repeats = extras[f"with_repeats/{split}/{verdict.metric}"]
    if prepared.division.folds:
        _add_folds(verdict, prepared, evaluations["eval"], extras.get("folds/scores"))
    if prepared.job.eval.slices:
        extras |= _add_slices(verdict, prepared, evaluations[split])
    verdict.findings = prepared.division.caveats() + verdict.findings
    if extras.get("pruned"):
        verdict.findings = [PRUNED]
    return verdict, extras


def _add_folds(
    verdict: Verdict, prepared: Prepared, pooled: Evaluation, scores: list[float] | None
) -> None:
    """Tell the verdict about the cross-validation, given its evaluation and each fold's score."""
    verdict.cross_validated = pooled.scores[verdict.metric]
    verdict.fold_scores = scores
    rows = prepared.facts["rows"]
    in_scope = rows["eval"] - rows.get("eval_out_of_scope", 0)
    if verdict.split == "eval":
        verdict.repeats_left_out = rows["train"] - in_scope or None
    elif in_scope < rows["train"]:
        verdict.cross_validated_rows = in_scope


def _add_slices(verdict: Verdict, prepared: Prepared, evaluation: Evaluation) -> dict[str, Any]:
    """Score the verdict's rows by `eval.slices`, add any finding, and return a summary entry."""
    metric = prepared.task.metric
    examples = prepared.splits[verdict.split]
    try:
        found = slices.measure(metric, examples, evaluation, prepared.job.eval.slices or ())
    except slices.LeftOut as reason:
        verdict.findings.append(str(reason))
        return {}
    if finding := slices.finding(found, metric):
        verdict.findings.append(finding)
    return {"slices": found}


def _row_counts(prepared: Prepared, evaluations: dict[str, Evaluation]) -> dict[str, int]:
    """Count each split's rows that repeat training rows, and its prompts that were answered.

    The generation metrics come from those prompts alone.
    """
    counts = {f"rows/{split}_repeated": n for split, n in prepared.division.repeats.items() if n}
    for split, evaluation in evaluations.items():
        answered = answered_prompts(prepared.task, evaluation)
        if answered is not None:
            counts[f"rows/{split}_answered"] = answered
    return counts


def _decisions(targets: Targets) -> dict[str, Any]:
    """Return the calibrated temperature and thresholds, if any, as entries for the summary."""
    decisions: dict[str, Any] = {}
    if targets.temperature != 1:
        decisions["temperature"] = targets.temperature
    if targets.thresholds:
        decisions["thresholds"] = dict(zip(targets.names, targets.thresholds, strict=True))
    if targets.least_logit is not None:
        decisions["least_logit"] = targets.least_logit
    return decisions


def _keep_rows(
    folder: RunFolder, prepared: Prepared, evaluations: dict[str, Evaluation], step: int
) -> None:
    """Save the model's result on each row for `compare`, its mistakes, and the report's tables."""
    task, kept, errors = prepared.task, {}, []
    for split, evaluation in evaluations.items():
        examples = prepared.splits[split]
        was_trained_on = prepared.division.scored_repeats(split)
        kept[split] = outcomes.record(task, examples, evaluation, was_trained_on)
        errors += [{"split": split} | row for row in mistakes.listed(task, examples, evaluation)]
    write_text(folder.path / "outcomes.json", json.dumps({"format": FORMAT} | kept))
    write_text(folder.errors, "".join(json.dumps(row) + "\n" for row in errors))
    tables = {
        split: _tables(task, prepared.splits[split], evaluation)
        for split, evaluation in evaluations.items()
    }
    # The evaluation rows' tables stand at the top of the file, and the test rows' under `test`.
    _save_tables(folder, tables.pop("eval", {}) | tables, step)
