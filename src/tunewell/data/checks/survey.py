"""Computes statistics of the tokenized data, and the warnings that they call for."""

import json
import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunewell.data.examples import Examples
from tunewell.data.labels.label_cells import RARE_SEPARATORS, SEPARATORS
from tunewell.data.labels.targets import Targets, label_counts
from tunewell.errors import listed, plural

MIN_ROWS_FOR_OUTLIERS = 8
MAX_REPEATS = 10


def survey(splits: dict[str, Examples], targets: Targets) -> dict[str, Any]:
    """Return the facts about the data that a run records: rows, lengths, labels and duplicates."""
    train = splits["train"]
    texts = train.column("texts")
    distinct, text_ids = np.unique(texts, return_inverse=True)
    cuts = Cuts.of(splits.values())
    labels = [] if targets.kind == "number" else targets.names
    known = train.labels[train.has_label]
    counts = label_counts(known, len(labels)).tolist() if labels else []
    conflicts = 0
    if targets.kind == "single":
        pairs = np.unique(text_ids[train.has_label] * len(labels) + known)
        conflicts = int((np.bincount(pairs // len(labels)) > 1).sum())
    median, high = np.percentile(train.lengths, [50, 95], method="lower").tolist()
    rows = {split: len(splits.get(split, ())) for split in ("train", "eval", "test")}
    for split, examples in splits.items():
        if examples.is_out_of_scope.any():
            rows[f"{split}_out_of_scope"] = int(examples.is_out_of_scope.sum())
    return {
        "rows": rows,
        "tokens": int(train.lengths.sum(dtype=np.int64)),
        "lengths": {"median": median, "p95": high, "longest": int(train.lengths.max())},
        "truncated": cuts.rows,
        "lost_tokens": cuts.lost_tokens,
        "lost_share": cuts.share,
        "labels": labels,
        "label_counts": dict(zip(labels, counts, strict=True)),
        **targets.settings,
        "absent_labels": {
            split: absent_labels(examples, targets)
            for split, examples in splits.items()
            if split != "train"
        },
        "unlabelled": int((~known.any(1)).sum()) if targets.kind == "multiple" else 0,
        "left_to_the_teacher": len(train) - len(known),
        "duplicates": len(texts) - len(distinct),
        "conflicts": conflicts,
    }


def absent_labels(examples: Examples, targets: Targets) -> list[str]:
    """Return the classifier's labels that none of these rows has."""
    if targets.kind not in ("single", "multiple"):
        return []
    counts = label_counts(examples.labels, len(targets.names))
    return [targets.names[index] for index in np.flatnonzero(counts == 0)]


def about_absent_labels(names: list[str], split: str) -> list[str]:
    """Return a warning if there are labels that no row of a split has."""
    if not names:
        return []
    return [
        f"No {split} row has the label {listed(names, 5)}, so macro_f1 and the other scores "
        "don't show whether the model finds it. Evaluate on rows of every label."
    ]


@dataclass
class Cuts:
    """Counts the rows and the tokens that the length limit has truncated."""

    rows: int = 0
    lost_tokens: int = 0
    kept_tokens: int = 0

    @classmethod
    def of(cls, splits: Iterable[Examples]) -> "Cuts":
        """Count the truncated rows and tokens of all these splits together."""
        cuts = cls()
        for examples in splits:
            cuts.add(examples.lengths, examples.column("lost_tokens"))
        return cuts

    def add(self, lengths: np.ndarray, lost_tokens: np.ndarray) -> None:
        self.rows += int(np.count_nonzero(lost_tokens))
        self.lost_tokens += int(lost_tokens.sum(dtype=np.int64))
        self.kept_tokens += int(lengths.sum(dtype=np.int64))

    @property
    def share(self) -> float:
        """The share of all tokens that was lost."""
        return self.lost_tokens / max(1, self.lost_tokens + self.kept_tokens)

    def warnings(self, max_length: int) -> list[str]:
        """Return a warning about truncation, or an empty list if no row was truncated."""
        if not self.rows:
            return []
        return [
            f"{_rows(self.rows)} cut to {max_length:,} tokens, which loses {percent(self.share)} "
            "of all tokens. data.max_length and data.on_too_long change that."
        ]


def percent(share: float) -> str:
    """Format a fraction as a whole percentage, or as "under 1%" if it is that small but not 0."""
    return "under 1%" if 0 < share < 0.01 else f"{share:.0%}"


def about_skipped(skipped: list[dict[str, Any]]) -> list[str]:
    """Return a warning that counts the skipped rows and gives the most common reason."""
    if not skipped:
        return []
    reason, count = Counter(row["reason"] for row in skipped).most_common(1)[0]
    first = next(row for row in skipped if row["reason"] == reason)
    which = "" if count == len(skipped) else f"{count:,} of them "
    return [
        f"{_rows(len(skipped))} skipped, {which}because {reason} (first at {where(first)}). "
        "A run lists them all in skipped.jsonl."
    ]


def about_outliers(train: Examples) -> list[str]:
    """Return a warning if one score lies far beyond all others, as a table's total does."""
    if len(train) < MIN_ROWS_FOR_OUTLIERS:
        return []
    order = np.argsort(np.abs(train.labels - np.median(train.labels)))
    others = train.labels[order[:-1]]
    score = train.labels[order[-1]]
    low = others.min()
    high = others.max()
    if low - 2 * (high - low) <= score <= high + 2 * (high - low):
        return []
    return [
        f"{where(train.cache.place(train.ids[order[-1]]))}: the score {score:g} lies far from all "
        f"others ({low:g} to {high:g}). If it is a total or a slip, remove the row."
    ]


def shares(train: Examples, uses: np.ndarray) -> list[dict[str, Any]]:
    """Describe each source's share of a run. `uses` counts how often each example is taken."""
    sources = train.column("sources")
    entries = []
    for index, name in zip(np.unique(sources).tolist(), train.by_source(), strict=True):
        own = uses[sources == index]
        entry = {"name": name, "path": train.cache.sources[index].title, "rows": len(own)}
        entries.append(
            entry | {"share": float(own.sum() / uses.sum()), "epochs": float(own.mean())}
        )
    return entries


def about_shares(sources: list[dict[str, Any]]) -> list[str]:
    """Return warnings for the sources that a mixture leaves partly unused or repeats often."""
    messages = []
    for source in sources:
        if source["epochs"] < 0.95:
            messages.append(
                f"At its weight, only {percent(source['epochs'])} of {source['path']} is trained "
                "on. A higher weight, or more epochs or steps, would use more."
            )
        elif source["epochs"] > MAX_REPEATS:
            messages.append(
                f"At its weight, each row of {source['path']} is trained on about "
                f"{source['epochs']:.0f} times, and may be learned by heart."
            )
    return messages


def warnings(facts: dict[str, Any], kind: str) -> list[str]:
    """Return the warnings that the facts of `survey` call for, given the kind of the labels."""
    messages = []
    for split, names in facts["absent_labels"].items():
        messages += about_absent_labels([n for n in names if facts["label_counts"][n]], split)
    if facts["duplicates"] > facts["rows"]["train"] / 100:
        messages.append(
            f"The training data has {_rows(facts['duplicates'])} with the input of an earlier row."
        )
    if facts["conflicts"]:
        messages.append(f"Texts that stand under more than one label: {facts['conflicts']:,}.")
    if facts["unlabelled"]:
        messages.append(f"In training, no label applies to {_rows(facts['unlabelled'])}.")
    rows = facts["rows"]["train"] - facts["left_to_the_teacher"]
    if kind == "tags":
        return messages + _about_tags(facts["label_counts"])
    return messages + _about_labels(facts["label_counts"], rows) if rows else messages


def where(place: dict[str, Any]) -> str:
    """Name a row for a message, given its file and its line or row number."""
    unit = "line" if "line" in place else "row"
    return f"{place['file']}, {unit} {place[unit]}"


def _about_tags(counts: dict[str, int]) -> list[str]:
    """Return a warning if a token classifier's tags are all numbers, or if some look alike."""
    if all(name.isdecimal() for name in counts):
        return [
            "The tags are numbers, so each word is scored alone. To score entities, name the tags "
            "in data.labels, as in [O, B-PER, I-PER]."
        ]
    return _about_lookalikes(counts)


def _about_lookalikes(counts: dict[str, int]) -> list[str]:
    """Return a warning if some labels differ only in case, Unicode form or a trailing ".0"."""
    spellings = Counter(_meaning(name) for name in counts)
    lookalikes = [name for name in counts if spellings[_meaning(name)] > 1]
    if not lookalikes:
        return []
    return [f"These labels look alike but are separate classes: {listed(lookalikes, 6)}."]


def _about_labels(counts: dict[str, int], rows: int) -> list[str]:
    """Return warnings about classes that are unseen, rare, dominant or likely misread."""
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
    messages += _about_lookalikes(counts)
    for sign in SEPARATORS + RARE_SEPARATORS:
        parts = {name: {part.strip() for part in name.split(sign)} for name in counts}
        several = [name for name in counts if len(parts[name]) > 1 and parts[name] <= counts.keys()]
        if several:
            override = shlex.quote(f"data.label_separator={json.dumps(sign)}")
            messages.append(
                f"Labels such as {listed(several, 3)} look like several labels in one cell. Each "
                f"combination is a class, unless you set data.label_type=multiple {override}."
            )
    if all(re.fullmatch(r"-?(0|[1-9]\d*)([.,]\d+)?", name) for name in counts) and any(
        re.search(r"[.,]0*[1-9]", name) for name in counts
    ):
        messages.append(
            "The labels train as classes. For a regression, set data.label_type=number."
        )
    return messages


def _meaning(label: str) -> str:
    """Normalise a label's case and Unicode form, and drop a trailing "." or ".0"."""
    plain = unicodedata.normalize("NFKC", label).casefold()
    return re.sub(r"(?<=\d)\.0+$|\.$", "", plain)


def _rows(count: int) -> str:
    return plural(count, "row")
