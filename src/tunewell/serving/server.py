"""Puts the routes together, and serves them until it is told to stop."""

import asyncio
import signal
import socket
import threading
import time
from contextlib import suppress
from importlib import resources
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from tunewell.console import say
from tunewell.data.media.images.kind import IMAGES
from tunewell.errors import Refused
from tunewell.inference.asking import name_of
from tunewell.inference.predictor import Predictor
from tunewell.serving import openai, tei
from tunewell.serving.access import Access
from tunewell.serving.generation_batcher import GenerationBatcher
from tunewell.serving.prediction_batcher import PredictionBatcher
from tunewell.serving.protocol import (
    MAX_BODY_BYTES,
    MAX_BODY_BYTES_WITH_MEDIA,
    WARNINGS_HEADER,
    as_json,
    error_response,
)
from tunewell.serving.queue import Queue
from tunewell.serving.rejection import Rejected
from tunewell.tasks.protocols import HasSides

GRACE_SECONDS = 3  # for clients to finish sending or receiving, when the server stops
_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; connect-src "
    "'self'; img-src data:"
)


class _Server(uvicorn.Server):
    """Stops when the model has finished its work, even if a client has stalled.

    uvicorn's own timeout would also cut off long answers that are still being generated.
    """

    def __init__(self, app: ASGIApp, queue: Queue[Any]) -> None:
        super().__init__(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none"))
        self._queue = queue

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        dropping = asyncio.create_task(self._drop_stalled_clients())
        await super().shutdown(sockets)
        dropping.cancel()

    async def _drop_stalled_clients(self) -> None:
        """Close all connections once the model has been idle for `GRACE_SECONDS`."""
        last_busy = time.monotonic()
        while time.monotonic() < last_busy + GRACE_SECONDS:
            await asyncio.sleep(0.1)
            if self._queue.is_busy:
                last_busy = time.monotonic()
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def serve(predictor: Predictor, listener: socket.socket, access: Access, key: str) -> None:
    """Serve a model on a listening socket until the process is told to stop.

    The model stays on this thread, which has torch's settings. The routes run on another.
    """
    head = predictor.spec.head
    if not head.routes:
        raise Refused(f"{head.title.capitalize()} has nothing to serve. Train a task on it first.")
    model = GenerationBatcher(predictor) if head.is_generative else PredictionBatcher(predictor)
    predictor.load_weights()
    app = _build_app(predictor, model, key)
    host, port = listener.getsockname()[:2]
    task_class, job = predictor.task_class, predictor.request.job
    if issubclass(task_class, HasSides) and task_class.sides_differ(job, predictor.spec):
        say("Texts are read as queries, unless prompt_name or input_type says passage.")
    server = _Server(_guarded(app, access), model.queue)

    def run_routes() -> None:
        try:
            server.run([listener])  # which returns once all requests in flight are answered
        finally:
            model.queue.close()

    earlier: dict[int, Any] = {}
    with suppress(ValueError):  # only the main thread may handle signals
        earlier = {
            number: signal.signal(number, server.handle_exit)
            for number in (signal.SIGINT, signal.SIGTERM)
        }
    threading.Thread(target=run_routes, daemon=True).start()
    say(f"Serving {app.state.name} at http://{f'[{host}]' if ':' in host else host}:{port}")
    try:
        model.queue.work()
    finally:
        server.should_exit = True
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _guarded(app: ASGIApp, access: Access) -> ASGIApp:
    """Put the check of `Host` and `Origin` before every route, and add CORS headers."""
    with_cors = CORSMiddleware(
        app,
        allow_origins=access.origins,
        allow_methods=("GET", "POST"),
        allow_headers=("*",),
        allow_private_network=True,
        expose_headers=(WARNINGS_HEADER, "Retry-After"),
    )

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        try:
            access.check(headers.get("host"), headers.get("origin"))
        except Rejected as rejection:
            await error_response(rejection, scope["path"])(scope, receive, send)
        else:
            await with_cors(scope, receive, send)

    return guard


def _build_app(
    predictor: Predictor, model: PredictionBatcher | GenerationBatcher, key: str
) -> FastAPI:
    """Build the application: the protocols' routes, the page, `/health` and the error handlers."""
    app = FastAPI(openapi_url=None)
    state = app.state
    state.model = model
    state.head = predictor.spec.head
    state.main_route = state.head.routes[0]
    if isinstance(model, GenerationBatcher) and not model.asking.can_chat:
        state.main_route = "/v1/completions"
    state.name = name_of(predictor)
    state.key = key
    state.started = int(time.time())
    media = predictor.spec.media
    state.max_body_bytes = MAX_BODY_BYTES if media is None else MAX_BODY_BYTES_WITH_MEDIA
    app.include_router(openai.routes)
    app.include_router(tei.routes)
    page = (resources.files(__package__) / "page.html").read_text(encoding="utf-8")
    status = {"status": "ok", "model": state.name, "needs_key": bool(key)}
    status |= _page_settings(predictor, model)

    @app.get("/")
    async def show_page() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": _POLICY})

    @app.get("/health")
    async def health() -> Response:
        return as_json(status)

    @app.exception_handler(Rejected)
    async def reject(request: Request, rejection: Rejected) -> Response:
        return error_response(rejection, request.url.path)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        return error_response(Rejected(error.status_code, f"{error.detail}."), request.url.path)

    return app


def _page_settings(
    predictor: Predictor, model: PredictionBatcher | GenerationBatcher
) -> dict[str, Any]:
    """Return the part of /health that tells the page which inputs and which view to show."""
    spec = predictor.spec
    settings: dict[str, Any] = {"kind": spec.head.page_view}
    if isinstance(model, PredictionBatcher):
        settings["inputs"] = model.required_roles
    elif not model.asking.is_taught_to_answer:
        settings["kind"] = "text"  # A base model continues a text, and holds no conversation.
    if spec.media is not None and spec.media.kind is IMAGES:
        settings["takes_images"] = True
    return settings
