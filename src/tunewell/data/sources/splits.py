"""The names under which data sets keep their splits."""

from tunewell.errors import Refused, listed, quoted

USUAL_NAMES = {
    "train": ("train",),
    "eval": ("validation", "valid", "val", "dev", "eval"),
    "test": ("test",),
}


def usual_split(available: list[str], split: str) -> str | None:
    """Return the name under which a data set has "train", "eval" or "test", if it does."""
    return next((name for name in USUAL_NAMES[split] if name in available), None)


def choose_split(title: str, available: list[str], chosen: str | None, split: str) -> str:
    """Return the split that the job chose, or else the usual one. Refuse if it is missing."""
    name = chosen or usual_split(available, split)
    if name is None or name not in available:
        raise Refused(
            f"{title} has no split {quoted(name or USUAL_NAMES[split][0])}. "
            f"Set the source's split key to one of {listed(available)}."
        )
    return name
