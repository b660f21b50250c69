"""Starts and stops Ray clusters on this machine, which listen on loopback and require a token.

Each cluster's record lists its processes, so that no other Ray process is touched.
"""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil

from tunewell.errors import Failed, Refused, require_extra
from tunewell.files import cache_folder, read_json, write_json
from tunewell.job.secrets import is_secret
from tunewell.launch.ray.jobs import Cluster, Gone, Unanswered, direct
from tunewell.launch.ray.manifest import Spec

FORMAT = 1
SECONDS_TO_START = 240
SECONDS_TO_END = 20


def names() -> list[str]:
    """Lists the local clusters, whether or not they still run."""
    return sorted(file.parent.name for file in _home("").glob("*/cluster.json"))


def _home(name: str) -> Path:
    return cache_folder().absolute() / "clusters" / name


def create(spec: Spec) -> dict[str, Any]:
    """Starts a cluster of `spec.workers` nodes, and returns it as `describe` does."""
    require_extra("ray", "A local cluster")
    if spec.name in names():
        if _processes(spec.name):
            raise Refused(f"There is a cluster {spec.name} already. Choose another name.")
        delete(spec.name)
    home = _home(spec.name)
    home.mkdir(parents=True, exist_ok=True)
    home.chmod(0o700)
    (home / "token").touch(0o600)
    (home / "token").write_text(secrets.token_hex(32))
    head_port, dashboard_port, *agent_ports = _free_ports(2 + spec.workers)
    record: dict[str, Any] = {
        "format": FORMAT,
        "address": f"http://127.0.0.1:{dashboard_port}",
        "size": {"nodes": spec.workers, "cpu": spec.cpu, "gpu": spec.gpu},
        "scratch": tempfile.mkdtemp(prefix="ray-", dir="/tmp"),  # a socket's path must be short
        "processes": [],  # each node's process id and start time
    }
    head_options = [
        "--head",
        f"--port={head_port}",
        f"--temp-dir={record['scratch']}",
        "--disable-usage-stats",
        "--dashboard-host=127.0.0.1",
        f"--dashboard-port={dashboard_port}",
    ]
    try:
        for node, agent_port in enumerate(agent_ports):
            options = head_options if node == 0 else [f"--address=127.0.0.1:{head_port}"]
            agent_option = f"--dashboard-agent-listen-port={agent_port}"
            _start_node(spec, record, node, [*options, agent_option])
    except BaseException:
        write_json(home / "cluster.json", record)
        delete(spec.name)
        raise
    return describe(spec.name)


def _start_node(spec: Spec, record: dict[str, Any], node: int, options: list[str]) -> None:
    """Starts one node, adds its process to `record`, and waits until Ray is up there."""
    home = _home(spec.name)
    command = [
        sys.executable,
        "-P",
        "-m",
        "tunewell.launch.ray.loopback",
        *options,
        "--log-color=false",
        f"--num-cpus={spec.cpu}",
        f"--num-gpus={spec.gpu}",
        "--object-store-memory=100000000",
        "--min-worker-port=0",
        "--max-worker-port=0",
    ]
    log = home / f"node-{node}.txt"
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            env=_node_env(spec, node),
            cwd=home,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    record["processes"].append([process.pid, psutil.Process(process.pid).create_time()])
    write_json(home / "cluster.json", record)

    deadline = time.monotonic() + SECONDS_TO_START
    while not (b"Ray runtime started" in log.read_bytes() and _answers(spec.name)):
        if process.poll() is not None or time.monotonic() > deadline:
            last_lines = "\n".join(log.read_text(errors="replace").splitlines()[-8:])
            raise Failed(f"Ray did not start. Its log ends with:\n{last_lines}")
        time.sleep(0.3)


def _node_env(spec: Spec, node: int) -> dict[str, str]:
    # Secrets are left out, since each run brings its own.
    env = {name: value for name, value in os.environ.items() if not is_secret(name, value)}
    env.pop("RAY_ADDRESS", None)
    env |= {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(_home(spec.name) / "token"),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "PYTHONUNBUFFERED": "1",
    }
    if spec.gpu:
        devices = [str(index) for index in range(spec.gpu * spec.workers)]
        if os.environ.get("CUDA_VISIBLE_DEVICES"):
            devices = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        first = node * spec.gpu
        env["CUDA_VISIBLE_DEVICES"] = ",".join(devices[first : first + spec.gpu])
    return env


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def _record(name: str) -> dict[str, Any]:
    try:
        return dict(read_json(_home(name) / "cluster.json"))
    except FileNotFoundError:
        raise Gone(f"there is no cluster {name} on this machine") from None


def _processes(name: str) -> list[psutil.Process]:
    """Returns the nodes' processes that still run, the head's first."""
    running = []
    for pid, start_time in _record(name)["processes"]:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            # The id alone could have passed to another process.
            is_ours = abs(process.create_time() - start_time) < 2
            if is_ours and process.status() != psutil.STATUS_ZOMBIE:
                running.append(process)
    return running


def _answers(name: str) -> bool:
    with suppress(Unanswered):
        reach(name).jobs()
        return True
    return False


def reach(name: str) -> Cluster:
    """Returns a client of the cluster's Jobs API. Raises `Gone` if it has stopped."""
    if not _processes(name):
        raise Gone(f"the cluster {name} has stopped")
    token = (_home(name) / "token").read_text()
    return Cluster(name, direct(_record(name)["address"]), token, is_local=True)


def describe(name: str) -> dict[str, Any]:
    """Returns the cluster's row of `tunewell cluster list`."""
    record = _record(name)
    facts = {"name": name, "where": "local", **record["size"], "address": record["address"]}
    alive = len(_processes(name))
    if not alive:
        return facts | {"state": "stopped", "reason": "Its processes are gone. Create it again."}
    return facts | {"nodes": alive, "state": "running" if _answers(name) else "pending"}


def delete(name: str) -> None:
    """Ends the cluster's processes, and removes its files."""
    for node in reversed(_processes(name)):  # the head goes last
        with suppress(psutil.Error):
            family = [node, *node.children(recursive=True)]
            node.terminate()
            deadline = time.monotonic() + SECONDS_TO_END
            while node in _processes(name) and time.monotonic() < deadline:
                time.sleep(0.1)
            for process in family:
                with suppress(psutil.Error):
                    process.kill()
    shutil.rmtree(_record(name)["scratch"], ignore_errors=True)
    shutil.rmtree(_home(name))
