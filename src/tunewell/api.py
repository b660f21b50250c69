"""The verbs, which the `tunewell` command calls too. Heavy libraries load only when needed."""

import builtins
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunewell.console import transcribed
from tunewell.data import in_memory
from tunewell.errors import Refused, quoted
from tunewell.hardware.machine import environment
from tunewell.job import code, loading
from tunewell.job.schema import SOURCES, Job
from tunewell.runs.folder import RunFolder, find, free_places, is_run, require_free, runs_in
from tunewell.workflows.status import Run, log_lines, status_of
from tunewell.workflows.status import cancel as cancel_run
from tunewell.workflows.status import wait as wait_for

if TYPE_CHECKING:
    from tunewell.prepare.inputs import Inputs

StrPath = str | os.PathLike[str]


def train(job: StrPath | None = None, /, *overrides: str, wait: bool = False, **keys: Any) -> Run:
    """Trains a job: a file, `key=value` overrides, and job keys as arguments, in that order.

    A source under `data` may be the rows themselves: dicts, a DataFrame or a `datasets.Dataset`.
    A job with a `slurm` or `ray` section is submitted, and only with `wait` followed to its end.
    Raises `Refused` before a run exists, and `Failed` or `Interrupted` after.
    """
    from tunewell.prepare.inputs import open_inputs

    @contextmanager
    def opened() -> Iterator["Inputs"]:
        with _job(job, overrides, keys) as asked:
            require_free(Path(asked.output), asked.name)
            yield open_inputs(asked)

    with transcribed() as transcript:
        if _under_torchrun():
            with environment(_env_of(job, overrides, keys)):
                from tunewell.workflows import train_local

                return Run(train_local.start_under_torchrun(opened, transcript).path)
        with _job(job, overrides, keys) as asked:
            require_free(Path(asked.output), asked.name)
            if asked.submitted_to:
                code.require_portable(asked)
            if asked.ray:
                from tunewell.workflows import train_ray

                folder = train_ray.start(asked)
            else:
                inputs = open_inputs(asked)
                from tunewell.workflows import train_local, train_slurm

                folder = (train_slurm if asked.slurm else train_local).start(inputs, transcript)
    if wait and asked.submitted_to:
        wait_for(folder)
    return Run(folder.path)


def dry_run(job: StrPath | None = None, /, *overrides: str) -> dict[str, Any]:
    """What `train` would submit, for the command. Needs no cluster, model or data."""
    from tunewell.launch.slurm.submission import rendered
    from tunewell.workflows import train_ray

    with _job(job, overrides, {}) as asked:
        if not asked.submitted_to:
            raise Refused(
                "--dry-run prints what is submitted, and this job has no slurm section, nor one "
                "for ray. See `tunewell plan`."
            )
        output = Path(asked.output)
        require_free(output, asked.name)
        place = next(free_places(output, asked.name, asked.model))
        return (
            train_ray.described(asked, place) if asked.ray else {"script": rendered(asked, place)}
        )


def plan(
    job: StrPath | None = None,
    /,
    *overrides: str,
    on: str | None = None,
    measure: bool = True,
    **keys: Any,
) -> dict[str, Any]:
    """How `train` would read the data, its `hardware` choices, and an `estimate`. Makes no run.

    It times a few steps, unless `measure` is false or `on` names other hardware, as in H100:8.
    """
    started = time.perf_counter()
    from tunewell.prepare.inputs import open_inputs

    with _job(job, overrides, keys) as asked, environment({} if asked.submitted_to else asked.env):
        inputs = open_inputs(asked)
        from tunewell.models.libraries import quiet_libraries
        from tunewell.prepare.examples import prepare
        from tunewell.prepare.preview import preview
        from tunewell.workflows.plan import forecast

        with quiet_libraries():
            prepared = prepare(inputs)
            return preview(prepared) | forecast(prepared, on, measure, started)


def resume(run: StrPath, /, *overrides: str, wait: bool = False, output: StrPath = "runs") -> Run:
    """Goes on from the newest whole checkpoint. Only the keys of how it runs may change.

    A run that has succeeded is sent to whichever of its trackers lack some of it.
    """
    from tunewell.workflows.resume import resume as resume_run

    folder = _find(run, output)
    resume_run(folder, overrides, _under_torchrun())
    if wait and (folder.read("slurm") or folder.read("ray")):
        wait_for(folder)
    return Run(folder.path)


