"""Translation models with language codes, beside transformers used as their own pages say."""

import json
import string
from pathlib import Path

import pytest
import sentencepiece
import torch
import transformers

import tiny
import tunewell

WORDS = {"one": "eins", "two": "zwei", "three": "drei", "four": "vier"}
ROWS = [{"prompt": source, "response": target} for source, target in WORDS.items()]
LETTERS = ["<s>", "<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]
# The source's code, the target's code, and the argument by which `generate` is told the latter.
KINDS = {
    "nllb": ("ita_Latn", "deu_Latn", "forced_bos_token_id"),
    "m2m100": ("it", "de", "forced_bos_token_id"),
    "mbart": ("it_IT", "de_DE", "decoder_start_token_id"),
    "mbart50": ("it_IT", "de_DE", "forced_bos_token_id"),
}
SIZES = {
    "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2,
    "decoder_attention_heads": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "dropout": 0.0,
    "attention_dropout": 0.0, "encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0,
    "max_position_embeddings": 64, "init_std": 0.3, "forced_eos_token_id": None,
}  # fmt: skip


def tokenizer_of(kind, **languages):
    numbered = {token: number for number, token in enumerate(LETTERS)}
    if kind == "nllb":
        return transformers.NllbTokenizer(vocab=numbered, merges=[], **languages)
    if kind == "m2m100":
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([" ".join(string.ascii_lowercase)] * 9),
            model_prefix="pieces", model_type="char", minloglevel=2, vocab_size=30,
        )  # fmt: skip
        Path("vocab.json").write_text(json.dumps(numbered))
        return transformers.M2M100Tokenizer("vocab.json", "pieces.model", **languages)
    scored = [(token, 0.0) for token in LETTERS]
    if kind == "mbart":
        return transformers.MBartTokenizer(vocab=scored, **languages)
    return transformers.MBart50Tokenizer(vocab=scored[1:], **languages)


def save(kind, folder="base", **languages):
    tokenizer = tokenizer_of(kind, **languages)
    start = {"decoder_start_token_id": 2} if kind == "mbart50" else {}
    config = transformers.AutoConfig.for_model(
        "mbart" if "mbart" in kind else "m2m_100", vocab_size=len(tokenizer) + 120, **SIZES, **start
    )
    torch.manual_seed(1)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(Path(folder).absolute())


def keys_of(kind):
    source, target, _ = KINDS[kind]
    return f"data.source_language={source}", f"data.target_language={target}"


def texts(results):
    return [result["text"] for result in results]


def generate(folder, inputs, tokenizer, **options):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    written = model.generate(**inputs, max_new_tokens=8, **options)[:, 1:]
    written = written[:, 1:] if model.generation_config.forced_bos_token_id or "forced_bos_token_id" in options else written  # fmt: skip
    return [text.strip(" ") for text in tokenizer.batch_decode(written, skip_special_tokens=True)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.integration
def test_the_loss_and_the_translations_are_those_of_transformers(kind):
    base, (source, target, argument) = save(kind), KINDS[kind]
    keys = "train={steps: 60, learning_rate: 0.03}", "data.eval=train.jsonl", "eval={every: 60, metric: exact_match}"  # fmt: skip
    run = tiny.train(base, ROWS, *keys_of(kind), *keys)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base, src_lang=source, tgt_lang=target)
    inputs = tokenizer(list(WORDS), text_target=list(WORDS.values()), padding=True, return_tensors="pt")  # fmt: skip
    labels = inputs.pop("labels")
    loss = transformers.AutoModelForSeq2SeqLM.from_pretrained(base)(**inputs, labels=labels).loss
    assert tiny.steps(run)[0] == pytest.approx(loss.item(), rel=1e-5)

    assert run.summary["eval/exact_match"] == 1
    assert texts(tunewell.predict(run, ROWS, max_new_tokens=8)) == list(WORDS.values())
    code = tokenizer.get_lang_id(target) if kind == "m2m100" else tokenizer.convert_tokens_to_ids(target)  # fmt: skip
    assert generate(run.path / "model", inputs, tokenizer, **{argument: code}) == list(WORDS.values())  # fmt: skip

    # The saved model needs to be told nothing.
    saved = transformers.AutoTokenizer.from_pretrained(run.path / "model")
    own_inputs = saved(list(WORDS), padding=True, return_tensors="pt")
    assert own_inputs["input_ids"].tolist() == inputs["input_ids"].tolist()
    assert generate(run.path / "model", own_inputs, saved) == list(WORDS.values())

    # The untuned model is run likewise, also by beam search.
    for beams in (1, 2):
        ours = tunewell.predict(base, ROWS, *keys_of(kind), f"eval.beams={beams}", max_new_tokens=8)
        assert texts(ours) == generate(base, inputs, tokenizer, num_beams=beams, **{argument: code})


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_with_language_codes_is_refused_without_them(kind):
    base = save(kind)
    for keys in ((), keys_of(kind)[:1], keys_of(kind)[1:]):
        with pytest.raises(tunewell.Refused, match="must be told the language"):
            tiny.prepared(base, ROWS, *keys)
    with pytest.raises(tunewell.Refused, match="must be told the language"):
        list(tunewell.predict(base, ROWS))
    with pytest.raises(tunewell.Refused, match="has no language 'a'"):  # which is a token
        tiny.prepared(base, ROWS, *keys_of(kind), "data.target_language=a")


def test_codes_that_contradict_the_columns_are_refused():
    base, rows = save("nllb", src_lang="eng_Latn", tgt_lang="deu_Latn"), [{"en": "a", "de": "b"}]
    assert tiny.prepared(base, rows, "data.columns={prompt: en, response: de}")
    with pytest.raises(tunewell.Refused, match="go from de to en, but the language codes go from"):
        tiny.prepared(base, rows, "data.columns={prompt: de, response: en}")


def test_the_token_cache_tells_tokenizers_apart_by_their_settings():
    for target in ("fra_Latn", "deu_Latn"):
        ready = tiny.prepared(save("nllb", src_lang="eng_Latn", tgt_lang=target), ROWS)
        assert ready.job.data.target_language == target
        assert ready.task.describe(tiny.examples(ready)[0])["supervised"].startswith(target)


def test_an_adapter_keeps_its_languages_and_may_add_one():
    keys = "data={source_language: eng_Latn, target_language: gsw_Latn, added_tokens: [gsw_Latn]}"
    run = tiny.train(save("nllb"), ROWS, keys, "lora={}", "train.steps=2")
    answers = texts(tunewell.predict(run, ROWS, max_new_tokens=4))
    assert not any(text.startswith("gsw_Latn") for text in answers)
    assert texts(tunewell.predict(tunewell.merge(run), ROWS, max_new_tokens=4)) == answers
    assert tiny.prepared(str(run.path), ROWS).job.data.target_language == "gsw_Latn"
