"""Files as Doccano, Label Studio, Prodigy and NER Annotator write them, and tables of words."""

import json
import random
from pathlib import Path

import pandas
import pytest
import regex

import tiny
import tunewell
from tunewell.data import rows
from tunewell.data.labels import offsets, spans
from tunewell.data.labels.offsets import Counting
from tunewell.data.sources.stream import Rows
from tunewell.job.schema import Source


def utf16(text):
    return len(text.encode("utf-16-le")) // 2


LENGTHS = {
    Counting.CHARACTERS: len,
    Counting.UTF16: utf16,
    Counting.CHARACTERS_WITHOUT_CR: lambda text: len(text.replace("\r\n", "\n")),
    Counting.UTF16_WITHOUT_CR: lambda text: utf16(text.replace("\r\n", "\n")),
    Counting.GRAPHEMES: lambda text: len(regex.findall(r"\X", text)),
}


def annotate(parts, length):
    """Joins texts and (text, label) pairs into a row whose offsets are counted by `length`."""
    text, marked = "", []
    for part in parts:
        if isinstance(part, tuple):
            marked.append([length(text), length(text + part[0]), part[1]])
        text += part[0] if isinstance(part, tuple) else part
    return {"text": text, "label": marked}


def open_rows(name):
    return Rows(Source.model_validate({"path": str(Path(name).absolute())}), "train")


def entities_in(content):
    """Returns each row's entities as texts, and all remarks."""
    found, remarks = [], []
    roles = {"text": ["text"], "spans": ["label"]}
    for chunk in open_rows(tiny.write("spans.jsonl", content)).chunks(["text", "label"]):
        decision = spans.decide_counting(chunk, roles)
        for text, cell in zip(chunk.cells("text"), chunk.cells("label"), strict=True):
            own, doubts = spans.spans_of(cell, text, lambda decision=decision: decision)
            found.append([text[span.start : span.end] for span in own])
            remarks += doubts
    return found, remarks


def names_in(documents):
    return [[part[0] for part in parts if isinstance(part, tuple)] for parts in documents]


@pytest.mark.parametrize("counting", Counting)
@pytest.mark.parametrize("seed", range(3))
def test_offsets_give_the_marked_words_however_they_are_counted(counting, seed):
    rng = random.Random(seed)
    fillers = ["😀 ", "🚢🌊 ", "👩‍🚒 ", "❤️ ", "ok\r\n", "the ", "is at ", "so, "]
    names = ["Osprey", "Port Ellen", "Kiel", "Bergen", "St Kilda"]
    documents = [
        [
            part
            for name in rng.choices(names, k=2)
            for part in (*rng.choices(fillers, k=3), (name, "X"), rng.choice([" ", ". "]))
        ]
        for _ in range(20)
    ]
    content = [annotate(parts, LENGTHS[counting]) for parts in documents]
    assert entities_in(content) == (names_in(documents), [])


@pytest.mark.parametrize("length", [len, utf16])
def test_offsets_are_told_apart_in_a_script_without_spaces(length):
    documents = [
        ["😀我在", (city, "CITY"), "吃了", (food, "FOOD"), "很开心"]
        for city in ("杭州", "成都", "西安", "青岛")
        for food in ("小笼包", "火锅", "海鲜", "凉皮")
    ]
    assert entities_in([annotate(parts, length) for parts in documents]) == (
        names_in(documents),
        [],
    )


def test_evidence_counts_from_anywhere_in_the_file(monkeypatch):
    monkeypatch.setattr(rows, "ROWS_PER_CHUNK", 1)
    documents = [["😀我在", ("杭州", "CITY"), "吃了"], ["😀 to ", ("Kiel", "CITY"), " now"]]
    assert entities_in([annotate(parts, utf16) for parts in documents]) == (names_in(documents), [])


def test_a_row_that_was_corrected_in_a_browser_keeps_its_own_counting():
    documents = [["😀 to ", ("Kiel", "CITY"), " now"]] * 10
    content = [annotate(parts, len if n else utf16) for n, parts in enumerate(documents)]
    assert entities_in(content) == (names_in(documents), [])


@pytest.mark.parametrize(("columns", "length"), [({}, len), ({"Comments": []}, utf16)])
def test_where_the_text_cannot_tell_the_warning_names_the_emoji(columns, length):
    found, (remark,) = entities_in(
        [annotate(["😀我在", ("杭州", "CITY"), "吃了"], length) | columns]
    )
    assert found == [["杭州"]]
    assert remark.instances == ("😀", "杭州") and "give each span its text" in remark.fix


@pytest.mark.parametrize("counting", Counting)
def test_a_spans_own_text_settles_its_place(counting):
    row = annotate(["👩‍🚒\r\n我在", ("杭  州\r\n市", "CITY"), "吃了"], LENGTHS[counting])
    ((start, end, label),) = row["label"]
    row["label"] = [{"start": start, "end": end, "label": label, "text": "杭 州\\n市"}]
    assert entities_in([row]) == ([["杭  州\r\n市"]], [])


