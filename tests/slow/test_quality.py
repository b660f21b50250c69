import csv
import json

import pytest
import transformers

import tunewell
from slow import dolly_with_trl as oracle

pytestmark = pytest.mark.slow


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
