"""The Ray job's driver, which unpacks a run, checks its job, and starts and restarts its workers.

Usage, by Ray's Jobs API: python -m tunewell.launch.ray.driver SUBMISSION
"""

import json
import logging
import math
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
from typing import IO, NamedTuple

import ray
from ray.exceptions import RayError
from ray.experimental import internal_kv

from tunewell.errors import Refused
from tunewell.job.schema import Compute, Ray
from tunewell.launch import local
from tunewell.launch.conclusion import SECONDS_AFTER_A_FAULT, Outcome, conclude
from tunewell.launch.ray import mirror, nodes
from tunewell.launch.ray.order import PROTOCOL, Order, package_name
from tunewell.launch.ray.shapes import NodeShape, share
from tunewell.runs import endings, watch
from tunewell.runs.folder import RunFolder, is_run

SECONDS_BEFORE_QUEUED = 4  # The user's command waits this long for the nodes to be reserved.
SECONDS_FOR_A_NODE = 120


class Arrival(NamedTuple):
    """A run's folder on the cluster, and whether the user's machine shares it."""

    folder: RunFolder
    mounted: bool  # whether the user's machine sees this very folder


def take_package(submission: str, number: int) -> bytes:
    """Returns one of the submission's uploads, and drops it from the head's memory."""
    key = f"gcs://{package_name(submission, number)}"
    content: bytes = internal_kv._internal_kv_get(key)
    internal_kv._internal_kv_del(key)
    return content


def receive(submission: str, archive: IO[bytes]) -> Order:
    """Fetch a submission's uploads, and return its `Order`, which says what to run.

    The zipped run folder, if one was sent, is written into `archive`.
    """
    content = json.loads(take_package(submission, 0))
    for number in range(1, content["parcels"] + 1):
        archive.write(take_package(submission, number))
    if content["protocol"] != PROTOCOL:
        raise Refused("The cluster has another release of tunewell. Install the same on both.")
    return Order.from_dict(content)


def arrive(submission: str, order: Order, archive: IO[bytes]) -> Arrival:
    """Find the run's folder on the cluster's storage, or else unpack `archive` there."""
    folder = RunFolder(Path(order.folder))
    if is_run(folder.path) and folder.read_status().created == order.created:
        # The user's machine has just written this submission into its own ray.json.
        ray_job = folder.read_ray()
        return Arrival(folder, mounted=ray_job is not None and ray_job.submission == submission)
    if not order.parcels:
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
    return Arrival(folder, mounted=False)


