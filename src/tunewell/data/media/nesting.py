"""Works out what each level of nested image folders stands for: classes, splits or masks.

The functions take the paths of images, relative to the folder that is read. Levels count from 1,
so in `p1/benign/7.png` level 1 is `p1` and level 2 is `benign`.
"""

import re

from tunewell.data.media import folders

_MASKS = re.compile(r"(.*[ _-])?(masks?|labels?|annotations?|segmentations?|ground.?truth|gt)")
_FOLD = re.compile(r"(fold|split|part|batch|shard|chunk)[ _-]?\d+")


def depth_of(images: list[str]) -> int:
    return max((image.count("/") for image in images), default=0)


def names_at(images: list[str], level: int) -> list[str]:
    """Returns each image's folder at a level, or "" for an image that lies less deep."""
    return [image.split("/")[level - 1] if image.count("/") >= level else "" for image in images]


def folders_at(images: list[str], level: int) -> list[str]:
    """Returns the distinct names of a level's folders, sorted."""
    return sorted(set(names_at(images, level)) - {""})


def within(images: list[str], chosen: str) -> list[str]:
    """Returns the images under the folders of one name, in any spelling of that name.

    The first level is tried last, since `train` may be a class there and a split below it.
    """
    for level in (*range(2, depth_of(images) + 1), 1):
        matches = {name for name in folders_at(images, level) if _kind(name) == _kind(chosen)}
        if matches:
            names = names_at(images, level)
            return [image for image, name in zip(images, names, strict=True) if name in matches]
    return []


def _kind(name: str) -> str:
    return folders.plain_split(name) or name.casefold()


def inner_splits(images: list[str]) -> dict[str, str]:
    """Returns the folder name of each split, in a layout such as `cat/train` and `cat/test`."""
    for level in range(2, depth_of(images) + 1):
        names = folders_at(images, level)
        splits = {split: name for name in names if (split := folders.plain_split(name))}
        if "train" in splits and len(splits) > 1:
            return splits
    return {}


def photos_beside_masks(images: list[str]) -> tuple[str, list[str]] | None:
    """Returns the names of the photos' folder and the masks', as in `images` beside `masks`."""
    for level in range(1, depth_of(images) + 1):
        names = folders_at(images, level)
        photos = [name for name in names if folders.names_photos(name)]
        masks = [name for name in names if _MASKS.fullmatch(name.lower())]
        if photos and masks:
            return photos[0], masks
    return None


def are_folds(names: list[str]) -> bool:
    """Whether folders are numbered parts of a data set, such as `fold1` and `fold2`."""
    return len(names) > 1 and all(_FOLD.fullmatch(name.lower()) for name in names)


def class_levels(images: list[str]) -> list[int]:
    """Returns the levels whose folders may be the classes."""
    levels: list[int] = []
    for level in range(1, depth_of(images) + 1):
        names = names_at(images, level)
        distinct = folders_at(images, level)
        if len(distinct) < 2 or names.count("") > len(images) / 2:
            continue
        has_one_image_each = len(distinct) == len(images)
        repeats_a_level = any(_group_alike(names, names_at(images, above)) for above in levels)
        if not (levels and has_one_image_each) and not repeats_a_level:
            levels.append(level)
    return [level for level in levels if not are_folds(folders_at(images, level))] or levels


def _group_alike(first: list[str], second: list[str]) -> bool:
    """Whether two levels divide the images in the same way, as in `cat/cats` and `dog/dogs`."""
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))
