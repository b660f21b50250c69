"""Extractive question answering. The loss, resuming and merging are in test_contract.py."""

import json
import re
import shutil
from pathlib import Path

import datasets
import numpy as np
import pandas
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import contract
import tiny
import tunewell
from tunewell.data.examples import Example, examples_in
from tunewell.data.rows import Chunk
from tunewell.models.heads import question_answering
from tunewell.tasks import qa
from tunewell.tasks.detect.guessing import recognise

CONTEXT = 'It\'s cold in "Oslo", and cold in array([Bergen]).'
ASKED = {
    "What is it?": [("cold", 25), ("It's cold", 0)],
    "Where?": [('"Oslo"', 13), ("array([Bergen])", 33)],
    "Why?": [],
}
LEARNS = "train={steps: 40, batch_size: 16, learning_rate: 0.01, dropout: 0}"
NO_ANSWER = {"text": [], "answer_start": []}


def taught(ready):
    return [ready.task.describe(example)["supervised"] for example in tiny.examples(ready)]


def with_unanswerable(count, seed=0):
    rows = tiny.questions(count, seed)
    for row in rows[::3]:
        row["context"] = row["context"].replace(row["answers"]["text"][0], "more")
        row["answers"] = NO_ANSWER
    return rows


@pytest.mark.integration
def test_every_layout_of_squad_is_recognised(model):
    objects = [
        {"id": str(n), "question": question, "answers": [{"text": t, "answer_start": s} for t, s in own]}
        for n, (question, own) in enumerate(ASKED.items())
    ]  # fmt: skip
    qas = [each | {"is_impossible": not each["answers"]} for each in objects]
    article = {"title": "Norway", "paragraphs": [{"context": CONTEXT, "qas": qas}]}
    Path("nested.json").write_text(json.dumps({"version": "v2.0", "data": [article]}))
    layouts = {"objects": [each | {"title": "Norway", "context": CONTEXT} for each in objects]}
    layouts["lists"] = [
        row | {"answers": {key: [each[key] for each in row["answers"]] for key in NO_ANSWER}}
        for row in layouts["objects"]
    ]
    files = ["nested.json"]
    for name, rows in layouts.items():
        data = datasets.Dataset.from_list(rows)
        data.to_parquet(f"{name}.parquet")
        data.to_pandas().to_csv(f"{name}-numpy.csv")
        pandas.DataFrame(rows).to_csv(f"{name}-python.csv", index=False)
        files += [tiny.write(f"{name}.jsonl", rows), f"{name}.parquet"]
        files += [f"{name}-numpy.csv", f"{name}-python.csv"]
    flat = pandas.json_normalize(layouts["lists"])
    flat.to_json("flat.jsonl", orient="records", lines=True)
    flat.to_csv("flat-python.csv", index=False)
    datasets.Dataset.from_list(layouts["lists"]).flatten().to_pandas().to_csv("flat-numpy.csv")
    for file in [*files, "flat.jsonl", "flat-python.csv", "flat-numpy.csv"]:
        ready = tiny.prepared(model("bert"), file)
        assert ready.job.task == "qa", file
        assert taught(ready) == ["cold", '"Oslo"', "no answer"], file
        references = [json.loads(ready.splits["train"].reference(n)) for n in range(3)]
        assert references == [[q, CONTEXT, [t for t, _ in own]] for q, own in ASKED.items()], file


def parsed(context, answers):
    return qa.parse_question({"question": ["Why?"], "context": [context], "answers": [answers]})


