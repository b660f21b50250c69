"""Divides a job's examples so that no score comes from a row that the model has trained on.

A repeat is an eval or test row whose input is also trained on, by this run or by an earlier run
that made its base model or its teacher.
"""

import base64
import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np

from tunewell.data.examples import Examples
from tunewell.data.folds import Folds
from tunewell.data.identities import Identities, among, distinct
from tunewell.errors import listed, plural
from tunewell.prepare import folds
from tunewell.prepare.holding_out import History, hold_out
from tunewell.prepare.lineage import Lineage
from tunewell.tasks.base import Task

# A run stores its `Division` among its fingerprints, under this key. So it resumes with the same
# rows even if an ancestor has gone, and its workers need not hash any row.
DIVISION = "data.division"
HELD_OUT = "held_out"
FOLD_REPEATS = "fold_repeats"


@dataclass
class Division:
    """A job's splits, and which of the rows to evaluate repeat an input that was trained on."""

    splits: dict[str, Examples]  # A split whose rows were all left out is missing.
    keeping: tuple[str, ...] = ()  # the splits whose repeats are scored like any other row
    # For eval and test: a flag for each example of the split's cache.
    is_repeat: dict[str, np.ndarray] = field(default_factory=dict)
    with_repeats: dict[str, Examples] = field(default_factory=dict)  # each split that lost rows
    unknown: tuple[str, ...] = ()  # the ancestors whose training rows can't be found out
    lineage: Lineage | None = None  # None if the division was read from the run
    folds: Folds | None = None  # of the training examples, if the job is cross-validated
    out_of_scope: Examples | None = None  # the training data's, unless there is `data.eval`

    def add_out_of_scope(self) -> None:
        """Add the training data's out-of-scope examples to the holdout or the folds, if any."""
        if self.folds:
            self.folds.out_of_scope = self.out_of_scope
        elif self.out_of_scope is not None and "eval" in self.splits:
            self.splits["eval"] = self.splits["eval"].joined(self.out_of_scope)

    @property
    def repeats(self) -> dict[str, int]:
        """How many examples of each split overlap the training data, even if they are left out."""
        return {split: int(flags.sum()) for split, flags in self.is_repeat.items()}

    def scored_repeats(self, split: str) -> np.ndarray:
        """Return a mask of the split's remaining examples whose input is also trained on."""
        return self.is_repeat[split][self.splits[split].ids]

    def warnings(self) -> list[str]:
        """Return all warnings about eval and test rows that overlap the training data."""
        messages = []
        for split, count in self.repeats.items():
            if count and split in self.splits:
                effect = "flatters its scores" if split in self.keeping else "its scores leave out"
                messages.append(
                    f"The {split} data has {plural(count, 'row')} whose input is also trained on, "
                    f"which {effect}."
                )
        return messages + self.caveats()

    def caveats(self) -> list[str]:
        """Return warnings for a split that is wholly trained on, or whose overlap is unknown."""
        messages = [
            f"The input of every {split} row is also trained on, so there is no {split} score, "
            f"and with_repeats/{split}/... shows only what was learned by heart. "
            f"Give other rows in data.{split}."
            for split in self.with_repeats
            if split not in self.splits
        ]
        if self.unknown and (self.is_repeat or self.folds):
            messages.append(about_unknown(self.unknown))
        return messages


def about_unknown(runs: tuple[str, ...]) -> str:
    """Return the warning that these earlier runs may have trained on the evaluated rows."""
    return (
        f"It is unknown which rows the run {listed(list(runs))} trained on: it has no record of "
        "them, and they can't be read again. If the scored rows are among them, the scores are "
        "too good."
    )


def divide(
    given: dict[str, Examples],
    task: Task,
    fingerprints: dict[str, str],
    expected: dict[str, str],
    find_ancestors: Callable[[], Lineage],
    out_of_scope: Examples,
) -> Division:
    """Hold rows out if there is no `data.eval`, and drop eval and test rows that are trained on.

    Args:
        given: The examples of each of the job's files.
        task: The job's task.
        fingerprints: The hashes that the run will store, to which `DIVISION` is added.
        expected: The fingerprints of the run that is resumed, or nothing for a new run.
        find_ancestors: Returns what the base model and the teacher were trained on.
        out_of_scope: The training data's out-of-scope examples, which any holdout or folds score.
    """
    division = Division(dict(given), _splits_that_keep_repeats(task, expected))
    if len(out_of_scope) and task.job.data.eval is None:
        division.out_of_scope = out_of_scope
    if task.job.eval.folds:
        folds.require_supported(task)
    if DIVISION in expected:
        _restore(division, task, fingerprints, expected)
    else:
        _decide(division, task, fingerprints, expected, find_ancestors())
    for split, count in division.repeats.items():
        if count and split not in division.keeping:
            examples = division.with_repeats[split] = division.splits[split]
            division.splits[split] = examples.subset(~division.scored_repeats(split))
            if count == len(examples):
                del division.splits[split]
    return division


