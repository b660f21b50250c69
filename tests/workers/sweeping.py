"""A sweep whose trials are submitted."""

from pathlib import Path

import tiny
import tunewell


def assert_sweeps_side_by_side(model, section, record):
    tiny.write("train.jsonl", tiny.labelled(40))
    tiny.write("test.jsonl", tiny.labelled(9, 1))
    result = tunewell.sweep(
        f"model={model('bert')}",
        "data={train: train.jsonl, test: test.jsonl, holdout: 10}",
        "train.steps=8",
        "eval.metric=loss",
        "sweep={parallel: 2, space: {train.learning_rate: [0, 0.005]}}",
        section,
    )
    runs = [tunewell.Run(Path(trial["run"])) for trial in result["trials"]]
    assert len(runs) == 2 and all((run.path / record).exists() for run in runs)
    # The second was submitted before the first had ended.
    assert tunewell.status(runs[1])["created"] < runs[0].summary["finished"]
    loser = next(t for t in result["trials"] if t["values"]["train.learning_rate"] == 0)
    assert "test/loss" not in tunewell.Run(Path(loser["run"])).summary
    assert "test/loss" in result["scores"] and "learning_rate: 0.005" in result["job"]