@pytest.mark.parametrize(
    ("context", "answers", "start", "is_remarked"),
    [
        ("hot and hot", {"text": " hot ", "answer_start": "7"}, 8, False),
        ("hot and cold", "cold", 8, False),
        ("see [1] there", "[1]", 4, False),
        ("hot and cold", {"text": "cold", "answer_start": 9}, 8, True),
        ("hot and hot", {"text": "hot", "answer_start": 6}, 8, True),
        ("hot and hot", {"text": "hot", "answer_start": "8.0"}, 8, False),
        ("hot and hot or cold", ["hot", "warm", "cold"], 15, False),
        ("hot and hot or cold", ["cold", "warm", "hot"], 15, False),
        ("hot 😀 hot", {"text": "hot", "answer_start": 7}, 6, False),  # as JavaScript counts
    ],
)
def test_an_answer_is_located_where_that_is_unambiguous(context, answers, start, is_remarked):
    question = parsed(context, answers)
    answer = question.taught
    assert (answer.start, context[answer.start : answer.end]) == (start, answer.text)
    assert bool(question.remarks) == is_remarked


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ({"text": "warm", "answer_start": 0}, "the answer 'warm' is not in the context"),
        ({"text": "cold", "answer_start": 46}, "more than once, and its answer_start 46 is near"),
        ("cold", "more than once, and it has no answer_start"),
        ({"text": ["cold", "Oslo"], "answer_start": [5]}, "one answer_start for each text"),
        ({"answer_start": 5}, "has no text"),
        (None, "missing or blank"),
        (" ", "missing or blank"),
        ({"text": None, "answer_start": None}, "missing or blank"),
    ],
)
def test_an_answer_that_cannot_be_located_is_a_bad_row(model, answers, message):
    rows = [*tiny.questions(2), {"question": "Why?", "context": CONTEXT, "answers": answers}]
    with pytest.raises(tunewell.Refused, match=rf"train\.jsonl, line 3: .*{message}"):
        tiny.prepared(model("bert"), rows)


def row_with(**cells):
    return {"question": "Why?", "context": CONTEXT, **cells}


def test_a_blank_answer_means_no_answer_only_if_something_says_so(model, caplog):
    rows = [*tiny.questions(2), row_with(answers=[]), row_with(answer="Oslo")]
    with pytest.raises(tunewell.Refused, match=r"line 4: the answer is missing.*eval\.abstain"):
        tiny.prepared(model("bert"), rows)
    tiny.prepared(model("bert"), rows, "eval.abstain=true")
    assert "In 1 row, the answer is missing or blank" in caplog.text
    assert "2 of 4 questions have no answer, so the model may abstain." in caplog.text
    with pytest.raises(tunewell.Refused, match="no question has an answer"):
        tiny.prepared(model("bert"), [row_with(answers=NO_ANSWER)])


def test_is_impossible_must_agree_with_the_answers(model):
    marks = [(None, True), ("Oslo", False), ("Oslo", True), ([], False), (None, False)]
    rows = [row_with(answers=answers, is_impossible=mark) for answers, mark in marks]
    ready = tiny.prepared(model("bert"), rows, "task=qa", "data.on_bad_row=skip")
    assert taught(ready) == ["no answer", "Oslo"]
    assert [row["reason"] for row in ready.skipped] == [
        "is_impossible is true, but the row has an answer",
        *["is_impossible is false, but the row has no answer"] * 2,
    ]


def sample_of(**cells):
    cells = {"question": ["Why?"], "context": [CONTEXT]} | {n: [c] for n, c in cells.items()}
    return Chunk("a.csv", "line", [2], cells)


@pytest.mark.parametrize("name", ["answer", "answers", "answer_text", "text"])
def test_answer_start_may_be_a_column_of_its_own(name):
    sample = sample_of(**{name: "cold", "answer_start": "25"})
    guess = recognise(sample, None, {})
    assert (guess.task, guess.roles["answers"]) == ("qa", [name, "answer_start"])
    assert recognise(sample, None, guess.roles) == guess
    assert qa.parse_question(sample.rows(guess.roles)[0]).taught == ("cold", 25, 29)


