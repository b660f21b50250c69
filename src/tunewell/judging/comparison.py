"""Compares two models on the same rows: whether one is better, and where they differ."""

from itertools import compress
from typing import Any

import numpy as np

from tunewell.data.labels import label_names
from tunewell.errors import Refused, listed, plural
from tunewell.job import secrets, text
from tunewell.judging import copies, intervals, outcomes
from tunewell.judging.outcomes import Outcomes
from tunewell.judging.verdict import figure
from tunewell.metrics.row_scores import RowScores
from tunewell.metrics.standard import WITH_REJECTION
from tunewell.runs.folder import RunFolder

LISTED = 20
FEWEST_ROWS = 2  # A comparison on rows that neither model has trained on needs at least this many.
FEWEST_FOR_A_WINNER = 6  # On fewer different rows, any difference is within the noise.
_GIVE_DATA = "Name a file on which to score both, as in `tunewell compare A B test.csv`."


def of_runs(first: RunFolder, second: RunFolder, metric: str | None = None) -> dict[str, Any]:
    """Compare two runs by their stored per-row results, without loading a model.

    This uses their test rows if they share any, and otherwise their evaluation rows.
    """
    kept = [folder.read("outcomes") for folder in (first, second)]
    names = first.path.name, second.path.name
    for name, splits in zip(names, kept, strict=True):
        if not splits:
            raise Refused(f"The run {name} has kept no results for single rows. {_GIVE_DATA}")
    for split in ("test", "eval"):
        if all(split in splits for splits in kept) and set(kept[0][split]["keys"]) & set(
            kept[1][split]["keys"]
        ):
            pair = kept[0][split], kept[1][split]
            result = _compare_kept((first, second), pair, metric, f"{split} row")
            for folder, splits in zip((first, second), kept, strict=True):
                repeats = (folder.read_setup().data or {}).get("overlap", {}).get(split)
                if repeats and "trained_on" not in splits[split]:
                    result["winner"] = None
                    result["is_worse"] = False
                    result["undecided"] = f"{folder.path.name} has trained on some of the rows"
                    result["conclusion"][2] = (
                        f"No winner is named, since {folder.path.name} trained on "
                        f"{plural(repeats, f'{split} row')} and did not record which. {_GIVE_DATA}"
                    )
            return result | {"keys": differing_keys(first, second)}
    raise Refused(f"{names[0]} and {names[1]} were scored on different rows. {_GIVE_DATA}")


def _compare_kept(
    folders: tuple[RunFolder, RunFolder],
    kept: tuple[Outcomes, Outcomes],
    metric: str | None,
    noun: str,
) -> dict[str, Any]:
    """Compare two runs' stored results on one split, even if their sets of labels differ."""
    names = folders[0].path.name, folders[1].path.name
    data = [_stored_job(folder).get("data", {}) for folder in folders]
    labels = [list(each.get("labels") or ()) for each in data]
    if not all(labels) or set(labels[0]) == set(labels[1]):
        return compare(*kept, names, metric, noun)
    if all(each.get("label_type") == "single" for each in data):
        first = outcomes.with_missing_labels(kept[0], labels[0], kept[1])
        second = outcomes.with_missing_labels(kept[1], labels[1], kept[0])
        result = compare(first, second, names, metric, noun)
        if result["missing_labels"] and not metric and kept[1]["metric"] != result["metric"]:
            result["conclusion"].append(f"That leaves only accuracy to compare. {_GIVE_DATA}")
        return result
    # A multi-label row would be only partly wrong, and by how much can't be told without the model.
    result = compare(*kept, names, metric, noun)
    if set(kept[0]["keys"]) != set(kept[1]["keys"]):
        cause = "their labels differ, and the rows with a label that one lacks are left out"
        result["conclusion"].append(f"But {cause}. {_GIVE_DATA}")
        result["undecided"] = cause
    return result


