"""Generation means the same in evaluation, GRPO, `predict`, `chat` and the saved model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import published
import tiny
import tunewell
from tunewell.generation import decoding
from tunewell.generation.generator import Prompt, Sampling
from tunewell.generation.sampling import sample

ROWS = [{"prompt": "the day", "completion": " hot sun hot sun hot sun"}]
ADJUSTMENTS = {
    "repetition_penalty": 50.0, "no_repeat_ngram_size": 2, "encoder_no_repeat_ngram_size": 1,
    "min_new_tokens": 30, "suppress_tokens": list(range(4, 200)), "bad_words_ids": [[260]],
    "forced_eos_token_id": 3, "exponential_decay_length_penalty": [1, 5.0],
}  # fmt: skip


def with_generation_settings(folder, **settings):
    shutil.copytree(folder, "base")
    file = Path("base/generation_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | settings | {"_from_model_config": False}))  # fmt: skip
    return "./base"


@pytest.mark.parametrize("kind", ["llama", "t5"])
@pytest.mark.integration
def test_a_tuned_model_repeats_what_it_has_learned_whatever_its_base_forbids(model, kind):
    base = with_generation_settings(model(kind), **ADJUSTMENTS)
    keys = "train={steps: 60, learning_rate: 0.02, dropout: 0}", "eval={every: 60, metric: exact_match}"  # fmt: skip
    run = tiny.train(base, ROWS, "data.eval=train.jsonl", *keys)
    expected = ROWS[0]["completion"].strip()
    assert run.summary["eval/exact_match"] == 1
    assert tunewell.predict(run, ROWS)[0]["text"] == expected
    assert "".join(tunewell.chat(run)("the day")) == expected

    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.path / "model")
    inputs = tokenizer("the day", return_tensors="pt")
    (generated,) = auto.from_pretrained(run.path / "model").generate(**inputs, max_new_tokens=30)
    assert tokenizer.decode(generated, skip_special_tokens=True).endswith(expected)


@pytest.mark.parametrize("lockstep", [False, True], ids=["alone", "through generate"])
@pytest.mark.parametrize("kind", ["llama", "mamba"])
def test_samples_and_greedy_answers_ignore_the_models_own_adjustments(model, kind, lockstep, monkeypatch):  # fmt: skip
    plain = transformers.AutoModelForCausalLM.from_pretrained(model(kind))
    if lockstep:
        monkeypatch.setattr(decoding, "_takes_our_loop", lambda _: False)
    prompts = [Prompt([5, 9], 12, [3], each) for each in (None, Sampling(1.0, 1))]
    expected = decoding.decode(plain, prompts)
    plain.generation_config.update(**ADJUSTMENTS)
    assert decoding.decode(plain, prompts) == expected
    assert plain.generation_config.no_repeat_ngram_size == 2


def test_evaluation_stops_at_the_models_own_end_tokens(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model("llama"))
    ids = tokenizer("the day", return_tensors="pt")["input_ids"]
    plain = transformers.AutoModelForCausalLM.from_pretrained(model("llama"))
    answer = plain.generate(ids, max_new_tokens=3)[0, -3:].tolist()
    base = with_generation_settings(model("llama"), eos_token_id=[3, answer[2]])
    expected = tokenizer.decode(answer[: answer.index(answer[2])]).strip()

    scores = tunewell.eval(base, ROWS, "eval.metric=chrf", details=True)
    run = tiny.train(base, ROWS, "data.eval=train.jsonl", "eval.samples=1", "train.steps=1")
    before = json.loads((run.path / "before.json").read_text())
    assert scores["samples"][0]["text"] == before["samples"][0]["text"] == expected
    assert tunewell.predict(base, ROWS)[0]["text"].strip() == expected


@pytest.mark.integration
def test_evaluation_scores_the_whole_answer_of_a_model_that_runs_on(caplog):
    base = tiny.save("endless", "llama", config={"max_position_embeddings": 512})
    network = transformers.AutoModelForCausalLM.from_pretrained(base)
    network.lm_head.weight.data[network.config.eos_token_id] = 0  # so it is never the likeliest
    network.save_pretrained(base)
    (sample,) = tunewell.eval(base, ROWS, "eval.metric=chrf", details=True)["samples"]
    assert sample["text"] == tunewell.predict(base, ROWS)[0]["text"].strip()
    assert "cut off at the default length" in caplog.text


def test_generate_lets_each_answer_reach_the_models_limit_whatever_the_other_prompts(
    model, monkeypatch
):
    plain = transformers.AutoModelForCausalLM.from_pretrained(
        model("gpt2", config={"n_positions": 16})
    )
    plain.generation_config.eos_token_id = None
    prompts = [Prompt(list(range(5, 5 + length)), 30, [0]) for length in (2, 12)]
    expected = decoding.decode(plain, prompts, 16)
    monkeypatch.setattr(decoding, "_takes_our_loop", lambda _: False)
    assert decoding.decode(plain, prompts, 16) == expected
    assert [len(each.tokens) for each in expected] == [14, 4]
    assert [each.finish_reason for each in expected] == ["length", "length"]


def test_a_translator_answers_each_line_of_a_chat_alone(model):
    answer = tunewell.chat(model("t5"), max_new_tokens=6)
    lines = ["the day was hot", "cold snow"]
    alone = tunewell.predict(model("t5"), [{"prompt": line} for line in lines], max_new_tokens=6)
    assert ["".join(answer(line)) for line in lines] == [result["text"] for result in alone]


@pytest.mark.parametrize("seed", range(5))
def test_the_cuts_of_sampling_are_those_of_transformers(seed):
    rng = np.random.default_rng(seed)
    logits = torch.from_numpy(rng.normal(0, 2, 40)).float()
    top_k, top_p, min_p = int(rng.integers(1, 30)), rng.uniform(0.5, 1), rng.uniform(0, 0.1)
    warpers = transformers.LogitsProcessorList([
        transformers.TemperatureLogitsWarper(1.5), transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p),
    ])  # fmt: skip
    sampling = Sampling(1.5, 0, top_p, top_k, min_p)
    drawn = [int(sample(logits, sampling, u)) for u in np.arange(0.5, 400) / 400]
    expected = warpers(None, logits[None]).softmax(1)[0].numpy()
    assert np.bincount(drawn, minlength=40) / 400 == pytest.approx(expected, abs=1.01 / 400)


@pytest.mark.parametrize("kind", ["llama", "mamba"])
def test_a_repetition_penalty_is_that_of_transformers_and_of_its_prompt_alone(model, kind):
    plain = transformers.AutoModelForCausalLM.from_pretrained(model(kind))
    prompts = [Prompt([5, 9], 20, [3], repetition_penalty=each) for each in (1.0, 1.8)]
    expected = [
        plain.generate(torch.tensor([[5, 9]]), max_new_tokens=20, repetition_penalty=each)[0, 2:]
        for each in (1.0, 1.8)
    ]
    generated = [each.tokens_with_stop for each in decoding.decode(plain, prompts)]
    assert generated == [each.tolist() for each in expected]


def test_reasoning_that_is_cut_off_leaves_the_answer_empty(model, caplog):
    asked = [{"role": "user", "content": "hot"}]
    reply = {"role": "assistant", "content": "ice", "reasoning": "sun sand rain wind snow"}
    base = published.language_model(model, "qwen3_thinking_2507")
    run = tiny.train(base, [{"messages": [*asked, reply]}], "train={steps: 60, learning_rate: 0.02}")  # fmt: skip
    rows = [{"messages": asked}]
    assert tunewell.predict(run, rows)[0] == {"text": "ice", "reasoning": reply["reasoning"]}
    assert "".join(tunewell.chat(run)("hot")) == "ice"
    assert list(tunewell.predict(run, rows, max_new_tokens=2)) == [{"text": "", "reasoning": "sun sand"}]  # fmt: skip
    assert "still reasoning when it stopped" in caplog.text
    assert "".join(tunewell.chat(run, max_new_tokens=2)("hot")) == ""
    assert "cut off before the answer began" in caplog.text


@pytest.mark.parametrize("lora", ["null", "{}"])
def test_the_saved_template_has_the_prompt_prefix_once(model, lora):
    keys = "data.template=chatml", "data.prompt_prefix='Colour: '", f"lora={lora}", "train.steps=1"
    first = tiny.train(model("llama"), ROWS, *keys)
    second = tiny.train(first.path, ROWS, "train.steps=1")
    asked = [{"role": "user", "content": "teal"}]
    for run in (first, second):
        tokenizer = transformers.AutoTokenizer.from_pretrained(run.path / "model")
        text = tokenizer.apply_chat_template(asked, tokenize=False)
        assert text == "<|im_start|>user\nColour: teal<|im_end|>\n"
    ready = tiny.prepared(str(first.path), ROWS, "data.prompt_prefix=''")
    assert "Colour" not in ready.task.describe(tiny.examples(ready)[0])["text"]
