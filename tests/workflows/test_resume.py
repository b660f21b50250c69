import errno
import functools
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import tiny
import tunewell
from interruptions import after_step, crash_in, stop_after
from tunewell.engines.native import Native
from tunewell.runs import checkpoints
from tunewell.runs.folder import RunFolder
from tunewell.tasks.base import Evaluation
from tunewell.training import runner

SETTINGS = ("train.batch_size=4", "train.epochs=3", "train.dropout=0.1", "train.learning_rate=1e-3")


def calling(callback):
    """The `train` section that adds a callback to a job."""
    return {"callbacks": [callback]}


def crash():
    raise RuntimeError("the power failed")


def scripted_losses(monkeypatch, *losses):
    left = [1.0, *losses]  # the first is the untuned model's
    monkeypatch.setattr(
        runner,
        "evaluate",
        lambda *_: Evaluation({"loss": left.pop(0), "perplexity": 1.0}),
    )


def saved(name):
    return sorted(int(path.name[5:]) for path in Path("runs", name, "checkpoints").iterdir())


def assert_same_run(run, unbroken):
    def timeless(lines):
        return [{key: value for key, value in line.items() if key != "seconds"} for line in lines]

    assert timeless(run.metrics) == timeless(unbroken.metrics)
    got, expected = tiny.weights(run), tiny.weights(unbroken)
    assert got.keys() == expected.keys()
    assert all(torch.equal(got[name], expected[name]) for name in expected)


@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        ("distilbert", ()),
        ("deberta", ("lora.dropout=0.1",)),
        ("gpt2", ("train.optimizer=adafactor",)),
        ("llama", ("lora.dropout=0.1", "train.batch_tokens=60", "data.added_tokens=day was")),
        ("t5", ()),
    ],
)
def test_ctrl_c_in_the_second_epoch_then_resume_equals_an_unbroken_run(model, kind, extra):
    rows = tiny.labelled(26) if "bert" in kind else tiny.exchanges(26)
    settings = (*SETTINGS, "data.holdout=4", *extra)
    unbroken = tiny.train(model(kind), rows, *settings)
    first, second = [line["step"] for line in unbroken.metrics if "eval/loss" in line][:2]
    middle = (first + second) // 2

    with pytest.raises(tunewell.Interrupted, match="tunewell resume runs/broken"):
        tiny.train(model(kind), rows, *settings, name="broken", train=calling(stop_after(middle)))
    assert tunewell.status("broken")["state"] == "interrupted"
    assert saved("broken")[-1] == middle

    run = tunewell.resume("broken")
    assert f"Resuming from the checkpoint of step {middle}." in tunewell.logs("broken")
    assert (run.state, tunewell.status(run)["attempt"]) == ("succeeded", 2)
    assert_same_run(run, unbroken)


def test_a_crash_between_checkpoints_repeats_steps_but_records_each_once(model):
    unbroken = tiny.train(model("bert"), tiny.labelled(24), *SETTINGS)
    with pytest.raises(tunewell.Failed, match="the power failed"):
        tiny.train(
            model("bert"),
            tiny.labelled(24),
            *SETTINGS,
            "save.every=10",
            name="broken",
            train=calling(crash_in(14)),
        )
    assert tunewell.status("broken")["state"] == "failed"
    assert "Traceback" in Path("runs/broken/log.txt").read_text()
    assert_same_run(tunewell.resume("broken"), unbroken)


def test_a_half_written_checkpoint_is_ignored_and_rotates_nothing_out(model, monkeypatch, capsys):
    settings = (*SETTINGS, "train.steps=24", "save={every: 10, keep: 1}")
    unbroken = tiny.train(model("bert"), tiny.labelled(24), *settings)
    write = checkpoints.write_json
    with monkeypatch.context() as patch:
        patch.setattr(
            checkpoints, "write_json", lambda p, v: crash() if v["step"] == 20 else write(p, v)
        )
        with pytest.raises(tunewell.Failed):
            tiny.train(model("bert"), tiny.labelled(24), *settings, name="broken")
    assert saved("broken") == [10]
    leftover = Path("runs/broken/checkpoints/.step-20.draft")  # as a kill would leave it
    leftover.mkdir()
    (leftover / "weights.safetensors").write_bytes(b"half")

    run = tunewell.resume("broken")
    assert "checkpoint of step 10" in capsys.readouterr().err
    assert saved("broken") == [24]
    assert_same_run(run, unbroken)


def test_a_damaged_newest_checkpoint_costs_only_the_steps_since_the_one_before(model, capsys):
    unbroken = tiny.train(model("bert"), tiny.labelled(24), *SETTINGS)
    with pytest.raises(tunewell.Failed):
        tiny.train(
            model("bert"),
            tiny.labelled(24),
            *SETTINGS,
            "save.every=5",
            name="broken",
            train=calling(crash_in(12)),
        )
    os.truncate("runs/broken/checkpoints/step-10/optimizer.safetensors", 5000)
    assert_same_run(tunewell.resume("broken"), unbroken)
    assert "checkpoint of step 5." in capsys.readouterr().err


