"""Where rewards run, and how one that hangs is stopped."""

import asyncio
import os
import re
import signal
import time
from pathlib import Path

import pytest

import contract
import tiny
import tunewell
from tunewell.data.chat.conversations import Conversation
from tunewell.errors import BadReward
from tunewell.generation.generator import Completion
from tunewell.job import code, loading
from tunewell.tasks.grpo import timeout as deadline
from tunewell.tasks.grpo.rewards import Scorer
from tunewell.tasks.grpo.rollouts import Group
from tunewell.tasks.grpo.task import Grpo

TEXT = "a" * 60 + "!"
SMALL = "task=grpo", "grpo={samples: 2, max_new_tokens: 2}"


def scorer_of(*rewards, timeout="0.3s", **keys):
    settings = {"rewards": list(rewards), "timeout": timeout}
    job = {"model": "a/b", "data": {"train": "a/b"}, "grpo": settings}
    return Scorer(loading.load(None, job, keys), [])


def score(scorer):
    group = Group("row 1", "prompt", Conversation([]), {}, [TEXT], [TEXT], [[1]])
    return scorer.score([group], 1, 1, None)[0].flatten().tolist()


def backtracks():
    return [re.match("(a+)+$", TEXT)]


async def backtracks_in_a_coroutine():
    return backtracks()


def backtracks_in_a_generator():
    yield from backtracks()


def sleeps():
    time.sleep(600)


async def sleeps_in_a_coroutine():
    await asyncio.sleep(600)


@pytest.mark.parametrize(
    "reward",
    [
        "regex:(a+)+$", backtracks, backtracks_in_a_coroutine, backtracks_in_a_generator, sleeps,
        sleeps_in_a_coroutine,
    ],
)  # fmt: skip
def test_the_timeout_stops_a_reward(reward):
    with pytest.raises(BadReward, match=r"gave no result within 0\.3s on row 1"):
        score(scorer_of(reward))


def test_a_stop_that_an_earlier_call_left_in_the_event_loop_is_ignored():
    async def leaves_a_stop():  # as a call does that a timeout interrupts just as it ends
        loop = asyncio.get_running_loop()
        loop.call_later(0.05, loop.stop)
        return [0]

    async def waits():
        await asyncio.sleep(0.1)
        return [1]

    assert score(scorer_of(leaves_a_stop, timeout="1m")) == [0]
    assert score(scorer_of(waits, timeout="1m")) == [1]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("sum(range(10**15))", "gave no result within"),  # which looks at no signal
        ("__import__('os')._exit(7)", r"ended its process \(exit status 7\)"),
    ],
)
def test_a_reward_in_a_file_is_stopped_whatever_it_does(body, cause):
    Path("rewards.py").write_text(f"def stuck():\n    {body}\n")
    with pytest.raises(BadReward, match=f"stuck {cause}"):
        score(scorer_of("rewards.py:stuck"))


COUNTING = """
calls = []

def count():
    calls.append(1)
    return [len(calls)]

def same():
    return [len(calls)]

def reset(line):
    calls.clear()
"""


def test_a_files_state_is_kept_and_shared_among_its_functions():
    Path("rewards.py").write_text(COUNTING)
    scorer = scorer_of("rewards.py:count", "rewards.py:same", timeout="1m")
    assert [score(scorer), score(scorer)] == [[1, 1], [2, 2]]

    scorer = scorer_of("rewards.py:count", timeout="1m", train={"callbacks": ["rewards.py:reset"]})
    assert score(scorer) == [1]
    code.load(f"{Path('rewards.py').absolute()}:reset", "train.callbacks")({})
    assert score(scorer) == [1]


@pytest.mark.parametrize("hanging_call", [3, 4], ids=["in a step", "in an evaluation"])
def test_sigterm_ends_a_hanging_reward_and_the_run_resumes(model, monkeypatch, hanging_call):
    monkeypatch.setattr(deadline, "SECONDS_AFTER_A_STOP", 0)
    calls = []

    def graded(completion_ids):
        calls.append(1)
        if len(calls) == hanging_call:
            os.kill(os.getpid(), signal.SIGTERM)
            backtracks()
        return [sum(ids) for ids in completion_ids]

    job = model("llama"), contract.prompts(6), *SMALL, "train.steps=3", "eval.every=2"
    keys = {"grpo": {"rewards": [graded]}, "data": {"holdout": 2}}
    with pytest.raises(tunewell.Interrupted, match=f"steps up to {hanging_call - 2} are saved"):
        tiny.train(*job, "name=run", **keys)
    resumed, unbroken = tunewell.resume("run"), tiny.train(*job, **keys)
    for key in ("loss", "eval/reward"):
        assert tiny.steps(resumed, key) == tiny.steps(unbroken, key)


OPENS_REASONING = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{{ 'assistant: <think>' if add_generation_prompt }}"
)


@pytest.mark.parametrize(("template", "prompt"), [(None, "hot<think>"), (OPENS_REASONING, "hot")])
def test_opened_reasoning_is_no_answer_until_it_is_closed(model, monkeypatch, template, prompt):
    folder = model("llama", template=template)
    texts = ["[7]", "hm</think>[7]"]
    encoded = tiny.tokenizer()(texts, add_special_tokens=False)["input_ids"]
    group = [Completion(ids, "length") for ids in encoded]
    monkeypatch.setattr(Grpo, "_sample", lambda *_: [group])
    run = tiny.train(folder, [{"prompt": prompt}], *SMALL, "grpo.rewards=json", "train.steps=1")
    assert tiny.steps(run, "reward") == [0.5]
