"""The work that everyone does: one pass over a seeded sample of a public data set."""

import csv
import json
import random
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

UNTIMED_STEPS = 2
DISTILBERT = "distilbert/distilbert-base-uncased"
SMOLLM = "HuggingFaceTB/SmolLM2-135M"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
T5 = "google-t5/t5-small"
Row = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    task: str
    model: str
    source: Callable[[Path], list[Row]]
    batch: int
    steps: int
    length: int
    tunings: tuple[str, ...]  # of the peer, in peer.py's words, without the precision
    keys: tuple[str, ...] = ()  # tunewell's further overrides

    def short(self) -> "Workload":
        """A quarter of the steps, for the settings that are only compared with each other."""
        return replace(self, steps=UNTIMED_STEPS + max(2, self.steps // 4))

    def rate(self, seconds: list[float]) -> float:
        timed = seconds[UNTIMED_STEPS:]
        return self.batch * len(timed) / sum(timed)

    def rows(self, data: Path) -> list[Row]:
        return random.Random(0).sample(self.source(data), self.batch * self.steps)

    def job(self, data: Path, folder: Path) -> list[str]:
        """tunewell's overrides for one pass. Writes the rows to rows.jsonl in the folder."""
        file = folder / "rows.jsonl"
        file.write_text("".join(json.dumps(line) + "\n" for line in self.rows(data)))
        return [
            f"model={self.model}", f"output={folder}", "name=ours", f"data.train={file}",
            "data.holdout=0", f"data.max_length={self.length}", f"train.batch_size={self.batch}",
            "train.epochs=1", "compute.device=cpu",
            # The peer's classifier reads the first token, so both train the same model.
            *(["train.fit_head=false"] if self.task == "classify" else []),
            *(["lora.rank=8"] if self.task in ("sft", "dpo", "grpo") else []), *self.keys,
        ]  # fmt: skip


def _labelled(file: Path, text: str, label: str) -> list[Row]:
    with file.open(newline="", encoding="utf-8") as stream:
        return [{"text": row[text], "label": row[label]} for row in csv.DictReader(stream)]


def _dolly(data: Path) -> list[Row]:
    with (data / "dolly15k/dolly15k.jsonl").open(encoding="utf-8") as stream:
        return list(map(json.loads, stream))


def intents(data: Path) -> list[Row]:
    return _labelled(data / "banking77/train.csv", "text", "category")


def abstracts(data: Path) -> list[Row]:
    file = data / "medical_abstracts/medical_tc_test.csv"
    return _labelled(file, "medical_abstract", "condition_label")


def documents(data: Path) -> list[Row]:
    return [{"text": row["text"]} for row in abstracts(data)]


def sentences(data: Path, file: str = "wnut17train.conll") -> list[Row]:
    content = (data / "wnut17" / file).read_text(encoding="utf-8")
    rows = []
    for block in re.split(r"\n\t?\n", content.strip()):
        tokens, tags = zip(*(line.split("\t") for line in block.split("\n")), strict=True)
        rows.append({"tokens": list(tokens), "tags": list(tags)})
    return rows


def utterances(data: Path) -> list[Row]:
    rows = _labelled(data / "viggo/train.csv", "mr", "ref")
    return [{"prompt": row["text"], "completion": row["label"]} for row in rows]


def instructions(data: Path) -> list[Row]:
    rows = []
    for row in _dolly(data):
        blocks = {"Instruction": row["instruction"], "Context": row["context"]}
        prompt = "".join(f"### {title}\n{text}\n\n" for title, text in blocks.items() if text)
        rows.append({"prompt": f"{prompt}### Answer\n", "completion": row["response"]})
    return rows


def passages(data: Path) -> list[Row]:
    """No question and no passage twice, so that no in-batch negative is a false one."""
    passage_of = {row["instruction"]: row["context"] for row in _dolly(data) if row["context"]}
    question_of = dict(zip(passage_of.values(), passage_of, strict=True))
    return [{"anchor": question, "positive": text} for text, question in question_of.items()]


def preferences(data: Path) -> list[Row]:
    """Without the pairs whose two answers are the same."""
    file = data / "preferences/instruction-data-with-preference.json"
    return [
        {
            "prompt": f"### Instruction\n{row['instruction']}\n{row['input']}\n### Answer\n",
            "chosen": row["chosen"],
            "rejected": row["rejected"],
        }
        for row in json.loads(file.read_text(encoding="utf-8"))
        if row["chosen"] != row["rejected"]
    ]


def photos(data: Path) -> list[Row]:
    files = sorted(data.resolve().glob("clothing/train/*/*.jpg"))
    return [{"image": str(file), "label": file.parent.name} for file in files]


def sums(data: Path) -> list[Row]:
    return [
        {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": a + b}
        for a in range(10)
        for b in range(10)
    ]


WORKLOADS = {
    "intents": Workload("classify", DISTILBERT, intents, 32, 42, 128, (
        "by-length", "by-length micro=16", "by-length compile",
    )),
    "abstracts": Workload("classify", DISTILBERT, abstracts, 16, 12, 512, (
        "by-length micro=4", "by-length micro=2", "by-length micro=1", "by-length micro=2 compile",
    )),
    "dolly": Workload("sft", SMOLLM, instructions, 16, 8, 1024, (
        "no-recompute micro=1", "micro=1", "no-recompute micro=2 by-length",
        "no-recompute micro=2 padding-free", "no-recompute micro=1 compile",
    )),
    # Smaller passes would change its in-batch negatives, unless the gradients are cached.
    "pairs": Workload("embed", MINILM, passages, 32, 14, 256, ("", "cached=4", "compile")),
    "mpnet": Workload("embed", "sentence-transformers/all-mpnet-base-v2", passages, 16, 5, 256, (
        "", "cached=4",
    )),
    "preferences": Workload("dpo", SMOLLM, preferences, 16, 6, 512, ("no-recompute micro=4",)),
    "entities": Workload("tag", DISTILBERT, sentences, 16, 22, 128, (
        "by-length", "by-length micro=8",
    )),
    "masks": Workload("mlm", DISTILBERT, documents, 16, 6, 512, (
        "by-length micro=4", "by-length micro=2", "by-length micro=1",
    ), keys=("task=mlm", "data.on_too_long=truncate")),
    "viggo": Workload("seq2seq", T5, utterances, 16, 14, 256, ("by-length", "by-length micro=8")),
    "clothes": Workload("images", "facebook/dinov2-small", photos, 16, 10, 512, (
        "micro=4", "", "micro=2", "micro=4 loaders=1",
    )),
    # At TRL's small default rate, so that both go on sampling answers of the same lengths.
    "sums": Workload("grpo", f"{SMOLLM}-Instruct", sums, 2, 12, 128, (
        "no-recompute", "no-recompute micro=1",
    ), keys=("grpo={rewards: [answer, length], max_new_tokens: 16}", "train.learning_rate=1e-6")),
}  # fmt: skip
