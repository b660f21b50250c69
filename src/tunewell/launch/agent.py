"""Starts one node's workers on a run folder, through torch's launcher, which this becomes.

Usage: python -m tunewell.launch.agent WORKERS RUN [key=value ...] -- [torchrun's options]
"""

import ctypes
import os
import signal
import sys
import threading
import time

from tunewell.hardware import machine


def end_with_parent() -> None:
    """So that no process is left behind, however its parent ends."""
    parent = int(os.environ.get("TUNEWELL_PARENT") or os.getppid())
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG, which outlasts exec
        if os.getppid() != parent:
            os._exit(1)
        return

    def wait() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def main(words: list[str]) -> None:
    if "TUNEWELL_PARENT" in os.environ:  # under Slurm, that is Slurm's care
        end_with_parent()
    split = words.index("--")
    (workers, *arguments), options = words[:split], words[split + 1 :]
    os.environ["TUNEWELL_PARENT"] = str(os.getpid())
    os.environ.setdefault("OMP_NUM_THREADS", str(machine.usable_cores(int(workers))))
    launcher = [sys.executable, "-P", "-m", "torch.distributed.run", f"--nproc-per-node={workers}"]
    os.environ["PYTHONSAFEPATH"] = "1"  # or a user's file could stand in for a module
    os.execv(sys.executable, [*launcher, *options, "-m", "tunewell.training.worker", *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