class Driver:
    """Makes attempts at a run until one succeeds, or the run fails or is cancelled."""

    def __init__(self, folder: RunFolder, order: Order, mounted: bool) -> None:
        self._folder = folder
        self._order = order
        self._settings = Ray(**order.ray)
        self._mirror = mirror.MirrorWriter(folder, with_files=not mounted)
        self._restarts = 0
        self.accepted = False  # The user's command returns once the run is accepted.
        self._stop = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: self._stop.set())

    def run(self) -> None:
        """Check the job, then reserve nodes and start workers until the run has ended."""
        compute = Compute(**self._order.compute)
        shape, workers = share(self._settings, compute, nodes.shapes(self._order.promised))
        self._check_job(workers * self._settings.nodes)
        while self._folder.read_status().state != "succeeded":
            placement = self._place(shape)
            interruption = None
            try:
                if not self._is_cancelled():
                    interruption = self._attempt(placement, workers)
            except RayError as error:
                interruption = f"A node was lost ({type(error).__name__})"
            finally:
                placement.release()
            if not self._conclude(interruption):
                break
        self._accept()
        self._mirror.send_changes()

    def fail(self, reason: str) -> None:
        """Mark the run as failed, and send that status to the user's machine."""
        with self._folder.owned(wait=60):
            self._folder.set_status(state="failed", reason=reason)
        self._mirror.send_changes()

    def _check_job(self, world_size: int) -> None:
        """Check the job and its data in a subprocess, so that torch's memory is freed after."""
        command = [sys.executable, "-P", "-m", "tunewell.workflows.ray_head"]
        command += [str(self._folder.path), str(world_size), *self._order.overrides]
        env = dict(os.environ) | self._order.env
        with self._folder.log.open("ab") as log, tempfile.TemporaryFile("w+") as refusal:
            process = subprocess.Popen(command, env=env, stdout=refusal, stderr=log)
            while process.poll() is None:
                self._pause()
            if process.returncode == 0 or self._is_cancelled():
                return
            if process.returncode == 2:
                refusal.seek(0)
                raise Refused(refusal.read().strip())
        last_line = self._folder.log_since(0).strip().rpartition("\n")[2]
        raise Refused(
            f"Checking the job on the cluster's head failed ({last_line}). Give it more memory."
        )

    def _place(self, shape: NodeShape) -> nodes.Placement:
        """Reserves the run's nodes, and waits until it has them or is cancelled."""
        folder = self._folder
        started = time.monotonic()
        placement = nodes.Placement(shape, self._node_count(shape))
        with folder.owned(wait=60):
            folder.forget_workers()
            folder.queue()
            while not placement.is_ready() and not self._is_cancelled():
                count = self._node_count(shape)
                if count != placement.count:
                    placement.release()
                    placement = nodes.Placement(shape, count)
                folder.set_status(reason=f"Waiting for {placement.count} x {shape}.")
                self._mirror.send_changes()
                if time.monotonic() > started + SECONDS_BEFORE_QUEUED:
                    self._accept()
            folder.queue()  # This clears the "Waiting for" reason.
        return placement

    def _node_count(self, shape: NodeShape) -> int:
        """Return how many nodes to train on: as many as requested, or fewer if too few fit.

        Fewer will do, since the result doesn't depend on the number of workers.
        """
        available = [node for node in nodes.shapes(self._order.promised) if node.holds(shape)]
        return max(1, min(self._settings.nodes, len(available)))

    def _attempt(self, placement: nodes.Placement, workers: int) -> str | None:
        """Run `workers` workers on each node. Return what interrupted them, or None."""
        folder = self._folder
        placement.occupy()
        needs = folder.read_setup().needs
        surveys = placement.survey(folder.path, needs.paths if needs else [], SECONDS_FOR_A_NODE)
        unfit = [survey for survey in surveys if survey.problem]
        if unfit:
            raise Refused(f"The node {unfit[0].address} {unfit[0].problem}.")
        self._accept()

        with tempfile.TemporaryDirectory() as scratch:
            commands = [
                self._command(node_rank, surveys, workers, placement.shape, scratch)
                for node_rank in range(placement.count)
            ]
            placement.start(commands, SECONDS_FOR_A_NODE)
            self._wait_for(placement)

        fault = watch.first_fault(folder)
        if fault and fault.lost:
            return fault.message.partition(". The details")[0]
        if fault is None and folder.read_status().is_active:
            return "The workers ended unexpectedly"
        return None

    def _command(
        self,
        node_rank: int,
        surveys: list[nodes.Survey],
        workers: int,
        shape: NodeShape,
        scratch: str,
    ) -> nodes.Command:
        env = {"OMP_NUM_THREADS": str(max(1, shape.cpus // workers)), **self._order.env}
        options = [f"--nnodes={len(surveys)}"]
        if self._order.one_machine:
            rendezvous = local.private_rendezvous(scratch)
            options = [*rendezvous.options, *options]
            env |= rendezvous.env
        else:
            main_node = surveys[0]
            options += [
                f"--node-rank={node_rank}",
                f"--master-addr={main_node.address}",
                f"--master-port={main_node.port}",
            ]
            if main_node.address.startswith("127."):
                env["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
        if not shape.gpus:
            env["CUDA_VISIBLE_DEVICES"] = ""

        run = [str(self._folder.path), *self._order.overrides]
        if self._folder.kind == "merge":
            arguments = ["tunewell.workflows.merge", *run]
        else:
            arguments = ["tunewell.launch.agent", str(workers), *run, "--", *options]
        return nodes.Command(arguments, env, str(self._folder.log))

    def _wait_for(self, placement: nodes.Placement) -> None:
        """Waits until every node's process has ended, or for a short while after a fault."""
        deadline = math.inf
        while time.monotonic() < deadline:
            exit_codes = placement.poll(SECONDS_FOR_A_NODE)
            if None not in exit_codes:
                return
            if deadline == math.inf and (any(exit_codes) or watch.first_fault(self._folder)):
                deadline = time.monotonic() + SECONDS_AFTER_A_FAULT
            self._pause()

    def _conclude(self, interruption: str | None) -> bool:
        """Record how the workers have ended, and return whether to start them again."""
        folder = self._folder
        with folder.owned(wait=SECONDS_FOR_A_NODE):
            end = conclude(folder, cancelled=self._is_cancelled(), interrupted=bool(interruption))
            if end.outcome is Outcome.SUCCEEDED:
                return False
            if end.outcome is Outcome.CANCELLED:
                folder.set_status(state="cancelled", reason=endings.stopped(folder))
                return False
            if end.outcome is Outcome.OUT_OF_MEMORY:
                assert end.fault
                self._log(end.fault.headline)
                folder.queue()
                return True

            reason = end.reason or ""
            if end.outcome is Outcome.INTERRUPTED:
                cause = interruption or "The workers were told to stop"  # as when a pod is evicted
                allowed = self._settings.restarts
                if self._restarts < allowed:
                    self._restarts += 1
                    self._log(f"{cause}. Starting again: {self._restarts} of at most {allowed}.")
                    folder.queue()
                    return True
                reason = endings.failure(folder, cause)
            end.record_failure(reason)
            self._log(end.with_diagnosis(reason))
            return False

    def _is_cancelled(self) -> bool:
        return self._stop.is_set() or self._folder.stop_request() == "cancel"

    def _pause(self) -> None:
        """Forward any stop request, send the run's changes to its mirror, and sleep briefly."""
        if self._stop.is_set():
            self._folder.request_stop("cancel")
        self._mirror.send_changes()
        time.sleep(0.5)

    def _accept(self) -> None:
        """Announce that the cluster has accepted the run, so that the user's command returns."""
        if not self.accepted:
            self.accepted = True
            self._mirror.send_changes()
            mirror.send_event("accepted", self._folder.log_size())

    def _log(self, text: str) -> None:
        with suppress(OSError), self._folder.log.open("a", encoding="utf-8") as log:
            print(text, file=log)


def main(submission: str) -> int:
    """Run a submitted job. Return the exit status: 1 if it failed, 2 if refused, or else 0."""
    ray.init(address="auto", logging_level=logging.ERROR, log_to_driver=False)
    driver = None
    unpacked = False
    try:
        with tempfile.TemporaryFile() as archive:
            order = receive(submission, archive)
            folder, mounted = arrive(submission, order, archive)
        if not mounted:  # else the user's machine has queued it
            unpacked = order.parcels > 0
            with folder.owned():
                folder.forget_stop_requests()
                if folder.read_status().state != "succeeded":
                    folder.queue()
        mirror.send_event("arrived", mounted)
        driver = Driver(folder, order, mounted)
        driver.run()
    except Refused as refusal:
        if driver and driver.accepted:
            driver.fail(str(refusal))
            return 1
        if unpacked:
            shutil.rmtree(folder.path)
        mirror.send_event("refused", str(refusal))
        return 2
    return 1 if folder.read_status().state == "failed" else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
