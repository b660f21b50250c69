"""Each architecture in `zoo` trains, reloads, merges and predicts as plain transformers does."""

import json
import random
from pathlib import Path

import peft
import pytest
import torch

import tiny
import tunewell
import zoo

pytestmark = pytest.mark.integration
RATE = 0.05
SGD = (
    f"train={{steps: 2, batch_size: 4, optimizer: sgd, learning_rate: {RATE}, schedule: constant, "
    "warmup: 0, clip: 0, dropout: 0, weight_decay: 0}"
)


def rows_for(name):
    rng = random.Random(0)
    texts = [" ".join(rng.choices(tiny.WORDS, k=count)) for count in (3, 5, 20, 9, 50, 30, 8, 70)]
    if name in zoo.ENCODERS:
        return [{"text": t, "label": sorted(tiny.TOPICS)[n % 3]} for n, t in enumerate(texts[::2])]
    return [
        {"prompt": a, "completion": f" {b}"} for a, b in zip(texts[::2], texts[1::2], strict=True)
    ]


def load(name, folder):
    model, report = zoo.auto_class(name).from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    return model.eval()


def plain_loss(name, model, *, with_router):
    """Each row alone, by the model's own loss, weighted by its targets."""
    words, total, count = tiny.tokenizer(encoder=name in zoo.ENCODERS), 0, 0
    config = model.config.get_text_config()
    options = {} if name in zoo.ENCODERS else {"use_cache": False}
    if hasattr(config, "output_router_logits"):
        options["output_router_logits"] = with_router
    for row in rows_for(name):
        if name in zoo.ENCODERS:
            ids = torch.tensor([words(row["text"])["input_ids"]])
            labels = torch.tensor([sorted(tiny.TOPICS).index(row["label"])])
        else:
            ids = torch.tensor([words(row["prompt"] + row["completion"] + "</s>")["input_ids"]])
            labels = ids.clone()
            labels[0, : len(words(row["prompt"])["input_ids"])] = -100
        targets = int((labels >= 0).sum())
        total = total + targets * model(input_ids=ids, labels=labels, **options).loss
        count += targets
    return total / count


@torch.no_grad()
def plain_predictions(name, model):
    words, results = tiny.tokenizer(encoder=name in zoo.ENCODERS), []
    model.config.get_text_config().output_router_logits = False
    for row in rows_for(name):
        inputs = words(row.get("text") or row["prompt"], return_tensors="pt")
        if name in zoo.ENCODERS:
            results.append(sorted(tiny.TOPICS)[model(**inputs).logits.argmax()])
        else:
            ids = model.generate(**inputs, do_sample=False, max_new_tokens=3)
            written = ids[0, inputs["input_ids"].shape[1] :]
            results.append(words.decode(written, skip_special_tokens=True).strip(" "))
    return results


def predictions(run, name):
    results = tunewell.predict(run, rows_for(name), max_new_tokens=3)
    return [result.get("label", result.get("text")) for result in results]


def assert_came_out_whole(run, folder):
    before, after = (
        json.loads(Path(f, "config.json").read_text()) for f in (folder, run.path / "model")
    )
    for key in ("architectures", "output_router_logits"):
        assert after.get(key) == before.get(key)
    assert (run.path / "model/preprocessor_config.json").read_text() == "{}"


@pytest.fixture
def folder(name):
    path = zoo.save(Path("base").absolute(), name)
    Path(path, "preprocessor_config.json").write_text("{}")
    return path


@pytest.mark.parametrize("name", zoo.ALL)
def test_full_fine_tuning(name, folder):
    # After a long step, a delta net's gradient moves by percents with the weights' last bits.
    rate = RATE / 10 if name.startswith(("qwen3_5", "qwen3_next")) else RATE
    run = tiny.train(folder, rows_for(name), SGD, f"train.learning_rate={rate}")
    model = load(name, folder)
    for loss, norm in zip(tiny.steps(run), tiny.steps(run, "grad_norm"), strict=True):
        model.zero_grad()
        expected = plain_loss(name, model, with_router=True)
        expected.backward()
        trained = [weight for weight in model.parameters() if weight.grad is not None]
        assert loss == pytest.approx(expected.item(), rel=1e-4)
        total_norm = torch.nn.utils.get_total_norm([weight.grad for weight in trained])
        assert norm == pytest.approx(total_norm.item(), rel=2e-3)
        for weight in trained:
            weight.data -= rate * weight.grad
    saved = load(name, run.path / "model")
    assert tiny.relative_error(saved.state_dict(), model.state_dict()) < 1e-4
    assert predictions(run, name) == plain_predictions(name, saved)
    assert_came_out_whole(run, folder)


@pytest.mark.parametrize("name", zoo.ALL)
def test_lora(name, folder):
    run = tiny.train(folder, rows_for(name), SGD, "lora={}")
    base = load(name, folder)
    assert tiny.steps(run)[0] == pytest.approx(
        plain_loss(name, base, with_router=True).item(), rel=2e-5
    )
    auto = peft.AutoPeftModelForCausalLM
    if name in zoo.ENCODERS:
        auto = peft.AutoPeftModelForSequenceClassification
    model = auto.from_pretrained(run.path / "model", attn_implementation="eager").eval()
    adapters = {key: weight for key, weight in model.named_parameters() if ".lora_B." in key}
    assert adapters and [key for key, weight in adapters.items() if not weight.any()] == []
    has_experts = any(
        weight.ndim == 3 and "expert" in key for key, weight in base.named_parameters()
    )
    assert any(".experts." in key for key in adapters) == has_experts

    loss = plain_loss(name, model, with_router=False).item()
    assert tunewell.eval(run, rows_for(name))["loss"] == pytest.approx(loss, rel=2e-5)
    assert predictions(run, name) == plain_predictions(name, model)
    merged = tunewell.merge(run)
    after = plain_loss(name, load(name, merged.path / "model"), with_router=False).item()
    assert after == pytest.approx(loss, rel=1e-4)
    assert_came_out_whole(merged, folder)
