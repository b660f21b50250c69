"""Runs llama.cpp's converter, quantizer and server, if the user has them installed."""

import http.client
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from tunewell.errors import Failed, Refused

CONVERTER = "convert_hf_to_gguf.py"
SECONDS_TO_ANSWER = 900


def find(program: str) -> str | None:
    """Find one of llama.cpp's programs on the PATH, or in the checkout that `LLAMA_CPP` names."""
    root = os.environ.get("LLAMA_CPP")
    inside = [Path(root, part, program) for part in ("", "bin", "build/bin")] if root else []
    return next((str(file) for file in inside if file.is_file()), shutil.which(program))


def convert(model: Path, file: Path, quantize: str) -> None:
    """Run the converter, which fails on an architecture or a tokenizer that it doesn't know."""
    options: list[str | Path] = ["--outfile", file, "--outtype", quantize]
    try:
        _run("llama.cpp's converter", sys.executable, str(find(CONVERTER)), model, *options)
    except Failed as error:
        raise Refused(str(error)) from None


def quantize(source: Path, file: Path, kind: str) -> None:
    """Quantize a GGUF file with llama-quantize."""
    _run("llama-quantize", str(find("llama-quantize")), source, file, kind.upper())


def _run(title: str, *command: str | Path) -> None:
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if done.returncode:
        raise Failed(
            f"{title} failed ({_last_lines(done.stdout)}). A newer llama.cpp may know this model."
        )


def _last_lines(log: str) -> str:
    lines = log.strip().splitlines()
    return " ".join(([line for line in lines if "error" in line.lower()] or lines)[-2:])[:400]


class Server:
    """A client of a running llama-server."""

    def __init__(self, port: int, key: str) -> None:
        self._port = port
        self._key = key

    def ask(self, path: str, **body: Any) -> Any:
        status, answer = self.request("POST", path, json.dumps(body))
        if status != 200:
            raise Failed(f"llama-server refuses {path}: {answer[:300]}")
        return json.loads(answer)

    def answer_greedily(self, prompt: list[int], new_tokens: int) -> list[int]:
        """Return the tokens of the server's greedy answer to a prompt.

        The server fails on an answer that ends within a character, so such an answer is cut short.
        """
        body = {"prompt": prompt, "temperature": 0, "repeat_penalty": 1}
        body |= {"cache_prompt": False, "return_tokens": True}
        while new_tokens:
            status, answer = self.request(
                "POST", "/completion", json.dumps(body | {"n_predict": new_tokens})
            )
            if status == 200:
                return list(json.loads(answer)["tokens"])
            if status != 500:
                raise Failed(f"llama-server refuses /completion: {answer[:300]}")
            new_tokens //= 2
        return []

    def request(self, method: str, path: str, body: str | None = None) -> tuple[int, str]:
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=SECONDS_TO_ANSWER)
        with closing(connection):
            connection.request(method, path, body, {"Authorization": f"Bearer {self._key}"})
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")


@contextmanager
def serving(file: Path, length: int, threads: int) -> Iterator[Server]:
    """Run llama-server on loopback, for this process alone."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
        key = secrets.token_hex()
    command = [str(find("llama-server")), "--model", str(file), "--jinja"]
    command += ["--ctx-size", str(length), "--threads", str(threads), "--poll", "0"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--parallel", "1"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=env | {"LLAMA_API_KEY": key},
        ) as process,
    ):
        try:
            server, deadline = Server(port, key), time.monotonic() + SECONDS_TO_ANSWER
            while not _is_ready(server):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise ConnectionError
                time.sleep(0.05)
            yield server
        except (ConnectionError, TimeoutError):
            log.seek(0)
            raise Failed(f"llama-server can't run the file ({_last_lines(log.read())}).") from None
        finally:
            process.kill()


def _is_ready(server: Server) -> bool:
    with suppress(OSError):
        return server.request("GET", "/health")[0] == 200
    return False
