"""Writes into a job how its nested folders of images are read, or refuses where that is unclear.

A source's `split` gets the subfolders to read, and `data.columns` the level of the classes. So a
run's stored job always gives the rows and the labels that the run began with.
"""

from pathlib import Path

from tunewell.console import say, shell_word, short_path
from tunewell.data.media import nesting
from tunewell.data.sources import listing
from tunewell.data.sources.formats.media_files import level_column
from tunewell.errors import Refused, listed, quoted
from tunewell.job.schema import Columns, Data, Job, Source


def resolve_media_folders(job: Job, role: str) -> None:
    """Chooses the subfolders and the level of the classes for each source of a new job.

    `role` is the one that the folders' names play: the label, or a language model's response.
    """
    data = job.data
    if _is_resolved(job):
        return
    classes: set[str] = set()
    for split in ("train", "eval", "test"):
        for source in data.sources(split):
            images = _choose_subfolders(source, split, data if source is data.train else None)
            if job.distill and data.columns.image:  # Its images may have no labels.
                continue
            if split == "train":
                classes.update(nesting.folders_at(images, _set_level(data, source, images, role)))
            else:
                _set_level(data, source, images, role, classes)


def _is_resolved(job: Job) -> bool:
    """Whether a job has all that a run fills in, so that its folders are read as it says."""
    data = job.data
    filled_in = (job.name, job.task, data.columns.image, data.on_too_long, job.eval.metric)
    return all(filled_in) and job.train.learning_rate is not None


def resolve_media_to_score(data: Data, trained: Data | None) -> None:
    """Chooses the subfolders and the level of the classes for the rows that `eval` scores."""
    for source in data.sources("train"):
        images = _choose_subfolders(source, "test")
        if trained and isinstance(trained.labels, list) and not data.columns.roles():
            _set_level(data, source, images, "label", set(map(str, trained.labels)))


def _choose_subfolders(source: Source, split: str, data: Data | None = None) -> list[str]:
    """Restricts a source to the photos of one split, and returns their paths within its folder.

    Args:
        source: It is changed in place. One that is no folder of images stays as it is.
        split: "train", "eval" or "test".
        data: If given, it adopts those of the folder's other splits that it lacks.
    """
    images = _choose_split(source, split, listing.images_of(source, split), data)
    return _leave_out_masks(source, split, images)


def _narrow(source: Source, split: str, subfolder: str) -> None:
    """Restricts a source to the subfolders of one name, within the split that it already reads."""
    outer = source.split or (split if listing.image_splits(Path(source.path[0])) else None)
    source.split = f"{outer}/{subfolder}" if outer else subfolder


def _choose_split(source: Source, split: str, images: list[str], data: Data | None) -> list[str]:
    """Reads folders such as `cat/train` and `cat/test` as splits."""
    splits = nesting.inner_splits(images)
    if not splits:
        return images
    folder, top = Path(source.path[0]), nesting.folders_at(images, 1)
    if nesting.are_folds(top) and top[0].lower().startswith(("fold", "split")):
        raise Refused(
            f"{short_path(folder)} holds the folds {listed(top, 3)}, each with its own splits. "
            f"Choose one, as in data.{split}={shell_word(folder / top[0])}."
        )
    in_splits = {image for name in splits.values() for image in nesting.within(images, name)}
    _require_all_placed(source, set(images) - in_splits, list(splits.values()))
    for other in ("eval", "test"):
        is_wanted = data and not data.sources(other) and (other == "test" or data.holdout is None)
        if other in splits and is_wanted:
            adopted = Source.model_validate({"path": source.path, "split": source.split})
            _narrow(adopted, "train", splits[other])
            setattr(data, other, adopted)
    # Rows to score may be those of either split that is held out.
    held_out = splits.get("test") or splits.get("eval") or split
    chosen = splits.get(split, held_out)
    _narrow(source, split, chosen)
    return nesting.within(images, chosen)


def _leave_out_masks(source: Source, split: str, images: list[str]) -> list[str]:
    found = nesting.photos_beside_masks(images)
    if not found:
        return images
    photos, masks = found
    placed = {image for name in (photos, *masks) for image in nesting.within(images, name)}
    _require_all_placed(source, set(images) - placed, [photos, *masks])
    _narrow(source, split, photos)
    if split == "train":
        title = short_path(source.path[0])
        say(f"{title}: the folders named {quoted(photos)} are read, and not {listed(masks, 3)}.")
    return nesting.within(images, photos)


def _require_all_placed(source: Source, others: set[str], names: list[str]) -> None:
    if others:
        raise Refused(
            f"{short_path(source.path[0])} has images in folders named {listed(names)}, but "
            f"{quoted(min(others))} is in none of them. Move such images, or set the source's "
            f"split key to {quoted(names[0])} to read only those folders."
        )


def _set_level(
    data: Data, source: Source, images: list[str], role: str, classes: set[str] | None = None
) -> int:
    """Returns the level that holds a source's classes, and names its column if that is needed.

    Given the training `classes`, it takes the level that has most of them.
    """
    levels = range(1, nesting.depth_of(images) + 1)
    roles = (source.columns or data.columns).roles()
    if not levels or ({"label", "response", "score"} - {role}) & roles.keys():
        return 1
    named = next((level for level in levels if roles.get(role) == [level_column(level)]), 1)
    if classes is not None and not source.columns:
        level = max([named, *levels], key=lambda n: len(classes & {*nesting.folders_at(images, n)}))
    else:
        level = named if role in roles else _class_level(source, images, role)
    if level != named:
        columns = Columns.model_validate(roles | {role: [level_column(level)]})
        if source is data.train and not source.columns:
            data.columns = columns
        else:
            source.columns = columns
    return level


def _class_level(source: Source, images: list[str], role: str) -> int:
    levels = nesting.class_levels(images) or [1]
    if len(levels) == 1:
        return levels[0]
    key = "data.train.columns" if source.columns else "data.columns"
    lines = [
        f"  for {listed(nesting.folders_at(images, level), 3)}: {key}.{role}={level_column(level)}"
        for level in levels
    ]
    raise Refused(
        f"{short_path(source.path[0])} has folders within folders, as in {quoted(images[0])}, and "
        "which of them are the classes is unclear. Add one of these lines:\n"
        + "\n".join(lines)
        + "\nIf another level stands for patients or the like, keep each on one side of the "
        f"holdout, as with data.group_by={level_column(levels[0])}."
    )
