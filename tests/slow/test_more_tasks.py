"""Tagging, encoder-decoders, distillation and hard negatives, on public data."""

import csv
import json
import random
from collections import defaultdict

import pytest
import sacrebleu
import seqeval.metrics
import transformers

import tiny
import tunewell

pytestmark = [pytest.mark.slow, pytest.mark.timeout(0)]
DISTILBERT = "distilbert/distilbert-base-uncased"
SMALL = "sentence-transformers/paraphrase-MiniLM-L3-v2"


def read_csv(file):
    with open(file, newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def test_distilbert_reaches_an_f1_of_40_on_wnut17_with_the_defaults(data):
    names = "wnut17train.conll", "emerging.dev.conll", "emerging.test.annotated"
    files = dict(zip(("train", "eval", "test"), (data / "wnut17" / n for n in names), strict=True))
    run = tunewell.train(model=DISTILBERT, data=files)
    print(run.summary)
    assert run.summary["test/f1"] >= 0.40

    rows = tunewell.predict(run, files["test"], keep=["tags"])
    true, predicted = ([row[key] for row in rows] for key in ("input_tags", "tags"))
    assert seqeval.metrics.f1_score(true, predicted) == pytest.approx(
        run.summary["test/f1"], abs=2e-3
    )


def test_the_defaults_also_serve_200_sentences(data):
    train = {"path": data / "wnut17/wnut17train.conll", "limit": 200}
    test = data / "wnut17/emerging.dev.conll"
    run = tunewell.train(model=DISTILBERT, data={"train": train, "test": test})
    print(run.summary)
    assert run.summary["test/f1"] > 0.25 > run.summary["verdict/baseline"]


def test_t5_on_viggo_is_within_a_point_of_seq2seq_trainer(data):
    base, prefix = "google-t5/t5-small", "describe: "
    rows = random.Random(0).sample(read_csv(data / "viggo/train.csv"), 1600)
    references = defaultdict(list)
    for row in read_csv(data / "viggo/test.csv"):
        references[row["mr"]].append(row["ref"])

    def chrf(answers):
        streams = [[own[min(n, len(own) - 1)] for own in references.values()] for n in range(3)]
        return sacrebleu.corpus_chrf(answers, streams).score

    run = tunewell.train(
        model=base,
        data={"train": rows, "holdout": 0, "columns": {"prompt": "mr", "response": "ref"}, "prompt_prefix": prefix},
        train={"epochs": 1, "batch_size": 16, "learning_rate": 1e-3, "schedule": "linear", "warmup": 10},
    )  # fmt: skip
    ours = tunewell.predict(run, list(references), max_new_tokens=96)

    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(base)
    settings = transformers.Seq2SeqTrainingArguments(
        "theirs", num_train_epochs=1, per_device_train_batch_size=16, learning_rate=1e-3, warmup_steps=10,
        weight_decay=0.01, use_cpu=True, save_strategy="no", report_to="none",
    )  # fmt: skip
    examples = [dict(tokenizer(prefix + row["mr"], text_target=row["ref"])) for row in rows]
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, model)
    transformers.Seq2SeqTrainer(model, settings, collator, examples).train()
    theirs, sources = [], [prefix + source for source in references]
    for start in range(0, len(sources), 32):
        inputs = tokenizer(sources[start : start + 32], padding=True, return_tensors="pt")
        written = model.eval().generate(**inputs, max_new_tokens=96)
        theirs += tokenizer.batch_decode(written, skip_special_tokens=True)

    scores = chrf([row["text"] for row in ours]), chrf(theirs)
    print("chrF, ours and theirs:", scores)
    assert scores[0] >= scores[1] - 1


def test_a_student_beats_the_same_model_trained_on_a_tenth_of_the_labels(data):
    rows = read_csv(data / "banking77/train.csv")
    random.Random(0).shuffle(rows)
    labelled = tiny.write("labelled.jsonl", rows[:1000])
    texts = tiny.write("texts.jsonl", [{"text": row["text"]} for row in rows[1000:]])
    files = {"train": labelled, "holdout": 0, "test": data / "banking77/test.csv"}
    settings = {"learning_rate": 3e-4, "batch_size": 32}
    teacher, alone = (
        tunewell.train(model=name, data=files, train=settings | {"epochs": 10})
        for name in ("sentence-transformers/all-MiniLM-L6-v2", SMALL)
    )
    student = tunewell.train(
        model=SMALL,
        data=files | {"train": [labelled, texts]},
        train=settings | {"epochs": 2},
        distill={"teacher": teacher.path},
    )
    print(alone.summary, student.summary, tunewell.compare(alone, student)["conclusion"])
    assert tunewell.compare(alone, student)["interval"][0] > 0


def test_mined_negatives_on_xquad(data):
    articles = json.loads((data / "xquad/xquad.en.json").read_text(encoding="utf-8"))["data"]
    train, test = (
        [
            {"query": question["question"], "positive": paragraph["context"]}
            for article in part
            for paragraph in article["paragraphs"]
            for question in paragraph["qas"]
        ]
        for part in (articles[:24], articles[24:])
    )
    files = {"train": train, "test": test, "holdout": 0, "max_length": 128}
    plain, mined = (
        tunewell.train(model=SMALL, data=files | more, train={"epochs": 1, "batch_size": 16})
        for more in ({}, {"mine_negatives": 3})
    )
    print(plain.summary, mined.summary, tunewell.compare(plain, mined)["conclusion"])
    assert tiny.steps(mined)[0] > tiny.steps(plain)[0]  # they are harder
    assert mined.summary["test/ndcg@10"] > mined.summary["before/test/ndcg@10"]
