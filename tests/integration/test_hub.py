"""The real Hub clients against a stand-in server on loopback, which serves one data set."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
from urllib.parse import unquote, urlsplit

import pytest

pytestmark = pytest.mark.integration
COMMIT = "a" * 40
CARD = """---
configs:
- config_name: small
  data_files: [{split: train, path: few.csv}]
- config_name: large
  data_files: [{split: train, path: many.csv}, {split: holdback, path: few.csv}]
---
"""
FILES = {
    "README.md": CARD.encode(),
    "few.csv": b"text,label\nhot,a\nice,b\n",
    "many.csv": b"text,label\nsun,a\nsnow,b\nsand,a\n",
}
# `datasets` would also ask two of the Hub's other services, which the stand-in doesn't cover.
PROGRAM = (
    "import datasets.config as c; c.USE_PARQUET_EXPORT = c.HF_UPDATE_DOWNLOAD_COUNTS = False\n"
    "from tunewell.cli import main; main()"
)


class StandIn(http.server.BaseHTTPRequestHandler):
    def answer(self):
        path = unquote(urlsplit(self.path).path)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        name, status, headers = path.rpartition("/")[2], 200, {"X-Repo-Commit": COMMIT}
        listing = [
            {
                "type": "file",
                "path": file,
                "size": len(content),
                "oid": hashlib.sha1(content).hexdigest(),
            }
            for file, content in FILES.items()
        ]
        if "busy" in path or ("slow" in path and not self.server.has_waited):
            self.server.has_waited = True
            status, body, headers = 429, b"{}", {"Retry-After": "9999" if "busy" in path else "1"}
        elif "gated" in path or "slow" in path:
            status, body, headers = 403, b"{}", {"X-Error-Code": "GatedRepo"}
        elif "owner/set" not in path:
            status, body, headers = 404, b"{}", {"X-Error-Code": "RepoNotFound"}
        elif "/resolve/" in path and name in FILES:
            body = FILES[name]
            headers["ETag"] = f'"{hashlib.sha1(body).hexdigest()}"'
        elif "/resolve/" in path or ("/tree/" in path and name not in (COMMIT, "main")):
            status, body = 404, b"{}"
            headers["X-Error-Code"] = "EntryNotFound"
        elif "/tree/" in path or "/paths-info/" in path:
            body = json.dumps(listing).encode()
        else:
            siblings = [{"rfilename": file} for file in FILES]
            body = json.dumps({"id": "owner/set", "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_POST = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def plan(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.has_waited = False
        env = {key: value for key, value in os.environ.items() if key != "HF_TOKEN"}
        env |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
        }
        yield lambda *words, **more: subprocess.run(
            [sys.executable, "-c", PROGRAM, "plan", "--json", "--no-measure", *words],
            env=env | more,
            capture_output=True,
            text=True,
            timeout=120,
        )
        server.shutdown()


def test_a_data_set_is_read_by_id_config_and_split_and_then_offline(plan, model):
    words = (
        f"model={model('bert')}",
        "data.train={path: owner/set, config: large}",
        "data.test={path: owner/set, config: large, split: holdback}",
    )
    done = plan(*words)
    assert done.returncode == 0, done.stderr
    offline = plan(*words, HF_HUB_OFFLINE="1")  # as on a cluster's nodes
    # What follows the data depends on the memory that is free at that moment.
    assert offline.stdout.split('"hardware"')[0] == done.stdout.split('"hardware"')[0]
    facts = json.loads(done.stdout)
    assert (facts["rows"], facts["label_counts"]) == (
        {"train": 3, "eval": 0, "test": 2},
        {"a": 2, "b": 1},
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["data.train=owner/nothing"], "the Hub gave no such data set"),
        (["data.train.split=dev"], "has no split 'dev'"),
        (["model=owner/nothing"], "Check the spelling"),
        (["model=owner/gated"], "is gated"),
        (["model=owner/slow"], "is gated"),  # which shows only at the second try
        (["model=owner/busy"], "limits the rate"),
    ],
)
def test_what_the_hub_lacks_is_refused(plan, model, words, message):
    done = plan(f"model={model('bert')}", "data.train={path: owner/set, config: small}", *words)
    assert done.returncode == 2
    assert message in done.stderr
    assert "Traceback" not in done.stderr
