import csv
import json
import math
import random
import time

import pytest
import transformers

import tiny
import tunewell
from slow import dolly_with_trl as oracle
from slow import pairs_with_sentence_transformers as pairs

pytestmark = [pytest.mark.slow, pytest.mark.timeout(0)]


def test_distilbert_reaches_91_percent_on_banking77_with_the_defaults(data):
    train, test = (data / "banking77" / name for name in ("train.csv", "test.csv"))
    run = tunewell.train(
        model="distilbert/distilbert-base-uncased", data={"train": train, "test": test}
    )
    print(run.summary)
    assert run.summary["fast_path"]
    assert run.summary["test/accuracy"] >= 0.91

    with open(test, newline="", encoding="utf-8") as file:
        texts = [row["text"] for row in csv.DictReader(file)][::10]
    pipeline = transformers.pipeline("text-classification", str(run.path / "model"))
    ours = tunewell.predict(run, [{"text": text} for text in texts], "compute.precision=fp32")
    assert [row["label"] for row in ours] == [row["label"] for row in pipeline(texts)]


def test_modernbert_learns_a_sample_of_banking77(data):
    train, test = (data / "banking77" / name for name in ("train.csv", "test.csv"))
    run = tunewell.train(
        model="answerdotai/ModernBERT-base",
        data={"train": {"path": train, "limit": 2000}, "test": {"path": test, "limit": 1000}},
        train={"epochs": 3},
    )
    print(run.summary)
    assert run.summary["fast_path"]
    assert run.summary["test/accuracy"] >= 0.7

    with open(test, newline="", encoding="utf-8") as file:
        texts = [row["text"] for row in csv.DictReader(file)][::30]
    pipeline = transformers.pipeline("text-classification", str(run.path / "model"))
    ours = tunewell.predict(run, texts, "compute.precision=fp32")
    assert [row["label"] for row in ours] == [row["label"] for row in pipeline(texts)]


def test_lora_on_dolly_ends_within_two_percent_of_trl_and_stops(data, request):
    train, held_out = oracle.split(data)
    kept = request.config.cache.mkdir("dolly-trl")  # TRL's half takes as long again
    if not (kept / "losses.json").exists():
        oracle.main(data, kept)
    theirs = json.loads((kept / "losses.json").read_text())

    run = tunewell.train(
        model=oracle.MODEL,
        data={"train": train, "eval": held_out, "max_length": oracle.LENGTH},
        lora={"rank": oracle.RANK},
        train={
            "batch_size": oracle.BATCH,
            "epochs": 1,
            "learning_rate": oracle.LEARNING_RATE,
            "warmup": oracle.WARMUP,
            "weight_decay": 0,
        },
    )
    model = oracle.load(run.path / "model")
    ours = oracle.held_out_loss(model, held_out)
    print({"ours": ours, "trl": theirs}, run.summary)
    assert run.summary["fast_path"]
    assert ours == pytest.approx(theirs["tuned"], rel=0.02)
    assert ours < theirs["untuned"]
    assert run.summary["eval/loss"] == pytest.approx(ours, rel=0.01)

    tokenizer = transformers.AutoTokenizer.from_pretrained(run.path / "model")
    for question in ("What is the capital of France?", "Which planet is closest to the Sun?"):
        asked = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        answer = model.generate(**asked, max_new_tokens=100)[0, asked["input_ids"].shape[1] :]
        print(tokenizer.decode(answer))
        assert len(answer) > 1
        assert answer[-1] == tokenizer.eos_token_id


def test_minilm_reaches_a_macro_f1_of_046_on_goemotions(data):
    folder = data / "goemotions"
    run = tunewell.train(
        model="sentence-transformers/all-MiniLM-L6-v2",
        data={
            "train": folder / "train.tsv",
            "eval": folder / "dev.tsv",
            "test": folder / "test.tsv",
            "labels": folder / "labels.txt",
            "columns": {"text": 1, "label": 2},
        },
        train={"learning_rate": 2e-4, "epochs": 2},
    )
    print(run.summary)
    assert run.summary["fast_path"]
    assert run.summary["test/macro_f1"] >= 0.46


def test_audit_finds_banking77s_flipped_labels(data):
    with open(data / "banking77/train.csv", newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    rng, names = random.Random(0), sorted({row["category"] for row in rows})
    flipped = set(rng.sample(range(len(rows)), len(rows) // 20))
    for index in flipped:
        rows[index]["category"] = rng.choice([n for n in names if n != rows[index]["category"]])
    started = time.monotonic()
    run = tunewell.train(model=pairs.MODEL, data={"train": tiny.write("flipped.jsonl", rows)})
    trained = time.monotonic()
    suspects = tunewell.audit(run)["suspects"][: len(flipped)]
    share = sum(row["line"] - 1 in flipped for row in suspects) / len(flipped)
    print({"share": share, "train": trained - started, "audit": time.monotonic() - trained})
    assert share >= 0.8


def test_dpo_starts_at_ln_2_and_prefers_the_chosen_answers(data):
    run = tunewell.train(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        data={"train": data / "preferences/instruction-data-with-preference.json"},
        lora={},
    )
    print(run.metrics[0], run.summary)
    assert run.summary["rows/skipped"] == 6  # whose two answers are the same
    assert run.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-3)
    assert run.summary["eval/accuracy"] >= 0.8


def test_minilm_gains_as_much_on_dollys_pairs_as_with_sentence_transformers(data, request):
    train, held_out = pairs.split(data)
    kept = request.config.cache.mkdir("pairs-theirs")
    if not (kept / "ndcg.json").exists():
        pairs.main(data, kept)
    theirs = json.loads((kept / "ndcg.json").read_text())

    run = tunewell.train(
        model=pairs.MODEL,
        data={"train": train, "eval": held_out},
        train={
            "batch_size": pairs.BATCH,
            "epochs": 1,
            "learning_rate": pairs.LEARNING_RATE,
            "warmup": pairs.WARMUP,
            "weight_decay": 0,
        },
        compute={"precision": "fp32"},
    )
    print({"theirs": theirs}, run.summary)
    model = pairs.library.SentenceTransformer(str(run.path / "model"))
    assert run.summary["before/eval/ndcg@10"] == pytest.approx(theirs["untuned"], abs=1e-3)
    assert run.summary["eval/ndcg@10"] == pytest.approx(pairs.ndcg(model, held_out), abs=1e-3)
    # The two shuffle differently.
    gain = run.summary["eval/ndcg@10"] - theirs["untuned"]
    assert gain >= 0.8 * (theirs["tuned"] - theirs["untuned"]) > 0

    texts = [row["positive"] for row in held_out[:50]]
    ours = [row["embedding"] for row in tunewell.predict(run, [{"text": text} for text in texts])]
    assert abs(model.encode(texts) - ours).max() < 1e-5
