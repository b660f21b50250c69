"""Public data sets, planned with no more than `data.columns`."""

import csv
import json
from collections import Counter

import pytest

import tunewell
from tunewell.data.sources.stream import Rows
from tunewell.job.schema import Source

pytestmark = [pytest.mark.slow, pytest.mark.timeout(0)]
ENCODER, DECODER = "distilbert/distilbert-base-uncased", "HuggingFaceTB/SmolLM2-135M"


def records(file):
    with open(file, newline="", encoding="utf-8") as stream:
        if file.suffix == ".csv":
            return list(csv.DictReader(stream))
        return json.load(stream) if file.suffix == ".json" else list(map(json.loads, stream))


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("banking77/train.csv", "category"),
        ("medical_abstracts/medical_tc_test.csv", "condition_label"),
    ],
)
def test_labelled_sets(data, name, label):
    facts = tunewell.plan(measure=False, model=ENCODER, data={"train": data / name, "holdout": 0})
    assert facts["label_counts"] == Counter(row[label] for row in records(data / name))


def test_names_from_a_file_and_a_table_without_a_header(data):
    folder = data / "medical_abstracts"
    files = {"train": folder / "medical_tc_test.csv", "labels": folder / "medical_tc_labels.csv"}
    facts = tunewell.plan(measure=False, model=ENCODER, data=files)
    assert facts["labels"] == [row["condition_name"] for row in records(files["labels"])]
    assert (facts["conflicts"] > 0, facts["overlap"]) == (True, {"eval": 0})

    emotions = {"train": data / "goemotions/train.tsv", "columns": {"text": 1, "label": 2}}
    facts = tunewell.plan(measure=False, model=ENCODER, data=emotions)
    assert sum(facts["rows"].values()) == 43_410
    assert (facts["job"]["data"]["label_type"], len(facts["labels"])) == ("multiple", 28)


def replies(row):
    return [turn["value"] for turn in row["conversations"] if turn["from"] == "gpt"]


@pytest.mark.parametrize(
    ("name", "columns", "answers"),
    [
        ("dolly15k/dolly15k.jsonl", {}, lambda row: [row["response"]]),
        ("viggo/train.csv", {"prompt": "mr", "response": "ref"}, lambda row: [row["ref"]]),
        ("chat/dummy_conversation.json", {}, replies),
        ("chat/glaive_toolcall_en_demo.json", {}, replies),
        ("preferences/instruction-data-with-preference.json",
         {"prompt": "instruction", "context": "input", "response": "chosen"}, lambda row: [row["chosen"]]),
    ],
)  # fmt: skip
def test_sets_for_language_models(data, name, columns, answers):
    facts = tunewell.plan(
        measure=False, model=DECODER, data={"train": data / name, "columns": columns}
    )
    rows = records(data / name)
    assert facts["task"] == "sft"
    assert sum(facts["rows"].values()) + facts["skipped"] == len(rows)
    assert facts["skipped"] <= len(rows) / 200
    assert facts["overlap"] == {"eval": 0}
    first = tunewell.plan(
        measure=False, model=DECODER, data={"train": rows[:1], "columns": columns}
    )["example"]
    learned = first["supervised"].split("<|endoftext|>")[:-1]
    assert [text.strip() for text in learned if "<tool_call>" not in text] == answers(rows[0])


def test_csv_spectrum(data):
    cases = sorted((data / "csv_spectrum/csvs").glob("*.csv"))
    assert len(cases) == 12
    for file in cases:
        expected = records(file.parent.parent / "json" / f"{file.stem}.json")
        if file.stem == "location_coordinates":  # its JSON disagrees with its CSV
            expected = records(file)
        (chunk,) = Rows(Source(path=str(file)), "train").chunks(expected[0])
        assert not chunk.faults
        for name in expected[0]:
            assert chunk.cells(name) == [row[name] for row in expected], file.name
