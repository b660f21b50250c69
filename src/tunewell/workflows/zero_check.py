"""Has DeepSpeed itself check a job's `zero_optimization`, before any worker starts.

That takes a process of its own: importing DeepSpeed fixes a device, and a login node has no GPU.
"""

import json
import os
import subprocess
import sys

from tunewell.console import warn
from tunewell.errors import Refused, listed
from tunewell.job import zero
from tunewell.job.schema import Job

INVALID = 10  # the exit status for a section that DeepSpeed refuses


def require_valid(job: Job) -> None:
    """Refuse a config file that DeepSpeed rejects, and warn of the parts that tunewell ignores."""
    file = job.compute.deepspeed.file if job.compute.deepspeed else None
    if not file:
        return
    checked = subprocess.run(
        [sys.executable, "-P", "-m", "tunewell.workflows.zero_check"],
        input=json.dumps(zero.section(job, hidden=64)),
        env=os.environ | {"DS_ACCELERATOR": "cpu"},
        capture_output=True,
        text=True,
    )
    if checked.returncode == INVALID:
        cause = checked.stdout.splitlines()[-1]
        raise Refused(f"{file}: DeepSpeed refuses zero_optimization{cause}. Correct or remove it.")
    ignored = zero.ignored_parts(job)
    if ignored:
        warn(f"{file}: tunewell does not use {listed(ignored)}. Remove what you don't need.")


def main() -> None:
    """Validate the ZeRO section on standard input. If it is invalid, print why and exit."""
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
    from pydantic import ValidationError

    try:
        DeepSpeedZeroConfig(**json.load(sys.stdin))
    except ValidationError as error:
        first = error.errors()[0]
        print("".join(f".{part}" for part in first["loc"]), f"({first['msg']})")
        sys.exit(INVALID)


if __name__ == "__main__":
    main()