def test_rotation_keeps_the_best_and_the_newest_also_after_a_resume(model, monkeypatch):
    scripted_losses(monkeypatch, 0.4, 0.7, 0.9)
    settings = ("data.holdout=4", "train.steps=6", "eval.every=2", "save={every: 2, keep: 1}")
    with pytest.raises(tunewell.Interrupted):
        tiny.train(
            model("llama"), tiny.exchanges(20), *settings, name="run", train=calling(stop_after(5))
        )
    assert saved("run") == [2, 5]

    run = tunewell.resume("run")
    assert saved("run") == [2, 6]
    assert (run.summary["best_step"], run.summary["eval/loss"]) == (2, 0.4)
    best = checkpoints.Checkpoints(run.path / "checkpoints", 1).load(2, "weights")
    assert all(torch.equal(best[name], weight) for name, weight in tiny.weights(run).items())


def test_patience_stops_the_run_and_counts_across_a_resume(model, monkeypatch):
    scripted_losses(monkeypatch, 0.9, 0.5, 0.6, 0.5, 0.1)
    settings = ("data.holdout=4", "train.steps=9", "eval={every: 1, patience: 2}")
    with pytest.raises(tunewell.Interrupted):
        tiny.train(
            model("llama"), tiny.exchanges(20), *settings, name="run", train=calling(stop_after(3))
        )
    summary = tunewell.resume("run").summary
    assert (summary["steps"], summary["best_step"]) == (4, 2)


@pytest.mark.parametrize(
    ("every", "expected"), [("epoch", [3, 6, 7]), ("0s", [5, 6, 7]), ("1h", [7])]
)
def test_checkpoints_come_by_epoch_or_by_time(model, every, expected):
    settings = ("train={steps: 7, batch_size: 4}", f"save.every={every}", "save.keep=3")
    assert saved(tiny.train(model("bert"), tiny.labelled(12), *settings).name) == expected


def test_a_loss_that_is_not_finite_fails_the_run_and_is_never_saved(model, monkeypatch):
    norms = iter([1.0, 1.0, float("nan")])
    monkeypatch.setattr(Native, "gradient_norm", lambda _: next(norms))
    with pytest.raises(tunewell.Failed, match="no longer finite at step 3"):
        tiny.train(model("bert"), tiny.labelled(24), "save.every=1", name="run")
    assert saved("run") == [1, 2]
    assert not Path("runs/run/model").exists()


@pytest.fixture
def stopped(model):
    with pytest.raises(tunewell.Interrupted):
        tiny.train(
            model("bert"),
            tiny.labelled(24),
            "train.steps=4",
            name="run",
            train=calling(stop_after(2)),
        )


def test_resume_refuses_a_key_that_fixes_the_result_and_changed_data(stopped):
    with pytest.raises(tunewell.Refused, match=r"train\.steps can't be set on resuming"):
        tunewell.resume("run", "train.steps=9")
    tiny.write("train.jsonl", tiny.labelled(24, seed=1))
    with pytest.raises(tunewell.Refused, match=r"train\.jsonl\) has changed"):
        tunewell.resume("run")
    assert tunewell.status("run")["state"] == "interrupted"


def test_resume_reuses_what_was_chosen_and_says_what_changed(stopped, capsys):
    setup = json.loads(Path("runs/run/setup.json").read_text())
    setup["hardware"]["micro_batch_tokens"] = 77
    Path("runs/run/setup.json").write_text(json.dumps(setup))
    summary = tunewell.resume("run", "compute.recompute=true").summary
    assert summary["compute/micro_batch_tokens"] == 77
    assert "recompute changes from False to True" in capsys.readouterr().err


def test_a_run_on_rows_from_python_resumes_without_them_after_a_move(model):
    keys = {"model": model("bert"), "data": {"train": tiny.labelled(24)}, "train": {"steps": 4}}
    unbroken = tunewell.train(**keys)
    keys["train"] |= calling(stop_after(2))
    with pytest.raises(tunewell.Interrupted):
        tunewell.train(**keys, name="run")
    assert_same_run(tunewell.resume(Path("runs/run").rename("moved")), unbroken)


@pytest.mark.parametrize("rows", [tiny.labelled(40), tiny.exchanges(40)], ids=["classify", "sft"])
def test_the_saved_job_repeats_the_run(model, rows):
    first = tunewell.train(model=model("gpt2"), data={"train": rows}, lora={}, train={"epochs": 1})
    assert_same_run(tunewell.train(first.path / "job.yaml", "name=again"), first)


