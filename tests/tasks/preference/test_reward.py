import json
from pathlib import Path

import pytest
import torch
import transformers
import trl

import contract
import tiny
import tunewell
import with_trl

TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
SCORER = transformers.AutoModelForSequenceClassification
LEARNS = "task=reward", "train={steps: 15, batch_size: 8, learning_rate: 0.003}"


def as_chats(rows):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return [{k: [{"role": roles[k], "content": v.strip()}] for k, v in r.items()} for r in rows]


@pytest.mark.parametrize("template", [None, TURNS], ids=["text", "chat"])
def test_losses_and_gradients_equal_trls(model, template):
    rows = as_chats(tiny.preferences(6)) if template else tiny.preferences(6)
    job = model("llama", config=with_trl.CALM, template=template), rows, "task=reward"
    run = with_trl.train(*job, "compute.micro_batch_tokens=60")
    inputs = with_trl.inputs(with_trl.unmoved(*job), rows, SCORER)
    settings = trl.RewardConfig(**with_trl.settings(6))
    with_trl.assert_same_steps(run, trl.RewardTrainer(args=settings, **inputs))


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_it_learns_and_scores_single_answers_as_it_scores_pairs(model, kind):
    folder = model(kind, config=with_trl.CALM)
    run = tiny.train(folder, tiny.preferences(80), *LEARNS, "data.holdout=20")
    assert run.summary["eval/accuracy"] >= 0.95
    (row,) = tiny.preferences(1, seed=1)
    (pair,) = tunewell.predict(run, [row])
    singles = [{"prompt": row["prompt"], "response": row[side]} for side in ("chosen", "rejected")]
    scores = [result["score"] for result in tunewell.predict(run, singles)]
    assert scores == pytest.approx([pair["chosen_score"], pair["rejected_score"]], abs=1e-5)


@pytest.mark.parametrize("lora", [[], ["lora.rank=2"]], ids=["full", "lora"])
def test_its_run_is_a_reward_for_grpo(model, tmp_path, lora):
    folder = model("llama", config=with_trl.CALM, template=TURNS)
    judge = tiny.train(folder, tiny.preferences(16), *LEARNS, "train.steps=2", "name=judge", *lora)
    rewards = "grpo.rewards=[runs/judge, rewards.py:low_ids]"
    run = tiny.train(folder, contract.prompts(2), *contract.rewarded(tmp_path), rewards, "train.steps=1")  # fmt: skip
    merged = tunewell.merge(judge) if lora else judge
    plain, tokenizer = contract.plain(contract.CASES["reward"], merged)
    scores = []
    for prompt, ids, _ in json.loads(Path("answers.json").read_text()):
        text = f"user: {prompt}</s>assistant: {tokenizer.decode(ids, skip_special_tokens=True)}</s>"
        scores.append(plain(**contract.encoded(tokenizer, text)).logits)
    assert tiny.steps(run, "reward/judge") == pytest.approx([torch.cat(scores).mean().item()], abs=1e-5)  # fmt: skip


def test_a_run_that_gives_no_single_score_is_refused_as_a_reward(model):
    folder = model("bert", head=["a", "b"])
    with pytest.raises(tunewell.Refused, match="doesn't give one score"):
        tiny.prepared(model("llama"), contract.prompts(2), f"grpo.rewards={folder}")
