"""Faults for workers to meet. As `sitecustomize`, it reaches the processes that tunewell starts.

FAULT is "KIND RANK STEP", or "slow 0 SECONDS" for every step. ONCE names a file whose
presence disarms it.
"""

import functools
import os
import signal
import sys
import time
from pathlib import Path


def exhaust(_):
    raise MemoryError


def install():
    from tunewell.training import trainer

    kind, rank, when = os.environ["FAULT"].split()
    step = trainer.Trainer._step

    @functools.wraps(step)
    def watched(self, number):
        if kind == "slow":
            time.sleep(float(when))
        elif (self.engine.world.rank, number) == (int(rank), int(when)):
            if once := os.environ.get("ONCE"):
                if Path(once).exists():
                    return step(self, number)
                Path(once).touch()
            if kind == "memory":
                hook = self.engine.network.register_forward_hook(lambda *_: exhaust(hook.remove()))
                return step(self, number)
            if kind == "raise":
                raise ValueError("the coffee ran out")
            if kind == "hang":
                time.sleep(600)
            os.kill(os.getpid(), getattr(signal, kind))
        return step(self, number)

    trainer.Trainer._step = watched


if "FAULT" in os.environ and "tunewell.training.worker" in sys.orig_argv and "RANK" in os.environ:
    install()
