"""A run's Ray job: it takes the run in, has it checked, places its workers, and restarts them.

Usage, by Ray's Jobs API: python -m tunewell.launch.ray.driver SUBMISSION
"""

import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.experimental import internal_kv

from tunewell.errors import Refused
from tunewell.job.schema import Compute, Ray
from tunewell.launch import local
from tunewell.launch.ray import mirror, nodes
from tunewell.launch.ray.shapes import Shape, share
from tunewell.launch.ray.submission import PROTOCOL
from tunewell.runs import endings, watch
from tunewell.runs.folder import GOING, RunFolder, is_run

SECONDS_BEFORE_QUEUED = 4  # for which the user waits to hear that the nodes are fit
SECONDS_FOR_A_NODE = 120


def take(submission: str, number: int) -> bytes:
    key = f"gcs://{submission}-{number}.zip"
    content: bytes = internal_kv._internal_kv_get(key)
    internal_kv._internal_kv_del(key)
    return content


def arrive(submission: str, order: dict[str, Any]) -> tuple[RunFolder, bool]:
    """Also says whether the user's machine sees this very folder."""
    folder = RunFolder(Path(order["folder"]))
    with tempfile.TemporaryFile() as archive:
        for number in range(1, order["parcels"] + 1):
            archive.write(take(submission, number))
        if order["protocol"] != PROTOCOL:
            raise Refused("The cluster has another release of tunewell. Install the same on both.")
        if is_run(folder.path) and folder.read("status")["created"] == order["created"]:
            return folder, folder.read("ray").get("submission") == submission
        if not order["parcels"]:
            raise Refused(f"The cluster has no run at {folder.path}. Resume it where it ran.")
        try:
            folder.path.mkdir(parents=True)
            zipfile.ZipFile(archive).extractall(folder.path)
        except FileExistsError:
            raise Refused(f"{folder.path} is in use on the cluster. Choose another name.") from None
        except OSError as error:
            raise Refused(
                f"{folder.path} can't be created on the cluster: {error.strerror}. "
                "Set ray.storage to a folder that all its nodes share."
            ) from None
    return folder, False