def test_a_long_text_is_indexed_once_for_all_its_spans(monkeypatch):
    calls, indices = [], offsets._indices
    monkeypatch.setattr(offsets, "_indices", lambda *given: calls.append(1) or indices(*given))
    entities_in([annotate(["😀 ", ("Kiel", "CITY"), " "] * 50, utf16)])
    assert len(calls) <= 2 * len(Counting)


def tags_of(ready):
    train = ready.splits["train"]
    return [tuple(json.loads(train.reference(position))) for position in range(len(train))]


def labels_of(ready):
    return [ready.task.targets.value_of(label) for label in ready.splits["train"].labels]


def reasons(ready):
    return [row["reason"] for row in ready.skipped]


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_what_was_turned_down_in_prodigy_is_skipped_and_counted(model, ending):
    city, wrong = ({"start": a, "end": b, "label": "city"} for a, b in [(3, 7), (0, 2)])
    content = [
        {"text": "to Oslo", "spans": [wrong], "answer": "reject"},
        {"text": "to Oslo", "spans": [city, wrong | {"answer": "reject"}], "answer": "accept"},
        {"text": "to Oslo", "spans": [], "answer": "ignore"},
    ]
    tiny.write("a.jsonl", content)
    pandas.DataFrame(content).to_parquet("a.parquet")
    ready = tiny.prepared(model("bert"), f"a.{ending}")
    assert tags_of(ready) == [(["to", "Oslo"], ["O", "B-city"])]
    assert reasons(ready) == [f"the annotator has {did} the row" for did in ("rejected", "ignored")]
    assert any("a span is left out" in warning for warning in ready.facts["warnings"])


@pytest.mark.parametrize(
    ("cells", "keys", "expected"),
    [
        ([{"label": name} for name in "abab"], [], ["a", "b"]),
        ([{"accept": [name]} for name in "abab"], [], ["a", "b"]),
        ([{"label": "a"}] * 4, [], ["a", "a", "NOT_a"]),
        ([{"label": "a"}] * 4, ["data.columns.label=answer"], ["accept", "accept", "reject"]),
    ],
    ids=["labels", "choices", "yes-or-no", "the-answer-itself"],
)
def test_prodigys_classified_texts(model, cells, keys, expected):
    answers = ["accept", "accept", "reject", "ignore"]
    content = [
        {"text": f"day {number}", "answer": answer, "_input_hash": number} | own
        for number, (answer, own) in enumerate(zip(answers, cells, strict=True))
    ]
    ready = tiny.prepared(model("bert"), content, *keys)
    assert labels_of(ready) == expected and len(ready.skipped) == 4 - len(expected)


def test_an_answer_or_a_cancellation_in_any_other_table_is_data(model):
    content = [
        {"text": f"day {n}", "label": name, "answer": "reject", "was_cancelled": True}
        for n, name in enumerate("ab")
    ]
    assert labels_of(tiny.prepared(model("bert"), content, "task=classify")) == ["a", "b"]


def test_label_studios_cancelled_annotations_are_not_learned(model):
    def annotation(name, was_cancelled=False):
        return {"result": [{"value": {"choices": [name]}}], "was_cancelled": was_cancelled}

    cells = [
        [annotation("a"), annotation("b", True)],
        [annotation("b")],
        [annotation("a", True)],
        [],
    ]
    content = [{"data": {"text": f"day {n}"}, "annotations": own} for n, own in enumerate(cells)]
    columns = "data.columns={text: data.text, label: annotations.result.value.choices}"
    ready = tiny.prepared(model("bert"), content, columns)
    assert labels_of(ready) == ["a", "b"]
    assert reasons(ready) == ["the text has not been annotated"] * 2


@pytest.mark.parametrize("indent", [None, 2])
def test_ner_annotators_export_with_its_skipped_and_blank_texts(model, indent):
    pairs = [None, ['😀 "Oslo"\r', {"entities": [[4, 8, "city"]]}], ["\r", {"entities": []}]]
    Path("a.json").write_text(
        json.dumps({"classes": ["city"], "annotations": pairs}, indent=indent)
    )
    ready = tiny.prepared(model("bert"), "a.json")
    assert tags_of(ready) == [(["😀", '"', "Oslo", '"'], ["O", "O", "B-city", "O"])]
    assert len(ready.skipped) == 2


SENTENCES = [
    (["NA", ",", '"', "Oslo", "."], ["O", "O", "O", "B-city", "O"]),
    (["in", "New", "York", "007", "!"], ["O", "B-city", "I-city", "O", "O"]),
    (["it", "was", "#", "hot", "."], ["O"] * 5),
]


