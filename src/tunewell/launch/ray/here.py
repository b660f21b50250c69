"""Ray clusters on this machine: on loopback, behind a token, each known by its own processes."""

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

from tunewell.errors import Failed, Refused, require_extra
from tunewell.files import cache_folder, read_json, write_json
from tunewell.job.secrets import is_secret
from tunewell.launch.ray.jobs import Cluster, Gone, Unanswered, direct
from tunewell.launch.ray.manifest import Spec

FORMAT = 1
SECONDS_TO_START = 240
SECONDS_TO_END = 20


def names() -> list[str]:
    return sorted(file.parent.name for file in _home("").glob("*/cluster.json"))


def _home(name: str) -> Path:
    return cache_folder().absolute() / "clusters" / name


def create(spec: Spec) -> dict[str, Any]:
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
    head, dashboard, *agents = _free_ports(2 + spec.workers)
    record: dict[str, Any] = {
        "format": FORMAT,
        "address": f"http://127.0.0.1:{dashboard}",
        "size": {"nodes": spec.workers, "cpu": spec.cpu, "gpu": spec.gpu},
        "scratch": tempfile.mkdtemp(prefix="ray-", dir="/tmp"),  # a socket's path must be short
        "processes": [],
    }
    first = ["--head", f"--port={head}", f"--temp-dir={record['scratch']}", "--disable-usage-stats"]
    first += ["--dashboard-host=127.0.0.1", f"--dashboard-port={dashboard}"]
    try:
        for node, agent in enumerate(agents):
            options = [f"--address=127.0.0.1:{head}"] if node else first
            _start_node(spec, record, node, [*options, f"--dashboard-agent-listen-port={agent}"])
    except BaseException:
        write_json(home / "cluster.json", record)
        delete(spec.name)
        raise
    return described(spec.name)


def _start_node(spec: Spec, record: dict[str, Any], node: int, options: list[str]) -> None:
    import psutil

    home = _home(spec.name)
    # Each run brings its own credentials.
    env = {k: v for k, v in os.environ.items() if not is_secret(k, v) and k != "RAY_ADDRESS"} | {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(home / "token"),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "PYTHONUNBUFFERED": "1",
    }
    if spec.gpu:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        every = visible.split(",") if visible else [*map(str, range(spec.gpu * spec.workers))]
        env["CUDA_VISIBLE_DEVICES"] = ",".join(every[node * spec.gpu :][: spec.gpu])
    command = [
        sys.executable,
        "-P",
        "-m",
        "tunewell.launch.ray.loopback",
        *options,
        "--log-color=false",
    ]
    command += [f"--num-cpus={spec.cpu}", f"--num-gpus={spec.gpu}"]
    command += ["--object-store-memory=100000000", "--min-worker-port=0", "--max-worker-port=0"]
    with (log := home / f"node-{node}.txt").open("wb") as output:
        process = subprocess.Popen(
            command, env=env, cwd=home, stdin=subprocess.DEVNULL, stdout=output, stderr=output,
            start_new_session=True,
        )  # fmt: skip
    record["processes"].append([process.pid, psutil.Process(process.pid).create_time()])
    write_json(home / "cluster.json", record)
    deadline = time.monotonic() + SECONDS_TO_START
    while not (b"Ray runtime started" in log.read_bytes() and _answers(spec.name)):
        if process.poll() is not None or time.monotonic() > deadline:
            last = "\n".join(log.read_text(errors="replace").splitlines()[-8:])
            raise Failed(f"Ray did not start. Its last words:\n{last}")
        time.sleep(0.3)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def _record(name: str) -> dict[str, Any]:
    try:
        return dict(read_json(_home(name) / "cluster.json"))
    except FileNotFoundError:
        raise Gone(f"there is no cluster {name} on this machine") from None


def _processes(name: str) -> list[Any]:
    """Those that still run. A process's number alone could have passed to another."""
    import psutil

    found = []
    for number, started in _record(name)["processes"]:
        with suppress(psutil.Error):
            process = psutil.Process(number)
            if abs(process.create_time() - started) < 2 and process.status() != "zombie":
                found.append(process)
    return found


def _answers(name: str) -> bool:
    with suppress(Unanswered):
        reach(name).jobs()
        return True
    return False


def reach(name: str) -> Cluster:
    if not _processes(name):
        raise Gone(f"the cluster {name} has stopped")
    token = (_home(name) / "token").read_text()
    return Cluster(name, direct(_record(name)["address"]), token, is_local=True)


def described(name: str) -> dict[str, Any]:
    record = _record(name)
    facts = {"name": name, "where": "local", **record["size"], "address": record["address"]}
    if not (alive := len(_processes(name))):
        return facts | {"state": "stopped", "reason": "Its processes are gone. Create it again."}
    return facts | {"nodes": alive, "state": "running" if _answers(name) else "pending"}


def delete(name: str) -> None:
    import psutil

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
