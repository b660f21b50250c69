import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import numpy as np
import pandas
import pytest

import tiny
import tunewell
from tunewell.data import cache
from tunewell.data.sources.stream import Rows
from tunewell.job.schema import Source


@pytest.fixture
def fills(monkeypatch, tmp_path):
    """One entry for each time that rows are tokenized."""
    monkeypatch.setenv("TUNEWELL_CACHE", str(tmp_path / "cache"))
    fill, calls = cache._fill, []
    monkeypatch.setattr(cache, "_fill", lambda *args: (calls.append(1), fill(*args)))
    return calls


def test_the_key_is_the_content_the_tokenizer_and_the_settings(model, fills):
    rows = [*tiny.labelled(6), {"text": "", "label": "low"}]
    skip = "data.on_bad_row=skip"
    first = tiny.prepared(model("bert"), rows, skip)
    assert isinstance(first.splits["train"].cache.columns["tokens"].base, np.memmap)
    copy = tiny.prepared(
        model("bert"), shutil.copy("train.jsonl", "copy.jsonl"), skip, "train.seed=1"
    )
    assert len(fills) == 1
    assert (copy.skipped[0]["file"], copy.skipped[0]["line"]) == ("copy.jsonl", 7)

    tiny.prepared(model("bert"), rows, skip, "data.max_length=9")
    tiny.prepared(model("bert"), rows, skip, "data.added_tokens=was very")
    tiny.prepared(model("bert"), rows[1:], skip)
    assert len(fills) == 4
    with pytest.raises(tunewell.Refused, match="line 7"):
        tiny.prepared(model("bert"), rows)


def test_a_damaged_cache_is_filled_again(model, fills):
    first = tiny.prepared(model("bert"), tiny.labelled(6))
    expected = [example.tokens.tolist() for example in tiny.examples(first)]
    (first.splits["train"].cache.folder / "tokens.bin").unlink()
    again = tiny.prepared(model("bert"), tiny.labelled(6))
    assert [example.tokens.tolist() for example in tiny.examples(again)] == expected


def test_of_two_jobs_that_ask_at_once_one_fills_and_both_read(model, fills):
    task, both = tiny.prepared(model("bert"), tiny.labelled(6)).task, threading.Barrier(2)
    fills.clear()

    def slowly(chunk):
        time.sleep(0.2)
        return task.encode_chunk(chunk)

    def job(_):
        rows = Rows(Source(path=str(Path("train.jsonl").absolute())), "train")
        both.wait()
        recipe = cache.Recipe(rows, slowly, task.wanted, task.field_types, {})
        return len(cache.open_or_fill([recipe]))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(job, range(2))) == [6, 6]
    assert len(fills) == 1


@pytest.mark.parametrize("kind", [list, iter, pandas.DataFrame, datasets.Dataset.from_list])
def test_rows_from_python_are_read_like_a_file(model, kind):
    rows = tiny.labelled(9, topics={1: ["hot"], 2: ["ice"]})
    rows[4]["label"] = None
    with pytest.raises(tunewell.Refused, match=r"data\.train, row 5: the label is empty"):
        tunewell.plan(model=model("bert"), data={"train": kind(rows)})
    facts = tunewell.plan(model=model("bert"), data={"train": kind(rows), "on_bad_row": "skip"})
    assert facts["label_counts"] == {"1": 4, "2": 4}


def test_a_selection_from_a_dataset_is_read_as_selected(model):
    dataset = (
        datasets.Dataset.from_list(tiny.labelled(9)).class_encode_column("label").select([1, 0, 3])
    )
    facts = tunewell.plan(model=model("bert"), data={"train": dataset})
    assert (facts["label_counts"], facts["example"]["supervised"]) == (
        {"high": 0, "low": 2, "mid": 1},
        "mid",
    )
