"""Starts a run's workers on this machine, relays their messages, and reports how they ended."""

import math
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
from typing import NamedTuple

from tunewell.console import Replay, log, warn
from tunewell.errors import Failed, Interrupted, Refused
from tunewell.launch.conclusion import SECONDS_AFTER_A_FAULT, Outcome, conclude
from tunewell.runs import endings, watch
from tunewell.runs.folder import RunFolder
from tunewell.runs.records import Status
from tunewell.runs.stopping import stop_requests


class Rendezvous(NamedTuple):
    """How torchrun's agents and workers find each other."""

    options: list[str]
    env: dict[str, str]


def run(folder: RunFolder, workers: int, overrides: Sequence[str], env: dict[str, str]) -> None:
    """Trains a run with worker processes, and starts them again if they run out of memory.

    Args:
        folder: The run's folder, which no process may have locked.
        workers: How many processes to start.
        overrides: `key=value` changes to the run's stored job.
        env: Variables for the workers, on top of this process's.

    Raises `Refused`, `Failed` or `Interrupted`, as training in this process would.
    """
    while True:
        with folder.launching() as earlier_status, tempfile.TemporaryDirectory() as scratch:
            relay = Path(scratch, "relay")
            agent = _start_agent(folder, workers, overrides, env, scratch, relay)
            aborted = _wait_for(agent, folder, relay)
            # Taking the folder's lock waits until the main worker has exited.
            with endings.diagnosed(folder), folder.owned(wait=30):
                if _conclude_attempt(folder, earlier_status, aborted, agent.returncode):
                    return


def private_rendezvous(scratch: str) -> Rendezvous:
    """Return torchrun settings that rendezvous through files in `scratch`, not a TCP store.

    Gloo and NCCL use the loopback interface by default, so no port is open to other machines.
    """
    options = [
        "--rdzv-backend=c10d",
        "--rdzv-conf=store_type=file",
        "--local-addr=127.0.0.1",
        f"--rdzv-endpoint={scratch}/agents",
        f"--log-dir={scratch}/logs",
    ]
    env = {"TUNEWELL_STORE": f"{scratch}/store", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    loopback = socket.if_indextoname(1)
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        env[name] = os.environ.get(name, loopback)
    return Rendezvous(options, env)


def _start_agent(
    folder: RunFolder,
    workers: int,
    overrides: Sequence[str],
    env: dict[str, str],
    scratch: str,
    relay: Path,
) -> subprocess.Popen[bytes]:
    rendezvous = private_rendezvous(scratch)
    command = [sys.executable, "-P", "-m", "tunewell.launch.agent", str(workers), str(folder.path)]
    launcher_env = {"TUNEWELL_PARENT": str(os.getpid()), "TUNEWELL_RELAY": str(relay)}
    with folder.log.open("ab") as output:
        # Keep Ctrl-C from torchrun, which would kill the workers before they have saved.
        return subprocess.Popen(
            [*command, *overrides, "--", *rendezvous.options],
            env=dict(os.environ) | rendezvous.env | env | launcher_env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )


def _wait_for(agent: subprocess.Popen[bytes], folder: RunFolder, relay: Path) -> bool:
    """Wait until the torchrun process ends. Return whether a second Ctrl-C aborted it."""
    try:
        _follow(agent, folder, relay)
    except KeyboardInterrupt:
        return True
    finally:
        if agent.poll() is None:
            os.killpg(agent.pid, signal.SIGKILL)
        agent.wait()
    return False


def _follow(agent: subprocess.Popen[bytes], folder: RunFolder, relay: Path) -> None:
    """Print the workers' messages until torchrun ends, and turn Ctrl-C into a stop request.

    Once a worker has reported an error, wait at most `SECONDS_AFTER_A_FAULT` more seconds.
    """
    deadline = math.inf
    with stop_requests() as stop, Replay(relay) as replay:
        while agent.poll() is None and time.monotonic() < deadline:
            time.sleep(0.1)
            replay.catch_up()
            if stop.is_set():
                with suppress(OSError):
                    folder.request_stop("interrupt")
            if deadline == math.inf and watch.first_fault(folder):
                deadline = time.monotonic() + SECONDS_AFTER_A_FAULT


def _conclude_attempt(
    folder: RunFolder, earlier_status: Status, aborted: bool, exit_code: int
) -> bool:
    """Work out how an attempt has ended, once its workers have exited.

    Return True if it has succeeded, and False if it ran out of memory and should be restarted. Any
    other ending raises `Refused`, `Interrupted` or `Failed`.
    """
    workers_stopped = folder.read_status().state in ("interrupted", "cancelled")
    end = conclude(
        folder,
        interrupted=aborted or workers_stopped,
        may_restart=not aborted and folder.stop_request() is None,
    )
    if end.outcome is Outcome.SUCCEEDED:
        return True
    if end.outcome is Outcome.OUT_OF_MEMORY:
        assert end.fault
        warn(end.fault.headline)
        return False
    if end.fault and end.fault.refused:
        folder.save(earlier_status)
        raise Refused(end.fault.message)
    if end.outcome is Outcome.INTERRUPTED:
        if not workers_stopped:
            folder.set_status(state="interrupted")
        raise Interrupted(endings.stopped(folder))

    cause = f"The workers ended unexpectedly (exit status {exit_code})"
    reason = end.reason or endings.failure(folder, cause)
    with suppress(OSError):  # the disk may be what failed
        end.record_failure(reason)
        if reason != end.status.reason:  # else the main worker has logged it
            log(reason)
    raise Failed(reason)
