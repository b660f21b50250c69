"""Refuses keys that would have no effect, whatever the task. Tasks refuse each other's keys."""

from pathlib import Path

from tunewell.errors import Refused
from tunewell.job.schema import SOURCES, Job, Source


def refuse_useless_keys(job: Job) -> None:
    data, track = job.data, job.track
    weighted = [source.weight is not None for source in data.sources("train")]
    if any(weighted) and not all(weighted):
        raise Refused(
            f"data.train.{weighted.index(False) + 1} has no weight, and other sources have. "
            "Give each one a weight, or none."
        )
    for split in SOURCES[1:]:
        if any(source.weight for source in data.sources(split)):
            raise useless(f"data.{split}.weight", "each of these rows counts once")
    if job.version == 1:  # which ignored the rest
        return
    for split in SOURCES:
        for source in data.sources(split):
            _check_source(source, f"data.{split}")
    if data.group_by and data.eval:
        raise useless("data.group_by", "it shapes the holdout, and data.eval takes its place")
    if job.revision != "main" and Path(job.model).is_absolute():
        raise useless("revision", "the model is a folder, and not on the Hub")
    if (track.experiment or track.registered_name) and track.mlflow is None:
        key = "track.experiment" if track.experiment else "track.registered_name"
        raise useless(key, "track.mlflow is not set")


def _check_source(source: Source, key: str) -> None:
    endings = {Path(path.lower().removesuffix(".gz")).suffix for path in source.path}
    if source.sheet and not endings & {".xlsx", ".xlsm", ""}:
        raise useless(f"{key}.sheet", "only a workbook has sheets")
    if source.revision and all(Path(path).is_absolute() for path in source.path):
        raise useless(f"{key}.revision", "the source is not on the Hub")


def useless(key: str, why: str) -> Refused:
    return Refused(f"{key} would have no effect: {why}. Remove the key.")
