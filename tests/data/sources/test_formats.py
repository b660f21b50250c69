import csv
import gzip
import io
import json
import zipfile
from pathlib import Path

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunewell import Refused
from tunewell.data.rows import MAX_ROW_CHARACTERS, as_text
from tunewell.data.sources.stream import Rows
from tunewell.job import loading

ROWS = [["NA", "null"], ["007", "1.10"], ['café, "x"; y|z\nmore', "b"], [" padded ", "TRUE"]]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]


def chunks(path, wanted=("text", "label"), **keys):
    source = loading.load(
        None, {"model": "m", "data": {"train": {"path": path, **keys}}}
    ).data.train
    return list(Rows(source, "train").chunks(wanted))


def read(path, wanted=("text", "label"), **keys):
    """Each row's cells as text, or the line and cause of its fault."""
    return [
        (chunk.numbers[i], chunk.faults[i].cause)
        if i in chunk.faults
        else [as_text(c, "") for c in row]
        for chunk in chunks(path, wanted, **keys)
        for i, row in enumerate(zip(*map(chunk.cells, wanted), strict=True))
    ]


def file(name, content, encoding="utf-8"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return name


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def workbook(name, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(name)
    return name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("separator", ",;\t|")
def test_cells_stay_the_strings_they_were_in_any_encoding_and_separator(separator, encoding):
    assert (
        read(file("a.csv", table([["text", "label"], *ROWS], delimiter=separator), encoding))
        == ROWS
    )


@pytest.mark.parametrize(
    "top",
    [
        [[" Text ", " LABEL"]],
        [["Tickets"], [], ["text", "label"], []],
        [["Tickets", ""], ["", ""], ["text", "label"], ["", " "]],
        [["Exported", "2026-01-02"], ["text", "label"]],
        [["sep=,"], ["text", "label", ""]],
    ],
)
def test_titles_empty_rows_and_the_headers_spelling_do_not_matter(top):
    assert read(file("a.csv", table([*top, *ROWS, []]))) == ROWS
    if top[0] != ["sep=,"]:
        assert read(workbook("a.xlsx", one=[*top, *ROWS])) == ROWS


def test_columns_by_number_need_no_header_and_skip_an_obvious_one():
    assert read(file("a.csv", table(ROWS)), ("1", "2")) == ROWS
    assert read(file("a.csv", table([["text", "label"], *ROWS])), ("1", "2")) == ROWS


def test_a_space_after_each_separator_is_no_part_of_the_cell():
    content = 'label, text\na,"x, y"\nb, z\nc, " kept"\n'
    assert read(file("a.csv", content)) == [["x, y", "a"], ["z", "b"], [" kept", "c"]]


def test_a_single_column_keeps_its_header_though_its_texts_hold_commas():
    rows = read(file("a.csv", "text\nhello, world\n"), ("text",))
    assert rows == [(2, "the row has 2 cells, but the table has 1 column")]


def test_a_table_saved_as_text_is_a_table():
    (chunk,) = chunks(file("a.txt", "Text\tLabel\nhot\ta\n", "utf-16"), ())
    assert chunk.columns == {"text": ["hot"], "label": ["a"]}


def test_rows_under_a_key_may_be_followed_by_remarks_but_not_by_more_rows():
    assert read(file("a.json", json.dumps({"data": RECORDS, "version": "1.1"}))) == ROWS
    with pytest.raises(Refused, match="more rows follow"):
        read(file("a.json", json.dumps({"train": RECORDS, "test": RECORDS})))


def test_a_tsv_without_quoting_loses_no_row_to_an_opening_quote():
    rows = [['"Well', "a"], ["plain", "b"], ['it ends"', "a"]]
    assert read(file("a.tsv", "text\tlabel\n" + "".join(f"{t}\t{x}\n" for t, x in rows))) == rows


def test_faulty_csv_rows_are_told_by_the_line_on_which_they_start():
    content = 'text,label\n"two\nlines",a\ntext,label\none,two,three\nok,b\n"open,a\nlast,b\n'
    assert read(file("a.csv", content)) == [
        ["two\nlines", "a"],
        (4, "the row repeats the header"),
        (5, "the row has 3 cells, but the table has 2 columns"),
        ["ok", "b"],
        (7, "a quoted cell is not closed properly (it runs on to line 8)"),
        ["last", "b"],
    ]


cells = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12).map(
    lambda t: f"x{t}"
)
tables = st.lists(st.lists(cells, min_size=2, max_size=2), min_size=1, max_size=8)


@given(tables, st.sampled_from(",;\t|"), st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]))
def test_whatever_pythons_csv_writes_is_read_back(rows, separator, quoting):
    assert (
        read(file("a.csv", table([["text", "label"], *rows], delimiter=separator, quoting=quoting)))
        == rows
    )


@given(
    tables,
    st.sampled_from([None, 0, 2]),
    st.booleans(),
    st.sampled_from(["array", "stream", "wrapped"]),
)
def test_whatever_pythons_json_writes_is_read_back(rows, indent, escaped, layout):
    records = [{"text": text, "label": label} for text, label in rows]
    values = {"array": [records], "stream": records, "wrapped": [{"data": records}]}[layout]
    text = "\n".join(json.dumps(value, indent=indent, ensure_ascii=escaped) for value in values)
    assert read(file("a.json", text)) == rows


