"""Rows of a query with its positives and negatives, for embedding models and rerankers."""

import itertools
import re
from typing import Any

from tunewell.data import columns
from tunewell.data.columns import Header, Roles
from tunewell.data.encoding import Cells
from tunewell.data.labels import label_cells
from tunewell.data.rows import joined

NEGATIVES = r"(hard_)?neg(ative)?(s|_?\d+|_passages|_ctxs|_texts?)?"  # their columns' names


def guess_roles(header: Header) -> Roles:
    given, score = header.given, header.only(columns.SCORES)
    if not score and header.task_is_given:
        score = header.only(columns.LABELS)
    negatives = [n for n in header.free if re.fullmatch(NEGATIVES, n)]
    others = [name for name in header.free if name not in score + negatives]

    pairs = list(itertools.product(columns.ANCHORS, columns.POSITIVES))
    if score or header.task_is_given:
        pairs += columns.PAIRS
    if header.task_is_given:  # then a question with its answer will do, or the only two columns
        questions, answers = columns.ANCHORS + columns.PROMPTS, ("context", *columns.RESPONSES)
        pairs += itertools.product(questions, answers)
        if len(others) == 2 and not given:
            pairs.append((others[0], others[1]))
    for anchor, positive in pairs:
        roles = {"anchor": [anchor], "positive": [positive]} | given
        if set(columns.names_in(roles)) <= {*others, *columns.names_in(given)}:
            if len(roles) == 2 and negatives:
                roles["negative"] = negatives
            elif len(roles) == 2 and score:
                roles["score"] = score
            return roles
    return {}


def texts_of(cells: Cells) -> list[list[str]]:
    """For each of a row's positives: the query, that positive, and the negatives."""
    anchor, positives = (
        joined(cells["anchor"], "anchor"),
        _passages(cells["positive"][0], "positive"),
    )
    if len(cells["positive"]) > 1 or not positives:
        positives = [joined(cells["positive"], "positive")]
    negatives = [text for cell in cells.get("negative", ()) for text in _passages(cell, "negative")]
    return [[anchor, positive, *negatives] for positive in positives]


def _passages(cell: Any, role: str) -> list[str]:
    """Reads a text or a list of them. DPR and Tevatron give each as a title and a text."""
    if isinstance(cell, str) and cell.startswith(("['", '["')):  # a list, in a table's cell
        cell = label_cells.as_list(cell) or cell
    texts = []
    for item in cell if isinstance(cell, list) else [cell]:
        has_text = isinstance(item, dict) and "text" in item
        parts = [item.get("title"), item["text"]] if has_text else [item]
        texts.append(joined(parts, role, required=False))
    return [text for text in texts if text]
