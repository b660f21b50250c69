"""On a Ray cluster's head: checks a run that has arrived there, and fills in its folder.

Usage: python -m tunewell.workflows.ray_head RUN WORKERS [key=value ...]
A refusal goes to standard output.
"""

import sys
from pathlib import Path

from tunewell import tracking
from tunewell.errors import Failed, Refused
from tunewell.job import loading
from tunewell.models.libraries import quiet_libraries
from tunewell.prepare.examples import prepare
from tunewell.prepare.inputs import open_inputs
from tunewell.runs.folder import RunFolder
from tunewell.tracking import uploaders
from tunewell.workflows import new_run
from tunewell.workflows.merge import request


def admit(folder: RunFolder, workers: int, overrides: tuple[str, ...]) -> None:
    setup = folder.read("setup")
    if folder.read("status")["state"] == "succeeded":
        uploaders.catch_up(folder, request.job_of(folder, overrides))
    elif order := setup.get("merge_order"):
        asked = request.open_request(
            order["source"], order["overrides"], folder.path.name, folder.path.parent, placed=True
        )
        asked.job.ray = request.job_of(folder, ()).ray
        tracking.require(asked.job, curves=False)
        request.store(asked, folder)
    elif "merge" not in setup:
        inputs = open_inputs(loading.load(folder.job, *overrides))
        with quiet_libraries():
            prepared = prepare(inputs, setup.get("fingerprints"))
        new_run.require_means(prepared, workers, overrides if setup else None)
        if not setup:
            new_run.fill(prepared, folder)
        paths = [prepared.spec.source.name, prepared.spec.source.root.name]
        paths += [path for source in prepared.job.data.sources().values() for path in source.path]
        needs = {"paths": [path for path in paths if path[0] == "/" and Path(path).exists()]}
        folder.write("setup", folder.read("setup") | {"needs": needs})


if __name__ == "__main__":
    try:
        admit(RunFolder(Path(sys.argv[1])), int(sys.argv[2]), tuple(sys.argv[3:]))
    except (Refused, Failed) as refusal:
        print(refusal)
        sys.exit(2)
