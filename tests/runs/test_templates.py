"""A run's job as the template for a run of another model."""

import json
from pathlib import Path

import pytest

import tiny
import tunewell
from tunewell.job import loading
from tunewell.runs import consent


def test_what_was_resolved_for_the_old_model_does_not_carry_over(model):
    two = [row for row in tiny.labelled(12) if row["label"] != "high"]
    old = tiny.train(model("bert"), two, "train.steps=1", "train.learning_rate=0.003", "name=old")
    file = old.path / "job.yaml"
    # As if it had been a model of the Hub, which takes longer texts.
    resolved = ("model=acme/bert", f"revision={'a' * 40}", "data.max_length=4096")
    file.write_text(loading.dump(loading.load(file, *resolved)))

    three = tiny.write("three.jsonl", tiny.labelled(12))
    new = tunewell.train(file, f"model={old.path}", f"data.train={three}", "train.steps=2")
    job = loading.load(new.path / "job.yaml")
    assert (new.name, new.summary["steps"], job.revision) == ("old-1", 2, "main")
    assert job.data.max_length < 4096 and job.train.learning_rate == 0.003
    assert set(job.data.labels) == set(tiny.TOPICS)

    typed = consent.load(file, "revision=v2", "data.max_length=9", {"model": "acme/b", "name": "b"})
    assert (typed.revision, typed.data.max_length, typed.name) == ("v2", 9, "b")
    repeated = consent.load(file, "name=again")
    assert (repeated.revision, repeated.data.max_length) == ("a" * 40, 4096)
    assert "data.max_length" in repeated.defaulted_keys()
    with pytest.raises(tunewell.Refused, match="revision would have no effect"):
        tunewell.train(file, f"model={old.path}", "revision=v2")

    setup = Path(old.path / "setup.json")  # of an earlier release
    setup.write_text(json.dumps(json.loads(setup.read_text()) | {"defaulted": None}))
    other = consent.load(file, "model=acme/b")
    assert (other.name, other.revision, other.data.max_length) == (None, "main", None)
    assert consent.load(file, f"model={old.path}").data.max_length == 4096
