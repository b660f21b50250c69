"""LoRA's targets, its variants, and the rows of chat tokens that a base model has not learned."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import networks
import tiny
import tunewell
import zoo
from tunewell import Refused
from tunewell.cli import views
from tunewell.models.batch import Batch
from tunewell.models.loading import model_loading

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def adapted(run):
    names = [key.partition(".lora_")[0] for key in tiny.weights(run) if ".lora_A" in key]
    return {
        name.rpartition("layers.1.")[2].removesuffix(".base_layer")
        for name in names
        if "layers.1." in name
    }


@pytest.mark.parametrize(
    ("lora", "layers"),
    [
        ("{targets: [experts, o_proj]}", {"mlp.experts", "self_attn.o_proj"}),
        ("{targets: experts.down_proj}", {"mlp.experts"}),
        ("{targets: shared_experts.down_proj}", {"mlp.shared_experts.down_proj"}),
        ("{targets: [down_proj], variant: dora}", {"mlp.shared_experts.down_proj"}),
    ],
)
def test_targets_can_name_experts(model, lora, layers, capsys):
    run = tiny.train(model("deepseek_v3"), tiny.exchanges(4), "train.steps=2", f"lora={lora}")
    assert adapted(run) == layers
    assert ("The experts stay frozen" in capsys.readouterr().err) == ("dora" in lora)
    assert tunewell.merge(run).state == "succeeded"


def test_plan_says_what_is_adapted(model):
    job = f"model={model('mixtral')}", f"data.train={tiny.write('a.jsonl', tiny.exchanges(4))}"
    facts = tunewell.plan(*job, "lora.rank=2", measure=False)
    run = tunewell.train(*job, "lora.rank=2", "train.steps=1")
    assert facts["adapted"]["weights"] == sum(w.numel() for w in tiny.weights(run).values())
    assert "o_proj, experts.gate_up_proj, experts.down_proj; about" in views.plan(facts)
    with pytest.raises(Refused, match=r"no layer expert\. Did you mean"):
        tunewell.plan(*job, "lora.targets=expert", measure=False)


@pytest.mark.parametrize("variant", ["dora", "rslora"])
def test_a_variant_has_pefts_gradients_merges_and_trains_on(model, variant):
    network, plain, ready = networks.build(model("llama"), "sft", True, f"lora.variant={variant}")
    assert getattr(plain.peft_config["default"], f"use_{variant}")
    networks.assert_same(networks.ours(network, ready), networks.theirs(plain, ready))

    keys = f"lora.variant={variant}", "train={steps: 3, learning_rate: 0.01}"
    run = tiny.train(model("llama"), tiny.exchanges(4), *keys)
    losses = [tunewell.eval(each, "train.jsonl")["loss"] for each in (run, tunewell.merge(run))]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5) and losses[0] < tiny.steps(run)[0]
    assert tiny.prepared(str(run.path), "train.jsonl", "lora={}").job.lora.variant == variant


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_dora_starts_alike_on_a_model_that_is_loaded_lazily(model, kind):
    ready = tiny.prepared(model(kind), tiny.exchanges(4), "lora.variant=dora")
    eager, lazy = (
        model_loading.for_training(
            ready.spec, torch.float32, job=ready.job, targets=ready.task.targets, lazily=flag
        )
        for flag in (False, True)
    )
    lengths = [{k: v for k, v in m.state_dict().items() if "magnitude" in k} for m in (eager, lazy)]
    assert lengths[0] and tiny.relative_error(*lengths) < 1e-6


def test_the_fast_paths_honour_disable_adapter(model):
    network, plain, ready = networks.build(
        model("llama"), "sft", True, "data.added_tokens=[winter]"
    )
    batch = Batch(tiny.examples(ready), "cpu")
    with torch.no_grad():
        for adapter in (network.model, plain):
            for name, weight in adapter.named_parameters():
                weight += "trainable_tokens_delta" in name
        with network.model.disable_adapter(), plain.disable_adapter():
            disabled = network(ready.task.loss, batch).item()
            expected = sum(
                networks.token_loss(plain, torch.tensor(e.tokens.tolist())[None], torch.tensor(e.fields["loss_mask"].tolist())[None], 0)
                for e in batch.examples
            )  # fmt: skip
        assert disabled == pytest.approx(expected.item(), rel=1e-5)
        assert "linear" in network.fast_paths
        assert network(ready.task.loss, batch).item() != pytest.approx(disabled, rel=1e-3)


@pytest.mark.parametrize(
    ("untrained", "own_template"),
    [(torch.zeros_like, CHATML), (lambda row: torch.full_like(row, 0.1), None)],
    ids=["zeros and the model's template", "equal rows and the job's template"],
)
def test_a_base_models_untrained_chat_tokens_are_trained_so_that_it_stops(
    model, untrained, own_template
):
    specials = ("<|im_start|>", "<|im_end|>", "<|unused|>")
    base = shutil.copytree(
        model("qwen2", template=own_template, specials=specials), Path("base").absolute()
    )
    job = base, [{"prompt": "hot", "completion": "sun"}], "lora.rank=4"
    if own_template is None:
        job += ("data.template=chatml",)
    assert not any("tokens" in key for key in tiny.weights(tiny.train(*job, "train.steps=1")))

    weights = {name: w.clone() for name, w in load_file(base / "model.safetensors").items()}
    for table in (weights["model.embed_tokens.weight"], weights["lm_head.weight"]):
        table[-3:] = untrained(table[-3:])
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    run = tiny.train(*job, "train={steps: 60, learning_rate: 0.02}")
    ids = json.loads((run.path / "model/adapter_config.json").read_text())[
        "trainable_token_indices"
    ]
    assert [len(rows) for rows in ids.values()] == [2, 2]
    for each in (run, tunewell.merge(run)):
        assert tunewell.predict(each, ["hot"], max_new_tokens=9) == [{"text": "sun"}]


def test_the_routers_loss_is_the_same_in_any_micro_batches():
    job = zoo.save(Path("base").absolute(), "mixtral+router"), tiny.exchanges(8), "train.steps=2"
    whole, apart = (tiny.train(*job, f"compute.micro_batch_tokens={n}") for n in (1024, 8))
    for key in ("loss", "router_loss", "grad_norm"):
        assert tiny.steps(apart, key) == pytest.approx(tiny.steps(whole, key), rel=1e-5)
    without = tiny.steps(whole)[0] - tiny.steps(whole, "router_loss")[0]
    config = Path(job[0]) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"router_aux_loss_coef": 0.0}))
    assert tiny.steps(tiny.train(*job))[0] == pytest.approx(without, rel=1e-5)
    assert without < tiny.steps(whole)[0] - 0.1


def test_evaluating_does_not_pack_a_model_whose_convolution_leaks(model, capsys, monkeypatch):
    def verdict(folder):
        tunewell.eval(folder, tiny.exchanges(6), "compute.precision=fp32")
        return capsys.readouterr().err

    assert "Plain fallback" in verdict(model("lfm2", config={"initializer_range": 0.02}))
    monkeypatch.setattr("tunewell.models.fast.packing._convolves", lambda _: False)
    assert "its gradients were off" in verdict(model("lfm2", config={"initializer_range": 0.05}))
