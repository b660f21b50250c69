"""A score comes from rows that neither the run nor any of its ancestors trained on."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import accuracy_score

import stored
import tiny
import tunewell
from tunewell.data import originals
from tunewell.data.identities import hashes_of
from tunewell.errors import Refused
from tunewell.job import loading
from tunewell.models.loading.source import locate
from tunewell.prepare import lineage
from tunewell.prepare.examples import lineage_of, prepare
from tunewell.prepare.inputs import open_inputs

HONEST = "eval.repeats=null"  # the default, which `tiny` overrides
HOLDOUT = (HONEST, "data.holdout=null")


def numbered(count, start=0):
    """Rows with distinct texts and random labels."""
    rng = random.Random(start)
    return [
        {"text": f"{tiny.sentence(rng, most=3)} {number}", "label": rng.choice(["a", "b"])}
        for number in range(start, start + count)
    ]


def texts(ready, split):
    examples = ready.splits[split]
    return {originals.cells_of(examples, n)["text"][0] for n in range(len(examples))}


def as_resumed(run):
    setup = json.loads((run.path / "setup.json").read_text())
    return prepare(open_inputs(loading.load(run.path / "job.yaml")), setup["fingerprints"])


def turns(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


def test_repeats_are_left_out_and_the_score_on_all_rows_has_its_own_key(model):
    rows, fresh = numbered(40), numbered(12, 100)
    test = [{"text": f" {row['text']}\n", "label": "a"} for row in rows[:18]] + fresh
    keys = f"data.test={tiny.write('test.jsonl', test)}", "train.steps=2"
    run = tiny.train(model("bert"), rows, HONEST, *keys)
    predicted = [row["label"] for row in tunewell.predict(run, test)]
    true, summary = [row["label"] for row in test], run.summary
    assert summary["test/accuracy"] == pytest.approx(accuracy_score(true[18:], predicted[18:]))
    assert summary["with_repeats/test/accuracy"] == pytest.approx(accuracy_score(true, predicted))
    assert summary["test/loss"] == pytest.approx(tunewell.eval(run, fresh)["loss"], rel=1e-5)
    counts = "rows/test", "verdict/rows", "rows/test_repeated", "verdict/repeats_left_out"
    assert [summary[key] for key in counts] == [12, 12, 18, 18]
    assert any("That leaves out 18 rows" in line for line in tunewell.logs(run))

    scores = tunewell.eval(run, "test.jsonl")
    assert (scores["rows"], scores["trained_on"]) == (30, 18)
    assert scores["loss"] == pytest.approx(summary["with_repeats/test/loss"], rel=1e-5)
    assert "trained_on" not in tunewell.eval(shutil.copytree(run.path / "model", "copy"), fresh)


def test_a_run_whose_every_row_repeats_finishes_without_a_held_out_score(model):
    keys = "data.eval=train.jsonl", "eval={patience: 1, calibrate: true}", "train.steps=2"
    run = tiny.train(model("bert"), numbered(12), *keys, HONEST)
    assert not [key for key in run.summary if key.startswith(("eval/", "verdict/", "temperature"))]
    assert run.summary["with_repeats/eval/loss"] > 0 and not tiny.steps(run, "eval/loss")
    assert "eval/" not in (run.path / "model/README.md").read_text()
    assert "there is no eval score" in tunewell.report(run).read_text()
    assert "eval" not in as_resumed(run).splits


def test_repeats_that_are_kept_are_named_in_the_verdict_and_win_no_comparison(model):
    rows = numbered(12)
    keys = f"data.eval={tiny.write('eval.jsonl', rows[:5] + numbered(6, 50))}", "train.steps=1"
    first = tiny.train(model("bert"), rows, *keys, "eval.repeats=keep")
    assert any("no held-out score: the eval data has 5 rows" in x for x in tunewell.logs(first))
    second = tiny.train(model("bert"), tiny.write("other.jsonl", numbered(2, 50) + rows[8:]), *keys)
    unseen = [tunewell.eval(run, numbered(6, 50)[2:])["loss"] for run in (first, second)]
    for data in ((), ("eval.jsonl",)):
        result = tunewell.compare(first, second, *data, "eval.metric=loss")
        assert (result["rows"], result["trained_on"]) == (4, 7)
        assert result["scores"] == pytest.approx(unseen, rel=1e-4)
    result = tunewell.compare(first, second, "train.jsonl")
    assert result["winner"] is None and "has trained on 12" in result["conclusion"][2]


def test_a_preference_run_scores_both_sets_of_rows_against_its_reference(model):
    rows = [row | {"prompt": f"day {n}"} for n, row in enumerate(tiny.preferences(12))]
    keys = f"data.eval={tiny.write('eval.jsonl', rows[5:])}", "train={steps: 2, warmup: 0}"
    run = tiny.train(model("llama"), rows[:8], HONEST, *keys, "train.learning_rate=1e-2")
    for key, own in (("eval/loss", rows[8:]), ("with_repeats/eval/loss", rows[5:])):
        assert run.summary[key] == pytest.approx(tunewell.eval(run, own)["loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("trained", "scored", "is_repeat"),
    [
        ({"text": "caf\u00e9  au lait", "label": "a"}, {"text": "cafe\u0301 au\nlait "}, True),
        ({"text": "a b", "text_pair": "c"}, {"text": "a", "text_pair": "b c"}, False),
        ({"text": "a", "text_pair": "b"}, {"text": "b", "text_pair": "a"}, False),
        ({"tokens": ["in", "Oslo"], "tags": ["O", "B-X"]}, {"text": "in Oslo", "spans": []}, True),
        ({"prompt": "q", "response": "a"}, {"messages": turns("q", "b")}, True),
        ({"prompt": "q", "response": "a"}, {"prompt": "q", "chosen": "b", "rejected": "c"}, True),
        ({"prompt": "q", "response": "a"}, {"prompt": "q"}, True),
        ({"prompt": "q", "response": "a"}, {"prompt": "r", "response": "a"}, False),
        ({"prompt": "q", "context": "c"}, {"prompt": "q", "context": "d"}, False),
        ({"prompt": "q", "system": "c"}, {"prompt": "q", "system": "d"}, False),
        ({"messages": turns("q", "a", "r", "b")}, {"messages": turns("q", "a")}, True),
        ({"messages": turns("q", "a", "r", "b")}, {"messages": turns("q", "a", "s", "b")}, False),
        ({"anchor": "q", "positive": "p"}, {"anchor": "q", "positive": "other"}, True),
        ({"anchor": "q", "positive": "p"}, {"anchor": "r", "positive": "p"}, False),
        ({"anchor": "a", "positive": "b", "score": 1}, {"anchor": "b", "positive": "a", "score": 2}, True),
        ({"anchor": "a", "positive": "b", "score": 1}, {"anchor": "a", "positive": "c", "score": 1}, False),
    ],
)  # fmt: skip
def test_a_repeat_has_the_same_input_whatever_its_answer(trained, scored, is_repeat):
    taught, own = (hashes_of({k: [v] for k, v in row.items()}) for row in (trained, scored))
    assert (own[0] in taught) == is_repeat


def test_the_start_of_a_trained_conversation_is_not_held_out(model):
    rows = [
        {"messages": turns(f"day {n}", "cold", "and then", "snow")[:length]}
        for n in range(30)
        for length in (2, 4)
    ]
    ready = tiny.prepared(model("llama"), rows, HONEST, "data.holdout=20", "data.template=chatml")
    held, train = (set(ready.splits[split].column("rows").tolist()) for split in ("eval", "train"))
    assert held and held | train == set(range(60)) and ready.facts["overlap"] == {"eval": 0}
    assert all(row + 1 in held for row in held if row % 2 == 0)
    resumed = prepare(open_inputs(ready.job), ready.fingerprints)
    assert resumed.splits["eval"].ids.tolist() == ready.splits["eval"].ids.tolist()


def test_token_ids_are_told_apart(model):
    rows = [{"input_ids": [5, 6 + n, 7]} for n in range(9)]
    keys = HONEST, f"data.eval={tiny.write('eval.jsonl', rows[4:])}"
    assert tiny.prepared(model("llama"), rows[:6], *keys).facts["overlap"] == {"eval": 2}


def test_images_are_known_by_their_content_and_not_by_their_names(image_model):
    from PIL import Image

    for name, shade in {"a": 0, "b": 90, "copy": 90, "new": 200}.items():
        Image.new("RGB", (8, 8), (shade, 0, 0)).save(f"{name}.png")
    rows = [
        {"image": f"{name}.png", "label": label}
        for name, label in zip(("a", "b", "copy", "new"), "xyxy", strict=True)
    ]
    keys = HONEST, f"data.eval={tiny.write('eval.jsonl', rows[2:])}"
    assert tiny.prepared(image_model("vit"), rows[:2], *keys).splits["eval"].ids.tolist() == [1]


def test_a_descendant_holds_out_nothing_that_an_ancestor_trained_on(model):
    rows = numbered(60)
    first = tiny.train(model("bert"), rows, *HOLDOUT, "train.steps=1", "lora={}")
    unseen = texts(as_resumed(first), "eval")
    assert not list((first.path / "model").glob(lineage.FILE))
    merged = tunewell.merge(first.path / "checkpoints/step-1", name="merged")

    renamed = [{"sentence": row["text"], "category": row["label"]} for row in rows[::-1]]
    file, keys = tiny.write("renamed.jsonl", renamed), (*HOLDOUT, "train.seed=5")
    for start in (first.path, first.path / "model", merged.path):
        assert texts(tiny.prepared(str(start), file, *keys), "eval") == unseen
    student = tiny.prepared(model("roberta"), file, *keys, f"distill.teacher={first.path}")
    assert texts(student, "eval") == unseen

    shutil.rmtree(first.path)
    new = numbered(40, 100)
    more = tiny.write("more.jsonl", rows + new)
    second = tiny.train(
        merged.path / "model", more, *keys, "train.steps=1", "data.test=train.jsonl"
    )
    held = texts(as_resumed(second), "eval")
    assert len(held) == 10 and unseen < held <= unseen | {row["text"] for row in new}
    assert second.summary["rows/test"] == len(unseen)

    (merged.path / "status.json").unlink()  # Only its model is left.
    (merged.path / lineage.FILE).unlink()
    assert texts(as_resumed(second), "eval") == held
    third = tiny.prepared(str(second.path), file, *keys)
    assert texts(third, "eval") == unseen


def test_nothing_is_held_out_if_an_ancestor_trained_on_every_row(model):
    first = tiny.train(model("bert"), numbered(30), "train.steps=1")
    assert "eval" not in tiny.prepared(str(first.path), "train.jsonl", *HOLDOUT).splits
    more = tiny.write("more.jsonl", numbered(30) + numbered(10, 100))
    assert len(tiny.prepared(str(first.path), more, *HOLDOUT).splits["eval"]) == 2


@pytest.mark.parametrize("task", ["classify", "sft", "embed", "grpo", "distill"])
def test_a_stored_runs_rows_are_worked_out_from_its_job_until_its_data_changes(task):
    run = stored.unpack(stored.JOB_2, task) / "finished"
    for file in run.rglob("*.py"):
        file.write_text("raise SystemExit('An ancestor must not run its code.')")
    found = lineage_of([locate(str(run))])
    rows = json.loads((run / "setup.json").read_text())["data"]["rows"]
    assert not found.unknown and 0 < len(found.trained) <= rows["train"] + rows["eval"]
    data = Path(loading.load(run / "job.yaml").data.train.path[0])
    data.write_text("".join(data.read_text().splitlines(keepends=True)[1:]))
    assert lineage_of([locate(str(run))]).unknown == ("finished",)


def test_the_verdict_says_when_an_ancestors_rows_are_unknown():
    runs = stored.unpack(stored.JOB_2, "classify")
    moved = shutil.move(runs / "train.jsonl", "moved.jsonl")
    run = tiny.train(runs / "finished", moved, *HOLDOUT, "train.steps=1")
    assert "It is unknown which rows the run 'finished'" in run.summary["verdict/findings"][0]


def test_a_run_that_began_by_scoring_repeats_goes_on_with_the_same_rows(model):
    rows = numbered(12)
    keys = f"data.eval={tiny.write('eval.jsonl', rows[:5] + numbered(6, 50))}", HONEST
    ready = tiny.prepared(model("bert"), rows, *keys, "data.test=eval.jsonl")
    without_division = {key: ready.fingerprints[key] for key in ("data.train", "data.eval")}
    resumed = prepare(open_inputs(ready.job), without_division)
    assert (len(ready.splits["eval"]), len(resumed.splits["eval"])) == (6, 11)
    assert len(resumed.splits["test"]) == 6  # which nothing has scored yet
    assert np.flatnonzero(resumed.division.scored_repeats("eval")).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("kind", "row", "columns", "task"),
    [
        ("bert", {"score": 2}, "{text: a, score: score}", "classify"),
        ("bert", {"score": 1}, "{anchor: a, positive: b, score: score}", "embed"),
        ("llama", {"label": True}, "{prompt: a, response: b, label: label}", "kto"),
    ],
)
def test_rows_that_teach_nothing_are_refused_only_for_a_new_run(model, kind, row, columns, task):
    file = tiny.write("train.jsonl", [row | {"a": w, "b": f" {w} day"} for w in tiny.WORDS])
    keys = f"model={model(kind)}", f"data.train={file}", f"data.columns={columns}", f"task={task}"
    job = loading.load(None, *keys)
    with pytest.raises(Refused, match="Every training"):
        prepare(open_inputs(job))
    inputs = open_inputs(job)
    resumed = prepare(inputs, {"data.train": inputs.sources["train"][0].rows.fingerprint})
    assert resumed.task.roles == job.data.columns.roles()


@pytest.mark.integration
def test_generation_metrics_count_the_rows_that_were_answered(model):
    rows = [{"prompt": f"day {n}", "completion": " snow"} for n in range(14)]
    keys = f"data.eval={tiny.write('eval.jsonl', rows[4:])}", "eval={samples: 3, metric: chrf}"
    run = tiny.train(model("llama"), rows[:4], *keys, "train.steps=1")
    assert [run.summary[k] for k in ("rows/eval", "rows/eval_answered", "verdict/rows")] == [
        10,
        3,
        3,
    ]
    assert "| rows/eval_answered | 3 |" in (run.path / "model/README.md").read_text()
    scores = tunewell.eval(run, "eval.jsonl")
    assert [scores[key] for key in ("rows", "answered", "loss_rows")] == [3, 3, 10]
