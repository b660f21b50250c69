import json
import math
from pathlib import Path

import pytest

import manual
import tiny
import tunewell
from tunewell.data import cache
from tunewell.runs.records import SweepTrial
from tunewell.workflows.sweep import search


@pytest.fixture
def job(model):
    tiny.write("train.jsonl", tiny.labelled(61))
    tiny.write("test.jsonl", tiny.labelled(9, 1))
    Path("job.yaml").write_text(f"""
        model: {model("bert")}
        data: {{train: train.jsonl, test: test.jsonl, holdout: 15}}
        train: {{steps: 12, batch_size: 16}}
        eval: {{every: 4, metric: loss}}
        compute: {{device: cpu, precision: fp32}}
        sweep:
          trials: 9
          space:
            train.learning_rate: [0.005, 0.004, 0.003, 0, 1e30]
    """)
    return "job.yaml"


def test_a_sweep_tries_each_value_once_and_tests_only_its_winner(job, monkeypatch):
    fills, fill = [], cache._fill
    monkeypatch.setattr(cache, "_fill", lambda *arguments: fills.append(fill(*arguments)))
    result = json.loads(manual.run("sweep", job, "name=search", "--json").stdout)
    trials = {trial["values"]["train.learning_rate"]: trial for trial in result["trials"]}
    assert len(trials) == len(result["trials"]) == 5 and len(fills) <= 2
    assert trials.pop(1e30)["state"] == "failed"
    assert result["best"] == min(trials.values(), key=lambda trial: trial["score"])["run"]
    for trial in trials.values():
        summary = tunewell.Run(Path(trial["run"])).summary
        assert summary["eval/loss"] == trial["score"]
        assert ("test/loss" in summary) == (trial["run"] == result["best"])
    assert (
        tunewell.train("runs/search/best.yaml").summary["test/loss"]
        == result["scores"]["test/loss"]
    )
    page = Path("runs/search/report.html").read_text()
    assert page.count("<circle") == 4
    assert f"with loss {result['scores']['eval/loss']:.4f} on the held-out rows" in page
    assert "Trials, scored on the held-out rows" in page and "Only the winner was then" in page
    assert "The winner is" in manual.run("sweep", job, "name=search").stdout


def test_a_hopeless_trial_is_stopped_early(job, monkeypatch):
    values = ({"train.learning_rate": rate} for rate in (0.005, 0.004, 0))
    monkeypatch.setattr(search, "propose", lambda *_: next(values, None))
    trials = tunewell.sweep(job)["trials"]
    assert [trial["state"] for trial in trials] == ["succeeded", "succeeded", "pruned"]
    assert tunewell.Run(Path(trials[-1]["run"])).summary["steps"] == 8
    page = Path(trials[-1]["run"], "report.html").read_text()
    assert "pruned, step 8 of 12" in page and "behind the other trials" in page
    assert "succeeded" not in page and "more train.epochs" not in page


def test_the_same_command_goes_on_after_a_stop(job):
    Path("stop.py").write_text(
        "import os, pathlib\n"
        "def stop(line):\n"
        "    if line['step'] == 5 and len(list(pathlib.Path('runs').glob('*trial*'))) == 2 and not os.path.exists('stopped'):\n"
        "        open('stopped', 'w').close(), os.kill(os.getpid(), 2)"
    )
    words = (
        job,
        "sweep.trials=3",
        "sweep.space.train.learning_rate={log: [1e-4, 1e-2]}",
        "train.callbacks=stop.py:stop",
    )
    with pytest.raises(tunewell.Interrupted, match="same command"):
        tunewell.sweep(*words)
    (page,) = (path.with_name("report.html") for path in Path("runs").glob("*/sweep.json"))
    assert "running" not in page.read_text() and "refresh" not in page.read_text()
    assert "interrupted, 2 trials" in page.read_text()
    resumed, unbroken = tunewell.sweep(*words), tunewell.sweep(*words, "name=unbroken")
    assert [t | {"run": ""} for t in resumed["trials"]] == [
        t | {"run": ""} for t in unbroken["trials"]
    ]
    assert len(tunewell.list()) == 6
    with pytest.raises(tunewell.Refused, match="began with another job"):
        tunewell.sweep(*words, "name=unbroken", "train.steps=5")


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("sweep=null", "no sweep section"),
        ("sweep.space.train.epoch=[1, 2]", "Did you mean train.epochs"),
        ("sweep.space.lora.rank={uniform: [2, 8]}", "lora.rank can't be"),
        ("sweep.space.train.clip={log: [0, 1]}", "must begin above 0"),
        ("sweep.space.eval.metric=[loss]", "the same for all trials"),
        ("sweep.parallel=2", "no effect"),
        ("data.holdout=0", "needs rows to evaluate"),
    ],
)
def test_a_faulty_sweep_leaves_nothing(job, key, message):
    with pytest.raises(tunewell.Refused, match=message):
        tunewell.sweep(job, key)
    assert not list(Path().glob("runs/*"))


def test_the_search_learns_before_its_tenth_trial():
    def mean_distance(budget):
        distances = []
        for seed in range(12):
            trials = []
            for _ in range(9):
                values = search.propose({"x": {"log": [1e-6, 1]}}, trials, budget, False, seed)
                score = abs(math.log10(values["x"]) + 4)
                trials.append(SweepTrial(run="", values=values, state="succeeded", score=score))
            distances += [trial.score for trial in trials[4:]]
        return sum(distances) / len(distances)

    assert mean_distance(budget=9) < 0.9 * mean_distance(budget=100)
