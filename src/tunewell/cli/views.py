"""Formats each command's result as text for a person to read."""

from typing import Any

import yaml

from tunewell.console import clock, format_metrics, shell_word, short_path
from tunewell.data.checks.survey import percent, where
from tunewell.data.columns import format_roles
from tunewell.data.media import kinds
from tunewell.errors import plural
from tunewell.runs.repeats import SPLITS
from tunewell.workflows.status import SCORES

MAX_EXAMPLE_CHARACTERS = 1500
MAX_SLICES = 20  # for each column


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(lines)


def _cell(value: Any) -> str:
    return f"{value:.4f}" if isinstance(value, float) else str(value)


def pairs(values: dict[str, Any]) -> str:
    """Lay out a dict as two aligned columns, of keys and values."""
    return _table([[key, _cell(value)] for key, value in values.items()])


def _records(rows: list[dict[str, Any]]) -> str:
    cells = [[_cell(value) for value in row.values()] for row in rows]
    return _table([list(rows[0]), *cells])


def _blocks(rows: list[dict[str, Any]], limit: int = 5) -> list[str]:
    """Lay out each record as a block of lines, for texts that are too wide for a table."""
    return [
        pairs(
            {
                key: repr(_cut(value)) if isinstance(value, str) else value
                for key, value in row.items()
            }
        )
        for row in rows[:limit]
    ]


def evaluation(result: dict[str, Any]) -> str:
    """Lay out an evaluation: its metrics, and then a table for each list of details."""
    shown = {key: value for key, value in result.items() if not isinstance(value, list)}
    shown.pop("passed", None)  # A gate has a message of its own.
    if "interval" in result:
        metric, (low, high) = shown.pop("metric"), result["interval"]
        shown[metric] = f"{shown[metric]:.4f}  (95% interval {low:.4f} to {high:.4f})"
    parts = [
        pairs(shown),
        *_slices(result.get("slices", []), result.get("metric", "score")),
        *map(_records, filter(None, (result.get("per_class"), result.get("confusions")))),
    ]
    rows = result.get("samples") or result.get("confident_errors") or result.get("failed_queries")
    return "\n\n".join(parts + _blocks(rows or []))


def _slices(slices: list[dict[str, Any]], metric: str) -> list[str]:
    """Lay out a table of the weakest slices for each column of `eval.slices`."""
    from tunewell.judging.slices import as_cells

    tables = []
    for column in dict.fromkeys(each["column"] for each in slices):
        rows = [
            as_cells(each | {"value": repr(each["value"])}, metric)
            for each in slices
            if each["column"] == column
        ]
        table = f"By {column}, the weakest first:\n{_records(rows[:MAX_SLICES])}"
        if len(rows) > MAX_SLICES:
            table += f"\n--json has the other {len(rows) - MAX_SLICES:,}."
        tables.append(table)
    return tables


def comparison(result: dict[str, Any]) -> str:
    """Lay out a comparison of two models: the conclusion, and what differs between them."""
    parts = ["\n".join(result["conclusion"])]
    if result["keys"]:
        parts.append(
            _records([{"key": key, "a": a, "b": b} for key, (a, b) in result["keys"].items()])
        )
    if result["classes"]:
        parts.append(f"The classes whose F1 changed most:\n{_records(result['classes'][:10])}")
    for name in ("better", "worse"):
        if result[name]:
            parts += [
                f"B is {name} on {plural(result[f'rows_{name}'], 'row')}, such as:",
                *_blocks(result[name], 3),
            ]
    return "\n\n".join(parts)


