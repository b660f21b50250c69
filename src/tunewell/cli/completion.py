"""What the Tab key offers for a command's arguments."""

import glob
from pathlib import Path


def runs(incomplete: str) -> list[str]:
    """Return the shell completions for a run's name, from the runs under runs/."""
    from tunewell.runs.folder import runs_in

    names = [path.name for path in runs_in(Path("runs")) if path.name.startswith(incomplete)]
    return _with_files(names, incomplete)


def keys(incomplete: str) -> list[str]:
    """Return the shell completions for a job's key, once a letter has been typed."""
    from tunewell.job.loading import known_keys

    names = [key for key in known_keys() if incomplete and key.startswith(incomplete)]
    return _with_files(names, incomplete)


def _with_files(names: list[str], incomplete: str) -> list[str]:
    """Add the matching file names to a list of completions, unless it is empty.

    The shell offers files by itself only if it gets no other completions.
    """
    if not names:
        return []
    return names + sorted(glob.glob(f"{glob.escape(incomplete)}*"))  # noqa: PTH207
