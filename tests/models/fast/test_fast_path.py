"""The fast path against plain transformers and PEFT, which see one example at a time."""

import random

import pytest
import torch
from safetensors.torch import load_file
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModelForSequenceClassification

import tiny
from networks import HAS_ONEDNN, assert_same, build, gradients, ours, plain_attention, theirs
from tunewell.models.batch import Batch
from tunewell.models.fast import check, logits
from tunewell.models.fast.attention import compiled, disentangled, dispatch, relative, tiled, tiles
from tunewell.models.loading import assembly
from tunewell.models.weights import lazy


@pytest.fixture
def without_own_packing(monkeypatch):
    monkeypatch.setattr(disentangled, "applies", lambda _: False)
    monkeypatch.setattr(relative, "applies", lambda _: False)


HEADLESS = ("granite", "cohere")  # transformers has no classifier for them
CASES = [(kind, "classify") for kind in tiny.ENCODERS | tiny.DECODERS if kind not in HEADLESS]
CASES += [(kind, "sft") for kind in tiny.DECODERS]


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize(("kind", "task"), CASES)
def test_loss_and_gradients_equal_the_plain_models(model, kind, task, lora, monkeypatch):
    monkeypatch.setattr(logits, "LOGITS_PER_CHUNK", 1)
    monkeypatch.setattr(logits, "MIN_ROWS", 20)
    network, plain, ready = build(model(kind), task, lora)
    expected = {"packing"} | ({"chunked-logits"} if task == "sft" else set())
    expected |= {"first-token"} if kind in ("bert", "distilbert", "roberta") else set()
    expected |= {"fused-attention"} if compiled.library() else set()
    expected |= {"linear"} if lora or HAS_ONEDNN else set()
    expected |= {"elementwise"} if kind in tiny.DECODERS and kind != "cohere" else set()
    expected |= {"gated"} if kind in tiny.DECODERS and kind != "gpt2" else set()
    assert set(network.fast_paths) == expected
    assert ready.splits["train"].lengths.min() > 4  # the window
    assert_same(ours(network, ready, upstream=0.3), theirs(plain, ready, upstream=0.3))


@pytest.mark.parametrize(
    ("kind", "without"),
    [
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("gemma2", {"sliding_window": 200}),
        ("gemma3_text", {"sliding_window": 200}),
        ("mistral", {"sliding_window": 200}),
        ("qwen2", {"sliding_window": 200}),
        ("modernbert", {"local_attention": 200}),
    ],
)
def test_the_windows_and_soft_caps_of_these_models_bite(model, kind, without):
    task = "classify" if kind in tiny.ENCODERS else "sft"
    with_it, without_it = (
        theirs(*build(folder, task)[1:]) for folder in (model(kind), model(kind, config=without))
    )
    assert tiny.relative_error(with_it[1], without_it[1]) > 1e-2


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_a_gated_layer_lets_go_of_two_wide_tensors(model, lora):
    network = build(model("llama"), "sft", lora)[0]
    layer, made = network.core.base_model.layers[0].mlp, []
    for hook in (layer.act_fn.register_forward_hook, layer.down_proj.register_forward_pre_hook):
        hook(lambda _, *seen: made.append(StorageWeakRef(seen[-1][0].untyped_storage())))
    output = layer(torch.ones(1, 20, layer.hidden_size, requires_grad=True))
    assert output.requires_grad and [each.expired() for each in made] == [True, True]


def test_pairs_keep_their_token_types(model):
    rows = [row | {"text_pair": "the sun"} for row in tiny.labelled(6)]
    network, plain, ready = build(model("bert"), "classify", rows=rows)
    expected = ready.spec.tokenizer(rows[0]["text"], "the sun")
    assert tiny.examples(ready)[0].fields["token_type_ids"].tolist() == expected["token_type_ids"]
    assert 1 in expected["token_type_ids"]
    assert_same(ours(network, ready), theirs(plain, ready))


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize(
    ("kind", "task"), [*((kind, "classify") for kind in tiny.WITH_OWN_ATTENTION), ("lfm2", "sft")]
)
@pytest.mark.usefixtures("without_own_packing")
def test_models_that_cannot_be_packed_are_right_by_the_fallback(model, kind, task, lora, capsys):
    network, plain, ready = build(model(kind), task, lora)
    assert not network.packed
    assert "Plain fallback" in capsys.readouterr().err
    assert_same(ours(network, ready), theirs(plain, ready))


