"""Works out what each level of nested folders of media stands for: classes, splits or masks.

The functions take the paths of files, relative to the folder that is read. Levels count from 1,
so in `p1/benign/7.png` level 1 is `p1` and level 2 is `benign`.
"""

import re

from tunewell.data.media import folders

_MASKS = re.compile(r"(.*[ _-])?(masks?|labels?|annotations?|segmentations?|ground.?truth|gt)")
_FOLD = re.compile(r"(fold|split|part|batch|shard|chunk)[ _-]?\d+")


def depth_of(files: list[str]) -> int:
    """Return how many levels of folders lie above the deepest file."""
    return max((file.count("/") for file in files), default=0)


def names_at(files: list[str], level: int) -> list[str]:
    """Return the name of each file's folder at a depth from 1, or "" if it lies less deep."""
    return [file.split("/")[level - 1] if file.count("/") >= level else "" for file in files]


def folders_at(files: list[str], level: int) -> list[str]:
    """Return the sorted, distinct names of the folders at a depth, counted from 1."""
    return sorted(set(names_at(files, level)) - {""})


def within(files: list[str], chosen: str) -> list[str]:
    """Return the files under the folders of one name, in any spelling of that name.

    The first level is tried last, since `train` may be a class there and a split below it.
    """
    for level in (*range(2, depth_of(files) + 1), 1):
        matches = {
            name for name in folders_at(files, level) if _plain_name(name) == _plain_name(chosen)
        }
        if matches:
            names = names_at(files, level)
            return [file for file, name in zip(files, names, strict=True) if name in matches]
    return []


def _plain_name(name: str) -> str:
    """Reduce a folder's name to what its spellings share, so that Training equals train."""
    return folders.plain_split(name) or name.casefold()


def inner_splits(files: list[str]) -> dict[str, str]:
    """Return the folder name of each split, in a layout such as `cat/train` and `cat/test`."""
    for level in range(2, depth_of(files) + 1):
        names = folders_at(files, level)
        splits = {split: name for name in names if (split := folders.plain_split(name))}
        if "train" in splits and len(splits) > 1:
            return splits
    return {}


def photos_beside_masks(files: list[str]) -> tuple[str, list[str]] | None:
    """Return the names of the photos' folder and the masks', as in `images` beside `masks`."""
    for level in range(1, depth_of(files) + 1):
        names = folders_at(files, level)
        photos = [name for name in names if folders.names_photos(name)]
        masks = [name for name in names if _MASKS.fullmatch(name.lower())]
        if photos and masks:
            return photos[0], masks
    return None


def are_folds(names: list[str]) -> bool:
    """Return whether folders are numbered parts of a data set, such as `fold1` and `fold2`."""
    return len(names) > 1 and all(_FOLD.fullmatch(name.lower()) for name in names)


def class_levels(files: list[str]) -> list[int]:
    """Return the folder depths, counted from 1, whose folder names may be the classes."""
    levels: list[int] = []
    for level in range(1, depth_of(files) + 1):
        names = names_at(files, level)
        distinct = folders_at(files, level)
        if len(distinct) < 2 or names.count("") > len(files) / 2:
            continue
        has_one_file_each = len(distinct) == len(files)
        repeats_a_level = any(_group_alike(names, names_at(files, above)) for above in levels)
        if not (levels and has_one_file_each) and not repeats_a_level:
            levels.append(level)
    return [level for level in levels if not are_folds(folders_at(files, level))] or levels


def _group_alike(first: list[str], second: list[str]) -> bool:
    """Return whether two levels divide the files alike, as in `cat/cats` and `dog/dogs`."""
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))
