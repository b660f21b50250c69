"""The data sets of the quality benchmark, and seeded samples of them."""

import csv
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import workloads
from workloads import MINILM, Row

Splits = tuple[list[Row], list[Row], list[Row]]  # training, validation and test rows


@dataclass(frozen=True)
class DataSet:
    read: Callable[[Path], Splits]
    metric: str = "accuracy"
    model: str = MINILM
    methods: tuple[str, ...] = ("tunewell", "tfidf", "frozen", "setfit", "trainer")

    def rows(self, data: Path, on: str) -> tuple[list[Row], list[Row]]:
        """Return the rows to train on, and the rows to score, which are `validation` or `test`.

        Where a set has no validation file, its validation rows come from the training file, and
        are trained on when the test rows are scored.
        """
        train, validation, test = self.read(data)
        if on == "test":
            return train, test
        if validation:
            return train, validation
        return _split(train, len(train) // 5)


def _split(rows: list[Row], count: int) -> tuple[list[Row], list[Row]]:
    """Set `count` rows aside, which are the same for every seed."""
    shuffled = random.Random(0).sample(rows, len(rows))
    return shuffled[count:], shuffled[:count]


def labels_of(row: Row) -> list[str]:
    return row["label"] if isinstance(row["label"], list) else [row["label"]]


def sample(rows: list[Row], size: str, seed: int) -> list[Row]:
    """Draw `all` rows, a number of rows such as `1000`, or so many of each class: `10/class`.

    A number of rows has every class, as far as it can, since no method could learn a missing one.
    """
    shuffled = random.Random(seed).sample(rows, len(rows))
    if size == "all":
        return shuffled
    count, _, per_class = size.partition("/")
    quota = int(count) if per_class else 1
    seen: Counter[str] = Counter()
    needed, others = [], []
    for row in shuffled:
        if any(seen[label] < quota for label in labels_of(row)):
            needed.append(row)
            seen.update(labels_of(row))
        else:
            others.append(row)
    chosen = needed if per_class else (needed + others)[: int(count)]
    return random.Random(seed).sample(chosen, len(chosen))


def banking77(data: Path) -> Splits:
    with (data / "banking77/test.csv").open(newline="", encoding="utf-8") as stream:
        test = [{"text": row["text"], "label": row["category"]} for row in csv.DictReader(stream)]
    return workloads.intents(data), [], test


def abstracts(data: Path) -> Splits:
    """The set comes as one file, of which 800 rows serve as the test rows."""
    rows = [row | {"label": f"class {row['label']}"} for row in workloads.abstracts(data)]
    train, test = _split(rows, 800)
    return train, [], test


def goemotions(data: Path) -> Splits:
    names = (data / "goemotions/labels.txt").read_text(encoding="utf-8").split()

    def read(split: str) -> list[Row]:
        with (data / f"goemotions/{split}.tsv").open(encoding="utf-8") as lines:
            cells = [line.split("\t") for line in lines]
        return [
            {"text": text, "label": [names[int(index)] for index in indices.split(",")]}
            for text, indices, _ in cells
        ]

    return read("train"), read("dev"), read("test")


def clothing(data: Path) -> Splits:
    files = sorted(data.resolve().glob("clothing/test/*/*.jpg"))
    test = [{"image": str(file), "label": file.parent.name} for file in files]
    return workloads.photos(data), [], test


SETS = {
    "banking77": DataSet(banking77),
    "abstracts": DataSet(abstracts),
    "goemotions": DataSet(goemotions, "micro_f1"),
    "clothing": DataSet(clothing, model="facebook/dinov2-small", methods=("tunewell", "frozen")),
}
