"""Images whose EXIF tags, or whose bytes, are damaged."""

import io
import struct

import numpy as np
import pytest
from PIL import Image

import pictures
from tunewell.data.media.images import decoding
from tunewell.data.media.images.kind import IMAGES
from tunewell.data.rows import BadRow, Chunk

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, about the damage
BYTE, ASCII, SHORT, LONG, UNDEFINED, FLOAT = 1, 2, 3, 4, 7, 11
TURNED = (0x0112, SHORT, 1, b"\6")
UPRIGHT = Image.open(io.BytesIO(decoding.made_up((96, 160)))).convert("RGB")


def exif(*entries):
    """Returns a block of (tag, type, count, value of up to four bytes)."""
    packed = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + packed + b"\0" * 4


def decoded(content):
    picture, size = IMAGES.check(content, Chunk("", "row", [], {}))
    image = decoding.decode(picture)
    assert (image.mode, image.size) == ("RGB", size)
    return np.asarray(image).astype(int)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "entries",
    [
        [TURNED, (0x011A, ASCII, 3, b"72")],
        [TURNED, (0x011A, ASCII, 2, b"7"), (0x0128, SHORT, 1, b"\2")],
        [TURNED, (0x011A, BYTE, 1, b"\x48"), (0x0128, SHORT, 1, b"\2")],
        [(0x010F, FLOAT, 1, b"\0\0\x80\x3f"), TURNED],
        [TURNED, (0x8769, LONG, 1, b"\xff\xff\xff\x7f"), (0x8825, ASCII, 2, b"x")],
        [(0x0112, LONG, 1, b"\6")],
        [(0x0112, ASCII, 2, b"6")],
        [(0x0112, BYTE, 1, b"\6")],
        [(0x0112, UNDEFINED, 2, b"\0\6")],
        [(0x0112, SHORT, 2, b"\6\0\6")],
    ],
)
def test_a_photo_with_a_mistyped_tag_is_still_turned(entries, kind):
    stored = pictures.encoded(
        UPRIGHT.transpose(Image.Transpose.ROTATE_90), kind, exif=exif(*entries)
    )
    assert np.abs(decoded(stored) - np.asarray(UPRIGHT)).mean() < 5


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "block", [b"Exif\0\0rubbish!!", exif(TURNED)[:12], exif((0x0112, ASCII, 4, b"top"))]
)
def test_a_photo_whose_orientation_is_unreadable_stays_as_it_is(block, kind):
    assert (
        np.abs(decoded(pictures.encoded(UPRIGHT, kind, exif=block)) - np.asarray(UPRIGHT)).mean()
        < 5
    )


def test_an_image_from_python_keeps_its_orientation_beside_a_mistyped_tag(tmp_path):
    turned = UPRIGHT.transpose(Image.Transpose.ROTATE_90)
    turned.save(tmp_path / "a.jpg", exif=exif(TURNED, (0x011A, ASCII, 3, b"72")))
    content = decoding.encode(Image.open(tmp_path / "a.jpg"))
    assert np.abs(decoded(content) - np.asarray(UPRIGHT)).mean() < 5


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "TIFF", "GIF", "BMP"])
def test_a_damaged_file_is_refused_by_the_check_or_else_decodes(kind):
    rng = np.random.default_rng(0)
    whole = pictures.encoded(pictures.picture("red", size=(24, 16)), kind, exif=exif(TURNED))
    passed = 0
    for _ in range(100):
        content = np.frombuffer(whole, np.uint8).copy()
        content[rng.integers(min(200, len(whole)))] = rng.integers(12)
        try:
            picture, size = IMAGES.check(content.tobytes(), Chunk("", "row", [], {}))
        except BadRow:
            continue
        assert decoding.decode(picture).size == size
        passed += 1
    assert passed
