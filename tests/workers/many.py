"""Under torchrun: carries out a list of jobs through the Python API, as a user's script would.

Usage: many.py JOBS.json. Each entry is a verb, its arguments, and a step at which to stop or null.
A refusal is written beside that file, and what each worker saw of its engine into the run.
"""

import gc
import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import torch

import tunewell
from tunewell import engines
from tunewell.models.weights import lazy

gc.set_threshold(20_000)
os.fsync = lambda descriptor: None  # as in conftest.py
start_engine = engines.start


class Observer:
    """Watches one job's engine on this worker, where a callback would see only the main one's."""

    def __init__(self, stop_at):
        self.stop_at = stop_at
        self.has_started = False
        self.seen = {"matrix_types": [], "gradient_storages": 0}

    def start_engine(self, *arguments, **options):
        engine = start_engine(*arguments, **options)
        plan, world = engine.compute_plan, engine.world
        self.has_started = True
        if (plan.device, plan.engine) == ("cpu", "native") and world.size > 1:
            assert engine.shares_memory == (world.local_size == world.size)
        if self.stop_at and world.rank == world.size - 1:  # the others must learn of it
            self.stop_in_time(engine)
        if plan.device == "cuda":
            self.look_at_first_layer(engine)
            if plan.precision == "bf16" and plan.engine != "deepspeed":
                forbid_waiting(engine)
        return engine

    def stop_in_time(self, engine):
        def stop(step):
            if step == self.stop_at:
                os.kill(os.getpid(), signal.SIGTERM)

        before_forward(engine, stop)

    def look_at_first_layer(self, engine):
        """Notes its matrices' types as it runs, and where the gradients so far lie."""

        def look(layer, _):
            matrices = [weight for weight in layer.parameters() if weight.ndim > 1]
            self.seen["matrix_types"] = sorted({str(weight.dtype) for weight in matrices})
            if engine.compute_plan.engine == "native":
                grads = [p.grad for p in engine.network.parameters() if p.grad is not None]
                storages = {grad.untyped_storage().data_ptr() for grad in grads}
                self.seen["gradient_storages"] = max(self.seen["gradient_storages"], len(storages))

        first_layer, *_ = lazy.layers_of(engine.network.model).values()
        first_layer.register_forward_pre_hook(look)


def before_forward(engine, action):
    """Calls `action(step)` before each micro-batch of training."""
    forward = engine.forward

    def watched(objective, examples, key, last):
        action(key[1])
        return forward(objective, examples, key, last)

    engine.forward = watched


def forbid_waiting(engine):
    """From the second step on, neither DDP nor FSDP2 may wait for the GPU."""
    update = engine.update

    def forbid(step):
        if step > 1:
            torch.cuda.set_sync_debug_mode("error")

    def update_then_allow(*arguments, **options):
        norm = update(*arguments, **options)
        torch.cuda.set_sync_debug_mode("default")
        return norm

    before_forward(engine, forbid)
    engine.update = update_then_allow


listing, rank = Path(sys.argv[1]), os.environ["RANK"]
for verb, words, stop_at in json.loads(listing.read_text()):
    gc.collect()
    gc.freeze()  # as in conftest.py
    observer = Observer(stop_at)
    try:
        with mock.patch.object(engines, "start", observer.start_engine):
            run = getattr(tunewell, verb)(*words)
    except tunewell.Interrupted:
        assert stop_at
    except tunewell.Refused as refusal:
        listing.with_name(f"refused-{rank}.txt").write_text(str(refusal))
    else:
        assert observer.has_started and not stop_at
        if observer.seen["matrix_types"]:
            (run.path / f"seen-{rank}.json").write_text(json.dumps(observer.seen))
