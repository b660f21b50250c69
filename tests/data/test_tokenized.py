import datasets
import pytest

import tiny
import tunewell
from tunewell import Refused


def tokens(ready):
    field = ready.task.head.token_field
    return [(e.tokens.tolist(), e.fields[field].tolist(), e.label) for e in tiny.examples(ready)]


def stored(rows, arrow):
    if not arrow:
        return rows
    datasets.Dataset.from_list(rows).save_to_disk("saved")
    return "saved"


@pytest.mark.parametrize("arrow", [False, True], ids=["json", "arrow"])
@pytest.mark.parametrize("mask", [False, True])
@pytest.mark.parametrize("side", [None, "left", "right"])
def test_token_ids_give_the_examples_that_their_texts_give(model, arrow, mask, side):
    words, rows = tiny.tokenizer(encoder=True, types=True), tiny.labelled(9)
    options = {"padding": "max_length", "max_length": 40, "padding_side": side} if side else {}
    ids = [
        {**words(r["text"], return_attention_mask=mask, **options), "label": r["label"]}
        for r in rows
    ]
    expected = tiny.prepared(model("bert"), rows, "data.max_length=12")
    got = tiny.prepared(model("bert"), stored(ids, arrow), "data.max_length=12")
    assert tokens(got) == tokens(expected)
    assert got.facts["truncated"] == expected.facts["truncated"] > 0


@pytest.mark.parametrize("arrow", [False, True], ids=["json", "arrow"])
@pytest.mark.parametrize(
    ("row", "marks"),
    [
        ({"input_ids": [7, 8, 3, 3, 3]}, [0, 1, 1]),
        ({"input_ids": [7, 8, 3, 3], "attention_mask": [1, 1, 1, 0], "labels": [-100, -100, 3, -100]}, [0, 0, 1]),
        ({"input_ids": [7, 8, 3], "labels": [7, 8, -100]}, [0, 1, 0]),
        ({"input_ids": [7, 8, 3], "completion_mask": [0, 0, 1]}, [0, 0, 1]),
    ],
)  # fmt: skip
def test_a_language_models_labels_and_masks_are_used_as_they_are(model, row, marks, arrow):
    assert (
        tokens(tiny.prepared(model("llama"), stored([row, row], arrow)))
        == [([7, 8, 3], marks, 0)] * 2
    )


@pytest.mark.parametrize("arrow", [False, True], ids=["json", "arrow"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_ids": [2, 30522, 3]}, "outside the model's vocabulary"),
        ({"input_ids": [101, 7, 102]}, "don't start with 2"),
        ({"input_ids": [2, 7, 102]}, "don't end with 3"),
        ({"attention_mask": [1, 1]}, "attention_mask is not as long as input_ids"),
        ({"input_ids": None}, "input_ids is not a list"),
        ({"attention_mask": [0, 0, 0]}, "input_ids is empty"),
    ],
)
def test_ids_that_do_not_fit_the_tokenizer_are_refused_by_row(model, change, message, arrow):
    good = [{"input_ids": [2, 7 + n, 3], "attention_mask": [1, 1, 1], "label": n} for n in (0, 1)]
    source = stored([good[0], good[0] | change, good[1]], arrow)
    with pytest.raises(Refused, match=f"(line|row) 2: .*{message}"):
        tiny.prepared(model("bert"), source)
    kept = tokens(tiny.prepared(model("bert"), source, "data.on_bad_row=skip"))
    assert [(ids, label) for ids, _, label in kept] == [([2, 7, 3], 0), ([2, 8, 3], 1)]


def test_a_test_split_without_labels_is_left_out(model):
    def split(*labels):
        return datasets.Dataset.from_list([{"text": f"day {n}", "label": n} for n in labels])

    datasets.DatasetDict(train=split(0, 1), test=split(-1, -1)).save_to_disk("saved")
    assert set(tiny.prepared(model("bert"), "saved").splits) == {"train"}


def test_shifted_labels_are_refused(model):
    with pytest.raises(Refused, match="line 1: the labels are not the input_ids"):
        tiny.prepared(model("llama"), [{"input_ids": [7, 8, 9], "labels": [8, 9, 3]}])


def test_a_saved_dataset_dict_supplies_its_splits_and_its_class_names(model):
    def split(count):
        rows = [{"paragraph": f"day {count} {n}", "label": n % 2} for n in range(count)]
        return datasets.Dataset.from_list(rows).cast_column(
            "label", datasets.ClassLabel(names=["z", "a"])
        )

    datasets.DatasetDict(train=split(8), validation=split(4), test=split(3)).save_to_disk("saved")
    settings = ("train.steps=1", "compute.precision=fp32")
    run = tunewell.train(*settings, model=model("bert"), data={"train": "saved"})
    assert [run.summary[f"rows/{name}"] for name in ("train", "eval", "test")] == [8, 4, 3]
    assert tunewell.plan(run.path / "job.yaml")["labels"] == ["z", "a"]
    assert tunewell.eval(run, "saved")["loss"] == pytest.approx(run.summary["test/loss"])