def audit(result: dict[str, Any], to: str | None = None) -> str:
    """Lay out a label audit: the first suspect rows, conflicting labels and overlap with tests.

    `to` is the file to which all suspects were written, if any.
    """

    def short(text: str) -> str:
        return repr(text if len(text) <= 80 else f"{text[:77]}...")

    suspects, conflicts, shared = (
        result["suspects"],
        result["conflicts"],
        result["shared_with_test"],
    )
    parts = [
        f"{len(suspects):,} of {plural(result['rows'], 'row')} may have a wrong label, "
        "by a model that was not trained on them."
    ]
    if suspects:
        rows = [
            {"where": where(row)}
            | {key: row[key] for key in ("confidence", "label", "suggested")}
            | {"text": short(row["text"])}
            for row in suspects[:20]
        ]
        table = _records(rows)
        if len(suspects) > len(rows):
            table += f"\nThey are all in {to}." if to else "\n--to FILE writes them all."
        parts.append(table)
    if result.get("disputed"):
        parts.append(
            f"The model disagrees with {plural(len(result['disputed']), 'other row')}, but there "
            "it is probably mistaken itself. --json lists them as disputed, the likeliest first."
        )
    lines = [f"Texts under more than one label: {len(conflicts):,}"]
    for conflict in conflicts[:10]:
        places = "; ".join(f"{row['label']} ({where(row)})" for row in conflict["rows"][:4])
        lines.append(f"  {short(conflict['text'])}: {places}")
    lines.append(f"Training rows that are also test rows: {len(shared):,}")
    for row in shared[:10]:
        lines.append(
            f"  {short(row['text'])}: {where(row)}; {row['test_file']}, line {row['test_line']}"
        )
    return "\n\n".join([*parts, "\n".join(lines)])


def sweep(result: dict[str, Any]) -> str:
    """Lay out a sweep: a table of its trials, then the best run and its job."""
    rows = [
        {"run": short_path(trial["run"])}
        | {key: str(value) for key, value in trial["values"].items()}
        | {
            f"eval/{result['metric']}": "" if trial["score"] is None else trial["score"],
            "state": trial["state"],
        }
        for trial in result["trials"]
    ]
    winner = f"The winner is {short_path(result['best'])}: {format_metrics(result['scores'])}"
    return "\n\n".join([_records(rows), winner, result["job"].rstrip()])


def export(result: dict[str, Any]) -> str:
    """Lay out an export's result, with floats to four significant digits."""
    return pairs(
        {
            key: f"{value:.4g}" if isinstance(value, float) else value
            for key, value in result.items()
        }
    )


def _progress(run: dict[str, Any]) -> str:
    return f"{run['step']}/{run['steps']}" if "steps" in run else ""


def _scores(run: dict[str, Any]) -> dict[str, float]:
    return {key: value for key, value in run.items() if key.startswith(SCORES)}


def _score(run: dict[str, Any], split: str) -> str:
    """Format a run's main metric on one split, or return an empty string if it has none."""
    scores = {key: value for key, value in run.items() if key.startswith(f"{split}/")}
    key = f"{split}/{run['metric']}" if "metric" in run else next(iter(scores), "")
    if _scores_of_repeats(run, split):
        return "none: all rows were trained on"
    if scores.get(key) is None:
        return ""
    return f"{key} {scores[key]:.4f}{_mark(run, split)}"


def _scores_of_repeats(run: dict[str, Any], split: str) -> dict[str, float]:
    """Return a split's scores if all of its rows were also trained on, or else an empty dict."""
    return {key: value for key, value in run.items() if key.startswith(f"with_repeats/{split}/")}


def _mark(run: dict[str, Any], split: str) -> str:
    """Return a note of how many trained rows a split's score includes, or an empty string."""
    count = run.get(f"trained_on/{split}")
    return f" (includes {plural(count, 'trained row')})" if count else ""


def _remark(run: dict[str, Any]) -> str:
    """Return a run's remark in the list: a merge's check, or why it waits or stopped early."""
    if run.get("pruned"):
        return "pruned by its sweep"
    if run["state"] == "queued":
        return str(run.get("reason", ""))
    return _score(run, "merge")


def runs(statuses: list[dict[str, Any]]) -> str:
    """Lay out the runs as a table, with separate columns for evaluation and test scores."""
    if not statuses:
        return "No runs yet. Start one with `tunewell train`."
    rows = [["name", "state", "step", "evaluation rows", "test rows", ""]]
    for run in statuses:
        scores = [_score(run, "eval"), _score(run, "test")]
        rows.append([run["name"], run["state"], _progress(run), *scores, _remark(run)])
    return _table(rows)


