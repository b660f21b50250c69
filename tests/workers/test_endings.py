"""Workers that tunewell launches itself: how they stop, and how they fail."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

import tiny
import tunewell
from workers import sameness
from workers.servers import until

pytestmark = pytest.mark.workers
COMMAND = [sys.executable, "-m", "tunewell"]


@pytest.fixture
def job(model):
    rows = tiny.write("rows.jsonl", tiny.labelled(200))
    return [
        f"model={model('bert', config=sameness.CALM)}",
        f"data={{train: {rows}, holdout: 0}}",
        "train={steps: 300, batch_size: 5, optimizer: sgd, learning_rate: 0.001}",
        "compute={device: cpu, precision: fp32}",
        "save.every=10",
    ]


@contextmanager
def launched(*words):
    """Also checks that nothing is left behind."""
    mark = {"LAUNCHED_BY": f"{os.getpid()} {time.time()}"}
    with subprocess.Popen(
        [*COMMAND, *words], stderr=subprocess.PIPE, text=True, env=os.environ | mark
    ) as process:
        try:
            yield process
        finally:
            process.kill()

    def has_survivor():
        environments = (each.info["environ"] or {} for each in psutil.process_iter(["environ"]))
        return any(mark.items() <= environment.items() for environment in environments)

    until(lambda: not has_survivor(), 3)  # Longer, and a surviving worker might finish its run.


def reach(process, step):
    metrics, deadline = Path("runs/run/metrics.jsonl"), time.monotonic() + 240
    while not (metrics.exists() and metrics.read_text().count("\n") >= step):
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_workers_save_and_stop_on_ctrl_c_and_cancel_and_go_with_a_killed_launcher(job):
    unbroken = tunewell.train(*job)
    with launched("train", *job, "name=run", "compute.workers=2") as process:
        reach(process, 20)
        assert not [c for p in psutil.Process(process.pid).children(True) for c in p.net_connections()
                    if c.laddr.ip not in ("127.0.0.1", "::1")]  # fmt: skip
        process.send_signal(signal.SIGINT)
        printed = process.communicate(timeout=60)[1]
    status = tunewell.status("run")
    assert (process.returncode, status["state"]) == (3, "interrupted")
    assert printed.endswith(
        f"up to {status['step']} are saved. Go on with: tunewell resume runs/run\n"
    )
    assert printed.count("Fast path") == 1 and "2 x cpu" in printed and "Training: step" in printed

    with launched("resume", "run", "compute.engine=fsdp2") as process:
        reach(process, status["step"] + 5)
        tunewell.cancel("run")
        status = tunewell.status("run")
        assert (process.wait(timeout=60), status["state"]) == (3, "cancelled")
    assert Path(f"runs/run/checkpoints/step-{status['step']}").is_dir()

    with launched("resume", "run") as process:
        while tunewell.status("run")["state"] == "cancelled":
            assert process.poll() is None
            time.sleep(0.1)
        with pytest.raises(tunewell.Refused, match="another process"):
            tunewell.resume("run")
        reach(process, status["step"] + 5)
    assert tunewell.status("run")["state"] == "interrupted"
    run = tunewell.resume("run", "compute.workers=1")
    assert tiny.steps(run) == pytest.approx(tiny.steps(unbroken), rel=1e-4)


@pytest.mark.parametrize(
    ("fault", "engine", "message"),
    [
        ("raise 1 12", "fsdp2", "Worker 1 on * failed: ValueError: the coffee ran out"),
        ("SIGKILL 0 12", "native", "Worker 0 on * died without a word"),
        ("SIGSTOP 1 12", "native", "Worker 1 on * has been silent for 0:08"),
        ("hang 1 12", "native", "Worker 1 on * has kept the others waiting for 0:08"),
    ],
)
def test_a_lost_worker_is_named_first_and_ends_the_run_in_seconds(job, fault, engine, message):
    keys = (
        f"compute={{workers: 2, engine: {engine}, timeout: {'8s' if '0:08' in message else '10m'}}}"
    )
    with launched("train", *job, "name=run", keys, sameness.with_fault(fault)) as process:
        reach(process, 11)
        printed = process.communicate(timeout=45)[1]  # which a hang would pass
    status = tunewell.status("run")
    assert (process.returncode, status["state"]) == (1, "failed")
    assert printed.endswith(status["reason"] + "\n") and "Traceback" not in printed
    assert status["reason"].startswith(message.replace("*", os.uname().nodename))
    assert "The steps up to 10 are saved" in status["reason"]
    if fault.startswith("raise"):
        log = Path("runs/run/log.txt").read_text()
        assert "in inject" in log.split("Traceback")[1]


CHOOSY_TASK = """
import os
from tunewell import Refused
from tunewell.tasks.classify.task import Classify

class Choosy(Classify):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        if "RANK" in os.environ:
            raise Refused("Only a worker finds this fault.")
"""


def test_a_refusal_in_the_workers_leaves_no_run(job):
    Path("choosy.py").write_text(CHOOSY_TASK)
    with pytest.raises(tunewell.Refused, match="Only a worker finds"):
        tunewell.train(*job, "task=choosy.py:Choosy", "compute.workers=2")
    assert not tunewell.list()


def test_workers_start_from_a_notebook(job):
    import nbclient
    import nbformat

    code = f"""import tunewell
rows = {tiny.labelled(12)!r}
run = tunewell.train(*{job!r}, "train.steps=3", "compute.workers=2", data={{"train": rows}})
print(run.summary["compute/workers"], len(run.metrics))"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    nbclient.NotebookClient(notebook, timeout=300).execute()
    said = {name: "".join(o["text"] for o in notebook.cells[0].outputs if o.get("name") == name)
            for name in ("stdout", "stderr")}  # fmt: skip
    assert said["stdout"] == "2 3\n"
    assert "Done: 3 steps" in said["stderr"]


def test_a_full_disk_costs_only_the_steps_since_the_last_checkpoint(job):
    settings = (*job, "train.steps=30", "save.keep=3")
    unbroken = tunewell.train(*settings)
    size = sum(file.stat().st_size for file in unbroken.path.glob("checkpoints/step-30/*"))
    Path("small").mkdir()
    subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"size={int(1.7 * size) + 60_000}", "small", "small"],
        check=True,
    )
    try:
        with pytest.raises(tunewell.Failed, match=r"is full\. The steps up to 10 are saved"):
            tunewell.train(*settings, "output=small", "name=run")
        assert tunewell.status("small/run")["state"] == "failed"
        subprocess.run(["mount", "-o", "remount,size=20m", "small"], check=True)
        assert tiny.steps(tunewell.resume("small/run")) == tiny.steps(unbroken)
    finally:
        subprocess.run(["umount", "--lazy", "small"], check=True)


@pytest.mark.parametrize(("engine", "attempts"), [("native", 1), ("fsdp2", 2)])
def test_a_worker_that_runs_out_of_memory_repeats_its_step_or_all_start_again(
    model, tmp_path, engine, attempts
):
    words = [
        *sameness.job(model, tmp_path, "sft"),
        "save.every=5",
        "compute.micro_batch_tokens=400",
    ]
    fault = sameness.with_fault("memory 1 7")
    run = tunewell.train(*words, fault, "compute.workers=2", f"compute.engine={engine}")
    assert sameness.was_injected(fault)
    assert tunewell.status(run)["attempt"] == attempts
    assert (
        json.loads((run.path / "shortage.json").read_text())["limits"]["micro_batch_tokens"] == 200
    )
    start = tunewell.train(*words, "train={steps: 1, learning_rate: 0}")
    sameness.assert_same(run.path, tunewell.train(*words), start, "sgd")
