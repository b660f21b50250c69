import csv
from pathlib import Path

import peft
import pytest
import sklearn.metrics
import torch
import transformers
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

import tiny
import tunewell

LEARN = ("train.learning_rate=3e-3", "train.epochs=4")
CALM = {"initializer_range": 0.05}


def reloaded(run):
    folder = run.path / "model"
    if not (folder / "adapter_config.json").exists():
        return AutoModelForSequenceClassification.from_pretrained(folder).eval()
    torch.manual_seed(1234)  # whatever the adapter failed to save would now differ
    config = AutoConfig.from_pretrained(folder)
    return peft.AutoPeftModelForSequenceClassification.from_pretrained(
        folder, id2label=config.id2label, label2id=config.label2id, pad_token_id=config.pad_token_id
    ).eval()


@torch.no_grad()
def probs(model, run, rows):
    tokenizer = AutoTokenizer.from_pretrained(run.path / "model")
    texts = [row["text"] for row in rows]
    return model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.softmax(-1)


@pytest.mark.parametrize("kind", ["distilbert", "llama"])
def test_it_learns_and_the_pipeline_gives_what_predict_gives(model, kind):
    rows = tiny.labelled(30, seed=1)
    run = tiny.train(model(kind, config=CALM), tiny.labelled(96), *LEARN)
    ours = tunewell.predict(run, [{"text": row["text"]} for row in rows])
    theirs = transformers.pipeline("text-classification", str(run.path / "model"))(
        [row["text"] for row in rows], batch_size=8
    )
    assert [row["label"] for row in ours] == [row["label"] for row in theirs]
    assert [row["confidence"] for row in ours] == pytest.approx(
        [r["score"] for r in theirs], abs=1e-4
    )
    assert sum(a["label"] == b["label"] for a, b in zip(ours, rows, strict=True)) >= 27


def test_metrics_equal_scikit_learns_at_any_micro_batch(model):
    rows = [row for row in tiny.labelled(50, seed=1) if row["label"] != "low"][:-3]
    test = tiny.write("test.jsonl", rows)
    run = tiny.train(model("bert"), tiny.labelled(24), "train.steps=3", f"data.test={test}")
    plain = reloaded(run)
    probabilities = probs(plain, run, rows).double().numpy()
    true, given = [plain.config.label2id[row["label"]] for row in rows], probabilities.argmax(1)
    expected = {
        "accuracy": sklearn.metrics.accuracy_score(true, given),
        "macro_f1": sklearn.metrics.f1_score(true, given, average="macro"),
        "loss": sklearn.metrics.log_loss(
            true, probabilities / probabilities.sum(1)[:, None], labels=[0, 1, 2]
        ),
    }
    assert 0 < expected["accuracy"] < 1
    assert {key: run.summary[f"test/{key}"] for key in expected} == pytest.approx(
        expected, rel=1e-5
    )
    for tokens in (1, 50):
        scores = tunewell.eval(run, test, f"compute.micro_batch_tokens={tokens}")
        counts = {"rows": len(rows), "skipped": 0, "trained_on": 0}
        assert scores == pytest.approx(expected | counts, rel=1e-5)


def test_a_decoder_without_a_pad_token_never_reads_padding(model):
    run = tiny.train(model("gpt2"), tiny.labelled(12), "train.steps=2")
    plain, short, long = (
        reloaded(run),
        {"text": "hot"},
        {"text": "the day was very cold and then more"},
    )
    assert (
        plain.config.pad_token_id == AutoTokenizer.from_pretrained(run.path / "model").pad_token_id
    )
    alone = probs(plain, run, [short])[0]
    torch.testing.assert_close(probs(plain, run, [short, long])[0], alone)
    assert tunewell.predict(run, [short, long])[0]["confidence"] == pytest.approx(
        alone.max().item(), abs=1e-5
    )


@pytest.mark.parametrize(
    "kind", ["bert", "distilbert", "roberta", "modernbert", "deberta", "llama"]
)
def test_a_lora_classifier_reloads_in_plain_peft_with_its_head_and_names(model, kind, tmp_path):
    base = model(kind)
    if kind == "bert":  # a base whose pooler is new too
        base = str(tmp_path / "poolerless")
        transformers.BertModel.from_pretrained(
            model(kind), add_pooling_layer=False
        ).save_pretrained(base)
        AutoTokenizer.from_pretrained(model(kind)).save_pretrained(base)
    rows = tiny.labelled(12)
    run = tiny.train(
        base, rows, "lora={}", "train.steps=4", f"data.test={tiny.write('test.jsonl', rows)}"
    )
    plain = reloaded(run)
    assert plain.config.id2label == {0: "high", 1: "low", 2: "mid"}
    assert all(weight.any() for name, weight in tiny.weights(run).items() if "lora_B" in name)
    probabilities = probs(plain, run, rows)
    true = torch.tensor([plain.config.label2id[row["label"]] for row in rows])
    loss = torch.nn.functional.nll_loss(probabilities.log(), true)
    assert run.summary["test/loss"] == pytest.approx(loss.item(), rel=1e-5)
    confidences = [row["confidence"] for row in tunewell.predict(run, rows)]
    assert confidences == pytest.approx(probabilities.max(1).values.tolist(), abs=1e-5)


