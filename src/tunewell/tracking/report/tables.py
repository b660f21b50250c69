"""Builds the report's tables of classes, confusions, mistakes and answers, for each split."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from tunewell.errors import listed, plural
from tunewell.judging.slices import as_cells
from tunewell.judging.verdict import Verdict, figure
from tunewell.runs import repeats
from tunewell.runs.folder import RunFolder
from tunewell.runs.records import EvaluationDetails, Row

MAX_ROWS = 30
MAX_MISTAKES = 20


@dataclass
class Table:
    """A titled list, of which the page shows the first `MAX_ROWS` entries."""

    title: str
    rows: list[Row]
    total: int | None = None  # the length of the whole list, if `rows` may be only its start
    rest: str = "are in evaluation.json"  # ends the sentence about the entries that are left out
    quotes_rows: bool = False  # whether it holds text or images from the user's data
    remark: str = ""  # shown in place of that sentence if no entry is known to be left out

    @property
    def shown(self) -> list[Row]:
        return self.rows[:MAX_ROWS]

    @property
    def note(self) -> str:
        """Says how many entries are left out, and where they are."""
        total = self.total or len(self.rows)
        left_out = total - len(self.shown)
        if left_out <= 0:
            return self.remark
        return f"{len(self.shown)} of {total:,} are shown. The other {left_out:,} {self.rest}."


@dataclass
class Section:
    """A part of the report, with tables that all describe the same rows of data."""

    heading: str
    tables: list[Table]
    rows: str = ""  # what those rows are called, as in "test rows"


def name_of_rows(split: str, settings: dict[str, Any]) -> str:
    """Returns what the pages call a split's rows. `settings` is the job, by dotted keys."""
    if split == "test":
        return "test rows"
    if settings.get("eval.folds"):
        return "out-of-fold rows"
    has_file = any(key.startswith("data.eval") for key in settings)
    return "evaluation rows" if has_file else "held-out rows"


def origin_of_rows(split: str, settings: dict[str, Any]) -> str:
    """Returns a split's name with its files, as in "the test rows of tickets.csv"."""
    files: list[str] = []
    for key, value in settings.items():
        if key.startswith(f"data.{split}.") and key.endswith(".path"):
            files += [value] if isinstance(value, str) else value
    source = listed([PurePath(file).name for file in files], 3) if files else "the training data"
    return f"the {name_of_rows(split, settings)} of {source}"


def details_of(folder: RunFolder) -> dict[str, EvaluationDetails]:
    """Returns the tables that evaluation.json holds, by split."""
    content = folder.read_evaluation().to_dict()
    test = content.pop("test", None)
    details = {"eval": EvaluationDetails.from_dict(content)}
    if test is not None:
        details["test"] = EvaluationDetails.from_dict(test)
    return details


def sections(folder: RunFolder, settings: dict[str, Any]) -> list[Section]:
    """Return the report's sections of tables for one run.

    They describe the split on which the run's main score, its verdict, was measured.
    """
    summary = folder.read_summary().to_dict()
    verdict = Verdict.from_summary(summary)
    details = details_of(folder)
    splits = [verdict.split if verdict else "eval"]
    if splits == ["test"] and "test" not in details:
        # evaluation.json has only the evaluation rows' tables. Some of the test rows' can be
        # made from other files, and the others follow them under their own heading and score.
        details["test"] = _from_outcomes(folder, "test")
        splits.append("eval")

    trained_on = repeats.in_scores(folder)
    found = []
    for split in splits:
        heading = f"On {origin_of_rows(split, settings)}"
        if verdict and summary.get(f"{split}/{verdict.metric}") is not None:
            heading += f": {verdict.metric} {figure(summary[f'{split}/{verdict.metric}'])}"
        elif details[split].step:
            heading += f", at step {details[split].step:,}"
        if split in trained_on:
            heading += f" (includes {plural(trained_on[split], 'trained row')})"
        tables = [table for table in _tables(folder, split, details[split]) if table.rows]
        if verdict and split == verdict.split:
            tables = _slices(summary.get("slices", []), verdict.metric) + tables
        found.append(Section(heading, tables, name_of_rows(split, settings)))
    found.append(Section("Beside other models", _beside_other_models(summary)))
    return [section for section in found if section.tables]


