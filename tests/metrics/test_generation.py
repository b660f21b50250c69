"""Generation metrics, against the reference implementations and in a run."""

import json
import random

import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

import tiny
import tunewell
from tunewell.metrics import generation
from tunewell.tasks import generation_eval


@given(st.integers(0, 2**32))
def test_the_scores_are_sacrebleus_and_rouges(seed):
    rng = random.Random(seed)
    answers = [tiny.sentence(rng, tiny.WORDS[:9]) for _ in range(5)]
    references = [
        [tiny.sentence(rng, tiny.WORDS[:9]) for _ in range(rng.randint(1, 3))] for _ in answers
    ]
    scores = generation.generation_metrics(answers, references, np.arange(5))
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
    assert generation.rouge_l(answer, reference) == pytest.approx(expected)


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
