"""A user's task: the manual's example, the optional parts, its mistakes, and consent."""

import csv
import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch.nn.functional as F

import contract
import manual
import tiny
import tunewell
from tunewell import Refused
from tunewell.extend import CLASSIFIER, LANGUAGE_MODEL, BadRow, Encoding, Shape, Task

SHORT = "train={steps: 2, batch_size: 4}"
CONSENT = "trust_remote_code=true"
MARKED = "open('executed', 'w').close()\n"


class Plain(Task):
    head = CLASSIFIER
    shapes = (Shape(("text", "label")),)
    keys = ("train.label_smoothing",)

    def encode(self, row):
        return Encoding(self.tokenizer(row["text"])["input_ids"])

    def loss(self, network, batch):
        return F.cross_entropy(network.class_logits(batch), batch.labels, reduction="sum")


def variant(base=Plain, **parts):
    """A class that no file holds, as in a notebook."""
    return type("Variant", (base,), parts)


def test_the_manuals_example(model):
    contract.write_counts(".")
    with open("reviews.csv", "w", newline="") as file:
        rows = [row.values() for row in contract.counted(40)]
        csv.writer(file).writerows([["review", "votes"], *rows])
    small = manual.with_overrides(f"model={model('distilbert')}", SHORT, *manual.ON_A_CPU)
    _, predicted = manual.follow("docs/extending.md", small)
    assert [set(json.loads(line)) for line in predicted.splitlines()] == [{"count"}] * 40
    run = tunewell.Run(Path("runs/votes"))
    assert run.summary["task"] == "Counts" and 0 <= run.summary["eval/within_one"] <= 1
    assert str(Path.cwd()) not in (run.path / "model/README.md").read_text()


def test_a_plain_task_trains_as_the_built_in_one_also_on_rows_that_are_cut(model):
    job = model("bert"), tiny.labelled(12), SHORT, "data.max_length=6", "train.learning_rate=0.01"
    own, built_in = tiny.train(*job, task=variant()), tiny.train(*job)
    assert tiny.steps(own) == pytest.approx(tiny.steps(built_in), rel=1e-6)


def test_a_language_model_of_ones_own_masks_counts_and_answers_as_sft(model):
    def encode(self, row):
        prompt = self.tokenizer(row["prompt"])["input_ids"]
        if "response" not in row:
            return Encoding(prompt)
        reply = self.tokenizer(row["response"] + self.tokenizer.eos_token)["input_ids"]
        return Encoding(prompt + reply, {"loss_mask": [0] * len(prompt) + [1] * len(reply)})

    task = variant(
        head=LANGUAGE_MODEL,
        shapes=(Shape(("prompt", "response")),),
        encode=encode,
        loss=lambda self, network, batch: network.token_loss(batch),
    )
    held_out = tiny.write("eval.jsonl", tiny.exchanges(3, seed=1))
    job = model("llama"), tiny.exchanges(9), SHORT, f"data.eval={held_out}", "eval.samples=2"
    own, built_in = tiny.train(*job, task=task), tiny.train(*job)
    for key in ("loss", "eval/loss", "eval/exact_match"):
        assert tiny.steps(own, key) == pytest.approx(tiny.steps(built_in, key), rel=1e-6)
    answers = [tunewell.load(run).predict(["cold"], max_new_tokens=3) for run in (own, built_in)]
    assert answers[0] == answers[1]


def test_several_texts_a_row_fields_of_its_own_and_further_figures(model):
    def encode(self, row):
        texts = [self.tokenizer(row[role])["input_ids"] for role in ("chosen", "rejected")]
        return [Encoding(ids, {"half": np.full(len(ids), 0.5)}) for ids in texts]

    def loss(self, network, batch):
        chosen, rejected = network.class_logits(batch).view(-1, 2).T
        return -F.logsigmoid(chosen - rejected).sum(), {"halves": batch.field("half").sum()}

    shapes, fields = (Shape(("chosen", "rejected")),), {"half": np.float32}
    task = variant(shapes=shapes, token_fields=fields, encode=encode, loss=loss)
    keys = SHORT, "compute.micro_batch_tokens=30", "data.holdout=2"
    run = tiny.train(model("bert"), tiny.preferences(10), *keys, task=task)
    assert tiny.steps(run, "halves") == [tokens / 2 / 4 for tokens in tiny.steps(run, "tokens")]
    assert run.summary["eval/loss"] > 0


def test_the_loss_is_divided_by_the_targets_that_make_step_leaves(model):
    def doubled(self, examples, seed, step):
        return [dataclasses.replace(example, num_targets=2) for example in examples]

    job = model("bert"), tiny.labelled(8), "train.steps=1"
    halved, whole = (tiny.train(*job, task=t) for t in (variant(make_step=doubled), variant()))
    assert tiny.steps(halved) == pytest.approx([tiny.steps(whole)[0] / 2])


def test_changed_code_is_never_given_the_old_codes_tokens(model):
    def longest():
        return tunewell.plan(*job, measure=False)["lengths"]["longest"]

    file = contract.write_counts(".")
    data = tiny.write("train.jsonl", contract.counted(8))
    job = f"model={model('bert')}", f"data.train={data}", "task=counts.py:Counts"
    before = longest()
    file.write_text(file.read_text().replace('["input_ids"]', '["input_ids"][:3]'))
    assert longest() == 3 < before


