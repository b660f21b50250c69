"""Keeps a library from importing an optional package only because that happens to be installed."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def hidden_package(name: str) -> Iterator[None]:
    """Make a package look uninstalled within this context, and restore it afterwards.

    Python defines `None` in `sys.modules` to mean that importing the name fails.
    """
    earlier = {name: sys.modules[name]} if name in sys.modules else {}
    sys.modules[name] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[name]
        sys.modules.update(earlier)