@pytest.mark.parametrize("first", [(), ("lora={}",)], ids=["full", "lora"])
@pytest.mark.parametrize("second", [(), ("lora={}",)], ids=["full", "lora"])
def test_training_on_keeps_the_heads_rows_by_label_name(model, first, second):
    old = tiny.train(model("distilbert"), tiny.labelled(12), "train.steps=3", *first)
    topics = {"arid": ["sand"], "mid": ["rain"], "low": ["ice"], "wet": ["rain"]}
    rows = tiny.labelled(12, topics=topics)
    new = tiny.train(old.path, rows, "train.steps=1", "train.learning_rate=0", *second)

    def odds(run):
        top = tunewell.predict(run, rows[:1], top_k=9)[0]["top"]
        by_name = {entry["label"]: entry["confidence"] for entry in top}
        return sorted(by_name), by_name["low"] / by_name["mid"]

    assert odds(new) == (sorted(topics), pytest.approx(odds(old)[1], rel=1e-3))


def test_an_adapter_trains_on_only_with_its_own_rank(model):
    old = tiny.train(model("bert"), tiny.labelled(12), "train.steps=1", "lora.rank=2")
    with pytest.raises(tunewell.Refused, match=r"lora\.rank.*its own rank \(2\)"):
        tiny.train(old.path, tiny.labelled(12), "lora.rank=4")
    again = tiny.train(old.path, tiny.labelled(12), "train.steps=1", "lora={}")
    assert tunewell.train(again.path / "job.yaml", "name=third").state == "succeeded"


def test_an_adapter_for_another_task_is_refused(model):
    old = tiny.train(model("llama"), tiny.exchanges(4), "train.steps=1", "lora={}")
    with pytest.raises(tunewell.Refused, match="an adapter for another task"):
        tiny.train(old.path, tiny.labelled(12))


def test_labels_outside_zero_to_n_become_that_many_classes(model):
    rows = tiny.labelled(12, topics={5: ["hot"], 1: ["ice"], 10: ["sun"]})
    run = tiny.train(model("bert"), rows, "train.steps=1")
    assert reloaded(run).config.id2label == {0: "1", 1: "5", 2: "10"}
    assert {row["label"] for row in tunewell.predict(run, rows)} <= {"1", "5", "10"}


def test_an_encoder_decoder_classifies(model):
    run = tiny.train(model("t5"), tiny.labelled(12), "train.steps=2")
    rows = tiny.labelled(4)
    confidences = [row["confidence"] for row in tunewell.predict(run, rows)]
    assert confidences == pytest.approx(
        probs(reloaded(run), run, rows).max(1).values.tolist(), abs=1e-5
    )


def test_predict_keeps_order_and_columns_and_names_a_bad_row(model):
    run = tiny.train(model("bert"), tiny.labelled(12), "train.steps=1")
    with open("new.csv", "w", newline="") as file:
        csv.writer(file).writerows(
            [["Ticket", "Note", "label"], ["007", "hot sun", "x"], ["8", "", "y"]]
        )
    with pytest.raises(tunewell.Refused, match=r"new\.csv, line 3: the text is empty"):
        tunewell.predict(run, "new.csv", "data.columns.text=Note")
    good, bad = tunewell.predict(
        run,
        "new.csv",
        "data.columns.text=Note",
        "data.on_bad_row=skip",
        keep=["Ticket", "label"],
        top_k=2,
    )
    assert (good["Ticket"], good["input_label"], len(good["top"])) == ("007", "x", 2)
    assert good["top"][0] == {"label": good["label"], "confidence": good["confidence"]}
    assert bad == {"Ticket": "8", "label": "y", "error": "the text is empty"}
    Path("lines.txt").write_text("hot sun\nice\n")
    assert tunewell.predict(run, "lines.txt")[0]["confidence"] == pytest.approx(
        good["confidence"], abs=1e-5
    )


def test_eval_takes_a_models_folder_and_refuses_one_without_a_head(model):
    rows = tiny.labelled(9)
    run = tiny.train(model("bert"), rows, "train.steps=1")
    assert tunewell.eval(run.path / "model", rows, "compute.precision=fp32") == tunewell.eval(
        run, rows
    )
    with pytest.raises(tunewell.Refused, match="no trained weights for"):
        tunewell.predict(model("bert"), rows, "task=classify")


def test_long_texts_are_cut_as_the_tokenizer_cuts_them_or_skipped_or_refused(model):
    rows = [{"text": " ".join(["hot"] * n), "label": str(n % 2)} for n in (3, 5, 6, 7, 30)]
    ready = tiny.prepared(model("bert"), rows, "data.max_length=8")
    expected = ready.spec.tokenizer([row["text"] for row in rows], truncation=True, max_length=8)
    assert [e.tokens.tolist() for e in tiny.examples(ready)] == expected["input_ids"]
    assert ready.facts["truncated"] == 2
    ready = tiny.prepared(model("bert"), rows, "data.max_length=8", "data.on_too_long=skip")
    assert [row["line"] for row in ready.skipped] == [4, 5]
    with pytest.raises(tunewell.Refused, match="line 4: the row has more than 8 tokens"):
        tiny.prepared(model("bert"), rows, "data.max_length=8", "data.on_too_long=refuse")
