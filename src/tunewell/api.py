"""The verbs, which the `tunewell` command calls too. Heavy libraries load only when needed."""

import builtins
import itertools
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunewell.console import say, transcribed
from tunewell.data.sources import in_memory
from tunewell.errors import Failed, Refused, in_words
from tunewell.hardware.machine import environment
from tunewell.job import loading, secrets
from tunewell.job.schema import Job
from tunewell.job.unused_keys import refuse_useless_keys
from tunewell.job.values import FILE_REFERENCE
from tunewell.runs import consent
from tunewell.runs.folder import RunFolder, find, free_places, look_up, require_free, runs_in
from tunewell.workflows.status import Run, current_status, log_lines, status_of
from tunewell.workflows.status import cancel as cancel_run
from tunewell.workflows.status import wait as wait_for

if TYPE_CHECKING:
    from tunewell.inference.model import Model
    from tunewell.prepare.inputs import Inputs

StrPath = str | os.PathLike[str]


def train(job: StrPath | None = None, /, *overrides: str, wait: bool = False, **keys: Any) -> Run:
    """Trains a job, and returns its run.

    Args:
        job: A job file. It may be left out.
        overrides: Job keys as `key=value`, which replace the file's.
        wait: Follow a job that is submitted to Slurm or Ray to its end.
        keys: Job keys as arguments, which replace both. A source under `data` may be the rows
            themselves: dicts, a DataFrame or a `datasets.Dataset`. A task, a metric or a callback
            may be the class or function itself.

    Raises:
        Refused: The job or its data is faulty. No run has been made.
        Failed, Interrupted: The run ended early, and `resume` continues it.

    Example:
        >>> run = tunewell.train("job.yaml", "train.epochs=3", data={"train": rows})
        >>> run.summary["eval/accuracy"]
    """
    from tunewell.prepare.inputs import open_inputs
    from tunewell.workflows.start import start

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
            folder = start(asked, transcript)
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
                "--dry-run prints what would be submitted, but this job has no slurm section and "
                "no ray section. To preview it, use `tunewell plan`."
            )
        output = Path(asked.output)
        require_free(output, asked.name)
        place = next(free_places(output, asked.name, asked.model))
        if asked.ray:
            return train_ray.described(asked, place)
        return {"script": rendered(asked, place)}


def plan(
    job: StrPath | None = None,
    /,
    *overrides: str,
    on: str | None = None,
    measure: bool = True,
    **keys: Any,
) -> dict[str, Any]:
    """Tells how `train` would read the data, its `hardware` choices, and an `estimate`.

    Args:
        job, overrides, keys: As for `train`. No run is made.
        on: Other hardware to estimate for, as in `H100:8`.
        measure: Time a few real steps, unless `on` is given.

    Example:
        >>> tunewell.plan("job.yaml", on="H100:8")["estimate"]["peak_gib"]
    """
    started = time.perf_counter()
    from tunewell.prepare.inputs import open_inputs

    with _job(job, overrides, keys) as asked, environment({} if asked.submitted_to else asked.env):
        inputs = open_inputs(asked, on)
        from tunewell.models.loading.libraries import quiet_libraries
        from tunewell.prepare.examples import prepare
        from tunewell.prepare.preview import preview
        from tunewell.workflows.plan import forecast

        with quiet_libraries():
            prepared = prepare(inputs)
            return preview(prepared) | forecast(prepared, on, measure, started)


def resume(run: StrPath, /, *overrides: str, wait: bool = False, output: StrPath = "runs") -> Run:
    """Continues a run from its newest whole checkpoint.

    A run that has succeeded is sent to whichever of its trackers lack some of it.

    Args:
        run: A run, its folder or its name.
        overrides: Job keys as `key=value`. Keys that decide what is learned can't change.
        wait: Follow a run that is submitted to Slurm or Ray to its end.
        output: The folder in which a run is looked for by name.

    Example:
        >>> tunewell.resume("runs/intents", "compute.workers=4")
    """
    from tunewell.workflows.resume import resume as resume_run

    folder = _find(run, output)
    resume_run(folder, overrides, _under_torchrun())
    if wait and folder.is_submitted:
        wait_for(folder)
    return Run(folder.path)


