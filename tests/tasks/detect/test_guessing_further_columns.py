"""A guess accounts for each column that matters, and the lines that it offers work."""

import re
import shlex

import pytest

import tiny
from tunewell import Refused
from tunewell.data.checks import unread
from tunewell.job import loading
from tunewell.prepare.inputs import open_inputs
from tunewell.tasks.sft import Sft

FIRST = [f"It rained on the coast on day {word}." for word in "abcdefghijkl"]
SECOND = [f"The harbour had snow on day {word}." for word in "abcdefghijkl"]
TOPICS = ["rain", "snow", "wind"] * 4
SIDES = ["for", "against"] * 6


def table(**columns):
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    return tiny.write("rows.jsonl", rows)


@pytest.fixture
def guess(model):
    def task_and_roles(file, *keys, kind="llama"):
        job = loading.load(None, f"model={model(kind)}", f"data.train={file}", *keys)
        job = open_inputs(job).job
        return job.task, {role: name for role, (name,) in job.data.columns.roles().items()}

    return task_and_roles


def first_offer(guess, file):
    with pytest.raises(Refused) as refusal:
        guess(file)
    return guess(file, *shlex.split(re.findall(r"\n  [^:]+: (.*)", str(refusal.value))[0]))


@pytest.mark.parametrize(
    ("value", "task"),
    [({"start": 3, "end": 9, "labels": ["RAIN"]}, "tag"), ({"choices": ["wet"]}, "classify")],
)
def test_label_studios_unannotated_tasks_do_not_decide_the_task(guess, value, task):
    annotations = [[], [{"result": [{"value": value}]}]] * 6
    file = table(data=[{"text": text} for text in FIRST], annotations=annotations)
    assert guess(file)[0] == task


@pytest.mark.parametrize("name", ["stance", "position"])
def test_a_target_beside_another_possible_label_is_asked_about(guess, name):
    file = table(tweet=FIRST, target=TOPICS, **{name: SIDES})
    roles = {"text": "tweet", "text_pair": "target", "label": name}
    assert first_offer(guess, file) == ("classify", roles)


def test_an_aspect_is_the_second_text(guess):
    roles = {"text": "text", "text_pair": "aspect", "label": "label"}
    assert guess(table(text=FIRST, aspect=TOPICS, label=SIDES)) == ("classify", roles)


def test_feedback_of_one_and_minus_one_rates_the_answers(guess, model):
    file = table(prompt=FIRST, response=SECOND, feedback=[1, -1] * 6)
    ready = tiny.prepared(model("llama"), file)
    ratings = [ready.task.describe(example)["rating"] for example in tiny.examples(ready)]
    assert ratings == ["good", "bad"] * 6
    assert guess(table(prompt=FIRST, response=SECOND, feedback=[1, 0, -1] * 4))[0] == "sft"


@pytest.mark.parametrize(
    "name", ["rating", "helpfulness", "correctness", "overall_score", "is_toxic", "is_safe"]
)
def test_a_mark_is_offered_as_the_label_only_if_true_means_good(name):
    roles = {"prompt": ["prompt"], "response": ["response"]}
    (warning,) = unread.warnings(
        [name], roles, ("generation",), Sft.detector.fits, [], "data.columns"
    )
    assert "how good an answer is" in warning
    assert (f"label: {name}" in warning) == (name == "is_safe")


@pytest.mark.parametrize(
    "names", [("sentence_a", "sentence_b", "relatedness_score"), ("src", "mt", "score")]
)
def test_two_texts_with_a_score_are_offered_as_a_pair(guess, names):
    file = table(**dict(zip(names, (FIRST, SECOND, [0.5, 2.25, 4.0] * 4), strict=True)))
    roles = dict(zip(("text", "text_pair", "score"), names, strict=True))
    assert first_offer(guess, file) == ("classify", roles)


@pytest.mark.parametrize("key", ["data.target_language=de", "data.source_language=en"])
def test_one_language_of_two_settles_the_direction(guess, key):
    file = table(id=range(12), en=FIRST, de=SECOND)
    assert guess(file, key) == ("sft", {"prompt": "en", "response": "de"})
    with pytest.raises(Refused, match="direction of the translation"):
        guess(table(en=FIRST, de=SECOND, fr=SECOND), key)
