"""Reads from a run's records which of its scores come from rows that were also trained on."""

from typing import Any

from tunewell.console import format_metrics
from tunewell.errors import plural
from tunewell.runs.folder import RunFolder

SPLITS = ("eval", "test")


def in_scores(folder: RunFolder) -> dict[str, int]:
    """Count, by split, the rows behind the final scores that were also in the training set.

    Splits without such rows are left out.
    """
    summary = folder.read_summary()
    recorded = summary.to_dict()
    overlap = (folder.read_setup().data or {}).get("overlap", {})
    counts = {}
    for split in SPLITS:
        count = recorded.get(f"rows/{split}_repeated", overlap.get(split))
        # A run that left its repeats out has a second set of scores, on all rows.
        if count and summary.select(f"{split}/") and not summary.select(f"with_repeats/{split}/"):
            counts[split] = count
    return counts


def marked_summary(folder: RunFolder) -> dict[str, Any]:
    """Return a run's summary, with the count of scored rows that were also trained on.

    The count goes under `verdict/repeats_scored`. Some runs recorded it only in setup.json.
    """
    summary = folder.read_summary().to_dict()
    count = in_scores(folder).get(summary.get("verdict/split", ""))
    if count:
        summary.setdefault("verdict/repeats_scored", count)
    return summary


def only_scores(summary: dict[str, Any], split: str) -> dict[str, float]:
    """Return a split's `with_repeats/...` scores if it has no held-out scores, or else {}.

    That happens when every row of the split is also in the training set.
    """
    if any(key.startswith(f"{split}/") for key in summary):
        return {}
    prefix = f"with_repeats/{split}/"
    return {k: score for k, score in summary.items() if k.startswith(prefix) and score is not None}


def about_only_scores(summary: dict[str, Any]) -> list[str]:
    """Returns a sentence with the scores of each split whose every row was trained on."""
    lines = []
    for split in SPLITS:
        scores = only_scores(summary, split)
        if scores:
            rows = plural(summary[f"rows/{split}_repeated"], f"{split} row")
            lines.append(
                f"On the {rows} also trained on, so not held out: {format_metrics(scores)}."
            )
    return lines
