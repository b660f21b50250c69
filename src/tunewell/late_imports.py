"""Puts off imports that take seconds and that most jobs never use.

To load or save any model, transformers imports SciPy's solvers, DTensor, FSDP, torch's compiler
and DeepSpeed. In a process of tunewell's own it gets placeholders for the names below, which import
the real thing when they are used, and its index of models comes from a cache. Every other import
goes its usual way, and a program that calls the API is left alone.
"""

import builtins
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

from tunewell import model_index

# Only these modules are given placeholders.
IMPORTERS = (
    "accelerate.utils.other",
    "huggingface_hub.serialization.",
    "torch._compile",
    "torch.compiler",
    "torch.optim.optimizer",
    "transformers.",
)
LATE_NAMES: dict[str, set[str]] = {
    "deepspeed": {"DeepSpeedEngine"},
    "scipy.optimize": {"linear_sum_assignment"},
    "torch._dynamo": set(),
    "torch._dynamo._trace_wrapped_higher_order_op": {"TransformGetItemToIndex"},
    "torch._dynamo.eval_frame": {"OptimizedModule"},
    "torch.distributed._composable.fsdp": {"fully_shard"},
    "torch.distributed._functional_collectives": {"all_to_all_single_autograd", "wait_tensor"},
    "torch.distributed.fsdp": {
        "CPUOffloadPolicy",
        "FullyShardedDataParallel",
        "MixedPrecisionPolicy",
    },
    "torch.distributed.fsdp.fully_sharded_data_parallel": {"FullyShardedDataParallel"},
    "torch.distributed.tensor": {"DTensor", "Partial", "Replicate", "Shard", "distribute_tensor"},
    "torch.distributed.tensor._utils": {"compute_local_shape_and_global_offset"},
    "torch.distributed.tensor.placement_types": {"Shard", "_StridedShard"},
}
# Libraries reach these as attributes of torch, and count on transformers to have imported them.
ATTRIBUTES = ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor")
# They tell the compiler what to skip, so they do nothing while there is no compiler.
COMPILER_HINTS = {"allow_in_graph", "assume_constant_result", "disable", "graph_break"}
# transformers makes these at once, for a table of its own tensor parallelism, which we never use.
PLACEMENTS = {"Partial", "Replicate", "Shard"}

_import = builtins.__import__


def install() -> None:
    """Call it before transformers is imported."""
    builtins.__import__ = _import_late


def _import_late(
    name: str,
    globals: Mapping[str, Any] | None = None,
    locals: Mapping[str, Any] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> Any:
    names = fromlist or ()
    importer = (globals or {}).get("__name__", "")
    if importer == "transformers" and "define_import_structure" in names:
        utilities: Any = _import(name, globals, locals, names, level)
        utilities.define_import_structure = model_index.cached(utilities.define_import_structure)
        return utilities
    if name not in LATE_NAMES or name in sys.modules or level:
        return _import(name, globals, locals, names, level)
    is_known = set(names) <= LATE_NAMES[name] if names else name in ATTRIBUTES
    if not (is_known and importer.startswith(IMPORTERS)):
        return _import(name, globals, locals, names, level)
    for module in ATTRIBUTES:  # importing the real one replaces the attribute
        parent, _, child = module.rpartition(".")
        vars(import_module(parent)).setdefault(child, _LateModule(module))
    return _LateModule(name) if names else sys.modules["torch"]


class _LateModule:
    """A module that is imported once something is asked of it that has no placeholder."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        def get() -> Any:
            return getattr(import_module(self._module), name)

        if self._module in sys.modules:
            return get()
        if name in LATE_NAMES[self._module]:
            return _Placeholder(self._module, get, is_placement=name in PLACEMENTS)
        if f"{self._module}.{name}" in LATE_NAMES:
            return _LateModule(f"{self._module}.{name}")
        if self._module == "torch._dynamo" and name in COMPILER_HINTS:
            return _leave_unchanged
        return get()


class _Placeholder:
    """Stands for what `get` returns, and calls it only when it must."""

    def __init__(self, module: str, get: Callable[[], Any], is_placement: bool = False) -> None:
        self._module, self._get, self._is_placement = module, get, is_placement

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_placement and self._module not in sys.modules:
            return _Placeholder(self._module, lambda: self._get()(*args, **kwargs))
        return self._get()(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._get(), name)

    def __instancecheck__(self, value: Any) -> bool:
        return self._module in sys.modules and isinstance(value, self._get())

    def __mro_entries__(self, bases: tuple[type, ...]) -> tuple[type]:
        return (self._get(),)

    def __or__(self, other: Any) -> Any:
        return self._get() | other

    def __ror__(self, other: Any) -> Any:
        return other | self._get()


def _leave_unchanged(function: Any = None, *_: Any, **__: Any) -> Any:
    """A decorator that does nothing, with or without arguments."""
    return _leave_unchanged if function is None else function
