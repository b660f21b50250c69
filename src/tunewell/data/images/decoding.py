"""An image's file to upright RGB pixels, through Pillow."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageEnhance, ImageOps

from tunewell.data.images import references
from tunewell.data.images.references import Picture, Source
from tunewell.data.rows import BadRow, Chunk
from tunewell.errors import Failed, first_line, quoted

MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
THUMBNAIL = 112
SMALLEST_CROP = 0.8  # of each side
JITTER = 0.1  # of brightness and contrast
Size = tuple[int, int]  # width and height

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # ours is lower


def check(image: Any, chunk: Chunk) -> tuple[Picture, Size]:
    """Reads one of a chunk's images to its end, or raises `BadRow`. Returns its upright size."""
    source = references.locate(image, chunk.folder)
    title = quoted(references.title_of(image))
    if isinstance(source, str):
        chunk.image_files[source] = references.digest_of_file(source)
        if not chunk.image_files[source]:
            fix = "Correct the path, which starts from the data file's folder"
            raise BadRow(f"the image {title} is missing, or can't be read", fix)
    with _opened(source, title) as opened:
        width, height = opened.size
        opened.draft(None, (1, 1))  # a JPEG is then read whole, and decoded small
        opened.load()
        is_turned = opened.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    digest = chunk.image_files[source] if isinstance(source, str) else references.digest_of(source)
    return Picture(source, digest), (height, width) if is_turned else (width, height)


@contextmanager
def _opened(source: Source, title: str) -> Iterator[Image.Image]:
    too_large = BadRow(f"the image {title} has over {MAX_PIXELS:,} pixels", "Shrink it")
    try:
        file = source if isinstance(source, str) else io.BytesIO(source)
        with Image.open(file, formats=FORMATS) as opened:
            if opened.width * opened.height > MAX_PIXELS:
                raise too_large
            yield opened
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        cause = f"the image {title} is broken, or in none of the formats {', '.join(FORMATS)}"
        raise BadRow(cause, "Save it again as JPEG or PNG") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:  # Pillow's readers raise these
        raise BadRow(f"the image {title} is broken ({first_line(error)})", "Replace it") from None


def decode(picture: Picture) -> Image.Image:
    """The first frame, turned by its EXIF tag. What is transparent lies on white."""
    with _opened(_content_of(picture), "") as opened:
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _content_of(picture: Picture) -> bytes | memoryview:
    if not isinstance(picture.source, str):
        return picture.source
    with suppress(OSError):
        content = Path(picture.source).read_bytes()
        if references.digest_of(content) == picture.digest:
            return content
    raise Failed(f"The image {picture.source} has changed or gone since it was checked.")


def fitted(size: Size, longest: int | None) -> Size:
    scale = min(1.0, longest / max(size)) if longest else 1.0
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def shrink(image: Image.Image, longest: int | None) -> Image.Image:
    return image.resize(fitted(image.size, longest), Image.Resampling.BICUBIC, reducing_gap=3)


def augment(image: Image.Image, seed: int) -> Image.Image:
    """A crop, and a change of brightness and contrast. No flip, which would spoil writing."""
    random = np.random.default_rng(seed)
    width, height = fitted(image.size, round(max(image.size) * random.uniform(SMALLEST_CROP, 1)))
    left = int(random.integers(image.width - width + 1))
    top = int(random.integers(image.height - height + 1))
    image = image.crop((left, top, left + width, top + height))
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast):
        image = enhancer(image).enhance(random.uniform(1 - JITTER, 1 + JITTER))
    return image


def thumbnail(picture: Picture) -> str:
    """A small JPEG as a data URL. Empty if the file has changed."""
    try:
        image = shrink(decode(picture), THUMBNAIL)
    except Failed:
        return ""
    file = io.BytesIO()
    image.save(file, "JPEG", quality=70)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def made_up(size: Size) -> Picture:
    """Seeded patches of colour, for checks that need no data."""
    patches = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(patches).resize(size).save(file, "BMP")
    return Picture(file.getvalue(), references.digest_of(file.getvalue()))
