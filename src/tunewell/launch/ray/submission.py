"""Submits a run to a Ray cluster, and waits until the cluster has accepted or refused it."""

import shlex
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tunewell.console import say, shell_word
from tunewell.errors import Failed, Interrupted, Refused
from tunewell.job.schema import Job
from tunewell.launch.ray import lookup, mirror, state, upload
from tunewell.launch.ray.jobs import Cluster, Unanswered
from tunewell.launch.ray.order import PROTOCOL, Order, package_name
from tunewell.launch.ray.shapes import share
from tunewell.runs import consent, effects
from tunewell.runs.folder import RunFolder
from tunewell.runs.records import RayJob

SECONDS_TO_SAVE = 3600  # Ray gives a stopped job this long before killing it.
SECONDS_OF_SILENCE = 60  # After submission, the cluster may fail to answer for this long.


class Connection(NamedTuple):
    """A Ray cluster that has answered: its location, a client, and its storage for runs."""

    place: lookup.Place
    cluster: Cluster
    storage: str | None  # the folder for runs there; None if it shares this machine's


def connect(job: Job) -> Connection:
    """Connect to the job's Ray cluster. Raise `Refused` if it is silent or too small."""
    assert job.ray
    with _refused_if_unanswered(job.ray.cluster):
        place = lookup.place_of(job.ray.cluster, job.ray.namespace)
        cluster = lookup.reach(place)
        if cluster.promised:
            share(job.ray, job.compute, cluster.promised)
        cluster.job("none")  # to see that it answers, and takes our token
    consent.remember_cluster(job.ray.cluster)
    return Connection(place, cluster, job.ray.storage or cluster.storage)


def command(submission: str) -> str:
    """Return the Ray job's shell command, which uses this Python if the cluster has its path."""
    python = shlex.quote(sys.executable)
    chosen = f'"$([ -x {python} ] && echo {python} || command -v python || echo python3)"'
    return f"exec {chosen} -P -m tunewell.launch.ray.driver {submission}"


def submit(
    folder: RunFolder,
    job: Job,
    connection: Connection,
    trackers: list[str],
    overrides: Sequence[str] = (),
    *,
    new: bool = False,
) -> RayJob:
    """Submits a run, and waits until the cluster accepts it. A refusal leaves the run as it was.

    Args:
        folder: The run on this machine.
        job: The run's job, with the overrides applied.
        connection: The result of `connect`.
        trackers: The names of the trackers whose credentials are sent to the cluster.
        overrides: `key=value` changes to the stored job, for a run that is resumed.
        new: The cluster has never seen the run.
    """
    assert job.ray
    place, cluster, storage = connection
    earlier_job = folder.read_ray()
    remote_path = Path(storage, folder.path.name) if storage and new else folder.remote_path()
    ray_job = RayJob(
        cluster=place.cluster,
        namespace=place.namespace,
        context=place.context,
        submission=f"tunewell-{uuid.uuid4().hex[:12]}",
        folder=str(remote_path or folder.path),
        # A guess, which the driver confirms or corrects.
        mounted=earlier_job.mounted if earlier_job else remote_path is None,
    )
    status = folder.read_status()
    order = Order(
        protocol=PROTOCOL,
        folder=ray_job.folder,
        created=status.created,
        overrides=list(overrides),
        ray=job.ray.model_dump(exclude={"pass_env"}),
        compute=job.compute.model_dump(),
        promised=cluster.promised,
        one_machine=cluster.is_local,
        env=lookup.credentials(trackers) | lookup.passed_on(job.ray.pass_env or ()) | job.env,
    )

    log_start = folder.log_size()
    # A run that has succeeded goes there only to be sent to its trackers.
    with folder.launching(queued=status.state != "succeeded") as earlier_status:
        folder.save(ray_job)
        consent.agree(effects.of_remote_folder(ray_job.folder), folder)
        try:
            with _refused_if_unanswered(cluster.name):
                if new and (remote_path or not cluster.is_local):
                    order.parcels = _upload_folder(folder, cluster, ray_job.submission)
                _start_job(folder, cluster, ray_job.submission, order)
            _await_answer(folder, cluster, ray_job.submission, log_start)
        except Refused:
            folder.save(earlier_status)
            if earlier_job:
                folder.save(earlier_job)
            else:
                folder.remove(RayJob)
            raise
    return ray_job


