"""Every line that a refusal suggests is accepted when it is pasted."""

import csv
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
import tunewell
from tunewell import Refused
from tunewell.job import loading
from tunewell.prepare.inputs import open_inputs

CELLS = {
    "prose": lambda n: f"the day {n} was very cold, and then more",
    "class": lambda n: ["Low", "High"][n % 2],
    "same": lambda n: "always",
    "flag": lambda n: n // 2 % 2,
    "number": lambda n: n / 7,
    "turns": lambda n: [
        {"role": "user", "content": "q"},
        {"role": "assistant", "content": f"a{n}"},
    ],
    "object": lambda n: {"a": n},
}
NAMES = [
    "text",
    "label",
    "prompt",
    "Team's name",
    "a: b",
    "null",
    "chosen",
    "score",
    "query",
    "x.y",
]


def suggestions(refusal):
    return [shlex.split(line) for line in re.findall(r"(?m)^  for .*?: (.*)", str(refusal))]


@given(
    st.dictionaries(st.sampled_from(NAMES), st.sampled_from(list(CELLS)), min_size=1, max_size=4),
    st.sampled_from([[], ["task=sft"], ["task=classify"], ["task=embed"], ["task=dpo"]]),
)
def test_a_suggested_line_prepares_the_data(model, kinds, task):
    tiny.write(
        "a.jsonl", [{name: CELLS[kind](n) for name, kind in kinds.items()} for n in range(12)]
    )
    try:
        open_inputs(loading.load(None, f"model={model('llama')}", "data.train=a.jsonl", *task))
    except Refused as refusal:
        for words in suggestions(refusal):
            assert tiny.prepared(model("llama"), "a.jsonl", *task, *words).facts["rows"]["train"]


def refusal_of(model, source, *keys):
    with pytest.raises(Refused) as refusal:
        tiny.prepared(model("llama"), source, *keys)
    return refusal.value


def test_each_likely_label_is_offered(model):
    with open("a.csv", "w", newline="") as file:
        rows = [[CELLS["prose"](n), "LH"[n % 2], "abc"[n % 3]] for n in range(30)]
        csv.writer(file).writerows([["Ticket", "Priority", "Team"], *rows])
    offered = [words[-1] for words in suggestions(refusal_of(model, "a.csv"))]
    assert offered[:2] == [
        f"data.columns={{text: ticket, label: {n}}}" for n in ("priority", "team")
    ]


def test_a_lone_prompt_column_is_told_what_it_lacks(model):
    refusal = refusal_of(model, [{"prompt": "hot"}, {"prompt": "ice"}])
    assert "only the column 'prompt', and so no label or answer" in str(refusal)
    assert suggestions(refusal) == [["data.columns={text: prompt}"]]


def test_a_misspelt_column_is_named(model):
    rows = [{"text": row["text"], "lable": row["label"]} for row in tiny.labelled(6)]
    assert "Is 'lable' meant as label?" in str(refusal_of(model, rows))


@pytest.mark.parametrize("indent", [None, 2])
def test_rows_may_follow_other_keys(model, indent):
    content = {"version": 1, "about": {"by": "us"}, "data": tiny.labelled(6), "end": [1]}
    Path("a.json").write_text(json.dumps(content, indent=indent))
    assert tiny.prepared(model("bert"), "a.json").facts["rows"]["train"] == 6


def test_only_what_was_guessed_is_called_so(model, capsys):
    tiny.prepared(model("bert"), tiny.labelled(6), "task=classify", "data.columns.text=text")
    assert capsys.readouterr().err == "Guessed data.columns={label: label}\n"
    tiny.prepared(model("bert"), tiny.labelled(6), "data.columns={text: text, label: label}")
    assert capsys.readouterr().err == "Guessed task=classify\n"


def test_a_job_file_may_have_dotted_keys_and_stand_anywhere(model):
    tiny.write("a.jsonl", tiny.labelled(6))
    Path("job.yaml").write_text(
        "data.train: a.jsonl\ndata.train.limit: 5\ndata: {columns.text: text}\ntrain.steps: 7\n"
        "train: {class_weights: {a.b: 2}}"
    )
    facts = tunewell.plan(
        f"model={model('bert')}", "job.yaml", "train.class_weights=null", measure=False
    )
    assert (facts["rows"]["train"], facts["steps"]) == (5, 7)
    assert loading.load(Path("job.yaml"), "model=a/b").train.class_weights == {"a.b": 2}
    Path("job.yaml").write_text("train.steps: 7\ntrain: {steps: 8}")
    with pytest.raises(Refused, match=r"train\.steps is set twice"):
        tunewell.plan("job.yaml")


@pytest.mark.parametrize(
    "key", ["data.template=chatml", "data.train.sheet=1", "track.experiment=a", "revision=v2"]
)
def test_a_key_that_training_would_ignore_is_refused(model, key):
    job = f"model={model('bert')}", f"data.train={tiny.write('a.jsonl', tiny.labelled(6))}", key
    with pytest.raises(Refused, match=f"{key.partition('=')[0]} would have no effect"):
        tunewell.plan(*job, measure=False)
    assert tunewell.plan(*job, "version=1", measure=False)["steps"]


def test_a_name_means_the_run_in_every_command_and_a_path_the_folder(model):
    run = tiny.train(model("bert"), tiny.labelled(6), "lora.rank=2", "train.steps=1", "name=twin")
    shutil.copytree(model("bert", head=["x", "y"]), "twin")
    assert tunewell.status("twin")["path"] == str(run.path)
    assert tunewell.doctor("twin")["state"] == "succeeded"
    assert tunewell.merge("twin").summary["merge/source"] == str(run.path)
    assert tunewell.predict("twin", ["hot"])[0]["label"] in tiny.TOPICS
    assert tunewell.predict("./twin", ["hot"])[0]["label"] in ("x", "y")
    with pytest.raises(Refused, match="is not a run's folder"):
        tunewell.status("./twin")


def test_no_message_counts_one_in_the_plural(model, capsys):
    other = tiny.write("eval.jsonl", tiny.labelled(1))
    run = tiny.train(model("bert"), tiny.labelled(2), "train.steps=1", f"data.eval={other}")
    said = capsys.readouterr().err + (run.path / "model/README.md").read_text()
    assert "1 eval row, 1 step;" in said and not re.search(r"\b1 (\w+ )?(row|step)s\b", said)