class Driver:
    def __init__(self, folder: RunFolder, order: dict[str, Any], mounted: bool) -> None:
        self._folder, self._order, self._teller = (
            folder,
            order,
            mirror.MirrorWriter(folder, not mounted),
        )
        self._settings, self._compute = Ray(**order["ray"]), Compute(**order["compute"])
        self._promised = [Shape(*shape) for shape in order["promised"]]
        self._stop, self._restarts, self.accepted = threading.Event(), 0, False
        signal.signal(signal.SIGTERM, lambda *_: self._stop.set())

    def run(self) -> None:
        shape, workers = share(self._settings, self._compute, nodes.shapes(self._promised))
        self._admit(workers * self._settings.nodes)
        while self._folder.read("status")["state"] != "succeeded":
            placement, loss = self._place(shape), None
            try:
                if not self._is_cancelled():
                    loss = self._attempt(placement, workers)
            except RayError as error:
                loss = f"A node was lost ({type(error).__name__})"
            finally:
                placement.release()
            if not self._conclude(loss):
                break
        self._accept()
        self._teller.tell()

    def fail(self, reason: str) -> None:
        with self._folder.owned(wait=60):
            self._folder.set_status(state="failed", reason=reason)
        self._teller.tell()

    def _admit(self, workers: int) -> None:
        """In a process of its own, which gives back the memory that torch takes."""
        words = ["tunewell.workflows.ray_head", str(self._folder.path), str(workers)]
        command = [sys.executable, "-P", "-m", *words, *self._order["overrides"]]
        with self._folder.log.open("ab") as log, tempfile.TemporaryFile("w+") as said:
            env = dict(os.environ) | self._order["env"]
            process = subprocess.Popen(command, env=env, stdout=said, stderr=log)
            while process.poll() is None:
                self._pause()
            said.seek(0)
            if process.returncode and not self._is_cancelled():
                last = self._folder.log_since(0).strip().rpartition("\n")[2]
                crashed = (
                    f"Checking the job on the cluster's head failed ({last}). Give it more memory."
                )
                raise Refused(said.read().strip() if process.returncode == 2 else crashed)

    def _place(self, shape: Shape) -> nodes.Placement:
        """The result doesn't depend on the workers, so fewer do if no node is to come back."""

        def count() -> int:
            left = sum(node.holds(shape) for node in nodes.shapes(self._promised))
            return max(1, min(self._settings.nodes, left))

        folder, started, placement = self._folder, time.monotonic(), nodes.Placement(shape, count())
        with folder.owned(wait=60):
            shutil.rmtree(folder.workers, ignore_errors=True)
            folder.queue()
            while not placement.is_ready() and not self._is_cancelled():
                if (now := count()) != placement.count:
                    placement.release()
                    placement = nodes.Placement(shape, now)
                folder.set_status(reason=f"Waiting for {placement.count} x {shape}.")
                self._teller.tell()
                if time.monotonic() > started + SECONDS_BEFORE_QUEUED:
                    self._accept()
            folder.queue()
        return placement

    def _attempt(self, placement: nodes.Placement, workers: int) -> str | None:
        """Returns what was lost, if anything."""
        folder, count = self._folder, placement.count
        placement.occupy()
        paths = folder.read("setup").get("needs", {}).get("paths", [])
        found = placement.ask("survey", [(str(folder.path), paths)] * count, SECONDS_FOR_A_NODE)
        for node in (node for node in found if node["fault"]):
            raise Refused(f"The node {node['address']} {node['fault']}.")
        self._accept()
        with tempfile.TemporaryDirectory() as scratch:
            starts = [
                self._start(r, found, workers, placement.shape, scratch) for r in range(count)
            ]
            placement.ask("start", starts, SECONDS_FOR_A_NODE)
            deadline = None
            while deadline is None or time.monotonic() < deadline:
                codes = placement.ask("poll", [()] * count, SECONDS_FOR_A_NODE)
                if None not in codes:
                    break
                if deadline is None and (any(codes) or watch.first_fault(folder)):
                    deadline = time.monotonic() + local.SECONDS_AFTER_A_FAULT
                self._pause()
        if fault := watch.first_fault(folder):
            return fault.message.partition(". The details")[0] if fault.lost else None
        unfinished = folder.read("status")["state"] in GOING
        return "The workers ended without a word" if unfinished else None

    def _start(
        self, rank: int, found: list[dict[str, Any]], workers: int, shape: Shape, scratch: str
    ) -> tuple[Any, ...]:
        folder, head = self._folder, found[0]
        env = {"OMP_NUM_THREADS": str(max(1, shape.cpus // workers)), **self._order["env"]}
        meeting = [f"--nnodes={len(found)}", f"--node-rank={rank}"]
        meeting += [f"--master-addr={head['address']}", f"--master-port={head['port']}"]
        if self._order["one_machine"]:
            meeting, through_files = local.private_meeting(scratch)
            meeting, env = [*meeting, f"--nnodes={len(found)}"], env | through_files
        elif head["address"].startswith("127."):
            env["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
        words = [str(folder.path), *self._order["overrides"]]
        if "merge" in folder.read("setup"):
            words = ["tunewell.workflows.merge", *words]
        else:
            words = ["tunewell.launch.agent", str(workers), *words, "--", *meeting]
        return words, env, str(folder.log), bool(shape.gpus)

    def _conclude(self, loss: str | None) -> bool:
        """Records the attempt's end, and says whether another is to follow."""
        folder, most = self._folder, self._settings.restarts
        with folder.owned(wait=SECONDS_FOR_A_NODE):
            status, fault = folder.read("status"), watch.first_fault(folder)
            if status["state"] == "succeeded":
                return False
            if self._is_cancelled():
                folder.set_status(state="cancelled", reason=endings.stopped(folder))
                return False
            if status["state"] == "interrupted" and not fault:  # as when its pod is evicted
                loss = loss or "The workers were told to stop"
            if fault and fault.out_of_memory:
                self._say(fault.headline)
                folder.queue()
                return True
            if loss and self._restarts < most:
                self._restarts += 1
                self._say(f"{loss}. Starting again: {self._restarts} of at most {most} times.")
                folder.queue()
                return True
            reason = endings.failure(folder, loss) if loss else fault and fault.message
            reason = reason or status.get("reason", "")
            folder.set_status(state="failed", reason=reason)
            self._say(endings.diagnosis(folder, status.get("log_start", 0)) + reason)
        return False

    def _is_cancelled(self) -> bool:
        return self._stop.is_set() or self._folder.stop_request() == "cancel"

    def _pause(self) -> None:
        if self._stop.is_set():
            self._folder.request_stop("cancel")
        self._teller.tell()
        time.sleep(0.5)

    def _accept(self) -> None:
        if not self.accepted:
            self.accepted = True
            self._teller.tell()
            mirror.event("accepted", self._folder.log_size())

    def _say(self, text: str) -> None:
        with suppress(OSError), self._folder.log.open("a", encoding="utf-8") as log:
            print(text, file=log)


def main(submission: str) -> int:
    ray.init(address="auto", logging_level=logging.ERROR, log_to_driver=False)
    order, driver, unpacked = json.loads(take(submission, 0)), None, False
    try:
        folder, mounted = arrive(submission, order)
        unpacked = bool(order["parcels"]) and not mounted
        if not mounted:
            with folder.owned():
                folder.forget_stop_requests()
                if folder.read("status")["state"] != "succeeded":
                    folder.queue()
        mirror.event("arrived", mounted)
        (driver := Driver(folder, order, mounted)).run()
    except Refused as refusal:
        if driver and driver.accepted:
            driver.fail(str(refusal))
            return 1
        if unpacked:
            shutil.rmtree(folder.path)
        mirror.event("refused", str(refusal))
        return 2
    return int(folder.read("status")["state"] == "failed")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
