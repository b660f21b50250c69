"""The commands. Each imports the API only when it runs."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import typer

import tunewell
from tunewell.cli import clusters, completion, results
from tunewell.cli.common import AsJson, by_purpose, group, report, report_gated, reporting_errors
from tunewell.errors import Refused, nearest

PURPOSES = {
    "Train": "plan train resume cancel",
    "Judge and improve": "eval audit compare sweep",
    "Use a model": "predict chat serve",
    "Ship a model": "merge export push",
    "Look at runs": "list status logs report doctor trust",
    "Set up": "import schema cluster",
}
app = group(
    "Fine-tune a Hugging Face model from one job file.", completes=True, kind=by_purpose(PURPOSES)
)
app.add_typer(clusters.app, name="cluster")

JobWords = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[JOB.yaml] [key=value ...]",
        help="A job file, and overrides.",
        autocompletion=completion.keys,
    ),
]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[key=value ...]", autocompletion=completion.keys)
]
RunName = Annotated[
    str,
    typer.Argument(metavar="RUN", help="A run's folder or name.", autocompletion=completion.runs),
]
RunOrModel = Annotated[
    str,
    typer.Argument(
        metavar="RUN", help="A run, a model's folder or a Hub id.", autocompletion=completion.runs
    ),
]
DataFile = Annotated[
    str, typer.Argument(metavar="DATA", help="A file, a glob, a folder, or - for standard input.")
]
Output = Annotated[str, typer.Option("--output", help="The folder that holds the runs.")]
Wait = Annotated[bool, typer.Option("--wait", help="Follow a submitted run to its end.")]
Temperature = Annotated[float, typer.Option(help="Sample at this temperature. 0 is greedy.")]
TopP = Annotated[float, typer.Option(help="Sample among the tokens that make up this share.")]
Seed = Annotated[int, typer.Option(help="Fixes the random draws when sampling.")]


def _print_version(is_set: bool) -> None:
    if is_set:
        print(f"tunewell {tunewell.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    pass


@contextmanager
def _api() -> Iterator[ModuleType]:
    """Imports the API, and reports its errors as messages and exit statuses."""
    from tunewell import api

    with reporting_errors():
        yield api


def _report_run(api: ModuleType, run: Any, as_json: bool) -> None:
    if as_json and os.environ.get("RANK", "0") == "0":  # under torchrun, once
        results.show(json.dumps(api.status(run) | run.summary, indent=2))


def _job_words(context: typer.Context, words: list[str] | None) -> list[str]:
    """Returns the job file and overrides, and refuses any unknown flag among them."""
    from tunewell.job.loading import key_meant

    words = words or []
    flags = [word.partition("=")[0] for word in words if word.startswith("-")]
    if flags:
        # Other trainers take a flag for each setting, so this is probably meant as a key.
        flag = flags[0]
        key = key_meant(flag.lstrip("-").replace("-", "_")) or "train.epochs"
        hint = nearest(flag, [name for option in context.command.params for name in option.opts])
        raise Refused(f"There is no option {flag}.{hint} A job's key is set as in {key}=VALUE.")
    return words


@app.command(context_settings={"ignore_unknown_options": True})
def train(
    context: typer.Context,
    words: JobWords = None,
    wait: Wait = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print what is submitted.")] = False,
    as_json: AsJson = False,
) -> None:
    """Train a model.

    The shortest job: tunewell train model=distilbert/distilbert-base-uncased data.train=train.csv
    """
    with _api() as api:
        words = _job_words(context, words)
        if not dry_run:
            _report_run(api, api.train(*words, wait=wait), as_json)
            return
        submission = api.dry_run(*words)
        if "script" in submission and not as_json:
            results.show(submission["script"].rstrip())
        else:
            report(submission, as_json, "submission")


@app.command(context_settings={"ignore_unknown_options": True})
def plan(
    context: typer.Context,
    words: JobWords = None,
    on: Annotated[
        str | None, typer.Option(metavar="H100:8", help="Other hardware, on each node.")
    ] = None,
    no_measure: Annotated[bool, typer.Option("--no-measure", help="Load no weights.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show how a job's data is read, whether it fits, and how long it takes."""
    with _api() as api:
        result = api.plan(*_job_words(context, words), on=on, measure=not no_measure)
        report(result, as_json, "plan")
        if on and not result["estimate"]["fits"]:
            raise Refused(result["estimate"]["objection"])


@app.command()
def resume(
    run: RunName,
    overrides: Overrides = None,
    wait: Wait = False,
    output: Output = "runs",
    as_json: AsJson = False,
) -> None:
    """Go on from a run's newest whole checkpoint."""
    with _api() as api:
        _report_run(api, api.resume(run, *(overrides or ()), wait=wait, output=output), as_json)


@app.command("eval")
def evaluate(
    run: RunOrModel,
    data: DataFile,
    overrides: Overrides = None,
    errors: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write every row that it gets wrong.")
    ] = None,
    require: Annotated[
        list[str] | None,
        typer.Option(
            metavar="BOUND", help="Exit with 4 unless it holds, as in 'accuracy>=0.9'. Repeatable."
        ),
    ] = None,
    output: Output = "runs",
    as_json: AsJson = False,
) -> None:
    """Score a model on a file."""
    with _api() as api:
        options = {"details": True, "errors": errors, "require": require or (), "output": output}
        verb = partial(api.eval, run, data, *(overrides or ()), **options)
        report_gated(verb, as_json, "evaluation")


