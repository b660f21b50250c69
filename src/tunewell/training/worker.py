"""The entry point of a worker process. A launcher starts one for each worker.

Usage: python -m tunewell.training.worker RUN [key=value ...]
"""

import gc
import os
import sys
from pathlib import Path

from tunewell import console
from tunewell.errors import Failed, Interrupted, Refused
from tunewell.launch.agent import end_with_parent
from tunewell.runs import consent
from tunewell.runs.folder import RunFolder
from tunewell.runs.stopping import stop_requests


def main(run: str, *overrides: str) -> int:
    """Train this worker's share of a run, and return the process's exit status.

    Messages go to the run's log and to the launcher. They skip standard error, because that is
    redirected to the log as well, and each line would appear twice.
    """
    end_with_parent()
    gc.set_threshold(20_000)  # fewer garbage collections while torch is imported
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
            return 0  # torchrun treats any other exit status as a crash.
        except (Failed, Refused):
            return 1
    return 0


if __name__ == "__main__":
    status = main(*sys.argv[1:])
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # after a fault, closing the process group could wait for ever
