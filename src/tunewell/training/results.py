"""What a finished run leaves: its model, its card and its summary."""

import sys
import time
from contextlib import suppress
from importlib import metadata

import torch
import transformers

from tunewell._version import VERSION
from tunewell.console import clock, figures, say, shell_word, short_path, warn
from tunewell.errors import plural
from tunewell.exporters import trained_model
from tunewell.exporters.card import write_card
from tunewell.exporters.checkpoint import export_checkpoint
from tunewell.files import atomic_folder
from tunewell.hardware.compute_plan import ComputePlan
from tunewell.job import code
from tunewell.models.network import Network
from tunewell.prepare.examples import Prepared
from tunewell.runs.checkpoints import Checkpoints, State
from tunewell.runs.folder import RunFolder
from tunewell.runs.records import Summary
from tunewell.tasks.choosing import Metric


def versions() -> dict[str, str]:
    """Of the code that ran, whether or not it was installed with its metadata."""
    installed = {
        "tunewell": VERSION,
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
    }
    if "peft" in sys.modules:
        installed["peft"] = sys.modules["peft"].__version__
    else:  # importing it would take seconds
        with suppress(metadata.PackageNotFoundError):
            installed["peft"] = metadata.version("peft")
    return {f"versions/{name}": version for name, version in installed.items()}


def finish(
    folder: RunFolder,
    prepared: Prepared,
    network: Network,
    compute_plan: ComputePlan,
    state: State,
    scores: dict[str, float],
) -> None:
    """The network holds the best weights, unless it is sharded."""
    job, best = prepared.job, state.best_step or state.step
    steps = [line for line in folder.metrics() if "loss" in line]
    seconds = sum(line["seconds"] for line in steps)
    summary = {
        "task": code.name_of(str(job.task)),
        "steps": state.step,
        "best_step": best,
        **scores,
        "train/loss": steps[-1]["loss"],
        "train/seconds": seconds,
        "train/examples_per_second": sum(line["examples"] for line in steps) / seconds,
        **{f"rows/{split}": count for split, count in prepared.facts["rows"].items()},
        "rows/skipped": prepared.facts["skipped"],
        "rows/truncated": prepared.facts["truncated"],
        "fast_path": network.packed,
        "fast_paths": list(network.fast_paths),
        **{f"compute/{key}": value for key, value in compute_plan.recorded().items()},
        **versions(),
        "finished": time.time(),
    }
    with atomic_folder(folder.model) as temporary:
        if compute_plan.engine == "native":
            trained_model.save(temporary, network, prepared.spec, prepared.task.stop_ids)
        else:
            weights = Checkpoints(folder.checkpoints, 1).load(best, "weights")
            export_checkpoint(temporary, job, weights)
        base = prepared.spec.source.root.name
        write_card(temporary, job, prepared.spec.head, base, scores, prepared.facts)
    folder.save(Summary.from_dict(summary))

    after = {key: value for key, value in scores.items() if not key.startswith("before/")}
    shown = figures(after or {"train/loss": steps[-1]["loss"]})
    say(f"Done: {plural(state.step, 'step')} in {clock(seconds)}. {shown}")
    assert prepared.task.metric is not None
    _compare_with_untuned(prepared.task.metric, scores)
    source = (job.data.sources("test") or job.data.sources("eval") or job.data.sources("train"))[0]
    command = f"tunewell predict {shell_word(folder.path)} "
    command += "DATA" if source.title else shell_word(source.path[0])
    if code.is_reference(job.task):
        command += " trust_remote_code=true"
    say(f"The model, from step {best:,}, is in {short_path(folder.model)}")
    say(f"Its curves and results are in {short_path(folder.report)}")
    say(f"Try: {command}")


def _compare_with_untuned(metric: Metric, scores: dict[str, float]) -> None:
    key = f"eval/{metric.name}"
    if key not in scores or f"before/{key}" not in scores:
        return
    before, after = scores[f"before/{key}"], scores[key]
    change = f"Tuning took {key} from {before:.4f} to {after:.4f}."
    if metric.gain(after, before) > 0:
        say(change)
    else:
        warn(f"{change} The base model is as good.")
