import json

import pytest
import transformers

import networks
import tiny
import tunewell

PREFIX = "summarize: "
ARTICLES = [
    {"article": "hot sun " * n, "summary": "the day was hot " * (n % 3 + 1)} for n in (2, 30, 400)
]
KEYS = "data.columns.prompt=article", "data.max_length=20", f"data.prompt_prefix='{PREFIX}'"


def test_source_and_target_are_each_cut_as_the_tokenizer_cuts_them(model):
    ready = tiny.prepared(model("t5"), ARTICLES, *KEYS, "data.max_target_length=8")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model("t5"))
    assert not ready.skipped and ready.facts["truncated"] == 3
    for example, row in zip(tiny.examples(ready), ARTICLES, strict=True):
        source = tokenizer(PREFIX + row["article"], truncation=True, max_length=20)["input_ids"]
        target = tokenizer(text_target=row["summary"], truncation=True, max_length=8)["input_ids"]
        assert example.tokens.tolist() == source + target
        assert example.fields["loss_mask"].tolist() == [0] * len(source) + [1] * len(target)


@pytest.mark.parametrize("lora", [False, True])
def test_t5_trains_packed_with_the_plain_models_gradient(model, lora):
    network, plain, ready = networks.build(model("t5"), "sft", lora, recompute=lora)
    assert {"packing", "chunked-logits"} <= set(network.fast_paths)
    networks.assert_same(networks.ours(network, ready), networks.theirs(plain, ready))


def test_t5s_dropout_is_the_same_in_any_micro_batch(model):
    network, _, ready = networks.build(model("t5"), "sft", dropout=0.2)
    together = networks.ours(network, ready)
    networks.assert_same(
        networks.ours(network, ready, [[e] for e in tiny.examples(ready)]), together
    )
    assert together[0] != pytest.approx(networks.ours(network.eval(), ready)[0])


def test_beams_prefix_and_length_are_saved_and_long_sources_are_answered(model, caplog):
    keys = "eval={beams: 3, samples: 3}", "data.max_target_length=300", "train.steps=1"
    run = tiny.train(
        model("t5"), ARTICLES, *KEYS, *keys, f"data.eval={tiny.write('e.jsonl', ARTICLES)}"
    )
    folder = run.path / "model"
    saved = json.loads((folder / "generation_config.json").read_text())
    assert (saved["num_beams"], saved["max_length"], saved["prompt_prefix"]) == (3, 301, PREFIX)

    plain = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def theirs(**options):
        texts = [PREFIX + row["article"] for row in ARTICLES]
        inputs = tokenizer(texts, truncation=True, max_length=20, padding=True, return_tensors="pt")
        written = plain.generate(**inputs, max_new_tokens=6, **options)
        return [
            text.strip(" ") for text in tokenizer.batch_decode(written, skip_special_tokens=True)
        ]

    def ours(*overrides):
        return [
            row["text"] for row in tunewell.predict(run, ARTICLES, *overrides, max_new_tokens=6)
        ]

    assert ours() == theirs() and ours("eval.beams=1") == theirs(num_beams=1)
    assert tunewell.load(run)._predictor.generator.default_max_new_tokens == 300


def test_a_decoder_takes_a_prefix_but_no_target_length(model):
    ready = tiny.prepared(model("gpt2"), tiny.exchanges(2), KEYS[2])
    assert ready.task.describe(tiny.examples(ready)[0])["text"].startswith(PREFIX)
    with pytest.raises(tunewell.Refused, match="it is for encoder-decoders"):
        tiny.prepared(model("gpt2"), tiny.exchanges(2), "data.max_target_length=8")