def cancel(run: StrPath, /, *, output: StrPath = "runs") -> Run:
    """Has a run save and stop, and waits for that. `resume` continues it.

    Args:
        run: A run, its folder or its name.
        output: The folder in which a run is looked for by name.

    Example:
        >>> tunewell.cancel("intents").state
        'cancelled'
    """
    folder = _find(run, output)
    cancel_run(folder)
    return Run(folder.path)


def eval(
    run: StrPath,
    data: Any,
    /,
    *overrides: str,
    details: bool = False,
    errors: StrPath | None = None,
    require: str | Sequence[str] = (),
    output: StrPath = "runs",
) -> dict[str, Any]:
    """Returns a model's metrics on `data`.

    Args:
        run: A run, its folder or its name; a model's folder; or a Hub id.
        data: A file, a Hub data set, or the rows themselves.
        overrides: Job keys as `key=value`, such as `compute.device=cpu`.
        details: Add the main `metric` with its `interval`, and lists such as `per_class`,
            `confident_errors`, `failed_queries` or `samples`.
        errors: Write every row that it gets wrong to this CSV, xlsx, Parquet or JSON lines file.
        require: Bounds that the metrics must keep, such as `accuracy>=0.9`.
        output: The folder in which a run is looked for by name.

    Raises:
        GateFailed: A bound of `require` is not kept.

    Example:
        >>> tunewell.eval("runs/intents", "test.csv")["accuracy"]
    """
    from tunewell.judging import gates
    from tunewell.workflows.evaluate import evaluate

    written = [require] if isinstance(require, str) else require
    requirements = [gates.Requirement.parse(each) for each in written]
    result = evaluate(
        os.fspath(run), data, overrides, Path(output), details, Path(errors) if errors else None
    )
    return gates.require(requirements, result) if requirements else result


def compare(
    a: StrPath,
    b: StrPath,
    data: Any = None,
    /,
    *overrides: str,
    fail_if_worse: bool = False,
    output: StrPath = "runs",
) -> dict[str, Any]:
    """Tells whether `b` beats `a` on the same rows, and where they differ.

    The result has the `metric`, its `difference` (b minus a) with a 95% `interval`, and a `winner`
    unless that is noise; and the `classes`, rows (`better`, `worse`) and `keys` that changed.
    A row whose label a classifier lacks counts as wrong for it, and `missing_labels` has those.

    Args:
        a, b: Runs, their folders or their names. With `data`, also models' folders or Hub ids.
        data: As for `eval`. Absent: the runs' own test rows, or else their evaluation rows.
        overrides: As for `eval`. `eval.metric` chooses the metric.
        fail_if_worse: Require that `b`, the candidate, is not worse than `a` beyond the noise.
        output: The folder in which a run is looked for by name.

    Raises:
        GateFailed: With `fail_if_worse`, `b` is worse, or these rows can't tell.

    Example:
        >>> tunewell.compare("intents-1", "intents-2")["interval"]
        [-0.004, 0.011]
    """
    from tunewell.judging import gates
    from tunewell.workflows.evaluate import compare as compare_runs

    if isinstance(data, str) and "=" in data and not _is_file(data):
        data, overrides = None, (data, *overrides)
    result = compare_runs(os.fspath(a), os.fspath(b), data, overrides, Path(output))
    return gates.require_no_worse(result) if fail_if_worse else result


def audit(
    run: StrPath, /, *overrides: str, to: StrPath | None = None, output: StrPath = "runs"
) -> dict[str, Any]:
    """Finds the training rows whose label is probably wrong. It trains three smaller runs for that.

    The result has `suspects`, the likeliest first; `conflicts`; and `shared_with_test`.

    Args:
        run: A classifier's run, its folder or its name.
        overrides: Job keys as `key=value`, such as `compute.device=cpu`.
        to: Also write the suspects to this CSV, xlsx, Parquet or JSON lines file.
        output: The folder in which a run is looked for by name.

    Example:
        >>> tunewell.audit("intents")["suspects"][0]["line"]
    """
    folder = _find(run, output)
    from tunewell.workflows.audit import audit as audit_run

    return audit_run(folder, overrides, Path(to) if to else None)


