"""The data sets of the quality benchmark, and seeded samples of them."""

import csv
import json
import random
import re
from bisect import bisect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import workloads
from workloads import MINILM, Row

Splits = tuple[list[Row], list[Row], list[Row]]  # training, validation and test rows
WITHOUT_SETFIT = ("tunewell", "tfidf", "frozen", "trainer")
WITHOUT_TRAINERS = ("tunewell", "tfidf", "frozen")
NEGATIVES = 4  # the most that a reranker's row has


@dataclass(frozen=True)
class DataSet:
    read: Callable[[Path], Splits]
    metric: str = "accuracy"
    model: str = MINILM
    methods: tuple[str, ...] = ("tunewell", "tfidf", "frozen", "setfit", "trainer")
    peer: str = "quality_peer.py"  # the script that has the other methods
    keys: tuple[str, ...] = ()  # what a user would have to tell tunewell
    # Whether the metric is tunewell's default for these rows, so that the job need not name it.
    is_default_metric: bool = True
    group: str | None = None  # Rows that have the same value here stay in one split.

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
        if self.group:
            return _split_groups(train, self.group)
        return _split(train, len(train) // 5)


def _split(rows: list[Row], count: int) -> tuple[list[Row], list[Row]]:
    """Set `count` rows aside, which are the same for every seed."""
    shuffled = random.Random(0).sample(rows, len(rows))
    return shuffled[count:], shuffled[:count]


def _split_groups(rows: list[Row], column: str) -> tuple[list[Row], list[Row]]:
    """Set aside the rows of a fifth of a column's values, which are the same for every seed."""
    groups = sorted({row[column] for row in rows})
    aside = random.Random(0).sample(groups, len(groups) // 5)
    kept = [row for row in rows if row[column] not in aside]
    return kept, [row for row in rows if row[column] in aside]


def labels_of(row: Row) -> list[str]:
    """Return the classes that a row has. A scored pair or a query has none."""
    if "label" not in row:
        return row.get("tags", [])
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


def stsb(data: Path) -> Splits:
    def read(split: str) -> list[Row]:
        with (data / f"stsb/stsb-en-{split}.csv").open(newline="", encoding="utf-8") as stream:
            return [
                {"sentence1": first, "sentence2": second, "score": float(score)}
                for first, second, score in csv.reader(stream)
            ]

    return read("train"), read("dev"), read("test")


def wnut17(data: Path) -> Splits:
    return (
        workloads.sentences(data),
        workloads.sentences(data, "emerging.dev.conll"),
        workloads.sentences(data, "emerging.test.annotated"),
    )


def xquad_with_negatives(data: Path) -> Splits:
    """Pair each question with the sentence that answers it, and with others of its paragraph.

    Whole paragraphs are so easy to find that all methods would get nearly the best score. A fifth
    of the articles serve as the test rows.
    """
    articles = json.loads((data / "xquad/xquad.en.json").read_text(encoding="utf-8"))["data"]
    rows = {}
    for article in articles:
        for paragraph in article["paragraphs"]:
            context = paragraph["context"]
            breaks = re.finditer(r"(?<=[a-z0-9)]{2}[.?!])\s+(?=[A-Z])", context)
            starts = [0, *(found.end() for found in breaks)]
            sentences = [context[a:b].strip() for a, b in pairwise([*starts, len(context)])]
            for question in paragraph["qas"]:
                answering = sentences[bisect(starts, question["answers"][0]["answer_start"]) - 1]
                query = question["question"].strip()
                rows[query] = {
                    "query": query,
                    "positive": answering,
                    "negatives": [each for each in sentences if each != answering][:NEGATIVES],
                    "article": article["title"],
                }
    train, test = _split_groups([row for row in rows.values() if row["negatives"]], "article")
    return train, [], test


def xquad(data: Path) -> Splits:
    """These rows have no negatives, so each question searches the sentences of all of them."""
    train, validation, test = xquad_with_negatives(data)
    for row in train + test:
        del row["negatives"]
    return train, validation, test


SETS = {
    "banking77": DataSet(banking77),
    "abstracts": DataSet(abstracts),
    "goemotions": DataSet(goemotions, "micro_f1", is_default_metric=False),
    "clothing": DataSet(clothing, model="facebook/dinov2-small", methods=("tunewell", "frozen")),
    "stsb": DataSet(
        stsb,
        "spearman",
        methods=WITHOUT_SETFIT,
        peer="quality_pairs.py",
        keys=("task=classify",),
        is_default_metric=False,
    ),
    "stsb-embed": DataSet(
        stsb, "spearman", methods=WITHOUT_TRAINERS, peer="quality_pairs.py", keys=("task=embed",)
    ),
    "wnut17": DataSet(wnut17, "f1", methods=WITHOUT_SETFIT, peer="quality_tags.py"),
    "xquad": DataSet(
        xquad,
        "ndcg@10",
        methods=WITHOUT_TRAINERS,
        peer="quality_pairs.py",
        keys=("task=embed",),
        group="article",
    ),
    "xquad-rerank": DataSet(
        xquad_with_negatives,
        "ndcg@10",
        model="cross-encoder/ms-marco-MiniLM-L6-v2",
        methods=WITHOUT_TRAINERS,
        peer="quality_pairs.py",
        keys=("task=classify",),
        group="article",
    ),
}