@pytest.mark.parametrize("kind", tiny.WITH_OWN_ATTENTION)
@pytest.mark.usefixtures("without_own_packing")
@pytest.mark.integration
def test_models_that_cannot_be_packed_learn(model, kind):
    test = tiny.write("test.jsonl", tiny.labelled(30, seed=1))
    run = tiny.train(
        model(kind, config={"initializer_range": 0.05}), tiny.labelled(96), f"data.test={test}",
        "train.learning_rate=3e-3", "train.epochs=8",
    )  # fmt: skip
    assert run.summary["fast_path"] is False
    assert run.summary["test/accuracy"] > 0.9


@pytest.mark.parametrize("slow_to_check", [0, check.SLOW_TO_CHECK])
@pytest.mark.parametrize(("kind", "task"), [("distilbert", "classify"), ("llama", "sft")])
def test_a_leak_between_examples_fails_the_self_check(
    model, kind, task, slow_to_check, monkeypatch, capsys
):
    monkeypatch.setattr(check, "SLOW_TO_CHECK", slow_to_check)
    monkeypatch.setattr(compiled, "library", lambda: None)
    monkeypatch.setattr(Batch, "runs", property(lambda batch: [(sum(batch.lengths), 1)]))
    network, plain, ready = build(model(kind), task)
    assert not network.packed
    assert "Without packing: its" in capsys.readouterr().err
    assert_same(ours(network, ready), theirs(plain, ready))


def test_a_window_that_never_reaches_the_attention_fails_the_self_check(model, monkeypatch):
    attend = dispatch.attend
    monkeypatch.setattr(
        dispatch, "attend", lambda *a, **k: attend(*a, **k | {"sliding_window": None})
    )
    network, _, _ = build(model("mistral", config={"sliding_window": 200}), "sft")
    assert not network.packed


@pytest.mark.parametrize("kind", ["distilbert", "llama", "gemma2", "deberta"])
def test_an_examples_logits_do_not_depend_on_its_neighbours(model, kind):
    network, _, ready = build(model(kind), "classify")
    a, b, other = tiny.examples(ready)[:3]
    alone, beside_a, beside_other = (
        network(type(network).class_logits, Batch(group))[-1] for group in ([b], [a, b], [other, b])
    )
    torch.testing.assert_close(beside_a, alone)
    torch.testing.assert_close(beside_other, alone)


def test_the_fallback_for_logits_equals_the_plain_model(model, monkeypatch):
    monkeypatch.setattr(logits, "_loss_and_gradient", lambda scores, *_: (scores.sum(), scores))
    network, plain, ready = build(model("gemma2"), "sft")
    assert network.packed
    assert "chunked-logits" not in network.fast_paths
    assert_same(ours(network, ready), theirs(plain, ready))


@pytest.mark.parametrize(("kind", "task"), [("bert", "classify"), ("gemma3_text", "sft")])
def test_a_large_model_is_checked_on_a_proxy(model, kind, task, monkeypatch):
    monkeypatch.setattr(assembly, "LARGE", 0)
    network, plain, ready = build(model(kind), task, lora=True)
    assert network.packed
    assert_same(ours(network, ready), theirs(plain, ready))