def compare(
    first: Outcomes, second: Outcomes, names: tuple[str, str], metric: str | None, noun: str = "row"
) -> dict[str, Any]:
    """Compare two models' per-row results on the rows that both were scored on.

    Return both scores, the second minus the first with its 95% interval, the winner if there is
    one, sentences that say so, and the classes and rows that changed. Rows that either model has
    trained on are left out, unless too few would remain. The sentences call a row a `noun`.
    """
    asked = metric
    metric = _choose_metric(first, second, asked)
    (rows_a, keys_a), (rows_b, keys_b) = (
        outcomes.row_scores(each, metric) for each in (first, second)
    )
    _, in_a, in_b = np.intersect1d(keys_a, keys_b, return_indices=True)
    is_repeat = outcomes.trained_on(first, rows_a.positions[in_a])
    is_repeat |= outcomes.trained_on(second, rows_b.positions[in_b])
    repeats = int(is_repeat.sum())
    is_held_out = not repeats or len(in_a) - repeats >= FEWEST_ROWS
    if is_held_out:
        in_a, in_b = in_a[~is_repeat], in_b[~is_repeat]
    rows_a, rows_b = rows_a.take(in_a), rows_b.take(in_b)
    _count_the_same_classes((first, second), (rows_a, rows_b))
    observed = copies.observations(outcomes.originals_in(first), rows_a.positions)
    interval = intervals.of_difference(rows_a, rows_b, metric, observed) if len(in_a) else None
    if interval is None:
        raise Refused(f"{names[0]} and {names[1]} share too few rows to be compared. {_GIVE_DATA}")
    scores = rows_a.score(), rows_b.score()
    difference, winner = scores[1] - scores[0], None
    is_worse = False
    undecided = None
    if not is_held_out:
        undecided = "one of them has trained on the rows"
    elif not interval[0] <= 0 <= interval[1]:
        is_worse = (difference > 0) != second["scores"][metric]["higher_is_better"]
        winner = names[0] if is_worse else names[1]
    elif len(np.unique(observed)) < FEWEST_FOR_A_WINNER:
        undecided = f"they share fewer than {FEWEST_FOR_A_WINNER} different rows"
    if not np.isfinite([*scores, *interval]).all():
        undecided = f"{metric} is not a finite number"

    rows = plural(len(in_a), noun)
    if repeats and is_held_out:
        rows += f", without the {repeats:,} that one of the two has trained on"
    elif len(in_a) < max(len(keys_a), len(keys_b)):
        rows = f"the {rows} that both were scored on"
    lines = [
        f"{metric} is {figure(scores[0])} for {names[0]} and {figure(scores[1])} for "
        f"{names[1]}, on {rows}.",
        f"The difference is {difference:+.4f} (95% interval {interval[0]:+.4f} to "
        f"{interval[1]:+.4f}).",
        f"{winner} is better."
        if winner
        else "That is within the noise: these rows show neither to be better.",
    ]
    if not is_held_out:
        lines[-1] = (
            f"No winner is named, since one of the two has trained on {repeats:,} of these rows. "
            "Name a file of rows that neither has seen."
        )
    if note := copies.note(observed):
        lines.append(note)
    weights = [each.columns.get("weights") for each in (rows_a, rows_b)]
    if metric in ("loss", "perplexity") and not np.array_equal(*weights):  # type: ignore[arg-type]
        lines.append(
            f"But the two count different tokens, so {metric} doesn't compare them. "
            "Try eval.metric=chrf."
        )
        undecided = f"their {metric} is over different tokens"
    missing, remarks = _missing_labels((first, second), (rows_a, rows_b), names, metric)
    with_rejection = None
    if not asked and all(WITH_REJECTION in each["scores"] for each in (first, second)):
        # The usual metrics don't change when a model stops rejecting out-of-scope rows.
        other = compare(first, second, names, WITH_REJECTION, noun)
        remarks += other["conclusion"][:3]
        with_rejection = {
            key: other[key] for key in ("scores", "difference", "interval", "is_worse")
        }
    return {
        "metric": metric,
        "scores": list(scores),
        "difference": difference,
        "interval": list(interval),
        "winner": winner,
        "is_worse": is_worse,
        **({"with_rejection": with_rejection} if with_rejection else {}),
        "undecided": undecided,
        "missing_labels": missing,
        "rows": len(in_a),
        "trained_on": repeats,
        "conclusion": lines + remarks,
        "classes": _changed_classes(first, second)
        if len(in_a) == len(keys_a) == len(keys_b)
        else [],
        **_changed_rows(first, second, without_repeats=is_held_out),
    }


def _count_the_same_classes(
    pair: tuple[Outcomes, Outcomes], rows: tuple[RowScores, RowScores]
) -> None:
    """Give two multi-label macro-F1 scores the classes of both models, in place.

    A class that no row has counts as 0, which must not burden only the model that knows it.
    """
    if not all(each.formula == "macro_f1" and each.columns["true"].ndim == 2 for each in rows):
        return
    a, b = ([row["label"] for row in each["per_class"]] for each in pair)
    if len(a) == len(b) and not any("missing_labels" in each for each in pair):
        return
    classes = len(a) + len(b) - len(label_names.rows_by_name(a, b))
    for each in rows:
        for name, flags in each.columns.items():  # [rows, classes]
            each.columns[name] = np.pad(flags, ((0, 0), (0, max(0, classes - flags.shape[1]))))


