"""Requests a second from 16 clients: `tunewell serve` beside a `pipeline` behind FastAPI."""

import argparse
import http.client
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from measure import header, peak_gib, row, spread
from workloads import WORKLOADS

CLIENTS, REQUESTS, REPEATS = 16, 800, 3
# With `async`, requests take turns. Without, FastAPI's threads run them side by side.
PIPELINE = """
import sys, fastapi, transformers, uvicorn
classify = transformers.pipeline("text-classification", sys.argv[1], dtype=sys.argv[2], device="cpu")
app = fastapi.FastAPI()
@app.post("/predict")
{kind} predict(body: dict):
    return classify(body["inputs"], top_k=None)
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[-1]), log_level="warning")
"""  # noqa: E501


def ask(port: int, texts: list[str]) -> list[float]:
    """One client, which sends each text once the last is answered. Returns their seconds."""
    seconds = []
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        for text in texts:
            started, body = time.perf_counter(), json.dumps({"inputs": text})
            connection.request("POST", "/predict", body, {"Content-Type": "application/json"})
            answer = json.load(connection.getresponse())
            if not isinstance(answer, list):
                raise SystemExit(f"A request failed: {answer}")
            seconds.append(time.perf_counter() - started)
    return seconds


def measure(title: str, words: list[str], texts: list[str]) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shares, rates, waits = [texts[client::CLIENTS] for client in range(CLIENTS)], [], []
    command = [sys.executable, *words, str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                try:
                    ask(port, texts[:CLIENTS])
                    break
                except ConnectionError:
                    time.sleep(0.5)
            for _ in range(REPEATS):
                started = time.perf_counter()
                with ThreadPoolExecutor(CLIENTS) as clients:
                    for seconds in clients.map(ask, [port] * CLIENTS, shares):
                        waits += seconds
                rates.append(len(texts) / (time.perf_counter() - started))
        finally:
            server.kill()
    row(title, spread(rates), f"{1000 * statistics.median(waits):.0f}")


def main(data: Path) -> None:
    work = WORKLOADS["intents"]
    texts = [each["text"] for each in work.rows(data)][:REQUESTS]
    with tempfile.TemporaryDirectory() as scratch:
        peak_gib("-m", "tunewell", "train", *work.job(data, Path(scratch)), "train.steps=1")
        model = f"{scratch}/ours/model"
        header("server", "requests/s", "median wait, ms")
        for precision, dtype in (("fp32", "float32"), ("bf16", "bfloat16")):
            keys = ["compute.device=cpu", f"compute.precision={precision}"]
            words = ["-m", "tunewell", "serve", model, *keys, "--port"]
            measure(f"tunewell, {precision}", words, texts)
            for kind in ("async def", "def"):
                words = ["-c", PIPELINE.format(kind=kind), model, dtype]
                measure(f"`pipeline`, {precision}, `{kind}`", words, texts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data sets")
    main(parser.parse_args().data)
