"""Small files that would be huge in memory. benchmarks/sizes.py has their time and memory."""

import subprocess
import sys
from pathlib import Path

import openpyxl
import pytest

import tiny
import tunewell
from tunewell import Refused
from tunewell.data import rows
from tunewell.data.sources.formats import SourceFile, xlsx
from tunewell.job import loading, text


def test_rows_with_keys_of_their_own_make_no_table_of_all_keys(model, monkeypatch):
    cells, make = [], rows._chunk

    def counting(*arguments):
        chunk = make(*arguments)
        cells.append(len(chunk) * len(chunk.columns))
        return chunk

    monkeypatch.setattr(rows, "_chunk", counting)
    wide = [row | {f"k{n}_{k}": 1 for k in range(50)} for n, row in enumerate(tiny.labelled(600))]
    assert tiny.prepared(model("bert"), wide).facts["rows"]["train"] == 600
    assert max(cells) < 1.1 * rows.CELLS_PER_CHUNK


def test_too_many_columns_are_refused(model):
    Path("a.csv").write_text("text,label" + ",c" * 20_000 + "\nhot,a\n")
    for source in ("a.csv", [{f"c{n}": 1 for n in range(20_000)}]):
        with pytest.raises(Refused, match="over the limit of 16,384 columns"):
            tiny.prepared(model("bert"), source)


def test_a_job_file_is_bounded_in_characters_and_values(monkeypatch):
    Path("job.yaml").write_text(f"name: &a {'a' * 10**5}\ndata: {{labels: [{'*a,' * 50}]}}")
    with pytest.raises(Refused, match=r"aliases expanded.*4 MiB"):
        loading.load(Path("job.yaml"))
    monkeypatch.setattr(text, "MAX_VALUES", 100)
    with pytest.raises(Refused, match="has over 100 values"):
        text.parse("[" + "a," * 200 + "}} never reached", "job.yaml")


def test_empty_cells_far_to_the_right_are_not_read():
    book = openpyxl.Workbook()
    for number in (1, 2):
        book.active.append(["text", "label"])
        book.active[f"XFD{number}"].number_format = "0.00"
    book.save("a.xlsx")
    assert [len(cells) for _, cells in xlsx._rows(SourceFile(Path("a.xlsx"), "a.xlsx"))] == [2, 2]


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_of_a_huge_text_only_the_start_is_tokenized_and_the_rest_estimated(model, kind):
    def prepare(count):
        content = [{"text": "hot sun " * count, "label": label} for label in "ab"]
        task = "classify" if kind == "bert" else "sft"
        return tiny.prepared(model(kind), content, f"task={task}", "data.on_too_long=truncate")

    short, huge = prepare(1000), prepare(100_000)
    assert tiny.examples(huge)[0].tokens.tolist() == tiny.examples(short)[0].tokens.tolist()
    assert huge.facts["lost_tokens"] == pytest.approx(400_000, rel=0.01)


@pytest.mark.integration
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's full device")
def test_a_full_disk_gives_a_line(model, monkeypatch):
    run = tiny.train(model("bert"), tiny.labelled(6), "train.steps=1")
    with open("/dev/full", "w") as full:
        words = [sys.executable, "-m", "tunewell", "predict", run.name, "train.jsonl"]
        ended = subprocess.run(words, stdout=full, stderr=subprocess.PIPE, text=True)
    assert ended.returncode == 1 and "Traceback" not in ended.stderr
    assert ended.stderr.endswith("can't be written: No space left on device. Free some space.\n")

    monkeypatch.setattr("tunewell.files.sync", lambda _: Path("/dev/full").write_text("a"))
    for write in (lambda: tunewell.report(run), lambda: tunewell.predict(run, ["a"], to="a.csv")):
        with pytest.raises(tunewell.Failed, match="can't be written: No space left"):
            write()
    assert not list(Path().glob("*a.csv*"))
