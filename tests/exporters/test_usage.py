"""A model card's text and code, from saved files alone and without training."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers

from tunewell.exporters.card import write_card
from tunewell.job import loading
from tunewell.models.heads import CLASSIFIER, LANGUAGE_MODEL, Head, registry
from tunewell.tracking import mlflow_model, tunewell_model


class Counting(Head):
    """A head without a pipeline, which needs no line outside its own class."""

    title = "a counter"
    auto_class_name = "AutoModel"
    class_endings = ("BertModel",)
    task_types = ("COUNTING",)
    pipeline_tag = "other"

    @staticmethod
    def standalone(model: torch.nn.Module, tokenizer: object, first: str, second: str) -> dict:
        inputs = tokenizer(first, second, return_tensors="pt")
        return {"tokens": model(**inputs).last_hidden_state.shape[1]}


def card_of(folder, head, *keys, base="org/base", facts=None):
    """Write the card of a copy of a model, and return its text."""
    Path("model").mkdir()
    for file in Path(folder).iterdir():
        Path("model", file.name).symlink_to(file)
    fixed = ("model=org/base", "data.train=org/rows", "task=classify", "data.max_length=64")
    write_card(Path("model"), loading.load(None, *fixed, *keys), head, base, {"f1": 0.5}, facts)
    return Path("model/README.md").read_text()


def result_of(card):
    (code,) = re.findall(r"```python\n(.*?)```", card, re.DOTALL)
    variables = {}
    exec(code.replace("path/to/this/model", str(Path("model").absolute())), variables)
    return variables["result"]


def test_a_classifiers_card_gives_the_models_likeliest_label(model):
    folder = model("bert", head=["bad", "good"])
    card = card_of(folder, CLASSIFIER)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)("Your text", return_tensors="pt")
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    probs = classifier(**inputs).logits[0].softmax(0)
    (result,) = result_of(card)
    assert result["label"] == ["bad", "good"][probs.argmax()]
    assert result["score"] == pytest.approx(probs.max().item(), abs=1e-5)
    assert "pipeline_tag: text-classification" in card
    assert "| f1 | 0.5 |" in card


def test_a_card_names_no_local_path_and_escapes_labels(model):
    folder = model("llama")
    facts = {"label_counts": {"<b>|x": 3}, "rows": {"train": 3}}
    train = f"data.train={Path('private/rows.csv').absolute()}"
    card = card_of(folder, LANGUAGE_MODEL, train, base=folder, facts=facts)
    assert "Fine-tuned from a local model" in card
    assert "3 rows of rows.csv" in card
    assert r"| &lt;b&gt;\|x | 3 |" in card
    assert folder not in card
    assert "private" not in card


def test_a_head_without_a_pipeline_puts_its_function_on_the_card(model):
    folder = model("bert")
    tokens = transformers.AutoTokenizer.from_pretrained(folder)("Your first", "Your second")
    assert result_of(card_of(folder, Counting())) == {"tokens": len(tokens["input_ids"])}


def test_a_head_without_a_pipeline_is_served_in_mlflow_by_its_function(model, monkeypatch):
    folder = model("bert")
    monkeypatch.setattr(registry, "HEADS", [*registry.HEADS, Counting()])
    saved = mlflow_model.SavedModel(Path(folder))
    assert saved.pipeline_task is None
    assert saved.input_names == ["first", "second"]
    loader, shipped = saved.modules(Path.cwd(), has_local_base=False)
    # MLflow puts the shipped file on the path. Here the package's own copy stands for it.
    monkeypatch.setitem(sys.modules, "tunewell_model", tunewell_model)
    variables = runpy.run_path(str(loader))
    (result,) = variables["_load_pyfunc"](folder).predict({"first": ["hot"], "second": ["sun"]})
    tokens = transformers.AutoTokenizer.from_pretrained(folder)("hot", "sun")
    assert shipped.name == "tunewell_model.py"
    assert json.loads(result) == {"tokens": len(tokens["input_ids"])}
