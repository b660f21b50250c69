"""The self-check: a fast path runs only if it gives the plain model's loss and gradients."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunewell.data.examples import Example
from tunewell.errors import first_line, is_out_of_memory
from tunewell.job.schema import WRITING
from tunewell.models import blocks, fast
from tunewell.models.batch import Batch
from tunewell.models.fast import packing
from tunewell.models.network import Network, Objective

EXAMPLES = 3
LENGTH = 40
SLOW_TO_CHECK = 10**8  # weights in the layers, beyond which a CPU would take seconds
LOSS_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 5e-4  # of the global norm; rounding stays well below, and a leak far above


@dataclass(frozen=True)
class Verdict:
    paths: list[str]
    rejected: dict[str, str]  # why a path that applies to the model does not run

    def __str__(self) -> str:
        reasons = "".join(f" Without {name}: {why}." for name, why in self.rejected.items())
        if "packing" in self.paths:
            return f"Fast path, checked against the plain model: {', '.join(self.paths)}.{reasons}"
        rest = f", with {', '.join(self.paths)}" if self.paths else ""
        reasons += "" if "packing" in self.rejected else " This model's attention can't be packed."
        return f"Plain fallback (sorted, minimal padding){rest}.{reasons}"


def shortened(examples: list[Example], task: str) -> list[Example]:
    """Real examples, cut short and to different lengths so that the plain model has to pad."""
    short = []
    for index in range(EXAMPLES):
        example = examples[index % len(examples)]
        parts = [_shortened(segment, index, task) for segment in example.segments()]
        tokens, marks = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        sizes = tuple(len(part[0]) for part in parts) if example.sizes else ()
        short.append(replace(example, tokens=tokens, marks=marks, sizes=sizes))
    return short


def _shortened(segment: Example, less: int, task: str) -> tuple[np.ndarray, np.ndarray]:
    length = max(min(len(segment), LENGTH) - less, min(len(segment), 2))
    # A language model's stretch ends on a supervised token.
    end = int(np.flatnonzero(segment.marks)[-1]) + 1 if task in WRITING else len(segment)
    # Encoders pool the first token, and some the last, so both stay.
    places = np.unique([0, *range(max(0, end - length + 1), end)])
    return segment.tokens[places], segment.marks[places]


def select(network: Network, objective: Objective, batch: Batch, *, gradients: bool) -> Verdict:
    """Installs every path that passes. The network is in fp32 and not yet sharded."""
    stacks = [m for m in network.core.modules() if isinstance(m, torch.nn.ModuleList)]
    weights = [sum(weight.numel() for weight in stack.parameters()) for stack in stacks]
    if network.on_cpu and max(weights, default=0) > SLOW_TO_CHECK:
        # If the first layers raise any doubt, or can't run alone, all are checked.
        with suppress(Exception):
            with _first_layers(network, stacks[weights.index(max(weights))]):
                verdict = _select(network, objective, batch, gradients)
            if not verdict.rejected:
                return Verdict(fast.use(network, verdict.paths), {})
    return _select(network, objective, batch, gradients)


@contextmanager
def _first_layers(network: Network, stack: torch.nn.ModuleList) -> Iterator[None]:
    """Sets aside the layers beyond the first of each kind."""
    named = getattr(network.core.config.get_text_config(), "layer_types", None) or []
    kinds = [[*map(type, layer.modules())] for layer in stack]
    depth = max(2, *(each.index(kind) + 1 for each in (named, kinds) for kind in each))
    rest = list(stack)[depth:]
    del stack[depth:]
    try:
        yield
    finally:
        stack.extend(rest)


def _select(network: Network, objective: Objective, batch: Batch, gradients: bool) -> Verdict:
    with _comparable(network):
        fast.use(network, [])
        expected = _outcome(network, objective, batch, gradients)

        def fault(names: list[str]) -> str | None:
            try:
                fast.use(network, names)
                outcome = _outcome(network, objective, batch, gradients)
            except Exception as error:
                return _fault_of(error)
            if network.packed and packing.window_was_lost(network):
                return "the model keeps its sliding window in the mask"
            return _difference(outcome, expected)

        paths, rejected = fast.use(network, fast.PATHS), {}
        if paths and fault(paths):
            candidates, paths = paths, []
            for name in candidates:
                if why := fault([*paths, name]):
                    rejected[name] = why
                else:
                    paths.append(name)
    return Verdict(fast.use(network, paths), rejected)


def select_layout(network: Network, objective: Objective, batch: Batch) -> tuple[Verdict, str]:
    """For blocks: whether examples may share a row, and how a head then reads each."""
    why = "the model's attention can't be packed"
    with _comparable(network):
        fast.use(network, [])
        expected = _outcome(network, objective, batch, True)
        for pooling in blocks.POOLINGS[: 3 if network.task == "classify" else 1]:
            layout = blocks.Layout(2, sum(batch.lengths) + 3, EXAMPLES + 1, pooling)
            packed: Any = blocks.Blocks(batch.examples, layout, room=len(batch.examples))
            try:
                if not blocks.install(network, packed=True):
                    break
                fault = _difference(_outcome(network, objective, packed, True), expected)
            except Exception as error:
                fault = _fault_of(error)
            if not fault and packing.window_was_lost(network):
                fault = "the model keeps its sliding window in the mask"
            if not fault:
                return Verdict(["packing"], {}), pooling
            why = fault
    return Verdict([], {"packing": why}), "first"


def _fault_of(error: Exception) -> str:
    """The model's code met a layout that it doesn't expect. A lack of memory is no path's fault."""
    if is_out_of_memory(error):
        raise error
    return f"the model raised {type(error).__name__} ({first_line(error)})"


@contextmanager
def _comparable(network: Network) -> Iterator[None]:
    """Dropout off, and no `lora_B` at zero, where it would hide the whole branch."""
    zeros = [p for name, p in network.named_parameters() if ".lora_B." in name and not p.any()]
    generator, training = torch.Generator().manual_seed(0), network.training
    for weight in zeros:
        weight.data.copy_(torch.randn(weight.shape, generator=generator) * 0.01)
    network.eval()
    try:
        yield
    finally:
        network.train(training)
        for weight in zeros:
            weight.data.zero_()


def _outcome(
    network: Network, objective: Objective, batch: Batch, gradients: bool
) -> tuple[float, list[Tensor]]:
    with torch.set_grad_enabled(gradients):
        loss = network(objective, batch)
    trained = [p for p in network.parameters() if p.requires_grad]
    grads = torch.autograd.grad(loss, trained, materialize_grads=True) if gradients else ()
    return loss.item(), list(grads)


def _difference(
    got: tuple[float, list[Tensor]], expected: tuple[float, list[Tensor]]
) -> str | None:
    if not abs(got[0] - expected[0]) <= LOSS_TOLERANCE * max(1.0, abs(expected[0])):
        return f"its loss was {got[0]:.6g} against {expected[0]:.6g}"
    norm = sum(float(g.norm()) ** 2 for g in expected[1]) ** 0.5
    error = sum(float(a.dist(b)) ** 2 for a, b in zip(got[1], expected[1], strict=True)) ** 0.5
    # The floor is for a model that already fits the examples, whose gradient is mostly rounding.
    if not error <= GRADIENT_TOLERANCE * max(norm, 0.01):
        return f"its gradients were off by {error / max(norm, 1e-30):.2g} of their norm"
    return None
