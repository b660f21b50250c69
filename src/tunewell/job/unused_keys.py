"""Refuses job keys that would have no effect in any task.

`tasks.registry` refuses the keys that belong to another task than the job's.
"""

from pathlib import Path

from tunewell.errors import Refused, in_words
from tunewell.job.schema import SOURCES, Job, Source


def refuse_useless_keys(job: Job) -> None:
    """Refuse a new job that sets a key which training would silently ignore."""
    data = job.data
    track = job.track
    weighted = [source.weight is not None for source in data.sources("train")]
    if any(weighted) and not all(weighted):
        raise Refused(
            f"data.train.{weighted.index(False) + 1} has no weight, and other sources have. "
            "Give each one a weight, or none."
        )
    for split in SOURCES[1:]:
        if any(source.weight for source in data.sources(split)):
            raise useless(f"data.{split}.weight", "each of these rows counts once")
    for split in SOURCES:
        for source in data.sources(split):
            if has_unused_sheet(source):
                raise useless(f"data.{split}.sheet", "only a workbook has sheets")
            if has_unused_revision(source):
                raise useless(f"data.{split}.revision", "the source is not on the Hub")
    if job.eval.folds:
        _refuse_beside_folds(job)
    if data.group_by and data.eval:
        raise useless("data.group_by", "it shapes the holdout, and data.eval takes its place")
    if job.revision != "main" and Path(job.model).is_absolute():
        raise useless("revision", "the model is a folder, and not on the Hub")
    if (track.experiment or track.registered_name) and track.mlflow is None:
        key = "track.experiment" if track.experiment else "track.registered_name"
        raise useless(key, "track.mlflow is not set")


def _refuse_beside_folds(job: Job) -> None:
    """Refuse the keys that `eval.folds` replaces, or that need evaluations during training."""
    removals = {
        "data.eval=null": job.data.eval,
        "data.holdout=null": job.data.holdout,
        "eval.patience=null": job.eval.patience,
        "eval.best_by=null": job.eval.best_by,
        "eval.every=epoch": job.eval.every != "epoch",
    }
    words = [word for word, is_set in removals.items() if is_set]
    if words:
        keys = in_words([word.partition("=")[0] for word in words], "or")
        raise Refused(
            f"eval.folds can't be combined with {keys}: it scores the training rows in place of "
            "evaluation rows, and keeps the last step's model. "
            f"Remove eval.folds, or add {' '.join(words)}. Other rows can go in data.test."
        )


def has_unused_sheet(source: Source) -> bool:
    """Return whether a source names a sheet, although none of its files can be a workbook."""
    endings = {Path(path.lower().removesuffix(".gz")).suffix for path in source.path}
    return bool(source.sheet) and not endings & {".xlsx", ".xlsm", ""}


def has_unused_revision(source: Source) -> bool:
    """Return whether a source names a Hub revision, although all its files are local."""
    return bool(source.revision) and all(Path(path).is_absolute() for path in source.path)


def useless(key: str, why: str) -> Refused:
    """Build the refusal of a key that would have no effect. `why` is a clause with the reason."""
    return Refused(f"{key} would have no effect: {why}. Remove the key.")
