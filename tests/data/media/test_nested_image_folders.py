"""Which level of nested image folders holds the classes, the splits or the masks."""

import re
import shlex
import zlib
from pathlib import Path

import pytest

import pictures
import tiny
import tunewell
from tunewell import Refused
from tunewell.job import loading
from tunewell.prepare.inputs import open_inputs
from tunewell.runs import consent
from tunewell.runs.folder import RunFolder
from tunewell.runs.records import Setup


def write(pattern, root="set"):
    """Writes two images into each folder of a pattern such as `cat,dog/train,test`."""
    folders = [Path(root)]
    for level in pattern.split("/"):
        folders = [folder / name for folder in folders for name in level.split(",")]
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
        for index in range(2):
            pictures.picture("red", zlib.crc32(f"{folder}{index}".encode())).save(
                folder / f"{index}.png"
            )


def labels_by_folder(inputs):
    """Returns for each split the label of every folder that is read."""
    found = {}
    for split, (source,) in inputs.sources.items():
        (label,) = source.roles["label"]
        found[split] = {
            str(Path(image).parent): cell
            for chunk in source.rows.chunks(["image", label])
            for image, cell in zip(chunk.cells("image"), chunk.cells(label), strict=True)
        }
    return found


@pytest.fixture
def opened(image_model):
    model = image_model("vit")
    return lambda *keys: open_inputs(loading.load(None, f"model={model}", "data.train=set", *keys))


def each(*patterns):
    return {pattern.format(label): label for pattern in patterns for label in "ab"}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("Pets/a,b", {"train": each("Pets/{}")}),
        ("a,b/images", {"train": each("{}/images")}),
        ("fold1,fold2/a,b", {"train": each("fold1/{}", "fold2/{}")}),
        ("a,b/train,test", {"train": each("{}/train"), "test": each("{}/test")}),
        ("x/a,b/Training,val", {"train": each("x/{}/Training"), "eval": each("x/{}/val")}),
        ("a,b/images,masks", {"train": each("{}/images")}),
        ("images,masks/a,b", {"train": each("images/{}")}),
        ("train,test/a,b/images,lung masks", dict.fromkeys(["train", "test"], each("{}/images"))),
        (
            "a,b/train,test/images,masks",
            {"train": each("{}/train/images"), "test": each("{}/test/images")},
        ),
    ],
)
def test_a_layout_with_one_reading_needs_no_keys(opened, pattern, expected):
    write(pattern)
    inputs = opened()
    assert labels_by_folder(inputs) == expected
    assert labels_by_folder(open_inputs(inputs.job)) == expected


def test_a_class_named_train_is_not_taken_for_its_split(opened):
    write("bus,train/train,test")
    assert labels_by_folder(opened())["train"] == {"bus/train": "bus", "train/train": "train"}


def test_two_possible_levels_are_refused_with_a_line_for_each(opened):
    write("p1,p2,p3/0,1")
    with pytest.raises(Refused, match="which of them are the classes") as refusal:
        opened()
    lines = re.findall(r"\n  for .*: (.*)", str(refusal.value))
    classes = [set(labels_by_folder(opened(line))["train"].values()) for line in lines]
    assert classes == [{"p1", "p2", "p3"}, {"0", "1"}]


@pytest.mark.parametrize(
    ("patterns", "cause"),
    [
        (["fold1,fold2/train,val/a,b"], "Choose one, as in data.train=.*fold1"),
        (["a/train,test", "b"], "'b/0.png' is in none of them"),
        (["a/images,masks", "b/scans"], "'b/scans/0.png' is in none of them"),
    ],
)
def test_no_image_is_dropped_or_leaked_in_silence(opened, patterns, cause):
    for pattern in patterns:
        write(pattern)
    with pytest.raises(Refused, match=cause):
        opened()


@pytest.mark.parametrize(("train", "other"), [("x/a,b", "a,b"), ("a,b", "p8,p9/a,b")])
def test_held_out_images_may_be_nested_otherwise(opened, train, other):
    write(train)
    write(other, "other")
    assert set(labels_by_folder(opened("data.eval=other"))["eval"].values()) == {"a", "b"}


@pytest.mark.parametrize("pattern", ["a,b/0,1", "a,b/train,test", "a,b/images,masks"])
def test_a_stored_job_without_a_choice_keeps_every_image_under_its_top_folder(image_model, pattern):
    write(pattern)
    keys = "task=classify", "data.train=set", "data.columns={image: image, label: label}"
    run = RunFolder(Path("run").absolute())
    run.path.mkdir()
    run.job.write_text(loading.dump(loading.load(None, f"model={image_model('vit')}", *keys)))
    run.save(Setup(fingerprints={}))
    assert not consent.unchecked_job_of(run, "data.train=other").has_resolved_data
    inputs = open_inputs(consent.unchecked_job_of(run))
    inner = pattern.partition("/")[2].split(",")
    assert labels_by_folder(inputs) == {"train": each(*(f"{{}}/{name}" for name in inner))}


@pytest.mark.integration
def test_a_run_on_nested_folders_is_scored_on_the_same_kind_of_images(image_model):
    write("x/a,b/train,test/images,masks")
    write("a,b", "flat")
    run = tiny.train(image_model("vit"), "set", "train.steps=1")
    assert tunewell.eval(run, "set")["rows"] == 4
    assert tunewell.eval(run, "flat")["rows"] == 4
    write("x/y/a,b", "wrapped")
    assert tunewell.eval(run, "wrapped")["rows"] == 4
    assert len(tunewell.predict(run, "wrapped")) == 4


def test_roboflows_tables_give_the_labels(image_model):
    write("train,valid")
    for split in ("train", "valid"):
        Path("set", split, "_classes.csv").write_text("filename, a, b\n0.png, 1, 0\n1.png, 0, 1\n")
    ready = tiny.prepared(image_model("vit"), "set", "data.holdout=null")
    assert ready.task.targets.names == ["a", "b"]
    assert {name: len(rows) for name, rows in ready.splits.items()} == {"train": 2, "eval": 2}


def test_the_glob_that_is_offered_matches_the_tables(opened):
    write("train,valid")
    Path("set/train/rows.CSV").write_text("image,label\n0.png,a\n1.png,b\n")
    with pytest.raises(Refused, match="a glob such as") as refusal:
        opened()
    (pattern,) = shlex.split(str(refusal.value).partition("such as")[2].removesuffix("."))
    assert opened(f"data.train={pattern}").job.task == "classify"


def test_tiny_imagenets_notes_and_unsorted_images_are_left_out(opened):
    write("train/a,b/images")
    write("val/images")
    for index in range(2, 120):
        Path(f"set/val/images/{index}.png").touch()
    Path("set/wnids.txt").write_text("a\nb\n")
    assert labels_by_folder(opened()) == {"train": each("{}/images")}
