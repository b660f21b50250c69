"""Finds the texts, media and labels of a classifier among a file's columns."""

import itertools
import re
from dataclasses import replace

import numpy as np

from tunewell.data import columns
from tunewell.data.checks import free_text
from tunewell.data.columns import Header, Roles
from tunewell.data.labels import label_cells, targets
from tunewell.data.media import kinds
from tunewell.data.rows import Chunk, folded, is_filled
from tunewell.tasks.detect.base import ColumnDetector
from tunewell.tasks.detect.retrieval import RANKING_SHAPE, RerankerDetector

PROBABILITIES = ("soft_labels", "probs", "probabilities")
NOT_LABELS = (*columns.MESSAGES, *columns.RESPONSES, *columns.TEXTS, "caption")
MAX_SUGGESTIONS = 5
MAX_RIVAL_CLASSES = 10
# Columns of these names have few values, but are not taken for the label in place of `target`.
NOT_RIVALS = (*NOT_LABELS, "source", "split", "fold", "lang", "language", "annotator", "year")


class ClassifyDetector(ColumnDetector):
    """Finds labelled texts, pairs of texts, token ids or media, or else a reranker's rows."""

    def guess_roles(self, header: Header) -> Roles:
        roles = _guess_labelled(header)
        if header.task_is_given and not self.fits(roles):
            return RerankerDetector([RANKING_SHAPE]).guess_roles(header) or roles
        return roles

    def variant(self, roles: Roles) -> str | None:
        kind = kinds.of_roles(roles)
        if kind:
            return f"{kind.role}_classifier"
        return "reranker" if "positive" in roles else None

    def can_mix(self, first: Roles, second: Roles) -> bool:
        return super().can_mix(first, second) and self.variant(first) == self.variant(second)

    def guess_inputs(self, header: Header) -> Roles:
        given = columns.without_answers(header.given)
        if not given and "input_ids" in header.free:
            return {"input_ids": ["input_ids"]}
        return given or columns.without_empty(_guess_texts(header.free, {}))

    def input_roles(self, trained: Roles) -> Roles:
        """A trained reranker is a classifier of pairs, so its query and passage become one."""
        if "positive" in trained:
            return {"text": trained["anchor"], "text_pair": trained["positive"]}
        return super().input_roles(trained)

    def suggest_roles(self, names: list[str], sample: Chunk) -> list[Roles]:
        """Propose the longest column as the text, and columns whose values recur as the label."""
        cells = {name: [str(cell) for cell in sample.cells(name)] for name in names}
        longest = max(names, key=lambda name: sum(map(len, cells[name])))
        text = next((name for name in columns.TEXTS if name in names), longest)
        flags = _flag_columns([name for name in names if name != text], sample)
        suggestions = [{"text": [text], "label": flags}] if flags else []

        texts = _suggest_pair(names, sample) or {"text": [text]}
        read = columns.names_in(texts)
        variety = {name: len(set(cells[name])) for name in names if name not in read}
        for name in sorted(variety, key=variety.__getitem__):
            if variety[name] < min(2, len(sample)) or name in map(folded, flags):
                continue
            recurs = variety[name] <= max(len(sample) / 2, targets.MIN_VALUES)
            is_number = all(isinstance(n, float) for n in label_cells.numbers_of(cells[name]))
            has_fractions = is_number and any(re.search(r"\.\d*[1-9]", c) for c in cells[name])
            if recurs and not has_fractions:
                subjects = [n for n in (*columns.ASPECTS, "target") if n in variety and n != name]
                if subjects and "text_pair" not in texts and _holds_words(sample, subjects[0]):
                    suggestions.append(texts | {"text_pair": subjects[:1], "label": [name]})
                suggestions.append(texts | {"label": [name]})
            elif is_number:
                suggestions.append(texts | {"score": [name]})
        return suggestions[:MAX_SUGGESTIONS]

    def answer_role(self, trained: Roles) -> str:
        # `guess_roles` reads a query and a passage as a pair only if there is also a score.
        return "score" if "text_pair" in trained or "positive" in trained else "label"


def _guess_labelled(header: Header) -> Roles:
    """Guess the roles of rows that have a label or a score. The result may be incomplete."""
    roles = dict(header.given)
    if "label" not in roles and "score" not in roles:
        categories = [
            name for name in header.free if name in columns.CATEGORIES or name.endswith("_label")
        ]
        roles["label"] = header.only(columns.LABELS) or header.only(categories)
        if roles["label"] == ["target"] and _target_has_rival(header):
            return {}
        if not roles["label"] and not categories:
            roles["score"] = header.only(columns.SCORES)
            if not roles["score"]:
                roles |= _guess_exported_labels(header)

    others = [name for name in header.free if name not in columns.names_in(roles)]
    if header.media:
        if len(others) == 1 and others[0] not in NOT_LABELS and not any(roles.values()):
            roles["label"] = others
    elif "input_ids" in roles or ("input_ids" in others and "text" not in roles):
        roles.setdefault("input_ids", ["input_ids"])
        if not header.task_is_given and header.holds_lists(roles.get("label", [])):
            return {}  # A label for each token is meant for a language model.
    elif "text" not in roles:
        roles |= _guess_texts(others, roles) or _guess_exchange(header, others)
        text = roles.get("text", [])
        aspect = columns.only_one(others, columns.ASPECTS)
        if text and aspect != text and not roles.get("text_pair"):
            roles["text_pair"] = aspect
        if _is_for_generation(header, roles):
            return {}
    return columns.without_empty(roles)


