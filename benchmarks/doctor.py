"""How long `tunewell doctor` takes on a gigabyte of log whose last line holds the cause."""

import tempfile
import time
from pathlib import Path

from measure import header, peak_gib, row

LINES = "".join(
    f"[rank{n % 8}]: {{'loss': {2 - n / 9000:.4f}, 'grad_norm': 1.{n}, 'learning_rate': 2e-05}}\n"
    f"node{n % 3}:{n}:{n} [0] NCCL INFO Channel 0{n % 4}/0 : 1[1] -> 2[2] via P2P/IPC/read\n"
    for n in range(8000)
).encode()

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "job.log")
        with log.open("wb") as file:
            file.writelines([LINES] * (10**9 // len(LINES) + 1))
            file.write(b"[rank3]: torch.OutOfMemoryError: CUDA out of memory.\n")
        started = time.perf_counter()
        peak = peak_gib("-m", "tunewell", "doctor", log)
        header("log", "seconds", "GiB")
        row("1 GB", f"{time.perf_counter() - started:.1f}", f"{peak:.2f}")
