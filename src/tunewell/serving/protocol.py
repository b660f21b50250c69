"""What all routes share: limits, the API key, and errors in each protocol's own shape."""

import asyncio
import hmac
import json
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from tunewell.serving.changes import Changes, refuse_truncated, warnings_about
from tunewell.serving.parameters import Body, Parameters, parse
from tunewell.serving.rejection import Rejected

MAX_BODY_BYTES = 2 * 2**20
MAX_BODY_BYTES_WITH_MEDIA = 32 * 2**20
MAX_INPUTS = 256  # in one request
MAX_COMPLETIONS = 16  # in one request
WARNINGS_HEADER = "Tunewell-Warnings"  # TEI's bodies are bare lists, with no place for warnings


def error_response(rejection: Rejected, path: str) -> Response:
    """Format an error as the protocol that the path belongs to does: OpenAI's or TEI's."""
    status = rejection.status
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
    if path.startswith("/v1/"):
        return as_json(rejection.for_openai(), 400 if status == 422 else status, headers)
    return as_json(rejection.for_tei(), 424 if status == 500 else status, headers)


def report_changes(inputs: Sequence[Changes], body: Parameters, max_length: int) -> dict[str, str]:
    """Return the header with any warnings. Raises `Rejected` if truncation was forbidden."""
    if body.truncate is False:
        refuse_truncated(inputs)
    warnings = warnings_about(inputs, max_length)
    return {WARNINGS_HEADER: json.dumps(warnings)} if warnings else {}


def as_json(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")


def require_key(request: Request) -> None:
    """Reject a request without the server's API key, if the server has one."""
    key = request.app.state.key
    given = request.headers.get("authorization", "")
    if key and not hmac.compare_digest(given.encode("latin-1"), f"Bearer {key}".encode()):
        raise Rejected(
            401, "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        )


async def read_body(request: Request, shape: type[Body]) -> Body:
    """Check a request's key and size, and parse its body as the parameters `shape`."""
    require_key(request)
    max_bytes = request.app.state.max_body_bytes
    too_large = Rejected(
        413, f"The body is over the limit of {max_bytes:,} bytes. Send less at once."
    )
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > max_bytes:
                raise too_large
    except ClientDisconnect:
        raise Rejected(499, "The client has left.") from None
    return parse(body, shape)


def batcher_of(request: Request) -> Any:
    """Return the model's batcher, or reject a request to a route that its head doesn't serve."""
    head = request.app.state.head
    path = request.scope["path"]
    if path not in head.routes:
        route = request.app.state.main_route
        raise Rejected(422, f"The model is {head.title}, which {path} is not for. Use {route}.")
    return request.app.state.model


def require_count(inputs: Sequence[Any], most: int = MAX_INPUTS) -> None:
    """Reject a request that has no inputs, or more than `most`."""
    if not inputs:
        raise Rejected(400, "There is no input. Give at least one.", "empty")
    if len(inputs) > most:
        raise Rejected(
            413, f"{len(inputs):,} inputs are over the limit of {most} a request. Send fewer."
        )


@asynccontextmanager
async def abandoning(request: Request, works: Sequence[Any]) -> AsyncIterator[None]:
    """Abandon the works as soon as the client leaves, and in any case once the block ends."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        for work in works:
            work.abandon()

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()
        for work in works:
            work.abandon()