def sweep(job: StrPath | None = None, /, *overrides: str, **keys: Any) -> dict[str, Any]:
    """Searches the job's `sweep` section, or goes on with that search. Each trial is a run.

    The result has the `best` run's folder, its `scores` and its `job`, and all `trials`.

    Args:
        job, overrides, keys: As for `train`.

    Example:
        >>> tunewell.sweep("job.yaml", sweep={"space": {"train.epochs": [2, 4]}})["best"]
    """
    from tunewell.workflows.sweep.trials import sweep as run_sweep

    if _under_torchrun():
        raise Refused("A sweep starts its own workers. Run it without torchrun.")
    with _job(job, overrides, keys, sweeping=True) as asked:
        return run_sweep(asked)


def load(run: StrPath, /, *overrides: str, output: StrPath = "runs") -> "Model":
    """Loads a model once, to `predict` with it many times.

    It leaves this process's threads and memory allocator as they are.

    Args:
        run: A run, its folder or its name; a model's folder; or a Hub id.
        overrides: Job keys as `key=value`, such as `compute.device=cpu`.
        output: The folder in which a run is looked for by name.

    Example:
        >>> model = tunewell.load("runs/intents")
        >>> model.predict(["My card has not arrived", "How do I top up?"], top_k=3)
    """
    from tunewell.inference.model import Model
    from tunewell.inference.request import open_request

    request = open_request(os.fspath(run), overrides, Path(output), "load")
    from tunewell.inference.predictor import Predictor

    predictor = Predictor(request, claims_process=False)
    predictor.load_weights()
    return Model(predictor)


def predict(
    run: StrPath,
    data: Any,
    /,
    *overrides: str,
    keep: Sequence[str] = (),
    top_k: int | None = None,
    max_new_tokens: int | None = None,
    side: str | None = None,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    to: StrPath | None = None,
    output: StrPath = "runs",
) -> builtins.list[dict[str, Any]]:
    """Returns one result for each row, in order.

    A result has `label` and `confidence`, `labels`, `value`, `text` or `embedding`. This loads the
    model, and sets the process's threads up for it; to predict more than once, use `load`.

    Args:
        run: A run, its folder or its name; a model's folder; or a Hub id.
        data: A file, a Hub data set, the rows themselves, or a list or a column of texts.
        overrides: Job keys as `key=value`, such as `compute.device=cpu`.
        keep: Columns to copy into the results.
        top_k: Also list this many of a classifier's best labels, under `top`.
        max_new_tokens: The longest answer: 256, or an encoder-decoder's target length.
        side: For an embedding model, whether the texts are each a `query` or a `passage`.
        temperature, top_p, seed: How a language model samples. At 0 it is greedy.
        to: Also write the input's columns and the results to this CSV, xlsx, Parquet or JSON
            lines file.
        output: The folder in which a run is looked for by name.

    Example:
        >>> tunewell.predict("runs/intents", [{"text": "My card has not arrived"}])
        [{'label': 'card_arrival', 'confidence': 0.98}]
    """
    from tunewell.inference.options import Decoding, Options
    from tunewell.workflows.predict import predict as predict_rows

    results: builtins.list[dict[str, Any]] = []
    options = Options(keep, top_k, Decoding(max_new_tokens, temperature, top_p, seed), side)
    predict_rows(os.fspath(run), data, overrides, options, to, Path(output), results.append)
    return results


