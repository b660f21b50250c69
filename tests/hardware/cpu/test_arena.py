"""The allocator of large tensors. It lasts as long as its process, so tests start their own."""

import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="needs Linux and g++"
)
START = """
import os, random, resource, threading, torch
from tunewell.hardware import machine
from tunewell.hardware.cpu import arena
early, MIB = torch.ones(2**20), 2**20
"""
USE = """
arena.use(True)
assert arena.installed()
first = torch.empty(MIB).data_ptr()

def churn(seed):
    draw, live = random.Random(seed), []
    for mark in range(1500):
        live.append((torch.full([draw.choice([0, 7, 2**14, draw.randrange(10**5)])], mark), mark))
        assert live[-1][0].data_ptr() % 64 == 0
        while len(live) > draw.randrange(200):
            tensor, own = live.pop(draw.randrange(len(live)))
            assert (tensor == own).all()
    finished.append(seed)

finished, threads = [], [threading.Thread(target=churn, args=[seed]) for seed in range(3)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
assert len(finished) == 3
assert torch.empty(256 * MIB).data_ptr() == first, "the gaps have joined again"
assert early.resize_(2 * MIB)[:MIB].sum() == MIB

if not (child := os.fork()):
    os._exit(torch.empty(MIB).data_ptr() == 0)
assert os.waitpid(child, 0)[1] == 0

large, last = torch.ones(64 * MIB), torch.ones(64 * MIB)
held = machine.resident_memory()
del large
assert machine.resident_memory() > held - 10 * MIB
arena.use(False)
assert machine.resident_memory() < held - 240 * MIB and last.min() == 1
del last
assert machine.resident_memory() < held - 490 * MIB

arena.use(True)
try:
    torch.empty(2**55)
except RuntimeError as error:
    print(error)
"""


def python(code):
    done = subprocess.run([sys.executable, "-c", START + code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_tensors_never_overlap_and_their_memory_is_reused_or_given_back():
    assert "can't allocate memory" in python(USE)


@pytest.mark.integration
@pytest.mark.parametrize(
    "obstacle",
    [
        "resource.setrlimit(resource.RLIMIT_AS, (2**40, 2**40))",
        "os.environ.update(PATH='', TUNEWELL_CACHE=os.environ['TUNEWELL_CACHE'] + '/empty')",
    ],
    ids=["addresses are limited", "no compiler"],
)
def test_some_machines_do_without(obstacle):
    code = f"{obstacle}; arena.use(True); print(arena.installed(), int(torch.ones(MIB).sum()))"
    assert python(code).split() == ["False", "1048576"]