def _slices(slices: list[Row], metric: str) -> list[Table]:
    """Return a table for each column of `eval.slices`, from the summary's list of slices."""
    tables: dict[str, Table] = {}
    for each in slices:
        title = f"Slices by {each['column']}, the weakest first"
        table = tables.setdefault(title, Table(title, [], None, "are in summary.json", True))
        table.rows.append(as_cells(each, metric))
    return list(tables.values())


def _tables(folder: RunFolder, split: str, details: EvaluationDetails) -> list[Table]:
    totals = details.to_dict().get("totals", {})
    in_errors = "are in errors.jsonl"
    if not folder.errors.exists():
        in_errors = "will be in errors.jsonl once the run has succeeded"

    def mistakes(title: str, key: str) -> Table:
        rows = getattr(details, key)
        total = totals.get(key)
        if rows and total is None:
            total = len(_mistakes(folder, split))
        return Table(title, rows, total, in_errors, quotes_rows=True)

    confusions = Table("Confusions", details.confusions, totals.get("confusions"))
    confusions.rest = f"are rarer, and their rows {in_errors}"
    if confusions.total is None:
        confusions.remark = f"These are the commonest. All mistakes {in_errors}."
    classes = Table("Classes, the weakest first", sorted(details.per_class, key=lambda r: r["f1"]))
    if not details.to_dict().keys() & {"step", "confusions", "totals"}:
        classes.rest = "are in outcomes.json"
    answers = Table("Sample answers", _answers(folder, split, details.samples), quotes_rows=True)
    if totals.get("samples", 0) > len(answers.rows):
        answers.total = totals["samples"]
        answers.rest = "were scored, but their answers are not kept"
    coverage = details.coverage_curve
    return [
        confusions,
        classes,
        mistakes("Most confident errors", "confident_errors"),
        mistakes("Queries that failed", "failed_queries"),
        Table("Answering only above a threshold", coverage[::2], len(coverage)),
        answers,
    ]


def _answers(folder: RunFolder, split: str, samples: list[Row]) -> list[Row]:
    """Return the sample answers, each with the untuned model's answer to the same prompt."""
    baseline = folder.read_untuned_scores()
    key = "samples" if split == "eval" else "test_samples"
    earlier = baseline.to_dict().get(key, []) if baseline else []
    untuned_answers = {row["prompt"]: row["text"] for row in earlier}
    answers = []
    for sample in samples:
        answer: Row = {key: sample[key] for key in ("prompt", "expected") if key in sample}
        answer["before"] = untuned_answers.get(sample["prompt"])
        answer["after"] = sample["text"]
        answers.append(answer | {key: cell for key, cell in sample.items() if key != "text"})
    return answers


def _mistakes(folder: RunFolder, split: str) -> list[Row]:
    """Returns all of a split's mistakes from errors.jsonl, the worst first."""
    with suppress(FileNotFoundError), folder.errors.open(encoding="utf-8") as file:
        return [row for row in map(json.loads, file) if row.pop("split") == split]
    return []


def _from_outcomes(folder: RunFolder, split: str) -> EvaluationDetails:
    """Makes a split's tables of classes and of mistakes from outcomes.json and errors.jsonl."""
    worst = _mistakes(folder, split)[:MAX_MISTAKES]
    for row in worst:
        row["where"] = f"{row.pop('file')}, line {row.pop('line')}"
    key = "failed_queries" if worst and "rank" in worst[0] else "confident_errors"
    per_class = folder.read("outcomes").get(split, {}).get("per_class", [])
    return EvaluationDetails.from_dict({"per_class": per_class, key: worst})


def _beside_other_models(summary: dict[str, Any]) -> list[Table]:
    """Return tables that compare the model's metrics with the untuned model's and the teacher's.

    They belong to no one split, since each line names its own, as in eval/loss.
    """
    before_and_after = [
        {"metric": key, "before": summary[f"before/{key}"], "after": after}
        for key, after in summary.items()
        if f"before/{key}" in summary
    ]
    student_and_teacher = [
        {
            "figure": key.replace("_", " "),
            "student": summary.get(f"student/{key}", summary.get(key)),
            "teacher": summary[f"teacher/{key}"],
        }
        for key in (k.removeprefix("teacher/") for k in summary if k.startswith("teacher/"))
    ]
    tables = {"Before and after": before_and_after, "Student and teacher": student_and_teacher}
    return [
        Table(title, rows, rest="are in summary.json") for title, rows in tables.items() if rows
    ]