def chat(
    run: StrPath,
    /,
    *overrides: str,
    system: str | None = None,
    max_new_tokens: int = 512,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    output: StrPath = "runs",
) -> Callable[..., Iterator[str]]:
    """Returns a function that answers a message piece by piece, and remembers the conversation.

    For a vision-language model, its second argument is a list of images' files.

    Args:
        run: A run, its folder or its name; a model's folder; or a Hub id.
        overrides: Job keys as `key=value`, such as `compute.device=cpu`.
        system: A system prompt.
        max_new_tokens: The longest answer.
        temperature, top_p, seed: How it samples. At 0 it is greedy.
        output: The folder in which a run is looked for by name.

    Example:
        >>> answer = tunewell.chat("runs/assistant")
        >>> print("".join(answer("Name a colour.")))
    """
    from tunewell.inference.options import Decoding
    from tunewell.inference.request import open_request

    decoding = Decoding(max_new_tokens, temperature, top_p, seed)
    request = open_request(os.fspath(run), overrides, Path(output), "chat")
    from tunewell.inference.chat import Chat
    from tunewell.inference.predictor import Predictor

    return Chat(Predictor(request, claims_process=True), system, decoding)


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

    Args:
        run: A run, one of its checkpoints, or any PEFT adapter's folder or Hub id.
        overrides: Job keys as `key=value`, such as `compute.precision=fp32`.
        name: The new run's name. Absent: the adapter's, with `-merged`.
        cluster: A Ray cluster to merge on.
        wait: Follow a merge on a cluster to its end.
        output: The folder for the new run. Absent: that of the adapter's run.

    Example:
        >>> tunewell.merge("runs/assistant").path / "model"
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


def export(
    run: StrPath,
    /,
    *overrides: str,
    format: str,
    to: StrPath,
    quantize: str | None = None,
    output: StrPath = "runs",
) -> dict[str, Any]:
    """Writes a model as ONNX or GGUF, and checks that against the trained one.

    The result has the check's measurements, and `verified`, which is false if it could not be made.

    Args:
        run: A run, its folder or its name; a model's folder; or a Hub id.
        overrides: Job keys as `key=value`, such as `trust_remote_code=true`.
        format: `onnx` or `gguf`.
        to: A new or an empty folder, or that of an earlier export.
        quantize: `int8` for ONNX; `q8_0`, or a K-quant such as `q4_k_m`, for GGUF.
        output: The folder in which a run is looked for by name.

    Raises:
        Failed: The check has failed. Nothing is kept.

    Example:
        >>> tunewell.export("intents", format="onnx", to="intents-onnx")["verified"]
        True
    """
    from tunewell.workflows.export.request import export as export_model

    return export_model(os.fspath(run), overrides, format.lower(), Path(to), quantize, Path(output))


def serve(
    run: StrPath,
    /,
    *overrides: str,
    host: str = "127.0.0.1",
    port: int = 8000,
    allow: Sequence[str] = (),
    output: StrPath = "runs",
) -> None:
    """Serves a model over HTTP until Ctrl-C or SIGTERM. `TUNEWELL_API_KEY` sets a key.

    Args:
        run: A run, its folder or its name; a model's folder; or a Hub id.
        overrides: Job keys as `key=value`, such as `compute.device=cpu`.
        host, port: Where it listens. Port 0 takes a free one.
        allow: Further host names to answer to, and origins whose web pages may use the server,
            such as `https://app.example.com`. `*` allows all of both.
        output: The folder in which a run is looked for by name.

    Example:
        >>> tunewell.serve("intents", port=8080)
    """
    from tunewell.workflows.serve import serve as serve_model

    allowed = [allow] if isinstance(allow, str) else allow
    serve_model(os.fspath(run), overrides, host, port, allowed, Path(output))


def push(run: StrPath, repo: str, /, *, private: bool = True, output: StrPath = "runs") -> str:
    """Uploads a run's model and its card to the Hub, and returns the repository's address.

    Args:
        run: A run, its folder or its name.
        repo: The repository, which is created if need be.
        private: If true, a repository that is public already is refused.
        output: The folder in which a run is looked for by name.

    Example:
        >>> tunewell.push("runs/intents", "me/intents")
    """
    from tunewell.workflows.resume import push as push_run

    if not look_up(os.fspath(run), Path(output)) and look_up(repo, Path(output)):
        raise Refused(f"The run comes first, and then the repository: push {repo} {run}.")
    return push_run(_find(run, output), repo, private)


