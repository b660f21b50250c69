"""sentence-transformers applies the prefixes that a model was trained with."""

import json
from pathlib import Path

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

import tiny
import tunewell
from tunewell.models import sentences

BASES = {
    "none": {},
    "passage": {"prompts": {"query": "cold ", "passage": "hot "}},
    "empty-document": {"prompts": {"query": "cold ", "document": "", "corpus": "hot "}},
    "default": {"prompts": {"sts": "mild "}, "default_prompt_name": "sts"},
}


def with_settings(model, settings):
    SentenceTransformer(model("bert"), device="cpu").save("base", create_model_card=False)
    Path("base", sentences.SETTINGS).write_text(json.dumps(settings))
    return "./base"


@pytest.mark.parametrize("base", BASES)
def test_each_method_gets_its_prefix_whichever_were_trained(model, base):
    folder = Path(with_settings(model, {}))
    for trained in [
        (None, None),
        ("sun ", None),
        (None, "ice "),
        ("a ", "a "),
        ("", None),
        ("", ""),
    ]:
        layout = sentences.SentenceModules({}, settings=json.loads(json.dumps(BASES[base])))
        pairs = zip(trained, layout.prefixes(), strict=True)
        query, passage = (own if given is None else given for given, own in pairs)
        layout.set_prefixes(query, passage)
        layout.write_settings(folder)
        assert layout.prefixes() == (query, passage)
        theirs = SentenceTransformer(str(folder), device="cpu")
        as_query, as_passage = theirs.encode([f"{query}day", f"{passage}day"], prompt="")
        assert np.allclose(theirs.encode_query("day"), as_query, atol=1e-5)
        assert np.allclose(theirs.encode_document("day"), as_passage, atol=1e-5)
        if query == passage:
            assert np.allclose(theirs.encode("day"), as_query, atol=1e-5)


def test_a_shared_prefix_is_no_longer_the_default_once_the_sides_differ():
    layout = sentences.SentenceModules({})
    layout.set_prefixes("a ", "a ")
    assert layout.settings["default_prompt_name"] == "query"
    layout.set_prefixes("a ", "b ")
    fresh = sentences.SentenceModules({})
    fresh.set_prefixes("a ", "b ")
    assert layout.settings == fresh.settings
    assert layout.settings["default_prompt_name"] is None


@pytest.mark.integration
@pytest.mark.parametrize("base", ["passage", "default"])
def test_an_adapter_and_its_merge_keep_the_base_models_prompts(model, base):
    keys = ("task=embed", "train.steps=2", "train.learning_rate=1e-2", "lora.rank=2")
    run = tiny.train(with_settings(model, BASES[base]), tiny.pairs(8), *keys)
    for each in (run, tunewell.merge(run.path)):
        theirs = SentenceTransformer(str(each.path / "model"), device="cpu")
        for side, encode in {
            "query": theirs.encode_query,
            "passage": theirs.encode_document,
        }.items():
            (ours,) = tunewell.predict(run, ["a day"], side=side)
            assert np.allclose(encode("a day"), ours["embedding"], atol=1e-4)


@pytest.mark.shipping
def test_an_onnx_export_has_both_prompts(model):
    run = tiny.train(
        with_settings(model, BASES["default"]), tiny.pairs(8), "task=embed", "train.steps=1"
    )
    tunewell.export(run.path, format="onnx", to="out")
    prompts = json.loads(Path("out", sentences.SETTINGS).read_text())["prompts"]
    assert prompts["query"] == prompts["document"] == "mild "
