import json
import random
from pathlib import Path

import pytest
import torch
import transformers
import trl
from trl import rewards as their_rewards

import contract
import tiny
import tunewell
import with_trl
from tunewell.tasks.grpo import built_in_rewards
from tunewell.tasks.grpo.task import Grpo

TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
SMALL = "task=grpo", "grpo={samples: 4, max_new_tokens: 5}"


@pytest.fixture(scope="module")
def brief(model, tmp_path_factory):
    """A model whose answers end at different lengths."""
    folder = tmp_path_factory.mktemp("brief")
    tiny.save(folder, "llama", config=with_trl.CALM)
    network = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        network.model.embed_tokens.weight[:, 0] = 0.3
        network.lm_head.weight[3, 0] = 1.5
    network.save_pretrained(folder)
    return str(folder)


def low_ids(completion_ids, **_):
    return [-sum(ids) / 1000 for ids in completion_ids]


def even_start(completion_ids, applies, **_):
    return [ids[0] % 2 if own else None for ids, own in zip(completion_ids, applies, strict=True)]


def recorder(calls):
    def record(**arguments):
        calls.append(arguments)
        return [0] * len(arguments["prompts"])

    return record


@pytest.mark.parametrize(
    ("lora", "kl", "temperature", "tokens"),
    [(False, 0, 1, 4096), (False, 2, 0.7, 30), (True, 2, 1.3, 30)],
)
def test_losses_gradients_and_figures_equal_trls(brief, lora, kl, temperature, tokens):
    """TRL is handed our samples."""
    rows = [row | {"applies": n > 0} for n, row in enumerate(contract.prompts(3))]
    job = brief, rows, *SMALL, *["lora={rank: 4, alpha: 64}"] * lora
    calls, functions, weights = [], [low_ids, even_start], [1.0, 0.25]
    own = {"kl": kl, "temperature": temperature, "weights": [*weights, 0]}
    own["rewards"] = [*functions, recorder(calls)]
    run = with_trl.train(*job, f"compute.micro_batch_tokens={tokens}", grpo=own)

    def replay(prompts, trainer):
        call, answers = calls[trainer.state.global_step], {}
        for prompt, ids in zip(call["prompts"], call["completion_ids"], strict=True):
            answers.setdefault(prompt, []).append(ids)
        prompt_ids = trainer.processing_class(prompts)["input_ids"]
        ids = [answers[prompt].pop() for prompt in prompts]
        return {"prompt_ids": prompt_ids, "completion_ids": ids, "logprobs": None}

    settings = trl.GRPOConfig(
        **with_trl.settings(12), num_generations=4, max_completion_length=5, beta=kl,
        temperature=temperature, reward_weights=weights,
    )  # fmt: skip
    inputs = with_trl.inputs(with_trl.unmoved(*job, "grpo.rewards=length"), rows)
    trainer = trl.GRPOTrainer(reward_funcs=functions, args=settings, rollout_func=replay, **inputs)
    with_trl.assert_same_steps(run, trainer)
    names = {
        "reward": "reward", "reward/even_start": "rewards/even_start/mean", "length": "completions/mean_length",
        "cut_off": "completions/clipped_ratio", "no_spread": "frac_reward_zero_std",
    }  # fmt: skip
    for ours, theirs in (names | {"kl": "kl"} if kl else names).items():
        expected = with_trl.logged(trainer, theirs)
        assert tiny.steps(run, ours) == pytest.approx(expected, rel=1e-3, abs=1e-7), ours
    assert 1 < tiny.steps(run, "length")[0] < 5
    assert {"packing", "chunked-logits"} <= set(run.summary["fast_paths"])
    assert not kl or tiny.steps(run, "kl")[1] > 1e-5


def test_answers_follow_the_models_probabilities_at_the_temperature(model):
    folder, calls = model("llama", config={"initializer_range": 0.5}), []
    settings = {"rewards": [recorder(calls)], "samples": 1000, "max_new_tokens": 1}
    tiny.train(folder, [{"prompt": "hot"}], "train.steps=1", grpo=settings | {"temperature": 0.8})
    ids = contract.encoded(transformers.AutoTokenizer.from_pretrained(folder), "hot")["input_ids"]
    logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids).logits[0, -1]
    counts = torch.tensor(calls[0]["completion_ids"]).flatten().bincount(minlength=len(logits))
    assert (counts / 1000 - (logits / 0.8).softmax(0)).abs().max() < 0.04


