"""The batch that is passing through the model, for modules whose signature has no room for it."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import Tensor

from tunewell.models.batch import Batch


class ForwardContext:
    batch: Batch
    # Turns a chunk of logits into its gradient in one kernel, and gives the losses.
    cross_entropy: Callable[..., Tensor] | None = None
    fused = False  # whether attention goes through the compiled kernel

    def __init__(self) -> None:
        self._calls: Counter[str] = Counter()
        self.saw_window = False

    def begin(self, batch: Batch) -> None:
        self.batch, self._calls = batch, Counter()

    def site(self, module: str) -> str:
        """Names one call of a module, since a pass may call it several times."""
        self._calls[module] += 1
        return f"{module}#{self._calls[module]}"

    def recomputation(self) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        """`context_fn` for torch's checkpointing: a layer replays with its first batch."""
        return nullcontext(), self._rewound(self.batch, self._calls.copy())

    @contextmanager
    def _rewound(self, batch: Batch, calls: Counter[str]) -> Iterator[None]:
        now = self.batch, self._calls
        self.batch, self._calls = batch, calls
        try:
            yield
        finally:
            self.batch, self._calls = now
