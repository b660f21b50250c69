"""What training says of dropped labels and of a run that diverges is true, and can be followed."""

import json
import re
import shlex

import pytest

import tiny
import tunewell
from tunewell.errors import Diverged
from tunewell.runs import endings
from tunewell.runs.folder import RunFolder


def rows(labels):
    return [{"text": f"day {n}", "label": label} for n, label in enumerate(labels * 3)]


@pytest.mark.parametrize("labels", [["a", "b, c", "no", "x"], ["0", "1", "2", "3"]])
def test_dropped_labels_are_named_with_an_override_that_keeps_them(model, labels):
    base = model("bert", head=tuple(labels))
    run = tiny.train(base, rows(labels[::3]), "train.steps=1")
    (warning,) = (line for line in tunewell.logs(run) if "drops" in line)
    assert f"drops 2 of the base model's 4 labels, which this job lacks: '{labels[1]}', " in warning
    (override,) = shlex.split(re.search(r"if you add (.*)", warning)[1])

    run = tiny.train(base, rows(labels[::3]), "train.steps=1", override)
    log = "\n".join(tunewell.logs(run))
    assert "keeps its weights for 4 of the 4 labels" in log and "drops" not in log
    counts = json.loads((run.path / "setup.json").read_text())["data"]["label_counts"]
    assert counts == dict(zip(labels, [3, 0, 0, 3], strict=True))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "labels", [["a", "b"], [["a"], ["a", "b"], ["c"]], [0.5, 1.25, 2.5, 3.1, 4.2, 7.7]], ids=str
)
def test_a_run_that_diverges_in_fp32_is_only_told_to_lower_its_rate(model, labels):
    keys = "data.eval=train.jsonl", "eval.every=1", "train={steps: 4, warmup: 0}"
    with pytest.raises(tunewell.Failed, match=r"evaluation's loss.*lower train\.learning_rate\.$"):
        tiny.train(model("bert"), rows(labels), *keys, "train.learning_rate=1e12")


@pytest.mark.parametrize(("precision", "advice"), [("bf16", "fp32."), ("fp16", "fp32 or bf16.")])
def test_a_run_that_diverges_in_16_bits_is_told_of_safer_precisions(tmp_path, precision, advice):
    folder = RunFolder(tmp_path)
    folder.update_setup(hardware={"precision": precision})
    assert endings.explained(Diverged("It diverged"), folder).endswith(f"precision={advice}")
