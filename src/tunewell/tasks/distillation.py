"""Knowledge distillation (Hinton et al., 2015): a loss on a teacher's outputs and on the labels.

The teacher's part is the KL divergence from its distribution at a temperature. That is multiplied
by the square of the temperature, so that its gradient keeps its size.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tunewell.job.schema import Job

if TYPE_CHECKING:
    from torch import Tensor

    from tunewell.models.batch import Batch
    from tunewell.models.network import Network

TOP_TOKENS = 64  # This many of a language model teacher's probabilities are kept for each position.
_TINY = 1e-9


def has_teacher(batch: Batch) -> bool:
    """Return whether a batch's examples carry a teacher's outputs."""
    return batch.examples[0].teacher is not None


def _teachers(batch: Batch) -> Tensor:
    """Gather the teacher's outputs for a batch, as [targets, width]."""
    outputs = [example.teacher for example in batch.examples if example.teacher is not None]
    return batch.to_tensor(np.concatenate(outputs), np.float32)


def mix_classes(job: Job, kind: str, label_loss: Tensor, logits: Tensor, batch: Batch) -> Tensor:
    """Mix a classifier's summed `label_loss` with its loss against the teacher.

    `logits` is [targets, classes], and `kind` is the kind of the labels, as in `Targets`.
    """
    import torch
    import torch.nn.functional as F

    assert job.distill is not None
    temperature = job.distill.temperature
    weight = job.distill.weight
    teachers = _teachers(batch)
    if kind == "number":
        return (1 - weight) * label_loss + weight * F.mse_loss(logits, teachers, reduction="sum")
    choices = 1
    if kind == "multiple":  # Each label is a choice between two classes.
        choices = logits.shape[1]
        logits = torch.stack([logits, torch.zeros_like(logits)], -1)
        teachers = torch.stack([teachers, torch.zeros_like(teachers)], -1)
    own = (logits / temperature).log_softmax(-1)
    theirs = (teachers / temperature).log_softmax(-1)
    divergence = F.kl_div(own, theirs, reduction="sum", log_target=True) / choices
    return (1 - weight) * label_loss + weight * temperature**2 * divergence


def top_tokens(network: Network, batch: Batch, temperature: float, vocabulary: int) -> Tensor:
    """Return a teacher's likeliest tokens at each supervised position.

    The result is [examples, most targets, 2 * TOP_TOKENS], with the probabilities first and then
    the token ids. Logits beyond the `vocabulary` only pad a model's table, and are left out.
    """
    import torch

    def keep_best(logits: Tensor, _: slice) -> Tensor:
        probs = (logits[:, :vocabulary] / temperature).softmax(-1)
        best = probs.topk(min(TOP_TOKENS, vocabulary))
        return torch.cat([best.values, best.indices.float()], 1)

    counts = [int(example.num_targets) for example in batch.examples]
    rows = network.token_scores(batch, keep_best).split(counts)
    return torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True)


def mix_tokens(job: Job, network: Network, batch: Batch) -> Tensor:
    """Sum a language model's loss against both the true tokens and the teacher's `top_tokens`."""
    import torch
    import torch.nn.functional as F

    assert job.distill is not None
    temperature = job.distill.temperature
    weight = job.distill.weight
    smoothing = job.train.label_smoothing or 0.0
    targets = batch.tokens[batch.supervised]
    probs, ids = _teachers(batch).chunk(2, 1)  # each [targets, TOP_TOKENS]
    # All the other tokens share one last column.
    teachers = torch.cat([probs, (1 - probs.sum(1, keepdim=True)).clamp(min=0)], 1)

    def mixed_losses(logits: Tensor, rows: slice) -> Tensor:
        label_losses = F.cross_entropy(
            logits, targets[rows], reduction="none", label_smoothing=smoothing
        )
        own = (logits / temperature).log_softmax(-1).gather(1, ids[rows].long())
        rest = (1 - own.exp().sum(1, keepdim=True)).clamp(min=_TINY).log()
        divergences = F.kl_div(torch.cat([own, rest], 1), teachers[rows], reduction="none").sum(1)
        return (1 - weight) * label_losses + weight * temperature**2 * divergences

    return network.token_scores(batch, mixed_losses, summed=True)
