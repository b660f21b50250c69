"""A card's code, and MLflow's model, give `predict`'s answers however the base is stored."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny
import tunewell
from tunewell.models.loading.libraries import import_bitsandbytes
from tunewell.tracking.tunewell_model import Model

pytestmark = pytest.mark.integration
BRIEFLY = ("train.steps=3", "train.learning_rate=1e-2", "lora.rank=2")
FP32 = "compute.precision=fp32"
WEIGHTS = Path("base/model.safetensors")


@pytest.fixture(params=["bf16", "fp8", "4bit", "qlora"])
def form(request, monkeypatch):
    if request.param in ("4bit", "qlora"):
        # On some CPUs it would use a bf16 kernel, for which the tiny layers are too narrow.
        modules = import_bitsandbytes("This test").nn.modules
        monkeypatch.setattr(modules, "has_avx512bf16", lambda: False, raising=False)
    return request.param


def train(original, form, rows, *keys, auto=transformers.AutoModelForCausalLM):
    """Saves a model in one of the forms, and trains an adapter for it."""
    options = {"dtype": torch.bfloat16}
    if form == "4bit":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
        )
    auto.from_pretrained(original, **options).save_pretrained("base")
    transformers.AutoTokenizer.from_pretrained(original).save_pretrained("base")
    if form == "fp8":
        to_fp8()
    elif form == "compiled":
        weights = {f"_orig_mod.{name}": each.clone() for name, each in load_file(WEIGHTS).items()}
        save_file(weights, WEIGHTS, {"format": "pt"})
    elif form == "qlora":
        keys = (*keys, "lora.quantize=4bit")
    return tiny.train("./base", rows, *BRIEFLY, *keys)


def to_fp8():
    weights = {name: each.clone() for name, each in load_file(WEIGHTS).items()}
    for name in [name for name in weights if name.endswith("proj.weight")]:
        rows, columns = weights[name].shape
        weights[name] = (weights[name].float() * 256).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full((rows // 8, columns // 8), 1 / 256)
    save_file(weights, WEIGHTS, {"format": "pt"})
    config = json.loads(Path("base/config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    Path("base/config.json").write_text(json.dumps(config))


def run_card(run):
    (code,) = re.findall(r"```python\n(.*?)```", (run.path / "model/README.md").read_text(), re.S)
    variables = {}
    code = code.replace("path/to/this/model", str(run.path / "model"))
    exec(code.replace("max_new_tokens=256", "max_new_tokens=6"), variables)
    return variables


def test_a_language_model(model, form):
    rows = [{"text": row["text"]} for row in tiny.labelled(12)]
    run = train(model("llama", bos=True), form, rows, "task=sft")
    card = run_card(run)
    (ours,) = tunewell.predict(run, ["Your text"], FP32, max_new_tokens=6)
    assert card["result"].strip() == ours["text"].strip()

    tokenizer = card["tokenizer"]
    ids = torch.tensor([[*tokenizer(rows[0]["text"])["input_ids"], tokenizer.eos_token_id]])
    loss = tunewell.eval(run, rows[:1], FP32)["loss"]
    assert card["model"](ids, labels=ids).loss.item() == pytest.approx(loss, abs=2e-5)


def test_a_classifier(model, form):
    run = train(model("llama"), form, tiny.labelled(12))
    (ours,) = tunewell.predict(run, ["Your text"], FP32)
    answers = run_card(run)["result"]
    if form != "qlora":  # MLflow's model has the base as it is stored
        answers += Model(run.path / "model").predict("Your text")
    for theirs in answers:
        assert theirs["label"] == ours["label"]
        assert theirs["score"] == pytest.approx(ours["confidence"], abs=1e-5)


@pytest.mark.parametrize("form", ["bf16", "4bit", "qlora"], indirect=True)
def test_an_embedding_model(model, form):
    run = train(model("bert"), form, tiny.pairs(12), "task=embed", auto=transformers.AutoModel)
    (ours,) = tunewell.predict(run, ["Your question"], FP32)
    # Beside a checkpoint in 4 bits, sentence-transformers reads the adapter's own numbers as bf16.
    tolerance = 5e-4 if form == "4bit" else 1e-4
    assert np.allclose(run_card(run)["query"], ours["embedding"], atol=tolerance)


def test_an_adapter_of_a_compiled_model_has_to_be_merged_first(model):
    run = train(model("llama"), "compiled", tiny.exchanges(8))
    card = (run.path / "model/README.md").read_text()
    assert "tunewell merge" in card
    assert "```python" not in card
    with pytest.raises(ValueError, match="tunewell merge"):
        Model(run.path / "model")
    merged = tunewell.merge(run.path)
    (ours,) = tunewell.predict(merged, ["Your question"], FP32, max_new_tokens=6)
    assert run_card(merged)["result"].strip() == ours["text"].strip()


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_mlflows_model_continues_a_text_as_predict_does(model, kind, monkeypatch):
    monkeypatch.setattr("tunewell.tracking.tunewell_model.MAX_NEW_TOKENS", 6)
    rows = tiny.exchanges(8)
    if kind == "llama":
        rows = [{"text": row["text"]} for row in tiny.labelled(12)]
    keys = ("task=sft", "data.added_tokens=[Your]", *BRIEFLY)
    run = tiny.train(model(kind, dtype=torch.bfloat16), rows, *keys)
    (ours,) = tunewell.predict(run, ["Your text"], FP32, max_new_tokens=6)
    (theirs,) = Model(run.path / "model").predict("Your text")
    assert theirs.strip() == ours["text"].strip()


def test_mlflows_model_fills_a_mask_as_predict_does(model):
    rows = [{"text": row["text"]} for row in tiny.labelled(12)]
    run = tiny.train(model("bert", dtype=torch.bfloat16), rows, "task=mlm", *BRIEFLY)
    text = f"Your {transformers.AutoTokenizer.from_pretrained(run.path / 'model').mask_token} text"
    (ours,) = tunewell.predict(run, [text], FP32)
    theirs = json.loads(Model(run.path / "model").predict(text)[0])[0]
    assert theirs["score"] == pytest.approx(ours["masks"][0]["confidence"], abs=1e-5)
