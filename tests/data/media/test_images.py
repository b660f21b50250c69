import csv
import io
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image

import manual
import pictures
import tiny
import tunewell
from tunewell.data.media.images import decoding
from tunewell.data.media.images.kind import IMAGES
from tunewell.data.rows import Chunk
from tunewell.errors import Refused
from tunewell.job import loading
from tunewell.launch.ray import upload


def contents(ready):
    names = ready.task.targets.names
    return [(example.media[0].digest, names[example.label]) for example in tiny.examples(ready)]


def test_every_way_to_store_images_gives_the_same_examples(image_model):
    rows, model = pictures.labelled(6), image_model("vit")
    for litter in (".DS_Store", "red/Thumbs.db", "red/._a.png", "README.md"):
        Path("photos", litter).write_text("x")
    expected = contents(tiny.prepared(model, "photos"))
    assert len(expected) == 6

    Path("tables").mkdir()
    with open("tables/windows.csv", "w", encoding="utf-8-sig", newline="") as file:
        lines = [(f"..\\{row['image']}".replace("/", "\\"), row["label"]) for row in rows]
        csv.writer(file, delimiter=";").writerows([("File", "Kind"), *lines])
    embedded = [
        row | {"image": {"bytes": Path(row["image"]).read_bytes(), "path": "x"}} for row in rows
    ]
    table = (
        datasets.Dataset.from_list(embedded)
        .cast_column("image", datasets.Image())
        .class_encode_column("label")
    )
    table.to_parquet("tables/embedded.parquet")
    table.save_to_disk("tables/saved")
    datasets.Dataset.from_list(
        [row | {"image": row["image"]["bytes"]} for row in embedded]
    ).to_parquet("tables/raw.parquet")
    tiny.write(
        "tables/urls.jsonl", [row | {"image": pictures.data_url(row["image"])} for row in rows]
    )
    for source in ("windows.csv", "embedded.parquet", "saved", "raw.parquet", "urls.jsonl"):
        assert contents(tiny.prepared(model, f"tables/{source}")) == expected, source

    names = [
        {"file_name": row["image"].removeprefix("photos/"), "label": row["label"]} for row in rows
    ]
    tiny.write("photos/metadata.jsonl", names[::-1])
    assert contents(tiny.prepared(model, "photos")) == expected[::-1]


def test_embedded_images_survive_in_a_table_of_predictions(image_model):
    rows = [
        row | {"image": {"bytes": Path(row["image"]).read_bytes()}} for row in pictures.labelled(6)
    ]
    datasets.Dataset.from_list(rows).to_parquet("rows.parquet")
    run = tiny.train(image_model("vit"), "rows.parquet", "train.steps=1")
    manual.run("predict", run.path, "rows.parquet", "--to", "out.jsonl")
    assert tunewell.predict(run, "out.jsonl") == tunewell.predict(run, "rows.parquet")


def test_rows_from_python_may_hold_paths_or_images(image_model):
    rows = pictures.labelled(6)
    runs = [
        tunewell.train("train.steps=1", model=image_model("vit"), data={"train": given})
        for given in (rows, [row | {"image": Image.open(row["image"])} for row in rows])
    ]
    assert tiny.steps(runs[0]) == tiny.steps(runs[1])


def decoded(content):
    picture, size = IMAGES.check(content, Chunk("", "row", [], {}))
    image = decoding.decode(picture)
    assert (image.mode, image.size) == ("RGB", size)
    return np.asarray(image).astype(int)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    ("tag", "turn"), [(3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270"), (5, "TRANSPOSE")]
)
def test_a_photo_is_turned_by_its_exif_tag(tag, turn, kind):
    upright = Image.open(io.BytesIO(decoding.made_up((96, 160)))).convert("RGB")
    exif = Image.Exif()
    exif[0x0112] = tag
    stored = pictures.encoded(upright.transpose(Image.Transpose[turn]), kind, exif=exif)
    assert np.abs(decoded(stored) - np.asarray(upright)).mean() < 5


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "expected"),
    [
        ("L", 100, "JPEG", (100, 100, 100)), ("I;16", 100 * 256, "PNG", (100, 100, 100)),
        ("1", 1, "BMP", (255, 255, 255)), ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("RGBA", (0, 0, 0, 0), "PNG", (255, 255, 255)), ("LA", (0, 128), "PNG", (127, 127, 127)),
        ("RGBA", (0, 0, 0, 0), "GIF", (255, 255, 255)),
    ],
)  # fmt: skip
def test_grey_cmyk_and_transparent_images_look_as_they_do_on_a_page(mode, colour, kind, expected):
    pixels = decoded(pictures.encoded(Image.new(mode, (8, 4), colour), kind))
    assert np.abs(pixels - expected).max() <= 2


