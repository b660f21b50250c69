"""The code on each kind of model card runs, and gives `predict`'s answers."""

import re

import numpy as np
import pytest

import pictures
import tiny
import tunewell

pytestmark = [
    pytest.mark.integration,
    pytest.mark.parametrize("lora", [[], ["lora.rank=2"]], ids=["full", "lora"]),
]
BRIEFLY = ("train.steps=3", "train.learning_rate=1e-2")


def run_card(run, text="Your text"):
    """Executes the code on a run's card, and returns its variables."""
    card = (run.path / "model/README.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", card, re.DOTALL)
    code = code.replace("path/to/this/model", str(run.path / "model")).replace("Your text", text)
    variables = {}
    exec(code.replace("max_new_tokens=256", "max_new_tokens=6"), variables)
    return variables


def best_of(run):
    result = run_card(run)["result"]
    return result[0] if isinstance(result, list) else result


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_a_classifier(model, kind, lora):
    run = tiny.train(model(kind), tiny.labelled(12), *BRIEFLY, "data.added_tokens=[Your]", *lora)
    (ours,) = tunewell.predict(run, ["Your text"])
    for each in (run, tunewell.merge(run.path)) if lora else (run,):
        theirs = best_of(each)
        assert theirs["label"] == ours["label"]
        assert theirs["score"] == pytest.approx(ours["confidence"], abs=1e-4)


def test_a_multi_label_classifier_with_its_thresholds(model, lora):
    rows = [row | {"label": [row["label"], "any"]} for row in tiny.labelled(24)]
    run = tiny.train(model("bert"), rows, *BRIEFLY, "data.holdout=6", *lora)
    (ours,) = tunewell.predict(run, ["Your text"])
    assert ours["labels"]
    assert [each["label"] for each in run_card(run)["result"]] == ours["labels"]


def test_a_score_for_a_pair(model, lora):
    rows = [
        {"sentence1": row["text"], "sentence2": row["label"], "score": index / 3}
        for index, row in enumerate(tiny.labelled(24))
    ]
    run = tiny.train(model("bert"), rows, "task=classify", *BRIEFLY, *lora)
    (ours,) = tunewell.predict(run, [{"sentence1": "Your question", "sentence2": "Your text"}])
    assert best_of(run)["score"] == pytest.approx(ours["value"], abs=1e-4)


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_a_reward_model(model, kind, lora):
    run = tiny.train(model(kind), tiny.preferences(8), "task=reward", *BRIEFLY, *lora)
    (ours,) = tunewell.predict(run, [{"prompt": "Your question", "response": "Your text"}])
    assert [best_of(run)["score"]] == pytest.approx(list(ours.values()), abs=1e-4)


def test_a_tagger(model, lora):
    rows = [
        {"tokens": ["colder", "days", word], "tags": ["B-WHO", "B-WHAT", "O"]}
        for word in tiny.WORDS
    ]
    run = tiny.train(model("bert"), rows, "train.steps=20", "train.learning_rate=1e-2", *lora)
    (ours,) = tunewell.predict(run, [{"text": "colder days"}])
    variables = run_card(run, "colder days")
    assert len(variables["tagger"].tokenizer.tokenize("colder days")) > 2
    theirs = variables["result"]
    assert [each["label"] for each in ours["entities"]] == ["WHO", "WHAT"]
    for their, our in zip(theirs, ours["entities"], strict=True):
        assert (their["entity_group"], their["end"]) == (our["label"], our["end"])
        assert their["score"] == pytest.approx(our["confidence"], abs=1e-4)


def test_a_masked_language_model(model, lora):
    rows = [{"text": row["text"]} for row in tiny.labelled(12)]
    run = tiny.train(model("bert"), rows, "task=mlm", *BRIEFLY, *lora)
    variables = run_card(run)
    (ours,) = tunewell.predict(run, [f"Your {variables['fill'].tokenizer.mask_token} text"])
    theirs = variables["result"][0]
    assert theirs["token_str"].strip() == ours["masks"][0]["text"]
    assert theirs["score"] == pytest.approx(ours["masks"][0]["confidence"], abs=1e-4)


def test_an_embedding_model(model, lora):
    prefixes = ('data.query_prefix="cold: "', 'data.passage_prefix="hot: "')
    run = tiny.train(model("bert"), tiny.pairs(12), "task=embed", *BRIEFLY, *prefixes, *lora)
    variables = run_card(run)
    for side, text in {"query": "Your question", "passage": "Your text"}.items():
        (ours,) = tunewell.predict(run, [text], side=side)
        assert np.allclose(variables[side], ours["embedding"], atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "keys"),
    [("llama", []), ("llama", ["data.template=chatml"]), ("t5", ['data.prompt_prefix="say: "'])],
    ids=["plain", "chatml", "t5"],
)
def test_a_language_model(model, kind, keys, lora):
    run = tiny.train(model(kind), tiny.exchanges(8), *BRIEFLY, *keys, *lora)
    (ours,) = tunewell.predict(run, ["Your question"], max_new_tokens=6)
    assert run_card(run)["result"].strip() == ours["text"].strip()


def test_a_language_model_of_documents(model, lora):
    rows = [{"text": row["text"]} for row in tiny.labelled(12)]
    run = tiny.train(model("llama", bos=True), rows, "task=sft", *BRIEFLY, *lora)
    (ours,) = tunewell.predict(run, ["Your text"], max_new_tokens=6)
    assert run_card(run)["result"].strip() == ours["text"].strip()


def test_an_image_classifier(image_model, lora):
    run = tiny.train(image_model("vit"), pictures.labelled(12), *BRIEFLY, *lora)
    pictures.picture("red").save("your-image.jpg")
    (ours,) = tunewell.predict(run, ["your-image.jpg"])
    theirs = best_of(run)
    assert theirs["label"] == ours["label"]
    assert theirs["score"] == pytest.approx(ours["confidence"], abs=1e-4)


def test_a_vision_language_model(image_model, lora):
    run = tiny.train(image_model("llava"), pictures.conversations(4), *BRIEFLY, *lora)
    pictures.picture("red").save("your-image.jpg")
    content = [{"type": "image"}, {"type": "text", "text": "Your question"}]
    row = {"messages": [{"role": "user", "content": content}], "images": ["your-image.jpg"]}
    (ours,) = tunewell.predict(run, [row], max_new_tokens=6)
    assert run_card(run)["result"].strip() == ours["text"].strip()