def status(run: dict[str, Any]) -> str:
    """Lay out one run's state, progress, location and scores."""
    shown = {
        "name": run["name"],
        "state": run["state"],
        "step": _progress(run),
        "folder": run["path"],
    }
    titles = {"slurm_job": "Slurm job", "ray_job": "Ray job", "cluster": "cluster"}
    titles |= {"folder_on_cluster": "folder there", "reason": "reason"}
    shown |= {title: run[key] for key, title in titles.items() if key in run}
    if run["state"] in ("interrupted", "cancelled"):
        shown["next"] = f"tunewell resume {shell_word(run['path'])}"
    for key, score in _scores(run).items():
        shown[key] = _cell(score) + _mark(run, key.partition("/")[0])
    for split in SPLITS:
        for key, score in _scores_of_repeats(run, split).items():
            shown[key] = f"{_cell(score)} (not held out: all rows were trained on)"
    return pairs(shown)


def submission(result: dict[str, Any]) -> str:
    """Lay out what a dry run would submit to Ray, followed by the job."""
    return f"{pairs({k: v for k, v in result.items() if k != 'job'})}\n\n{result['job'].rstrip()}"


def manifest(result: dict[str, Any]) -> str:
    """Format a cluster's manifest as YAML."""
    return yaml.safe_dump(result, sort_keys=False).rstrip()


def cluster(result: dict[str, Any]) -> str:
    """Lay out one cluster as a table with a single row."""
    return clusters([result])


def clusters(result: list[dict[str, Any]]) -> str:
    """Lay out clusters as a table, without the columns that are empty for all."""
    if not result:
        return "No clusters yet. Start one with `tunewell cluster create`."
    keys = ["name", "state", "where", "nodes", "cpu", "memory", "gpu", "type", "reason"]
    keys = [key for key in keys if any(each.get(key) is not None for each in result)]
    rows = [["" if each.get(key) is None else str(each[key]) for key in keys] for each in result]
    return _table([keys, *rows])


def diagnosis(result: dict[str, Any]) -> str:
    """Lay out `doctor`'s result: its checks and their fixes, or the causes of a run's failure."""
    if "checks" not in result:
        from tunewell.diagnosis.logs import worded

        reason = [f"The run's own word: {result['reason']}"] if result.get("reason") else []
        return "\n".join([worded(result["causes"]) or "The log shows no known failure.", *reason])
    rows = []
    for check in result["checks"]:
        rows.append(["ok" if check["ok"] else "FIX", check["name"], check["found"]])
        if not check["ok"]:
            rows.append(["", "", check["fix"]])
    return _table(rows)


def plan(facts: dict[str, Any]) -> str:
    """Lay out a job's plan: its data, an example as the model sees it, and the forecast."""
    data, train, lengths = facts["job"]["data"], facts["job"]["train"], facts["lengths"]
    shown = {"task": facts["task"], "columns": _roles(data["columns"])}
    if "sources" in facts:
        del shown["columns"]
    if facts["unread_columns"]:
        shown["not read"] = ", ".join(facts["unread_columns"])
    if {"prompt", "messages", "chosen"} & set(data["columns"]):
        shown["template"] = (
            "the tokenizer's own" if data["template"] == "auto" else data["template"]
        )
    counts = ", ".join(f"{count:,} {split}" for split, count in facts["rows"].items())
    shown["rows"] = f"{counts}; {facts['skipped']:,} skipped"
    shown["lengths"] = (
        f"median {lengths['median']:,} tokens, 95% within {lengths['p95']:,}, longest "
        f"{lengths['longest']:,}; {facts['truncated']:,} cut to {data['max_length']:,}"
    )
    if facts["truncated"]:
        shown["lengths"] += f", which loses {percent(facts['lost_share'])} of the tokens"
    for name in (kind.plural for kind in kinds.KINDS if kind.plural in facts):
        shown[name] = f"{facts[name]:,} in the training rows; the lengths count their tokens"
    if facts["labels"]:
        ranked = sorted(facts["label_counts"].items(), key=lambda item: -item[1])
        parts = [f"{name} ({count:,})" for name, count in ranked]
        parts = parts if len(parts) <= 8 else [*parts[:4], "...", *parts[-3:]]
        shown["labels"] = f"{len(ranked):,}: {', '.join(parts)}"
    shown["duplicates"] = f"{plural(facts['duplicates'], 'training row')} with an earlier input"
    if facts["overlap"]:
        shared = [plural(count, f"{split} row") for split, count in facts["overlap"].items()]
        shown["overlap"] = f"{', '.join(shared)} also in training"
    size = plural(train.get("batch_size", 0), "example")
    if "batch_tokens" in train:
        size = plural(train["batch_tokens"], "token")
    if "adapted" in facts:
        adapted = facts["adapted"]
        shown["adapted"] = f"{', '.join(adapted['layers'])}; about {adapted['weights']:,} weights"
    if "frozen" in facts:
        frozen = facts["frozen"]
        shown["frozen"] = (
            f"the embeddings and {frozen['layers']} of {plural(frozen['all_layers'], 'layer')}; "
            f"about {frozen['trained_weights']:,} weights train"
        )
    shown["steps"] = f"{facts['steps']:,} of {size}, learning rate {train['learning_rate']:g}"
    if "folds" in facts:
        folds = facts["folds"]
        shown["folds"] = f"{folds['count']} more models, with {folds['steps']:,} steps in all"

    parts = [pairs(shown)]
    if "sources" in facts:
        parts.append(_sources(facts["sources"], data["train"]))
    for source in facts.get("sources") or [facts]:
        parts += _example(source["example"])
    return "\n\n".join([*parts, *_forecast(facts["hardware"], facts["estimate"])])


