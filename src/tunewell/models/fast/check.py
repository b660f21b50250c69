"""The self-check: a fast path runs only if it gives the plain model's loss and gradients."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunewell.data.examples import Example
from tunewell.errors import first_line, is_out_of_memory
from tunewell.models import blocks, fast, freezing
from tunewell.models.batch import Batch
from tunewell.models.fast import packing
from tunewell.models.network import Network, Objective

EXAMPLES = 3
LENGTH = 40
SLOW_TO_CHECK = 2 * 10**7  # weights in the layers, beyond which a CPU keeps its user waiting
LOSS_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 5e-4  # a share of the global norm: above rounding, far below a leak


@dataclass(frozen=True)
class CheckResult:
    """The fast paths that passed the self-check, and why the others failed it."""

    paths: list[str]
    rejected: dict[str, str]  # why a path that applies to the model does not run

    def __str__(self) -> str:
        paths = ", ".join(self.paths)
        reasons = self._reasons()
        if "packing" in self.paths:
            return f"Fast path, checked against the plain model: {paths}.{reasons}"
        if "packing" not in self.rejected:
            reasons += " This model's attention can't be packed."
        others = f", with {paths}" if paths else ""
        return f"Plain fallback (sorted, minimal padding){others}.{reasons}"

    def _reasons(self) -> str:
        return "".join(f" Without {name}: {why}." for name, why in self.rejected.items())

    def for_images(self) -> str:
        """Describe the result for a job with images, whose rows are never packed."""
        reasons = self._reasons()
        if not self.paths:
            return f"The plain model runs.{reasons}"
        return f"Checked against the plain model: {', '.join(self.paths)}.{reasons}"


@dataclass(frozen=True)
class _Outcome:
    """The loss and the gradients of one forward and backward pass."""

    loss: float
    grads: list[Tensor]


def shorten(examples: list[Example]) -> list[Example]:
    """Return a few shortened examples on which to compare fast paths with the plain model.

    Their lengths differ, so that the plain model has to pad. Of a conversation with images, only
    what follows the images is kept.
    """
    shortened = []
    for index in range(EXAMPLES):
        example = examples[index % len(examples)]
        if example.is_media_only:
            shortened.append(example)
            continue
        if example.media:
            example = example.select(slice(example.media[-1].end, None))
        kept = []
        start = 0
        for segment in example.segments():
            kept.append(start + _positions_to_keep(segment, fewer=index))
            start += len(segment)
        sizes = tuple(map(len, kept)) if example.sizes else ()
        shortened.append(replace(example.select(np.concatenate(kept)), sizes=sizes))
    return shortened


def _positions_to_keep(segment: Example, fewer: int) -> np.ndarray:
    """Return the indices of a sequence's first token and of a run of tokens near its end.

    There are at most `LENGTH` of them, less `fewer`, so that the examples differ in length.
    """
    length = max(min(len(segment), LENGTH) - fewer, min(len(segment), 2))
    end = len(segment)
    if "loss_mask" in segment.fields:  # a language model's stretch ends on a supervised token
        end = int(np.flatnonzero(segment.fields["loss_mask"])[-1]) + 1
    # Encoders pool the first token, and some the last, so both stay.
    return np.unique([0, *range(max(0, end - length + 1), end)])


def select(network: Network, objective: Objective, batch: Batch) -> CheckResult:
    """Install each fast path that reproduces the plain model's loss and gradients on `batch`.

    The network must be unsharded and in fp32. The result names the paths kept and rejected.
    """
    stacks = [m for m in network.core.modules() if isinstance(m, torch.nn.ModuleList)]
    weights = [sum(weight.numel() for weight in stack.parameters()) for stack in stacks]
    if network.on_cpu and max(weights, default=0) > SLOW_TO_CHECK:
        # If the first layers raise any doubt, or can't run alone, all are checked.
        with suppress(Exception):
            with _first_layers(network, stacks[weights.index(max(weights))]):
                verdict = _select(network, objective, batch)
            if not verdict.rejected:
                return CheckResult(fast.use(network, verdict.paths), {})
    return _select(network, objective, batch)


@contextmanager
def _first_layers(network: Network, stack: torch.nn.ModuleList) -> Iterator[None]:
    """Remove the layers beyond the first of each kind and the first that trains, for the block."""
    layer_types = getattr(network.core.config.get_text_config(), "layer_types", None) or []
    structures = [[type(module) for module in layer.modules()] for layer in stack]
    firsts = [kinds.index(kind) for kinds in (layer_types, structures) for kind in kinds]
    firsts += [index for index, layer in enumerate(stack) if freezing.is_trained(layer)][:1]
    depth = max(2, max(firsts) + 1)
    later_layers = list(stack)[depth:]
    del stack[depth:]
    try:
        yield
    finally:
        stack.extend(later_layers)


def _select(network: Network, objective: Objective, batch: Batch) -> CheckResult:
    """Compare the fast paths with the plain model on one batch, and install those that agree."""
    with _comparable(network):
        fast.use(network, [])
        expected = _outcome(network, objective, batch)

        def fault(names: list[str]) -> str | None:
            try:
                fast.use(network, names)
                outcome = _outcome(network, objective, batch)
            except Exception as error:
                return _fault_of(error)
            if network.packed and packing.window_was_lost(network):
                return "the model keeps its sliding window in the mask"
            return _difference(outcome, expected)

        # All at once, and only if that fails one by one.
        paths = fast.use(network, fast.PATHS)
        rejected = {}
        if paths and fault(paths):
            candidates = paths
            paths = []
            for name in candidates:
                why = fault([*paths, name])
                if why:
                    rejected[name] = why
                else:
                    paths.append(name)
    return CheckResult(fast.use(network, paths), rejected)


def select_layout(network: Network, objective: Objective, batch: Batch) -> tuple[CheckResult, str]:
    """Check for XLA whether examples may share a row, and find the pooling that the model uses."""
    why = "the model's attention can't be packed"
    with _comparable(network):
        fast.use(network, [])
        expected = _outcome(network, objective, batch)
        for pooling in network.head.poolings or ["first"]:
            layout = blocks.BlockShape(2, sum(batch.lengths) + 3, EXAMPLES + 1, pooling)
            packed: Any = blocks.Blocks(batch.examples, layout, room=len(batch.examples))
            try:
                if not blocks.install(network, packed=True):
                    break
                fault = _difference(_outcome(network, objective, packed), expected)
            except Exception as error:
                fault = _fault_of(error)
            if not fault and packing.window_was_lost(network):
                fault = "the model keeps its sliding window in the mask"
            if not fault:
                return CheckResult(["packing"], {}), pooling
            why = fault
    return CheckResult([], {"packing": why}), "first"


def _fault_of(error: Exception) -> str:
    """Describe an error as the reason why a fast path fails, but re-raise a lack of memory."""
    if is_out_of_memory(error):
        raise error
    return f"the model raised {type(error).__name__} ({first_line(error)})"


@contextmanager
def _comparable(network: Network) -> Iterator[None]:
    """Make the network fit for comparing gradients, for the length of the block.

    Dropout is off, and no `lora_B` is zero, where it would hide the whole branch. A model that only
    predicts is given gradients for its norms and biases, since a leak between examples shows far
    more in gradients than in the loss.
    """
    weights = list(network.parameters())
    probed = [p for p in weights if p.ndim == 1 and p.is_floating_point()]
    if any(weight.requires_grad for weight in weights):
        probed = []
    for weight in probed:
        weight.requires_grad_(True)
    zeros = [p for name, p in network.named_parameters() if ".lora_B." in name and not p.any()]
    generator = torch.Generator().manual_seed(0)
    training = network.training
    for weight in zeros:
        weight.data.copy_(torch.randn(weight.shape, generator=generator) * 0.01)
    network.eval()
    try:
        yield
    finally:
        network.train(training)
        for weight in probed:
            weight.requires_grad_(False)
        for weight in zeros:
            weight.data.zero_()


def _outcome(network: Network, objective: Objective, batch: Batch) -> _Outcome:
    """Compute the objective on a batch, with its gradients."""
    with torch.enable_grad():
        loss = network(objective, batch)
    trained = [p for p in network.parameters() if p.requires_grad]
    grads = torch.autograd.grad(loss, trained, materialize_grads=True) if trained else ()
    return _Outcome(loss.item(), list(grads))


def _difference(got: _Outcome, expected: _Outcome) -> str | None:
    """Describe how two outcomes differ beyond the tolerances, or return None if they agree."""
    # `not <=`, so that NaN fails.
    if not abs(got.loss - expected.loss) <= LOSS_TOLERANCE * max(1.0, abs(expected.loss)):
        return f"its loss was {got.loss:.6g} against {expected.loss:.6g}"
    pairs = zip(got.grads, expected.grads, strict=True)
    error = math.hypot(*(float(a.dist(b)) for a, b in pairs))
    norm = math.hypot(*(float(grad.norm()) for grad in expected.grads))
    # The floor is for a model that already fits the examples, whose gradient is mostly rounding.
    if not error <= GRADIENT_TOLERANCE * max(norm, 0.01):
        return f"its gradients were off by {error / max(norm, 1e-30):.2g} of their norm"
    return None