@pytest.mark.parametrize(
    ("kind", "task", "config", "depth"),
    [
        ("bert", "classify", {}, 2),
        ("llama", "sft", {}, 2),
        ("qwen2", "sft", {"layer_types": None, "max_window_layers": 3}, 4),
    ],
)
def test_a_model_that_is_slow_to_check_is_checked_on_a_layer_of_each_kind(
    model, kind, task, config, depth, monkeypatch
):
    outcome, depths = check._outcome, set()

    def counted(network, *rest):
        depths.add(len(lazy.layers_of(network.core)))
        return outcome(network, *rest)

    monkeypatch.setattr(check, "SLOW_TO_CHECK", 0)
    monkeypatch.setattr(check, "_outcome", counted)
    network, plain, ready = build(model(kind, config=config | {"num_hidden_layers": 5}), task, True)
    assert network.packed and depths == {depth}
    assert_same(ours(network, ready), theirs(plain, ready))


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize(
    ("kind", "task"),
    [
        *((k, "classify") for k in ("bert", "deberta", "deberta-v2")),
        ("llama", "sft"),
        ("gpt2", "sft"),
    ],
)
def test_bf16_differs_from_fp32_by_rounding_only(model, kind, task, lora):
    network, plain, ready = build(model(kind), task, lora, precision="bf16")
    with torch.autocast("cpu", torch.bfloat16):
        loss = network(ready.task.loss, Batch(tiny.examples(ready)))
    loss.backward()
    got, expected = gradients(network.model), theirs(plain, ready)
    assert loss.item() == pytest.approx(expected[0], rel=0.02)
    assert 1e-4 < tiny.relative_error(got, expected[1]) < 0.1
    assert {grad.dtype for grad in got.values()} == {torch.float32}


@pytest.mark.usefixtures("without_own_packing")
def test_a_model_that_cannot_compute_in_bf16_runs_in_fp32_and_says_so(model, capsys):
    run = tiny.train(model("deberta"), tiny.labelled(6), "train.steps=1", "compute.precision=bf16")
    assert run.summary["compute/precision"] == "fp32"
    assert "can't compute in bf16" in capsys.readouterr().err


DROPPING = [("distilbert", "classify"), ("roberta", "classify"), ("deberta", "classify"),
            ("deberta-v2", "classify"), ("mpnet", "classify"), ("gpt2", "sft")]  # fmt: skip


@pytest.mark.parametrize(("kind", "task"), DROPPING)
def test_dropout_does_not_depend_on_how_a_step_is_split(model, kind, task):
    network, plain, ready = build(model(kind), task, dropout=0.2)
    whole = ours(network, ready)
    assert_same(ours(network, ready, [[example] for example in tiny.examples(ready)]), whole)
    assert tiny.relative_error(whole[1], theirs(plain.eval(), ready)[1]) > 0.1


@pytest.mark.parametrize(("kind", "task"), DROPPING)
def test_recomputation_gives_every_lora_b_the_same_gradient(model, kind, task):
    kept, recomputed = (
        ours(*build(model(kind), task, True, dropout=0.2, recompute=recompute)[::2])
        for recompute in (False, True)
    )
    assert_same(recomputed, kept)
    assert all(grad.any() for name, grad in recomputed[1].items() if "lora_B" in name)


