"""Whether the subfolders of a folder of images are splits or classes."""

from pathlib import Path

import pytest

import pictures
import tiny
from tunewell.data.sources import listing
from tunewell.errors import Refused
from tunewell.job.schema import Source


def found(*folders, split=None):
    """Returns the folder that is read for each split, when each of `folders` holds an image."""
    root = Path("set").absolute()
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
        (root / folder / "1.png").touch()
    source = Source(path=[str(root)], split=split)
    sources = {"train": source} | listing.other_splits(source)
    files = {name: listing.list_files(str(root), each, name) for name, each in sources.items()}
    return {name: str(file.path.relative_to(root)) for name, (file,) in files.items()}


def with_classes(*folders):
    return [f"{folder}/{label}" for folder in folders for label in ("cat", "dog")]


@pytest.mark.parametrize(
    "expected",
    [
        {"train": "Training", "test": "Testing"},
        {"train": "Train", "eval": "valid", "test": "TEST"},
        {"train": "seg_train/seg_train", "test": "seg_test/seg_test"},
        {"train": "training_set/training_set", "test": "test_set/test_set"},
        {"train": "training_data", "eval": "Validation Data"},
        {"train": "trainset", "eval": "valset", "test": "TestImages"},
        {"train": "train2017", "eval": "val2017"},
        {"train": "1-train/images", "eval": "2-dev/images"},
        {"train": "archive/xray/train", "test": "archive/xray/test"},
        {"train": "GTSRB_Final_Training", "test": "Online-Test"},
        {"train": "Training"},
        {"train": "seg_train/seg_train"},
    ],
    ids=lambda expected: expected["train"],
)
def test_splits_are_found_in_any_usual_spelling(expected):
    assert found(*with_classes(*expected.values())) == expected


@pytest.mark.parametrize(
    "folders",
    [
        ["bus", "car", "train"],
        ["bus/day", "bus/night", "train/day", "train/night"],
        ["car", "train/steam", "train/diesel"],
        ["freight_train", "passenger_train"],
        ["toy_train", "test_tube"],
        ["train", "test", "car"],
        ["valid", "invalid"],
        ["control", "test"],
        ["train"],
    ],
    ids="+".join,
)
def test_classes_that_are_named_like_splits_stay_classes(folders):
    assert found(*folders) == {"train": "."}


@pytest.mark.parametrize("other", ["seg_pred/seg_pred", "test", "test/test", "single_prediction"])
def test_a_folder_without_labels_beside_the_splits_is_left_out(other):
    assert found(*with_classes("train", "val"), other) == {"train": "train", "eval": "val"}


def test_a_split_is_chosen_by_its_own_name_or_its_usual_one():
    folders = with_classes("Training", "Testing", "extra")
    for name, folder in {"Testing": "Testing", "test": "Testing", "extra": "extra"}.items():
        assert found(*folders, split=name) == {"train": folder}
    with pytest.raises(Refused, match="has no split 'val'"):
        found(*folders, split="val")


def test_the_classes_inside_the_splits_are_learned(image_model):
    pictures.labelled(6, folder="set/Training")
    pictures.labelled(3, seed=1, folder="set/Testing")
    ready = tiny.prepared(image_model("vit"), "set", "data.holdout=0")
    assert ready.task.targets.names == sorted(pictures.COLOURS)
    assert {name: len(rows) for name, rows in ready.splits.items()} == {"train": 6, "test": 3}