@app.command()
def compare(
    a: Annotated[str, typer.Argument(metavar="A", autocompletion=completion.runs)],
    b: Annotated[str, typer.Argument(metavar="B", autocompletion=completion.runs)],
    words: Annotated[list[str] | None, typer.Argument(metavar="[DATA] [key=value ...]")] = None,
    fail_if_worse: Annotated[
        bool, typer.Option("--fail-if-worse", help="Exit with 4 if B is worse, beyond the noise.")
    ] = False,
    output: Output = "runs",
    as_json: AsJson = False,
) -> None:
    """Tell whether run B beats run A on the same rows, and where they differ."""
    with _api() as api:
        options = {"fail_if_worse": fail_if_worse, "output": output}
        report_gated(partial(api.compare, a, b, *(words or ()), **options), as_json, "comparison")


@app.command()
def audit(
    run: RunName,
    overrides: Overrides = None,
    to: Annotated[str | None, typer.Option(metavar="FILE", help="Write all the suspects.")] = None,
    output: Output = "runs",
    as_json: AsJson = False,
) -> None:
    """Find the training rows whose label is probably wrong."""
    with _api() as api:
        report(api.audit(run, *(overrides or ()), to=to, output=output), as_json, "audit", to=to)


@app.command(context_settings={"ignore_unknown_options": True})
def sweep(context: typer.Context, words: JobWords = None, as_json: AsJson = False) -> None:
    """Search the keys of a job's sweep section. The same command goes on after a stop."""
    with _api() as api:
        report(api.sweep(*_job_words(context, words)), as_json, "sweep")


@app.command()
def predict(
    run: RunOrModel,
    data: DataFile,
    overrides: Overrides = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Copy a column to the output.")
    ] = None,
    top_k: Annotated[int | None, typer.Option(min=1, help="Also list the N best labels.")] = None,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(min=1, help="The longest answer: 256, or an encoder-decoder's target length."),
    ] = None,
    side: Annotated[
        str | None,
        typer.Option(metavar="query|passage", help="Whether the texts are queries or passages."),
    ] = None,
    temperature: Temperature = 0.0,
    top_p: TopP = 1.0,
    seed: Seed = 0,
    to: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Write .csv, .xlsx, .parquet or .jsonl, with the input."),
    ] = None,
    output: Output = "runs",
    as_json: AsJson = False,
) -> None:
    """Print one JSON line for each row of a file, or write a table."""
    from tunewell.data.media.kinds import as_text

    with reporting_errors():
        from tunewell.inference.options import Decoding, Options
        from tunewell.workflows.predict import predict as predict_rows

        held: list[dict[str, Any]] = []

        def show(result: dict[str, Any]) -> None:
            if as_json:
                held.append(result)
            elif not to:
                results.show(json.dumps(result, default=as_text))

        decoding = Decoding(max_new_tokens, temperature, top_p, seed)
        options = Options(keep or (), top_k, decoding, side, streams=not (to or as_json))
        # A bar would draw over results that go to the same terminal.
        options.shows_progress = not results.go_to_terminal()
        predict_rows(run, data, overrides or (), options, to, Path(output), show)
        if as_json:
            results.show(json.dumps(held, default=as_text))


@app.command()
def chat(
    run: RunOrModel,
    overrides: Overrides = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 512,
    temperature: Temperature = 0.0,
    top_p: TopP = 1.0,
    seed: Seed = 0,
    output: Output = "runs",
) -> None:
    """Talk to a language model, a line at a time. Ctrl-C cuts an answer short; Ctrl-D ends.

    A line `/image FILE` shows a vision-language model that image with the next message.
    """
    from tunewell.cli.talk import talk

    with _api() as api:
        options: dict[str, Any] = {
            "system": system,
            "max_new_tokens": max_new_tokens,
            "output": output,
        }
        options |= {"temperature": temperature, "top_p": top_p, "seed": seed}
        talk(api.chat(run, *(overrides or ()), **options))


@app.command()
def merge(
    run: Annotated[
        str,
        typer.Argument(
            metavar="RUN",
            help="A run, its checkpoint, or a PEFT adapter.",
            autocompletion=completion.runs,
        ),
    ],
    overrides: Overrides = None,
    name: Annotated[str | None, typer.Option(help="The new run's name: RUN-merged.")] = None,
    cluster: Annotated[str | None, typer.Option(help="Merge on this Ray cluster.")] = None,
    wait: Wait = False,
    output: Annotated[str | None, typer.Option(help="The folder that holds the runs.")] = None,
    as_json: AsJson = False,
) -> None:
    """Fold an adapter into its base model, and check the result."""
    with _api() as api:
        options = {"name": name, "cluster": cluster, "wait": wait, "output": output}
        _report_run(api, api.merge(run, *(overrides or ()), **options), as_json)


