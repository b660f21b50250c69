"""Implements `trust`, which lists what a stored run would execute, read or send, and allows it."""

from pathlib import Path
from typing import Any

from tunewell.errors import Failed
from tunewell.files import cache_folder
from tunewell.job import stored
from tunewell.runs import consent
from tunewell.runs.folder import RunFolder, find


def trust(run: str, output: Path, agrees: bool) -> dict[str, Any]:
    """List what a stored run asks for that the user has not agreed to. With `agrees`, allow it.

    The result has the run's `path`, the list `asks`, and whether the run is now `trusted`.
    """
    folder = _find_run_or_sweep(run, output)
    asked = consent.untrusted(folder)
    asks = list(map(str, asked))
    clusters = {effect.value for effect in asked if effect.key == "ray.cluster"}
    ray_job = folder.read_ray()
    if ray_job and not consent.knows_cluster(ray_job.cluster):
        asks.append(f"send your Ray token to this cluster (ray.json: {ray_job.cluster!r})")
        clusters.add(ray_job.cluster)
    if agrees and not (consent.remember(folder) and all(map(consent.remember_cluster, clusters))):
        raise Failed(f"{cache_folder()} can't be written. Set TUNEWELL_CACHE to a folder that can.")
    return {"path": str(folder.path), "asks": asks, "trusted": agrees or not asks}


def _find_run_or_sweep(name: str, output: Path) -> RunFolder:
    """Return the folder of a run or a sweep. For a sweep, `best.yaml` serves as the job file."""
    for path in (Path(name), output / name):
        if stored.holds_records(path) and (path / "best.yaml").is_file():
            folder = RunFolder(path.absolute())
            if not folder.job.exists():
                folder.job = folder.path / "best.yaml"
                return folder
    return find(name, output)
