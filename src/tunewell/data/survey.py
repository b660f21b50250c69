"""What the prepared data looks like, and what about it deserves a warning."""

import re
import unicodedata
from collections import Counter
from typing import Any

import numpy as np

from tunewell.data.examples import Examples
from tunewell.data.targets import Targets, label_counts
from tunewell.errors import listed


def survey(splits: dict[str, Examples], targets: Targets) -> dict[str, Any]:
    train = splits["train"]
    texts = train.column("texts")
    distinct, text_ids = np.unique(texts, return_inverse=True)
    labels = [] if targets.kind == "number" else targets.names
    counts = label_counts(train.labels, len(labels)).tolist() if labels else []
    conflicts = 0
    if targets.kind == "single":
        pairs = np.unique(text_ids * len(labels) + train.labels)
        conflicts = int((np.bincount(pairs // len(labels)) > 1).sum())
    median, high = np.percentile(train.lengths, [50, 95], method="lower").tolist()
    return {
        "rows": {split: len(splits.get(split, ())) for split in ("train", "eval", "test")},
        "tokens": int(train.lengths.sum(dtype=np.int64)),
        "lengths": {"median": median, "p95": high, "longest": int(train.lengths.max())},
        "truncated": sum(int(examples.column("cut").sum()) for examples in splits.values()),
        "labels": labels,
        "label_counts": dict(zip(labels, counts, strict=True)),
        "unlabelled": int((~train.labels.any(1)).sum()) if targets.kind == "multiple" else 0,
        "duplicates": len(texts) - len(distinct),
        "conflicts": conflicts,
        "overlap": {
            split: int(np.isin(examples.column("texts"), distinct).sum())
            for split, examples in splits.items()
            if split != "train"
        },
    }


def losses(skipped: list[dict[str, Any]], truncated: int, max_length: int) -> list[str]:
    """Warnings about rows that were left out or cut."""
    messages = []
    if skipped:
        reason, count = Counter(row["reason"] for row in skipped).most_common(1)[0]
        first = next(row for row in skipped if row["reason"] == reason)
        messages.append(
            f"{_rows(len(skipped))} skipped, {count:,} of them because {reason} (first at "
            f"{where(first)}). A run lists them all in skipped.jsonl."
        )
    if truncated:
        messages.append(
            f"{_rows(truncated)} cut to {max_length:,} tokens. "
            "data.max_length and data.on_too_long change that."
        )
    return messages


def warnings(facts: dict[str, Any], skipped: list[dict[str, Any]], max_length: int) -> list[str]:
    messages = losses(skipped, facts["truncated"], max_length)
    for split, count in facts["overlap"].items():
        if count:
            messages.append(
                f"{_rows(count)} of the {split} data also in the training data, "
                "which flatters its score."
            )
    if facts["duplicates"] > facts["rows"]["train"] / 100:
        messages.append(f"{_rows(facts['duplicates'])} in training repeat an earlier row's input.")
    if facts["conflicts"]:
        messages.append(f"Texts that stand under more than one label: {facts['conflicts']:,}.")
    if facts["unlabelled"]:
        messages.append(f"{_rows(facts['unlabelled'])} in training learn that no label applies.")
    return messages + _about_labels(facts["label_counts"], facts["rows"]["train"])


def where(place: dict[str, Any]) -> str:
    unit = "line" if "line" in place else "row"
    return f"{place['file']}, {unit} {place[unit]}"


def _about_labels(counts: dict[str, int], rows: int) -> list[str]:
    messages = []
    unseen = [name for name, count in counts.items() if not count]
    if unseen:
        messages.append(f"No training row has the label {listed(unseen, 5)}.")
    lone = [name for name, count in counts.items() if count == 1]
    if lone:
        messages.append(
            f"Only one training row has the label {listed(lone, 5)}. Is it a typo, or a totals row?"
        )
    if counts and max(counts.values()) > 0.9 * rows:
        messages.append(
            f"Over 90% of the rows have the label {listed([max(counts, key=counts.__getitem__)])}, "
            "so accuracy says little. Consider eval.metric=macro_f1."
        )
    if len(counts) > max(20, rows / 2):
        messages.append(f"{len(counts):,} labels for {rows:,} rows: check data.columns.label.")
    spellings = Counter(_meaning(name) for name in counts)
    twins = [name for name in counts if spellings[_meaning(name)] > 1]
    if twins:
        messages.append(f"These labels look alike but are separate classes: {listed(twins, 6)}.")
    parts = {name: [part.strip() for part in re.split("[,;|]", name)] for name in counts}
    several = [n for n, split in parts.items() if len(split) > 1 and set(split) <= set(counts)]
    if several:
        messages.append(
            f"Labels such as {listed(several, 3)} look like several labels in one cell. "
            "Each combination trains as a class of its own, unless data.label_type=multiple."
        )
    if all(re.fullmatch(r"-?\d+(\.\d+)?", n) for n in counts) and any(float(n) % 1 for n in counts):
        messages.append(
            "The labels train as classes. For a regression, set data.label_type=number."
        )
    return messages


def _meaning(label: str) -> str:
    plain = unicodedata.normalize("NFKC", label).casefold()
    return re.sub(r"(?<=\d)\.0+$|\.$", "", plain)


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"
