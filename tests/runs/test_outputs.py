"""An output replaces an earlier output, and no other file."""

import os
import shutil
from pathlib import Path

import pytest

import tiny
import tunewell
from tunewell import Refused
from tunewell.runs import outputs
from tunewell.workflows.export import destination

WRITERS = {
    "predict": lambda run, to: tunewell.predict(run, "new.jsonl", to=to),
    "eval": lambda run, to: tunewell.eval(run, "new.jsonl", errors=to),
    "audit": lambda run, to: tunewell.audit(run, to=to),
}


@pytest.fixture
def run(model):
    tiny.write("new.jsonl", tiny.labelled(6, seed=1))
    return tiny.train(model("bert"), tiny.labelled(12), "train.steps=1", "name=run")


def all_files():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


def write(name, text="ours"):
    with outputs.written(Path(name)) as temporary:
        temporary.write_text(text)


def test_no_input_record_or_unrelated_file_is_replaced_under_any_spelling(run):
    shutil.copytree(run.path, "runs/other")
    Path("notes.csv").write_text("mine")
    Path("soft.jsonl").symlink_to("train.jsonl")
    Path("dangling.jsonl").symlink_to("runs/run/skipped.jsonl")
    Path("folder").symlink_to("runs/other")
    os.link("train.jsonl", "hard.jsonl")
    before = all_files()
    for to in (
        "train.jsonl", "new.jsonl", "notes.csv", "soft.jsonl", "hard.jsonl", "dangling.jsonl",
        "runs/../train.jsonl", "runs/run/metrics.jsonl", "runs/other/metrics.jsonl",
        "folder/skipped.jsonl", "runs/run/model/new.csv",
    ):  # fmt: skip
        for writer in WRITERS.values():
            with pytest.raises(Refused, match=r"would be lost|belongs to the run"):
                writer(run, to)
    assert all_files() == before


def test_a_command_can_be_repeated_until_its_output_is_edited_or_trained_on(run, model):
    for name, writer in WRITERS.items():
        for _ in range(2):
            writer(run, f"{name}.csv")
    WRITERS["predict"](run, "runs/run/predictions.csv")
    with Path("eval.csv").open("a") as file:
        file.write("a correction\n")
    tiny.train(model("bert"), "predict.csv", "train.steps=1", "data.columns.label=input_label")
    for name in ("eval", "predict"):
        with pytest.raises(Refused, match="would be lost"):
            WRITERS[name](run, f"{name}.csv")


def test_an_output_is_still_ours_in_a_renamed_folder_and_through_a_link():
    Path("old").mkdir()
    write("old/out.csv")
    Path("old").rename("new")
    Path("link.csv").symlink_to("new/out.csv")
    write("link.csv", "again")
    assert Path("link.csv").is_symlink() and Path("new/out.csv").read_text() == "again"


def test_an_empty_file_as_mktemp_makes_is_accepted():
    Path("out.csv").touch()
    write("out.csv")
    assert Path("out.csv").read_text() == "ours"


def test_a_file_that_appears_while_the_command_runs_is_kept():
    with pytest.raises(Refused, match="would be lost"), outputs.written(Path("out.csv")) as file:
        file.write_text("ours")
        Path("out.csv").write_text("mine")
    assert all_files() == {Path("out.csv"): b"mine"}


def test_a_comparison_replaces_only_an_earlier_one_and_no_export_goes_into_a_runs_parts(run):
    assert tunewell.report(run, run) == tunewell.report(run, run)
    Path("runs/comparison.html").write_text("mine")
    assert {tunewell.report(run, run).name for _ in range(2)} == {"comparison-2.html"}
    assert Path("runs/comparison.html").read_text() == "mine"
    for inside in ("model/onnx", "checkpoints/step-9", "code"):
        with pytest.raises(Refused, match="belongs to the run"):
            destination.require_free(run.path / inside)
    destination.require_free(run.path / "onnx")