def test_a_changed_byte_in_the_newest_checkpoint_is_noticed(model, capsys):
    settings = (model("bert"), tiny.labelled(24), *SETTINGS, "save.every=2")
    with pytest.raises(tunewell.Failed, match="The steps up to 4 are saved"):
        tiny.train(*settings, name="run", train=calling(crash_in(6)))
    file = Path("runs/run/checkpoints/step-4/optimizer.safetensors")
    content = bytearray(file.read_bytes())
    content[-9] ^= 1
    file.write_bytes(content)
    assert_same_run(tunewell.resume("run"), tiny.train(*settings))
    assert "step 4 is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("layout", ["format 1", "shards"])
def test_checkpoints_of_either_layout_resume(model, monkeypatch, capsys, layout):
    settings = (model("bert"), tiny.labelled(24), *SETTINGS)
    unbroken = tiny.train(*settings)
    if layout == "shards":
        monkeypatch.setattr(checkpoints.shards, "SMALLEST_SHARD", 20_000)
    with pytest.raises(tunewell.Interrupted):
        tiny.train(*settings, name="run", train=calling(stop_after(5)))
    file = Path("runs/run/checkpoints/step-5/state.json")
    state = json.loads(file.read_text())
    assert (len(state.pop("checksums")) > 2) is (layout == "shards")
    if layout == "format 1":
        file.write_text(json.dumps(state | {"format": 1}))
    assert_same_run(tunewell.resume("run"), unbroken)
    assert "checkpoint of step 5." in capsys.readouterr().err


def test_a_large_checkpoint_is_finished_while_training_goes_on(model, monkeypatch):
    monkeypatch.setattr(checkpoints, "OVERLAPPED_FROM", 0)
    checksum, went_on = checkpoints._checksum, threading.Event()
    monkeypatch.setattr(checkpoints, "_checksum", lambda f: went_on.wait(60) and checksum(f))
    job = (model("bert"), tiny.labelled(9), "train.steps=8", "save={every: 2, keep: 9}")
    seen = []

    def look_and_go_on():
        seen.extend(Path("runs/run/checkpoints").glob("step-*"))
        went_on.set()

    run = tiny.train(*job, "name=run", train=calling(after_step(3, look_and_go_on)))
    assert went_on.is_set() and not seen and saved("run") == [2, 4, 6, 8]
    for later in (4, 6, 8):
        shutil.rmtree(run.path / f"checkpoints/step-{later}")
    RunFolder(run.path).write("status", RunFolder(run.path).read("status") | {"state": "failed"})
    assert_same_run(tunewell.resume(run), tiny.train(*job))


def test_a_checkpoint_that_fails_in_the_background_fails_the_run(model, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(checkpoints, "OVERLAPPED_FROM", 0)
    monkeypatch.setattr(checkpoints, "_checksum", full)
    with pytest.raises(tunewell.Failed, match=r"is full\. No step is saved yet"):
        tiny.train(model("bert"), tiny.labelled(9), "train.steps=2", "name=run")
    assert saved("run") == []


@pytest.mark.parametrize("overlapped_from", [0, 2**30])
@pytest.mark.parametrize("failing", [None, "write", "sync"])
def test_several_workers_make_one_checkpoint_or_none(monkeypatch, overlapped_from, failing):
    barrier, offered = threading.Barrier(2, timeout=60), [None, None]

    def gather(rank, value):
        offered[rank] = value
        barrier.wait()
        values = list(offered)
        barrier.wait()
        return values

    def fail_on_the_second(work):
        def guarded(*arguments):
            if "worker-1" in str(arguments):
                raise OSError("No space left on device")
            return work(*arguments)

        return guarded

    def save(rank):
        saver = checkpoints.Checkpoints(Path("saved"), 2, rank, functools.partial(gather, rank))
        saver.save(checkpoints.State(3), [(f"w{rank}", torch.ones(2))], [])
        saver.finish()

    monkeypatch.setattr(checkpoints, "OVERLAPPED_FROM", overlapped_from)
    if failing:
        owner = checkpoints.shards if failing == "write" else checkpoints
        monkeypatch.setattr(owner, failing, fail_on_the_second(getattr(owner, failing)))
    with ThreadPoolExecutor(2) as workers:
        errors = [future.exception() for future in [workers.submit(save, n) for n in (0, 1)]]
    reader = checkpoints.Checkpoints(Path("saved"), 2)
    if failing:
        assert all("No space left" in str(error) for error in errors)
        assert not list(Path("saved").iterdir())
    else:
        assert errors == [None, None] and set(reader.load(3, "weights")) == {"w0", "w1"}
        assert reader.newest().step == 3
        (reader.path(3) / "weights-worker-1.safetensors").unlink()
        assert reader.newest().step == 0
