"""Predictions line up with the input, and `--to` writes them beside it."""

import csv
import json
import re
import shlex
from pathlib import Path

import openpyxl
import pandas
import pyarrow.parquet
import pytest
from typer.testing import CliRunner

import tiny
import tunewell
from tunewell import Refused
from tunewell.cli.commands import app
from tunewell.training import microbatches

TEXTS = ["Question, why is it so hot?", "", "cold ice", 'a "mild" day, and then rain']


def trained(folder, model, rows, *keys):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return tiny.train(model("bert"), rows, "train.steps=1", *keys)


@pytest.fixture(scope="module")
def run(tmp_path_factory, model):
    return trained(tmp_path_factory.mktemp("run"), model, tiny.labelled(6))


@pytest.fixture(scope="module")
def expected(run):
    results = iter(tunewell.predict(run, [{"text": text} for text in TEXTS if text]))
    return [next(results) if text else {"error": "the row is empty"} for text in TEXTS]


def write_sheet(file, rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(file)


@pytest.mark.parametrize("header", [[], ["text"], ["Feedback"]])
@pytest.mark.parametrize("saved_as", ["lines.csv", "quoted.csv", "a.xlsx", "piped"])
def test_one_column_gives_a_result_for_each_row(run, expected, header, saved_as):
    lines = [*header, *TEXTS]
    if saved_as == "piped" and header == ["Feedback"]:
        lines = TEXTS  # piped lines have no header but a known one
    if saved_as == "piped":
        result = CliRunner().invoke(app, ["predict", str(run.path), "-"], input="\n".join(lines))
        assert list(map(json.loads, result.stdout.splitlines())) == expected
        return
    if saved_as == "a.xlsx":
        write_sheet(saved_as, [[line or None] for line in lines])
    elif saved_as == "quoted.csv":
        pandas.DataFrame(lines).to_csv(saved_as, header=False, index=False)
    else:
        Path(saved_as).write_text("\n".join(lines) + "\n\n")
    assert tunewell.predict(run, saved_as) == expected


def test_a_first_row_in_doubt_is_warned_of_with_the_key_that_settles_it(run, capsys):
    Path("a.csv").write_text("Help\nmy card is very late\nit was a cold day\n")
    assert len(tunewell.predict(run, "a.csv")) == 2
    (key,) = shlex.split(
        re.search(r"is read as the header.* add (.*)\.", capsys.readouterr().err)[1]
    )
    assert len(tunewell.predict(run, "a.csv", key)) == 3


@pytest.mark.parametrize(
    "kind", [list, tuple, iter, pandas.Series, lambda t: pandas.Series(t).replace("", None)]
)
def test_texts_from_python(run, expected, kind):
    assert tunewell.predict(run, kind(TEXTS)) == expected


def test_a_model_of_two_columns_is_never_given_one_unasked(tmp_path, model):
    rows = [
        {"Subject": "hot", "Description": r["text"], "label": r["label"]} for r in tiny.labelled(6)
    ]
    two = trained(tmp_path, model, rows, "data.columns.text=[Subject, Description]")
    Path("new.csv").write_text("Subject,Body,label\nhot,cold ice,low\n")
    for command in (tunewell.predict, tunewell.eval):
        with pytest.raises(
            Refused, match="trained on the columns 'Subject', 'Description'"
        ) as refusal:
            command(two, "new.csv")
        (key,) = shlex.split(str(refusal.value).rpartition("as with ")[2].rstrip("."))
        assert command(two, "new.csv", key) == command(
            two, [{"subject": "hot", "description": "cold ice", "label": "low"}]
        )


HEADER = ["Ticket No", "Text", "Label"]
ROWS = [["007", "=1+1", "x"], ["", "", ""], ["-8", "café\x0b, hot", ""]]


def read_back(file):
    if file.endswith(".csv"):
        with open(file, encoding="utf-8-sig", newline="") as stream:
            return list(csv.DictReader(stream))
    if file.endswith(".xlsx"):
        sheet = openpyxl.load_workbook(file).active
        assert sheet["B2"].data_type == "s"
        names, *rows = sheet.values
        return [dict(zip(names, row, strict=True)) for row in rows]
    if file.endswith(".parquet"):
        return pyarrow.parquet.read_table(file).to_pylist()
    return list(map(json.loads, Path(file).read_text().splitlines()))


@pytest.mark.parametrize("file", ["out.csv", "out.xlsx", "out.parquet", "out.jsonl"])
def test_to_writes_the_inputs_columns_and_then_the_predictions(run, file):
    with open("new.csv", "w", newline="") as stream:
        csv.writer(stream).writerows([HEADER, *ROWS])
    results = tunewell.predict(run, "new.csv", top_k=2)
    words = ["predict", str(run.path), "new.csv", "--top-k", "2", "--to", file]
    assert CliRunner().invoke(app, words).stdout == ""
    first, empty, last = read_back(file)
    assert list(first) == [
        "Ticket No",
        "Text",
        "input_Label",
        "label",
        "confidence",
        "top",
        "error",
    ]
    assert (first["Ticket No"], last["Ticket No"], empty["error"]) == (
        "007",
        "-8",
        "the row is empty",
    )
    assert first["Text"] == ("'=1+1" if file == "out.csv" else "=1+1")
    assert [(row["label"], float(row["confidence"])) for row in (first, last)] == [
        (result["label"], result["confidence"]) for result in results[::2]
    ]


def test_json_rows_of_any_shape_go_into_parquet(run):
    rows = [{"text": "hot", "n": 1, "odd": {}}, {"text": "ice", "n": 1.5, "odd": "a", "late": [1]}]
    tunewell.predict(run, rows, to="out.parquet")
    table = pyarrow.parquet.read_table("out.parquet").to_pydict()
    assert (table["n"], table["odd"], table["late"]) == ([1, 1.5], ["{}", "a"], [None, [1]])


@pytest.mark.parametrize(
    ("to", "message"),
    [
        ("out.pdf", "not one that tunewell writes"),
        ("new.jsonl", "is the input"),
        ("no/out.csv", "a folder that exists"),
    ],
)
def test_a_faulty_destination_is_refused(run, to, message):
    with pytest.raises(Refused, match=message):
        tunewell.predict(run, tiny.write("new.jsonl", tiny.labelled(2)), to=to)


def test_a_failure_leaves_the_earlier_file(run):
    tunewell.predict(run, [{"text": "cold"}], to="out.csv")
    earlier = Path("out.csv").read_text()
    with pytest.raises(Refused, match="row 2: the text is empty"):
        tunewell.predict(run, [{"text": "hot"}, {"text": "", "id": 2}], to="out.csv")
    assert Path("out.csv").read_text() == earlier


@pytest.mark.parametrize(
    "key",
    ["eval.samples=3", "data.labels=[a]", "compute.workers=2", "data.template=chatml",
     "data.query_prefix=q", "revision=v2"],
)  # fmt: skip
def test_a_key_that_predict_would_ignore_is_refused(run, key):
    with pytest.raises(
        Refused, match=rf"{key.partition('=')[0]} (can't be set|would have no effect)"
    ):
        tunewell.predict(run, ["hot"], key)


def test_printed_results_come_in_growing_groups_and_keep_their_places(run, monkeypatch):
    rows = [{"text": row["text"] if n % 7 else ""} for n, row in enumerate(tiny.labelled(50))]
    at_once = tunewell.predict(run, rows)
    sizes, predict_batches = [], microbatches.predict_batches

    def counting(engine, objective, examples, title):
        sizes.append(len(examples))
        return predict_batches(engine, objective, examples, title)

    monkeypatch.setattr(microbatches, "predict_batches", counting)
    words = ["predict", str(run.path), str(tiny.write("new.jsonl", rows))]
    printed = CliRunner().invoke(app, words).stdout.splitlines()
    assert sizes == [3, 27, 12]  # 4, 32 and 14 rows, less the empty ones
    assert list(map(json.loads, printed)) == [pytest.approx(row, abs=1e-5) for row in at_once]
