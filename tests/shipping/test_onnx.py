"""The exported folder, run with onnxruntime and tokenizers alone."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer

import contract
import manual
import pictures
import tiny
import tunewell
from tunewell.data.examples import Example
from tunewell.exporters import onnx
from tunewell.models import sentences
from tunewell.models.batch import Batch

pytestmark = pytest.mark.shipping
TEXTS = ["hot", "the day was very cold and then more snow", "sun " * 400]
LEARNS = "train={steps: 30, batch_size: 16, learning_rate: 0.005}", "data.holdout=30"


def outputs(folder, texts):
    session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
    encodings = Tokenizer.from_file(f"{folder}/tokenizer.json").encode_batch(texts)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    inputs = {
        i.name: np.array([getattr(e, fields[i.name]) for e in encodings])
        for i in session.get_inputs()
    }
    return session.run(None, inputs)[0]


@pytest.mark.parametrize(
    ("kind", "lora"), [("bert", True), ("modernbert", False), ("llama", False)]
)
def test_a_classifier_answers_alike_at_any_batch_size_and_length(model, kind, lora):
    run = tiny.train(model(kind), tiny.labelled(90), *LEARNS, *["lora.rank=2"] * lora)
    result = json.loads(
        manual.run("export", run.path, "--format", "onnx", "--to", "out", "--json").stdout
    )
    assert result["verified"] and result["rows"] == 30 and result["max_difference"] < 1e-4
    names, predicted = (
        json.loads(Path("out/config.json").read_text())["id2label"],
        tunewell.predict(run, TEXTS),
    )
    for texts in (TEXTS, TEXTS[:1]):
        for logits, expected in zip(outputs("out", texts), predicted, strict=False):
            assert names[str(logits.argmax())] == expected["label"]
            assert torch.tensor(logits).softmax(0).max() == pytest.approx(
                expected["confidence"], abs=1e-4
            )
    assert b"site-packages" not in Path("out/model.onnx").read_bytes()


@pytest.mark.parametrize(("kind", "lora"), [("bert", False), ("roberta", True)])
def test_a_tagger_gives_the_logits_of_each_token(model, kind, lora):
    run = tiny.train(model(kind), tiny.with_spans(90), *LEARNS, *["lora.rank=2"] * lora)
    result = tunewell.export(run, format="onnx", to="out")
    assert result["verified"] and result["max_difference"] < 1e-4
    plain, tokenizer = contract.plain(contract.CASES["tag"], tunewell.merge(run) if lora else run)
    for logits, text in zip(outputs("out", TEXTS[:2]), TEXTS, strict=False):
        expected = plain(**contract.encoded(tokenizer, text)).logits[0].detach().numpy()
        assert logits[: len(expected)] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("kind", "lora"), [("bert", True), ("distilbert", False)])
def test_a_question_answering_model_gives_start_and_end_logits(model, kind, lora):
    run = tiny.train(model(kind), tiny.questions(90), *LEARNS, *["lora.rank=2"] * lora)
    result = tunewell.export(run, format="onnx", to="out")
    assert result["verified"] and result["max_difference"] < 1e-4
    assert json.loads(Path("out/config.json").read_text())["abstains"] is False
    plain, tokenizer = contract.plain(contract.CASES["qa"], tunewell.merge(run) if lora else run)
    inputs = tokenizer(*TEXTS[:2], return_tensors="pt")
    session = onnxruntime.InferenceSession("out/model.onnx")
    names = ["start_logits", "end_logits"]
    logits = session.run(names, {name: values.numpy() for name, values in inputs.items()})
    for name, values in zip(names, logits, strict=True):
        assert values == pytest.approx(plain(**inputs)[name].detach().numpy(), abs=1e-4)
    assert tunewell.export(run, format="onnx", to="small", quantize="int8")["metric"] == "f1"


def test_a_reranker_and_an_embedder(model):
    pairs = [
        {"text": r["anchor"], "text_pair": r["positive"], "score": n / 9}
        for n, r in enumerate(tiny.pairs(12))
    ]
    run = tiny.train(model("bert"), pairs, "task=classify", "train.steps=2")
    tunewell.export(run, format="onnx", to="out")
    scores = outputs("out", [(row["text"], row["text_pair"]) for row in pairs])[:, 0]
    assert scores == pytest.approx(
        [result["value"] for result in tunewell.predict(run, pairs)], abs=1e-4
    )

    run = tiny.train(model("distilbert"), tiny.pairs(12), "train.steps=2")
    Path("train.jsonl").unlink()
    assert tunewell.export(run, format="onnx", to="out")["verified"]  # in place of the earlier one
    expected = np.array([result["embedding"] for result in tunewell.predict(run, TEXTS)])
    assert outputs("out", TEXTS) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("mode", sentences.POOLINGS)
def test_the_graphs_pooling_is_that_of_training(mode):
    head, hidden = (
        sentences.SentenceHead(sentences.SentenceModules({"pooling_mode": mode})),
        torch.randn(9, 4),
    )
    batch = Batch([Example(0, np.zeros(n), {"pooling_mask": np.arange(n) > 0}) for n in (2, 7)])
    assert torch.allclose(
        head.pool_padded(batch.padded(hidden), batch.padded(batch.field("pooling_mask"))),
        head(hidden, batch),
        atol=1e-6,
    )


def test_int8_gives_the_metric_before_and_after_and_a_failed_check_keeps_nothing(
    model, monkeypatch
):
    run = tiny.train(model("bert"), tiny.labelled(90), *LEARNS, "data.eval=train.jsonl")
    result = tunewell.export(run, format="onnx", to="small", quantize="int8")
    right = outputs("small", [row["text"] for row in tiny.labelled(90)]).argmax(1) == [1, 2, 0] * 30
    assert (result["metric"], result["before"]) == ("accuracy", run.summary["eval/accuracy"])
    assert (
        result["after"] == pytest.approx(right.mean(), abs=0.03)
        and result["max_difference_quantized"] > 1e-4
    )

    run_onnx, earlier = onnx.run, Path("small/model.onnx").read_bytes()
    monkeypatch.setattr(onnx, "run", lambda *arguments: run_onnx(*arguments) + 1e-3)
    with pytest.raises(tunewell.Failed, match=r"off by 0\.001.*Nothing was kept"):
        tunewell.export(run, format="onnx", to="small")
    assert Path("small/model.onnx").read_bytes() == earlier and not list(Path().glob(".small*"))


def test_what_cannot_be_exported_is_refused(model):
    shutil.copytree(model("llama"), "taken")
    for kind, options, message in [
        ("llama", {"format": "onnx"}, "Use --format gguf"),
        ("t5", {"format": "gguf"}, "an encoder-decoder"),
        ("llama", {"format": "gguf", "quantize": "int8"}, "Give one of f16, q8_0"),
        ("llama", {"format": "gguf", "to": "taken"}, "is in use"),
    ]:
        with pytest.raises(tunewell.Refused, match=message):
            tunewell.export(model(kind), **{"to": "out"} | options)
    assert not Path("out").exists()


@pytest.mark.parametrize(("kind", "keys"), [("dinov2", ["lora.rank=2"]), ("resnet", [])])
def test_a_classifier_of_images_goes_with_its_preprocessing(image_model, kind, keys):
    files = [row["image"] for row in pictures.labelled(24)][::5]
    run = tiny.train(
        image_model(kind), "photos", "train.learning_rate=3e-3", "data.holdout=9", *keys
    )
    result = tunewell.export(run, format="onnx", to="out")
    assert result["verified"] and result["rows"] == 9
    pixels = transformers.AutoImageProcessor.from_pretrained("out")(
        [*map(Image.open, files)], return_tensors="np"
    )
    (logits,) = onnxruntime.InferenceSession("out/model.onnx").run(None, dict(pixels))
    expected = [row["confidence"] for row in tunewell.predict(run, files)]
    assert torch.tensor(logits).softmax(1).amax(1).tolist() == pytest.approx(expected, abs=1e-4)
    assert tunewell.export(run, format="onnx", to="out", quantize="int8")["verified"]
