"""Settles what is to be merged, into which run, and in what precision. Needs no torch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunewell.errors import Refused
from tunewell.files import write_text
from tunewell.job import loading
from tunewell.job.schema import Job
from tunewell.models.source import locate
from tunewell.runs.folder import RunFolder, find, is_run, require_free

OWN = ("revision=", "compute.precision=")  # the merge's, and not the trained job's
CHANGEABLE = ("name", "output", "revision", "trust_remote_code", "compute.precision", "track",
              "hub", "ray")  # fmt: skip
NO_DATA = {"data": {"train": "unused"}}
# Not the source's: its repository holds the adapter.
NOT_INHERITED = ("slurm=null", "ray=null", "hub=null")


@dataclass
class Request:
    job: Job  # the adapter's, if a run trained it, under the merge's name
    adapter: str  # a folder or a Hub id; for a checkpoint, its run
    revision: str
    trained: bool
    step: int | None  # of the checkpoint
    precision: str  # or auto, for that of the base model's files


def open_request(
    source: str,
    overrides: Sequence[str],
    name: str | None,
    output: Path | None,
    *,
    placed: bool = False,
) -> Request:
    """`placed`: the merge has its folder already, on a cluster."""
    folder, step = _run_of(source, output or Path("runs"))
    keys = _place(source, folder, step, name, output)
    overrides = [word for word in overrides if not word.startswith(("ray.", "ray="))]
    asked = loading.load(None, {"model": source} | NO_DATA, keys, *overrides)
    if not placed:
        require_free(Path(asked.output), asked.name)
    if folder is None:
        if locate(asked.model, asked.revision).base is None:
            raise Refused(f"{source} is a whole model, with no adapter to merge. Use it as it is.")
        return Request(asked, asked.model, asked.revision, False, None, asked.compute.precision)

    if folder.elsewhere():
        raise Refused(f"The run {folder.path.name} lies on its cluster. Add --cluster NAME.")
    setup = folder.read("setup")
    if "merge" in setup or not loading.load(folder.job).lora:
        raise Refused(
            f"The run {folder.path.name} has no adapter to merge: its model/ is a whole model "
            "already. Use it as it is."
        )
    job = loading.load(
        folder.job, keys, *NOT_INHERITED, *(o for o in overrides if not o.startswith(OWN))
    )
    precision = asked.compute.precision
    if precision == "auto" and setup.get("hardware", {}).get("precision") == "fp32":
        precision = "fp32"  # the adapter has never met rounded weights
    if step is None:
        locate(str(folder.path))  # which refuses a run that has no model yet
    return Request(job, str(folder.path), "main", True, step, precision)


def for_cluster(
    source: str, overrides: Sequence[str], name: str | None, output: Path | None
) -> tuple[Job, str]:
    """As much of the merge's job as this machine can know, and the source's path if it has one."""
    home, given = output or Path("runs"), Path(source)
    path = next((p.absolute() for p in (given, home / given) if p.exists() or _owner(p)), None)
    folder = _owner(path) if path else None
    found = re.fullmatch(r"step-(\d+)", given.name)
    keys = _place(source, folder, int(found[1]) if folder and found else None, name, output)
    layers: list[Any] = [{"model": source} | NO_DATA, keys]
    if folder:
        trained = job_of(folder, ())
        kept = trained.ray.model_dump(include={"namespace", "storage"}) if trained.ray else {}
        layers.append({"track": trained.track.model_dump(), "ray": kept})
    job = loading.load(None, *layers, "ray={nodes: 1, gpus_per_node: 0}", *overrides)
    require_free(Path(job.output), job.name)
    return job, str(path or source)


def store(request: Request, folder: RunFolder) -> None:
    own = {"version", "name", "model", "trust_remote_code", "ray", "track", "hub"}
    write_text(folder.job, loading.dump(request.job, None if request.trained else own))
    folder.write("setup", {"merge": {k: v for k, v in vars(request).items() if k != "job"}})


def job_of(folder: RunFolder, overrides: Sequence[str]) -> Job:
    """Any run's job. That of another tool's merged adapter has no data."""
    trained = folder.read("setup").get("merge", {}).get("trained", True)
    return loading.load(folder.job, {} if trained else NO_DATA, *overrides)


def _place(
    source: str, folder: RunFolder | None, step: int | None, name: str | None, output: Path | None
) -> dict[str, Any]:
    stem = (folder.path if folder else Path(source).absolute()).name
    stem += f"-step-{step}" if step else ""
    home = output or (folder.path.parent if folder else Path("runs"))
    return {"name": name or f"{stem.lstrip('.')[:93]}-merged", "output": home}


def _owner(path: Path) -> RunFolder | None:
    return next((RunFolder(p) for p in (path, *path.parents[:2]) if is_run(p)), None)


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
