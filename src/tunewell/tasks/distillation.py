"""The loss against a teacher's outputs (Hinton et al., 2015), mixed with that against the labels.

It is the KL divergence from the teacher's distribution at a temperature, times the square of that
temperature, so that its gradient keeps its size.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tunewell.job.schema import Job

if TYPE_CHECKING:
    from torch import Tensor

    from tunewell.models.batch import Batch
    from tunewell.models.network import Network

TOP_TOKENS = 64  # of a language model's teacher, at each place; all others count as one
_TINY = 1e-9


def has_teacher(batch: Batch) -> bool:
    return batch.examples[0].teacher is not None


def _teachers(batch: Batch) -> Tensor:
    """[targets, width]."""
    outputs = [example.teacher for example in batch.examples if example.teacher is not None]
    return batch.to_tensor(np.concatenate(outputs), np.float32)


def mix_classes(job: Job, kind: str, label_loss: Tensor, logits: Tensor, batch: Batch) -> Tensor:
    """`logits` has a row for each target, and `kind` is that of the labels."""
    import torch
    import torch.nn.functional as F

    assert job.distill is not None
    temperature, weight, teachers = job.distill.temperature, job.distill.weight, _teachers(batch)
    if kind == "number":
        return (1 - weight) * label_loss + weight * F.mse_loss(logits, teachers, reduction="sum")
    choices = 1
    if kind == "multiple":  # each label is a choice between two classes
        choices = logits.shape[1]
        logits, teachers = (torch.stack([x, torch.zeros_like(x)], -1) for x in (logits, teachers))
    own, theirs = ((x / temperature).log_softmax(-1) for x in (logits, teachers))
    divergence = F.kl_div(own, theirs, reduction="sum", log_target=True) / choices
    return (1 - weight) * label_loss + weight * temperature**2 * divergence


def top_tokens(network: Network, batch: Batch, temperature: float, vocabulary: int) -> Tensor:
    """[examples, most targets, 2 * TOP_TOKENS]: the likeliest tokens' probabilities, and their ids.

    Logits beyond the `vocabulary` only pad a model's table, and are left out.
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
    """A language model's summed loss, against both its next tokens and `top_tokens`."""
    import torch
    import torch.nn.functional as F

    assert job.distill is not None
    temperature, weight = job.distill.temperature, job.distill.weight
    targets, smoothing = batch.tokens[batch.supervised], job.train.label_smoothing or 0.0
    probs, ids = _teachers(batch).chunk(2, 1)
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
