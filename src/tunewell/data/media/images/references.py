"""What stands for an image in a cell: a path, a data URL, or the file's bytes."""

import base64
import functools
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import xxhash

from tunewell.data.media.base import Source
from tunewell.data.rows import BadRow, Chunk, folded, is_filled
from tunewell.errors import quoted

ENDINGS = (
    ".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".ppm",
    ".pgm", ".heic", ".heif",
)  # fmt: skip
USUAL_COLUMNS = ("image", "images")
PART_TYPES = ("image", "image_url", "input_image")  # in a message's content
COPIES = ".tunewell-images"  # the ending of a folder that holds the images of the file beside it
_NAME = re.compile(
    r"(.*_)?(image|img|photo|picture)s?(_(path|file|name|bytes)s?|_?\d+)?|(file_?)?path|file(_?name)?"
)
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"RIFF", b"II*\0", b"MM\0*")
_CELLS_TO_GUESS_FROM = 50


def digest_of(content: bytes | memoryview) -> int:
    """Fits an int64, and is never 0, which stands for a missing file."""
    return xxhash.xxh3_64_intdigest(content) >> 1 | 1


def digest_of_file(path: str) -> int:
    with suppress(OSError, ValueError):
        if Path(path).is_file():
            return digest_of(Path(path).read_bytes())
    return 0


def listed_in(cells: Iterable[Any]) -> list[Any]:
    """The images of a row's cells, each of which holds none, one or a list."""
    images: list[Any] = []
    for cell in cells:
        if isinstance(cell, str) and cell.startswith("["):  # JSON, in a table's cell
            with suppress(ValueError, RecursionError):
                cell = json.loads(cell)
        images += filter(is_filled, cell if isinstance(cell, list) else [cell])
    return [image for image in images if image == image]  # pandas writes NaN for none


def content_of(image: Any) -> Any:
    """Unwraps an image as `datasets` stores it, or a message's part. None if that has none."""
    while isinstance(image, dict):
        keys = ("bytes", "base64", "image", "image_url", "url", "path")
        key = next((key for key in keys if is_filled(image.get(key))), None)
        if key in ("bytes", "base64") and isinstance(image[key], str):  # as JSON has to write them
            return image[key] if image[key].startswith("data:") else f"data:;base64,{image[key]}"
        image = image[key] if key else None
    return image


def locate(image: Any, folder: Path | None) -> Source:
    """Raises `BadRow` for what is no image here. Without a `folder`, no file may be named."""
    written = content_of(image)
    if isinstance(written, bytes):
        return written
    if not isinstance(written, str):
        raise BadRow(f"the image is {quoted(image)}", "Give a file's path, or its bytes")
    if written.startswith("data:"):
        try:
            return base64.b64decode(written.partition("base64,")[2])
        except ValueError:
            raise BadRow("the image's data URL is not in base64", "Encode it again") from None
    if folder is None:
        raise BadRow("the image is not a data URL", "Send it as data:image/jpeg;base64,...")
    if folder.name.endswith(COPIES) and (folder / copy_name(written)).is_file():
        return str(folder / copy_name(written))
    if written.startswith("file://"):
        written = unquote(written.removeprefix("file://").removeprefix("localhost"))
    elif _URL.match(written):
        cause = f"the image {quoted(written)} is a URL, and tunewell fetches nothing"
        raise BadRow(cause, "Download it, and give its path")
    # Tables that were made on Windows have its slashes, and a cell may end in a stray space.
    spellings = [written, written.strip().replace("\\", "/")]
    with suppress(OSError, ValueError):
        written = next((each for each in spellings if (folder / each).exists()), written)
    return str(folder / written)


def copy_name(written: str) -> str:
    """The name of a path's copy in a `COPIES` folder."""
    return xxhash.xxh3_128_hexdigest(written.encode(errors="surrogatepass"))


def folder_for(data_file: Path) -> Path:
    """Where the paths in a data file start from."""
    copies = data_file.with_name(data_file.name + COPIES)
    if copies.is_dir():
        return copies
    return data_file if data_file.is_dir() else data_file.parent


def title_of(image: Any) -> str:
    """An image as messages and reports name it."""
    written = content_of(image)
    if isinstance(written, str) and not written.startswith("data:"):
        return written
    return str((isinstance(image, dict) and image.get("path")) or "(an embedded image)")


def as_text(value: object) -> str:
    """For a file that holds only text. An image's bytes become a data URL, which reads back."""
    if isinstance(value, bytes) and value.startswith(_SIGNATURES):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    return str(value)


def is_part(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") in PART_TYPES


def parts_in(cell: Any) -> Iterator[dict[str, Any]]:
    """Yields the image parts of the messages in a cell, at any depth."""
    if isinstance(cell, str) and cell.startswith(("[", "{")) and "image" in cell:
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    if is_part(cell):
        yield cell
    elif isinstance(cell, list | dict):
        for item in cell.values() if isinstance(cell, dict) else cell:
            yield from parts_in(item)


def without_content(cell: Any) -> Any:
    """A cell to show, with a title in place of each image part."""
    if is_part(cell):
        return {"image": title_of(cell)}
    if isinstance(cell, dict):
        return {key: without_content(value) for key, value in cell.items()}
    return list(map(without_content, cell)) if isinstance(cell, list) else cell


def looks_like_image(image: Any) -> bool:
    written = content_of(image)
    if isinstance(written, bytes):
        return isinstance(image, dict) or written.startswith(_SIGNATURES)
    if not isinstance(written, str) or written.startswith(("http://", "https://")):
        return False
    return written.startswith(("data:image", "data:;")) or written.strip().lower().endswith(ENDINGS)


@functools.lru_cache(maxsize=256)
def is_usual_name(column: str) -> bool:
    return _NAME.fullmatch(folded(column)) is not None


def find_columns(sample: Chunk, names: Iterable[str]) -> list[str]:
    """Those of the columns that hold images. One with a usual name needs to show less of them."""
    by_name, by_content = [], []
    for name in names:
        images = listed_in(sample.cells(name))[:_CELLS_TO_GUESS_FROM]
        flags = list(map(looks_like_image, images))
        if is_usual_name(name) and (any(flags) or (name in USUAL_COLUMNS and not images)):
            by_name.append(name)
        elif flags and all(flags):
            by_content.append(name)
    usual = [name for name in by_name if name in USUAL_COLUMNS]
    return usual[:1] or by_name or by_content[:1]