def report(*runs: StrPath, output: StrPath = "runs") -> Path:
    """Writes a run's report.html again, or for several runs a comparison. Returns its path.

    Args:
        runs: Runs, their folders or their names.
        output: The folder in which a run is looked for by name.

    Example:
        >>> tunewell.report("intents-1", "intents-2")
    """
    from tunewell.files import write_text
    from tunewell.tracking.report import page

    folders = [_find(run, output) for run in runs]
    if not folders:
        raise Refused("Name a run to report on, or several to compare. See `tunewell list`.")
    text = page.render(folders, [status_of(folder) for folder in folders])
    file = folders[0].report if len(folders) == 1 else _comparison_file(folders[0].path.parent)
    try:
        write_text(file, text)
    except OSError as error:
        fix = "Free some space, or copy the run elsewhere"
        raise Failed(f"{file} can't be written: {error.strerror}. {fix}.") from None
    return file


def list(*, output: StrPath = "runs") -> builtins.list[Run]:
    """Returns the runs in a folder, ordered by name.

    Args:
        output: The folder that holds the runs.

    Example:
        >>> [run.name for run in tunewell.list() if run.state == "failed"]
    """
    return [Run(path.absolute()) for path in runs_in(Path(output))]


def status(run: StrPath, /, *, output: StrPath = "runs") -> dict[str, Any]:
    """Returns a run's `state`, its `step` of `steps`, and its scores once it has them.

    Args:
        run: A run, its folder or its name.
        output: The folder in which a run is looked for by name.

    Example:
        >>> tunewell.status("intents")["state"]
        'running'
    """
    return status_of(_find(run, output))


def logs(run: StrPath, /, *, follow: bool = False, output: StrPath = "runs") -> Iterator[str]:
    """Yields the lines of a run's log.

    Args:
        run: A run, its folder or its name.
        follow: Wait for more, until the run ends.
        output: The folder in which a run is looked for by name.

    Example:
        >>> for line in tunewell.logs("intents", follow=True):
        ...     print(line)
    """
    return log_lines(_find(run, output), follow)


def trust(run: StrPath, /, *, yes: bool = False, output: StrPath = "runs") -> dict[str, Any]:
    """Tells what a run `asks` for beyond being data, such as executing its code or an upload.

    No command does any of that for a run that you did not start, until it is `trusted`.

    Args:
        run: A run or a sweep, by its folder or its name.
        yes: Agree to all of it, for as long as the run asks for the same.
        output: The folder in which a run is looked for by name.

    Example:
        >>> tunewell.trust("theirs")["asks"]
        ["set this environment variable (env.PYTHONPATH: 'lib')"]
    """
    from tunewell.workflows.trust import trust as trust_run

    return trust_run(os.fspath(run), Path(output), yes)


def doctor(*targets: StrPath, output: StrPath = "runs") -> dict[str, Any]:
    """Finds the `causes` of a failure, root cause first; or returns this machine's `checks`.

    Args:
        targets: A run, log files, or a folder of them. Without any, the machine is checked.
        output: The folder in which a run is looked for by name.

    Example:
        >>> tunewell.doctor("slurm-4711.out")["causes"]
    """
    if not targets:
        from tunewell.diagnosis.machine import checks

        return {"checks": checks()}
    from tunewell.diagnosis.logs import causes

    paths = [Path(target) for target in targets]
    names_run = len(paths) == 1 and look_up(os.fspath(targets[0]), Path(output))
    if len(paths) > 1 or (not names_run and paths[0].exists() and not paths[0].is_dir()):
        return {"causes": causes(paths)}
    if not names_run and paths[0].is_dir():  # of each rank's log
        return {"causes": causes(sorted(path for path in paths[0].iterdir() if path.is_file()))}
    folder = _find(targets[0], output)
    now, found = current_status(folder), []
    if now.state != "succeeded" and folder.log.exists():
        found = causes([folder.log], now.log_start)
    return {"causes": found, "state": now.state, "reason": now.reason}


