"""Nothing that a user's code prints reaches a command's results."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import contract
import manual
import tiny

NOISY = """
import atexit, ctypes, os, subprocess, sys

def noise():
    print("by print")
    print("by the first stream", file=sys.__stdout__)
    os.write(1, b"by descriptor\\n")
    subprocess.run(["echo", "by subprocess"])
    ctypes.CDLL(None).puts(b"by C")

noise()
atexit.register(noise)

def reward(completions):
    noise()
    return [0] * len(completions)

def callback(line):
    noise()
"""


@pytest.mark.integration
def test_json_is_whole_however_rewards_and_callbacks_print(model):
    Path("rewards.py").write_text(NOISY)
    Path("callbacks.py").write_text(NOISY)
    job = [
        f"model={model('llama')}", f"data.train={tiny.write('a.jsonl', contract.prompts(2))}",
        "grpo={rewards: 'rewards.py:reward', samples: 2, max_new_tokens: 2}", "train.steps=1",
        "train.callbacks=callbacks.py:callback", "compute={device: cpu, precision: fp32}",
    ]  # fmt: skip
    command = [sys.executable, "-m", "tunewell", "train", *job, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["state"] == "succeeded"
    for way in ("print", "the first stream", "descriptor", "subprocess", "C"):
        assert done.stderr.count(f"by {way}") >= 6


TASK = """
from tunewell.tasks.classify.task import Classify

print("imported")

class Noisy(Classify):
    def predict(self, output):
        print("predicting")
        return super().predict(output)
"""


@pytest.mark.integration
def test_predictions_are_whole_although_the_task_prints(model):
    Path("noisy.py").write_text(TASK)
    run = tiny.train(model("bert"), tiny.labelled(6), "task=noisy.py:Noisy", "train.steps=1")
    done = manual.run("predict", run.path, "train.jsonl", "trust_remote_code=true")
    assert ["label" in json.loads(line) for line in done.stdout.splitlines()] == [True] * 6
    assert done.stderr.count("predicting") == 6
