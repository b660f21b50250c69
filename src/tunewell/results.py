"""What a finished run leaves: its model, its card and its summary."""

import shutil
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path

import torch
import transformers

from tunewell._version import VERSION
from tunewell.data import targets
from tunewell.hardware.choices import Choices
from tunewell.hardware.products import BackEnds
from tunewell.job.schema import Job
from tunewell.models import export, hollow, loading, sentences
from tunewell.models.card import write_card
from tunewell.models.network import Network
from tunewell.models.pieces import Joined
from tunewell.models.source import locate
from tunewell.prepare.examples import Prepared, without_data
from tunewell.progress import clock, figures, say, shell_word, short_path, warn
from tunewell.runs.checkpoints import Checkpoints, State
from tunewell.runs.folder import RunFolder
from tunewell.storage import whole_folder


def versions() -> dict[str, str]:
    """Of the code that ran, whether or not it was installed with its metadata."""
    found = {
        "tunewell": VERSION,
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
    }
    if "peft" in sys.modules:
        found["peft"] = sys.modules["peft"].__version__
    else:  # importing it would take seconds
        with suppress(metadata.PackageNotFoundError):
            found["peft"] = metadata.version("peft")
    return {f"versions/{name}": version for name, version in found.items()}


def export_checkpoint(folder: Path, job: Job, weights: Mapping[str, torch.Tensor]) -> None:
    """A run's model from a checkpoint, a layer at a time. Needs neither data nor an engine."""
    job = job.model_copy(deep=True)
    blueprint, task = without_data(job)
    assert not isinstance(job.data.labels, str)
    kind = job.data.label_type or "single"
    found = targets.Targets(kind, job.data.labels or [])
    model = loading.for_training(blueprint, torch.float32, job=job, targets=found, lazily=True)
    head = sentences.Head(blueprint.sentences) if job.task == "embed" else None
    network = Network(model, blueprint.task, BackEnds(), head=head)
    for name, weight in network.trained().items():
        if hollow.is_hollow(weight):
            hollow.point(weight, partial(weights.__getitem__, name))
        else:
            weight.data = weights[name].clone()
    export.save(folder, network, blueprint, task.stop_ids)


def export_step(into: Path, run: RunFolder, job: Job, step: int) -> None:
    """While the run goes on, and may rotate the checkpoint out."""
    with tempfile.TemporaryDirectory(prefix=".held-", dir=run.path) as held:
        for file in Checkpoints(run.checkpoints, 1).path(step).glob("weights*.safetensors"):
            try:
                Path(held, file.name).hardlink_to(file)
            except OSError:
                shutil.copyfile(file, Path(held, file.name))
        export_checkpoint(into, job, Joined(Path(held).iterdir()))
    lines = [line for line in run.metrics() if line["step"] == step]
    scores = {k: v for line in lines for k, v in line.items() if k == "loss" or "/" in k}
    base = locate(job.model, job.revision).root.name
    write_card(into, job, base, {"step": step} | scores, run.read("setup").get("data"))


def finish(
    folder: RunFolder,
    prepared: Prepared,
    network: Network,
    choices: Choices,
    state: State,
    scores: dict[str, float],
) -> None:
    """The network holds the best weights, unless it is sharded."""
    job, best = prepared.job, state.best_step or state.step
    steps = [line for line in folder.metrics() if "loss" in line]
    seconds = sum(line["seconds"] for line in steps)
    summary = {
        "task": job.task,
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
        **{f"compute/{key}": value for key, value in choices.recorded().items()},
        **versions(),
        "finished": time.time(),
    }
    with whole_folder(folder.model) as draft:
        if choices.engine == "native":
            export.save(draft, network, prepared.blueprint, prepared.task.stop_ids)
        else:
            export_checkpoint(draft, job, Checkpoints(folder.checkpoints, 1).load(best, "weights"))
        write_card(draft, job, prepared.blueprint.source.root.name, scores, prepared.facts)
    folder.write("summary", summary)

    after = {key: value for key, value in scores.items() if not key.startswith("before/")}
    shown = figures(after or {"train/loss": steps[-1]["loss"]})
    say(f"Done: {state.step:,} steps in {clock(seconds)}. {shown}")
    if (key := f"eval/{job.eval.metric}") in after and f"before/{key}" in scores:
        gain = after[key] - scores[f"before/{key}"]
        change = f"Tuning took {key} from {scores[f'before/{key}']:.4f} to {after[key]:.4f}."
        improved = gain > 0 if prepared.task.metrics[str(job.eval.metric)] else gain < 0
        (say if improved else warn)(change + ("" if improved else " The base model is as good."))
    source = job.data.test or job.data.eval or job.data.train
    example = source.path[0] if not source.title else "DATA"
    say(f"The model, from step {best:,}, is in {short_path(folder.model)}")
    say(f"Its curves and results are in {short_path(folder.report)}")
    say(f"Try: tunewell predict {shell_word(folder.path)} {shell_word(example)}")
