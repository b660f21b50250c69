"""What all routes share: limits, the API key, and errors in each protocol's own shape."""

import asyncio
import hmac
import json
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from fastapi import Request, Response
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect

MAX_BODY_BYTES = 2 * 2**20
MAX_BODY_BYTES_WITH_IMAGES = 32 * 2**20
MAX_INPUTS = 256  # in one request
MAX_ANSWERS = 16
_TEI_TYPES = {429: "Overloaded", 500: "Backend"}
_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
Body = TypeVar("Body", bound=BaseModel)


class Rejected(Exception):
    def __init__(self, status: int, message: str, parameter: str | None = None) -> None:
        """422 stands for any input that can't be used. OpenAI's routes give it as 400."""
        super().__init__(message)
        self.status, self.message, self.parameter = status, message, parameter

    def for_openai(self) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {
            "error": {"message": self.message, "type": kind, "param": self.parameter, "code": None}
        }

    def response(self, path: str) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        if path.startswith("/v1/"):
            return as_json(self.for_openai(), 400 if self.status == 422 else self.status, headers)
        kind = "Empty" if self.parameter == "empty" else _TEI_TYPES.get(self.status, "Validation")
        status = 424 if self.status == 500 else self.status
        return as_json({"error": self.message, "error_type": kind}, status, headers)


def as_json(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")


def require_key(request: Request) -> None:
    key, given = request.app.state.key, request.headers.get("authorization", "")
    if key and not hmac.compare_digest(given.encode("latin-1"), f"Bearer {key}".encode()):
        raise Rejected(
            401, "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        )


async def read_body(request: Request, shape: type[Body]) -> Body:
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
        return shape.model_validate_json(body)
    except ClientDisconnect:
        raise Rejected(499, "The client has left.") from None
    except ValidationError as error:
        fault = error.errors()[0]
        if not fault["loc"]:
            raise Rejected(400, f"The body must be a JSON object: {fault['msg']}.") from None
        name = str(fault["loc"][0])
        raise Rejected(422, f"{name}: {fault['msg']}.", name) from None


def require_count(inputs: Sequence[Any], most: int = MAX_INPUTS) -> None:
    if not inputs:
        raise Rejected(400, "There is no input. Give at least one.", "empty")
    if len(inputs) > most:
        raise Rejected(
            413, f"{len(inputs):,} inputs are over the limit of {most} a request. Send fewer."
        )


@asynccontextmanager
async def abandoning(request: Request, works: Sequence[Any]) -> AsyncIterator[None]:
    """Gives the works up as soon as the client leaves, and in any case once the block ends."""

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
