"""Tokenizes a classifier's rows, which hold a text, a pair of texts, or token ids."""

import itertools
import re
from typing import NamedTuple

import numpy as np

from tunewell.data import tokenized
from tunewell.data.columns import Roles
from tunewell.data.encoding import Cells, EncodedChunk, concatenate, parse_rows, text_hash
from tunewell.data.labels import label_cells
from tunewell.data.rows import BadRow, Chunk, Remark, TooLong, joined
from tunewell.rendering.texts import TruncatingTokenizer
from tunewell.tasks.base import Task

BESIDE_INPUT_IDS = ["attention_mask", "token_type_ids"]
_TOTAL = re.compile(
    r"(grand |sub)?totals?|sum(me)?|average|mean|gesamt(summe)?|totale|totaal|moyenne|mittelwert"
)


class _Parsed(NamedTuple):
    texts: list[str]
    label: str


def encode_texts(task: Task, chunk: Chunk, tokenize: TruncatingTokenizer) -> EncodedChunk:
    """Tokenize the texts of a chunk's rows in one call, and read their labels."""

    def parse(cells: Cells) -> _Parsed:
        texts = [joined(cells[role], role) for role in ("text", "text_pair") if role in cells]
        return _Parsed(texts, label_cells.of_row(cells, task.roles))

    rows, faults = parse_rows(chunk, task.roles, parse)
    faults |= empty_labels(task, {position: row.label for position, row in rows.items()})
    _remark_on_totals(chunk, rows)
    result = tokenize([row.texts for row in rows.values()])
    for position, ids, lost in zip(rows, result.ids, result.lost_tokens, strict=True):
        if lost and not task.truncates:
            faults[position] = TooLong(f"the row has more than {task.max_length:,} tokens")
        elif not ids:
            faults[position] = BadRow("the text gives no tokens", "Fill it in")

    is_good = [position not in faults for position in rows]
    good_rows = list(itertools.compress(rows.values(), is_good))
    good_ids = list(itertools.compress(result.ids, is_good))
    tokens = concatenate(good_ids, np.int32)
    types = np.zeros(len(tokens), np.uint8)
    if result.types:
        types = concatenate(list(itertools.compress(result.types, is_good)), np.uint8)
    return EncodedChunk(
        tokens=tokens,
        fields={"token_type_ids": types},
        lengths=np.array([len(ids) for ids in good_ids], np.int32),
        positions=np.array(list(itertools.compress(rows, is_good)), np.int64),
        num_targets=np.ones(len(good_rows), np.int32),
        texts=[text_hash("\x1f".join(map(str.strip, row.texts))) for row in good_rows],
        lost_tokens=np.array(list(itertools.compress(result.lost_tokens, is_good)), np.int32),
        labels=[row.label for row in good_rows],
        faults=faults,
    )


def encode_token_ids(task: Task, chunk: Chunk) -> EncodedChunk:
    """Check and truncate a chunk's rows that are already tokenized, and read their labels."""
    vocabulary = task.spec.vocabulary
    rows = tokenized.TokenRows(chunk, task.roles["input_ids"][0], BESIDE_INPUT_IDS, vocabulary)
    rows.require_framing()
    types = rows.beside.get("token_type_ids")
    known_types = getattr(task.spec.config, "type_vocab_size", 0)
    if types is not None and known_types:
        fault = BadRow(f"a token type is not one of the model's {known_types}")
        rows.reject(rows.count((types < 0) | (types >= known_types)) > 0, fault)
    labels, faults = _read_labels(chunk, task.roles)
    rows.faults = faults | empty_labels(task, labels) | rows.faults
    rows.limit(task.max_length, task.truncates, len(vocabulary.suffix_ids))
    rows.drop_faults()
    zeros = np.zeros(len(rows.tokens), np.uint8)
    return EncodedChunk(
        tokens=rows.tokens,
        fields={"token_type_ids": rows.beside.get("token_type_ids", zeros)},
        lengths=rows.lengths,
        positions=rows.positions,
        num_targets=np.ones_like(rows.lengths),
        texts=rows.hashes(),
        lost_tokens=rows.lost_tokens,
        labels=[label for position, label in labels.items() if position not in rows.faults],
        faults=rows.faults,
    )


def empty_labels(task: Task, labels: dict[int, str]) -> dict[int, BadRow]:
    """Return a fault for each empty label, so that the run is refused before all rows are read.

    `labels` has each row's label, by its position in the chunk. An empty one is no fault if it
    may mean "no label": in multi-label data, or where a teacher supplies the answer.
    """
    data = task.job.data
    if not _label_columns(task.roles) or data.on_bad_row != "refuse" or all(labels.values()):
        return {}
    if data.label_type == "multiple" or data.label_separator or task.job.distill:
        return {}
    if any(map(label_cells.may_be_several, labels.values())):
        return {}
    return {position: label_cells.EMPTY for position, label in labels.items() if not label}


def _label_columns(roles: Roles) -> list[str]:
    return roles.get("label") or roles.get("score") or []


def _read_labels(chunk: Chunk, roles: Roles) -> tuple[dict[int, str], dict[int, BadRow]]:
    """Return the labels of a chunk's rows as text, and the faults, both by the row's position."""
    names = _label_columns(roles)
    if len(names) == 1:
        cells = chunk.cells(names[0])
        # Parsing integer labels row by row would take longer than reading the token ids.
        if set(map(type, cells)) == {int}:
            return dict(enumerate(map(str, cells))), {}
    label_role = {"label": names} if names else {}
    return parse_rows(chunk, label_role, lambda cells: label_cells.of_row(cells, label_role))


def _remark_on_totals(chunk: Chunk, rows: dict[int, _Parsed]) -> None:
    """Point out rows that look like the line of totals at the end of a spreadsheet."""
    for position, (texts, label) in rows.items():
        is_named_total = len(texts[0]) < 20 and _TOTAL.fullmatch(texts[0].strip(": ").lower())
        if is_named_total and isinstance(label_cells.numbers_of([label])[0], float):
            cause = "the text and its number look like a table's total"
            chunk.remark(position, Remark(cause, "If it is one, remove it", (texts[0],)))
