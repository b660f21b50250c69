"""Images with more than 8 bits in a sample."""

import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import pictures
import tiny
import tunewell
from tunewell.data.media.images import decoding
from tunewell.data.media.images.kind import IMAGES
from tunewell.data.rows import Chunk
from tunewell.errors import Refused


def png(values):
    """Returns a 16-bit PNG of [height, width, channels], which Pillow can't write in colour."""
    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    parts = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    chunks = [struct.pack(">I", len(p) - 4) + p + struct.pack(">I", zlib.crc32(p)) for p in parts]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def tiff(values, order="<", compressed=False):
    """Returns a TIFF of [height, width, channels], in the array's own type."""
    height, width, channels = values.shape
    data = values.astype(values.dtype.newbyteorder(order)).tobytes()
    data = zlib.compress(data) if compressed else data
    data += b"\0" * (len(data) % 2)
    tags = {
        256: width, 257: height, 258: 8 * values.itemsize, 259: 8 if compressed else 1,
        262: 2 if channels == 3 else 1, 273: 8, 277: channels, 278: height, 279: len(data),
        339: "uif".index(values.dtype.kind) + 1,
    }  # fmt: skip
    entries = [struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items()]
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(data))
    return header + data + struct.pack(f"{order}H", len(tags)) + b"".join(entries) + b"\0" * 4


def decoded(content, ranges=None):
    picture, _ = IMAGES.check(content, Chunk("", "row", [], {}))
    return np.asarray(decoding.decode(picture, ranges)).astype(int)


def row_of(values, kind, channels=1):
    return np.array(values, kind).reshape(1, -1, 1).repeat(channels, 2)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_16_bit_file_gives_the_top_8_of_the_bits_that_it_uses(bits, channels):
    values = np.random.default_rng(bits).integers(0, 2**bits, (5, 7, channels), np.uint16)
    magic = b"P5" if channels == 1 else b"P6"
    files = [png(values), magic + b" 7 5 65535\n" + values.astype(">u2").tobytes()]
    files += [tiff(values, order, compressed) for order in "<>" for compressed in (False, True)]
    for content in files:
        assert (decoded(content) == values >> (bits - 8)).all()


@pytest.mark.parametrize("channels", [2, 4])
def test_alpha_does_not_count_towards_the_bit_depth(channels):
    values = row_of([102, 818, 500], np.uint16, channels)
    values[0, :, -1] = [65535, 65535, 0]
    assert decoded(png(values))[0, :, 0].tolist() == [25, 204, 255]


@pytest.mark.parametrize(
    ("kind", "values", "expected"),
    [
        ("f4", [0.1, 0.4, 0.8], [26, 102, 204]),
        ("f8", [0.1, 0.4, 0.8], [26, 102, 204]),
        ("f4", [25, 100, 204], [25, 100, 204]),
        ("f4", [-0.6, 0.2, 1], [51, 153, 255]),
        ("f4", [290, 294, 310], [0, 51, 255]),
        ("f4", [0, 2e-6, 1e-5], [0, 51, 255]),
        ("f4", [np.nan, 0.4, np.inf, -np.inf, -3e38], [0, 102, 255, 0, 0]),
        ("f4", [np.nan, np.nan], [0, 0]),
        ("f4", [-9999, 0.4, 0.8], [0, 102, 204]),
        ("u4", [0, 2**31, 2**32 - 1], [0, 128, 255]),
        ("i1", [-128, 0, 127], [0, 128, 255]),
        ("i2", [-1000, 0, 3000], [0, 63, 255]),
        ("i4", [25, 204], [25, 204]),
        ("i4", [100 * 256, 65535], [100, 255]),
        ("i4", [-(2**31), 0, 2**31 - 1], [0, 128, 255]),
    ],
)
def test_signed_and_float_tiffs_keep_their_picture(kind, values, expected):
    for order in "<>":
        for compressed in (False, True):
            content = tiff(row_of(values, kind), order, compressed)
            assert decoded(content)[0, :, 0].tolist() == expected, (order, compressed)


def test_the_models_range_clips_and_serves_the_same_values_in_another_type():
    ranges = {"uint16": [0, 4095]}
    assert decoded(png(row_of([160, 9000], "u2")), ranges)[0, :, 0].tolist() == [10, 255]
    assert decoded(tiff(row_of([160, 240], "i4")), ranges)[0, :, 0].tolist() == [10, 15]
    assert decoded(tiff(row_of([0.2, 1], "f4")), ranges)[0, :, 0].tolist() == [51, 255]


def dark_and_bright():
    """Writes 12-bit images, and 8-bit twins. Stretched one by one, the classes would be alike."""
    rng = np.random.default_rng(0)
    for label, scale in (("dark", 1), ("bright", 16)):
        for folder in ("deep", "twins"):
            Path(folder, label).mkdir(parents=True)
        for index in range(4):
            values = rng.integers(150, 250, (32, 32), np.uint16) * scale
            Image.fromarray(values).save(f"deep/{label}/{index}.png")
            Image.fromarray((values >> 4).astype(np.uint8)).save(f"twins/{label}/{index}.png")


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_one_range_from_the_training_images_is_saved_and_used_everywhere(image_model, lora):
    dark_and_bright()
    keys = ("train.steps=2", "data.holdout=0", *["lora.rank=2"] * lora)
    run, twin = (tiny.train(image_model("vit"), folder, *keys) for folder in ("deep", "twins"))
    assert tiny.steps(run) == tiny.steps(twin)
    final = tunewell.merge(run.path) if lora else run
    assert json.loads((final.path / "model/pixel_ranges.json").read_text()) == {"uint16": [0, 4095]}
    model, file = tunewell.load(final.path / "model"), "deep/dark/0.png"
    expected = model.predict("twins/dark/0.png")
    for image in (file, pictures.data_url(file), Image.open(file)):
        assert model.predict(image) == expected

    # More training, on images that are all dark, keeps the scale that the model knows.
    rows = [{"image": f"deep/dark/{n}.png", "label": ("dark", "bright")[n % 2]} for n in range(4)]
    assert tiny.prepared(str(final.path), rows).job.data.pixel_ranges == {"uint16": [0, 4095]}


def test_each_sample_type_gets_its_own_range_unless_the_job_gives_one(image_model):
    dark_and_bright()
    Path("deep/dark/float.tif").write_bytes(tiff(row_of([0.1, 0.7], "f4")))
    found = tiny.prepared(image_model("vit"), "deep").spec.media.settings.pixel_ranges
    assert found == {"uint16": [0, 4095], "float": [0, 1]}
    ready = tiny.prepared(image_model("vit"), "deep", "data.pixel_ranges.uint16=[100, 900]")
    assert ready.spec.media.settings.pixel_ranges == {"uint16": [100, 900], "float": [0, 1]}
    with pytest.raises(Refused, match="value of black and a greater one"):
        tiny.prepared(image_model("vit"), "deep", "data.pixel_ranges.uint16=[5, 5]")


def test_a_vision_language_model_gets_the_range_too(image_model):
    dark_and_bright()
    ready = tiny.prepared(image_model("llava"), "deep", "task=sft")
    assert ready.spec.media.settings.pixel_ranges == {"uint16": [0, 4095]}