def _missing_labels(
    pair: tuple[Outcomes, Outcomes],
    rows: tuple[RowScores, RowScores],
    names: tuple[str, str],
    metric: str,
) -> tuple[dict[str, Any], list[str]]:
    """Return the labels of the compared rows that `a` and `b` lack, and sentences that say so."""
    missing = {}
    lines = []
    is_known = np.ones(len(rows[0]), bool)
    for side, name, recorded, own in zip("ab", names, pair, rows, strict=True):
        lacked = recorded.get("missing_labels", {})
        is_lacked = np.isin(own.positions, lacked.get("positions", []))
        if count := int(is_lacked.sum()):
            missing[side] = {"labels": lacked["labels"], "rows": count}
            noun = "label" if len(lacked["labels"]) == 1 else "labels"
            lines.append(
                f"{name} lacks the {noun} {listed(lacked['labels'], 5)}, which makes "
                f"{plural(count, 'row')} count as wrong for it."
            )
            is_known &= ~is_lacked
    if missing and is_known.any():
        a, b = (figure(own.take(np.flatnonzero(is_known)).score()) for own in rows)
        lines.append(
            f"On the other {plural(int(is_known.sum()), 'row')}, {metric} is {a} for {names[0]} "
            f"and {b} for {names[1]}."
        )
    return missing, lines


def _choose_metric(first: Outcomes, second: Outcomes, asked: str | None) -> str:
    """Return the metric to compare by: the one asked for, or else one that both models have."""
    shared = [name for name in second["scores"] if name in first["scores"]]
    if not shared:
        raise Refused(
            "The two share no metric that is scored row by row. Compare runs of the same task."
        )
    if asked and asked not in shared:
        why = ""
        if "missing_labels" in first or "missing_labels" in second:
            why = ", since one lacks a label of these rows"
        raise Refused(
            f"eval.metric: the two can't be compared by {asked}{why}. "
            f"Choose one of {listed(shared)}."
        )
    preferred = [asked, second["metric"], first["metric"], *shared]
    return str(next(name for name in preferred if name in shared))


def _changed_classes(first: Outcomes, second: Outcomes) -> list[dict[str, Any]]:
    """List the classes whose F1 differs between the two models, the largest change first."""
    earlier = {row["label"]: row["f1"] for row in first["per_class"]}
    classes = [
        {"label": row["label"], "a": earlier[row["label"]], "b": row["f1"], "rows": row["rows"]}
        for row in second["per_class"]
        if earlier.get(row["label"], row["f1"]) != row["f1"]
    ]
    return sorted(classes, key=lambda row: -abs(row["b"] - row["a"]))


def _changed_rows(first: Outcomes, second: Outcomes, *, without_repeats: bool) -> dict[str, Any]:
    """Count the rows on which the second model is better and worse, and list the top ones.

    A row counts if it changes between right and wrong. Where no row is ever quite right, as in
    regression, any change in the error counts. `without_repeats` leaves out rows that either model
    has trained on.
    """
    earlier, later = outcomes.cases_by_key(first), outcomes.cases_by_key(second)
    pairs = [(earlier[key], case) for key, case in later.items() if key in earlier]
    if without_repeats:
        is_repeat = outcomes.trained_on(first, np.array([a["position"] for a, _ in pairs]))
        is_repeat |= outcomes.trained_on(second, np.array([b["position"] for _, b in pairs]))
        pairs = list(compress(pairs, ~is_repeat))
    if any(not case["badness"] for pair in pairs for case in pair):
        pairs = [(a, b) for a, b in pairs if bool(a["badness"]) != bool(b["badness"])]
    pairs.sort(key=lambda pair: -abs(pair[1]["badness"] - pair[0]["badness"]))
    changed: dict[str, list[dict[str, Any]]] = {"better": [], "worse": []}
    for a, b in pairs:
        if a["badness"] != b["badness"] and a["predicted"] != b["predicted"]:
            row = {"text": b["text"], "label": b["label"], "a": a["predicted"], "b": b["predicted"]}
            changed["better" if b["badness"] < a["badness"] else "worse"].append(
                row | {"where": b["where"]}
            )
    counts = {f"rows_{name}": len(rows) for name, rows in changed.items()}
    return counts | {name: rows[:LISTED] for name, rows in changed.items()}


def _stored_job(folder: RunFolder) -> dict[str, Any]:
    """Return the keys of a run's job as plain data, which nothing acts on."""
    return dict(text.parse(folder.job.read_bytes(), str(folder.job)))


def settings_of(folder: RunFolder) -> dict[str, Any]:
    """Return a run's job as a flat dict of dotted keys, with secrets hidden."""
    settings = text.flat(_stored_job(folder))
    return {key: secrets.hide_setting(key, value) for key, value in settings}


def differing_keys(first: RunFolder, second: RunFolder) -> dict[str, list[Any]]:
    """Map each job key in which two runs differ to both values, except for bookkeeping keys."""
    a, b = settings_of(first), settings_of(second)
    keys = [key for key in a | b if key not in ("name", "output") and not key.startswith("trial.")]
    return {key: [a.get(key), b.get(key)] for key in keys if a.get(key) != b.get(key)}
