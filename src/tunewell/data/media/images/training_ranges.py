"""Chooses how training images with more than 8 bits are scaled to 8 bits."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tunewell.console import say, warn
from tunewell.data.cache import Cache
from tunewell.data.media.images import decoding, ranges
from tunewell.data.media.images.ranges import Extent, Ranges

ROWS_AT_ONCE = 1024


def find(train: Cache, given: Ranges, inherited: Ranges) -> dict[Any, list[float]]:
    """Return the pixel values that become black and white, for each dtype of the training images.

    The `given` ranges are kept. A range that is `inherited` from the model's earlier training is
    kept if it suits the images.
    """
    found = {kind: list(bounds) for kind, bounds in given.items()}
    for kind, extents in _extents(train, given).items():
        whole = Extent(min(each.low for each in extents), max(each.high for each in extents))
        bounds = ranges.usual_range(kind, whole)
        if kind in inherited and ranges.suits(inherited[kind], kind, whole):
            bounds = list(inherited[kind])
        found[kind] = bounds
        say(f"In {kind} images, {bounds[0]:g} becomes black and {bounds[1]:g} white.")
        levels = np.median([extent.levels(bounds) for extent in extents])
        if 0 < levels < ranges.FEW_LEVELS:
            low, high = np.median(extents, axis=0)
            warn(
                f"Most {kind} images use few of the values of that bit depth, so they lose their "
                f"contrast. A typical one runs from {low:g} to {high:g}. "
                f"Set data.pixel_ranges.{kind} to the values that matter."
            )
    return found


def _extents(train: Cache, given: Ranges) -> dict[str, list[Extent]]:
    """Return the least and greatest value of each image with over 8 bits, grouped by dtype.

    The dtypes in `given` are left out. Of 8-bit images, only the headers are read.
    """
    extents = defaultdict(list)
    with ThreadPoolExecutor() as threads:
        for start in range(0, len(train), ROWS_AT_ONCE):
            rows = range(start, min(start + ROWS_AT_ONCE, len(train)))
            files = [file for row in rows for file in train.media(row)]
            for kind, extent in filter(None, threads.map(decoding.measure, files)):
                if kind not in given:
                    extents[kind].append(extent)
    return extents
