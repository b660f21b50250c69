import re

import pytest

from tunewell import Refused
from tunewell.data.rows import Chunk
from tunewell.job import loading
from tunewell.tasks.detect.guessing import recognise


def shape(names, task=None, **given):
    cells = {"input_ids": [1, 2], "labels[]": [1, 2]}
    columns = {name.removesuffix("[]"): [cells.get(name, "a cell")] for name in names.split()}
    found = recognise(
        Chunk("a.csv", "line", [2], columns), task, {r: [n] for r, n in given.items()}
    )
    return found.task, {role: " ".join(names) for role, names in found.roles.items()}


@pytest.mark.parametrize(
    ("names", "task", "roles"),
    [
        ("id text label label_text", "classify", {"text": "text", "label": "label"}),
        ("text category", "classify", {"text": "text", "label": "category"}),
        ("condition_label medical_abstract", "classify", {"text": "medical_abstract", "label": "condition_label"}),
        ("question intent", "classify", {"text": "question", "label": "intent"}),
        ("premise hypothesis label idx", "classify", {"text": "premise", "text_pair": "hypothesis", "label": "label"}),
        ("paragraph label input_ids attention_mask", "classify", {"input_ids": "input_ids", "label": "label"}),
        ("prompt completion", "sft", {"prompt": "prompt", "response": "completion"}),
        ("question answer", "sft", {"prompt": "question", "response": "answer"}),
        ("input output", "sft", {"prompt": "input", "response": "output"}),
        ("instruction input output text", "sft", {"prompt": "instruction", "context": "input", "response": "output"}),
        ("instruction context response category", "sft", {"prompt": "instruction", "context": "context", "response": "response"}),
        ("id conversations tools system", "sft", {"messages": "conversations", "tools": "tools", "system": "system"}),
        ("messages category", "sft", {"messages": "messages"}),
        ("id text", "sft", {"text": "text"}),
        ("input_ids labels[]", "sft", {"input_ids": "input_ids", "label": "labels"}),
        ("input_ids attention_mask", "sft", {"input_ids": "input_ids"}),
    ],
)  # fmt: skip
def test_usual_shapes_need_no_configuration(names, task, roles):
    assert shape(names) == (task, roles)
    assert shape(names, task, **roles) == (task, roles)  # as the saved job names them


def test_given_roles_and_a_given_task_settle_the_rest():
    assert shape("subject stars", label="stars") == (
        "classify",
        {"text": "subject", "label": "stars"},
    )
    assert shape("note label x", text="note") == ("classify", {"text": "note", "label": "label"})
    assert shape("q answer", prompt="q") == ("sft", {"prompt": "q", "response": "answer"})
    assert shape("q output chosen rejected", prompt="q")[0] == "sft"
    assert shape("query positive label")[0] == "classify"
    assert shape("text label", "sft") == ("sft", {"text": "text"})
    assert shape("story", text="story") == ("sft", {"text": "story"})


@pytest.mark.parametrize(
    ("names", "asked", "task", "roles"),
    [("instruction input output chosen rejected", None, "dpo", "prompt chosen rejected context"),
     ("anchor positive negative_1 negative_2", None, "embed", "anchor positive negative"),
     ("query passage", None, "embed", "anchor positive"),
     ("instruction context response", "embed", "embed", "anchor positive"),
     ("sentence1 sentence2 score", "embed", "embed", "anchor positive score"),
     ("sentence1 sentence2 score", "classify", "classify", "score text text_pair"),
     ("review rating", None, "classify", "score text"),
     ("prompt response score", None, "sft", "prompt response"),
     ("question answer", None, "sft", "prompt response")],
)  # fmt: skip
def test_pairs_scores_and_preferences_are_recognised(names, asked, task, roles):
    found, columns = shape(names, asked)
    assert (found, set(columns)) == (task, set(roles.split()))


@pytest.mark.parametrize(
    "names",
    ["mr ref", "text stars", "subject note label", "text topic sentiment", "question answer label",
     "prompt answer response"],
)  # fmt: skip
def test_doubt_is_refused_with_lines_that_settle_it(names):
    with pytest.raises(Refused, match=r"a\.csv has the columns") as refusal:
        shape(names)
    offers = re.findall(r"for (\w+): '(data\.columns=.*)'", str(refusal.value))
    assert {task for task, _ in offers} == {"classify", "sft"}
    for task, line in offers:
        assert shape(names, **loading.parse_override(line)["data"]["columns"])[0] == task


def test_a_table_without_a_header_is_offered_numbers():
    sample = Chunk(
        "a.csv", "line", [2, 3], {"ham": ["spam", "Ham"], "hi_there": ["win cash", "see you"]}
    )
    with pytest.raises(Refused, match=r"seems to have no header(.|\n)*\{text: 2, label: 1\}"):
        recognise(sample, None, {})


def test_a_missing_column_is_named_with_the_nearest():
    with pytest.raises(
        Refused, match=r"no column 'lable' for data\.columns\.label.*Did you mean label"
    ):
        shape("text label", label="lable")
