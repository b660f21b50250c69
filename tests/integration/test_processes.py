"""The command as a process of its own: signals, a terminal, and two jobs at once."""

import json
import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import tiny
import tunewell

pytestmark = pytest.mark.integration
COMMAND = [sys.executable, "-m", "tunewell"]


@pytest.fixture
def job(model):
    rows = tiny.write("rows.jsonl", tiny.labelled(200))
    return [
        f"model={model('distilbert')}",
        f"data.train={rows}",
        "train={steps: 400, batch_size: 4}",
    ]


def reach(process, step):
    metrics, deadline = Path("runs/run/metrics.jsonl"), time.monotonic() + 120
    while not (metrics.exists() and metrics.read_text().count("\n") > step):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)


def test_a_run_survives_ctrl_c_then_term_then_kill(job):
    unbroken = tunewell.train(*job)
    words = ["train", *job, "name=run", "save.every=30"]
    for step, number, status in (
        (70, signal.SIGINT, 3),
        (150, signal.SIGTERM, 3),
        (250, signal.SIGKILL, -9),
    ):
        with subprocess.Popen([*COMMAND, *words], stderr=subprocess.PIPE, text=True) as process:
            reach(process, step)
            assert tunewell.status("run")["state"] == "running"
            process.send_signal(number)
            printed = process.communicate(timeout=60)[1]
        assert (process.returncode, tunewell.status("run")["state"]) == (status, "interrupted")
        assert "Traceback" not in printed
        assert status < 0 or printed.endswith("Go on with: tunewell resume runs/run\n")
        words = ["resume", "run"]
    run = tunewell.resume("run")
    assert tiny.steps(run) == tiny.steps(unbroken)
    expected = tiny.weights(unbroken)
    assert all(torch.equal(weight, expected[name]) for name, weight in tiny.weights(run).items())


def test_no_library_writes_among_the_json(job):
    printed = subprocess.check_output(
        [*COMMAND, "train", *job, "train.steps=1", "lora={}", "--json"]
    )
    merged = subprocess.check_output([*COMMAND, "merge", json.loads(printed)["name"], "--json"])
    assert json.loads(merged)["state"] == "succeeded"


def test_a_locale_without_utf_8_loses_no_text(model):
    rows = [row | {"label": f"{row['label']} größer"} for row in tiny.labelled(40)]
    job = [f"model={model('distilbert')}", f"data.train={tiny.write('rows.jsonl', rows)}"]
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}

    def call(*words):
        return subprocess.check_output([*COMMAND, *words], env=env, encoding="ascii")

    assert r"gr\xf6\xdfer" in call("plan", "--no-measure", *job)
    call("train", *job, "train.steps=1", "name=run")
    assert json.loads(call("predict", "run", "rows.jsonl").splitlines()[0])["label"].endswith(
        "größer"
    )


def test_a_terminal_gets_a_bar(job):
    screen, terminal = pty.openpty()
    env = os.environ | {
        "TERM": "xterm",
        "COLUMNS": "120",
        "TTY_INTERACTIVE": "1",
        "PYTHONUTF8": "1",
    }
    with subprocess.Popen([*COMMAND, "train", *job], stderr=terminal, env=env) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # Linux ends a terminal's output with an error
            while block := os.read(screen, 4096):
                shown += block
    os.close(screen)
    assert process.returncode == 0
    for part in ("━", "loss", "examples/s", "left", "Try: tunewell predict"):
        assert part in shown.decode()


def test_two_jobs_at_once_share_a_cache_and_get_names_of_their_own(job, tmp_path):
    env = os.environ | {"TUNEWELL_CACHE": str(tmp_path / "cache"), "OMP_NUM_THREADS": "1"}
    both = [subprocess.Popen([*COMMAND, "train", *job, "train.steps=3"], env=env) for _ in "12"]
    assert [process.wait(timeout=180) for process in both] == [0, 0]
    first, second = tunewell.list()
    assert tiny.steps(first) == pytest.approx(tiny.steps(second), rel=0.02)
    assert len([path for path in (tmp_path / "cache/tokens").iterdir() if path.is_dir()]) == 1


def test_a_short_soak_kills_twice_in_every_phase():
    script = Path(__file__).parents[2] / "scripts/soak.py"
    printed = subprocess.check_output([sys.executable, script, "--kills=10", "--seed=1"], text=True)
    assert "{'step': 2, 'evaluation': 2, 'save': 2, 'rotation': 2, 'export': 2}" in printed
