"""Starts one node's workers on a run folder, by replacing this process with torchrun.

Usage: python -m tunewell.launch.agent WORKERS RUN [key=value ...] -- [torchrun's options]
"""

import ctypes
import os
import signal
import sys
import threading
import time

from tunewell.hardware import machine

PR_SET_PDEATHSIG = 1


def end_with_parent() -> None:
    """Arrange for this process to be killed when its parent ends, however that happens."""
    parent = int(os.environ.get("TUNEWELL_PARENT") or os.getppid())
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # This survives exec.
        if os.getppid() != parent:  # The parent has ended already.
            os._exit(1)
        return

    def wait() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def main(words: list[str]) -> None:
    """Replace this process with torchrun. `words` is WORKERS RUN [key=value ...] -- [options]."""
    if "TUNEWELL_PARENT" in os.environ:  # under Slurm, Slurm ends the job's processes
        end_with_parent()
    separator = words.index("--")
    workers, *arguments = words[:separator]
    options = words[separator + 1 :]
    os.environ["TUNEWELL_PARENT"] = str(os.getpid())
    os.environ.setdefault("OMP_NUM_THREADS", str(machine.usable_cores(int(workers))))
    torchrun = [sys.executable, "-P", "-m", "torch.distributed.run", f"--nproc-per-node={workers}"]
    os.environ["PYTHONSAFEPATH"] = "1"  # Otherwise a user's file could shadow a module.
    os.execv(sys.executable, [*torchrun, *options, "-m", "tunewell.training.worker", *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
