"""A place under a notebook's cell that is drawn again and again. It needs no widgets."""

import sys
import warnings
from typing import Any

# tqdm asks for widgets as transformers imports it, though a run draws none of its bars.
warnings.filterwarnings("ignore", "IProgress not found")


def is_here() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None) is not None


class Output:
    def __init__(self) -> None:
        from IPython.display import display

        self._handle: Any = display({"text/plain": ""}, raw=True, display_id=True)

    def show(self, html: str, text: str) -> None:
        self._handle.update({"text/html": html, "text/plain": text}, raw=True)
