"""Resolves what is to be merged, into which run, and in what precision. Imports no torch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tunewell.errors import Refused
from tunewell.files import write_text
from tunewell.job import code, loading
from tunewell.job.schema import Job
from tunewell.models.loading.source import locate
from tunewell.prepare.lineage import Lineage
from tunewell.runs import consent
from tunewell.runs.consent import NO_DATA
from tunewell.runs.folder import RunFolder, find, is_run, look_up, opened, require_free
from tunewell.runs.records import MergeSource, Setup

# These overrides apply to the merge, and leave the trained job as it is.
MERGE_ONLY = ("revision=", "compute.precision=", "model=")
CHANGEABLE = (
    "name",
    "output",
    "model",
    "revision",
    "trust_remote_code",
    "compute.precision",
    "track",
    "hub",
    "ray",
)
# A merge doesn't inherit these from its source run, whose Hub repository holds the adapter.
NOT_INHERITED = ("slurm=null", "ray=null", "hub=null", "train.callbacks=null")
# Only these keys of the job are stored if another tool has trained the adapter.
FOREIGN_JOB_KEYS = {"version", "name", "model", "trust_remote_code", "ray", "track", "hub"}


@dataclass
class MergeRequest:
    """A merge, with all its choices made."""

    job: Job  # the adapter's, if a run trained it, under the merge's name
    source: MergeSource


class _Origin(NamedTuple):
    """The run, and possibly the checkpoint, that an adapter comes from."""

    run: RunFolder | None  # None for another tool's adapter
    step: int | None = None  # if it is one of the run's checkpoints


def open_request(
    source: str,
    overrides: Sequence[str],
    name: str | None,
    output: Path | None,
    *,
    has_folder: bool = False,
) -> MergeRequest:
    """Resolves the arguments of `tunewell merge`. Refuses a source that has no adapter.

    Args:
        source: A run, its model or one of its checkpoints, or any adapter's folder or Hub id.
        overrides: `key=value` words, of the keys in `CHANGEABLE`.
        name: The name of the merge's run. By default it is the source's name with `-merged`.
        output: The folder of runs. By default it is the one that holds the source run.
        has_folder: The merge's folder exists already, as on a cluster.
    """
    origin = _origin_of(source, output or Path("runs"))
    location = _name_and_output(source, origin, name, output)
    overrides = [word for word in overrides if not word.startswith(("ray.", "ray="))]
    bare_job = loading.load(None, {"model": source} | NO_DATA, location, *overrides)
    base = None
    if any(word.startswith("model=") for word in overrides):
        base = bare_job.model
        bare_job.model = loading.load(None, {"model": source} | NO_DATA).model
    if not has_folder:
        require_free(Path(bare_job.output), bare_job.name)
    if origin.run is None:
        return _foreign_request(source, bare_job, base)

    run = origin.run
    if run.remote_path():
        raise Refused(f"The run {run.path.name} lies on its cluster. Add --cluster NAME.")
    if run.kind == "merge" or not consent.job_of(run, needs=()).lora:
        raise Refused(
            f"The run {run.path.name} has no adapter to merge: its model/ is a whole model "
            "already. Use it as it is."
        )
    job_overrides = [word for word in overrides if not word.startswith(MERGE_ONLY)]
    # A checkpoint is exported through its task. On a cluster, the trackers are already chosen.
    needs = [] if origin.step is None else ["task", "data.template", "data.labels"]
    wants = [] if has_folder else ["track"]
    job = consent.job_of(run, location, *NOT_INHERITED, *job_overrides, needs=needs, wants=wants)
    precision = bare_job.compute.precision
    hardware = run.read_setup().hardware or {}
    if precision == "auto" and hardware.get("precision") == "fp32":
        precision = "fp32"  # The adapter was trained on unrounded weights.
    if origin.step is None:
        locate(str(run.path), base_name=base)  # This refuses a run that has no model yet.
    elif base:
        job.model = base
        job.revision = "main"
    merge_source = MergeSource(
        adapter=str(run.path),
        revision="main",
        trained=True,
        step=origin.step,
        precision=precision,
        base=base,
    )
    return MergeRequest(job, merge_source)


def _foreign_request(source: str, job: Job, base: str | None) -> MergeRequest:
    """Build the request to merge an adapter that no run of tunewell holds."""
    if locate(job.model, job.revision, base).base is None:
        raise Refused(f"{source} is a whole model, with no adapter to merge. Use it as it is.")
    merge_source = MergeSource(
        adapter=job.model,
        revision=job.revision,
        trained=False,
        step=None,
        precision=job.compute.precision,
        base=base,
    )
    return MergeRequest(job, merge_source)


def for_cluster(
    source: str, overrides: Sequence[str], name: str | None, output: Path | None
) -> tuple[Job, str]:
    """Like `open_request`, for a merge on Ray, whose source only the cluster may be able to see.

    Returns as much of the merge's job as this machine can know, and `source`, as an absolute path
    if it names something here.
    """
    origin = _Origin(None)
    resolved_source = source
    named_run = look_up(source, output or Path("runs"))
    paths = [Path(source), (output or Path("runs")) / source]
    for path in [named_run.path] if named_run else paths:
        if path.exists() or _run_containing(path):  # a mirror lacks its model and checkpoints
            resolved_source = str(path.absolute())
            run = _run_containing(path.absolute())
            origin = _Origin(run, _step_of(path) if run else None)
            break

    layers: list[Any] = [{"model": source} | NO_DATA]
    layers.append(_name_and_output(source, origin, name, output))
    if origin.run:
        trained_job = consent.job_of(
            origin.run, *consent.answers_in(overrides), needs=(), wants=["track", "ray"]
        )
        ray = {}
        if trained_job.ray:
            ray = trained_job.ray.model_dump(include={"namespace", "storage", "pass_env"})
        layers.append({"track": trained_job.track.model_dump(), "ray": ray})
    job = loading.load(None, *layers, "ray={nodes: 1, gpus_per_node: 0}", *overrides)
    require_free(Path(job.output), job.name)
    return job, resolved_source


def store(request: MergeRequest, folder: RunFolder) -> None:
    """Writes a merge's job and setup into its folder."""
    keys = None if request.source.trained else FOREIGN_JOB_KEYS
    job = request.job.model_copy(deep=True)
    code.copy_into(folder.path, job)
    write_text(folder.job, loading.dump(job, keys))
    adapter = RunFolder(Path(request.source.adapter))
    setup = Setup(merge=request.source)
    if request.source.trained:  # Its fingerprints vouch for the data that the job names.
        setup.fingerprints = adapter.read_setup().fingerprints
    folder.save(setup)
    lineage = Lineage.read(adapter)
    if lineage:  # so that the merge still has it once its source is deleted
        lineage.save(folder)


