"""Runs a set of examples through an engine: for its gradients, or for a row of outputs each."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tunewell.console import Bar
from tunewell.data.examples import Example, Examples, segments_of
from tunewell.engines import Engine
from tunewell.models.network import Objective
from tunewell.tasks.base import Coupled, Evaluation, Task


def gradients(
    engine: Engine, task: Task, examples: list[Example], share: float, key: tuple[int, int]
) -> Tensor | float:
    """Adds up those of `share` times the summed loss. Returns this worker's part of that loss."""
    if isinstance(task, Coupled):
        return _coupled_gradients(engine, task, examples, share, key) * engine.world.is_main
    passes, total = _passes(engine, examples), engine.scalar(0.0)
    for number, (part, batch) in enumerate(passes, 1):
        loss = engine.forward(task.loss, batch, key, number == len(passes))
        loss = loss * engine.scalar(share if len(part) else 0.0)
        total = total + loss.detach()
        engine.backward(loss)
    return total


def _passes(engine: Engine, examples: list[Example]) -> list[tuple[np.ndarray, list[Example]]]:
    """Each of this worker's passes: its positions, and its examples or else a filler."""
    lengths = np.array([len(example) for example in examples])
    filler = [examples[lengths.argmin()]]
    return [(part, [examples[i] for i in part] or filler) for part in engine.passes(lengths)]


def _coupled_gradients(
    engine: Engine, task: Coupled, examples: list[Example], share: float, key: tuple[int, int]
) -> Tensor:
    """Gradient caching: the loss sees all outputs, then each pass replays with the same dropout."""
    passes = _passes(engine, segments_of(examples))
    kept = engine.kept([sum(map(len, batch)) for _, batch in passes])
    outputs: list[Tensor] = []
    for (_, batch), keep in zip(passes, kept, strict=True):
        with torch.set_grad_enabled(keep):
            outputs.append(engine.forward(task.outputs, batch, key, False))
    rows = _in_order(engine, [part for part, _ in passes], [o.detach().cpu() for o in outputs])
    every = torch.from_numpy(rows).to(outputs[0].device).requires_grad_()
    loss = task.coupled_loss(every, examples) * share
    (grads,) = torch.autograd.grad(loss, every)
    # Kept graphs go first, so that their memory is free for the replays.
    order = sorted(range(len(passes)), key=lambda index: not kept[index])
    for index in order:
        part, batch = passes[index]
        last = index == order[-1]
        output = outputs[index] if kept[index] else engine.forward(task.outputs, batch, key, last)
        engine.backward((output * (grads[part] if len(part) else 0.0)).sum())
    return loss.detach()


def _in_order(engine: Engine, parts: list[np.ndarray], results: list[Tensor]) -> np.ndarray:
    """All workers' rows, each once, without the fillers'."""
    own = [(part, rows.numpy()) for part, rows in zip(parts, results, strict=True) if len(part)]
    places, rows = zip(*(p for worker in engine.world.gather(own) for p in worker), strict=True)
    return np.concatenate(rows)[np.argsort(np.concatenate(places))]


def predict_batches(
    engine: Engine, work: Objective, examples: list[Example], title: str | None = "Evaluating"
) -> np.ndarray:
    """A row of `work` for each example, shared out among the workers."""
    passes, results = _passes(engine, examples), []
    with Bar(title, len(passes)) if title else nullcontext() as bar:
        for done, (_, batch) in enumerate(passes, 1):
            results.append(engine.infer(work, batch).cpu())
            if bar:
                bar.show(done, f"{done / len(passes):.0%}")
    return _in_order(engine, [part for part, _ in passes], results)


def evaluate(engine: Engine, task: Task, examples: Examples) -> Evaluation:
    return task.evaluate(partial(predict_batches, engine), examples)
