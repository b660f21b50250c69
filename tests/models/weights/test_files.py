"""Models as they are published: pickled weights, SentencePiece alone, and a base that has moved."""

import json
import os
import shutil
from pathlib import Path

import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file

import interruptions
import tiny
import tunewell
from tunewell import Refused


def pickled(source, *, shards=1, **options):
    folder = shutil.copytree(source, Path("pickled").absolute())
    weights = load_file(folder / "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    (folder / "model.safetensors").unlink()
    if shards == 1:
        torch.save(weights, folder / "pytorch_model.bin", **options)
        return folder
    places = {name: f"pytorch_model-{n % shards}.bin" for n, name in enumerate(weights)}
    for file in set(places.values()):
        torch.save({name: weights[name] for name in weights if places[name] == file}, folder / file)
    index = {"metadata": {}, "weight_map": places}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    return folder


@pytest.mark.parametrize("layout", [{}, {"shards": 2}, {"_use_new_zipfile_serialization": False}])
def test_pickled_weights_train_and_merge_as_safetensors_do(model, layout):
    job = tiny.labelled(6), "train.steps=2", "lora.rank=2"
    expected, run = (
        tiny.train(f, *job) for f in (model("deberta"), pickled(model("deberta"), **layout))
    )
    assert tiny.steps(run) == pytest.approx(tiny.steps(expected), rel=1e-6)
    merged = tunewell.merge(run)
    assert tiny.relative_error(tiny.weights(merged), tiny.weights(tunewell.merge(expected))) < 1e-6
    assert not list(Path("runs").rglob("*.bin"))


class Payload:
    def __reduce__(self):
        return os.mkdir, ("executed",)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: torch.save({"weight": Payload()}, file), "holds more than tensors"),
        (lambda file: torch.save({"state": {"a": torch.ones(1)}}, file), "doesn't map names"),
        (lambda file: file.write_bytes(file.read_bytes()[:999]), "can't be read"),
        (lambda file: file.rename(file.with_name("tf_model.h5")), "has no weights"),
    ],
)
def test_plan_and_train_refuse_the_same_weights(model, damage, message):
    folder = pickled(model("bert"))
    damage(folder / "pytorch_model.bin")
    job = f"model={folder}", f"data.train={tiny.write('a.jsonl', tiny.labelled(6))}"
    for command in (tunewell.train, tunewell.plan, lambda *job: tunewell.plan(*job, measure=False)):
        with pytest.raises(Refused, match=message):
            command(*job)
    assert not Path("executed").exists() and not Path("runs").exists()


@pytest.mark.parametrize(
    ("kind", "file", "tokenizer"),
    [("deberta-v2", "spm.model", "DebertaV2Tokenizer"), ("t5", "spiece.model", "T5Tokenizer")],
)
def test_a_tokenizer_of_sentencepiece_alone(model, kind, file, tokenizer):
    folder = shutil.copytree(model(kind), Path("spm").absolute())
    for old in folder.glob("tokenizer*"):
        old.unlink()
    with (folder / file).open("wb") as stream:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(row["text"] for row in tiny.labelled(99)), model_writer=stream,
            vocab_size=45, pad_id=0, eos_id=1, unk_id=2, bos_id=3, minloglevel=2,
        )  # fmt: skip
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": tokenizer}))
    rows = tiny.exchanges(4) if kind == "t5" else tiny.labelled(6)
    run = tiny.train(folder, rows, "train.steps=1")
    saved = transformers.AutoTokenizer.from_pretrained(run.path / "model")
    original = sentencepiece.SentencePieceProcessor(model_file=str(folder / file))
    assert saved.tokenize("the cold winter") == original.encode("the cold winter", out_type=str)


def test_model_names_a_base_that_has_moved(model):
    base = shutil.copytree(model("llama"), Path("base").absolute())
    job = base, tiny.exchanges(8), "lora.rank=2", "train.steps=3", "save.every=1"
    run = tiny.train(*job)
    with pytest.raises(tunewell.Interrupted):
        tiny.train(*job, "name=cut", train={"callbacks": [interruptions.stop_after(1)]})
    expected = tunewell.predict(run, ["hot"], max_new_tokens=3)
    base.rename("moved")
    with pytest.raises(Refused, match=r"which is gone\. Add model=FOLDER"):
        tunewell.predict(run, ["hot"])
    assert tunewell.predict(run, ["hot"], "model=moved", max_new_tokens=3) == expected
    for number, source in enumerate([run.path, run.path / "checkpoints/step-3"]):
        merged = tunewell.merge(source, "model=moved", name=f"merged{number}")
        assert tunewell.predict(merged, ["hot"], max_new_tokens=3) == expected
    assert tiny.steps(tunewell.resume("cut", "model=moved")) == tiny.steps(run)
    with pytest.raises(Refused, match="no longer holds the weights"):
        tunewell.predict(run, ["hot"], f"model={model('qwen2')}")
