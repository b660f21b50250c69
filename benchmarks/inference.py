"""`predict` on a loaded model, beside a sorted `pipeline`, `encode` and a batched `generate`."""

import argparse
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import tunewell
from measure import header, row, spread
from tunewell.console import muted
from workloads import MINILM, SMOLLM, WORKLOADS, abstracts, intents

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MAX_NEW_TOKENS = 256  # as in `predict`
Call = Callable[[list[str]], Any]


def pipeline(name: str, dtype: torch.dtype, batch: int) -> Call:
    classify = transformers.pipeline("text-classification", name, dtype=dtype)
    return lambda texts: classify(sorted(texts, key=len), batch_size=batch, truncation=True)


def encode(name: str, dtype: torch.dtype, batch: int) -> Call:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name, model_kwargs={"dtype": dtype})
    return lambda texts: model.encode(texts, batch_size=batch)  # which sorts them itself


def generate(name: str, dtype: torch.dtype, batch: int) -> Call:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)

    def answer(texts: list[str]) -> None:
        chats = [[{"role": "user", "content": text}] for text in sorted(texts, key=len)]
        for start in range(0, len(chats), batch):
            inputs = tokenizer.apply_chat_template(
                chats[start : start + batch],
                add_generation_prompt=True,
                padding=True,
                return_tensors="pt",
            )
            model.generate(**inputs, max_new_tokens=MAX_NEW_TOKENS, do_sample=False)

    return answer


def cases(data: Path) -> dict[str, tuple[str, list[str], Any, tuple[int, ...]]]:
    """For each: the model, the texts, the peer, and the batch sizes that the peer tries."""
    short, long = (
        [each["text"] for each in random.Random(0).sample(source(data), count)]
        for source, count in ((intents, 1024), (abstracts, 128))
    )
    questions = [each["anchor"] for each in WORKLOADS["pairs"].rows(data)[:32]]
    return {
        "classify-short": (CLASSIFIER, short, pipeline, (16, 64)),
        "classify-long": (CLASSIFIER, long[:64], pipeline, (1, 4)),
        "embed-short": (MINILM, short, encode, (32, 128)),
        "embed-long": (MINILM, long, encode, (4, 32)),
        "generate": (f"{SMOLLM}-Instruct", questions, generate, (32,)),
    }


def rate(call: Call, texts: list[str]) -> float:
    started = time.perf_counter()
    call(texts)
    return len(texts) / (time.perf_counter() - started)


def compare(name: str, case: tuple[Any, ...], precision: str, repeats: int) -> None:
    model, texts, peer, batches = case
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    with muted():
        loaded = tunewell.load(model, f"compute.precision={precision}")
    column, options = ("text", {})
    if peer is generate:
        column, options = "prompt", {"max_new_tokens": MAX_NEW_TOKENS}

    def ours(texts: list[str]) -> None:
        with muted():
            loaded.predict([{column: text} for text in texts], **options)

    peers = [peer(model, dtype, batch) for batch in batches]
    for call in (ours, *peers):
        call(texts[:1])
    own, theirs = [], []
    for _ in range(repeats):
        own.append(rate(ours, texts))
        theirs.append(max(rate(call, texts) for call in peers))
    ratios = [a / b for a, b in zip(own, theirs, strict=True)]
    row(f"`{name}`", *map(spread, (own, theirs, ratios)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data sets")
    parser.add_argument("--only", nargs="+", metavar="CASE")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--repeats", type=int, default=3)
    asked = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    header("case", "rows/s: tunewell", "peer", "ratio")
    for name, case in cases(asked.data).items():
        if name in (asked.only or [name]):
            compare(name, case, asked.precision, asked.repeats)


if __name__ == "__main__":
    main()
