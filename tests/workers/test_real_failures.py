"""`doctor` on what plain torch programs print when they really fail."""

import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import tunewell
from workers.sameness import ENV

pytestmark = pytest.mark.workers
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--master-addr=127.0.0.1",
    "--master-port=29611",
]
JOIN = """
import datetime, os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
hasty = dist.new_group(timeout=datetime.timedelta(seconds=3))
"""
LONELY = """
import datetime, torch.distributed as dist
dist.TCPStore("127.0.0.1", 29612, 2, True, datetime.timedelta(seconds=1))
"""
SMALL = "mount -t tmpfs -o size=64k small {} && exec {} job.py"


def started(command, program):
    Path("job.py").write_text(program)
    with open("job.log", "w") as log:
        return subprocess.Popen(command, env=ENV, stdout=log, stderr=log)


def found(process):
    assert process.wait(timeout=120) != 0
    return [(cause["id"], cause["rank"]) for cause in tunewell.doctor("job.log")["causes"]]


@pytest.mark.parametrize(
    ("workers", "program", "expected"),
    [
        (
            2,
            "time.sleep(60 * dist.get_rank())\ndist.all_reduce(torch.ones(1), group=hasty)",
            ("collective-timeout", 0),
        ),
        (2, "dist.barrier() if dist.get_rank() == 0 else os.kill(os.getpid(), 9)", ("killed", 1)),
    ],
    ids=["late", "killed"],
)
def test_a_workers_failure_is_named_with_its_rank(workers, program, expected):
    assert found(started([*TORCHRUN, f"--nproc-per-node={workers}", "job.py"], JOIN + program)) == [
        expected
    ]


def test_a_port_in_use_and_a_node_that_never_comes():
    with socket.create_server(("127.0.0.1", 29611)):
        assert found(started([*TORCHRUN, "job.py"], "")) == [("port-in-use", None)]
    assert found(started([sys.executable, "job.py"], LONELY)) == [("rendezvous-timeout", None)]


def test_a_closed_terminal():
    process = started([*TORCHRUN, "job.py"], "import time\nopen('up', 'w')\ntime.sleep(100)")
    while not Path("up").exists():
        assert process.poll() is None
        time.sleep(0.1)
    process.send_signal(signal.SIGHUP)
    assert [name for name, _ in found(process)] == ["terminal-closed"]


@pytest.mark.parametrize(
    ("folder", "program", "name"),
    [("/dev/shm", "torch.ones(2**20).share_memory_()", "shm-too-small"),
     ("small", "open('small/a', 'wb', 0).writelines([bytes(2**20)] * 2)", "disk-full"),
     ("small", "torch.save(torch.ones(2**20), 'small/a')", "checkpoint-write-failed")],
)  # fmt: skip
def test_a_full_disk_is_told_from_full_shared_memory(folder, program, name):
    Path("small").mkdir()
    command = ["unshare", "--mount", "sh", "-c", SMALL.format(folder, sys.executable)]
    assert found(started(command, f"import torch\n{program}")) == [(name, None)]
