"""Fine-tune a Hugging Face model from one job file."""

from typing import TYPE_CHECKING, Any

from tunewell._version import VERSION as __version__  # noqa: F401
from tunewell.errors import Failed, GateFailed, Interrupted, Refused

if TYPE_CHECKING:
    from tunewell import cluster
    from tunewell.api import (
        Run,
        audit,
        cancel,
        chat,
        compare,
        doctor,
        eval,
        export,
        import_,
        list,
        load,
        logs,
        merge,
        plan,
        predict,
        push,
        report,
        resume,
        schema,
        serve,
        status,
        sweep,
        train,
        trust,
    )

__all__ = [
    "Failed",
    "GateFailed",
    "Interrupted",
    "Refused",
    "Run",
    "audit",
    "cancel",
    "chat",
    "cluster",
    "compare",
    "doctor",
    "eval",
    "export",
    "import_",
    "list",
    "load",
    "logs",
    "merge",
    "plan",
    "predict",
    "push",
    "report",
    "resume",
    "schema",
    "serve",
    "status",
    "sweep",
    "train",
    "trust",
]


def __getattr__(name: str) -> Any:
    """The verbs load on first use, so that `tunewell --help` answers at once."""
    if name not in __all__:
        raise AttributeError(f"module 'tunewell' has no attribute {name!r}")
    import importlib

    if name == "cluster":
        return importlib.import_module(f"{__name__}.cluster")
    return getattr(importlib.import_module(f"{__name__}.api"), name)


def __dir__() -> "tuple[str, ...]":
    return tuple(__all__)