def png_of(width, height):
    """A header alone, which costs nothing to make."""
    parts = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT", b"IEND"]
    chunks = [struct.pack(">I", len(p) - 4) + p + struct.pack(">I", zlib.crc32(p)) for p in parts]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "is missing"), (b"", "is broken"), (b"<html>404</html>", "is broken"),
        (pictures.encoded(pictures.picture("red"), "JPEG")[:-300], "is broken"),
        (png_of(10_000, 10_000), "has over 80,000,000 pixels"),
        (png_of(60_000, 60_000), "has over 80,000,000 pixels"),
    ],
    ids=["missing", "empty", "no-image", "cut-off", "large", "bomb"],
)  # fmt: skip
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bad_image_names_its_row_before_training(image_model, content, cause):
    rows = [*pictures.labelled(6), {"image": "bad.jpg", "label": "red"}]
    if content is not None:
        Path("bad.jpg").write_bytes(content)
    with pytest.raises(Refused, match=f"train.jsonl, line 7: the image 'bad.jpg' {cause}"):
        tiny.prepared(image_model("vit"), rows)
    assert tiny.prepared(image_model("vit"), rows, "data.on_bad_row=skip").facts["skipped"] == 1
    pictures.picture("red", 7).save("bad.jpg")  # which the cache must notice
    assert tiny.prepared(image_model("vit"), rows, "data.on_bad_row=skip").facts["skipped"] == 0


def test_the_same_table_elsewhere_reads_its_own_images(image_model):
    seen = []
    for seed, folder in enumerate(("a", "b")):
        Path(folder).mkdir()
        for colour in pictures.COLOURS:
            pictures.picture(colour, seed).save(f"{folder}/{colour}.png")
        table = tiny.write(
            f"{folder}/rows.jsonl", [{"image": f"{c}.png", "label": c} for c in pictures.COLOURS]
        )
        seen += contents(tiny.prepared(image_model("vit"), table))
    assert len(set(seen)) == 6


@pytest.mark.parametrize("kind", ["folder", "table", "parts"])
def test_images_travel_with_a_ray_job(image_model, kind):
    rows, model = pictures.labelled(6), image_model("llava" if kind == "parts" else "vit")
    rows[0]["image"] = str(Path(rows[0]["image"]).absolute())
    if kind == "parts":
        rows = [
            {
                "prompt": [{"role": "user", "content": [{"type": "image", "path": row["image"]}]}],
                "completion": "a",
            }
            for row in rows
        ]
    source = "photos" if kind == "folder" else tiny.write("train.jsonl", rows)
    before = tiny.prepared(model, source).fingerprints
    job = loading.load(None, {"model": model, "data": {"train": source}})
    upload.pack(job, Path("run").absolute(), None)
    Path("photos").rename("gone")
    Path("run").rename("there")
    assert tiny.prepared(model, f"there/{job.data.train.path[0]}").fingerprints == before


@pytest.mark.integration
def test_a_text_job_needs_no_image_library_and_one_with_images_names_the_extra(image_model, model):
    pictures.labelled(6)
    program = f"""
import sys
sys.modules["PIL"] = None
import tunewell
tunewell.train("model={model("bert")}", "data.train={tiny.write("texts.jsonl", tiny.labelled(6))}", "train.steps=1")
tunewell.train("model={image_model("llava")}", "data.train={tiny.write("turns.jsonl", tiny.exchanges(6))}", "train.steps=1")
assert not {{"tunewell.data.media.images.decoding"}} & set(sys.modules)
tunewell.train("model={image_model("vit")}", "data.train=photos")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "A job with images needs the images extra" in result.stderr.splitlines()[-1]