def _splits_that_keep_repeats(task: Task, expected: dict[str, str]) -> tuple[str, ...]:
    """Return the splits that are scored whole, even on rows that are also trained on."""
    if task.job.eval.repeats == "keep":
        return ("eval", "test")
    if not expected or DIVISION in expected:
        return ()
    # The run began by scoring all rows, and its later scores must compare with the earlier ones.
    # Those include the test rows only if the untuned model or a teacher was scored.
    if task.scores_untuned_model or task.job.distill:
        return ("eval", "test")
    return ("eval",)


def _decide(
    division: Division,
    task: Task,
    fingerprints: dict[str, str],
    expected: dict[str, str],
    ancestors: Lineage,
) -> None:
    """Split off the holdout, and flag the evaluation and test rows that are also trained on.

    The results go into `division`, and into `fingerprints` to be stored with the run.
    """
    splits = division.splits
    given = splits["train"]
    identities = cache(Identities)
    own = identities(given.cache)
    has_holdout = task.job.data.eval is None

    def find_repeats(split: str) -> np.ndarray:
        examples = splits[split]
        train = splits["train"]
        if split == "eval" and has_holdout:
            # A long document may have parts on both sides, and those are different text.
            train = train.subset(~np.isin(train.column("rows"), examples.column("rows")))
        hashes = identities(examples.cache).of(examples)
        return among(hashes, own.taught_by(train)) | among(hashes, ancestors.trained)

    masks = {}
    hold = partial(hold_out, given, task, fingerprints, expected)
    if has_holdout and "eval" in division.keeping:
        splits |= hold()
    elif has_holdout:
        labelled = given.labelled()
        history = None
        if len(ancestors.trained):
            hashes = own.of(labelled)
            history = History(among(hashes, ancestors.trained), among(hashes, ancestors.held_out))
        splits |= hold(history)
        # A held-out row can still be a repeat, such as the start of a conversation that is trained
        # on. It returns to training, where it may make a repeat of another.
        while "eval" in splits and (is_repeat := find_repeats("eval")).any():
            chosen = np.isin(labelled.ids, splits.pop("eval").ids[~is_repeat])
            splits |= {"train": given} | hold(chosen=chosen)
        if "eval" in splits:
            masks[HELD_OUT] = _flags(splits["eval"], True)

    if task.job.eval.folds:
        rows = given if division.out_of_scope is None else given.joined(division.out_of_scope)
        division.folds = folds.divide(rows, task, task.job.eval.folds, ancestors.trained)
        folds.require_filled(division.folds, given, task)
        masks[FOLD_REPEATS] = division.folds.is_repeat
        for fold in range(1, division.folds.count):
            masks[f"fold_{fold}"] = division.folds.numbers == fold

    held_out = np.empty(0, np.uint64)
    if has_holdout and "eval" in splits:
        held_out = distinct(own.of(splits["eval"]))
    division.lineage = ancestors | Lineage(own.taught_by(splits["train"]), held_out)
    division.unknown = ancestors.unknown
    division.add_out_of_scope()
    for split in ("eval", "test"):
        if split in splits:
            division.is_repeat[split] = masks[split] = _flags(splits[split], find_repeats(split))
    packed = {name: _pack(mask) for name, mask in masks.items()}
    fingerprints[DIVISION] = json.dumps(packed | {"unknown": division.unknown})


def _flags(examples: Examples, values: np.ndarray | bool) -> np.ndarray:
    """Return a mask over the whole cache, with `values` at these examples and False elsewhere."""
    flags = np.zeros(len(examples.cache), bool)
    flags[examples.ids] = values
    return flags


def _restore(
    division: Division, task: Task, fingerprints: dict[str, str], expected: dict[str, str]
) -> None:
    """Fill in `division` with the holdout and the overlap masks that a resumed run has stored."""
    fingerprints[DIVISION] = expected[DIVISION]
    stored = json.loads(expected[DIVISION])
    splits = division.splits
    if task.job.data.eval is None:
        chosen = None
        if HELD_OUT in stored:
            is_held = _unpack(stored[HELD_OUT], len(splits["train"].cache))
            chosen = is_held[splits["train"].labelled().ids]
        splits |= hold_out(splits["train"], task, fingerprints, expected, chosen=chosen)
    if count := task.job.eval.folds:
        length = len(splits["train"].cache)
        numbers = np.zeros(length, np.int64)
        for fold in range(1, count):
            numbers[_unpack(stored[f"fold_{fold}"], length)] = fold
        is_repeat = _unpack(stored[FOLD_REPEATS], length)
        division.folds = Folds(count, numbers, is_repeat, "eval" in division.keeping)
    division.unknown = tuple(stored["unknown"])
    division.add_out_of_scope()
    for split in ("eval", "test"):
        if split in splits:
            division.is_repeat[split] = _unpack(stored.get(split), len(splits[split].cache))


def _pack(mask: np.ndarray) -> str:
    """Compress a boolean mask into a base64 string."""
    return base64.b64encode(zlib.compress(np.packbits(mask).tobytes())).decode()


def _unpack(packed: str | None, length: int) -> np.ndarray:
    """Decode a mask that `_pack` compressed. None gives a mask that is all False."""
    if packed is None:
        return np.zeros(length, bool)
    bits = np.frombuffer(zlib.decompress(base64.b64decode(packed)), np.uint8)
    return np.unpackbits(bits, count=length).astype(bool)
