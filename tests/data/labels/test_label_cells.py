"""Labels as annotation tools, pandas and spreadsheets write them."""

from pathlib import Path

import datasets
import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
import tunewell
from tunewell import Refused
from tunewell.data.labels import label_cells

SETS = [["billing"], ["billing", "fault"], ["delivery", "fault"], ["delivery"], ["fault"]]


def read(model, cells, *keys, column="label", split="train"):
    rows = [{"text": f"day {index}", column: cell} for index, cell in enumerate(cells)]
    return values(tiny.prepared(model("bert"), rows, *keys), split)


def values(ready, split="train"):
    return [ready.task.targets.value_of(label) for label in ready.splits[split].labels]


@pytest.mark.parametrize(
    "spell",
    [
        "#".join,
        str,
        lambda names: str(np.array(names)),
        lambda names: repr(np.array(names, object)),
        lambda names: str(list(np.array(names))),
        lambda names: str(tuple(names)),
        lambda names: str(set(names)),
        lambda names: "{" + ",".join(names) + "}",
        lambda names: "[" + ", ".join(names) + "]",
        lambda names: "c(" + ", ".join(f'"{name}"' for name in names) + ")",
        lambda names: {"choices": names},
        lambda names: str({"choices": names}).replace("'", '"') if len(names) > 1 else names[0],
        lambda names: {name: float(name in names) for name in ("billing", "delivery", "fault")},
    ],
)
def test_several_labels_in_any_spelling(model, spell):
    assert read(model, map(spell, SETS)) == SETS


@pytest.mark.parametrize("sign", "/+ \n")
def test_a_rare_separator_is_used_on_request_and_otherwise_offered(model, sign, capsys):
    cells = [sign.join(names) for names in SETS]
    assert read(model, cells, "data.label_type=multiple") == SETS
    assert read(model, cells) == cells
    assert "data.label_type=multiple" in capsys.readouterr().err


def test_a_sign_within_a_name_separates_nothing(model):
    assert read(model, ["C#", "F#", "C", "Java"]) == ["C#", "F#", "C", "Java"]
    assert read(model, ["a b::c", "c"], "data.label_separator=::") == [["a b", "c"], ["c"]]


@given(
    st.lists(
        st.text(st.characters(codec="utf-8", categories=["L", "P", "Zs"]), min_size=1), max_size=4
    )
)
def test_any_list_that_python_or_numpy_prints_is_read_back(names):
    for text in (str(names), str(np.array(names, object))):
        assert label_cells.as_list(text) == [name.strip() for name in names]


def test_a_list_of_one_in_every_row_is_a_single_choice(model):
    assert read(model, [["a"], ["b"]]) == ["a", "b"]


def test_label_studios_nested_export(model):
    results = [[{"result": [{"value": {"choices": names}}]}] for names in SETS]
    rows = [{"id": 1, "data": {"text": "hot"}, "annotations": each} for each in results]
    assert values(tiny.prepared(model("bert"), rows)) == SETS


def test_a_column_of_flags_for_each_label(model):
    names = ["Fault", "Late billing"]
    Path("a.csv").write_text("id,comment,Fault,Late billing\n1,hot,1,0\n2,ice,TRUE,x\n3,sun,0,\n")
    assert values(tiny.prepared(model("bert"), "a.csv")) == [names[:1], names, []]
    Path("a.csv").write_text("comment,Fault,Late billing\nhot,1,0\nice,-1,-1\n")
    with pytest.raises(Refused, match="line 3: Fault holds '-1'"):
        tiny.prepared(model("bert"), "a.csv", data={"columns": {"label": names}})


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["3,5", "4", "1.234,5", "1.000"], [3.5, 4, 1234.5, 1000]),
        (["1 234,5", "\u22120,25"], [1234.5, -0.25]),
        (["1,234.5", "1,000", "1.5"], [1234.5, 1000, 1.5]),
        (["12,5 %", "50%"], [0.125, 0.5]),
    ],
)
def test_scores_in_local_formats(model, cells, numbers):
    assert read(model, cells, column="score") == numbers


