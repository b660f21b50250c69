"""A callback that injects a fault into the workers. See `sameness.with_fault`.

Every worker executes this file, but only the main one calls the callback. So faults come through
torch's global hooks, which each worker installs for itself.
"""

import os
import signal
import time
from pathlib import Path

from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

# `with_fault` fills these in, in its copy of this file.
KIND, RANK, WHEN = "@FAULT@".split()  # noqa: SIM905
INJECTED = Path("@INJECTED@")


def on_line(line):
    # A process without a rank is the test's own, which may finish the run.
    if KIND == "slow" and "RANK" in os.environ and "loss" in line:
        INJECTED.touch()
        time.sleep(float(WHEN))


def inject():
    INJECTED.touch()
    if KIND == "memory":
        raise MemoryError
    if KIND == "raise":
        raise ValueError("the coffee ran out")
    if KIND == "hang":
        time.sleep(600)
    os.kill(os.getpid(), getattr(signal, KIND))


def inject_in_step(step):
    """Waits for the updates of the steps before it, then strikes in the next forward pass."""
    updates = 0

    def after_forward(*_):
        forward_hook.remove()
        inject()

    def after_update(*_):
        nonlocal updates, forward_hook
        updates += 1
        if updates == step - 1:
            forward_hook = register_module_forward_hook(after_forward)

    forward_hook = None
    register_optimizer_step_post_hook(after_update)


if KIND != "slow" and os.environ.get("RANK") == RANK and not INJECTED.exists():
    inject_in_step(int(WHEN))
