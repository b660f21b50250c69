"""JSON whose rows lie in nested lists."""

import json
from pathlib import Path

import pytest

from tunewell.data.sources.stream import Rows
from tunewell.job.schema import Source

PARAGRAPHS = [
    {"context": "sun", "id": "outer", "qas": [{"id": "1", "question": "a"}, {"question": "b"}]},
    {"context": "unasked", "qas": []},
    {"context": "rain", "qas": [{"id": "3", "question": "c", "answers": [{"text": "rain"}]}]},
]
SQUAD = json.dumps({"version": "2", "data": [{"title": "Sky", "paragraphs": PARAGRAPHS}]})
MRQA = "\n".join(map(json.dumps, [{"header": {"split": "dev"}}, *PARAGRAPHS]))


def read(content, wanted):
    file = Path("rows.json").absolute()
    file.write_text(content)
    (chunk,) = Rows(Source(path=str(file)), "train").chunks(wanted)
    return chunk


@pytest.mark.parametrize("content", [SQUAD, MRQA], ids=["squad", "mrqa"])
def test_each_question_is_a_numbered_row_with_the_keys_around_it(content):
    chunk = read(content, ["id", "context", "question", "answers"])
    assert (chunk.unit, chunk.numbers) == ("row", [1, 2, 3])
    assert chunk.cells("context") == ["sun", "sun", "rain"]
    assert chunk.cells("id") == ["1", "outer", "3"]
    assert chunk.cells("answers") == [None, None, [{"text": "rain"}]]


def test_a_job_that_reads_only_outer_keys_gets_the_outer_rows():
    assert read(SQUAD, ["paragraphs"]).cells("paragraphs") == [PARAGRAPHS]
    assert read(MRQA, ["context"]).cells("context") == [None, "sun", "unasked", "rain"]


def test_paragraphs_without_questions_stay_one_row():
    row = {"title": "Sky", "paragraphs": [{"text": "sun"}, {"text": "rain"}]}
    assert read(json.dumps([row]), ["title"]).cells("title") == ["Sky"]
