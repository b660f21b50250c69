"""Entities from a tag for each word, and their scores as conlleval and seqeval define them."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tunewell.metrics import standard
from tunewell.metrics.evaluation import Cases, Evaluation
from tunewell.metrics.row_scores import RowScores

OUTSIDE = "O"
_PREFIXED = re.compile(r"([BIESLUM])[-_](.+)")
_SAME_AS = {"L": "E", "U": "S", "M": "I"}  # BILOU's and BMES's prefixes


class Entity(NamedTuple):
    first: int  # word
    end: int
    label: str


class Sentence(NamedTuple):
    position: int  # of its first example
    words: list[str]
    true: list[str]
    predicted: list[str]


class Scheme:
    """Reads BIO, IOB1, BIOES and BILOU.

    Where tags have no prefix, like neighbours are one entity if there is an O. Without one, as
    with parts of speech, each word stands alone.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self._plain_prefix = "I" if OUTSIDE in names else "S"

    def parts(self, tag: str) -> tuple[str, str]:
        """A tag's prefix, which is one of B, I, E, S and O, and its label."""
        match = _PREFIXED.fullmatch(tag)
        if match:
            return _SAME_AS.get(match[1], match[1]), match[2]
        return (OUTSIDE, "") if tag == OUTSIDE else (self._plain_prefix, tag)

    def entities(self, tags: Sequence[str]) -> list[Entity]:
        entities: list[Entity] = []
        is_open = False
        for index, tag in enumerate(tags):
            prefix, label = self.parts(tag)
            if is_open and prefix in "IE" and entities[-1].label == label:
                entities[-1] = entities[-1]._replace(end=index + 1)
            elif prefix != OUTSIDE:
                entities.append(Entity(index, index + 1, label))
            is_open = prefix in "BI"
        return entities

    def halves(self, tag: str) -> tuple[str, str]:
        """Returns the tags of a word's two parts that together mean what its own tag does."""
        prefix, label = self.parts(tag)
        if prefix in (OUTSIDE, "I"):
            return tag, tag
        if prefix == "B":
            return tag, f"I-{label}"
        return f"{'B' if prefix == 'S' else 'I'}-{label}", f"E-{label}"

    def fill_gaps(self, tags: list[str | None]) -> list[str]:
        """A word that gave no token is part of an entity that goes on around it."""
        filled = [tag or OUTSIDE for tag in tags]
        gaps = [index for index, tag in enumerate(tags) if tag is None and index]
        next_tags: dict[int, str] = {}  # for each gap, the tag of the next word that has one
        for index in reversed(gaps):
            following = tags[index + 1] if index + 1 < len(tags) else OUTSIDE
            next_tags[index] = following or next_tags[index + 1]
        for index in gaps:
            after = next_tags[index]
            (left, left_label), (right, right_label) = map(self.parts, (filled[index - 1], after))
            if left in "BI" and right in "IE" and left_label == right_label:
                filled[index] = after if right == "I" else f"I-{right_label}"
        return filled


def complete_tags(tags: list[str]) -> list[str]:
    """Each label gets every prefix, since a small set may lack I-city where a later row has it."""
    matches = [match for match in map(_PREFIXED.fullmatch, tags) if match]
    prefixes, labels = {match[0][:2] for match in matches}, {match[2] for match in matches}
    prefixes |= {f"I{prefix[1]}" for prefix in prefixes if prefix[0] == "B"}
    if matches:
        tags = [*tags, OUTSIDE, *(prefix + label for prefix in prefixes for label in labels)]
    scheme = Scheme(tags)
    return sorted(set(tags), key=lambda tag: (*reversed(scheme.parts(tag)), tag))


def evaluate(sentences: list[Sentence], scheme: Scheme) -> Evaluation:
    """An entity is right if its words and its label are."""
    true = [set(scheme.entities(each.true)) for each in sentences]
    predicted = [set(scheme.entities(each.predicted)) for each in sentences]
    right = [one & other for one, other in zip(true, predicted, strict=True)]
    true_counts, predicted_counts, hits = (
        np.array(list(map(len, sets))) for sets in (true, predicted, right)
    )
    positions = np.array([each.position for each in sentences])
    right_words = np.array([sum(map(str.__eq__, each.true, each.predicted)) for each in sentences])
    words = np.array([len(each.words) for each in sentences])

    def ratio(values: np.ndarray, weights: np.ndarray) -> RowScores:
        return RowScores.of("mean", positions, values=values, weights=weights)

    evaluation = Evaluation.of(
        {
            "f1": ratio(2 * hits, true_counts + predicted_counts),
            "precision": ratio(hits, predicted_counts),
            "recall": ratio(hits, true_counts),
            "accuracy": ratio(right_words, words),
        },
        per_class=_per_class(true, predicted, right),
    )

    def describe(row: int) -> dict[str, Any]:
        own_words = sentences[row].words
        return {"label": show(true[row], own_words), "predicted": show(predicted[row], own_words)}

    badness = true_counts + predicted_counts - 2 * hits
    evaluation.cases = Cases(positions, badness, describe, "confident_errors")
    evaluation.predictions = [each.predicted for each in sentences]
    evaluation.references = [each.true for each in sentences]
    if true_counts.any() and not predicted_counts.any():
        evaluation.findings = ["It finds no entity at all. Try more train.epochs."]
    return evaluation


def show(entities: set[Entity], words: list[str]) -> str:
    return ", ".join(f"{' '.join(words[a:b])} ({label})" for a, b, label in sorted(entities))


def _per_class(*by_row: list[set[Entity]]) -> list[dict[str, Any]]:
    """From the true, the predicted and the right entities."""
    counters = [Counter(entity.label for row in rows for entity in row) for rows in by_row]
    labels = sorted(counters[0] | counters[1])
    counts = [np.array([counter[label] for label in labels]) for counter in counters]
    return standard.per_class(labels, *counts)
