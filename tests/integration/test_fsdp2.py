import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.integration


def test_the_fast_path_gives_the_plain_gradients_on_two_sharded_workers(model, tmp_path):
    here = Path(__file__).parent
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = os.environ | {
        "PYTHONPATH": str(here.parent),
        "GLOO_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": "1",
    }
    workers = []
    for rank in "01":
        (tmp_path / rank).mkdir()
        words = [here / "fsdp2_worker.py", rank, tmp_path / "store", model("bert"), model("gemma2")]
        workers.append(
            subprocess.Popen(
                [sys.executable, *words], cwd=rank, env=env, stdout=subprocess.PIPE, text=True
            )
        )
    try:
        printed = [worker.communicate(timeout=180)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0]
    assert [text.count("equal") for text in printed] == [4, 4]