def cancel(run: StrPath, /, *, output: StrPath = "runs") -> Run:
    """Has a run save and stop, and waits for that. `resume` continues it."""
    folder = _find(run, output)
    cancel_run(folder)
    return Run(folder.path)


def eval(
    run: StrPath, data: Any, /, *overrides: str, details: bool = False, output: StrPath = "runs"
) -> dict[str, Any]:
    """The task's metrics on `data`. `run` may also be a model's folder or a Hub id.

    `details` adds lists to the numbers: `per_class`, `confusions` and `confident_errors`, or
    `samples`.
    """
    from tunewell.inference.request import open_request

    with tempfile.TemporaryDirectory() as scratch:
        source = _source(data, Path(scratch), "data", "The data")
        request = open_request(os.fspath(run), source, overrides, Path(output), Path(scratch))
        from tunewell.inference import scoring

        return scoring.evaluate(request, details)


def predict(
    run: StrPath,
    data: Any,
    /,
    *overrides: str,
    keep: Sequence[str] = (),
    top_k: int | None = None,
    max_new_tokens: int = 256,
    side: str | None = None,
    output: StrPath = "runs",
) -> builtins.list[dict[str, Any]]:
    """One result for each row, in order: `label` and `confidence`, `labels`, `value`, `text` or
    `embedding`. `side` says whether texts to embed are each a query or a passage.
    """
    return [*predictions(run, data, overrides, keep, top_k, max_new_tokens, side, output)]


def predictions(
    run: StrPath,
    data: Any,
    overrides: Sequence[str],
    keep: Sequence[str],
    top_k: int | None,
    max_new_tokens: int,
    side: str | None,
    output: StrPath,
) -> Iterator[dict[str, Any]]:
    """`predict` as a stream, for the command."""
    from tunewell.inference.request import open_request

    if (top_k is not None and top_k < 1) or max_new_tokens < 1:
        raise Refused("top_k and max_new_tokens count from 1. Give a larger number.")
    if side not in (None, "query", "passage"):
        raise Refused(f"The side can't be {quoted(side)}. Give query or passage.")
    with tempfile.TemporaryDirectory() as scratch:
        source = _source(data, Path(scratch), "data", "The data")
        request = open_request(os.fspath(run), source, overrides, Path(output), Path(scratch))
        from tunewell.inference import prediction

        kept = [keep] if isinstance(keep, str) else [*keep]
        yield from prediction.predict(request, kept, top_k, max_new_tokens, side)


def chat(
    run: StrPath,
    /,
    *overrides: str,
    system: str | None = None,
    max_new_tokens: int = 512,
    output: StrPath = "runs",
) -> Callable[[str], Iterator[str]]:
    """A function that answers a message piece by piece, and remembers the conversation."""
    from tunewell.inference.request import open_request

    if max_new_tokens < 1:
        raise Refused("max_new_tokens counts from 1. Give a larger number.")
    request = open_request(os.fspath(run), None, overrides, Path(output))
    from tunewell.inference.chat import Chat

    return Chat(request, system, max_new_tokens)


def merge(
    run: StrPath,
    /,
    *overrides: str,
    name: str | None = None,
    cluster: str | None = None,
    wait: bool = False,
    output: StrPath | None = None,
) -> Run:
    """Folds an adapter into its base model, as a run of its own, and checks the result.

    `run` may also be one of a run's checkpoints, or any PEFT adapter's folder or Hub id.
    With a Ray `cluster` the merge is submitted, and only with `wait` followed to its end.
    """
    from tunewell.workflows.merge import request

    loading.require_only(overrides, request.CHANGEABLE, "for merge")
    overrides += (f"ray.cluster={cluster}",) if cluster else ()
    asked = os.fspath(run), overrides, name, Path(output) if output else None
    if any(word.startswith(("ray.", "ray={")) for word in overrides):
        from tunewell.workflows import train_ray

        folder = train_ray.merge(*request.for_cluster(*asked), overrides)
        if wait:
            wait_for(folder)
        return Run(folder.path)
    with transcribed() as transcript:
        opened = request.open_request(*asked)
        from tunewell.workflows.merge import attempt

        return Run(attempt.start(opened, transcript).path)


