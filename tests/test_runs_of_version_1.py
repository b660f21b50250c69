"""Runs that depend on a behaviour of job version 1 open, and go on under today's code."""

import json
from pathlib import Path

import pytest

import contract
import stored
import tiny
import tunewell
from tunewell.runs import consent
from tunewell.runs.checkpoints import Checkpoints
from tunewell.runs.folder import RunFolder
from tunewell.workflows.status import Run

pytestmark = pytest.mark.integration

NOTICE = "now trains differently"
UNCHANGED = (
    "documents", "multi_label", "long_targets", "experts", "frozen_experts", "text_part",
    "text_part_adapter", "towers", "towers_adapter",
)  # fmt: skip
# Where the old way was a fault, with what `resume` says about it.
CORRECTED = {
    "reasoning": "Its rows now give",
    "shared_length": "Its rows now give",
    "held_out_documents": "Other documents are now held out",
    "marian": "embed_positions.weight",
    "router": "load-balancing loss",
    "chat_tokens": "untrained chat tokens",
    "added_tokens": "untrained chat tokens",
}
ADAPTERS = (
    "experts", "frozen_experts", "chat_tokens", "added_tokens", "text_part_adapter",
    "towers_adapter",
)  # fmt: skip


def twins(case):
    folder = stored.unpack(stored.VERSION_1, case)
    return Run(folder / "finished"), Run(folder / "interrupted")


def assert_answers_as_stored(run):
    then = json.loads(Path("runs/answers.json").read_text())
    predictions = list(tunewell.predict(run, "runs/new.jsonl", **then["options"]))
    for ours, theirs in zip(predictions, then["predictions"], strict=True):
        assert {key: ours[key] for key in theirs} == contract.close_to(theirs, 1e-4)


def notices(run):
    return [line for line in tunewell.logs(run) if NOTICE in line]


@pytest.mark.parametrize("case", [*UNCHANGED, *CORRECTED])
def test_a_finished_run_predicts_scores_and_reports(case):
    finished, _ = twins(case)
    assert_answers_as_stored(finished)
    assert tunewell.report(finished).is_file()
    loss = tunewell.eval(finished, "runs/new.jsonl")["loss"]
    then = json.loads(Path("runs/answers.json").read_text())["scores"]["loss"]
    # `eval` makes examples of new rows as training does today.
    assert (loss == pytest.approx(then, rel=1e-4)) == (case not in ("reasoning", "shared_length"))


@pytest.mark.parametrize("case", ADAPTERS)
def test_an_adapter_merges_from_its_model_and_from_its_checkpoint(case):
    finished, _ = twins(case)
    best = finished.path / f"checkpoints/step-{finished.summary['best_step']}"
    expected = tunewell.eval(finished, "runs/new.jsonl")["loss"]
    for name, source in (("from-run", finished), ("from-checkpoint", best)):
        merged = tunewell.merge(source, name=name)
        assert_answers_as_stored(merged)
        assert tunewell.eval(merged, "runs/new.jsonl")["loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("case", UNCHANGED)
def test_a_stopped_run_ends_as_its_unbroken_twin_did(case):
    finished, interrupted = twins(case)
    tunewell.resume(interrupted)
    assert "Resuming from the checkpoint of step 2." in tunewell.logs(interrupted)
    assert not notices(interrupted)
    for key in ("loss", "eval/loss"):
        assert tiny.steps(interrupted, key) == pytest.approx(tiny.steps(finished, key), rel=1e-4)
    losses = [tunewell.eval(run, "runs/new.jsonl")["loss"] for run in (interrupted, finished)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.mark.parametrize("case", CORRECTED)
def test_a_stopped_run_says_which_fault_is_corrected(case):
    finished, interrupted = twins(case)
    assert tunewell.resume(interrupted).state == "succeeded"
    assert "Resuming from the checkpoint of step 2." in tunewell.logs(interrupted)
    (notice,) = notices(interrupted)
    assert CORRECTED[case] in notice
    if case in ("router", "chat_tokens", "added_tokens"):  # The weights are those of the twin.
        step = next(line for line in interrupted.metrics if line["step"] == 3)
        loss = step["loss"] - step.get("router_loss", 0)
        assert loss == pytest.approx(tiny.steps(finished)[2], rel=1e-4)


def test_added_tokens_keep_their_optimizer_state_beside_the_new_rows():
    finished, interrupted = twins("added_tokens")
    tunewell.resume(interrupted)
    old, new = (Checkpoints(run.path / "checkpoints", 1).load(4, "optimizer") for run in (finished, interrupted))  # fmt: skip
    moments = [key for key in old if "trainable_tokens" in key and key.endswith("exp_avg_sq")]
    assert len(moments) == 2 and all(len(new[key]) > len(old[key]) for key in moments)
    kept = {key: new[key][: len(old[key])] for key in moments}
    assert tiny.relative_error(kept, {key: old[key] for key in moments}) < 0.1


@pytest.mark.parametrize("case", ["documents", "multi_label", "towers"])
def test_a_stored_job_repeats_its_run(case):
    finished, _ = twins(case)
    again = tunewell.train(finished.path / "job.yaml", "name=again")
    assert tiny.steps(again) == pytest.approx(tiny.steps(finished), rel=1e-4)


def test_images_are_ignored_in_the_training_data_and_not_in_new_rows():
    folder = RunFolder(twins("towers")[0].path)
    assert "image" in consent.job_of(folder).data.ignore_columns
    assert consent.job_of(folder, needs=["data.labels"]).data.ignore_columns is None
