"""Small real models from the Hub."""

import json
import os
import re
import select
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
import yaml

import tiny
import tunewell
from tunewell.models.loading.source import locate

pytestmark = pytest.mark.integration
ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(Path(sys.prefix) != ROOT / ".venv", reason="would install into .venv")
def test_the_readmes_example_trains_and_predicts():
    done = subprocess.run([sys.executable, ROOT / "quickstart.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = done.stdout.strip().splitlines()
    run = ROOT / "runs" / lines[0].split()[3]
    try:
        results = [json.loads(line) for line in lines[1:]]
        labels = [row["label"] for row in results]
        meant = ["billing", "delivery", "returns", "account", "fault"]
        assert sum(a == b for a, b in zip(labels, meant, strict=True)) >= 4
        pipeline = transformers.pipeline("text-classification", str(run / "model"))
        assert [row["label"] for row in pipeline([row["text"] for row in results])] == labels
        assert len(yaml.safe_load((run / "job.yaml").read_text())["revision"]) == 40
    finally:
        shutil.rmtree(run)


def test_a_real_chat_model_learns_exactly_its_replies_on_the_fast_path():
    turns = ["What is the capital of Norway?", "Oslo.", "And of Peru?", "Lima."]
    messages = [
        {"role": r, "content": t} for r, t in zip(["user", "assistant"] * 2, turns, strict=True)
    ]
    name, rows = "HuggingFaceTB/SmolLM2-135M-Instruct", [{"messages": messages}]
    try:
        locate(name).weights()
    except tunewell.Refused as refusal:
        if not re.search("403 Forbidden|404 Not Found", str(refusal)):
            raise
        pytest.skip(f"this mirror of the Hub lacks {name}")
    example = tunewell.plan(measure=False, model=name, data={"train": rows})["example"]
    assert example["supervised"] == "Oslo.<|im_end|>Lima.<|im_end|>"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert example["text"] == tokenizer.apply_chat_template(messages, tokenize=False)

    run = tiny.train(name, rows, "lora={}", "train={steps: 10, learning_rate: 1e-3}")
    assert run.summary["fast_paths"] == [
        "packing",
        "fused-attention",
        "chunked-logits",
        "linear",
        "elementwise",
        "gated",
    ]
    adapter = json.loads((run.path / "model/adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == name
    assert tunewell.predict(run, rows) == [{"text": "Lima."}]


def test_a_real_model_without_a_template_learns_its_reply_on_the_fast_path():
    rows = [{"prompt": "Who keeps the lighthouse?", "response": "Seven otters."}]
    run = tiny.train("distilbert/distilgpt2", rows, "train={steps: 15, learning_rate: 2e-4}")
    assert {"packing", "fused-attention", "chunked-logits"} <= set(run.summary["fast_paths"])
    assert tunewell.predict(run, rows) == [{"text": "Seven otters."}]


def test_with_a_hub_that_never_answers_a_cached_model_does_everything():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    locate(name).weights()
    rows = tiny.write("rows.jsonl", tiny.labelled(9))
    program = f"""
import sys, tunewell
if sys.argv[1] == "train":
    tunewell.train("model={name}", "data.train={rows}", "lora={{}}", "train.steps=1", "name=run")
else:
    tunewell.eval("run", "{rows}"), tunewell.predict("run", "{rows}"), tunewell.report("run")
    tunewell.merge("run"), tunewell.plan("runs/run/job.yaml"), tunewell.resume("run")
"""
    for verb, questions in (("train", 1), ("the others", 0)):
        with socket.create_server(("127.0.0.1", 0)) as silent:
            env = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}"}
            subprocess.run([sys.executable, "-c", program, verb], env=env, check=True, timeout=300)
            asked = 0
            while select.select([silent], [], [], 0)[0]:
                silent.accept()[0].close()
                asked += 1
        assert asked == questions
