"""`torch.cuda` for the simulated device."""

import functools
import os
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch

from simcuda import device


@functools.cache
def _start_driver():
    """Like CUDA, it reads CUDA_VISIBLE_DEVICES once, when it is first asked for a GPU."""
    present = [str(index) for index in range(device.count.value)]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(present)).split(",")
    device.count.value = len(set(visible) & set(present))


def _count():
    _start_driver()
    return device.count.value


def _index(which=None):
    if isinstance(which, str | torch.device):
        which = torch.device(which).index
    return device.library.get_device() if which is None or which < 0 else which


def _select(which):
    if _index(which) >= _count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    device.library.select_device(_index(which))


@contextmanager
def _selected(which):
    previous = _index()
    _select(which)
    try:
        yield
    finally:
        _select(previous)


def _synchronize(*_):
    if device.syncs_raise.value:
        raise RuntimeError("called a synchronizing CUDA operation: synchronize")


def _nothing(*_, **__):
    pass


class Event:
    __init__ = record = wait = synchronize = _nothing

    def query(self):
        return True

    def elapsed_time(self, other):
        return 1.0


class Stream(nullcontext):
    """All are the same one."""

    cuda_stream = 0
    wait_stream = wait_event = _nothing
    synchronize = _synchronize

    def __init__(self, *_, **__):
        super().__init__()
        self.device = torch.device("cuda", _index())

    def record_event(self, event=None):
        return event or Event()

    def query(self):
        return True

    def is_capturing(self):
        return False

    def __eq__(self, other):
        return isinstance(other, Stream)

    def __hash__(self):
        return 0


def _properties(*_):
    return SimpleNamespace(
        name=f"simulated {device.NAME}",
        major=device.CAPABILITY[0],
        minor=device.CAPABILITY[1],
        total_memory=device.MEMORY,
        multi_processor_count=4,  # few, since the interpreter runs a program for each
        clock_rate=1_980_000,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
    )


def _held(*_):
    return device.library.get_memory_held()


def _set(variable, value):
    variable.value = int(value)


FUNCTIONS = {
    "is_available": lambda: _count() > 0,
    "is_initialized": lambda: _start_driver.cache_info().currsize > 0 and _count() > 0,
    "init": _start_driver,
    "_lazy_init": _start_driver,
    "device_count": _count,
    "current_device": _index,
    "set_device": _select,
    "device": _selected,
    "get_device_properties": _properties,
    "get_device_name": lambda *_: _properties().name,
    "get_device_capability": lambda *_: device.CAPABILITY,
    "is_bf16_supported": lambda including_emulation=True: (
        including_emulation or device.CAPABILITY[0] >= 8
    ),
    "mem_get_info": lambda *_: (device.MEMORY - _held(), device.MEMORY),
    "memory_allocated": _held,
    "memory_reserved": _held,
    "max_memory_allocated": lambda *_: device.memory_peak.value,
    "max_memory_reserved": lambda *_: device.memory_peak.value,
    "memory_stats": lambda *_: {},
    "reset_peak_memory_stats": lambda *_: _set(device.memory_peak, _held()),
    "set_per_process_memory_fraction": lambda share, *_: _set(
        device.memory_limit, share * device.MEMORY
    ),
    "empty_cache": _nothing,
    # The CPU's generator draws for the device too.
    "manual_seed": _nothing,
    "manual_seed_all": _nothing,
    "get_rng_state": lambda *_: torch.get_rng_state(),
    "set_rng_state": lambda state, *_: torch.set_rng_state(state),
    "synchronize": _synchronize,
    "set_sync_debug_mode": lambda mode: _set(device.syncs_raise, mode in ("error", 2)),
    "current_stream": Stream,
    "default_stream": Stream,
    "stream": lambda _: nullcontext(),
    "is_current_stream_capturing": lambda: False,
}


def _distinct(function):
    """Dynamo, as it is imported, wants each of torch's names to be another object."""
    return lambda *arguments, **options: function(*arguments, **options)


def install():
    vars(torch.cuda).update({name: _distinct(function) for name, function in FUNCTIONS.items()})
    vars(torch.cuda).update(Event=Event, Stream=Stream, _initialized=True)
    torch.cuda.nvtx.range_push = _distinct(_nothing)
    torch.cuda.nvtx.range_pop = _distinct(_nothing)
    torch.Tensor.record_stream = _distinct(_nothing)
    torch.accelerator.current_stream = _distinct(Stream)
