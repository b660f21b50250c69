import json
from pathlib import Path

import datasets
import numpy as np
import pandas
import pytest
import seqeval.metrics
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

import tiny
import tunewell
from tunewell.judging import outcomes
from tunewell.metrics import entities
from tunewell.tasks.tag import words

ROWS = [
    {"tokens": ["#", "Oslo", "was", "hot"], "tags": ["O", "B-city", "O", "O"]},
    {"tokens": ["#snow", "in", "New", "York"], "tags": ["B-topic", "O", "B-city", "I-city"]},
]
LEARNS = "train={steps: 40, batch_size: 16, learning_rate: 0.01}"


def read(model, file, *keys):
    ready = tiny.prepared(model("bert"), file, *keys)
    train = ready.splits["train"]
    assert ready.job.task == "tag"
    pairs = [ready.task._words_and_tags(train, position) for position in range(len(train))]
    return [{"tokens": tokens, "tags": tags} for tokens, tags in pairs]


def conll(line, between="\n", before=""):
    blocks = [
        before + "".join(line(n, *pair) + "\n" for n, pair in enumerate(zip(*row.values(), strict=True), 1))
        for row in ROWS
    ]  # fmt: skip
    return between.join(blocks)


def two_columns(_, word, tag):
    return f"{word}\t{tag}"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("wnut.annotated", conll(two_columns, between="\t\n")),
        ("no-ending", conll(two_columns).replace("\n", "\r\n")),
        ("header.tsv", "word\ttag\n" + conll(two_columns)),
        ("spaces.csv", "\ufeff" + conll(lambda _, word, tag: f"{word}  {tag} ")),
        ("2003.txt", "-DOCSTART- -X- -X- O\n\n" + conll(lambda _, w, tag: f"{w} NN B-NP {tag}")),
        ("first.bio", conll(lambda _, word, tag: f"{tag}\t{word}")),
        ("germeval.tsv", conll(lambda n, w, tag: f"{n}\t{w}\t{tag}\tO", before="#\turl\t[date]\n")),
        ("ewt.iob2", conll(lambda n, w, tag: f"{n}\t{w}\t{tag}\t-\tme", before="# text = a b\n")),
        ("comment.conll", conll(lambda _, word, tag: f"{word} {tag}", before="# source\n")),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_columns_are_found_in_a_conll_file_under_any_ending(model, name, content):
    Path(name).write_bytes(content.encode())
    assert read(model, name) == ROWS


def test_conllu_gives_parts_of_speech_and_any_other_column(model):
    lines = ["# sent_id = 1", "1-2\tdel" + "\t_" * 8, "1\tde\tde\tADP\tS" + "\t_" * 5]
    Path("es.conllu").write_text("\n".join([*lines, "2\tel\tel\tDET\tD" + "\t_" * 5]))
    assert read(model, "es.conllu") == [{"tokens": ["de", "el"], "tags": ["ADP", "DET"]}]
    assert read(model, "es.conllu", "data.columns.tags=column_5")[0]["tags"] == ["S", "D"]


def test_a_line_without_its_tag_is_named(model):
    Path("a.conll").write_text(conll(two_columns).replace("New\tB-city", "New"))
    with pytest.raises(tunewell.Refused, match=r"a\.conll, line 8: the line has 1 column"):
        read(model, "a.conll")


def test_lists_of_names_or_numbers_in_any_format(model):
    names = ["O", "B-topic", "B-city", "I-city"]
    numbered = [
        {"tokens": r["tokens"], "ner_tags": list(map(names.index, r["tags"]))} for r in ROWS
    ]
    features = {"tokens": datasets.Value("string"), "ner_tags": datasets.ClassLabel(names=names)}
    features = datasets.Features({name: datasets.List(kind) for name, kind in features.items()})
    data = datasets.Dataset.from_list(numbered, features)
    data.to_parquet("a.parquet")
    pandas.DataFrame(ROWS).rename(columns={"tags": "labels"}).to_csv("python.csv")
    data.to_pandas().to_csv("numpy.csv", index=False)
    named = f"data.labels=[{', '.join(names)}]"
    for file, *keys in (["a.parquet"], ["python.csv"], ["numpy.csv", named], [numbered, named]):
        assert read(model, file, *keys) == ROWS
    assert "The tags are numbers" in tiny.prepared(model("bert"), numbered).facts["warnings"][0]
    with pytest.raises(tunewell.Refused, match="line 3: the row has 2 tokens and 1 tag"):
        read(model, [*ROWS, {"tokens": ["a", "b"], "tags": ["O"]}])


TEXT = "😀 In New York, hot."
SPAN = {"start": 5, "end": 13}
STUDIO = {"value": {"start": 6, "end": 14, "text": "New York", "labels": ["city"]}}  # in UTF-16


@pytest.mark.parametrize(
    "row",
    [
        {"text": TEXT, "label": [[5, 13, "city"]], "Comments": []},
        {"text": TEXT, "entities": [{"id": 1, "label": "city", "start_offset": 4, "end_offset": 13}]},
        {"data": {"text": TEXT}, "annotations": [{"result": [STUDIO]}, {"result": [], "was_cancelled": True}]},
        {"text": TEXT, "label": json.dumps([SPAN | {"labels": ["city"]}]), "annotator": 1},
        {"text": TEXT, "ents": [SPAN | {"label": "city"}], "tokens": [{"id": 0, "start": 0, "end": 1}]},
        {"text": TEXT, "spans": [SPAN | {"label": "city"}, {"start": 9, "end": 13, "label": "city"}]},
        [TEXT, {"entities": [[5, 13, "city"]]}],
    ],
    ids=["doccano", "relations", "studio", "studio-csv", "spacy", "overlap", "spacy-pairs"],
)  # fmt: skip
def test_spans_as_annotation_tools_export_them(model, row):
    ready = tiny.prepared(model("bert"), [row])
    tokens, tags = json.loads(ready.splits["train"].reference(0))
    assert tokens == ["😀", "In", "New", "York", ",", "hot", "."]
    assert tags == ["O", "O", "B-city", "I-city", "O", "O", "O"]
    assert any("overlaps a longer" in each for each in ready.facts["warnings"]) == ("spans" in row)