def test_plain_answers_from_the_context_are_for_qa_if_the_model_is_an_encoder():
    def task_of(is_encoder, **cells):
        return recognise(sample_of(**cells), None, {}, is_encoder=lambda: is_encoder).task

    assert task_of(True, answer="Oslo") == task_of(True, answers="cold") == "qa"
    assert task_of(False, answer="Oslo") == task_of(True, answer="Perhaps") == "sft"
    with pytest.raises(tunewell.Refused, match=r"for qa: .*answers: answers"):
        task_of(False, answers="Oslo")


def test_an_encoder_is_recognised_although_its_config_names_no_class(model):
    file = Path(shutil.copytree(model("bert"), "old"), "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"architectures": None}))
    assert tiny.prepared("old", [row_with(answer="Oslo")]).job.task == "qa"


def test_a_language_model_is_refused_with_advice(model):
    with pytest.raises(tunewell.Refused, match=r"Choose an encoder.*task=sft"):
        tiny.prepared(model("llama"), tiny.questions(2))


@pytest.mark.integration
def test_eval_needs_only_the_texts_and_remarks_on_unanswerable_questions(model, caplog):
    run = tiny.train(model("bert"), tiny.questions(4), "train.steps=1", "data.max_length=32")
    rows = [row_with(answers=answers) for answers in (["Oslo", "cold", "warm"], "cold", "warm")]
    scores = tunewell.eval(run, rows)
    assert (scores["rows"], scores["skipped"]) == (3, 0)
    assert "In 1 row, the context has none of the answers" in caplog.text
    assert "abstain" not in caplog.text
    tunewell.eval(run, [row_with(answers=NO_ANSWER)])
    assert "No question has an answer" in caplog.text and "eval.abstain=true" in caplog.text

    # The model card's function cuts a long question as `predict` does.
    plain = transformers.AutoModelForQuestionAnswering.from_pretrained(run.path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.path / "model")
    rows = [
        {"question": "the day " * words, "context": context}
        for words in (10, 40)
        for context in ("a hot day", CONTEXT * 2)
    ]
    for row, result in zip(rows, tunewell.predict(run, rows), strict=True):
        assert question_answering.answer(plain, tokenizer, **row) == pytest.approx(result, abs=1e-5)
    assert "the end of the question is cut off" in caplog.text


@pytest.fixture(scope="module")
def narrow_task(model, tmp_path_factory):
    """Reads 64 tokens at a time, so that its windows overlap by at least 15."""
    file = tiny.write(tmp_path_factory.mktemp("qa") / "rows.jsonl", tiny.questions(2))
    return tiny.prepared(model("bert"), file, "data.max_length=64").task


def encode(task, question, context, start, end):
    answers = {"text": context[start:end], "answer_start": start}
    cells = {"question": [question], "context": [context], "answers": [answers]}
    chunk = Chunk("rows", "row", [1], cells)
    encoded = task.encode_chunk(chunk)
    assert not encoded.faults
    return examples_in(encoded), [remark.cause for _, remark in chunk.remarks]


def perfect_logits(window):
    logits = np.zeros((len(window), 2))
    logits[qa._targets(window), [0, 1]] = 20
    return logits


words = st.sampled_from([*tiny.WORDS, "é", "漢字", "😀", "(1.5)"])
spaced_words = st.tuples(st.sampled_from([" ", " ", "  ", "\n", "\r\n"]), words).map("".join)


@given(st.integers(0, 90), st.lists(spaced_words, min_size=1, max_size=2), st.integers(1, 50), st.data())  # fmt: skip
def test_windows_and_offsets_recover_every_answer(narrow_task, before, answer, asked, data):
    around = data.draw(st.lists(spaced_words, min_size=90, max_size=90))
    opening, text = "".join(around[:before]), "".join(answer)
    context = opening + text + "".join(around[before:])
    end = len(opening + text)
    start = end - len(text.lstrip())
    windows, remarks = encode(narrow_task, " the" * asked, context, start, end)

    assert set(remarks) <= {qa._QUESTION_CUT.cause} and max(map(len, windows)) <= 64
    assert bool(remarks) == (asked > 30)
    read = np.zeros(len(context), bool)
    for window in windows:
        for first, stop in zip(window.fields["start"], window.fields["end"], strict=True):
            read[first:stop] = True
    assert read.tolist() == [not character.isspace() for character in context]
    reading = [(window, perfect_logits(window)) for window in windows]
    for abstains in (False, True):
        found = qa.best_answer(reading, 30, abstains)
        assert (found.start, found.end) == (start, end)


def test_an_answer_that_no_window_holds_is_remarked_on_and_learned_in_part(narrow_task):
    context = " the" * 20 + " hot" * 70 + " the" * 20
    windows, remarks = encode(narrow_task, "the", context, 81, 360)
    assert remarks == ["no window holds the whole answer, so only a part of it is learned"]
    found = qa.best_answer([(window, perfect_logits(window)) for window in windows], 70, True)
    assert context[found.start : found.end].split() == ["hot"] * 60


def test_the_best_span_lies_in_the_context_runs_forwards_and_is_short_enough():
    fields = {"start": np.array([0, 0, 0, 2, 4, 6]), "end": np.array([0, 0, 1, 3, 5, 7])}
    window = Example(0, np.zeros(6), fields)
    logits = np.array([[5.0, 5], [9, 9], [1, 3], [4, 0], [0, 1], [0, 2], [9, 9]])  # one is padding
    assert qa.best_answer([(window, logits)], 3, False)[:3] == (0, 2, 7)
    found = qa.best_answer([(window, logits)], 2, False)
    shares = torch.tensor(logits[[0, 2, 3, 4, 5]]).softmax(0).numpy()
    assert found == pytest.approx((0, 2, 5, shares[2, 0] * shares[3, 1]))
    assert qa.best_answer([(window, logits)], 2, True) == pytest.approx((0, 0, 0, shares[0].prod()))


# The expected values are those of SQuAD 2.0's evaluation script.
@pytest.mark.parametrize(
    ("predicted", "answers", "exact", "f1"),
    [
        ("The  Denver Broncos!", ["denver broncos"], 1, 1),
        ("Broncos of Denver", ["Denver Broncos", "Broncos"], 0, 0.8),
        ("very very cold", ["very cold day"], 0, 2 / 3),
        ("U.S.", ["us"], 1, 1),
        ("well-known", ["well known"], 0, 0),
        ("“theatre”", ["theatre"], 0, 0),
        ("the—end", ["—end"], 1, 1),
        ("北京大学", ["北京"], 0, 0),
        ("", ["Oslo"], 0, 0),
        ("", ["Oslo", "the"], 0, 0),
        ("", [], 1, 1),
        ("a", ["."], 1, 1),
        ("Oslo", [], 0, 0),
    ],
)
def test_exact_match_and_f1_are_squads(predicted, answers, exact, f1):
    assert qa.squad_scores(predicted, answers) == pytest.approx((exact, f1))


def test_a_holdout_divides_neither_a_question_nor_a_context(model):
    rows = [
        row | {"question": question, "context": row["context"] + " the" * 30}
        for row in tiny.questions(12)
        for question in ("a", "day", "was")
    ]
    ready = tiny.prepared(model("bert"), rows, "data={max_length: 24, holdout: 25%}", "eval.repeats=null")  # fmt: skip
    train, held = (set(ready.splits[split].column("rows") // 3) for split in ("train", "eval"))
    assert len(ready.splits["train"]) > len(rows) and len(held) == 3 and not train & held
    assert len(ready.splits["train"]) + len(ready.splits["eval"]) == len(
        ready.splits["train"].cache
    )


def test_only_questions_that_were_trained_on_count_as_repeats(model):
    rows = tiny.questions(4)
    file = tiny.write("eval.jsonl", [rows[0], rows[1] | {"question": "Why?"}])
    assert tiny.prepared(model("bert"), rows, f"data.eval={file}").division.repeats == {"eval": 1}


@pytest.mark.integration
def test_it_learns_to_answer_and_to_abstain_and_is_judged_by_question(model):
    new = with_unanswerable(12, 1)
    new[1]["answers"] = NO_ANSWER  # which the model gets wrong
    new[2] = {"question": "a day", "context": "the a day " * 9 + "snow the very", "answers": "snow"}
    keys = f"data.eval={tiny.write('new.jsonl', new)}", "data.max_length=32"
    run = tiny.train(model("bert"), with_unanswerable(200), LEARNS, *keys)
    predicted = tunewell.predict(run, [{"question": r["question"], "context": r["context"]} for r in new])  # fmt: skip
    assert predicted[0] | {"confidence": 1} == {"text": "", "start": None, "end": None, "confidence": 1}  # fmt: skip
    assert predicted[2] | {"confidence": 1} == {"text": "snow", "start": 90, "end": 94, "confidence": 1}  # fmt: skip

    truths = [parsed(row["context"], row["answers"]).answers for row in new]
    exact, f1 = np.mean(list(map(qa.squad_scores, [p["text"] for p in predicted], truths)), 0)
    scores = tunewell.eval(run, new, details=True)
    assert (scores["exact_match"], scores["f1"]) == pytest.approx((exact, f1))
    assert scores["rows"] == run.summary["verdict/rows"] == 12
    assert scores["interval"][0] < f1 == pytest.approx(run.summary["eval/f1"])
    assert run.summary["verdict/baseline_method"] == "Never answering"
    assert run.summary["verdict/baseline"] == pytest.approx(5 / 12) and f1 > 0.7
    worst = scores["confident_errors"][0]
    assert (worst["label"], worst["predicted"]) == ("no answer", predicted[1]["text"])
    assert worst["text"] == f"{new[1]['question']}\n\n{new[1]['context']}"

    card = (run.path / "model/README.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", card, re.DOTALL)
    names = {}
    exec(code.replace("path/to/this/model", str(run.path / "model")), names)
    for row, result in zip(new[:4], predicted, strict=False):
        plain = names["answer"](names["model"], names["tokenizer"], row["question"], row["context"])
        assert plain == pytest.approx(result, abs=1e-5)


@pytest.mark.integration
def test_an_adapter_keeps_what_it_learned_about_answers_through_a_merge(model):
    long = {"question": "a", "context": "the" + " hot" * 40, "answers": ("hot " * 40).strip()}
    run = tiny.train(model("bert"), [long, *with_unanswerable(3)], "train.steps=1", "lora.rank=2")
    config = transformers.AutoConfig.from_pretrained(tunewell.merge(run).path / "model")
    assert config.abstains and config.max_answer_tokens == 40


def test_a_model_abstains_only_if_it_was_taught_to_or_is_told_to(model, monkeypatch):
    run = tiny.train(model("bert"), tiny.questions(4), "train.steps=1")
    plain, _ = contract.plain(contract.CASES["qa"], run)
    assert plain.config.abstains is False

    def sure_of_no_answer(self, network, batch):
        return batch.padded(9.0 * (batch.positions == 0)[:, None].repeat(1, 2))

    monkeypatch.setattr(qa.Qa, "outputs", sure_of_no_answer)
    loaded, rows = tunewell.load(run), tiny.questions(1, 1)
    assert loaded.predict(rows)[0]["text"]
    assert not loaded.predict(rows, "eval.abstain=true")[0]["text"]
    with pytest.raises(tunewell.Refused, match="context"):
        loaded.predict([{"question": "Why?"}])


def test_a_base_with_another_head_gets_a_new_one(model):
    run = tiny.train(model("bert", head=["a", "b", "c"]), tiny.questions(2), "train.steps=1")
    assert tiny.weights(run)["qa_outputs.weight"].shape == (2, 32)
