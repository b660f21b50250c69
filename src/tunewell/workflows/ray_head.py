"""On a Ray cluster's head: checks a run that has arrived there, and fills in its folder.

Usage: python -m tunewell.workflows.ray_head RUN WORLD_SIZE [key=value ...]
A refusal goes to standard output.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from tunewell import tracking
from tunewell.errors import Failed, Refused
from tunewell.models.loading.libraries import quiet_libraries
from tunewell.prepare.examples import prepare
from tunewell.prepare.inputs import open_inputs
from tunewell.runs import consent
from tunewell.runs.folder import RunFolder
from tunewell.runs.records import MergeOrder, NodeNeeds
from tunewell.tracking import uploaders
from tunewell.workflows import new_run
from tunewell.workflows.merge import request


def admit(folder: RunFolder, world_size: int, overrides: Sequence[str]) -> None:
    """Check a submitted run on the cluster, since the user's machine may lack torch and the data.

    For a run that has already succeeded, send its trackers whatever they still lack.
    """
    setup = folder.read_setup()
    if folder.read_status().state == "succeeded":
        uploaders.catch_up(folder, consent.unchecked_job_of(folder, *overrides))
    elif setup.merge_order:
        _admit_merge(folder, setup.merge_order)
    elif setup.kind == "training":
        _admit_training(folder, setup.fingerprints, world_size, overrides)


def _admit_merge(folder: RunFolder, order: MergeOrder) -> None:
    """Check a submitted merge of an adapter, and store its request in the run's folder."""
    merge = request.open_request(
        order.source, order.overrides, folder.path.name, folder.path.parent, has_folder=True
    )
    # The user's machine has resolved these, since it knows whether they trust the source.
    sent = consent.unchecked_job_of(folder)
    merge.job.ray, merge.job.track = sent.ray, sent.track
    tracking.require(merge.job, "merge")
    request.store(merge, folder)


def _admit_training(
    folder: RunFolder,
    fingerprints: dict[str, str] | None,
    world_size: int,
    overrides: Sequence[str],
) -> None:
    """Check a submitted job and its data, and record the paths that every node must see.

    `fingerprints` are the hashes that a resumed run has stored. They are None for a new run, whose
    folder is then filled in.
    """
    inputs = open_inputs(consent.unchecked_job_of(folder, *overrides))
    with quiet_libraries():
        prepared = prepare(inputs, fingerprints)
    if fingerprints is None:  # a new run
        new_run.require_runnable(prepared, world_size)
        new_run.fill(prepared, folder)
    else:
        new_run.require_runnable(prepared, world_size, overrides)

    names = [prepared.spec.source.name, prepared.spec.source.root.name]
    for source in prepared.job.data.all_sources():
        names += source.path
    paths = [name for name in names if Path(name).is_absolute() and Path(name).exists()]
    folder.update_setup(needs=NodeNeeds(paths=paths))


if __name__ == "__main__":
    try:
        admit(RunFolder(Path(sys.argv[1])), int(sys.argv[2]), sys.argv[3:])
    except (Refused, Failed) as refusal:
        print(refusal)
        sys.exit(2)
