"""Written answers: their scores against the reference implementations, and sampling."""

import json
import random
from collections import defaultdict
from unittest import mock

import numpy as np
import pytest
import sacrebleu
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

import tiny
import tunewell
from tunewell.generation import decoding, kv_cache
from tunewell.generation.generator import Prompt, Sampling
from tunewell.metrics import generation as answer_metrics
from tunewell.tasks import generation_eval


@given(st.integers(0, 2**32))
def test_the_scores_are_sacrebleus_and_rouges(seed):
    rng = random.Random(seed)
    answers = [tiny.sentence(rng, tiny.WORDS[:9]) for _ in range(5)]
    references = [
        [tiny.sentence(rng, tiny.WORDS[:9]) for _ in range(rng.randint(1, 3))] for _ in answers
    ]
    scores = answer_metrics.score_answers(answers, references, np.arange(5))
    streams = [[each[n] if n < len(each) else None for each in references] for n in range(3)]
    assert scores["chrf"].score() == pytest.approx(sacrebleu.corpus_chrf(answers, streams).score)
    assert scores["bleu"].score() == pytest.approx(sacrebleu.corpus_bleu(answers, streams).score)
    rouge = [
        RougeScorer(["rougeL"]).score_multi(true, text)["rougeL"].fmeasure
        for text, true in zip(answers, references, strict=True)
    ]
    assert scores["rouge_l"].score() == pytest.approx(np.mean(rouge))


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        ("我喜欢猫", "我喜欢狗。", 0.75),
        ("Привет мир", "привет, друг", 0.5),
        ("नमस्ते दुनिया", "नमस्ते", 2 / 3),
    ],
)
def test_rouge_reads_any_script(answer, reference, expected):
    assert answer_metrics.rouge_l(answer, reference) == pytest.approx(expected)


def test_rows_that_share_a_prompt_are_its_references_and_the_metric_chooses_the_model(model):
    rows = [
        {"prompt": p, "completion": c}
        for p, c in [("a day", " hot sun"), ("a day", " cold ice"), ("the", " rain  wind")]
    ]
    keys = "train={steps: 40, learning_rate: 0.01}", "data.eval=train.jsonl", "eval.every=10"
    run = tiny.train(model("llama"), rows, *keys, "eval.metric=chrf")
    texts = [result["text"] for result in tunewell.predict(run, rows[1:])]
    expected = sacrebleu.corpus_chrf(texts, [["hot sun", "rain  wind"], ["cold ice", None]]).score
    assert run.summary["eval/chrf"] == pytest.approx(expected) == max(tiny.steps(run, "eval/chrf"))
    assert (run.summary["eval/exact_match"], run.summary["verdict/rows"]) == (1, 2)
    assert tunewell.eval(run.path / "model", rows, "eval.metric=chrf")["chrf"] == pytest.approx(
        expected
    )


def test_every_turn_and_its_tool_calls_can_be_tested(model):
    call = {"type": "function", "function": {"name": "sun", "arguments": {"day": "a", "very": 1}}}
    turns = [("user", "hot"), ("assistant", None), ("tool", "ice"), ("assistant", "cold")]
    messages = [
        {"role": r, "content": c} if c else {"role": r, "content": "", "tool_calls": [call]}
        for r, c in turns
    ]
    rows, keys = [{"messages": messages}], ["data.template=chatml", "data.eval=train.jsonl"]
    run = tiny.train(
        model("llama"),
        rows,
        *keys,
        "train={steps: 80, learning_rate: 0.01}",
        "eval={metric: tool_calls, every: 80}",
    )
    assert (run.summary["before/eval/tool_calls"], run.summary["eval/tool_calls"]) == (0, 1)
    for turns, count in (("all", 2), ("last", 1)):
        result = tunewell.eval(
            run, rows, f"eval.turns={turns}", "eval.metric=exact_match", details=True
        )
        assert (len(result["samples"]), result["exact_match"]) == (count, 1)
    reordered = json.loads(
        json.dumps(call).replace('"day": "a", "very": 1', '"very": 1, "day": "a"')
    )
    assert generation_eval._calls({"tool_calls": [call]}) == generation_eval._calls(
        {"tool_calls": [reordered]}
    )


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