def push(run: StrPath, repo: str, /, *, private: bool = True, output: StrPath = "runs") -> str:
    """Uploads a run's model and its card to the Hub. Returns the repository's address."""
    from tunewell.workflows.resume import push as push_run

    if not is_run(Path(output, run)) and not is_run(Path(run)) and is_run(Path(output, repo)):
        raise Refused(f"The run comes first, and then the repository: push {repo} {run}.")
    return push_run(_find(run, output), repo, private)


def report(*runs: StrPath, output: StrPath = "runs") -> Path:
    """Writes a run's report.html again; for several, a comparison beside them. Returns its path."""
    from tunewell.files import write_text
    from tunewell.tracking.report import page

    if not (folders := [_find(run, output) for run in runs]):
        raise Refused("Name a run to report on, or several to compare. See `tunewell list`.")
    file = folders[0].report if len(folders) == 1 else folders[0].path.with_name("comparison.html")
    write_text(file, page.render(folders, [status_of(folder) for folder in folders]))
    return file


def list(*, output: StrPath = "runs") -> builtins.list[Run]:
    """The runs in a folder, by name."""
    return [Run(path.absolute()) for path in runs_in(Path(output))]


def status(run: StrPath, /, *, output: StrPath = "runs") -> dict[str, Any]:
    """A run's `state`, its `step` of `steps`, and its scores once it has them."""
    return status_of(_find(run, output))


def logs(run: StrPath, /, *, follow: bool = False, output: StrPath = "runs") -> Iterator[str]:
    """The lines of a run's log; with `follow`, until the run ends."""
    return log_lines(_find(run, output), follow)


def doctor(*targets: StrPath, output: StrPath = "runs") -> dict[str, Any]:
    """The `causes` of failure in logs or in a run, root cause first; or this machine's `checks`."""
    if not targets:
        from tunewell.diagnosis.machine import checks

        return {"checks": checks()}
    from tunewell.diagnosis.logs import causes

    paths = [Path(target) for target in targets]
    if len(paths) > 1 or (paths[0].exists() and not paths[0].is_dir()):
        return {"causes": causes(paths)}
    if paths[0].is_dir() and not is_run(paths[0]):  # of each rank's log
        return {"causes": causes(sorted(path for path in paths[0].iterdir() if path.is_file()))}
    now = status_of(folder := _find(paths[0], output))
    searched = now["state"] != "succeeded" and folder.log.exists()
    found = causes([folder.log], now.get("log_start", 0)) if searched else []
    return {"causes": found, "state": now["state"], "reason": now.get("reason")}


def import_(file: StrPath, /, *, devices: int | None = None) -> dict[str, Any]:
    """A LLaMA-Factory YAML file or launch script as a `job`, and as the `text` of a job file.

    Also gives `not_carried_over` and `notes`. `devices` is the number of GPUs it was meant for.
    """
    from tunewell.importer.files import imported

    return imported(Path(file), devices)


def schema() -> dict[str, Any]:
    """The job file's JSON Schema."""
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | Job.model_json_schema()


def _under_torchrun() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= set(os.environ)


def _find(run: StrPath, output: StrPath) -> RunFolder:
    return find(os.fspath(run), Path(output))


@contextmanager
def _job(file: StrPath | None, overrides: Sequence[str], keys: dict[str, Any]) -> Iterator[Job]:
    if isinstance(file, str) and "=" in file and not Path(file).is_file():
        overrides = [file, *overrides]
        file = None
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(data := keys.get("data"), Mapping):
            spooled = {
                s: _source(data[s], Path(scratch), s, f"data.{s}") for s in SOURCES if s in data
            }
            keys = keys | {"data": {**data, **spooled}}
        yield loading.load(None if file is None else Path(file), *overrides, keys)


def _env_of(file: StrPath | None, overrides: Sequence[str], keys: dict[str, Any]) -> dict[str, str]:
    """For each worker under torchrun. A faulty job is the first worker's to refuse, for all."""
    without_rows = keys | {"data": {"train": "unused"}}
    with suppress(Refused), _job(file, overrides, without_rows) as asked:
        return asked.env
    return {}


def _source(value: Any, scratch: Path, stem: str, title: str) -> Any:
    return in_memory.spool(value, scratch, stem, title) if in_memory.is_rows(value) else value
