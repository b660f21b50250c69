"""Maps the values of images with more than 8 bits to the 256 levels that models take.

A file doesn't say how much of its type's range the camera uses: a 16-bit file often holds 10 or
12 bits. Stretching each file alone would erase differences in brightness, which may carry the
label. So each sample type gets one range, from all training images, which is saved with the model.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

FILE = "pixel_ranges.json"  # in a model's folder
Ranges = Mapping[Any, Sequence[float]]  # the values of black and white, by sample type
BIT_DEPTHS = (8, 10, 12, 14, 16)
# Maps mark missing pixels with one of these values, or with a float beyond the limit.
NO_DATA = (-9999, -32768, -99999)
NO_DATA_LIMIT = 1e30
FEW_LEVELS = 16  # An image that spans fewer of the 256 levels has lost its contrast.


class Extent(NamedTuple):
    """The least and the greatest value of one image, or of several."""

    low: float
    high: float

    def fits(self, bounds: Sequence[float]) -> bool:
        """Return whether the least and the greatest value both lie within `bounds`."""
        return bounds[0] <= self.low and self.high <= bounds[1]

    def levels(self, bounds: Sequence[float]) -> float:
        """Return how many 8-bit levels this extent spans when `bounds` is scaled to 0 to 255."""
        return 256 * (self.high - self.low) / (bounds[1] - bounds[0])


def sample_type(values: np.ndarray) -> str:
    """Return the name of the pixels' dtype under which their range is kept, such as "uint16"."""
    return "float" if values.dtype.kind == "f" else values.dtype.name


def extent_of(values: np.ndarray) -> Extent | None:
    """Return the least and the greatest valid value of an image, or None if it has none.

    NaN, infinities and markers of missing pixels are ignored.
    """
    if values.dtype.kind != "u":
        values = values[(np.abs(values) < NO_DATA_LIMIT) & ~np.isin(values, NO_DATA)]
    return Extent(float(values.min()), float(values.max())) if values.size else None


def usual_range(kind: str, extent: Extent) -> list[float]:
    """Return the conventional range, such as 0 to 4095, that holds the values of `extent`.

    `kind` names the pixels' dtype. If no conventional range suits, the extent itself is used.
    """
    usual = [[0.0, 2.0**bits - 1] for bits in BIT_DEPTHS]
    if kind == "float":
        usual = [[0.0, 1.0], [-1.0, 1.0], *usual]
    bounds = next(filter(extent.fits, usual), None)
    if extent.low == extent.high:
        return bounds or [extent.low - abs(extent.low), extent.high + abs(extent.high)]
    # Floats may be in any unit. Temperatures from 290 to 310 are not a 10-bit camera's values.
    if bounds is None or (kind == "float" and extent.levels(bounds) < 2 * FEW_LEVELS):
        return list(extent)
    return bounds


def range_for(values: np.ndarray, known: Ranges) -> Sequence[float]:
    """Return the pixel values that become black and white, given the model's `known` ranges."""
    kind = sample_type(values)
    if kind in known:
        return known[kind]
    extent = extent_of(values) or Extent(0, 0)
    own = usual_range(kind, extent)
    # The training images may have held such values in another type.
    for bounds in known.values():
        if suits(bounds, kind, extent):
            return bounds
    if kind == "uint16" and not (values % 257).any():  # an 8-bit image, widened to the full range
        return [0, 65535]
    return own


def suits(bounds: Sequence[float], kind: str, extent: Extent) -> bool:
    """Return whether `bounds` holds an image's values, without scaling them all to near black."""
    own = Extent(*usual_range(kind, extent))
    return extent.fits(bounds) and round(own.levels(bounds)) >= FEW_LEVELS


def to_8_bits(values: np.ndarray, bounds: Sequence[float]) -> np.ndarray:
    """Scale values to uint8. Those beyond the range are clipped, and NaN becomes black."""
    low, high = bounds
    scaled = np.clip(values.astype(np.float64), low, high) - low
    if values.dtype.kind != "f" and high - low >= 255:
        scaled = np.floor(scaled * 256 / (high - low + 1))  # for a bit depth, the top 8 bits
    else:
        scaled = np.rint(scaled * 255 / (high - low))
    return np.nan_to_num(scaled).astype(np.uint8)
