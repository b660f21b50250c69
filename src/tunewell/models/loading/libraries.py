"""Keeps transformers, DeepSpeed and PEFT from printing, and from fetching code."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from logging import ERROR, getLogger
from typing import Any

import transformers

from tunewell.errors import require_extra
from tunewell.models.loading.hidden_packages import hidden_package

# DeepSpeed's logger prints to standard output, which is kept for a command's results.
getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= ERROR)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Silence transformers, which warns of every new head and draws progress bars of its own."""
    logging = transformers.utils.logging
    level = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_progress_bars:
            logging.enable_progress_bar()


def import_peft() -> Any:
    """Import and return PEFT. A plain import would load bitsandbytes without our guard."""
    if "bitsandbytes" not in sys.modules and find_spec("bitsandbytes"):
        _import_bitsandbytes()
    return import_module("peft")


def import_bitsandbytes(user: str) -> Any:
    """Import and return bitsandbytes, or refuse the job if it is not installed.

    `user` names the feature that needs it, for the message.
    """
    require_extra("qlora", user, "bitsandbytes")
    if "bitsandbytes" not in sys.modules:
        _import_bitsandbytes()
    return import_module("bitsandbytes")


def _import_bitsandbytes() -> None:
    """Import bitsandbytes without letting it fetch and run code from the Hub.

    On some CPUs it would do so through the `kernels` package, if that is installed.
    """
    getLogger("bitsandbytes.backends.cpu.ops").setLevel(ERROR)
    with hidden_package("kernels"):
        import_module("bitsandbytes")
