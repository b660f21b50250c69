"""Keeps transformers, DeepSpeed and PEFT from talking, and from fetching code."""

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

# Where DeepSpeed is installed, saving any model imports it, and it greets on standard output.
getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= ERROR)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """transformers reports every new head as a problem, and draws bars of its own."""
    logging = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def import_peft() -> Any:
    """PEFT. It imports bitsandbytes, which on some CPUs would fetch and run code from the Hub,
    and would take seconds to load torch's compiler for functions that few jobs call."""
    if "bitsandbytes" not in sys.modules and find_spec("bitsandbytes"):
        kernels = sys.modules.get("kernels")
        getLogger("bitsandbytes.backends.cpu.ops").setLevel(ERROR)
        sys.modules["kernels"] = None  # type: ignore[assignment]
        eager, torch.compile = torch.compile, partial(_compiled_when_called, torch.compile)
        try:
            import_module("bitsandbytes")
        finally:
            torch.compile = eager
            del sys.modules["kernels"]
            if kernels:
                sys.modules["kernels"] = kernels
    return import_module("peft")


def _compiled_when_called(compiler: Any, function: Any = None, **options: Any) -> Any:
    if function is None:
        return partial(_compiled_when_called, compiler, **options)
    compiled = cache(lambda: compiler(function, **options))
    return wraps(function)(lambda *arguments, **named: compiled()(*arguments, **named))
