"""Keeps transformers, DeepSpeed and PEFT from printing, and from fetching code."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from importlib import import_module
from importlib.util import find_spec
from logging import ERROR, getLogger
from typing import Any

import torch
import transformers

from tunewell.errors import require_extra

# Where DeepSpeed is installed, saving any model imports it, and it prints to standard output.
getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= ERROR)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Silences transformers, which warns of every new head and draws progress bars of its own."""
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
    """Imports and returns PEFT. Use this, since PEFT would import bitsandbytes unguarded."""
    if "bitsandbytes" not in sys.modules and find_spec("bitsandbytes"):
        _import_bitsandbytes()
    return import_module("peft")


def import_bitsandbytes(user: str) -> Any:
    """Imports and returns bitsandbytes. If it is missing, refuses with `user` as what needs it."""
    require_extra("qlora", user, "bitsandbytes")
    if "bitsandbytes" not in sys.modules:
        _import_bitsandbytes()
    return import_module("bitsandbytes")


def _import_bitsandbytes() -> None:
    """Imports it without two side effects.

    On some CPUs it would fetch and run code from the Hub, through the `kernels` package. And it
    would take seconds to load torch's compiler, for functions that few jobs call.
    """
    getLogger("bitsandbytes.backends.cpu.ops").setLevel(ERROR)
    kernels, torch_compile = sys.modules.get("kernels"), torch.compile
    sys.modules["kernels"] = None  # type: ignore[assignment]  # so that importing it fails
    torch.compile = partial(_compile_on_first_call, torch_compile)
    try:
        import_module("bitsandbytes")
    finally:
        torch.compile = torch_compile
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels


def _compile_on_first_call(torch_compile: Any, function: Any = None, **options: Any) -> Any:
    if function is None:  # used as @torch.compile(...)
        return partial(_compile_on_first_call, torch_compile, **options)

    @cache
    def get_compiled() -> Any:
        return torch_compile(function, **options)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return get_compiled()(*args, **kwargs)

    return call