def test_a_span_that_is_off_is_refused_or_warned_of(model):
    good = {"text": TEXT, "spans": [[5, 13, "city"]]}
    for spans, cause in [
        ([[5, 99, "city"]], "not within the 19 characters"),
        ([{"start": 0, "end": 3, "text": "York", "label": "city"}], "is said to lie where"),
    ]:
        with pytest.raises(tunewell.Refused, match=f"line 2: .*{cause}"):
            read(model, [good, good | {"spans": spans}])
    ready = tiny.prepared(model("bert"), [good | {"spans": [[6, 13, "city"]]}])
    assert any("within a word" in warning for warning in ready.facts["warnings"])


tag_lists = st.lists(
    st.sampled_from(["O", *(f"{p}-{n}" for p in "BIES" for n in "xy")]), min_size=1
)


@given(st.lists(st.tuples(tag_lists, tag_lists), min_size=1, max_size=5))
@pytest.mark.filterwarnings("ignore")
def test_the_scores_are_seqevals(pairs):
    true = [first[: len(second)] for first, second in pairs]
    predicted = [second[: len(first)] for first, second in pairs]
    sentences = [entities.Sentence(0, t, t, p) for t, p in zip(true, predicted, strict=True)]
    for name, score in entities.evaluate(sentences, entities.Scheme(["O"])).scores.items():
        assert score == pytest.approx(getattr(seqeval.metrics, f"{name}_score")(true, predicted))


@given(st.lists(st.integers(0, 9), min_size=1, max_size=40).filter(any), st.integers(1, 24))
def test_each_word_is_tagged_in_exactly_one_window(sizes, room):
    sizes = np.array(sizes)
    firsts = np.where(sizes, np.cumsum(sizes) - sizes, -1)
    tagged = []
    for tokens, own in words.windows(
        words.Words(np.zeros(sizes.sum()), sizes, sizes, firsts), room
    ):
        assert 0 < tokens.stop - tokens.start <= room and firsts[own].max() >= 0
        assert all(tokens.start <= first < tokens.stop for first in firsts[own] if first >= 0)
        tagged += range(own.start, own.stop)
    assert tagged == list(range(len(sizes)))


def test_a_long_text_loses_no_entity_and_offsets_are_the_texts_own(model):
    keys = "data.max_length=24", "data.holdout=10"
    run = tiny.train(
        model("bert", config={"initializer_range": 0.02}), tiny.with_entities(110), LEARNS, *keys
    )
    assert run.summary["eval/f1"] > 0.9 and run.summary["verdict/baseline"] == 1
    text = " ".join(["the day was snow and then hot sandest"] * 30)
    (result,) = tunewell.predict(run, [f"  {text}"])
    assert [each["label"] for each in result["entities"]] == ["low", "high"] * 30
    assert all(f"  {text}"[e["start"] : e["end"]] == e["text"] for e in result["entities"])

    rows = tiny.with_entities(40, seed=1)
    long = {key: [item for row in rows for item in row[key]] for key in ("tokens", "tags")}
    (result,) = tunewell.predict(run, [long])
    expected = seqeval.metrics.f1_score([long["tags"]], [result["tags"]])
    assert tunewell.eval(run, [long])["f1"] == pytest.approx(expected) and expected > 0.8
    assert "Classes, the weakest first" in (run.path / "report.html").read_text()


def test_a_word_that_gives_no_token_shifts_nothing(model):
    folder = tiny.save(Path("wordpiece").absolute(), "bert")
    vocabulary = {word: n for n, word in enumerate(["?", "_", "<", ">", "a", "hot", "sun"])}
    backend = Tokenizer(models.WordPiece(vocabulary, unk_token="?"))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing((">", 3), ("<", 2))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="_").save_pretrained(
        folder
    )
    row = {
        "tokens": ["\u200b", "a", "", "hot", "\ufe0f", "sun"],
        "tags": ["O", "O", "O", "B-x", "I-x", "I-x"],
    }
    run = tiny.train(folder, [row], "train={steps: 20, learning_rate: 0.01}")
    (result,) = tunewell.predict(run, [row])
    assert result["tags"] == row["tags"]
    assert [each["text"] for each in result["entities"]] == ["hot \ufe0f sun"]
    assert tunewell.eval(run, [row])["f1"] == 1


def test_a_users_metric_is_given_lists_of_tags(model):
    def strict(predictions, references):
        return seqeval.metrics.f1_score(references, predictions)

    rows = tiny.with_spans(20)
    run = tiny.train(
        model("bert"), rows, "data.holdout=5", "train.steps=2", eval={"metric": strict}
    )
    assert run.summary["eval/strict"] == pytest.approx(run.summary["eval/f1"])


def test_a_long_document_is_hashed_once_for_all_its_windows(model, monkeypatch):
    rows = tiny.with_entities(40)
    long = {key: [item for row in rows for item in row[key]] for key in ("tokens", "tags")}
    examples = tiny.prepared(model("bert"), [long], "data.max_length=24").splits["train"]
    hashed = []
    monkeypatch.setattr(outcomes, "text_hash", lambda text: hashed.append(text) or 7)
    assert list(outcomes._content_keys(examples)) == ["7"] * len(examples)
    assert len(examples) > 10 and len(hashed) == 1
