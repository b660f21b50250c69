"""A new task brings its own detector, and needs no change to the code that guesses."""

from pathlib import Path

import pytest

import tiny
from tunewell import Refused
from tunewell.data.rows import Chunk
from tunewell.extend import CLASSIFIER, Shape, Task
from tunewell.inference.new_rows import NewRows
from tunewell.job.schema import Job
from tunewell.tasks import registry
from tunewell.tasks.detect.base import ColumnDetector
from tunewell.tasks.detect.guessing import recognise


class GradingDetector(ColumnDetector):
    def wins(self, header, roles, rivals):
        return all(cell.endswith("/10") for cell in header.sample.cells(roles["response"][0]))


class Grading(Task):
    head = CLASSIFIER
    shapes = (Shape(("prompt", "context", "response")),)
    detector = GradingDetector()


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(registry.TASKS, "grading", Grading)


def job_for(file, **columns):
    data = {"train": file, "columns": columns}
    return Job.model_validate({"model": "any", "task": "grading", "data": data})


def test_a_detector_follows_the_shapes_of_the_class_that_it_is_read_from():
    class Narrower(Grading):
        shapes = (Shape(("text", "score")),)

    roles = {"text": ["a"], "score": ["b"]}
    assert isinstance(Narrower.detector, GradingDetector)
    assert Narrower.detector.fits(roles)
    assert not Grading.detector.fits(roles)


@pytest.mark.parametrize(("response", "task"), [("7/10", "grading"), ("Paris", "sft")])
def test_a_new_task_takes_a_file_only_if_its_detector_is_certain(response, task):
    cells = {"prompt": ["Where?"], "context": ["In France."], "response": [response]}
    assert recognise(Chunk("a.csv", "line", [2], cells), None, {}).task == task


@pytest.mark.parametrize("was_trained", [False, True])
def test_rows_to_predict_need_every_input_that_the_shapes_require(was_trained):
    trained = job_for("old.jsonl", prompt="prompt", context="context", response="response")

    def roles_of(row):
        job = job_for(str(Path(tiny.write("new.jsonl", [row])).resolve()))
        rows = NewRows(job, trained if was_trained else None, predicting=True)
        return rows.roles_to_predict("grading", "grading")

    both = roles_of({"prompt": "Where?", "context": "In France."})
    assert both == {"prompt": ["prompt"], "context": ["context"]}
    with pytest.raises(Refused, match="needs one for each of prompt, context"):
        roles_of({"prompt": "Where?"})
