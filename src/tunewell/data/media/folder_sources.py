"""Writes into a job how its nested folders of media are read, or refuses where that is unclear.

A source's `split` gets the subfolders to read, and `data.columns` the level of the classes. So a
run's stored job always gives the rows and the labels that the run began with.
"""

from pathlib import Path

from tunewell.console import say, shell_word, short_path
from tunewell.data.media import kinds, nesting
from tunewell.data.sources import listing
from tunewell.data.sources.formats.media_files import level_column
from tunewell.errors import Refused, listed, quoted
from tunewell.job.schema import Columns, Data, Job, Source


def resolve_media_folders(job: Job, role: str) -> None:
    """Choose for each source which subfolders are read, and the depth that names the classes.

    `role` is the one that the folders' names play: the label, or a language model's response.
    """
    data = job.data
    if job.has_resolved_data:
        return
    classes: set[str] = set()
    for split in ("train", "eval", "test"):
        for source in data.sources(split):
            files = _choose_subfolders(source, split, data if source is data.train else None)
            if job.distill and kinds.of_roles(data.columns.roles()):  # It may have no labels.
                continue
            if split == "train":
                classes.update(nesting.folders_at(files, _set_level(data, source, files, role)))
            else:
                _set_level(data, source, files, role, classes)


def resolve_media_to_score(data: Data, trained: Data | None) -> None:
    """Choose which subfolders `eval` reads, and the folder depth that names the classes."""
    for source in data.sources("train"):
        files = _choose_subfolders(source, "test")
        if trained and isinstance(trained.labels, list) and not data.columns.roles():
            _set_level(data, source, files, "label", set(map(str, trained.labels)))


def _choose_subfolders(source: Source, split: str, data: Data | None = None) -> list[str]:
    """Restrict a source to the files of one split, and return their paths within its folder.

    Args:
        source: The source, which is changed in place if it is a folder of media.
        split: "train", "eval" or "test".
        data: If given, the folder's other splits become its eval and test sources.
    """
    files = _choose_split(source, split, listing.media_of(source, split), data)
    return _leave_out_masks(source, split, files)


def _narrow(source: Source, split: str, subfolder: str) -> None:
    """Restrict a source to the subfolders of one name, within the split that it already reads."""
    outer = source.split or (split if listing.media_splits(Path(source.path[0])) else None)
    source.split = f"{outer}/{subfolder}" if outer else subfolder


def _choose_split(source: Source, split: str, files: list[str], data: Data | None) -> list[str]:
    """Restrict a source whose splits lie within its classes, as `cat/train` does, to one split."""
    splits = nesting.inner_splits(files)
    if not splits:
        return files
    folder = Path(source.path[0])
    top = nesting.folders_at(files, 1)
    if nesting.are_folds(top) and top[0].lower().startswith(("fold", "split")):
        raise Refused(
            f"{short_path(folder)} holds the folds {listed(top, 3)}, each with its own splits. "
            f"Choose one, as in data.{split}={shell_word(folder / top[0])}."
        )
    in_splits = {file for name in splits.values() for file in nesting.within(files, name)}
    _require_all_placed(source, set(files) - in_splits, list(splits.values()))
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
    return nesting.within(files, chosen)


def _leave_out_masks(source: Source, split: str, files: list[str]) -> list[str]:
    """Restrict a source that has segmentation masks to its photos, and return those."""
    found = nesting.photos_beside_masks(files)
    if not found:
        return files
    photos, masks = found
    placed = {file for name in (photos, *masks) for file in nesting.within(files, name)}
    _require_all_placed(source, set(files) - placed, [photos, *masks])
    _narrow(source, split, photos)
    if split == "train":
        title = short_path(source.path[0])
        say(f"{title}: the folders named {quoted(photos)} are read, and not {listed(masks, 3)}.")
    return nesting.within(files, photos)


def _require_all_placed(source: Source, others: set[str], names: list[str]) -> None:
    """Refuse a source if it has `others`, which are files in none of the named subfolders."""
    if others:
        kind = kinds.of_file(min(others))
        assert kind is not None
        raise Refused(
            f"{short_path(source.path[0])} has {kind.plural} in folders named {listed(names)}, but "
            f"{quoted(min(others))} is in none of them. Move such {kind.plural}, or set the "
            f"source's split key to {quoted(names[0])} to read only those folders."
        )


def _set_level(
    data: Data, source: Source, files: list[str], role: str, classes: set[str] | None = None
) -> int:
    """Return the folder depth whose names are the classes, and record it in the job if needed.

    If the training `classes` are given, the depth that has most of them is chosen.
    """
    levels = range(1, nesting.depth_of(files) + 1)
    roles = (source.columns or data.columns).roles()
    if not levels or ({"label", "response", "score"} - {role}) & roles.keys():
        return 1
    named = next((level for level in levels if roles.get(role) == [level_column(level)]), 1)
    if classes is not None and not source.columns:
        level = max([named, *levels], key=lambda n: len(classes & {*nesting.folders_at(files, n)}))
    else:
        level = named if role in roles else _class_level(source, files, role)
    if level != named:
        columns = Columns.model_validate(roles | {role: [level_column(level)]})
        if source is data.train and not source.columns:
            data.columns = columns
        else:
            source.columns = columns
    return level


def _class_level(source: Source, files: list[str], role: str) -> int:
    """Return the folder depth whose names are the classes, or refuse if several could be."""
    levels = nesting.class_levels(files) or [1]
    if len(levels) == 1:
        return levels[0]
    key = "data.train.columns" if source.columns else "data.columns"
    lines = [
        f"  for {listed(nesting.folders_at(files, level), 3)}: {key}.{role}={level_column(level)}"
        for level in levels
    ]
    raise Refused(
        f"{short_path(source.path[0])} has folders within folders, as in {quoted(files[0])}, and "
        "which of them are the classes is unclear. Add one of these lines:\n"
        + "\n".join(lines)
        + "\nIf another level stands for patients or the like, keep each on one side of the "
        f"holdout, as with data.group_by={level_column(levels[0])}."
    )
