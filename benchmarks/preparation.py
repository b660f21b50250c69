"""Data preparation at scale: real abstracts of about 200 tokens, repeated and numbered."""

import argparse
import csv
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from measure import header, peak_gib, row
from workloads import DISTILBERT, abstracts

WORDS = 165  # where longer abstracts are cut, for a mean of about 200 tokens
CLASSES = 42


def paragraphs(data: Path, count: int) -> Iterator[str]:
    texts = [" ".join(line["text"].split()[:WORDS]) for line in abstracts(data)]
    return (f"{number} {text}" for number, text in zip(range(count), itertools.cycle(texts)))


def write_csv(data: Path, count: int, file: Path) -> Path:
    with file.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.writer(stream)
        writer.writerow(["paragraph", "label"])
        writer.writerows((text, n % CLASSES) for n, text in enumerate(paragraphs(data, count)))
    return file


def write_tokenized(data: Path, count: int, folder: Path) -> None:
    """A `DatasetDict` with a ninth as many rows again for validation and for test."""
    import datasets
    import transformers

    datasets.disable_progress_bars()
    texts = list(paragraphs(data, min(count // 9, 20_000)))
    encoded = transformers.AutoTokenizer.from_pretrained(DISTILBERT)(texts, truncation=True)
    labels = [n % CLASSES for n in range(len(texts))]
    block = datasets.Dataset.from_dict({"paragraph": texts, "label": labels, **encoded})
    sizes = {"train": count, "validation": count // 9, "test": count // 9}
    datasets.DatasetDict(
        {s: datasets.concatenate_datasets([block] * (n // len(block))) for s, n in sizes.items()}
    ).save_to_disk(folder)


def time_tokenizer(data: Path, result: Path) -> None:
    import transformers

    tokenizer, texts = (
        transformers.AutoTokenizer.from_pretrained(DISTILBERT),
        list(paragraphs(data, 50_000)),
    )
    started, tokens = time.perf_counter(), 0
    for start in range(0, len(texts), 1000):
        tokens += sum(
            map(len, tokenizer(texts[start : start + 1000], truncation=True)["input_ids"])
        )
    result.write_text(f"{len(texts) / (time.perf_counter() - started)} {tokens / len(texts)}")


def plan(source: Path) -> tuple[float, float]:
    started = time.perf_counter()
    peak = peak_gib(
        "-m", "tunewell", "plan", "--no-measure", f"model={DISTILBERT}", f"data.train={source}"
    )
    return time.perf_counter() - started, peak


def seconds_to_first_step(source: Path, output: Path) -> float:
    """From the command's start to its line that announces the run."""
    words = ["train", f"model={DISTILBERT}", f"data.train={source}", f"output={output}"]
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "tunewell", *words], stderr=subprocess.PIPE
    ) as run:
        announced = any(line.startswith(b"Run ") for line in run.stderr or ())
        run.kill()
    if not announced:
        sys.exit(f"tunewell {' '.join(words)} did not start training.")
    return time.perf_counter() - started


def in_own_process(function: object, *arguments: object) -> None:
    """Keeps this process small, since a child's peak memory starts from its parent's."""
    import multiprocessing

    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data sets")
    parser.add_argument("--rows", type=int, default=900_000)
    arguments = parser.parse_args()
    data, count = arguments.data, arguments.rows
    header("what", "seconds", "rows/s", "GiB beyond the libraries")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["TUNEWELL_CACHE"] = str(folder / "cache")
        few = write_csv(data, 100, folder / "few.csv")
        plan(few)  # fetches the tokenizer and warms the file cache
        start_up, libraries = plan(few)
        row("start-up: `plan` on 100 rows", f"{start_up:.1f}", "", f"({libraries:.2f} in all)")

        in_own_process(time_tokenizer, data, folder / "own")
        own, length = map(float, (folder / "own").read_text().split())
        row(f"the tokenizer alone, {length:.0f} tokens a row", "", f"{own:,.0f}", "")
        for rows in (count // 10, count):
            seconds, peak = plan(write_csv(data, rows, folder / "rows.csv"))
            seconds -= start_up
            row(
                f"CSV, {rows:,} rows, after start-up",
                f"{seconds:.1f}",
                f"{rows / seconds:,.0f}",
                f"{peak - libraries:.2f}",
            )
        row(
            "to the first step, cached CSV",
            f"{seconds_to_first_step(folder / 'rows.csv', folder):.1f}",
            "",
            "",
        )

        in_own_process(write_tokenized, data, count, folder / "saved")
        row(
            "to the first step, token ids, empty cache",
            f"{seconds_to_first_step(folder / 'saved', folder):.1f}",
            "",
            "",
        )
        os.environ["TUNEWELL_CACHE"] = str(folder / "another cache")
        seconds, peak = plan(folder / "saved")
        row("token ids, after start-up", f"{seconds - start_up:.1f}", "", f"{peak - libraries:.2f}")


if __name__ == "__main__":
    main()