def test_an_answer_depends_on_the_seed_the_step_and_its_prompt_alone(brief):
    def answers(*keys):
        calls = []
        still = "train={steps: 2, batch_size: 3, learning_rate: 0}"
        tiny.train(brief, contract.prompts(3), *SMALL, still, *keys, grpo={"rewards": [recorder(calls)]})  # fmt: skip
        return [sorted(zip(c["prompts"], c["completion_ids"], strict=True)) for c in calls]

    first, second = answers()
    assert answers("compute.micro_batch_tokens=1") == [first, second]
    assert second != first != answers("train.seed=1")[0]


def test_a_step_samples_once_although_memory_runs_out(brief, monkeypatch):
    sampled, sample = [], Grpo._sample
    monkeypatch.setattr(Grpo, "_sample", lambda *a: sampled.append(1) or sample(*a))
    job = brief, contract.prompts(4), *SMALL, "train.steps=2", "grpo.rewards=length"
    unbroken, faults, backward = tiny.train(*job), [2**50], torch.Tensor.backward

    def fail_once(*arguments, **options):
        if len(sampled) == 4 and faults:
            torch.empty(faults.pop())
        return backward(*arguments, **options)

    monkeypatch.setattr(torch.Tensor, "backward", fail_once)
    retried = tiny.train(*job)
    assert len(sampled) == 4 and not faults
    assert tiny.steps(retried) == pytest.approx(tiny.steps(unbroken), abs=1e-6)


def test_it_learns_and_reports_the_held_out_reward_with_answers(brief):
    keys = "grpo={rewards: [length], max_new_tokens: 5}", "data.holdout=8"
    run = tiny.train(brief, contract.prompts(40), *keys, "train={steps: 10, learning_rate: 0.01}")
    assert run.summary["eval/reward"] > run.summary["before/eval/reward"] + 0.2
    assert tiny.steps(run, "examples") == [2] * 10
    shown = json.loads((run.path / "evaluation.json").read_text())["samples"]
    page = (run.path / "report.html").read_text()
    assert len(shown) == 8 and all(each["prompt"] in page for each in shown)
    assert "no_spread" in page


def test_equal_rewards_are_said_to_teach_nothing(brief, capsys):
    keys = "grpo.rewards=json", "train.steps=2", "data.holdout=2"
    run = tiny.train(brief, contract.prompts(6), *SMALL, *keys)
    assert "every group's rewards are equal in the last 2 steps" in capsys.readouterr().err
    assert "Nothing can be learned" in (run.path / "report.html").read_text()
    assert tiny.steps(run, "no_spread") == [1, 1] and tiny.steps(run, "grad_norm") == [0, 0]


def test_trls_rewards_get_conversations_and_columns_as_trl_gives_them(model):
    asked = [{"role": "system", "content": "teal"}, {"role": "user", "content": "hot"}]
    rows, calls = [{"prompt": asked, "Test Cases": [{"n": 1}], "solution": "4"}], []

    async def judged(completions, log_metric, trainer_state):
        log_metric("seen", trainer_state.global_step + 7)
        return torch.ones(len(completions))

    rewards = [
        recorder(calls), judged, their_rewards.think_format_reward,
        their_rewards.get_soft_overlong_punishment(max_completion_len=5, soft_punish_cache=2),
    ]  # fmt: skip
    folder = model("llama", template=TURNS)
    run = tiny.train(folder, rows, *SMALL, "train.steps=1", grpo={"rewards": rewards})
    (call,) = calls
    assert (call["prompts"], call["Test Cases"]) == ([asked] * 4, [[{"n": 1}]] * 4)
    assert call["solution"] == ["4"] * 4
    assert [[turn["role"] for turn in each] for each in call["completions"]] == [["assistant"]] * 4
    line = next(line for line in run.metrics if "loss" in line)
    assert (line["reward/judged"], line["reward/think_format_reward"], line["seen"]) == (1, 0, 7)