@app.command()
def export(
    run: RunOrModel,
    kind: Annotated[str, typer.Option("--format", metavar="onnx|gguf")],
    to: Annotated[str, typer.Option(metavar="FOLDER", help="A new or an empty folder.")],
    overrides: Overrides = None,
    quantize: Annotated[
        str | None, typer.Option(metavar="NAME", help="ONNX: int8. GGUF: q8_0, q4_k_m and others.")
    ] = None,
    output: Output = "runs",
    as_json: AsJson = False,
) -> None:
    """Write a model as ONNX or GGUF, and check it against the trained one."""
    with _api() as api:
        options = {"format": kind, "to": to, "quantize": quantize, "output": output}
        report(api.export(run, *(overrides or ()), **options), as_json, "export")


@app.command()
def serve(
    run: RunOrModel,
    overrides: Overrides = None,
    host: Annotated[str, typer.Option(help="0.0.0.0 opens it to other machines.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes a free one.")] = 8000,
    allow: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME|ORIGIN",
            help="Also answer to this host name, or to web pages of this origin. Repeatable.",
        ),
    ] = None,
    output: Output = "runs",
) -> None:
    """Serve a model over HTTP, with a page to try it. TUNEWELL_API_KEY sets a key."""
    with _api() as api:
        api.serve(run, *(overrides or ()), host=host, port=port, allow=allow or (), output=output)


@app.command()
def push(
    run: RunName,
    repo: Annotated[str, typer.Argument(metavar="REPO", help="As in me/intents.")],
    public: Annotated[bool, typer.Option("--public", help="Let anyone see it.")] = False,
    output: Output = "runs",
    as_json: AsJson = False,
) -> None:
    """Upload a run's model and its card to the Hub."""
    with _api() as api:
        address = api.push(run, repo, private=not public, output=output)
        results.show(json.dumps({"url": address}) if as_json else address)


@app.command("report")
def write_report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", autocompletion=completion.runs)],
    output: Output = "runs",
    as_json: AsJson = False,
) -> None:
    """Write a run's report page. Several runs are compared."""
    with _api() as api:
        file = api.report(*runs, output=output)
        results.show(json.dumps({"path": str(file)}) if as_json else file)


@app.command("list")
def list_runs(output: Output = "runs", as_json: AsJson = False) -> None:
    """List the runs."""
    with _api() as api:
        statuses = []
        for run in api.list(output=output):
            try:
                statuses.append(api.status(run))
            except Refused as error:  # one damaged folder must not hide the others
                statuses.append({"name": run.name, "state": "unreadable", "reason": str(error)})
        report(statuses, as_json, "runs")


@app.command()
def status(run: RunName, output: Output = "runs", as_json: AsJson = False) -> None:
    """Show a run's state."""
    with _api() as api:
        report(api.status(run, output=output), as_json, "status")


@app.command()
def cancel(run: RunName, output: Output = "runs", as_json: AsJson = False) -> None:
    """Have a run save and stop. `resume` continues it."""
    with _api() as api:
        _report_run(api, api.cancel(run, output=output), as_json)


@app.command()
def logs(
    run: RunName,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the run ends.")] = False,
    output: Output = "runs",
    as_json: AsJson = False,
) -> None:
    """Print a run's log."""
    with _api() as api:
        lines = api.logs(run, follow=follow, output=output)
        if as_json:
            results.show(json.dumps(list(lines), indent=2))
            return
        for line in lines:
            results.show(line)


@app.command()
def doctor(
    targets: Annotated[list[str] | None, typer.Argument(metavar="[RUN | LOG ...]")] = None,
    output: Output = "runs",
    as_json: AsJson = False,
) -> None:
    """Name the root cause of a failure, in a run or any tool's log. Alone: check this machine."""
    with _api() as api:
        report(api.doctor(*(targets or ()), output=output), as_json, "diagnosis")


@app.command()
def trust(
    run: RunName,
    yes: Annotated[bool, typer.Option("--yes", help="Agree to all of it.")] = False,
    output: Output = "runs",
    as_json: AsJson = False,
) -> None:
    """Show what somebody else's run asks for, such as executing its code, and agree to it."""
    with _api() as api:
        report(api.trust(run, yes=yes, output=output), as_json, "trust")


@app.command("import")
def import_file(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A YAML file or a launch script.")],
    devices: Annotated[int | None, typer.Option(min=1, help="How many GPUs it was for.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print the job file for a LLaMA-Factory run."""
    with _api() as api:
        imported = api.import_(file, devices=devices)
        if as_json:
            results.show(json.dumps(imported, indent=2))
            return
        results.show(imported["text"].rstrip())
        if (
            not results.go_to_terminal()
        ):  # the job goes to a file, where its comments would go unseen
            lines = imported["text"].splitlines()
            remarks = [line.removeprefix("# ") for line in lines if line.startswith("# ")]
            print(*remarks, sep="\n", file=sys.stderr)


@app.command()
def schema(as_json: AsJson = True) -> None:
    """Print the job file's JSON Schema, for editors."""
    with _api() as api:
        results.show(json.dumps(api.schema(), indent=2))
