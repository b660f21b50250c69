"""The losses of an embedding model: in-batch negatives for pairs, and CoSENT for scored pairs."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tunewell.data.examples import Example

if TYPE_CHECKING:
    from torch import Tensor

SCALE = 20.0  # Cosines are multiplied by this, as in sentence-transformers.


def contrastive(vectors: Tensor, examples: list[Example]) -> Tensor:
    """Return the summed cross-entropy of each anchor's positive among all passages of the step.

    `vectors` is [segments, width], and has a unit vector for each of the examples' texts.
    """
    import torch
    import torch.nn.functional as F

    device = vectors.device
    is_anchor = np.concatenate([np.arange(len(example.sizes)) == 0 for example in examples])
    starts = np.flatnonzero(is_anchor)
    with torch.autocast(device.type, enabled=False):
        anchors = vectors[torch.from_numpy(starts).to(device)]
        candidates = vectors[torch.from_numpy(np.flatnonzero(~is_anchor)).to(device)]
        logits = SCALE * anchors @ candidates.T  # [anchors, candidates]
    own = starts - np.arange(len(examples))  # each positive's index among the candidates
    positives = torch.from_numpy(own).to(device)
    ignored = torch.from_numpy(_false_negatives(examples, own)).to(device)
    return F.cross_entropy(logits.masked_fill(ignored, -torch.inf), positives, reduction="sum")


def cosent(vectors: Tensor, examples: list[Example]) -> Tensor:
    """Return the CoSENT loss, by which a pair with a higher score should have a higher cosine.

    `vectors` is [2 * examples, width]. The scores may be on any scale. The loss is multiplied by
    the number of examples, since the trainer divides by that.
    """
    import torch

    with torch.autocast(vectors.device.type, enabled=False):
        scores = torch.tensor([float(example.label) for example in examples], device=vectors.device)
        pairs = vectors.unflatten(0, (-1, 2))  # [examples, 2, width]
        cosines = SCALE * (pairs[:, 0] * pairs[:, 1]).sum(-1)
        # For every two pairs, by how much the one with the lower score has the higher cosine.
        wrong_way = (cosines[:, None] - cosines)[scores[:, None] < scores]
        return torch.cat([cosines.new_zeros(1), wrong_way]).logsumexp(0) * len(examples)


def has_negative(examples: list[Example]) -> bool:
    """Return whether any anchor of a step has a candidate to be pushed away from."""
    sizes = np.array([len(example.hashes) - 1 for example in examples])
    own = np.cumsum(sizes) - sizes
    return bool((~_false_negatives(examples, own)).sum() > len(examples))


def _false_negatives(examples: list[Example], own: np.ndarray) -> np.ndarray:
    """Mark the candidates that must not count as negatives, as [anchors, candidates].

    These are the anchor's own text, and the positives of every example with the same anchor. `own`
    has the index of each anchor's positive among the candidates.
    """
    anchors = np.array([example.hashes[0] for example in examples], np.uint64)
    candidates = np.array([text for example in examples for text in example.hashes[1:]], np.uint64)
    positives = candidates[own]
    is_false = anchors[:, None] == candidates
    is_positive = positives[:, None] == candidates
    for anchor in np.unique(anchors):
        copies = anchors == anchor
        is_false[copies] |= is_positive[copies].any(0)
    is_false[np.arange(len(own)), own] = False  # An anchor's own positive is its target.
    return is_false