def _is_for_generation(header: Header, roles: Roles) -> bool:
    """Return whether the guessed text is a conversation, or the label is a text to generate."""
    text = roles.get("text", [])
    if header.holds_objects(text) or header.holds_objects(roles.get("text_pair", [])):
        return True
    is_target = roles.get("label") == ["target"] and "label" not in header.given
    if not text or not is_target or header.task_is_given:
        return False
    return free_text.holds_answers(header.sample, "target", text[0])


def _suggest_pair(names: list[str], sample: Chunk) -> Roles:
    """Propose a pair of texts: a prompt and its response, or the only two columns of sentences."""
    exchange = _guess_exchange(Header(sample, {}, names, task_is_given=True), names)
    if exchange:
        return exchange
    sentences = [name for name in names if free_text.holds_sentences(sample, name)]
    return {"text": sentences[:1], "text_pair": sentences[1:]} if len(sentences) == 2 else {}


def _guess_texts(names: list[str], roles: Roles) -> Roles:
    """Find the text, or the pair of texts, among the columns `names`. `roles` has the label."""
    pairs = list(columns.PAIRS)
    if roles.get("score"):
        pairs += itertools.product(columns.ANCHORS, columns.POSITIVES)
    for first, second in pairs:
        if first in names and second in names:
            return {"text": [first], "text_pair": roles.get("text_pair", [second])}
    if "text" in names:
        return {"text": ["text"]}
    if len(names) == 1:
        return {"text": names}
    if {*columns.PROMPTS, "query"} & set(names) and set(columns.RESPONSES) & set(names):
        return {}  # Neither a prompt nor its response is the whole input.
    return {"text": columns.only_one(names, columns.TEXTS)}


def _holds_words(sample: Chunk, name: str) -> bool:
    """Return whether any cell of a column contains a word."""
    return any(free_text.count_words(str(cell)) for cell in sample.cells(name))


def _target_has_rival(header: Header) -> bool:
    """Return whether `target` may be what a text is about, while another column is its label."""
    sample = header.sample
    if not _holds_words(sample, "target"):
        return False
    for name in header.free:
        cells = list(map(str, sample.cells(name)))
        values = set(cells)
        pairs = set(zip(cells, map(str, sample.cells("target")), strict=True))
        has_few_values = 1 < len(values) <= min(MAX_RIVAL_CLASSES, len(sample) / 4)
        # A column that only numbers or renames the targets is the same label.
        if has_few_values and len(pairs) > len(values) and name not in NOT_RIVALS:
            return True
    return False


def _guess_exchange(header: Header, names: list[str]) -> Roles:
    """Read a prompt and its response, among the columns `names`, as a pair of texts."""
    header = replace(header, free=names)
    prompt = header.question()
    response = header.given.get("text_pair") or header.only(columns.RESPONSES)
    return {"text": prompt, "text_pair": response} if prompt and response else {}


def _guess_exported_labels(header: Header) -> Roles:
    """Find labels as annotation tools export them.

    These are Label Studio's nested choices, spaCy's `cats`, a column of probabilities, or one
    column for each class.
    """
    label = header.first(["annotations.result.value.choices"])
    has_choices = label and any(map(is_filled, header.sample.cells(label[0])))
    if has_choices and header.first(["data.text"]):
        return {"label": label, "text": header.given.get("text", ["data.text"])}
    if header.holds_objects(header.only(["cats"])):
        return {"label": ["cats"]}
    if header.only(PROBABILITIES):
        return {"label": header.only(PROBABILITIES)}
    flags = _flag_columns(header.free, header.sample) or _probability_columns(header)
    # Beside further columns, flags may be there for another reason.
    others = len(header.free) - len(flags)
    has_input = "text" in header.given or header.media
    return {"label": flags} if others == (0 if has_input else 1) else {}


def _flag_columns(names: list[str], sample: Chunk) -> list[str]:
    """Return the columns that hold only yes and no, if there are several.

    They are spelled as in the file, since their names become the classes.
    """
    flags = []
    for name in names:
        cells = sample.cells(name)
        if any(map(is_filled, cells)) and all(label_cells.flag_of(c) is not None for c in cells):
            flags.append(sample.spellings.get(name, name))
    return flags if len(flags) > 1 else []


def _probability_columns(header: Header) -> list[str]:
    """Return the numeric columns, if there are several and they add up to 1 in every row."""
    numbers = {
        header.sample.spellings.get(name, name): label_cells.numbers_of(
            [str(cell) for cell in header.sample.cells(name)]
        )
        for name in header.free
    }
    numbers = {
        name: values
        for name, values in numbers.items()
        if all(isinstance(value, float) for value in values)
    }
    add_up = np.allclose(np.array(list(numbers.values()), float).sum(0), 1, atol=0.02)
    return list(numbers) if add_up and len(numbers) > 1 else []
