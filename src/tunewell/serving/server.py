"""Puts the routes together, and serves them until it is told to stop."""

import ipaddress
import os
import signal
import socket
import threading
import time
from contextlib import suppress
from importlib import resources
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from starlette.exceptions import HTTPException

from tunewell.console import say, warn
from tunewell.errors import Refused
from tunewell.inference.asking import name_of
from tunewell.inference.predictor import Predictor
from tunewell.serving import openai, tei
from tunewell.serving.protocol import MAX_BODY_BYTES, MAX_BODY_BYTES_WITH_IMAGES, Rejected, as_json
from tunewell.serving.reader import Reader
from tunewell.serving.writer import Writer

KEY = "TUNEWELL_API_KEY"
_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; connect-src "
    "'self'; img-src data:"
)


def serve(predictor: Predictor, listener: socket.socket) -> None:
    """The model stays on this thread, which has torch's settings. The routes run on another."""
    head = predictor.spec.head
    if head.output == "masked":
        raise Refused(f"{head.title.capitalize()} has nothing to serve. Train a task on it first.")
    model = Writer(predictor) if head.is_generative else Reader(predictor)
    predictor.load_weights()
    app = _build_app(predictor, model)
    host, port = listener.getsockname()[:2]
    if not ipaddress.ip_address(host).is_loopback and not app.state.key:
        warn(f"Anyone who reaches {host} can use the model. Export {KEY} to ask for a key.")
    if predictor.task_class.sides_differ(predictor.request.job, predictor.spec):
        say("Texts are read as queries, unless prompt_name or input_type says passage.")
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off"))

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


def _build_app(predictor: Predictor, model: Reader | Writer) -> FastAPI:
    app = FastAPI(openapi_url=None)
    state = app.state
    state.model, state.head, state.name = model, predictor.spec.head, name_of(predictor)
    state.key, state.started = os.environ.get(KEY, "").strip(), int(time.time())
    takes_images = predictor.spec.takes_images
    state.max_body_bytes = MAX_BODY_BYTES_WITH_IMAGES if takes_images else MAX_BODY_BYTES
    app.include_router(openai.routes)
    app.include_router(tei.routes)
    page = (resources.files(__package__) / "page.html").read_text(encoding="utf-8")
    kind = {"vocabulary": "chat", "embedding": "vectors", "tokens": "entities"}.get(
        state.head.output, "labels"
    )
    if isinstance(model, Reader) and model.needs_pairs:
        kind = "pairs"
    elif not state.head.reads_text:
        kind = "image"
    elif isinstance(model, Writer) and not model.asking.is_taught_to_answer:
        kind = "text"

    @app.get("/")
    async def show_page() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": _POLICY})

    @app.get("/health")
    async def health() -> Response:
        return as_json(
            {"status": "ok", "model": state.name, "kind": kind, "needs_key": bool(state.key)}
            | ({"takes_images": True} if takes_images else {})
        )

    @app.exception_handler(Rejected)
    async def reject(request: Request, rejection: Rejected) -> Response:
        return rejection.response(request.url.path)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        return Rejected(error.status_code, f"{error.detail}.").response(request.url.path)

    return app
