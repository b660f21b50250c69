"""Gradient caching, for a loss that needs the outputs of a whole step at once.

The micro-batches run without a graph, the loss sees all their outputs, and then each is replayed,
with the same dropout, to carry its part of the gradient back. A micro-batch whose graph fits in
memory keeps it, and needs no replay.
"""

import torch
from torch import Tensor

from tunewell.data.examples import Example, segments_of
from tunewell.engines import Engine
from tunewell.tasks.base import CoupledTask
from tunewell.training import microbatches


def forward_backward(
    engine: Engine,
    task: CoupledTask,
    examples: list[Example],
    key: tuple[int, int],
    loss_weight: float,
) -> Tensor:
    """Accumulate a step's gradients with gradient caching.

    Return the loss times `loss_weight` on the main worker, and 0 on the others. `key` is the seed
    and the step's number, which fix the dropout masks.
    """
    micro_batches = microbatches.split(engine, segments_of(examples))
    keeps_graph = engine.choose_kept_graphs(
        [sum(map(len, each.examples)) for each in micro_batches]
    )
    outputs: list[Tensor] = []
    for micro_batch, keep in zip(micro_batches, keeps_graph, strict=True):
        with torch.set_grad_enabled(keep):
            outputs.append(engine.forward(task.outputs, micro_batch.examples, key, False))

    rows = microbatches.gather_rows(engine, micro_batches, [o.detach().cpu() for o in outputs])
    all_outputs = torch.from_numpy(rows).to(outputs[0].device).requires_grad_()
    loss = task.coupled_loss(all_outputs, examples) * loss_weight
    (output_grads,) = torch.autograd.grad(loss, all_outputs)

    # Kept graphs go first, so that their memory is free for the replays.
    order = sorted(range(len(micro_batches)), key=lambda index: not keeps_graph[index])
    for index in order:
        micro_batch = micro_batches[index]
        output = outputs[index]
        if not keeps_graph[index]:
            output = engine.forward(task.outputs, micro_batch.examples, key, index == order[-1])
        grads = 0.0 if micro_batch.is_filler else output_grads[micro_batch.positions]
        engine.backward((output * grads).sum())
    return loss.detach() if engine.world.is_main else torch.zeros_like(loss)