FAULTY = """
import time

def graded(completion_ids, number, trainer_state, **_):
    return [grade(ids, own, trainer_state.global_step) for ids, own in zip(completion_ids, number)]

def grade(ids, number, step):
    if number == 3 and step == 2:
        {fault}
    return sum(ids)
"""


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("1 / 0", r"failed \(ZeroDivisionError: division by zero, at rewards.py, line 9\)"),
        ("while True: pass", "gave no result within 1s"),
        ("return float('nan')", "returned nan"),
    ],
)
@pytest.mark.integration
def test_a_faulty_reward_names_its_row_and_the_run_resumes(brief, fault, cause):
    rows = [row | {"number": n} for n, row in enumerate(contract.prompts(4), 1)]
    keys = "grpo={rewards: 'rewards.py:graded', timeout: 1s}", "train={steps: 4, batch_size: 4}"
    Path("rewards.py").write_text(FAULTY.format(fault=fault))
    with pytest.raises(tunewell.Failed, match=f"graded {cause} on .*train.jsonl, line 3.*resume"):
        tiny.train(brief, rows, *SMALL, *keys, "name=run")
    assert tunewell.status("run")["step"] == 2

    Path("rewards.py").write_text(FAULTY.format(fault="pass"))
    with pytest.raises(tunewell.Refused, match="the run has 'graded'"):
        tunewell.resume("run", "grpo.rewards=length")
    resumed = tunewell.resume("run", "grpo.rewards=rewards.py:graded")
    assert tiny.steps(resumed) == tiny.steps(tiny.train(brief, rows, *SMALL, *keys))


def test_plan_calls_each_reward_once(brief):
    first, second = [], []
    job = f"model={brief}", f"data.train={tiny.write('a.jsonl', contract.prompts(4))}", *SMALL
    found = tunewell.plan(*job, grpo={"rewards": [recorder(first), recorder(second)]})
    assert (len(first), len(second)) == (1, 1) and found["estimate"]["measured"]
    with pytest.raises(tunewell.Refused, match=r"returned 1 reward for 4 completions on .*line"):
        tunewell.plan(*job, grpo={"rewards": [lambda **_: [1]]})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["task=grpo"], "grpo.rewards is missing"),
        (["grpo={rewards: [json], weights: [1, 2]}"], "2 weights for 1 reward"),
        (["grpo.rewards=answer"], "answer needs the column 'answer'"),
        (["grpo.rewards='regex:('"], "not a regular expression"),
        (["grpo.rewards=lenght"], "built-in rewards are"),
        (["grpo.rewards=json", "lora.dropout=0.1"], "without dropout"),
    ],
)
def test_a_job_that_cannot_work_is_refused(brief, keys, message):
    with pytest.raises(tunewell.Refused, match=message):
        tiny.prepared(brief, contract.prompts(2), *keys)


@pytest.mark.parametrize(
    ("reward", "text", "true", "expected"),
    [
        ("answer", "3 + 4 = 7.", 7, 1), ("answer", "7 + 4 = 11", 7, 0), ("answer", "17", 7, 0),
        ("answer", "It is $1,200.00", "Add.\n#### 1200", 1), ("answer", "-7", "7", 0),
        ("answer", "\\boxed{\\frac{1}{2}} in 3 steps", "\\frac{1}{2}", 1), ("answer", "none", "0", 0),
        ("answer", "<think>Rome?</think> oslo.", "Oslo", 1), ("answer", "7", "", None),
        ("regex:^<a>.*</a>$", "<a>\n</a>", "", 1), ("regex:^a", "ba", "", 0),
        ("json", '```json\n{"a": 1}\n```', "", 1), ("json", "{'a': 1}", "", 0), ("json", "7", "", 0),
        ("length", "a b", "", 0.8), ("length:5", "a b", "", 0.7),
    ],
)  # fmt: skip
def test_the_built_in_rewards(reward, text, true, expected):
    name, _, argument = reward.partition(":")
    function = built_in_rewards.build(name, argument or None, ["Answer"], 10)
    for completion in (text, [{"role": "assistant", "content": text}]):
        given = function(completions=[completion], completion_ids=[text.split()], Answer=[true])
        assert given == [pytest.approx(expected)]


def test_a_number_is_right_however_it_is_written():
    rng, right = random.Random(0), built_in_rewards.build("answer", None, ["answer"], 10)
    for _ in range(200):
        number = rng.randint(-(10**7), 10**7)
        frame = rng.choice(["{}", "So 2 + 2 is {}.", "<answer>{}</answer> 5", "#### {}\n9"])
        written = frame.format(rng.choice([f"{number}", f"{number:,}", f"{number:.2f}"]))
        assert right(completions=[written] * 2, answer=[number, number + 1]) == [1, 0]
