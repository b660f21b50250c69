"""Decodes image files to upright RGB pixels with Pillow, and shrinks and augments them."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL import ExifTags, Image, ImageEnhance

from tunewell.data.media.base import Dimensions, MediaFile, Source
from tunewell.data.media.images import ranges, samples
from tunewell.data.media.images.ranges import Extent, Ranges
from tunewell.data.rows import BadRow
from tunewell.errors import Failed, first_line, quoted

MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
THUMBNAIL = 112
SMALLEST_CROP = 0.8  # A random crop keeps at least this share of each side.
JITTER = 0.1  # Augmentation changes brightness and contrast by up to this share.
Size = Dimensions  # width and height
EXIF_MARK = b"Exif\0\0"  # opens a JPEG's segment of tags
HIDDEN_MARK = b"Hide\0\0"
# The transposition that makes an image upright, for each EXIF orientation.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is lower.
warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # about tags that it skips


def upright_size(source: Source, title: str) -> Size:
    """Decode an image to prove that it is whole, and return its size once it is turned upright.

    Raises:
        BadRow: If it is broken or too large. The message names it by its `title`.
    """
    with _opened(source, title) as opened:
        width, height = opened.size
        opened.draft(None, (1, 1))  # A JPEG is then read whole, but decoded at a small size.
        _to_rgb(opened, source, {})
        is_turned = _orientation(opened) in (5, 6, 7, 8)
    return (height, width) if is_turned else (width, height)


def decode(file: MediaFile, pixel_ranges: Ranges | None = None) -> Image.Image:
    """Decode an image's first frame to RGB, turned upright by its EXIF tag.

    Transparent pixels are laid on white. An image of more than 8 bits is scaled by the model's
    `pixel_ranges`.
    """
    content = file.read()
    with _opened(content, quoted(file.title)) as opened:
        image = _to_rgb(opened, content, pixel_ranges or {})
        turn = TURNS.get(_orientation(opened))
    return image if turn is None else image.transpose(turn)


def measure(file: MediaFile) -> tuple[str, Extent] | None:
    """Return an image's pixel dtype and its least and greatest value, if it has over 8 bits."""
    with _opened(file.source, quoted(file.title)) as opened:
        if not samples.is_deep(opened):
            return None
        values, _ = samples.read(opened, lambda: _open(_bytes_of(file.source)))
    extent = ranges.extent_of(values)
    return (ranges.sample_type(values), extent) if extent else None


def encode(image: Image.Image) -> bytes:
    """Return the bytes of a lossless file of an image. Only the orientation tag is kept."""
    image.load()
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = _orientation(image)
    file = io.BytesIO()
    image.save(file, "PNG" if image.mode in PNG_MODES else "TIFF", exif=tags)
    return file.getvalue()


@contextmanager
def _opened(source: Source, title: str) -> Iterator[Image.Image]:
    """Open an image, and turn any error in opening or in decoding it into a `BadRow`."""
    too_large = BadRow(f"the image {title} has over {MAX_PIXELS:,} pixels", "Shrink it")
    try:
        with _open(source) as opened:
            if opened.width * opened.height > MAX_PIXELS:
                raise too_large
            yield opened
    except (BadRow, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        cause = f"the image {title} is broken, or in none of the formats {', '.join(FORMATS)}"
        if bytes(_bytes_of(source)[:3]) in (b"II*", b"MM\0"):
            cause = f"the image {title} is broken, or a TIFF whose channels Pillow can't read"
        raise BadRow(cause, "Save it again as JPEG or PNG") from None
    except Exception as error:  # on a damaged file, Pillow's readers raise errors of many kinds
        raise BadRow(f"the image {title} is broken ({first_line(error)})", "Replace it") from None


def _open(source: Source) -> Image.Image:
    """Open an image without decoding it, also a JPEG whose resolution tag has the wrong type."""
    try:
        file = source if isinstance(source, str) else io.BytesIO(source)
        return Image.open(file, formats=FORMATS)
    except Image.UnidentifiedImageError:
        # Pillow reads a JPEG's resolution while opening it, and gives up if that tag is mistyped.
        content = bytes(_bytes_of(source))
        if not content.startswith(b"\xff\xd8"):
            raise
        hidden = content.replace(EXIF_MARK, HIDDEN_MARK)
        opened: Any = Image.open(io.BytesIO(hidden), formats=["JPEG"])
        for _, segment in opened.applist:
            if segment.startswith(HIDDEN_MARK):
                opened.info.setdefault("exif", segment.removeprefix(HIDDEN_MARK))
        return cast(Image.Image, opened)


def _to_rgb(opened: Image.Image, source: Source, pixel_ranges: Ranges) -> Image.Image:
    """Decode an opened image to 8-bit RGB, with any transparent pixels laid on white."""
    image = opened
    if samples.is_deep(opened):
        values, alpha = samples.read(opened, lambda: _open(_bytes_of(source)))
        bounds = ranges.range_for(values, pixel_ranges)
        pixels = ranges.to_8_bits(values, bounds)
        image = Image.fromarray(255 - pixels if samples.is_negative(opened) else pixels)
        if alpha is not None:
            image.putalpha(Image.fromarray(alpha))
    image.load()
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _orientation(loaded: Image.Image) -> int:
    """Return the EXIF orientation, also if it has the wrong type, or 1 if it can't be read.

    Pillow has already turned a TIFF, and removed its tag.
    """
    try:
        value = loaded.getexif().get(ExifTags.Base.Orientation, 1)
        if isinstance(value, bytes):  # the number, with padding, or its digit
            value = value.strip(b"\0")[0]
            value = value - ord("0") if value > 8 else value
        number = int(value[0] if isinstance(value, tuple) else value)
    except Exception:  # Pillow raises errors of many kinds for a damaged block
        return 1
    return number if number in TURNS else 1


def _bytes_of(source: Source) -> bytes | memoryview:
    return Path(source).read_bytes() if isinstance(source, str) else source


def fitted(size: Size, longest: int | None) -> Size:
    """Return a size scaled down so that its longer side is at most `longest`, if that is set."""
    scale = min(1.0, longest / max(size)) if longest else 1.0
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def shrink(image: Image.Image, longest: int | None) -> Image.Image:
    """Resize an image so that its longer side is at most `longest`, if that is set."""
    width, height = fitted(image.size, longest)
    return image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3)


def augment(image: Image.Image, seed: int) -> Image.Image:
    """Crop an image at random, and change its brightness and contrast a little.

    It is never flipped, since that would spoil any writing in it.
    """
    random = np.random.default_rng(seed)
    width, height = fitted(image.size, round(max(image.size) * random.uniform(SMALLEST_CROP, 1)))
    left = int(random.integers(image.width - width + 1))
    top = int(random.integers(image.height - height + 1))
    image = image.crop((left, top, left + width, top + height))
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast):
        image = enhancer(image).enhance(random.uniform(1 - JITTER, 1 + JITTER))
    return image


def thumbnail(image_file: MediaFile) -> str:
    """Return a small JPEG of an image as a data URL, or "" if its file has changed."""
    try:
        image = shrink(decode(image_file), THUMBNAIL)
    except Failed:
        return ""
    file = io.BytesIO()
    image.save(file, "JPEG", quality=70)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def made_up(size: Size) -> bytes:
    """Return the content of a BMP file with seeded patches of colour, for checks without data."""
    patches = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(patches).resize(list(size)).save(file, "BMP")
    return file.getvalue()


def blank(size: Size) -> Image.Image:
    """Make a black image of a given width and height."""
    return Image.new("RGB", (size[0], size[1]))