def import_(file: StrPath, /, *, devices: int | None = None) -> dict[str, Any]:
    """Translates a LLaMA-Factory YAML file or launch script.

    The result has the `job`, the `text` of a job file, `not_carried_over` and `notes`.

    Args:
        file: The file to translate.
        devices: The number of GPUs that it was meant for.

    Example:
        >>> Path("job.yaml").write_text(tunewell.import_("llama3_lora.yaml")["text"])
    """
    from tunewell.importer.files import imported

    return imported(Path(file), devices)


def schema() -> dict[str, Any]:
    """Returns the job file's JSON Schema, for editors and validators.

    Example:
        >>> Path("job.schema.json").write_text(json.dumps(tunewell.schema()))
    """
    from tunewell.tasks import registry

    document = Job.model_json_schema()
    document["properties"]["task"]["anyOf"] = [
        {"type": "string", "enum": [*registry.TASKS]},
        {"type": "string", "pattern": FILE_REFERENCE.pattern},
        {"type": "null"},
    ]
    for key, owners in registry.owners_by_key().items():
        section, _, name = key.rpartition(".")
        parent = document["$defs"][section.capitalize()] if section else document
        field = parent["properties"][name]
        field["description"] += f" Only for {in_words(owners, 'and')}."
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | document


def _comparison_file(output: Path) -> Path:
    """Returns comparison.html, or a numbered name if a file that is not our page has that one."""
    from tunewell.tracking.report import page

    numbered = (f"comparison-{number}.html" for number in itertools.count(2))
    files = (output / name for name in itertools.chain(["comparison.html"], numbered))
    return next(file for file in files if not os.path.lexists(file) or page.is_ours(file))


def _under_torchrun() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= set(os.environ)


def _find(run: StrPath, output: StrPath) -> RunFolder:
    return find(os.fspath(run), Path(output))


@contextmanager
def _job(
    file: StrPath | None, overrides: Sequence[str], keys: dict[str, Any], *, sweeping: bool = False
) -> Iterator[Job]:
    job_file, overrides = _find_job_file([*([] if file is None else [file]), *overrides])
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(keys.get("data"), Mapping):
            keys = keys | {"data": in_memory.spool_sources(keys["data"], Path(scratch))}
        job = consent.load(job_file, *overrides, keys)
        secrets.refuse_in(job.model_dump(exclude_none=True))  # also one from an earlier run's job
        refuse_useless_keys(job)
        if job.sweep and not sweeping:
            say("The job's sweep section is ignored here. `tunewell sweep` searches it.")
            job.sweep = None
        if job.task:
            from tunewell.tasks import registry

            registry.require_known(job.task)
        yield job


def _find_job_file(words: builtins.list[StrPath]) -> tuple[Path | None, builtins.list[str]]:
    """Returns the job file, which may stand anywhere among the overrides, and those."""
    files = [word for word in words if "=" not in str(word) or _is_file(word)]
    overrides = [str(word) for word in words if word not in files]
    secrets.refuse_tokens(files)
    likely = [word for word in files if _is_file(word) or str(word).endswith((".yaml", ".yml"))]
    if len(likely) > 1:
        raise Refused(f"{likely[0]} and {likely[1]} are both given as the job file. Keep one.")
    file = next(iter(likely), None) or (words[0] if words[:1] == files[:1] and files else None)
    stray = [str(word) for word in files if word != file]  # which are refused as overrides
    return None if file is None else Path(file), overrides + stray


def _is_file(word: StrPath) -> bool:
    return not isinstance(word, str) or os.path.isfile(word)  # noqa: PTH113 (it may be too long)


def _env_of(file: StrPath | None, overrides: Sequence[str], keys: dict[str, Any]) -> dict[str, str]:
    """For each worker under torchrun. A faulty job is the first worker's to refuse, for all."""
    without_rows = keys | {"data": {"train": "unused"}}
    with suppress(Refused), _job(file, overrides, without_rows) as asked:
        return asked.env
    return {}