def test_a_comma_that_may_mean_two_things_is_refused_or_doubted(model, capsys):
    with pytest.raises(Refused, match="'1,234' may mark decimals or thousands"):
        read(model, ["1,234", "7"], column="score")
    halves = [f"{n / 4:g}".replace(".", ",") for n in range(12)]
    assert read(model, halves) == [n / 4 for n in range(12)]
    assert read(model, ["1,2", "2", "1"]) == [["1", "2"], ["2"], ["1"]]
    assert "If it is a fraction, set data.label_type=number" in capsys.readouterr().err


@pytest.mark.parametrize("codes", [["001.1", "002.5", "250.01"], ["10.1", "10.10", "11.5"]])
def test_codes_are_classes_as_they_are_spelled(model, codes):
    cells = codes + [f"{number}.3" for number in range(100, 110)]
    assert read(model, cells) == cells


def test_pandas_floats_and_other_capitals_mean_the_same_class(model):
    assert read(model, ["1.0", "0.0"], "data.labels=[no, yes]") == ["yes", "no"]
    assert read(model, ["1.0", "1", "0"]) == ["1", "1", "0"]
    other = tiny.write("eval.jsonl", [{"text": "a", "label": "TRUE"}])
    assert read(model, [True, False], f"data.eval={other}", split="eval") == ["true"]


@pytest.mark.parametrize("text", ["Total", "Yhteensä"])
def test_a_total_among_scores_is_warned_of_by_line(model, text):
    rows = [{"text": f"day {n}", "score": n % 5} for n in range(15)]
    facts = tiny.prepared(model("bert"), [*rows, {"text": text, "score": 30}]).facts
    assert "train.jsonl, line 16" in facts["warnings"][0]


def write_named(file, names, labels):
    kind = datasets.ClassLabel(names=names)
    kind = datasets.List(kind) if isinstance(labels[0], list) else kind
    features = datasets.Features({"text": datasets.Value("string"), "label": kind})
    rows = {"text": [f"day {label}" for label in labels], "label": labels}
    datasets.Dataset.from_dict(rows, features).to_parquet(file)
    return file


@pytest.mark.parametrize("names", [["blue", "red"], ["2", "1"]])
def test_each_files_numbers_mean_its_own_names(model, names):
    train, other = (
        write_named("a.parquet", names, names),
        write_named("b.parquet", names[::-1], names),
    )
    ready = tiny.prepared(model("bert"), train, f"data.eval={other}")
    assert values(ready) == values(ready, "eval") == names
    assert values(tiny.prepared(model("bert"), "*.parquet")) == names * 2
    run = tiny.train(model("bert"), train, "train.steps=1")
    assert tunewell.eval(run, train)["loss"] == pytest.approx(tunewell.eval(run, other)["loss"])


def test_class_names_within_a_list_and_as_an_answer(model):
    source = write_named("a.parquet", ["fault", "billing", "delivery"], SETS)
    assert list(map(sorted, values(tiny.prepared(model("bert"), source)))) == SETS
    source = write_named("b.parquet", ["no", "yes"], ["yes"])
    ready = tiny.prepared(model("llama"), source, "data.columns={prompt: text, response: label}")
    assert ready.task.describe(tiny.examples(ready)[0])["supervised"] == "yes</s>"


def test_names_that_differ_from_a_models_in_case_keep_its_head(model):
    folder = model("bert", head=["POSITIVE", "NEGATIVE"])
    rows = pandas.DataFrame({"text": ["hot sun", "cold ice"], "label": ["positive", "negative"]})
    run = tiny.train(folder, rows.to_dict("records"), "train={steps: 1, learning_rate: 0}")
    fp32 = "compute.precision=fp32"
    before, after = (tunewell.predict(each, rows, fp32) for each in (folder, run))
    assert [(r["label"].lower(), pytest.approx(r["confidence"], abs=1e-5)) for r in before] == [
        (r["label"], r["confidence"]) for r in after
    ]
    assert tunewell.eval(folder, rows, fp32)["loss"] == pytest.approx(
        tunewell.eval(run, rows)["loss"]
    )