def test_dropout_drops_its_share_and_keeps_the_mean(model):
    network, _, ready = build(model("distilbert"), "classify", dropout=0.25)
    examples, dropout = tiny.examples(ready), network.core.distilbert.embeddings.dropout
    ones = torch.ones(1, sum(map(len, examples)), 512)

    def dropped(step):
        return network(lambda *_: dropout(ones), Batch(examples, key=(0, step)))

    assert (dropped(1) == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert dropped(1).mean() == pytest.approx(1, abs=0.02)
    assert torch.equal(dropped(1), dropped(1))
    assert ((dropped(1) == 0) == (dropped(2) == 0)).float().mean() == pytest.approx(0.625, abs=0.01)


def test_attention_dropout_keeps_the_mean(model):
    network, _, ready = build(model("distilbert"), "classify")
    examples, module = tiny.examples(ready), network.core.distilbert.transformer.layer[0].attention
    ones = torch.ones(1, 64, sum(map(len, examples)), 8)
    mixed, _ = network(
        lambda *_: dispatch.attend(module, ones, ones, ones, None, dropout=0.3), Batch(examples)
    )
    assert mixed.mean() == pytest.approx(1, abs=0.02)
    assert mixed.std() > 0.1


def test_the_saved_model_has_the_plain_models_names_and_attention(model):
    run = tiny.train(model("bert", head=list(tiny.TOPICS)), tiny.labelled(8), "train.steps=1")
    source = load_file(f"{model('bert', head=list(tiny.TOPICS))}/model.safetensors")
    assert tiny.weights(run).keys() == source.keys()
    reloaded = AutoModelForSequenceClassification.from_pretrained(run.path / "model")
    assert reloaded.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("kind", "config", "lora"),
    [
        ("deberta", {}, False),
        ("deberta", {"max_relative_positions": 4, "pos_att_type": ["p2c"]}, True),
        ("deberta-v2", {"pos_att_type": ["c2p"]}, True),
        ("deberta-v2", {"position_buckets": 6, "share_att_key": True}, False),
        ("deberta-v2", {"relative_attention": False}, False),
    ],
)
def test_packed_deberta_equals_the_plain_model(model, kind, config, lora):
    rows = [
        row | {"text": " ".join([row["text"]] * (1 + i % 3))}
        for i, row in enumerate(tiny.labelled(9))
    ]
    network, plain, ready = build(model(kind, config=config), "classify", lora, rows=rows)
    assert network.packed
    assert len({-(-length // tiles.ROUND_TO) for length in ready.splits["train"].lengths}) > 1
    assert_same(ours(network, ready), theirs(plain, ready))


@pytest.mark.parametrize("seed", range(24))
def test_tiles_give_torchs_attention_and_its_gradients(seed, monkeypatch):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(tiles, "CAUSAL_ROWS", 32)
    monkeypatch.setattr(tiles, "MAX_SCORES", 3000)
    monkeypatch.setattr(tiled, "KEPT_UP_TO", 48)
    batch = Batch.of_lengths(draw.choices([1, 2, 15, 16, 17, 33, 64, 70, 101], k=7), "cpu")
    causal, window = draw.random() < 0.5, draw.choice([None, 5, 16, 40])
    softcap, first_only = draw.choice([None, 2.0]), not causal and draw.random() < 0.4
    form = tiles.Form(4, draw.choice([1, 2, 4]), causal, window, first_only, max_rows=48)
    tokens = sum(batch.lengths)
    shapes = [(7 if first_only else tokens, 4), *[(tokens, form.key_heads)] * 2]
    q, k, v = inputs = [torch.randn(*shape, 8, requires_grad=True) for shape in shapes]
    tiling = tiles.tiling.__wrapped__(tuple(batch.runs), form, torch.float32)
    laid_out = map(tiled.into_tiles, inputs, (tiling.queries, tiling.keys, tiling.keys))
    got = tiled.attend(tiling, *laid_out, None, softcap)
    expected = plain_attention(q, k, v, batch.lengths, causal, 1.0, window, softcap)
    upstream = torch.randn_like(got)
    torch.testing.assert_close(
        [got, *torch.autograd.grad(got, inputs, upstream)],
        [expected, *torch.autograd.grad(expected, inputs, upstream)],
        atol=1e-4,
        rtol=1e-4,
    )


def test_the_gradient_under_attention_dropout_is_the_derivative(model):
    network, _, _ = build(model("distilbert"), "classify")
    module = network.core.distilbert.transformer.layer[0].attention
    batch = Batch.of_lengths([3, 18], "cpu")
    inputs = [torch.randn(1, 2, 21, 2, dtype=torch.float64, requires_grad=True) for _ in range(3)]

    def mixed(*qkv):
        return network(lambda *_: dispatch.attend(module, *qkv, None, dropout=0.3)[0], batch)

    assert torch.autograd.gradcheck(mixed, inputs, fast_mode=True)
