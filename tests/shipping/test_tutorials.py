"""Follows each tutorial line by line: in CI with tiny models, and among the slow tests as written."""

import csv
import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import manual
import tiny
import tunewell
from shipping.test_gguf import WIDE
from shipping.test_serve import served

pytestmark = pytest.mark.parametrize(
    "real",
    [
        pytest.param(False, id="tiny", marks=pytest.mark.shipping),
        pytest.param(True, id="real", marks=[pytest.mark.slow, pytest.mark.timeout(0)]),
    ],
)
WITH_OLLAMA = "set -e; ollama serve >&2 & until ollama list >&2; do sleep 0.2; done; "


def follow(page, real, *tiny_keys, **stand_ins):
    """Returns what each command has printed. `stand_ins` has a model for each job file's stem."""
    for stem, model in {} if real else stand_ins.items():
        file = Path(f"{stem}.yaml")
        file.write_text(re.sub(r"model: .*", f"model: {model}", file.read_text()))
    printed, path = [], f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with ExitStack() as servers:
        for line in "".join(manual.blocks(page, "sh")).splitlines():
            program, *words = shlex.split(line)
            if program == "tunewell" and words[0] == "serve":
                port = servers.enter_context(served(*words[1:])).port
            elif program == "tunewell":
                is_shortened = not real and words[0] in ("plan", "train", "sweep")
                more = ("train.steps=2", *tiny_keys) if is_shortened else ()
                printed.append(manual.run(*words, *more).stdout)
            else:
                command, env = ["bash", "-c", line], os.environ | {"PATH": path}
                if program == "curl":
                    command[-1] = line.replace("localhost:8000", f"127.0.0.1:{port}")
                elif program == "ollama":
                    command = [manual.ROOT / "scripts/isolated", "bash", "-c", WITH_OLLAMA + line]
                    env = {"PATH": path, "HOME": str(Path.cwd()), "OLLAMA_NO_CLOUD": "1"}
                printed.append(
                    subprocess.check_output(
                        command, env=env, text=True, stdin=subprocess.DEVNULL, timeout=300
                    )
                )
    print(*printed, sep="\n")
    return printed


def summary(name):
    return tunewell.Run(Path("runs", name)).summary


def lines(printed):
    return list(map(json.loads, printed.splitlines()))


def test_tickets(model, real):
    printed = follow(manual.guide("tickets"), real, job=model("bert"), search=model("bert"))
    assert Path("routed.xlsx").exists() and Path("runs/search/best.yaml").exists()
    labels = [each["label"] for each in json.loads(printed[-1])]
    assert len(labels) == 5
    if real:
        assert summary("tickets")["eval/accuracy"] >= 0.75 and labels[0] == "billing"
        assert re.search(r"returns.*line 2\b|line 2\b.*returns", printed[3])


def test_entities(model, real):
    first, _ = lines(follow(manual.guide("entities"), real, job=model("bert"))[-1])
    assert summary("orders")["task"] == "tag" and "entities" in first
    if real:
        assert summary("orders")["eval/f1"] > 0.9
        assert ("CITY", "Buenos Aires") in [(e["label"], e["text"]) for e in first["entities"]]


def test_chat(real):
    base = tiny.save(Path("base").absolute(), "llama", config=WIDE)
    learns = (
        "train.steps=30",
        "train.learning_rate=3e-3",
        "data.template=chatml",
    )  # to end an answer
    printed = follow(manual.guide("chat"), real, *learns, job=base)
    assert summary("friendly")["task"] == "dpo" and printed[-1].strip()
    if real:
        hours, price = (row["text"] for row in lines(printed[2]))
        assert "9 to 6" in hours and "12 euros" in price and "4 Mill Lane" in printed[-1]
        assert tunewell.eval("friendly", "preferences.jsonl")["accuracy"] > 0.9


def test_search(model, real):
    printed = follow(manual.guide("search"), real, embedder=model("bert"), reranker=model("bert"))
    ranked = printed[-1].splitlines()
    assert len(ranked) == 3
    if real:
        assert "A Hold" in ranked[0]


def test_rewards(model, real):
    follow(manual.guide("rewards"), real, job=model("llama"))
    with open("answers.csv", encoding="utf-8-sig") as file:
        assert len(list(csv.DictReader(file))) == 100
    before, after = (summary("sums")[f"{when}eval/reward/right"] for when in ("before/", ""))
    if real:
        assert before < 0.4 and after > 0.8


def test_shapes(image_model, real):
    printed = follow(
        manual.guide("shapes"), real, job=image_model("dinov2"), describe=image_model("idefics3")
    )
    labels, texts = [r["label"] for r in lines(printed[2])], [r["text"] for r in lines(printed[4])]
    assert len(labels) == len(texts) == 4
    if real:
        assert summary("shapes")["test/accuracy"] > 0.9 and {*labels, *texts} == {"triangle"}
