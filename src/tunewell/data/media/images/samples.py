"""Reads the exact values of images that have more than 8 bits in a sample.

Pillow has no mode for 16-bit colour, and keeps only each sample's high byte. Its "raw modes" say
how a file's bytes are unpacked, so decoding again in the opposite byte order gives the low bytes.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import TiffImagePlugin as tiff

# Pillow can unpack these, such as NumPy's 64-bit floats, but its table of TIFF layouts lacks them.
tiff.OPEN_INFO.setdefault((tiff.MM, 1, (1,), 1, (32,), ()), ("I", "I;32BS"))
tiff.OPEN_INFO.setdefault((tiff.II, 1, (3,), 1, (64,), ()), ("F", "F;64F"))
tiff.OPEN_INFO.setdefault((tiff.MM, 1, (3,), 1, (64,), ()), ("F", "F;64BF"))

# libtiff gives a compressed file's samples in this machine's byte order, which Pillow overlooks.
_NATIVE = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF", "F;64BF": "F;64NF"}
_OPPOSITE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_SIGNED = (2,)  # a TIFF's sample format


def is_deep(image: Any) -> bool:
    """Return whether an opened image, not yet decoded, has pixels of another dtype than uint8."""
    if image.mode.startswith(("I", "F")):
        return True
    if image.format == "TIFF":
        is_wide = image.tag_v2.get(tiff.BITSPERSAMPLE, (1,))[0] == 16
        return _is_signed(image) or (is_wide and image.mode != "CMYK")
    if image.format == "PPM":
        return bool(image.tile[0].codec_name == "ppm" and image.tile[0].args == ("RGB", 65535))
    return image.format == "PNG" and _raw_mode(image.tile[0]).endswith(";16B")


def read(image: Any, reopen: Callable[[], Any]) -> tuple[np.ndarray, np.ndarray | None]:
    """Decode an image with more than 8 bits a sample, and return its values and any 8-bit alpha.

    The values are [height, width] or [height, width, 3]. `reopen` opens the same image again, for
    colour images that must be decoded more than once.
    """
    if image.mode in ("RGB", "RGBA"):
        return _read_colour(image, reopen)
    if image.tile[0].codec_name == "libtiff":
        _change_raw_modes(image, lambda mode: _NATIVE.get(mode, mode))
    kind = _type_of_grey(image)
    return np.asarray(image).astype(kind), None


def is_negative(image: Any) -> bool:
    """Return whether zero stands for white, as in some X-ray images."""
    return image.format == "TIFF" and image.tag_v2.get(tiff.PHOTOMETRIC_INTERPRETATION) == 0


def _is_signed(image: Any) -> bool:
    return bool(image.tag_v2.get(tiff.SAMPLEFORMAT, ())[:1] == _SIGNED)


def _type_of_grey(image: Any) -> str:
    """Return the NumPy dtype of a greyscale image whose pixels are not uint8."""
    if image.mode == "F":
        return "float32"
    if image.format != "TIFF" or image.mode.startswith("I;16"):
        return "uint16"
    bits = image.tag_v2[tiff.BITSPERSAMPLE][0]
    return f"int{bits}" if _is_signed(image) else f"uint{bits}"


def _read_colour(image: Any, reopen: Callable[[], Any]) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a 16-bit colour image's exact values, and its 8-bit alpha if it has one."""
    if _raw_mode(image.tile[0]) == "LA;16B":  # grey and alpha, read as four plain bytes
        _change_raw_modes(image, lambda _: "RGBA")
        parts = np.asarray(image)
        return parts[..., 0].astype(np.uint16) << 8 | parts[..., 1], parts[..., 2]
    has_planes = image.format == "TIFF" and image.tag_v2.get(tiff.PLANAR_CONFIGURATION) == 2
    hides_low_bytes = has_planes and image.tile[0].codec_name == "libtiff"
    high = _bytes_of(image, is_low=False)
    if hides_low_bytes and high[..., :3].max() < 16:
        raise ValueError("its 16-bit colours lie in compressed planes, which can't be read exactly")
    low = _bytes_of(reopen(), is_low=True)
    values = high[..., :3].astype(np.uint16) << 8 | low[..., :3]
    return values, high[..., 3] if image.mode == "RGBA" else None


def _bytes_of(image: Any, *, is_low: bool) -> np.ndarray:
    """Return the high or the low byte of each sample of a 16-bit colour image."""
    if image.format == "PPM":
        image.tile = [image.tile[0]._replace(codec_name="raw", args="RGB;16B")]

    def raw_mode(given: str) -> str:
        bands, _, order = given.partition(";16")
        # Pillow names a plane by its band alone.
        order = order or ("L" if image.tag_v2.prefix == tiff.II else "B")
        return f"{bands.upper()};16{_OPPOSITE[order] if is_low else order}"

    _change_raw_modes(image, raw_mode)
    return np.asarray(image)


def _raw_mode(tile: Any) -> str:
    return str(tile.args if isinstance(tile.args, str) else tile.args[0])


def _change_raw_modes(image: Any, change: Callable[[str], str]) -> None:
    """Change how Pillow will unpack each tile of an image that it has not yet decoded."""
    for index, tile in enumerate(image.tile):
        mode = change(_raw_mode(tile))
        args = mode if isinstance(tile.args, str) else (mode, *tile.args[1:])
        image.tile[index] = tile._replace(args=args)
