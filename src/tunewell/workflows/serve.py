"""Implements the `serve` command."""

import ipaddress
import os
import socket
from collections.abc import Sequence
from pathlib import Path

from tunewell.console import warn
from tunewell.errors import Refused, first_line, require_extra
from tunewell.inference.request import open_request
from tunewell.serving.access import Access

KEY = "TUNEWELL_API_KEY"


def serve(
    run: str, overrides: Sequence[str], host: str, port: int, allow: Sequence[str], output: Path
) -> None:
    """Serve a model over HTTP. The port is opened first, so that a busy one is refused at once."""
    for library in ("fastapi", "uvicorn"):
        require_extra("serve", "serve", library)
    request = open_request(run, overrides, output, "serve")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        # Without IPPROTO_TCP, asyncio would not set TCP_NODELAY, and small responses would lag.
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        listener.listen()
    except (OSError, OverflowError) as error:
        raise Refused(
            f"Port {port} of {host} can't be opened ({first_line(error)}). "
            "Give another --port or --host."
        ) from None
    with listener:
        key = os.environ.get(KEY, "").strip()
        is_open = not ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        access = Access(allow, host, is_open=is_open, has_key=bool(key))
        if is_open and not key:
            warn(f"Anyone who reaches {host} can use the model. Export {KEY} to ask for a key.")

        from tunewell.inference.predictor import Predictor
        from tunewell.serving import server

        server.serve(Predictor(request, claims_process=True), listener, access, key)
