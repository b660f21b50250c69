"""Runs a merge on a Ray node: python -m tunewell.workflows.merge RUN [key=value ...]"""

import sys
from pathlib import Path

from tunewell import console
from tunewell.errors import Failed, Interrupted, Refused
from tunewell.launch.agent import end_with_parent
from tunewell.runs import consent
from tunewell.runs.folder import RunFolder


def main(run: str, *overrides: str) -> int:
    """Carry out the merge whose run folder is `run`, and return the process's exit code."""
    end_with_parent()  # before torch is imported, which takes seconds
    from tunewell.workflows.merge import attempt

    folder = RunFolder(Path(run))
    try:
        with console.relayed(None), console.transcribed() as transcript:
            attempt.resume(folder, consent.unchecked_job_of(folder, *overrides), transcript)
    except Refused as refusal:
        with folder.owned():
            folder.set_status(state="failed", reason=str(refusal))
        return 2
    except (Failed, Interrupted):
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
