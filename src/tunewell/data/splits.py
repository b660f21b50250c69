"""The names under which data sets keep their splits."""

from tunewell.errors import Refused, listed, quoted

USUAL_NAMES = {
    "train": ("train",),
    "eval": ("validation", "valid", "val", "dev", "eval"),
    "test": ("test",),
}


def usual_split(has: list[str], split: str) -> str | None:
    return next((name for name in USUAL_NAMES[split] if name in has), None)


def choose_split(title: str, has: list[str], chosen: str | None, split: str) -> str:
    name = chosen or usual_split(has, split)
    if name is None or name not in has:
        raise Refused(
            f"{title} has no split {quoted(name or USUAL_NAMES[split][0])}. "
            f"Set the source's split key to one of {listed(has)}."
        )
    return name
