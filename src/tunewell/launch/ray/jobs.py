"""A client of Ray's Jobs API, which works over plain HTTP or through Kubernetes' API server.

Ray's own client can't pass through Kubernetes' API server, and holds one token for all clusters.
"""

import http.client
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from tunewell.errors import first_line
from tunewell.launch.ray.shapes import NodeShape

SECONDS_TO_ANSWER = 60
# Takes a method, a path, a body and headers. Gives the status and the body of the answer.
Transport = Callable[[str, str, bytes | None, dict[str, str]], tuple[int, bytes]]


class Unanswered(Exception):
    """The cluster can't be asked for now. The message says why."""


class Gone(Unanswered):
    """There is no such cluster."""


class Untrusted(Unanswered):
    """The user is not known to use this address, which a run's files name, so nothing is sent."""


@dataclass
class Cluster:
    """A client of one cluster's Jobs API. Every call may raise `Unanswered`."""

    name: str
    send: Transport
    token: str | None = field(repr=False)
    storage: str | None = None  # where its runs lie, unless a job says otherwise
    promised: list[NodeShape] = field(
        default_factory=list
    )  # all the nodes that it may come to have
    is_local: bool = False

    def submit(self, submission: str, command: str, **fields: Any) -> None:
        request = {"submission_id": submission, "entrypoint": command, **fields}
        self._call("POST", "/api/jobs/", json.dumps(request).encode())

    def upload(self, name: str, content: bytes) -> None:
        """Store bytes in the memory of the cluster's head node, out of any record or log."""
        self._call("PUT", f"/api/packages/gcs/{name}", content)

    def jobs(self) -> list[dict[str, Any]]:
        return list(json.loads(self._call("GET", "/api/jobs/") or "[]"))

    def job(self, submission: str) -> dict[str, Any] | None:
        """Returns Ray's description of a job, or None if Ray doesn't know it."""
        answer = self._call("GET", f"/api/jobs/{submission}")
        return json.loads(answer) if answer else None

    def output(self, submission: str) -> str:
        """Returns all that a job's driver has printed."""
        answer = self._call("GET", f"/api/jobs/{submission}/logs")
        return str(json.loads(answer)["logs"]) if answer else ""

    def stop(self, submission: str) -> None:
        self._call("POST", f"/api/jobs/{submission}/stop")

    def _call(self, method: str, path: str, body: bytes | None = None) -> bytes | None:
        """Returns the answer's body, or None for a job that Ray doesn't know."""
        # Kubernetes' API server keeps the usual header for itself.
        headers = {"X-Ray-Authorization": f"Bearer {self.token}"} if self.token else {}
        status, answer = self.send(method, path, body, headers)
        if status in (401, 403):
            raise Unanswered("it wants another token; set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH")
        if status == 404 and b"does not exist" in answer:
            return None
        if status != 200 or (method == "GET" and answer[:1] not in (b"{", b"[")):
            lines = answer.decode(errors="replace").strip().splitlines() or [""]
            raise Unanswered(f"it answers {status}: {lines[-1][:200]}")
        return answer


def direct(address: str) -> Transport:
    """Return a function that sends HTTP requests straight to `address`.

    It follows no redirect and uses no proxy, so that tokens go to that address alone.
    """
    parts = urlsplit(address)
    is_https = parts.scheme == "https"
    connection_class = http.client.HTTPSConnection if is_https else http.client.HTTPConnection

    def send(method: str, path: str, body: bytes | None, headers: dict[str, str]) -> Any:
        if "X-Ray-Authorization" in headers:
            headers = headers | {"Authorization": headers["X-Ray-Authorization"]}
        try:
            connection = connection_class(parts.netloc, timeout=SECONDS_TO_ANSWER)
            try:
                connection.request(method, parts.path.rstrip("/") + path, body, headers)
                answer = connection.getresponse()
                return answer.status, answer.read()
            finally:
                connection.close()
        except (OSError, http.client.HTTPException) as error:
            raise Unanswered(f"{address} gives no answer: {first_line(error)}") from None

    return send