def _sources(sources: list[dict[str, Any]], settings: list[dict[str, Any]]) -> str:
    rows = [["source", "rows", "share", "epochs", "columns"]]
    for source, keys in zip(sources, settings, strict=True):
        cells = [f"{source['rows']:,}", percent(source["share"]), f"{source['epochs']:.2g}"]
        rows.append([source["path"], *cells, _roles(keys["columns"])])
    return _table(rows)


def _roles(columns: dict[str, Any]) -> str:
    return format_roles(
        {r: [names] if isinstance(names, str) else names for r, names in columns.items()}
    )


def _example(example: dict[str, Any]) -> list[str]:
    """Show an example's text, with brackets around the parts that count in the loss."""
    text = "\n\nAnd, as an example of its own:\n\n".join(
        "".join(f"⟦{_cut(piece)}⟧" if learned else _cut(piece) for piece, learned in each["pieces"])
        for each in [example, *example.get("more", ())]
    )
    if example["supervised"] and not any(learned for _, learned in example["pieces"]):
        text += f"\nlabel: ⟦{example['supervised']}⟧"
    return [f"The model sees {where(example)} as follows, and learns what is in ⟦ ⟧:", text]


def _forecast(hardware: dict[str, Any], estimate: dict[str, Any]) -> list[str]:
    count = hardware["workers"] * hardware["chips"]
    values = dict(hardware)
    if count > 1:
        values["device"] = f"{count} x {hardware['device']}"
    keys = ("device", "cores", "precision", "engine", "micro_batch_tokens", "recompute")
    rows = [
        [key, str(values[key]).lower(), hardware["reasons"][key]] for key in keys if key in values
    ]
    peak = f"{estimate['peak_gib']:.1f} of {hardware['memory_gib']:.1f} GiB"
    rows.append(["peak memory", peak, "on each" if count > 1 else ""])
    if estimate["seconds"] is not None:
        rows.append(["time", clock(estimate["seconds"]), "for the whole job"])
    parts = [f"{_table(rows)}\n{estimate['basis']}"]
    return [*parts, estimate["objection"]] if estimate["objection"] else parts


def _cut(piece: str) -> str:
    """Shorten a long text by leaving out its middle."""
    half = MAX_EXAMPLE_CHARACTERS // 2
    return piece if len(piece) <= 2 * half else f"{piece[:half]} [...] {piece[-half:]}"


def trust(result: dict[str, Any]) -> str:
    """List the permissions that a stored run asks for, and how to grant them if still needed."""
    run = short_path(result["path"])
    if not result["asks"]:
        return f"{run} asks for nothing that you have not agreed to."
    asks = [f"  - {ask}" for ask in result["asks"]]
    if result["trusted"]:
        return "\n".join([f"For {run}, commands may now:", *asks])
    agreeing = f"To agree: tunewell trust {shell_word(result['path'])} --yes"
    return "\n".join([f"{run} asks commands to:", *asks, agreeing])
