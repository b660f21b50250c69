"""Moves the training data's out-of-scope rows to the holdout, since they are never trained on."""

import numpy as np

from tunewell.data.examples import Examples
from tunewell.data.labels.out_of_scope import KEY
from tunewell.errors import Refused
from tunewell.job.schema import Job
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


def settle(job: Job, splits: dict[str, Examples], taken: Examples, skipped: Skipped) -> None:
    """Check the final splits, and have a threshold fitted if the eval rows allow that.

    `taken` is the result of `take_from_training`. If there is no holdout for those examples to
    join, they are added to `skipped`.
    """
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
    fix = "in data.eval" if job.data.eval else "with data.holdout"
    reason = f"out-of-scope rows are never trained on, and serve to fit the threshold only {fix}"
    skipped += [taken.cache.place(index) | {"reason": reason} for index in taken.ids.tolist()]
