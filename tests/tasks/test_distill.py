import json
import signal
from pathlib import Path

import pandas
import pytest
import torch
import torch.nn.functional as F
import transformers

import contract
import pictures
import tiny
import tunewell
from tunewell.tasks.classify.task import Classify
from tunewell.training import distilling

CALM = "train.dropout=0", "compute.micro_batch_tokens=48"
T, WEIGHT = 3.0, 0.7


def taught_by(teacher):
    return f"distill={{teacher: {teacher}, temperature: {T}, weight: {WEIGHT}}}"


def divergence(student, teacher):
    own, theirs = ((logits / T).log_softmax(-1) for logits in (student, teacher))
    return T**2 * F.kl_div(own, theirs, reduction="sum", log_target=True)


def assert_gradient(run, gradient, plain, loss):
    loss.backward()
    assert tiny.steps(run) == pytest.approx([loss.item()], rel=1e-4)
    assert tiny.relative_error(gradient, tiny.gradients_of(plain)) < 1e-4


def test_a_classifier_learns_by_label_names_also_from_rows_without_a_label(model):
    teacher = model("distilbert", head=["MID", "other", "high", "low"])
    rows = [row if n % 2 else row | {"label": ""} for n, row in enumerate(tiny.labelled(8))]
    keys = taught_by(teacher), "data.labels=[low, mid, high]"
    run, gradient = tiny.gradient(model("bert"), rows, *CALM, *keys)
    plain, tokenizer = contract.plain(contract.CASES["classify"], run)
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(teacher)
    loss = 0
    for row in rows:
        inputs = contract.encoded(tokenizer, row["text"])
        logits = plain(**inputs).logits
        loss += WEIGHT * divergence(
            logits, theirs(inputs["input_ids"]).logits[:, [3, 0, 2]].detach()
        )
        if row["label"]:
            loss += (1 - WEIGHT) * contract.class_loss(plain, tokenizer, [row])
    assert_gradient(run, gradient, plain, loss / len(rows))


def test_a_tagger_learns_word_by_word_from_a_teacher_with_other_tokens(model):
    rows = tiny.with_entities(6)
    other = model("distilbert", added=("est",))
    teacher = tiny.train(other, rows, "train.steps=1")
    mixed = [*rows[:3], *({"tokens": row["tokens"]} for row in rows[3:])]
    run, gradient = tiny.gradient(model("bert"), mixed, *CALM, taught_by(teacher.path))
    case = contract.CASES["tag"]
    (plain, tokenizer), theirs = contract.plain(case, run), contract.plain(case, teacher)
    loss = 0
    for row in mixed:
        logits = contract.word_logits(plain, tokenizer, row["tokens"])
        loss += WEIGHT * divergence(logits, contract.word_logits(*theirs, row["tokens"]).detach())
        if "tags" in row:
            classes = torch.tensor([plain.config.label2id[tag] for tag in row["tags"]])
            loss += (1 - WEIGHT) * F.cross_entropy(logits, classes, reduction="sum")
    assert_gradient(run, gradient, plain, loss / sum(len(row["tokens"]) for row in rows))


def test_a_language_model_learns_from_a_teacher_with_wider_logits(model):
    teacher, rows = model("llama", config={"vocab_size": 512}), tiny.exchanges(5)
    run, gradient = tiny.gradient(model("gemma2"), rows, *CALM, taught_by(teacher))
    plain, tokenizer = contract.plain(contract.CASES["sft"], run)
    plain.set_attn_implementation("eager")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(teacher).requires_grad_(False)
    losses = []
    for row in rows:
        start = len(tokenizer(row["prompt"])["input_ids"])
        ids = contract.encoded(tokenizer, "".join(row.values()) + tokenizer.eos_token)["input_ids"]
        own, other = ((m(ids).logits[0, start - 1 : -1, : len(tokenizer)] / T).softmax(1) for m in (plain, theirs))  # fmt: skip
        best = other.topk(64).indices
        own, other = (probs.gather(1, best) for probs in (own, other))
        own, other = (torch.cat([p, 1 - p.sum(1, keepdim=True)], 1) for p in (own, other))
        soft = T**2 * (other * (other / own).log()).sum(1)
        losses.append(WEIGHT * soft + (1 - WEIGHT) * contract.reply_losses(plain, tokenizer, *row.values()))  # fmt: skip
    assert_gradient(run, gradient, plain, torch.cat(losses).mean())


