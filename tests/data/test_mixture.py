"""Several sources of different shapes, and long documents."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import interruptions
import tiny
import tunewell
from tunewell import Refused
from tunewell.cli import views
from tunewell.data.mixture import Mixture
from tunewell.job import loading
from tunewell.rendering import loss_masks

ON_A_CPU = ("compute.device=cpu", "compute.precision=fp32")


@pytest.fixture
def sources():
    def turns(row):
        return [
            {"from": "human", "value": row["prompt"]},
            {"from": "gpt", "value": row["completion"]},
        ]

    chats = [{"conversations": turns(row)} for row in tiny.exchanges(20, seed=1)]
    Path("chats.json").write_text(json.dumps(chats))
    tiny.write("qa.jsonl", [{"q": r["prompt"], "a": r["completion"]} for r in tiny.exchanges(60)])
    Path("notes.txt").write_text("\n".join(row["text"] for row in tiny.labelled(20)))
    return [
        {"path": "notes.txt", "weight": 1},
        {"path": "chats.json", "weight": 6},
        {"path": "qa.jsonl", "weight": 1, "limit": 40, "columns": {"prompt": "q", "response": "a"}},
    ]


def test_plan_shows_each_sources_share_and_an_example(model, sources):
    facts = tunewell.plan(
        model=model("llama"), data={"train": sources, "holdout": 0}, measure=False
    )
    shown = [(s["name"], s["rows"], s["share"], s["example"]["file"]) for s in facts["sources"]]
    assert shown == [
        ("notes", 20, 0.125, "notes.txt"), ("chats", 20, 0.75, "chats.json"), ("qa", 40, 0.125, "qa.jsonl")
    ]  # fmt: skip
    assert views.plan(facts).count("The model sees") == 3
    assert "only 75% of qa.jsonl is trained on" in facts["warnings"][0]


def test_a_list_of_files_of_different_shapes_is_concatenated(model, sources):
    files = ["chats.json", tiny.write("plain.jsonl", tiny.exchanges(10))]
    facts = tunewell.plan(model=model("llama"), data={"train": files, "holdout": 0}, measure=False)
    assert [s["share"] for s in facts["sources"]] == pytest.approx([2 / 3, 1 / 3])


def test_a_mixture_reports_each_loss_resumes_and_predicts(model, sources):
    keys = {"model": model("llama"), "data": {"train": sources, "holdout": 8}}
    job = (*ON_A_CPU, "train={steps: 6, batch_size: 8}", "eval.every=3", "save.every=2")
    whole = tunewell.train(*job, **keys)
    losses = {name: whole.summary[f"eval/loss/{name}"] for name in ("notes", "chats", "qa")}
    assert min(losses.values()) < whole.summary["eval/loss"] < max(losses.values())

    with pytest.raises(tunewell.Interrupted):
        tunewell.train(*job, "name=cut", train={"callbacks": [interruptions.stop_after(3)]}, **keys)
    resumed = tunewell.resume("cut", "train.callbacks=null")
    assert tiny.steps(resumed) == tiny.steps(whole)
    assert tiny.steps(tunewell.train(whole.path / "job.yaml", "name=again")) == tiny.steps(whole)
    asked = [[{"q": "hot"}], [{"conversations": [{"from": "human", "value": "hot"}]}], ["hot"]]
    first, *others = (tunewell.predict(whole, rows, max_new_tokens=3) for rows in asked)
    assert others == [first, first]


def test_a_sources_loss_is_that_of_its_rows_alone(model):
    files = [tiny.write(f"{name}.jsonl", tiny.labelled(6, seed)) for seed, name in enumerate("ab")]
    mixed = [{"path": file} for file in files]
    run = tiny.train(model("bert"), tiny.labelled(6), "train.steps=1", data={"eval": mixed})
    for file in files:
        alone = tunewell.eval(run, file, *ON_A_CPU)["loss"]
        assert run.summary[f"eval/loss/{Path(file).stem}"] == pytest.approx(alone, rel=1e-5)


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 9)), min_size=2, max_size=4))
def test_any_stretch_has_the_shares_and_no_row_repeats_before_all_are_used(shapes):
    sizes, weights = zip(*shapes, strict=True)
    sources = np.repeat(np.arange(len(sizes)), sizes)
    epochs = [Mixture(sources, list(weights)).order(7, epoch) for epoch in range(3)]
    assert np.array_equal(epochs[2], Mixture(sources, list(weights)).order(7, 2))
    for index, (size, weight) in enumerate(shapes):
        taken = np.cumsum(sources[epochs[0]] == index)
        expected = np.arange(1, len(taken) + 1) * weight / sum(weights)
        assert np.abs(taken - expected).max() <= len(sizes)
        own = np.concatenate(epochs)[sources[np.concatenate(epochs)] == index]
        assert all(
            len(set(own[at : at + size])) == len(own[at : at + size])
            for at in range(0, len(own), size)
        )


def test_overrides_reach_one_source_or_all(sources):
    job = loading.load(
        None,
        {"model": "a/b", "data": {"train": sources}},
        "data.train.2.weight=3",
        "data.train.limit=5",
    )
    assert [(source.weight, source.limit) for source in job.data.train] == [(1, 5), (3, 5), (1, 5)]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("data.train.2.weight=null", r"data\.train\.2 has no weight"),
        ("data.train.2.wieght=1", r"data\.train\.2\.wieght is not a job key\. Did you mean data\.train\.weight"),
        ("data.train.4.weight=1", "count from 1 to 3"),
        ("data.train.3.columns=null", r"'data\.train\.3\.columns=\{prompt: q, response: a\}'"),
        ("data.train.3.columns={prompt: null, response: null, text: q, label: a}", "those of classify"),
    ],
)  # fmt: skip
def test_a_faulty_mixture_is_refused(model, sources, key, message):
    Path("job.yaml").write_text(json.dumps({"model": model("llama"), "data": {"train": sources}}))
    with pytest.raises(Refused, match=message):
        tunewell.plan("job.yaml", key, measure=False)


DOCUMENT = " ".join(row["text"] for row in tiny.labelled(40))


@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize("piece", [loss_masks.PIECE, 50])
def test_a_split_document_learns_each_token_once(model, monkeypatch, bos, piece):
    monkeypatch.setattr(loss_masks, "PIECE", piece)
    text = f"{DOCUMENT} {piece}"
    ready = tiny.prepared(model("llama", bos=bos), [{"text": text}], "data.max_length=32")
    examples, ids = tiny.examples(ready), ready.spec.tokenizer(f"{text}</s>")["input_ids"]
    assert [token for e in examples for token in e.tokens[e.fields["loss_mask"] == 1]] == ids[1:]
    assert max(map(len, examples)) == 32 and (not bos or {e.tokens[0] for e in examples} == {2})
    assert (ready.job.data.on_too_long, ready.facts["truncated"]) == ("split", 0)


def test_a_split_documents_loss_is_plain_transformers(model):
    keys = "data.max_length=32", "train={steps: 1, batch_size: 99}"
    run = tiny.train(model("llama"), [{"text": DOCUMENT}], *keys)
    plain = transformers.AutoModelForCausalLM.from_pretrained(model("llama"))
    ids = torch.tensor([tiny.tokenizer()(f"{DOCUMENT}</s>")["input_ids"]])
    windows = [ids[:, start : start + 32] for start in range(0, ids.shape[1] - 1, 31)]
    total = sum(plain(w, labels=w).loss.item() * (w.shape[1] - 1) for w in windows)
    assert tiny.steps(run) == pytest.approx([total / (ids.shape[1] - 1)], rel=1e-5)


@pytest.mark.parametrize("key", ["version=1", "data.on_too_long=truncate"])
def test_cutting_reports_the_share_of_tokens_lost(model, key):
    facts = tiny.prepared(model("llama"), [{"text": DOCUMENT}], "data.max_length=32", key).facts
    share = 1 - 32 / len(tiny.tokenizer()(f"{DOCUMENT}</s>")["input_ids"])
    assert facts["lost_share"] == pytest.approx(share)
    assert f"1 row cut to 32 tokens, which loses {share:.0%} of all tokens" in facts["warnings"][0]


@pytest.mark.parametrize("pair", [{}, {"text_pair": "hot sun"}])
def test_a_classifiers_lost_tokens_are_counted(model, pair):
    rows = [{"text": DOCUMENT, "label": label} | pair for label in "ab"]
    facts = tiny.prepared(model("bert"), rows, "data.max_length=32").facts
    whole = tiny.tokenizer(encoder=True)(DOCUMENT, *pair.values())["input_ids"]
    assert facts["lost_tokens"] == 2 * (len(whole) - 32)
    with pytest.raises(Refused, match="divides plain documents"):
        tiny.prepared(model("bert"), rows, "data.on_too_long=split")


@pytest.mark.parametrize(
    ("source", "keys", "rows"),
    [("docs", [], 3), ("docs/*.md", [], 2), ("docs/*.md", ["version=1"], 4),
     ("docs", ["data.train.each=line"], 6), ("docs/a.md", ["data.train.each=file"], 1)],
)  # fmt: skip
def test_a_file_can_be_one_document(model, source, keys, rows):
    Path("docs/more").mkdir(parents=True)
    for name in ("a.md", "b.md", "more/c.txt"):
        Path("docs", name).write_bytes(f"# {name}\r\n\r\nhot sun\r\n".encode())
    ready = tiny.prepared(model("llama"), source, *keys)
    assert ready.facts["rows"]["train"] == rows
    assert (
        rows > 3
        or ready.task.tokenizer.decode(tiny.examples(ready)[0].tokens) == "# a.md\n\nhot sun</s>"
    )


def test_a_documents_parts_stay_on_one_side_unless_it_is_the_only_one(model):
    keys = "data.max_length=32", "data.holdout=10%"
    rows = [{"text": f"{number} {DOCUMENT[number * 9 :]}"} for number in range(20)]
    splits = tiny.prepared(model("llama"), rows, *keys).splits
    train, held_out = (set(splits[name].column("numbers")) for name in ("train", "eval"))
    assert held_out and not train & held_out
    assert len(tiny.prepared(model("llama"), rows[:1], *keys).splits["eval"]) > 0