def test_json_values_of_mixed_types_read_as_written_and_unused_columns_never_matter():
    lines = [
        '{"text": "a", "label": 12, "x": [1]}',
        '{"text": 1.10, "label": "twelve", "x": {}}',
        '{"Text": true}',
    ]
    assert read(file("a.jsonl", "\n".join(lines))) == [
        ["a", "12"],
        ["1.10", "twelve"],
        ["true", ""],
    ]


def test_a_column_that_is_null_for_50000_lines_still_loads():
    lines = ['{"text": "a", "system": null}'] * 50_000 + ['{"text": "a", "system": "late"}']
    rows = read(file("a.jsonl", "\n".join(lines)), ("system",))
    assert (len(rows), rows[-1]) == (50_001, ["late"])


def test_a_json_array_larger_than_the_window_keeps_its_lines():
    records = [{"text": "é" * 400 + str(n), "label": n} for n in range(3000)]
    found = chunks(file("a.json", json.dumps(records, indent=1)))
    assert [text for chunk in found for text in chunk.cells("text")] == [r["text"] for r in records]
    assert found[-1].numbers[-1] == 2 + 4 * 2999


def test_faulty_json_lines_are_told_by_line():
    deep = '{"text": ' + "[" * 70 + "]" * 70 + "}"
    rows = read(file("a.jsonl", f'{{"text": "a"}}\n\n{{"text": \n[1]\n{deep}\n{"[" * 10**5}\n'))
    assert [row[0] for row in rows] == ["a", 3, 4, 5, 6]
    assert "not valid JSON" in rows[1][1]
    assert rows[3][1] == rows[4][1] == "the row is nested over the limit of 64 levels"


def test_binary_formats_gzip_and_text_files():
    arrow = pa.Table.from_pylist([record | {"unused": [b"\xff"]} for record in RECORDS])
    pyarrow.parquet.write_table(arrow, "a.parquet", row_group_size=3)
    pyarrow.feather.write_feather(arrow, "a.arrow")
    datasets.Dataset.from_list(RECORDS).save_to_disk("saved", num_shards=2)
    file("a.csv.gz", gzip.compress(table([["text", "label"], *ROWS]).encode()))
    for name in ("a.parquet", "a.arrow", "saved", "a.csv.gz"):
        assert read(name) == ROWS
    assert read(file("a.txt", "one, two\r\n\r\n three\n"), ("text",)) == [["one, two"], [" three"]]


def test_a_sheets_cells_read_as_it_shows_them():
    workbook(
        "a.xlsx", notes=[["See the next sheet"]], data=[["text", "label"], [7, 1.0], [1.5, True]]
    )
    book = openpyxl.load_workbook("a.xlsx")
    book["data"]["A2"].number_format, book["data"]["A3"].number_format = "000", "0.00"
    book.save("a.xlsx")
    assert read("a.xlsx") == [["007", "1"], ["1.50", "TRUE"]]


def test_of_several_sheets_with_tables_one_must_be_chosen():
    workbook("a.xlsx", old=[["text", "label"], ROWS[0]], new=[["text", "label"], ROWS[1]])
    with pytest.raises(Refused, match=r"data\.train\.sheet=old"):
        read("a.xlsx")
    assert read("a.xlsx", sheet="New") == read("a.xlsx", sheet=2) == [ROWS[1]]


def test_lists_and_globs_read_in_natural_order_and_may_mix_formats():
    for number in (10, 2):
        file(f"part-{number}.csv", f"label,text\na,{number}\n")
    file("more.jsonl", '{"text": "x", "label": "b"}')
    assert read(["part-*.csv", "more.jsonl"]) == [["2", "a"], ["10", "a"], ["x", "b"]]


def test_a_limit_is_a_fixed_sample_of_the_whole_file():
    file("a.csv", table([["text", "label"], *([n, "a"] for n in range(5000))]))
    sample = [int(text) for text, _ in read("a.csv", limit=100)]
    assert len(set(sample)) == 100
    assert 2000 < sum(sample) / 100 < 3000
    assert sample == [int(text) for text, _ in read("a.csv", limit=100)]


def zip_bomb():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(2**26))
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", lambda: "text,label\n" + "x" * (MAX_ROW_CHARACTERS + 1), "line 2: the row is over the limit"),
        ("a.json", lambda: '[{"text": "' + "x" * 2 * MAX_ROW_CHARACTERS, "line 1: the row is over the limit"),
        ("a.json", lambda: "[" * 10**5, "nested over the limit"),
        ("a.json", lambda: '[{"text": "a"},\n{"text": "b"}', "line 2: this is not a valid JSON array"),
        ("a.json", lambda: '[{"text": "a"},\n{"text" "b"}]', "line 2: this is not a valid JSON array"),
        ("a.csv", lambda: "text,label\néé,a\n".encode() + b"\xe9,b\n", "line 3: these bytes are not utf-8"),
        ("a.csv", lambda: "text,Text,label\na,b,c\n", "2 columns are named 'text'"),
        ("a.csv.gz", lambda: gzip.compress(b"text,label\n" * 99)[:-12], "can't be read"),
        ("a.parquet", lambda: b"PAR1 and no more", "can't be read as Parquet or Arrow"),
        ("a.xlsx", lambda: b"no zip", "can't be read as a workbook"),
        ("a.xlsx", zip_bomb, "would unpack to 64 MiB"),
        ("a.pkl", lambda: b"", "not a known format"),
    ],
)  # fmt: skip
def test_a_file_that_cannot_be_read_is_refused_by_name(name, content, message):
    with pytest.raises(Refused) as refusal:
        read(file(name, content()))
    assert str(refusal.value).startswith(name)
    assert message in str(refusal.value)
