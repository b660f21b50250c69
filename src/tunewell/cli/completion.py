"""What the Tab key offers for a command's arguments."""

import glob
from pathlib import Path


def runs(incomplete: str) -> list[str]:
    from tunewell.runs.folder import runs_in

    names = [path.name for path in runs_in(Path("runs")) if path.name.startswith(incomplete)]
    return names and names + _files(incomplete)


def keys(incomplete: str) -> list[str]:
    from tunewell.job.loading import known_keys

    names = [key for key in known_keys() if incomplete and key.startswith(incomplete)]
    return names and names + _files(incomplete)


def _files(incomplete: str) -> list[str]:
    """The shell offers these by itself only if we offer nothing."""
    return sorted(glob.glob(f"{glob.escape(incomplete)}*"))  # noqa: PTH207
