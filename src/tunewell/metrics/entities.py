"""Decodes entities from per-word tags, and scores them as conlleval and seqeval do."""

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
    """A labelled span of words, from `first` up to but not including `end`."""

    first: int
    end: int
    label: str


class Sentence(NamedTuple):
    """One row's words, with their true and their predicted tags."""

    position: int  # The position of the row's first example in its split.
    words: list[str]
    true: list[str]
    predicted: list[str]


class Scheme:
    """Decodes tags in the BIO, IOB1, BIOES and BILOU schemes.

    Tags may also have no prefix. If the tag set then has an O, neighbouring words with the same tag
    form one entity. If it has none, as with parts of speech, each word is an entity.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self._plain_prefix = "I" if OUTSIDE in names else "S"

    def parts(self, tag: str) -> tuple[str, str]:
        """Split a tag into its prefix, which is one of B, I, E, S and O, and its label."""
        match = _PREFIXED.fullmatch(tag)
        if match:
            return _SAME_AS.get(match[1], match[1]), match[2]
        return (OUTSIDE, "") if tag == OUTSIDE else (self._plain_prefix, tag)

    def entities(self, tags: Sequence[str]) -> list[Entity]:
        """Decode the entities from one sentence's tags."""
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
        """Split a word's tag into two tags, for its first part and for the rest of it."""
        prefix, label = self.parts(tag)
        if prefix in (OUTSIDE, "I"):
            return tag, tag
        if prefix == "B":
            return tag, f"I-{label}"
        return f"{'B' if prefix == 'S' else 'I'}-{label}", f"E-{label}"

    def fill_gaps(self, tags: list[str | None]) -> list[str]:
        """Give a tag to each word that has none, because the tokenizer dropped the word.

        Such a word joins an entity that continues on both sides of it, and is otherwise outside.
        """
        filled = [tag or OUTSIDE for tag in tags]
        gaps = [index for index, tag in enumerate(tags) if tag is None and index]
        next_tags: dict[int, str] = {}  # for each gap, the tag of the next word that has one
        for index in reversed(gaps):
            following = tags[index + 1] if index + 1 < len(tags) else OUTSIDE
            next_tags[index] = following or next_tags[index + 1]
        for index in gaps:
            after = next_tags[index]
            left, left_label = self.parts(filled[index - 1])
            right, right_label = self.parts(after)
            if left in "BI" and right in "IE" and left_label == right_label:
                filled[index] = after if right == "I" else f"I-{right_label}"
        return filled


def complete_tags(tags: list[str]) -> list[str]:
    """Return the sorted tag set in which every label has every prefix.

    A small training set may lack I-city although a later row has it.
    """
    matches = [match for match in map(_PREFIXED.fullmatch, tags) if match]
    prefixes = {match[0][:2] for match in matches}
    labels = {match[2] for match in matches}
    prefixes |= {f"I{prefix[1]}" for prefix in prefixes if prefix[0] == "B"}
    if matches:
        tags = [*tags, OUTSIDE, *(prefix + label for prefix in prefixes for label in labels)]
    scheme = Scheme(tags)
    return sorted(set(tags), key=lambda tag: (*reversed(scheme.parts(tag)), tag))


def evaluate(sentences: list[Sentence], scheme: Scheme) -> Evaluation:
    """Compute entity-level F1, precision and recall, and word-level accuracy.

    A predicted entity counts only if both its words and its label are right.
    """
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
    """Write entities for a person to read, as in "New York (city)"."""
    return ", ".join(f"{' '.join(words[a:b])} ({label})" for a, b, label in sorted(entities))


def _per_class(*by_row: list[set[Entity]]) -> list[dict[str, Any]]:
    """Score each label, given every row's true, predicted and correct entities."""
    counters = [Counter(entity.label for row in rows for entity in row) for rows in by_row]
    labels = sorted(counters[0] | counters[1])
    counts = [np.array([counter[label] for label in labels]) for counter in counters]
    return standard.per_class(labels, *counts)
