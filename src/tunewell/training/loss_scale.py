"""Dynamic loss scaling, which keeps small fp16 gradients from rounding to zero."""

import math

from tunewell.runs.checkpoints import State
from tunewell.training.step_log import StepResult

STEPS_TO_DOUBLE = 1000
MAX_SCALE = 2.0**24


class LossScaler:
    """Adjusts the factor by which the loss is multiplied in fp16 training.

    Unlike with torch's GradScaler, a step that overflows is repeated, not skipped, so no example is
    lost. The scale is kept in `state`, and so in checkpoints.
    """

    def __init__(self, state: State, enabled: bool) -> None:
        self._state = state
        self._enabled = enabled

    @property
    def scale(self) -> float:
        return self._state.loss_scale if self._enabled else 1.0

    def start_step(self, step: int) -> None:
        """Double the scale every `STEPS_TO_DOUBLE` steps, up to `MAX_SCALE`."""
        if self._enabled and step % STEPS_TO_DOUBLE == 0:
            self._state.loss_scale = min(2 * self._state.loss_scale, MAX_SCALE)

    def back_off_if_overflowed(self, result: StepResult) -> bool:
        """Halve the scale if it made the gradients overflow, and return whether it did.

        The optimizer has left the weights alone in that case. This waits for the device to finish
        the step.
        """
        if self.scale <= 1:
            return False
        overflowed = math.isfinite(result.loss) and not math.isfinite(result.grad_norm)
        if overflowed:
            self._state.loss_scale /= 2
        return overflowed
