"""An audit's folds never learn from a model that has seen the rows."""

import shutil

import pytest

import tiny
import tunewell

pytestmark = pytest.mark.integration

LEARNS = "train={epochs: 4, batch_size: 16, learning_rate: 0.005}"
BRIEF = "train={steps: 1, learning_rate: 0.00001}"
ROWS = tiny.labelled(48)


@pytest.mark.parametrize("lora", [[], ["lora.rank=4"]], ids=["full", "lora"])
def test_a_run_that_was_trained_on_is_audited_like_the_first(model, lora):
    first = tiny.train(model("bert"), ROWS, LEARNS, *lora)
    second = tiny.train((tunewell.merge(first) if lora else first).path, ROWS, BRIEF)
    third = tiny.train(second.path, ROWS, BRIEF)
    expected = tunewell.audit(first)
    assert expected["suspects"] + expected["disputed"]
    assert tunewell.audit(third) == expected


def test_the_nearest_model_that_has_not_seen_the_rows_is_used_or_else_none(model):
    other = tiny.train(model("bert"), tiny.labelled(24, 7), BRIEF)
    first = tiny.train(other.path, ROWS, LEARNS)
    second = tiny.train(first.path, ROWS, BRIEF)
    assert tunewell.audit(second) == tunewell.audit(first)
    shutil.rmtree(other.path)
    with pytest.raises(tunewell.Refused, match=r"may have trained on these rows.*no folder"):
        tunewell.audit(second)


def test_a_teacher_that_has_seen_the_rows_has_no_say(model):
    teacher = tiny.train(model("bert"), ROWS, LEARNS)
    student = tiny.train(model("bert"), ROWS, LEARNS, f"distill.teacher={teacher.path}")
    assert tunewell.audit(student) == tunewell.audit(teacher)


def test_a_run_of_another_task_lends_no_settings(model):
    texts = [{"text": row["text"]} for row in ROWS]
    adapted = tiny.train(model("bert"), texts, "task=mlm", BRIEF)
    run = tiny.train(adapted.path, ROWS, BRIEF)
    assert tunewell.audit(run) == tunewell.audit(tiny.train(model("bert"), ROWS))
