"""A job without a model gets the default for its task, its language and its hardware."""

import re
from pathlib import Path

import pytest

import manual
import pictures
import tiny
import tunewell
from tunewell.errors import Refused
from tunewell.hardware import devices
from tunewell.job import loading
from tunewell.models.loading import download, source
from tunewell.prepare import default_model
from tunewell.prepare.inputs import open_inputs
from tunewell.tasks import default_models as table

GERMAN = "Alle Menschen sind frei und gleich an Würde und Rechten geboren."
ENGLISH = "All human beings are born free and equal in dignity and rights."


@pytest.fixture
def hub(model, monkeypatch):
    """Every Hub id leads to a tiny BERT, and this machine has only a CPU."""
    monkeypatch.setattr(source, "download", lambda *_: Path(model("bert")))
    monkeypatch.setattr(default_model, "_device_here", lambda job: "cpu")


def chosen(rows, *overrides, on=None):
    job = loading.load(None, f"data.train={tiny.write('train.jsonl', rows)}", *overrides)
    return open_inputs(job, on).job.model


def in_german(count):
    return [{"text": GERMAN, "label": "ab"[index % 2]} for index in range(count)]


def in_english(count):
    return [row | {"text": ENGLISH} for row in in_german(count)]


def with_categories(count):
    return [{"instruction": ENGLISH, "response": "Yes.", "category": "ab"[n % 2]} for n in range(count)]  # fmt: skip


def with_bare_answers(count):
    return [{"question": "Who is?", "context": ENGLISH, "answer": word} for word in ENGLISH.split()[:count]]  # fmt: skip


def with_sources(count):
    return [row | {"source": "shop"} for row in pictures.labelled(count)]


def with_tools(count):
    turns = [{"role": "user", "content": ENGLISH}, {"role": "assistant", "content": "Yes."}]
    return [{"messages": turns, "tools": [{"name": "search"}]}] * count


@pytest.mark.parametrize(
    ("rows", "keys", "expected"),
    [
        (tiny.labelled, [], table.TEXTS),
        (tiny.pairs, [], table.EMBEDDINGS),
        (tiny.pairs, ["task=classify"], table.RERANKING),
        (tiny.with_spans, [], table.WORDS),
        (tiny.labelled, ["task=mlm"], table.WORDS),
        (tiny.questions, [], table.ANSWERS),
        (with_bare_answers, [], table.ANSWERS),
        (tiny.exchanges, [], table.CONVERSATIONS),
        (with_tools, [], table.TOOL_CALLS),
        (with_sources, [], table.IMAGES),
        (with_categories, [], table.CONVERSATIONS),
        (tiny.preferences, ["task=reward"], table.CONVERSATIONS),
        (pictures.labelled, [], table.IMAGES),
        (pictures.conversations, [], table.CONVERSATIONS_WITH_IMAGES),
    ],
)
def test_the_columns_and_the_task_choose_the_kind_of_model(hub, rows, keys, expected):
    assert chosen(rows(12), *keys) == expected.english.small


def test_rows_with_both_a_text_and_an_image_are_classified_by_their_text(hub):
    rows = [row | {"text": ENGLISH} for row in pictures.labelled(6)]
    assert chosen(rows) == table.TEXTS.english.small


def test_a_tenth_of_the_rows_in_another_language_need_a_multilingual_model(hub):
    assert chosen(in_english(95) + in_german(5)) == table.TEXTS.english.small
    assert chosen(in_english(80) + in_german(20)) == table.TEXTS.multilingual.small


@pytest.mark.parametrize(
    ("keys", "on", "size"),
    [
        (["compute.workers=4"], None, "small"),
        (["compute.device=cuda"], None, "large"),
        ([], "H100:8", "large"),
        (["slurm.gpus_per_node=1"], None, "large"),
        (["slurm.options={gres: 'gpu:8'}", "slurm.nodes=4"], None, "large"),
        (["slurm.gpus_per_node=1", "compute.device=cpu"], None, "small"),
        (["ray.cluster=lab", "ray.gpus_per_node=2"], None, "large"),
    ],
)
def test_the_kind_of_device_chooses_the_size(hub, keys, on, size):
    assert chosen(in_english(4), *keys, on=on) == getattr(table.TEXTS.english, size)


def test_this_machines_gpu_counts_only_for_a_job_that_trains_here(model, monkeypatch):
    monkeypatch.setattr(source, "download", lambda *_: Path(model("bert")))
    monkeypatch.setattr(devices, "device_of", lambda compute: "cuda")
    assert chosen(in_english(4)) == table.TEXTS.english.large
    assert chosen(in_english(4), "slurm.nodes=2") == table.TEXTS.english.small


def test_a_run_says_why_and_stores_its_model(hub):
    run = tunewell.train(data={"train": tiny.labelled(9)}, train={"steps": 1})
    name = table.TEXTS.english.small
    assert loading.load(run.path / "job.yaml").model == name
    reason = f"Chose model={name}, the default for classifying texts in English on a CPU."
    assert reason in (run.path / "log.txt").read_text()


def test_a_sweep_keeps_its_first_trials_model_on_other_hardware(hub, monkeypatch):
    data = f"data.train={tiny.write('train.jsonl', tiny.labelled(30))}"
    job = (data, "train.steps=1", "sweep.space={train.learning_rate: [0.001, 0.01]}")
    tunewell.sweep(*job, "sweep.trials=1")
    monkeypatch.setattr(default_model, "_device_here", lambda job: "cuda")
    result = tunewell.sweep(*job, "sweep.trials=2")
    jobs = [Path(trial["run"], "job.yaml") for trial in result["trials"]]
    assert [loading.load(file).model for file in jobs] == [table.TEXTS.english.small] * 2
    assert f"model: {table.TEXTS.english.small}" in result["job"]


def test_a_job_for_ray_travels_without_a_model():
    job = loading.load(None, "data.train=train.csv", "ray.cluster=lab")
    assert not loading.undumped(loading.dump(job)).model


@pytest.mark.parametrize(
    ("rows", "keys", "why"),
    [
        ([{"input_ids": [5, 6, 7]}], [], "token ids"),
        (in_english(4), ["revision=v2"], "revision"),
        (tiny.exchanges(4), ["data.target_language=de"], "translation model"),
    ],
)
def test_a_job_that_suits_only_one_model_must_name_it(rows, keys, why):
    with pytest.raises(Refused, match=f"model is missing.*{why}"):
        chosen(rows, *keys)


def test_offline_the_refusal_names_the_model_to_download(monkeypatch):
    monkeypatch.setattr(download, "_find_cached", lambda *_: None)
    monkeypatch.setattr(download.hub, "answers", lambda *_: False)
    with pytest.raises(Refused, match=f"names no model.*hf download {table.TEXTS.english.small}"):
        chosen(in_english(4), "compute.device=cpu")


def test_the_manual_lists_every_default():
    page = (manual.ROOT / "docs/models.md").read_text()
    section = page.partition("## The default model")[2].partition("\n## ")[0]
    assert set(re.findall(r"`([\w-]+/[\w.-]+)`", section)) == table.names()
