"""Hands a run to a Ray cluster, and stays until the cluster has accepted or refused it."""

import json
import shlex
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tunewell.console import say, shell_word
from tunewell.errors import Failed, Interrupted, Refused
from tunewell.job.schema import Job
from tunewell.launch.ray import lookup, mirror, state, upload
from tunewell.launch.ray.jobs import Cluster, Unanswered
from tunewell.launch.ray.shapes import share
from tunewell.runs.folder import RunFolder

PROTOCOL = 1  # of the order and the events
SECONDS_TO_SAVE = 3600  # that Ray gives a stopped job


@contextmanager
def asking(cluster: str) -> Iterator[None]:
    try:
        yield
    except Unanswered as error:
        raise Refused(
            f"The cluster {cluster} can't be used: {error}. See `tunewell cluster list`."
        ) from None


def connect(job: Job) -> tuple[dict[str, Any], Cluster]:
    assert job.ray
    with asking(job.ray.cluster):
        place = lookup.place_of(job.ray.cluster, job.ray.namespace)
        cluster = lookup.reach(place)
        if cluster.promised:
            share(job.ray, job.compute, cluster.promised)
        cluster.job("none")
    return place, cluster


def command(submission: str) -> str:
    """With this environment's Python where the cluster has it, as on a shared file system."""
    python = shlex.quote(sys.executable)
    chosen = f'"$([ -x {python} ] && echo {python} || command -v python || echo python3)"'
    return f"exec {chosen} -P -m tunewell.launch.ray.driver {submission}"


def submit(
    folder: RunFolder,
    job: Job,
    connection: tuple[dict[str, Any], Cluster],
    trackers: list[str],
    overrides: Sequence[str] = (),
    *,
    new: bool = False,
) -> None:
    assert job.ray
    (place, cluster), earlier = connection, folder.read("ray")
    storage, submission = job.ray.storage or cluster.storage, f"tunewell-{uuid.uuid4().hex[:12]}"
    there = Path(storage, folder.path.name) if storage and new else folder.elsewhere()
    record = place | {"submission": submission, "folder": str(there or folder.path)}
    order = {
        "protocol": PROTOCOL,
        "folder": record["folder"],
        "created": folder.read("status")["created"],
        "overrides": list(overrides),
        "ray": job.ray.model_dump(),
        "compute": job.compute.model_dump(),
        "promised": cluster.promised,
        "one_machine": cluster.is_local,
        "env": lookup.credentials(trackers) | job.env,
        "parcels": 0,
    }
    log_start = folder.log_size()
    with folder.launching(queued=folder.read("status")["state"] != "succeeded") as status:
        folder.write("ray", record | {"mounted": earlier.get("mounted", there is None)})
        try:
            with asking(cluster.name):
                if new and (there or not cluster.is_local):
                    for order["parcels"], piece in enumerate(upload.parcels(folder), 1):
                        cluster.upload(f"{submission}-{order['parcels']}.zip", piece)
                cluster.upload(f"{submission}-0.zip", json.dumps(order).encode())
                cluster.submit(
                    submission,
                    command(submission),
                    runtime_env={"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(SECONDS_TO_SAVE)}},
                    metadata={"tunewell_run": str(folder.path)},
                )
            _await_answer(folder, cluster, submission, log_start)
        except Refused:
            folder.write("status", status)
            folder.write("ray", earlier) if earlier else (folder.path / "ray.json").unlink()
            raise


def _await_answer(folder: RunFolder, cluster: Cluster, submission: str, shown: int) -> None:
    """Shows what the cluster says of the job and its data meanwhile."""
    where, silent_since = shell_word(folder.path), time.monotonic()
    while True:
        try:
            time.sleep(0.5)
            job = cluster.job(submission) or {"status": "FAILED"}
            output = cluster.output(submission) if job["status"] != "PENDING" else ""
        except KeyboardInterrupt:
            raise Interrupted(f"The run goes on. To stop it: tunewell cancel {where}") from None
        except Unanswered as error:
            if time.monotonic() < silent_since + 60:
                continue
            raise Failed(f"Submitted, but {error}. See: tunewell status {where}") from None
        silent_since, told = time.monotonic(), {e[0]: e[1:] for e in mirror.events(output)}
        if "arrived" in told:
            if folder.read("ray")["mounted"] != (mounted := told["arrived"][0]):
                folder.write("ray", folder.read("ray") | {"mounted": mounted})
            if not mounted:
                mirror.reflect(output, folder)
        if "refused" in told:
            raise Refused(told["refused"][0])
        end = told["accepted"][0] if "accepted" in told else folder.log_size()
        if text := folder.log_since(shown).encode()[: max(0, end - shown)]:
            say(text.decode(errors="replace").rstrip("\n"))
            shown += len(text)
        if "accepted" in told:
            return
        if job["status"] not in state.ACTIVE:
            if "arrived" in told and folder.read("status")["state"] == "cancelled":
                raise Interrupted(f"The run is cancelled. Go on with: tunewell resume {where}")
            last = (output or job.get("message") or "").strip().rpartition("\n")[2][-300:]
            raise Refused(
                f"The job did not start on the cluster ({last}). "
                "Its nodes need tunewell with the ray extra, as tunewell's Dockerfile has it."
            )
