"""The state of the current forward pass, for modules whose signature has no room for it."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import Tensor

from tunewell.models.batch import Batch


class ForwardContext:
    """Shares the current batch and the choice of kernels with the modules of a network."""

    batch: Batch
    # An optional fused kernel that returns the loss and overwrites the logits with their gradient.
    cross_entropy: Callable[..., Tensor] | None = None
    fused = False  # whether attention goes through the compiled CPU kernel

    def __init__(self) -> None:
        self._calls: Counter[str] = Counter()  # how often each module has run in this forward pass
        self.saw_window = False  # whether the model has told attention of a sliding window

    def begin(self, batch: Batch) -> None:
        """Start a forward pass over `batch`, and reset the count of each module's calls."""
        self.batch = batch
        self._calls = Counter()

    def call_site(self, module_name: str) -> str:
        """Count a call of a module, and return a name such as `dropout#2` for that call."""
        self._calls[module_name] += 1
        return f"{module_name}#{self._calls[module_name]}"

    def recomputation(self) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        """Return the two contexts that torch's gradient checkpointing wants from a `context_fn`.

        A layer that is recomputed sees the batch and the call counts that it saw the first time,
        and so draws the same dropout masks.
        """
        return nullcontext(), self._rewind(self.batch, self._calls.copy())

    @contextmanager
    def _rewind(self, batch: Batch, calls: Counter[str]) -> Iterator[None]:
        """Restore an earlier batch and its call counts for the duration of the block."""
        current_batch = self.batch
        current_calls = self._calls
        self.batch = batch
        self._calls = calls
        try:
            yield
        finally:
            self.batch = current_batch
            self._calls = current_calls
