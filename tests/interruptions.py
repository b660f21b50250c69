"""Callbacks that disturb a run in this process. Pass one as `train={"callbacks": [...]}`.

Each acts only once, so the run can be resumed with the callback still in its job.
"""

import os
import signal

from torch.nn.modules.module import register_module_forward_hook


def after_step(step, action):
    """Calls `action` with that step's metrics in, before the step's evaluation and checkpoint.

    On a GPU or under XLA the metrics come late, when the next step has begun.
    """
    pending = [action]

    def callback(line):
        if line["step"] == step and pending:
            pending.pop()()

    return callback


def stop_after(step, signal_number=signal.SIGINT):
    return after_step(step, lambda: os.kill(os.getpid(), signal_number))


def crash_in(step):
    """Raises in the middle of that step's forward pass. No evaluation may come just before it."""

    def arm():
        def crash(*_):
            hook.remove()
            raise RuntimeError("the power failed")

        hook = register_module_forward_hook(crash)

    return after_step(step - 1, arm)