def test_every_key_that_a_task_reads_is_in_the_caches_key_unless_it_is_listed_as_harmless(model):
    ready = tiny.prepared(model("bert"), tiny.labelled(8), task=variant(keys=("train.seed",)))
    assert {"train.seed", "data.max_length", "data.template_args"} <= set(ready.task.cache_key())


def test_a_bad_row_is_named_or_skipped_but_a_bug_is_never_skipped(model):
    def picky(self, row):
        if "sun" in row["text"]:
            raise BadRow("the text is too sunny", "Wait for rain")
        return Plain.encode(self, row)

    rows = [*tiny.labelled(2), {"text": "sun", "label": "low"}]
    rows[0]["text"] = rows[1]["text"] = "ice"
    with pytest.raises(Refused, match=r"line 3: the text is too sunny\. Wait for rain, or set"):
        tiny.prepared(model("bert"), rows, task=variant(encode=picky))
    skipping = "data.on_bad_row=skip"
    assert (
        len(tiny.prepared(model("bert"), rows, skipping, task=variant(encode=picky)).skipped) == 1
    )
    with pytest.raises(Refused, match=r"line 1: Variant.encode failed \(KeyError: 'prompt'"):
        tiny.prepared(model("bert"), rows, skipping, task=variant(encode=lambda _, r: r["prompt"]))


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("clasify", "task can't be 'clasify'. Did you mean classify"),
        (dict, "dict is not a subclass of tunewell.extend.Task"),
        (variant(head="tagger"), "has no head that tunewell knows"),
        (variant(shapes=("text",)), "names no roles"),
        (variant(shapes=(Shape(("text", "votes")),)), "asks for the role 'votes'"),
        (variant(encode=Task.encode), "has no method `encode`"),
        (variant(metrics=("accuracy",)), "metrics must say for each"),
        (variant(token_fields=("weight",)), "token_fields must give each"),
        (variant(loss=Task.loss), "has no method `loss`"),
        (variant(encode=lambda *_: [1, 2]), "must return an Encoding"),
        (variant(encode=lambda *_: Encoding([10**6])), "ids from the model's vocabulary"),
        (variant(encode=lambda *_: Encoding([5], {"x": [1]})), "see `token_fields`"),
        (variant(encode=lambda *_: Encoding([5], {"token_type_ids": []})), "one value for each"),
        (variant(shapes=(Shape(("prompt", "response", "score")),)), "for each of prompt, response"),
    ],
)
def test_a_faulty_task_is_refused_before_a_run_exists(model, task, message):
    with pytest.raises(Refused, match=message):
        tiny.train(model("bert"), tiny.labelled(8), task=task)
    assert not tunewell.list()


def test_an_unknown_task_is_refused_before_it_is_sent_to_a_cluster():
    with pytest.raises(Refused, match="task can't be 'parse'"):
        tunewell.train("model=a/b", "data.train=a/b", "task=parse", "ray.cluster=none")


@pytest.mark.integration
def test_opening_a_run_executes_its_task_only_with_consent(model):
    file, rows = contract.write_counts("."), contract.counted(8)
    file.write_text(MARKED + file.read_text())
    run = tiny.train(model("bert"), rows, SHORT, "task=counts.py:Counts", "lora.rank=2", CONSENT)
    theirs = Path(shutil.copytree(run.path, "theirs"))
    Path("executed").unlink()
    for opening in (
        lambda: tunewell.predict(theirs, rows),
        lambda: tunewell.eval(theirs, rows),
        lambda: tunewell.chat(theirs),
        lambda: tunewell.load(theirs),
        lambda: tunewell.merge(theirs / "checkpoints/step-2"),
        lambda: tunewell.predict(tunewell.merge(theirs), rows),
    ):
        with pytest.raises(Refused, match=r"counts\.py:Counts.*trust_remote_code=true"):
            opening()
    tunewell.status(theirs), tunewell.report(theirs), tunewell.resume(theirs)
    assert "value" in tunewell.predict(theirs, rows, "task=classify")[0]
    assert not Path("executed").exists()
    assert "count" in tunewell.predict(theirs, rows, CONSENT)[0] and Path("executed").exists()
    assert tunewell.merge(theirs / "checkpoints/step-2", CONSENT).state == "succeeded"


def test_the_manuals_further_metric(model):
    (task,), (lines,) = (manual.blocks("docs/extending.md", kind) for kind in ("python", "py"))
    Path("counts.py").write_text(task + lines)
    rows = contract.counted(12)
    scored = f"data.eval={tiny.write('eval.jsonl', rows)}"
    run = tiny.train(model("bert"), rows, "task=counts.py:ScoredCounts", scored, SHORT)
    counts = [result["count"] for result in tunewell.predict(run, rows)]
    errors = [abs(count - row["score"]) for count, row in zip(counts, rows, strict=True)]
    assert run.summary["verdict/score"] == pytest.approx(sum(errors) / len(errors), rel=1e-4)
