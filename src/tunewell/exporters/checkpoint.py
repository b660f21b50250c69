"""Saves a run's model from one of its checkpoints."""

import shutil
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tunewell.data.labels.targets import Targets
from tunewell.exporters import trained_model
from tunewell.exporters.card import write_card
from tunewell.hardware.cpu.matmul import Backends
from tunewell.job.schema import Job
from tunewell.models.loading import model_loading
from tunewell.models.loading.source import locate
from tunewell.models.network import Network
from tunewell.models.weights import lazy
from tunewell.models.weights.pieces import Joined
from tunewell.runs import old_checkpoints
from tunewell.runs.checkpoints import Checkpoints
from tunewell.runs.folder import RunFolder
from tunewell.tasks import registry
from tunewell.tasks.saved import build_saved


def export_checkpoint(
    folder: Path,
    job: Job,
    weights: Joined,
    targets: Targets | None = None,
    facts: Mapping[str, Any] | None = None,
) -> None:
    """Write a run's model from a checkpoint, a layer at a time, without data or an engine.

    `targets` describe what the finished run predicts: its labels, thresholds and calibration
    temperature. Without them, they are made from the job and from the `facts` that the run has
    recorded about its data.
    """
    job = job.model_copy(deep=True)
    task = build_saved(job)
    targets = targets or task.head.recorded_targets(job, facts or {})
    old_checkpoints.keep_adapter_layout(job, task.spec, weights)
    model = model_loading.for_training(
        task.spec,
        torch.float32,
        job=job,
        targets=targets,
        use_dropout=task.uses_dropout,
        lazily=True,
    )
    network = Network(model, task.spec, Backends())
    fitted = old_checkpoints.Fitting(network).weights(weights)
    for name, weight in network.trained().items():
        if lazy.is_lazy(weight):
            lazy.point(weight, partial(fitted.__getitem__, name))
        else:
            weight.data = fitted[name].clone()
    trained_model.save(folder, network, task.spec, task.renderer, targets)


def export_step(into: Path, run: RunFolder, job: Job, step: int) -> None:
    """Write the model and model card of the checkpoint at `step`, while the run is training.

    The weights' files are linked or copied first, since the run may delete old checkpoints.
    """
    facts = run.read_setup().data
    with tempfile.TemporaryDirectory(prefix=".held-", dir=run.path) as held:
        for file in Checkpoints(run.checkpoints, 1).path(step).glob("weights*.safetensors"):
            try:
                Path(held, file.name).hardlink_to(file)
            except OSError:
                shutil.copyfile(file, Path(held, file.name))
        export_checkpoint(into, job, Joined(Path(held).iterdir()), facts=facts)
    lines = [line for line in run.metrics() if line["step"] == step]
    scores = {k: v for line in lines for k, v in line.items() if k == "loss" or "/" in k}
    base = locate(job.model, job.revision).root.name
    head = registry.for_roles(registry.find(str(job.task)), job.data.columns.roles()).head
    write_card(into, job, head, base, {"step": step} | scores, facts)
