"""The decoding loop, its sampling and its KV cache, against transformers' own generation."""

import random
from collections import defaultdict
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

import tiny
import tunewell
from tunewell.generation import decoding, kv_cache
from tunewell.generation.generator import Completion, Prompt, Sampling


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_samples_are_fixed_by_their_seed(model, kind):
    loaded, rows = tunewell.load(model(kind)), [{"prompt": "the day"}] * 3

    def texts(rows, **options):
        return [result["text"] for result in loaded.predict(rows, max_new_tokens=8, **options)]

    drawn = texts(rows, temperature=3, seed=1)
    assert drawn == texts(rows, temperature=3, seed=1) != texts(rows, temperature=3, seed=2)
    assert len(set(drawn)) == 3 and texts(rows[:1], temperature=3, seed=1) == drawn[:1]
    assert texts(rows, temperature=3, top_p=1e-6) == texts(rows)
    first, again = (
        "".join(tunewell.chat(model(kind), temperature=3, max_new_tokens=8)("a")) for _ in range(2)
    )
    assert first == again


def test_samples_follow_the_models_probabilities(model):
    plain = transformers.AutoModelForCausalLM.from_pretrained(model("llama"))
    prompts = [Prompt([5, 9], 1, [], Sampling(0.5, seed)) for seed in range(4000)]
    generated = [each.tokens_with_stop for each in decoding.decode(plain, prompts)]
    counts = np.bincount(np.ravel(generated), minlength=plain.config.vocab_size)
    expected = (plain(torch.tensor([[5, 9]])).logits[0, -1] / 0.5).softmax(0).detach().numpy()
    assert np.abs(np.cumsum(counts / 4000 - expected)).max() < 0.03  # Kolmogorov's bound at 0.1%


@pytest.mark.parametrize("kind", [*tiny.DECODERS, "mixtral", "deepseek_v3"])
def test_our_loop_reads_a_repeated_prompt_once_and_agrees_with_transformers(model, kind):
    plain = transformers.AutoModelForCausalLM.from_pretrained(model(kind))
    asked = [([5, 9, 300, 7, 8, 310], 9), ([301], 3), ([5, 9, 300, 7, 8, 310], 6)]
    expected = [
        plain.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=count, eos_token_id=1)[0, len(ids) :].tolist()
        for ids, count in asked
    ]  # fmt: skip
    shapes = []
    plain.get_input_embeddings().register_forward_pre_hook(lambda _, x: shapes.append(x[0].shape))
    completions = decoding.decode(plain, [Prompt(*each, [1]) for each in asked])
    assert [each.tokens for each in completions] == expected
    assert shapes == [(2, 6), *[(3, 1)] * 2, *[(2, 1)] * 3, *[(1, 1)] * 3]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", [*tiny.DECODERS, "mixtral", "deepseek_v3"])
def test_prompts_read_in_groups_after_their_shared_start_give_generates_logits(
    model, monkeypatch, kind, seed
):
    plain, rng = transformers.AutoModelForCausalLM.from_pretrained(model(kind)), random.Random(seed)
    monkeypatch.setattr(kv_cache, "TOKENS_A_PASS", {"cpu": 4})
    monkeypatch.setattr(kv_cache, "SPARE_TOKENS", 2)
    start = rng.choices(range(5, 300), k=rng.choice([0, 3, 9]))
    prompts = [
        Prompt(start + rng.choices(range(5, 300), k=length), rng.randint(1, 9), [-1])
        for length in rng.choices(range(1, 14), k=6)
    ]
    seen, add_tokens = defaultdict(list), decoding._add_tokens

    def record(logits, answers, is_decoder):
        for row, answer in zip(logits, answers, strict=True):
            seen[id(answer.prompt)].append(row)
        return add_tokens(logits, answers, is_decoder)

    monkeypatch.setattr(decoding, "_add_tokens", record)
    plain.generation_config.eos_token_id = None
    for prompt, completion in zip(prompts, decoding.decode(plain, prompts), strict=True):
        logits = plain(torch.tensor([prompt.ids + completion.tokens])).logits[
            0, len(prompt.ids) - 1 : -1
        ]
        torch.testing.assert_close(torch.stack(seen[id(prompt)]), logits, atol=1e-4, rtol=1e-4)


def test_a_shared_system_prompt_is_read_once_and_a_long_prompt_pads_no_other(model):
    plain = transformers.AutoModelForCausalLM.from_pretrained(model("llama"))
    prompts = [Prompt([7] * 30 + [9 + size] * size, 1, [1]) for size in (40, 2, 3)]
    shapes = []
    plain.get_input_embeddings().register_forward_pre_hook(lambda _, x: shapes.append(x[0].shape))
    decoding.decode(plain, prompts)
    assert shapes == [(1, 30), (2, 3), (1, 40)]


def test_a_lone_prompts_queries_that_share_a_key_head_are_stacked(model):
    plain = transformers.AutoModelForCausalLM.from_pretrained(model("llama"))
    heads, key_heads = plain.config.num_attention_heads, plain.config.num_key_value_heads
    assert heads > key_heads
    attend = torch.nn.functional.scaled_dot_product_attention
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", wraps=attend) as spy:
        decoding.decode(plain, [Prompt([7, 8, 9], 2, [-1])])
    assert spy.call_args.args[0].shape[:3] == (1, key_heads, heads // key_heads)


@pytest.mark.parametrize("kind", ["llama", "mamba"], ids=["our loop", "transformers' loop"])
def test_a_completion_says_why_it_ended_as_soon_as_it_does(model, kind):
    plain = transformers.AutoModelForCausalLM.from_pretrained(model(kind))
    plain.generation_config.eos_token_id = None
    sampling = Sampling(5.0, seed=0)
    (free,) = decoding.decode(plain, [Prompt([5, 9], 4, [0], sampling)])
    assert len(set(free.tokens)) == 4

    plain.generation_config.eos_token_id = free.tokens[3]
    finished = []
    prompts = [
        Prompt([5, 9], limit, [0], sampling, on_token=on_token, on_finish=finished.append)
        for limit, on_token in [(9, None), (2, None), (9, lambda _: False)]
    ]
    expected = [
        Completion(free.tokens[:3], "stop", stop_token=free.tokens[3]),
        Completion(free.tokens[:2], "length"),
        Completion(free.tokens[:1], "cancelled"),
    ]
    assert decoding.decode(plain, prompts) == expected
    assert finished == expected[::-1]
