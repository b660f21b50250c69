"""Measures how large a checkpoint's weights are, which differs widely between pretrained models."""

import math
import statistics
from pathlib import Path

from tunewell.models.weights.plain import PlainTensors

MATRICES_TO_READ = 32
USUAL_SIZE = 0.02  # the standard deviation with which transformers initialises most models


def typical_weight(folder: Path) -> float:
    """Return the median root mean square of a checkpoint's matrices and convolution kernels.

    Only a sample is read, at even intervals among the names, so a checkpoint always gives the same.
    """
    tensors = PlainTensors(folder)
    names = sorted(
        name for name, shape in tensors.shapes.items() if len(shape) > 1 and tensors.floats[name]
    )
    sample = names[:: max(1, len(names) // MATRICES_TO_READ)]
    sizes = [tensors[name].double().square().mean().sqrt().item() for name in sample]
    return statistics.median([size for size in sizes if 0 < size < math.inf] or [USUAL_SIZE])
