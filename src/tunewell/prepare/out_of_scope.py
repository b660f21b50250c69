"""Moves the training data's out-of-scope rows aside, since they are scored and never trained on."""

import numpy as np

from tunewell.data.examples import Examples
from tunewell.data.labels.out_of_scope import KEY
from tunewell.errors import Refused
from tunewell.job.schema import Job
from tunewell.prepare.repeats import Division
from tunewell.prepare.tokenizing import Skipped


def take_from_training(job: Job, splits: dict[str, Examples]) -> Examples:
    """Remove the out-of-scope examples from the training split, and return them."""
    given = splits["train"]
    splits["train"] = given.in_scope()
    remaining = np.unique(splits["train"].column("sources"))
    for index, source in enumerate(job.data.sources("train")):
        if source.weight and index not in remaining:
            raise Refused(
                f"{KEY}: every row of {given.cache.sources[index].title} is out of scope, so none "
                "is trained on, and it can't have a weight. Give it in data.eval or data.test."
            )
    return given.subset(given.is_out_of_scope)


def settle(job: Job, division: Division, taken: Examples, skipped: Skipped) -> None:
    """Check the final splits, and have a threshold fitted if the eval rows allow that.

    `taken` is the result of `take_from_training`. If no holdout or fold scores those examples, they
    are added to `skipped`.
    """
    splits = dict(division.splits)
    if division.folds:
        splits["eval"] = division.folds.scored(splits["train"])
    for split, examples in splits.items():
        if len(examples) and examples.is_out_of_scope.all():
            raise Refused(
                f"{KEY}: every usable {split} row is out of scope, so the classes can't be "
                f"scored. Add rows of the classes to data.{split} that are not trained on."
            )
    if "eval" in splits and splits["eval"].is_out_of_scope.any():
        job.eval.threshold = job.eval.threshold or "auto"
    if job.data.eval is None and "eval" in splits:
        return
    fix = "in data.eval" if job.data.eval else "with data.holdout or eval.folds"
    reason = f"out-of-scope rows are never trained on, and serve to fit the threshold only {fix}"
    skipped += [taken.cache.place(index) | {"reason": reason} for index in taken.ids.tolist()]
