"""Reads rows of a query with its positives and negatives, for embedding models and rerankers."""

from typing import Any

from tunewell.data.encoding import Cells
from tunewell.data.labels import label_cells
from tunewell.data.rows import joined


def texts_of(cells: Cells) -> list[list[str]]:
    """Return one list for each positive of a row: the query, that positive, and the negatives."""
    anchor = joined(cells["anchor"], "anchor")
    positives = _passages(cells["positive"][0], "positive")
    if len(cells["positive"]) > 1 or not positives:
        positives = [joined(cells["positive"], "positive")]
    negatives = [text for cell in cells.get("negative", ()) for text in _passages(cell, "negative")]
    return [[anchor, positive, *negatives] for positive in positives]


def _passages(cell: Any, role: str) -> list[str]:
    """Read a cell of one text or a list of them. DPR and Tevatron give each a title too."""
    if isinstance(cell, str) and cell.startswith(("['", '["')):  # A table's cell prints a list.
        cell = label_cells.as_list(cell) or cell
    texts = []
    for item in cell if isinstance(cell, list) else [cell]:
        has_text = isinstance(item, dict) and "text" in item
        parts = [item.get("title"), item["text"]] if has_text else [item]
        texts.append(joined(parts, role, required=False))
    return [text for text in texts if text]
