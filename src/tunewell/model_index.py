"""Caches transformers' index of which file defines which model class.

To make it, transformers reads the source of all its models, twice in every process, which takes
about a second. `late_imports` puts `cached` in its place.
"""

import fnmatch
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import xxhash

from tunewell.files import cache_folder, read_json, write_json

# For each set of required libraries, the modules that need them, and each module's public names.
Index = dict[frozenset[str], dict[str, set[str]]]


def cached(scan: Callable[..., Index]) -> Callable[..., Index]:
    """Wraps `define_import_structure`. The scan of a single model's folder is left as it is."""

    def look_up(module_path: str | Path, prefix: str | None = None) -> Index:
        path = Path(module_path)
        folder = path.parent if path.name == "__init__.py" else path
        if folder.parts[-2:] != ("transformers", "models"):
            return scan(module_path, prefix)
        file = cache_folder() / "machines" / f"models-{_fingerprint(folder)}.json"
        try:
            stored = read_json(file)
        except (OSError, ValueError):
            stored = [
                (sorted(libraries), {module: sorted(names) for module, names in modules.items()})
                for libraries, modules in scan(folder).items()
            ]
            with suppress(OSError):
                file.parent.mkdir(parents=True, exist_ok=True)
                write_json(file, stored)
        start = f"{prefix}." if prefix else ""
        return {
            frozenset(libraries): {start + module: set(names) for module, names in modules.items()}
            for libraries, modules in stored
        }

    return look_up


@cache
def _fingerprint(folder: Path) -> str:
    """Changes when any source file below the folder is added, removed or edited."""
    digest = xxhash.xxh3_64()
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for name in sorted(fnmatch.filter(names, "*.py")):
            stat = os.stat(f"{parent}/{name}")  # noqa: PTH116, since Path takes twice as long
            digest.update(os.fsencode(f"{parent}/{name} {stat.st_size} {stat.st_mtime_ns}"))
    return digest.hexdigest()
