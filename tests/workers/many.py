"""Under torchrun: carries out a list of jobs through the Python API, as a user's script would.

Usage: many.py JOBS.json. Each entry is a verb, its arguments, and a step at which to stop or null.
A refusal is written beside that file, and what each worker saw of its engine into the run.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch

import tunewell
from tunewell.models.weights import lazy
from tunewell.training import trainer

step = trainer.Trainer._step


def look_inside(engine, file):
    """At the first layer as it runs: its matrices' types, and where the gradients so far lie."""
    seen = {"matrix_types": [], "gradient_storages": 0}

    def look(layer, _):
        seen["matrix_types"] = sorted({str(p.dtype) for p in layer.parameters() if p.ndim > 1})
        if engine.compute_plan.engine == "native":
            grads = [p.grad for p in engine.network.parameters() if p.grad is not None]
            storages = {grad.untyped_storage().data_ptr() for grad in grads}
            seen["gradient_storages"] = max(seen["gradient_storages"], len(storages))
        file.write_text(json.dumps(seen))

    next(iter(lazy.layers_of(engine.network.model).values())).register_forward_pre_hook(look)


for verb, words, stop_at in json.loads(Path(sys.argv[1]).read_text()):

    def watched(self, number, stop_at=stop_at):
        compute_plan, world = self.engine.compute_plan, self.engine.world
        if (compute_plan.device, compute_plan.engine) == ("cpu", "native") and world.size > 1:
            assert self.engine._pooled == (world.local_size == world.size)
        if number == 1 and compute_plan.device == "cuda":
            look_inside(self.engine, self.folder.path / f"seen-{world.rank}.json")
        # Only the last worker is told, so the others must learn of it.
        if number == stop_at and world.rank == world.size - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        # From the second step on, neither DDP nor FSDP2 may wait for the GPU in bf16.
        if number > 1 and compute_plan.device == "cuda" and compute_plan.precision == "bf16":
            torch.cuda.set_sync_debug_mode(
                "default" if compute_plan.engine == "deepspeed" else "error"
            )
        try:
            return step(self, number)
        finally:
            if compute_plan.device == "cuda":
                torch.cuda.set_sync_debug_mode("default")

    trainer.Trainer._step = watched
    try:
        getattr(tunewell, verb)(*words)
    except tunewell.Interrupted:
        assert stop_at
    except tunewell.Refused as refusal:
        Path(sys.argv[1]).with_name(f"refused-{os.environ['RANK']}.txt").write_text(str(refusal))
