"""A run is not resumed once a model or a file that it reads again has changed."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import contract
import tiny
import tunewell

GRPO = "task=grpo", "grpo={samples: 2, max_new_tokens: 2}"


def stopped_run(folder, rows, *keys):
    """Trains a run that fails in the second of its two steps, and returns its name."""

    def fail(line):
        if line["step"] == 2:
            raise RuntimeError("stop here")

    with pytest.raises(tunewell.Failed, match="stop here"):
        keys = *keys, "name=run", "train.steps=2", "save.every=1"
        tiny.train(folder, rows, *keys, train={"callbacks": [fail]})
    return "run"


def copy_of(folder, name):
    return str(Path(shutil.copytree(folder, name)).absolute())


def change_weights(file):
    weights = {name: weight + 0.5 for name, weight in load_file(file).items()}
    save_file(weights, file, metadata={"format": "pt"})


def change_settings(file):
    file.write_text(json.dumps(json.loads(file.read_text()) | {"rms_norm_eps": 0.5}))


def assert_refused_after(change, file, message):
    """Changes a file, tries to resume, and restores the file."""
    file = Path(file)
    original = file.read_bytes()
    change(file)
    with pytest.raises(tunewell.Refused, match=f"{message}.* has changed since the run began"):
        tunewell.resume("run", "train.callbacks=null")
    file.write_bytes(original)


def test_grpo_needs_the_same_reward_model_reference_and_columns(model):
    base = copy_of(model("llama"), "base")
    tiny.train(base, tiny.preferences(4), "task=reward", "train.steps=1", "name=judge")
    rows = [row | {"hint": "first"} for row in contract.prompts(4)]
    stopped_run(base, rows, *GRPO, "grpo={rewards: [length, runs/judge], kl: 0.1}")

    judge = "runs/judge/model"
    assert_refused_after(change_weights, f"{judge}/model.safetensors", r"grpo.rewards\[1\] .*judge")
    assert_refused_after(change_settings, f"{judge}/config.json", "configuration .*judge")
    assert_refused_after(change_weights, "base/model.safetensors", "reference model")
    assert_refused_after(change_settings, "base/config.json", "configuration .*base")
    (data,) = Path().rglob("train.jsonl")
    other_hints = data.read_text().replace("first", "other")
    assert_refused_after(lambda file: file.write_text(other_hints), data, "data.train")
    assert tunewell.resume("run", "train.callbacks=null").state == "succeeded"


def test_dpo_needs_the_same_adapter_as_its_reference(model):
    first = tiny.train(model("llama"), tiny.exchanges(4), "train.steps=1", "lora={}")
    stopped_run(str(first.path), tiny.preferences(4))
    adapter = first.path / "model" / "adapter_model.safetensors"
    assert_refused_after(change_weights, adapter, "reference model")


def test_a_teacher_needs_the_same_configuration(model):
    teacher = copy_of(model("llama"), "teacher")
    stopped_run(model("llama"), tiny.exchanges(4), f"distill.teacher={teacher}")
    assert_refused_after(change_settings, "teacher/config.json", "configuration .*teacher")


def test_weights_that_are_not_read_again_may_change(model):
    stopped_run(copy_of(model("llama"), "base"), tiny.exchanges(4))
    change_weights("base/model.safetensors")
    assert tunewell.resume("run", "train.callbacks=null").state == "succeeded"
