"""Guesses that depend on what the cells hold, and on the kind of model."""

import json
import re
import shlex
from pathlib import Path

import pytest

import tunewell
from tunewell import Refused
from tunewell.data import languages
from tunewell.data.rows import Chunk
from tunewell.job import loading
from tunewell.prepare.inputs import open_inputs

ROWS = range(12)
SHORT = [f"day {word}" for word in "abcdefghijkl"]
QUESTION = [f"what was the weather like on day {word}" for word in "abcdefghijkl"]
LONG = [f"It rained on the coast all through the night before {word} left." for word in SHORT]
OTHER = [f"Nobody in the harbour had seen so much snow since {word} began." for word in SHORT]
FRENCH = [f"il pleut le jour {word}" for word in "abcdefghijkl"]
CLASSES = ["hot", "cold", "mild"] * 4


def table(**columns):
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "rows.jsonl"


@pytest.fixture
def guess(model):
    def task_and_roles(file, *keys, kind="llama"):
        job = loading.load(None, f"model={model(kind)}", f"data.train={file}", *keys)
        job = open_inputs(job).job
        return job.task, {role: " ".join(names) for role, names in job.data.columns.roles().items()}

    return task_and_roles


def offers(refusal):
    """The overrides of each line that a refusal offers, split as a shell would."""
    return [shlex.split(line) for line in re.findall(r"\n  [^:]+: (.*)", str(refusal.value))]


EXCHANGES = [("query", "response"), ("question", "answer"), ("input", "output"),
             ("instruction", "output"), ("prompt", "completion")]  # fmt: skip


@pytest.mark.parametrize(("prompt", "response"), EXCHANGES)
@pytest.mark.parametrize("ratings", [("true", "false"), (True, False), (1, 0), ("good", "bad")])
def test_rated_answers_are_kto_or_a_pair_as_the_model_allows(guess, prompt, response, ratings):
    file = table(**{prompt: QUESTION, response: SHORT, "label": ratings * 6})
    kto = ("kto", {"prompt": prompt, "response": response, "label": "label"})
    pair = ("classify", {"text": prompt, "text_pair": response, "label": "label"})
    assert guess(file) == guess(file, "task=kto") == kto
    assert guess(file, kind="bert") == guess(file, "task=classify") == pair


@pytest.mark.parametrize(("prompt", "response"), EXCHANGES)
def test_answers_with_classes_are_never_read_without_the_response(guess, prompt, response):
    file = table(**{prompt: QUESTION, response: SHORT, "label": CLASSES})
    assert guess(file, kind="bert")[1]["text_pair"] == response
    with pytest.raises(Refused) as refusal:
        guess(file)
    readings = [guess(file, *keys) for keys in offers(refusal)]
    assert {task for task, _ in readings} == {"classify", "sft"}
    assert all(response in roles.values() for _, roles in readings)


@pytest.mark.parametrize(
    ("columns", "keys"),
    [
        ({"text": SHORT, "label": CLASSES}, []),
        ({"text": SHORT, "label": CLASSES}, ["data.columns.label=label"]),
        ({"prompt": QUESTION, "completion": SHORT}, []),
        ({"prompt": QUESTION, "completion": SHORT, "label": [True, False] * 6}, []),
        ({"prompt": QUESTION, "chosen": SHORT, "rejected": FRENCH}, []),
        ({"query": QUESTION, "positive": FRENCH}, []),
        ({"text": SHORT}, ["task=mlm"]),
    ],
)
@pytest.mark.parametrize(
    "texts", [LONG, [f"港口整夜都在下雨所以没有一条船能够出海{n}" for n in ROWS]]
)
def test_unread_long_texts_are_asked_about_with_lines_that_work(guess, columns, keys, texts):
    task, _ = guess(table(**columns), *keys)
    file = table(**columns, story=texts)
    with pytest.raises(Refused, match="has texts in 'story'") as refusal:
        guess(file, *keys)
    *reading, ignoring = (guess(file, *keys, *offer) for offer in offers(refusal))
    assert reading and all("story" in " ".join(roles.values()) for _, roles in reading)
    assert {name for name, _ in [*reading, ignoring]} == {task}
    assert "story" not in " ".join(ignoring[1].values())


def test_columns_that_the_job_names_are_not_questioned(guess):
    file = table(text=SHORT, story=LONG, label=CLASSES)
    assert guess(file, "data.columns.text=text") == ("classify", {"text": "text", "label": "label"})


@pytest.mark.parametrize(
    "cells",
    [
        [f"https://example.org/a/very/long/address/of/the/page-about-the-weather?day={n}" for n in ROWS],
        [f"{n:08x}-e89b-12d3-a456-426614174000" * 3 for n in ROWS],
        [f"Mon Apr {n + 10} 22:19:45 PDT 2009" for n in ROWS],
        [f"C:\\My Documents\\Notes on the weather of the year\\the day after day {n}.txt" for n in ROWS],
        [json.dumps({"note": text}) for text in LONG],
        [LONG[0]] * 12,
        [f"This is the class of all the days that were {name}." for name in CLASSES],
        [text.upper() for text in OTHER],
        [text.split() for text in LONG],
    ],
    ids=["url", "id", "date", "path", "json", "constant", "description", "copy", "keywords"],
)  # fmt: skip
def test_what_is_no_long_text_is_not_asked_about(guess, cells):
    assert guess(table(text=OTHER, label=CLASSES, extra=cells))[1]["text"] == "text"


