"""What a launcher starts, once for each worker.

Usage: python -m tunewell.training.worker RUN [key=value ...]
"""

import gc
import os
import sys
from pathlib import Path

from tunewell import console, late_imports
from tunewell.errors import Failed, Interrupted, Refused
from tunewell.launch.agent import end_with_parent
from tunewell.runs import consent
from tunewell.runs.folder import RunFolder
from tunewell.runs.stopping import stop_requests


def main(run: str, *overrides: str) -> int:
    """Says things to the log and to the launcher, not to standard error, which is the log too."""
    end_with_parent()
    gc.set_threshold(20_000)  # as the command does
    late_imports.install()
    folder = RunFolder(Path(run))
    job = consent.unchecked_job_of(folder, *overrides)
    os.environ.update(job.env)
    relay = os.environ.get("TUNEWELL_RELAY")
    with stop_requests(quietly=True) as stop, console.relayed(Path(relay) if relay else None):
        from tunewell.engines.process_group import joined
        from tunewell.hardware import devices
        from tunewell.training import distributed

        devices.pin(job.compute, int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))
        try:
            with console.transcribed() as transcript:
                distributed.work(folder, overrides, joined(), transcript, stop)
        except Interrupted:
            return 0  # torchrun takes anything else for a crash
        except (Failed, Refused):
            return 1
    return 0


if __name__ == "__main__":
    status = main(*sys.argv[1:])
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # after a fault, closing the process group could wait for ever
