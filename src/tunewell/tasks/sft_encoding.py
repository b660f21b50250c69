"""Turns rows into examples for supervised fine-tuning: documents, conversations or token ids."""

from __future__ import annotations

import json

import numpy as np

from tunewell.data import tokenized
from tunewell.data.chat.conversations import conversation_of, report_leftovers
from tunewell.data.chat.messages import Leftovers
from tunewell.data.encoding import Cells, EncodedChunk, EncodedRow, parse_rows, text_hash
from tunewell.data.labels import label_cells
from tunewell.data.rows import BadRow, Chunk, Pointless, TooLong
from tunewell.errors import quoted
from tunewell.rendering.image_tokens import up_to_last_target
from tunewell.rendering.loss_masks import Masked, Text
from tunewell.rendering.renderer import ChatRenderer, DocumentRenderer
from tunewell.tasks.base import Task


def encode_documents(task: Task, renderer: DocumentRenderer, chunk: Chunk) -> EncodedChunk:
    """Encode plain documents, in which every token is supervised."""
    documents, faults = parse_rows(chunk, task.roles, renderer.render)
    if task.job.data.on_too_long != "split":
        texts = {position: [Text(text, None, text)] for position, text in documents.items()}
        return _encode_texts(task, renderer, texts, faults)

    examples = []
    split = renderer.tokenize.split(list(documents.values()))
    for position, windows in zip(documents, split, strict=True):
        for window in windows:
            example = EncodedRow(position, [window.encoding()], text_hash(window.tokens.data))
            example.num_targets = len(window.tokens) - 1
            examples.append(example)
    return EncodedChunk.of(examples, faults, task.field_types)


def encode_conversations(task: Task, renderer: ChatRenderer, chunk: Chunk) -> EncodedChunk:
    """Encode conversations, in which the replies are supervised."""

    def render(cells: Cells) -> tuple[list[Text], Leftovers]:
        if "label" in cells:
            _require_good_answer(cells["label"][0])
        takes_images = task.spec.media is not None
        conversation = conversation_of(cells, answered=True, takes_images=takes_images)
        return renderer.render_with_media(conversation, chunk), conversation.leftovers

    rendered, faults = parse_rows(chunk, task.roles, render)
    texts = {}
    for position, (row_texts, leftovers) in rendered.items():
        texts[position] = row_texts
        report_leftovers(leftovers, chunk, position, task.roles)
    return _encode_texts(task, renderer, texts, faults)


def encode_token_ids(task: Task, chunk: Chunk) -> EncodedChunk:
    """Encode rows that are tokenized already, with any loss masks or labels that come with them."""
    label_columns = task.roles.get("label", [])
    beside = tokenized.COMPANIONS + label_columns
    rows = tokenized.TokenRows(chunk, task.roles["input_ids"][0], beside, task.spec.vocabulary)

    loss_mask = np.ones(len(rows.tokens), dtype=bool)  # [all the rows' tokens]
    for name in ("completion_mask", "assistant_masks"):
        if name in rows.beside:
            loss_mask &= rows.beside[name] != 0
    if label_columns and label_columns[0] in rows.beside:
        labels = rows.beside[label_columns[0]]
        loss_mask &= labels != tokenized.IGNORED
        fault = BadRow("the labels are not the input_ids or -100", "Give them unshifted")
        rows.reject(rows.count(loss_mask & (labels != rows.tokens)) > 0, fault)
    if task.job.data.loss_on == "all":
        loss_mask[:] = True
    loss_mask[rows.starts()[rows.lengths > 0]] = False  # Nothing predicts a row's first token.

    rows.beside = {"loss_mask": loss_mask}
    rows.limit(task.max_length, task.truncates)
    for position in np.flatnonzero(rows.count(rows.beside["loss_mask"]) == 0).tolist():
        rows.faults.setdefault(position, _no_targets(task, rows.lost_tokens[position]))
    rows.drop_faults()
    return EncodedChunk(
        tokens=rows.tokens,
        fields=rows.beside,
        lengths=rows.lengths,
        positions=rows.positions,
        num_targets=rows.count(rows.beside["loss_mask"]),
        texts=rows.hashes(),
        lost_tokens=rows.lost_tokens,
        faults=rows.faults,
    )


def _require_good_answer(label: object) -> None:
    """Raise `BadRow` unless a row's label rates its answer as good."""
    is_good = label_cells.flag_of(label)
    if is_good is None or label in (None, ""):
        cause = f"the label {quoted(label)} doesn't say whether the answer is good"
        raise BadRow(cause, "Give true or false")
    if not is_good:
        raise Pointless("the answer is marked as bad")


def _encode_texts(
    task: Task,
    renderer: ChatRenderer | DocumentRenderer,
    texts: dict[int, list[Text]],
    faults: dict[int, BadRow],
) -> EncodedChunk:
    """Tokenize the rendered texts of all rows in one call, and build their examples.

    The keys of `texts` and `faults` are the rows' positions in their chunk.
    """
    sequences = iter(renderer.tokenize([text for row in texts.values() for text in row]))
    examples = []
    for position, row_texts in texts.items():
        row = [(text, next(sequences)) for text in row_texts]
        try:
            examples += _examples_of_row(task, renderer, position, row)
        except BadRow as fault:
            faults[position] = fault
    return EncodedChunk.of(examples, faults, task.field_types)


def _examples_of_row(
    task: Task,
    renderer: ChatRenderer | DocumentRenderer,
    position: int,
    row: list[tuple[Text, Masked]],
) -> list[EncodedRow]:
    """Truncate one row's sequences and build its examples, or raise `BadRow`.

    A sequence that is left with no supervised token is dropped.
    """
    # An encoder-decoder's sequence holds its source and its target, each within its own limit.
    limit = task.max_length + (task.job.data.max_target_length or 0)
    lost_tokens = sum(sequence.lost_beyond(limit) for _, sequence in row)
    if lost_tokens and not task.truncates:
        raise _too_long(task)

    examples: list[EncodedRow] = []
    for text, sequence in row:
        kept = sequence.first(limit)
        if text.images:
            kept = up_to_last_target(kept)
        # A row's later examples get other hashes, so that they don't count as its duplicates.
        identity = text.text if examples else text.question
        example = EncodedRow(position, [kept.encoding()], text_hash(identity))
        if text.images:
            assert isinstance(renderer, ChatRenderer)
            example.media = renderer.image_tokens.place(text.images, kept.tokens)
        example.num_targets = int(np.count_nonzero(kept.loss_mask))
        if task.job.eval.samples and text.spans:
            example.reference = json.dumps([text.text[start:end] for start, end in text.spans])
        if example.num_targets:
            examples.append(example)
    if not examples:
        raise _no_targets(task, lost_tokens)
    examples[0].lost_tokens = lost_tokens
    return examples


def _too_long(task: Task) -> TooLong:
    """Build the error for a row that exceeds the length limit, and may not be truncated."""
    max_target = task.job.data.max_target_length
    if max_target:
        limits = f"{task.max_length:,} tokens, or its target more than {max_target:,}"
        return TooLong(f"the source has more than {limits} (data.max_target_length)")
    return TooLong(f"the row has more than {task.max_length:,} tokens")


def _no_targets(task: Task, lost_tokens: int) -> BadRow:
    """Build the error for a row that has no supervised token, before or after truncation."""
    if not lost_tokens:
        return BadRow("the row has no token to learn", "Add a reply")
    if not task.truncates:
        return _too_long(task)
    return TooLong(f"the prompt alone fills data.max_length ({task.max_length:,} tokens)")
