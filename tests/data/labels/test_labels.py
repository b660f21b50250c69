from pathlib import Path

import pytest

import tiny
from tunewell import Refused


def rows(*labels):
    return [{"text": f"day {index}", "label": label} for index, label in enumerate(labels)]


def names(ready, split="train"):
    return [ready.facts["labels"][label] for label in ready.splits[split].labels]


def test_one_mapping_serves_every_split_whatever_the_rows_order(model):
    held = tiny.write("eval.jsonl", rows("spam", " ham"))
    ready = tiny.prepared(model("bert"), rows("ham", "spam"), f"data.eval={held}")
    assert (names(ready), names(ready, "eval")) == (["ham", "spam"], ["spam", "ham"])


@pytest.mark.parametrize("stranger", ["eggs", "0"])
def test_a_label_that_only_the_evaluation_has_is_refused_or_skipped(model, stranger):
    held = f"data.eval={tiny.write('eval.jsonl', rows('spam', stranger))}"
    with pytest.raises(
        Refused, match=rf"eval\.jsonl, line 2: the label '{stranger}' is not one of"
    ):
        tiny.prepared(model("bert"), rows("ham", "spam"), held)
    ready = tiny.prepared(model("bert"), rows("ham", "spam"), held, "data.on_bad_row=skip")
    assert [(row["file"], row["line"]) for row in ready.skipped] == [("eval.jsonl", 2)]


def test_minus_one_is_reported_unless_it_is_declared(model):
    with pytest.raises(Refused, match="line 2: the label is -1, which often means unlabelled"):
        tiny.prepared(model("bert"), rows(1, -1, 0))
    assert names(tiny.prepared(model("bert"), rows(1, -1, 0), "data.labels=[-1, 0, 1]")) == [
        "1",
        "-1",
        "0",
    ]


@pytest.mark.parametrize(
    ("naming", "content", "cells"),
    [
        ("[art, bio]", None, (1, 0)),
        ("[art, bio]", None, ("bio", "art")),
        ("{bio: 7, art: 3}", None, (7, 3)),
        ("names.txt", "art\r\nbio", (1, 0)),
        ("names.csv", "code,name\n1,art\n2,bio\n", (2, 1)),
        ("names.tsv", "art\t1\nbio\t2\n", (2, 1)),
        ("names.json", '{"0": "art", "1": "bio"}', (1, 0)),
        ("names.json", '["art", "bio"]', (1, 0)),
    ],
)
def test_integer_labels_get_their_names(model, naming, content, cells):
    if content:
        Path(naming).write_text(content)
    ready = tiny.prepared(model("bert"), rows(*cells), f"data.labels={naming}")
    assert (ready.facts["labels"], names(ready)) == (["art", "bio"], ["bio", "art"])


def test_numbers_from_one_do_not_slip_into_a_list_that_counts_from_zero(model):
    with pytest.raises(Refused, match=r"line 2.*counts from 0"):
        tiny.prepared(model("bert"), rows(1, 2), "data.labels=[art, bio]")


@pytest.mark.parametrize(
    ("labels", "message"),
    [(("a", ""), "line 2: the label is empty. Fill it in, or set data.on_bad_row=skip."),
     (("a", {"a": 1}), "line 2: the label is an object"), (("a", "a"), "a classifier needs two")],
)  # fmt: skip
def test_unusable_labels_are_refused(model, labels, message):
    with pytest.raises(Refused, match=message):
        tiny.prepared(model("bert"), rows(*labels))


def test_a_repeated_header_is_reported_by_line_and_is_no_class(model):
    Path("a.csv").write_text("text,label\nhot,a\nice,b\ntext,label\nsun,a\n")
    with pytest.raises(Refused, match=r"a\.csv, line 4: the row repeats the header"):
        tiny.prepared(model("bert"), "a.csv")
    assert tiny.prepared(model("bert"), "a.csv", "data.on_bad_row=skip").facts["labels"] == [
        "a",
        "b",
    ]
