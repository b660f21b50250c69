"""Servers on loopback: a real MLflow, and a stand-in for the Hub's upload side."""

import base64
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

TOKEN = "hf_" + "Marker" * 6


def until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.3)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def listens(port, host="127.0.0.1"):
    with suppress(OSError), socket.create_connection((host, port)):
        return True
    return False


@contextmanager
def running(words, log, **options):
    with open(log, "ab") as output:
        process = subprocess.Popen(
            words, stdout=output, stderr=output, start_new_session=True, **options
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def mlflow_server(folder, python=sys.executable):
    port = free_port()
    words = [python, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}"]
    words += ["--workers=1", f"--backend-store-uri=sqlite:///{folder}/mlflow.db"]
    env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    env["PATH"] = f"{Path(python).parent}:{env['PATH']}"  # where it finds its web server
    with running(words, folder / "log", cwd=folder, env=env) as process:
        until(lambda: listens(port) or process.poll() is not None)
        assert process.poll() is None, (folder / "log").read_text()
        process.uri = f"http://127.0.0.1:{port}"
        yield process


def holders_of(marker, *folders):
    """The files, and the running commands, in which a text stands."""
    files = [path for folder in folders for path in Path(folder).rglob("*") if path.is_file()]
    assert files
    found = []
    for path in [*files, *Path("/proc").glob("[0-9]*/cmdline")]:
        with suppress(OSError):
            found += [path] * (marker.encode() in path.read_bytes())
    return found


class Hub(BaseHTTPRequestHandler):
    """The owner `me` may write. Weights go through LFS, as on the Hub."""

    def log_message(self, *_):
        pass

    def answer(self, value, status=200):
        body = json.dumps(value).encode()
        self.send_response(status)
        if status == 429:
            self.send_header("Retry-After", self.server.waits.pop(0))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def handle_any(self):
        hub, path = self.server, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path.startswith("/blobs/"):
            hub.blobs[path.rpartition("/")[2]] = body
            return self.answer({})
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.answer({"error": "Invalid credentials"}, 401)
        if path == "/api/validate-yaml":
            return self.answer({})
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked.get('organization') or 'me'}/{asked['name']}"
            known, private = name in hub.repos, asked.get("visibility") == "private"
            if not known and not name.startswith("me/"):
                return self.answer({"error": "You don't have the rights to create a model"}, 403)
            hub.repos.setdefault(
                name, {"private": private or asked.get("private", False), "commits": []}
            )
            return self.answer({"url": f"{hub.address}/{name}"}, 409 if known else 200)
        if path.endswith("/info/lfs/objects/batch"):
            return self.answer({"objects": [
                each | {"actions": {"upload": {"href": f"{hub.address}/blobs/{each['oid']}"}}}
                for each in json.loads(body)["objects"]
            ]})  # fmt: skip
        name, verb = re.fullmatch(r"/api/models/([^/]+/[^/]+)/?([\w-]*).*", path).groups()
        if not (repo := hub.repos.get(name)):
            return self.answer({"error": "Repository not found"}, 404)
        files = dict(repo["commits"][-1][1]) if repo["commits"] else {}
        if not verb:
            siblings = [{"rfilename": file} for file in files]
            return self.answer({"id": name, "private": repo["private"], "siblings": siblings})
        if not name.startswith("me/"):
            return self.answer({"error": "Forbidden"}, 403)
        if verb == "auth-check":
            return self.answer({})
        if verb == "preupload":
            return self.answer({"files": [
                {"path": f["path"], "shouldIgnore": False,
                 "uploadMode": "lfs" if f["path"].endswith(".safetensors") else "regular"}
                for f in json.loads(body)["files"]
            ]})  # fmt: skip
        if hub.waits:
            return self.answer({"error": "Too many requests"}, 429)
        if hub.failures:
            hub.failures -= 1
            return self.answer({"error": "Out of order"}, 422)
        header, *changes = map(json.loads, body.splitlines())
        for kind, value in ((change["key"], change["value"]) for change in changes):
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind == "lfsFile":
                files[value["path"]] = hub.blobs[value["oid"]]
            else:
                files[value["path"]] = base64.b64decode(value["content"])
        repo["commits"].append((header["value"]["summary"], files))
        commit = f"{len(repo['commits']):040x}"
        self.answer({"commitUrl": f"{hub.address}/{name}/commit/{commit}", "commitOid": commit})

    do_GET = do_POST = do_PUT = handle_any


@contextmanager
def hub_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.address = f"http://127.0.0.1:{hub.server_port}"
        hub.repos, hub.blobs, hub.failures, hub.waits = {}, {}, 0, []
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def arrived(hub, repo, commit=-1):
    """A folder with what a commit holds."""
    folder = Path(f"arrived-{repo.replace('/', '-')}{commit}")
    for name, content in hub.repos[repo]["commits"][commit][1].items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder
