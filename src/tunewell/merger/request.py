"""Settles what is to be merged, into which run, and in what precision. Needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tunewell.errors import Refused
from tunewell.job import loading
from tunewell.job.schema import Job
from tunewell.models.source import locate
from tunewell.runs.folder import RunFolder, find, is_run, require_free

OWN = ("revision=", "compute.precision=")  # the merge's, and not the trained job's
CHANGEABLE = ("name", "output", "revision", "trust_remote_code", "compute.precision")


@dataclass
class Request:
    job: Job  # the adapter's, if a run trained it, under the merge's name
    adapter: str  # a folder or a Hub id; for a checkpoint, its run
    revision: str
    trained: bool
    step: int | None  # of the checkpoint
    precision: str  # or auto, for that of the base model's files


def open_request(
    source: str, overrides: Sequence[str], name: str | None, output: Path | None
) -> Request:
    loading.require_only(overrides, CHANGEABLE, "for merge")
    folder, step = _run_of(source, output or Path("runs"))
    stem = (folder.path if folder else Path(source).absolute()).name
    stem += f"-step-{step}" if step else ""
    home = output or (folder.path.parent if folder else Path("runs"))
    keys = {"name": name or f"{stem.lstrip('.')[:93]}-merged", "output": home}
    bare = {"model": source, "data": {"train": "unused"}}
    asked = loading.load(None, bare, keys, *overrides)
    require_free(Path(asked.output), asked.name)
    if folder is None:
        if locate(asked.model, asked.revision).base is None:
            raise Refused(f"{source} is a whole model, with no adapter to merge. Use it as it is.")
        return Request(asked, asked.model, asked.revision, False, None, asked.compute.precision)

    setup = folder.read("setup")
    if "merge" in setup or not loading.load(folder.job).lora:
        raise Refused(
            f"The run {folder.path.name} has no adapter to merge: its model/ is a whole model "
            "already. Use it as it is."
        )
    job = loading.load(
        folder.job, keys, "slurm=null", *(o for o in overrides if not o.startswith(OWN))
    )
    precision = asked.compute.precision
    if precision == "auto" and setup.get("hardware", {}).get("precision") == "fp32":
        precision = "fp32"  # the adapter has never met rounded weights
    if step is None:
        locate(str(folder.path))  # which refuses a run that has no model yet
    return Request(job, str(folder.path), "main", True, step, precision)


def _run_of(source: str, output: Path) -> tuple[RunFolder | None, int | None]:
    """The run that `source` is, or whose model or checkpoint it is."""
    path = next((p for p in (Path(source), output / source) if p.is_dir()), None)
    if path is None and "/" in source and "/checkpoints/" not in source:
        return None, None  # a Hub id
    if path is None or is_run(path):
        return find(source, output), None
    path = path.resolve()
    number = path.name.removeprefix("step-")
    if number.isdecimal() and is_run(path.parent.parent):
        return RunFolder(path.parent.parent), int(number)
    return (RunFolder(path.parent) if path.name == "model" and is_run(path.parent) else None), None