def _name_and_output(
    source: str, origin: _Origin, name: str | None, output: Path | None
) -> dict[str, Any]:
    """Return the `name` and `output` of the merge's job. By default it is beside its source."""
    if origin.run:
        stem = origin.run.path.name
        default_output = origin.run.path.parent
    else:
        stem = Path(source).absolute().name
        default_output = Path("runs")
    if origin.step:
        stem += f"-step-{origin.step}"
    return {"name": name or f"{stem.lstrip('.')[:93]}-merged", "output": output or default_output}


def _run_containing(path: Path) -> RunFolder | None:
    """Return the run that is at `path` or up to two folders above it, if there is one."""
    for candidate in (path, *path.parents[:2]):
        if is_run(candidate):
            return opened(candidate)
    return None


def _step_of(checkpoint: Path) -> int | None:
    """Return the step in a folder name such as `step-100`, or None for any other name."""
    match = re.fullmatch(r"step-(\d+)", checkpoint.name)
    return int(match[1]) if match else None


def _origin_of(source: str, output: Path) -> _Origin:
    """Find the run that `source` names, either directly or by its model or a checkpoint."""
    run = look_up(source, output)
    if run:
        return _Origin(run)
    folders = [path for path in (Path(source), output / source) if path.is_dir()]
    if not folders and "/" in source and "/checkpoints/" not in source:
        return _Origin(None)  # a Hub id
    if not folders:
        return _Origin(find(source, output))  # `find` refuses a name that no run has.
    path = folders[0].resolve()
    step = _step_of(path)
    if step is not None and is_run(path.parent.parent):
        return _Origin(opened(path.parent.parent), step)
    if path.name == "model" and is_run(path.parent):
        return _Origin(opened(path.parent))
    return _Origin(None)