@contextmanager
def _refused_if_unanswered(cluster: str) -> Iterator[None]:
    try:
        yield
    except Unanswered as error:
        raise Refused(
            f"The cluster {cluster} can't be used: {error}. See `tunewell cluster list`."
        ) from None


def _upload_folder(folder: RunFolder, cluster: Cluster, submission: str) -> int:
    """Upload a run's folder to the cluster as a zip file in pieces, and return their number."""
    count = 0
    for parcel in upload.parcels(folder):
        count += 1
        cluster.upload(package_name(submission, count), parcel)
    return count


def _start_job(folder: RunFolder, cluster: Cluster, submission: str, order: Order) -> None:
    cluster.upload(package_name(submission, 0), order.to_json())
    cluster.submit(
        submission,
        command(submission),
        runtime_env={"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(SECONDS_TO_SAVE)}},
        metadata={"tunewell_run": str(folder.path)},
    )


def _await_answer(folder: RunFolder, cluster: Cluster, submission: str, log_offset: int) -> None:
    """Wait until the cluster accepts the run, and show its log from `log_offset` meanwhile."""
    while True:
        job, output = _poll(folder, cluster, submission)
        events = {kind: values[0] for kind, *values in mirror.events(output)}
        if "arrived" in events:
            _note_arrival(folder, output, mounted=events["arrived"])
        if "refused" in events:
            raise Refused(events["refused"])

        # What follows the acceptance is for `--wait` or `logs` to show.
        log_end = events.get("accepted", folder.log_size())
        new_text = folder.log_since(log_offset).encode()[: max(0, log_end - log_offset)]
        if new_text:
            say(new_text.decode(errors="replace").rstrip("\n"))
            log_offset += len(new_text)
        if "accepted" in events:
            return

        if job["status"] in state.ACTIVE:
            continue
        if "arrived" in events and folder.read_status().state == "cancelled":
            raise Interrupted(
                f"The run is cancelled. Go on with: tunewell resume {shell_word(folder.path)}"
            )
        last_line = (output or job.get("message") or "").strip().rpartition("\n")[2][-300:]
        raise Refused(
            f"The job did not start on the cluster ({last_line}). "
            "Its nodes need tunewell with the ray extra, as tunewell's Dockerfile has it."
        )


def _poll(folder: RunFolder, cluster: Cluster, submission: str) -> tuple[dict[str, Any], str]:
    """Returns Ray's description of the job and the driver's output, waiting out a short outage."""
    run = shell_word(folder.path)
    deadline = time.monotonic() + SECONDS_OF_SILENCE
    while True:
        try:
            time.sleep(0.5)
            job = cluster.job(submission) or {"status": "FAILED"}
            if job["status"] == "PENDING":
                return job, ""
            return job, cluster.output(submission)
        except KeyboardInterrupt:
            raise Interrupted(f"The run goes on. To stop it: tunewell cancel {run}") from None
        except Unanswered as error:
            if time.monotonic() >= deadline:
                raise Failed(f"Submitted, but {error}. See: tunewell status {run}") from None


def _note_arrival(folder: RunFolder, output: str, mounted: bool) -> None:
    """Record whether the cluster shares the run's folder. If not, update the local copy."""
    ray_job = folder.read_ray()
    if ray_job and ray_job.mounted != mounted:
        folder.save(ray_job.replace(mounted=mounted))
    if not mounted:
        mirror.reflect(output, folder)
