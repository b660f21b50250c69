"""Runs a run's workers on this machine, shows what they say, and ends as they do."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tunewell.console import Replay, log, warn
from tunewell.errors import Failed, Interrupted, Refused
from tunewell.runs import endings, watch
from tunewell.runs.folder import RunFolder
from tunewell.runs.stopping import stop_requests

SECONDS_AFTER_A_FAULT = 2 * watch.GRACE_SECONDS


def run(folder: RunFolder, workers: int, overrides: Sequence[str], env: dict[str, str]) -> None:
    while not _attempt(folder, workers, overrides, env):
        pass


def _attempt(
    folder: RunFolder, workers: int, overrides: Sequence[str], env: dict[str, str]
) -> bool:
    """False if memory ran out, and another attempt is to follow."""
    with folder.launching() as earlier, tempfile.TemporaryDirectory() as scratch:
        meeting, private = private_meeting(scratch)
        own = {"TUNEWELL_PARENT": str(os.getpid()), "TUNEWELL_RELAY": f"{scratch}/relay"}
        command = [
            sys.executable,
            "-P",
            "-m",
            "tunewell.launch.agent",
            str(workers),
            str(folder.path),
        ]
        with folder.log.open("ab") as output:
            # In a session of its own, since torchrun answers Ctrl-C by killing, too soon to save.
            agent = subprocess.Popen(
                [*command, *overrides, "--", *meeting],
                env=dict(os.environ) | private | env | own,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        impatient = False
        try:
            _follow(agent, folder, Path(own["TUNEWELL_RELAY"]))
        except KeyboardInterrupt:
            impatient = True
        finally:
            if agent.poll() is None:
                os.killpg(agent.pid, signal.SIGKILL)
            agent.wait()
        fault = watch.first_fault(folder)
        if fault and fault.out_of_memory and not impatient and not folder.stop_request():
            with folder.owned(wait=30):  # once the first worker has gone
                warn(fault.headline)
            return False
        with endings.diagnosed(folder):
            _conclude(folder, earlier, impatient, agent.returncode)
    return True


def private_meeting(scratch: str) -> tuple[list[str], dict[str, str]]:
    """torchrun's options and variables for meeting by files and loopback, with no open port."""
    options = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
    options += [f"--rdzv-endpoint={scratch}/agents", f"--log-dir={scratch}/logs"]
    env = {"TUNEWELL_STORE": f"{scratch}/store", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        env[name] = os.environ.get(name, socket.if_indextoname(1))
    return options, env


def _follow(agent: subprocess.Popen[bytes], folder: RunFolder, relay: Path) -> None:
    deadline = None
    with stop_requests() as stop, Replay(relay) as replay:
        while agent.poll() is None and (deadline is None or time.monotonic() < deadline):
            time.sleep(0.1)
            replay.catch_up()
            if stop.is_set():
                with suppress(OSError):
                    folder.request_stop("interrupt")
            if deadline is None and watch.first_fault(folder):
                deadline = time.monotonic() + SECONDS_AFTER_A_FAULT


def _conclude(folder: RunFolder, earlier: dict[str, object], impatient: bool, code: int) -> None:
    """Records the end where the first worker could not."""
    with folder.owned(wait=30):
        status, fault = folder.read("status"), watch.first_fault(folder)
        if status["state"] == "succeeded":
            return
        if fault and fault.refused:
            folder.write("status", earlier)
            raise Refused(fault.message)
        if status["state"] in ("interrupted", "cancelled"):
            raise Interrupted(endings.stopped(folder))
        if impatient:
            folder.set_status(state="interrupted")
            raise Interrupted(endings.stopped(folder))
        silent = endings.failure(folder, f"The workers ended without a word (exit status {code})")
        message = fault.message if fault else status.get("reason") or silent
        with suppress(OSError):
            folder.set_status(state="failed", reason=message)
            if message != status.get("reason"):
                log(message)
        raise Failed(message)
