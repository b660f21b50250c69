"""A job of version 1 is upgraded as it is loaded. tests/test_runs_of_version_1.py has whole runs."""

import ast
import json
from pathlib import Path

import pytest

import tunewell
from tunewell.job import loading
from tunewell.job.schema import VERSION
from tunewell.job.unused_keys import refuse_useless_keys
from tunewell.runs import consent

SOURCE = Path(tunewell.__file__).parent


def load(*overrides):
    return consent.load(None, "version=1", "model=org/name", "data.train=train.csv", *overrides)


def reads_a_jobs_version(node):
    """Libraries have versions too, as in torch.version and metadata.version(name)."""
    if not isinstance(node, ast.Attribute) or node.attr not in ("version", "job_version"):
        return False
    return not ast.unparse(node.value).startswith(("torch", "metadata", "importlib", "mlflow"))


def test_no_other_module_reads_a_jobs_version():
    texts = {file.relative_to(SOURCE).as_posix(): file.read_text() for file in SOURCE.rglob("*.py")}
    readers = {
        name
        for name, text in texts.items()
        if ".version" in text or "job_version" in text
        if any(map(reads_a_jobs_version, ast.walk(ast.parse(text))))
    }
    assert readers == {"job/migrate.py"}


def test_the_old_defaults_are_written_out_and_read_back():
    job = load("task=classify", "data.label_type=multiple", "data.train=docs/*.txt")
    assert job.version == VERSION
    assert (job.data.on_too_long, job.data.train.each, job.eval.threshold) == ("truncate", "line", 0.5)  # fmt: skip
    assert "image" in job.data.ignore_columns
    assert loading.undumped(loading.dump(job)).model_dump() == job.model_dump()


def test_keys_that_the_job_sets_are_kept():
    job = load(
        "task=classify", "data={label_type: multiple, on_too_long: skip, columns: {image: image}}",
        "eval.threshold=0.2",
    )  # fmt: skip
    assert (job.data.on_too_long, job.eval.threshold, job.data.ignore_columns) == ("skip", 0.2, None)  # fmt: skip


def test_a_job_of_todays_version_is_left_alone():
    job = load(f"version={VERSION}", "data.label_type=multiple", "data.train=docs/*.txt")
    assert job.data.on_too_long is job.data.train.each is job.eval.threshold is None


@pytest.mark.parametrize(
    "keys",
    [["data.train.sheet=1"], ["data.train.revision=v2"], ["data.eval=eval.csv", "data.group_by=id"],
     ["model=./base", "revision=v2"], ["track={experiment: a, registered_name: b}"]],
)  # fmt: skip
def test_a_key_that_version_1_ignored_is_dropped(keys):
    refuse_useless_keys(load(*keys))
    with pytest.raises(tunewell.Refused, match="would have no effect"):
        refuse_useless_keys(load(f"version={VERSION}", *keys))


def test_keys_of_another_task_are_dropped():
    keys = "data={template: chatml, loss_on: all, labels: [a, b]}"
    classifier, language_model = (load(f"task={task}", keys).data for task in ("classify", "sft"))
    assert (classifier.template, classifier.loss_on, classifier.labels) == ("auto", "response", ["a", "b"])  # fmt: skip
    assert (language_model.template, language_model.labels) == ("chatml", None)


@pytest.mark.parametrize(("is_encoder_decoder", "expected"), [(True, 1024), (False, None)])
def test_an_encoder_decoders_targets_stay_as_long_as_they_could_be(is_encoder_decoder, expected):
    Path("base").mkdir()
    Path("base/config.json").write_text(json.dumps({"is_encoder_decoder": is_encoder_decoder}))
    job = load("task=sft", "model=./base", "data.max_length=1024")
    assert job.data.max_target_length == expected
