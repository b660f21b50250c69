"""Shows output under a notebook's cell that can be updated in place, without widgets."""

import sys
import warnings
from typing import Any

# tqdm asks for widgets as transformers imports it, though a run draws none of its bars.
warnings.filterwarnings("ignore", "IProgress not found")


def is_here() -> bool:
    """Return whether this process is a notebook's kernel."""
    if "IPython" not in sys.modules:
        return False
    shell = sys.modules["IPython"].get_ipython()
    return getattr(shell, "kernel", None) is not None


class Output:
    """One output of the running cell. Each `show` replaces it."""

    def __init__(self) -> None:
        from IPython.display import display

        self._handle: Any = display({"text/plain": ""}, raw=True, display_id=True)

    def show(self, html: str, text: str) -> None:
        self._handle.update({"text/html": html, "text/plain": text}, raw=True)