def turns(*columns):
    roles = ("user", "assistant")
    rows = zip(*columns, strict=True)
    return [[{"role": r, "content": c} for r, c in zip(roles, row, strict=True)] for row in rows]


@pytest.mark.parametrize(
    ("columns", "task"),
    [
        ({"instruction": QUESTION, "input": [""] * 12, "output": LONG,
          "text": [f"Below is a task. ### {q} ### {a}" for q, a in zip(QUESTION, LONG, strict=True)]}, "sft"),
        ({"prompt": LONG, "messages": turns(LONG, OTHER), "category": CLASSES}, "sft"),
        ({"prompt": QUESTION, "chosen": turns(QUESTION, LONG), "rejected": turns(QUESTION, OTHER),
          "messages": turns(QUESTION, LONG)}, "dpo"),
        ({"instruction": QUESTION, "output": LONG[:6] + OTHER[6:], "chosen": LONG, "rejected": OTHER}, "dpo"),
        ({"label": CLASSES, "title": FRENCH, "content": LONG}, "classify"),
    ],
    ids=["alpaca", "no_robots", "ultrafeedback", "rewritten", "amazon_polarity"],
)  # fmt: skip
def test_published_layouts_with_one_reading_need_no_keys(guess, columns, task):
    assert guess(table(**columns))[0] == task


@pytest.mark.parametrize(
    "names",
    ["source target", "src tgt", "source_text target_text", "input_text target_text",
     "input target", "inputs targets", "text target", "text translation"],
)  # fmt: skip
def test_a_source_with_a_free_target_is_sft(guess, names):
    source, target = names.split()
    expected = ("sft", {"prompt": source, "response": target})
    assert guess(table(**{source: QUESTION, target: FRENCH})) == expected


@pytest.mark.parametrize("source", ["text", "source"])
@pytest.mark.parametrize("target", [CLASSES, [0, 1] * 6, [n / 7 for n in ROWS], LONG[:2] * 6])
def test_a_target_of_classes_or_numbers_is_a_label(guess, source, target):
    expected = ("classify", {"text": source, "label": "target"})
    assert guess(table(**{source: QUESTION, "target": target})) == expected


def translations(**columns):
    rows = zip(*columns.values(), strict=True)
    return [dict(zip(columns, cells, strict=True)) for cells in rows]


@pytest.mark.parametrize("prefix", ["translation.", ""])
def test_columns_of_languages_need_a_direction(guess, prefix):
    sides = {"en": QUESTION, "fr": FRENCH}
    file = table(id=ROWS, **({"translation": translations(**sides)} if prefix else sides))
    forward = ("sft", {"prompt": f"{prefix}en", "response": f"{prefix}fr"})
    backward = ("sft", {"prompt": f"{prefix}fr", "response": f"{prefix}en"})
    with pytest.raises(Refused, match="direction") as refusal:
        guess(file)
    assert [guess(file, *keys) for keys in offers(refusal)] == [forward, backward]
    assert guess(file, "data.source_language=eng_Latn", "data.target_language=fra_Latn") == forward
    assert guess(file, "data.source_language=fr_XX", "data.target_language=en_XX") == backward
    with pytest.raises(Refused, match="direction"):
        guess(file, "data.source_language=eng_Latn", "data.target_language=deu_Latn")


@pytest.mark.parametrize(
    ("names", "code", "column"),
    [("es et", "est_Latn", "et"), ("es et", "spa_Latn", "es"), ("german id", "de_DE", "german"),
     ("de id", "ind_Latn", "id"), ("zh_cn zh_tw", "zh_CN", "zh_cn"), ("zh_cn zh_tw", "zh", None),
     ("zho_hans de", "zho_Hant", None), ("sentence_ace_latn de", "ace_Latn", "sentence_ace_latn"),
     ("fr_ca de", "fr_XX", "fr_ca"), ("fr_score de", "fr", None)],
)  # fmt: skip
def test_a_language_code_matches_a_column_only_without_doubt(names, code, column):
    sample = Chunk("a.csv", "line", [2], {name: ["two words"] for name in ["en", *names.split()]})
    assert languages.direction(sample, "en", code).get("response") == ([column] if column else None)


def test_a_run_on_translations_evaluates_them_and_predicts_without_the_target(model):
    file = table(translation=translations(en=QUESTION, fr=FRENCH))
    roles = "data.columns={prompt: translation.en, response: translation.fr}"
    keys = [f"model={model('llama')}", f"data.train={file}", "train.steps=1", "data.holdout=0"]
    run = tunewell.train(*keys, roles)
    plain = table(prompt=QUESTION, response=FRENCH)
    loss = tunewell.eval(run, plain)["loss"]
    answers = list(tunewell.predict(run, plain, max_new_tokens=2))
    file = table(translation=translations(en=QUESTION, fr=FRENCH))
    assert tunewell.eval(run, file)["loss"] == pytest.approx(loss)
    file = table(translation=translations(en=QUESTION))
    assert list(tunewell.predict(run, file, max_new_tokens=2)) == answers