def test_the_teacher_is_asked_once_for_each_row_even_across_a_stop(model, monkeypatch):
    monkeypatch.setattr(distilling, "EXAMPLES_BETWEEN_SAVES", 8)
    texts = tiny.write("texts.jsonl", [{"text": row["text"]} for row in tiny.labelled(20, seed=1)])
    labelled = tiny.write("labelled.jsonl", tiny.labelled(12))
    keys = taught_by(model("bert", head=list(tiny.TOPICS))), "train.epochs=2", "data.holdout=3"
    job = model("distilbert"), f"[{texts}, {labelled}]", *keys
    unbroken, asked, ask = tiny.train(*job), [], Classify.teacher_outputs

    def counted(task, teacher, predict_batches, own, theirs):
        asked.append(len(own))
        if len(asked) == 2:
            signal.raise_signal(signal.SIGINT)
        return ask(task, teacher, predict_batches, own, theirs)

    monkeypatch.setattr(Classify, "teacher_outputs", counted)
    with pytest.raises(tunewell.Interrupted):
        tiny.train(*job, "name=stopped")
    with open("runs/stopped/teacher.bin", "ab") as file:
        file.write(b"half a row")
    run = tunewell.resume("stopped")
    assert asked == [8, 8, 8, 5] and tiny.steps(run) == tiny.steps(unbroken)

    summary = run.summary
    assert (summary["rows/train"], summary["rows/eval"]) == (29, 3)
    assert summary["verdict/teacher"] == summary["teacher/eval/accuracy"]
    assert (
        summary["teacher/weights"]
        != summary["student/weights"]
        > 0
        < summary["teacher/rows_per_second"]
    )
    assert "Student and teacher" in (run.path / "report.html").read_text()


def test_texts_alone_take_the_teachers_labels_and_its_score_is_its_own(model):
    teacher = tiny.train(model("bert"), tiny.labelled(9), "train.steps=3")
    texts, test = [{"text": row["text"]} for row in tiny.labelled(9)], tiny.labelled(7, seed=2)
    keys = taught_by(teacher.path), "train.steps=2", f"data.test={tiny.write('test.jsonl', test)}"
    run = tiny.train(model("distilbert"), texts, *keys)
    assert run.summary["teacher/test/loss"] == pytest.approx(
        tunewell.eval(teacher, test)["loss"], rel=1e-5
    )
    assert tunewell.predict(run, ["hot"])[0]["label"] in tiny.TOPICS


def test_a_named_text_is_read_also_beside_a_column_of_images(model):
    teacher = model("bert", head=["low", "mid", "high"])
    rows = [{"body": "hot", "image": row["image"]} for row in pictures.labelled(6)]
    ready = tiny.prepared(model("bert"), rows, taught_by(teacher), "data.columns.text=body")
    assert ready.task.roles == {"text": ["body"]}


def test_a_teacher_that_does_not_fit_is_refused(model):
    for student, rows, teacher, cause in [
        ("bert", tiny.labelled(6), model("bert", head=["low", "mid"]), "has no label 'high'"),
        (
            "bert",
            tiny.labelled(6),
            model("llama"),
            "is a language model, and the student a classifier",
        ),
        ("bert", tiny.pairs(6), model("llama"), "distill is for the task"),
        ("llama", tiny.exchanges(3), model("t5"), "not both encoder-decoders"),
        (
            "bert",
            tiny.labelled(6),
            Path("nowhere").absolute(),
            "distill.teacher: there is no folder",
        ),
    ]:
        with pytest.raises(tunewell.Refused, match=cause):
            tiny.prepared(model(student), rows, taught_by(teacher))
    with pytest.raises(tunewell.Refused, match="has other tokens than the student"):
        tiny.prepared(model("llama", added=("new",)), tiny.exchanges(3), taught_by(model("llama")))


PROBS = [[0.7, 0.2, 0.1], [0.0, 1.0, 0.0], [0.25, 0.25, 0.5]]
TEXTS = ["hot sun", "cold snow", "mild rain"]


def test_soft_labels_train_as_such(model):
    rows = [{"text": text, "label": probs} for text, probs in zip(TEXTS, PROBS, strict=True)]
    run, gradient = tiny.gradient(model("bert"), rows, *CALM)
    plain, tokenizer = contract.plain(contract.CASES["classify"], run)
    logits = torch.cat([plain(**contract.encoded(tokenizer, text)).logits for text in TEXTS])
    assert_gradient(run, gradient, plain, F.cross_entropy(logits, torch.tensor(PROBS)))


def test_soft_labels_by_name_in_cells_or_in_columns(model):
    named = [dict(zip("abc", probs, strict=True)) for probs in PROBS]
    pandas.DataFrame({"text": TEXTS, "label": map(json.dumps, named)}).to_csv("cells.csv")
    pandas.DataFrame(named).assign(text=TEXTS).to_csv("columns.csv", index=False)
    pandas.DataFrame({"text": TEXTS, "probs": PROBS}).to_csv("lists.csv")
    for file, *keys in (["cells.csv"], ["columns.csv"], ["lists.csv", "data.labels=[a, b, c]"]):
        ready = tiny.prepared(model("bert"), file, *keys)
        assert (ready.task.targets.kind, ready.task.targets.names) == ("single", ["a", "b", "c"])
        assert [e.soft_label.tolist() for e in tiny.examples(ready)] == contract.close_to(
            PROBS, 1e-6
        )
    rows = [{"text": "hot", "label": probs} for probs in [*PROBS, [0.5, 0.1, 0.1]]]
    with pytest.raises(tunewell.Refused, match=r"line 4: the label's probabilities add up to 0\.7"):
        tiny.prepared(model("bert"), rows, "data.label_type=single")
