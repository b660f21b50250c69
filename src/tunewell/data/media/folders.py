"""Tells whether the subfolders of a folder of media are its splits or its classes.

Names alone can't tell, since `train` is also a vehicle. So what the folders hold counts too.
"""

import re
from pathlib import Path
from typing import NamedTuple

from tunewell.data.media import kinds
from tunewell.data.sources.formats.media_files import is_litter

_SPLIT_WORDS = {
    "train": "train|training|trn",
    "eval": "validation|validating|validate|valid|val|dev|development|eval|evaluation|holdout",
    "test": "test|testing|tst",
    "unlabelled": "pred|predict|predictions?|inference|unlabell?ed",
}
_FILLER = "(?:sets?|data|datasets?|split|images?|imgs?|photos|files|folder|dir|samples)"
_METADATA = ("metadata.*", "_classes.csv")  # as the `datasets` library and Roboflow name it


class _Name(NamedTuple):
    split: str | None  # one of `_SPLIT_WORDS`
    rest: tuple[str, ...]  # the other words, such as "seg" in seg_train


def _parse(name: str) -> _Name:
    """Find the word for a split in a folder's name, and the name's other words."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\d_]+", name)]
    words = [word for word in words if not re.fullmatch(_FILLER, word)]
    for index in reversed(range(len(words))):
        for split, pattern in _SPLIT_WORDS.items():
            if re.fullmatch(f"(?:{pattern}){_FILLER}?", words[index]):
                return _Name(split, (*words[:index], *words[index + 1 :]))
    return _Name(None, tuple(words))


def subfolders(folder: Path) -> list[str]:
    """List the names of a folder's subfolders, sorted and without hidden ones."""
    paths = (path for path in folder.iterdir() if not is_litter(path.name))
    return sorted(path.name for path in paths if path.is_dir())


def metadata_of(folder: Path) -> Path | None:
    """Return the table that describes a folder's media, or None if it has none."""
    tables = (file for pattern in _METADATA for file in folder.glob(pattern))
    return min(tables, default=None)


def is_metadata(file: Path) -> bool:
    """Return whether a file is named like a table that describes the media beside it."""
    return any(map(file.match, _METADATA))


def has_labels(folder: Path) -> bool:
    """Return whether a folder has subfolders or a table of metadata to take labels from."""
    return bool(subfolders(folder) or metadata_of(folder))


def names_photos(name: str) -> bool:
    """Return whether a folder's name says only that it holds images."""
    return re.fullmatch("images?|imgs?|photos?|pictures?", name.lower()) is not None


def has_classes(folder: Path) -> bool:
    """Return whether a split's folder has labels. A lone subfolder `images` is no class."""
    return bool(metadata_of(folder)) or not all(map(names_photos, subfolders(folder)))


def unwrap(folder: Path, *, is_split: bool = False) -> Path:
    """Descend through the lone folders that unpacking leaves, as in `seg_train/seg_train`."""
    names = subfolders(folder)
    if len(names) != 1 or metadata_of(folder):
        return folder
    if any(kinds.of_file(path.name) for path in folder.iterdir()):
        return folder
    child = folder / names[0]
    name = _parse(names[0])
    repeats_split = is_split and name.split and name.split == _parse(folder.name).split
    is_no_class = is_split or child.name == folder.name or not (name.rest or name.split == "train")
    if repeats_split or (is_no_class and has_labels(child)):
        return unwrap(child, is_split=is_split or bool(name.split))
    inner = unwrap(child)
    return inner if find_splits(inner) else folder


def find_splits(folder: Path) -> dict[str, str]:
    """Return the subfolder for each of "train", "eval" and "test", or {} if they are classes."""
    names = {name: _parse(name) for name in subfolders(folder)}
    if metadata_of(folder) and "train" not in names:
        return {}
    splits: dict[str, str] = {}
    for name in sorted(names, key=len):  # train comes before train_augmented
        if split := names[name].split:
            splits.setdefault(split, name)
    if not splits:
        return {}
    contents = [unwrap(folder / name, is_split=True) for name in splits.values()]
    classes = [set(subfolders(content)) for content in contents]
    named_alike = len({names[name].rest for name in splits.values()}) == 1
    named_plainly = all(name.split and not name.rest for name in names.values())
    if len(splits) == 1:
        may_be_classes = any(name.rest for key, name in names.items() if key not in splits.values())
        are_splits = has_labels(contents[0]) and not may_be_classes
    elif any(map(has_labels, contents)):
        share_classes = sum(map(len, classes)) > len(set().union(*classes))
        are_splits = named_alike or share_classes or any(not names[n].rest for n in splits.values())
    else:  # Each of them holds only files.
        are_splits = named_plainly and "train" in splits and not metadata_of(folder)
    splits.pop("unlabelled", None)
    return splits if are_splits else {}


def plain_split(name: str) -> str | None:
    """Return the split that a name stands for, or None if it has more words, as toy_train has."""
    parsed = _parse(name)
    return None if parsed.rest else parsed.split


def split_named(name: str) -> str | None:
    """Return which of "train", "eval" and "test" a name such as Training stands for."""
    return _parse(name).split