def word_table(key, words="Word", tags="Tag", only_first=False):
    return pandas.DataFrame(
        {key: None if only_first and place else f"Sentence: {number}"}
        | {words: word, "POS": "NN" if place else "X", tags: tag}
        for number, sentence in enumerate(SENTENCES)
        for place, (word, tag) in enumerate(zip(*sentence, strict=True))
    )


WRITERS = {
    "csv": lambda table, name: table.to_csv(name),
    "tsv": lambda table, name: table.to_csv(name, sep="\t", index=False),
    "txt": lambda table, name: table.to_csv(name, sep="\t", index=False),
    "xlsx": lambda table, name: table.to_excel(name, index=False),
    "jsonl": lambda table, name: table.to_json(name, orient="records", lines=True),
    "parquet": lambda table, name: table.to_parquet(name),
}


@pytest.mark.parametrize("ending", WRITERS)
@pytest.mark.parametrize("only_first", [True, False])
def test_a_word_in_each_row_is_read_as_sentences(monkeypatch, ending, only_first):
    monkeypatch.setattr(rows, "ROWS_PER_CHUNK", 8)  # so that a sentence spans two chunks
    WRITERS[ending](word_table("Sentence #", only_first=only_first), f"a.{ending}")
    chunks = open_rows(f"a.{ending}").chunks(["tokens", "tags"])
    pairs = [zip(chunk.cells("tokens"), chunk.cells("tags"), strict=True) for chunk in chunks]
    assert [pair for own in pairs for pair in own] == SENTENCES


def test_a_sentence_ends_with_its_id_a_blank_row_or_a_full_stop(model):
    word_table("sentence_id", "words", "labels").to_csv("ids.csv", index=False)
    word_table("Satz").to_csv("other.csv", index=False)
    bare = word_table("id").drop(columns="id")
    bare.to_csv("stops.csv", index=False)
    lines = bare.to_csv(index=False).splitlines(keepends=True)
    Path("blanks.csv").write_text("".join([*lines[:6], "\n", *lines[6:11], ",,\n", *lines[11:]]))
    for name in ("ids.csv", "other.csv", "stops.csv", "blanks.csv"):
        assert tags_of(tiny.prepared(model("bert"), name)) == SENTENCES


def test_the_job_may_name_the_columns_of_a_table_of_words(model):
    word_table("sentence_id", "Wort", "Etikett").to_csv("a.csv", index=False)
    keys = "data.columns={tokens: Wort, tags: Etikett}", "data.group_by=sentence_id"
    assert tags_of(tiny.prepared(model("bert"), "a.csv", *keys)) == SENTENCES
    word_table("sentence_id").to_csv("b.csv", index=False)
    ready = tiny.prepared(model("bert"), "b.csv", "data.columns.tags=POS")
    assert tags_of(ready)[0] == (SENTENCES[0][0], ["X", "NN", "NN", "NN", "NN"])
    ready = tiny.prepared(model("bert"), "b.csv", "data.columns={text: Word, label: Tag}")
    assert ready.job.task == "classify" and len(ready.splits["train"]) == 15


def test_a_faulty_row_in_a_table_of_words_is_named(model):
    content = word_table("sentence_id").to_csv(index=False)
    Path("a.csv").write_text(content.replace("York", "York,too"))
    with pytest.raises(tunewell.Refused, match=r"a\.csv, line 9: the row has 5 cells"):
        tiny.prepared(model("bert"), "a.csv")


@pytest.mark.parametrize("blanks", [[5], [3, 7, 11]])
@pytest.mark.parametrize(
    ("name", "header", "line"),
    [
        ("a.csv", "text,label", "order {n},{n}"),
        ("a.csv", "text,label", "room B-{n},{n}"),
        ("a.csv", "first name;group", "Ann U{n};A"),
        ("a.tsv", "text\tlabel", "word{n}\tPOSITIVE"),
        ("a.tsv", "word\tlabel", "word{n}\tNOUN"),
        ("a.tsv", "club\tleague", "club{n}\tU-{n}"),
        ("a.txt", "text\tlabel", "word{n}\t{n}"),
    ],
)
def test_a_table_with_blank_lines_is_not_read_as_sentences(name, header, line, blanks):
    lines = [line.format(n=n) + "\n" * (1 + (n in blanks)) for n in range(16)]
    Path(name).write_text(header + "\n" + "".join(lines))
    (chunk,) = open_rows(name).chunks([])
    assert len(chunk) == 16 and list(chunk.columns) == [
        rows.folded(cell) for cell in regex.split("[,;\t]", header)
    ]


@pytest.mark.parametrize("header", ["", "word\tpos\n"])
def test_parts_of_speech_in_a_tsv_file_are_sentences(header):
    Path("a.tsv").write_text(header + "Der\tART\nHund\tNE\n.\t$.\n\n" * 2)
    (chunk,) = open_rows("a.tsv").chunks([])
    assert chunk.cells("tags") == [["ART", "NE", "$."]] * 2
