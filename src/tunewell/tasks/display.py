"""Shows examples to a person, in `plan`, the report and the list of mistakes."""

import itertools
import json
from typing import Any

import numpy as np

from tunewell.data.encoding import Cells
from tunewell.data.examples import Example
from tunewell.data.media import kinds, references
from tunewell.data.rows import BadRow, joined


def decode(tokenizer: Any, tokens: np.ndarray) -> str:
    """Decode tokens exactly as the model sees them, with their special tokens and spaces."""
    return str(tokenizer.decode(tokens.tolist(), clean_up_tokenization_spaces=False))


def with_loss_mask(tokenizer: Any, example: Example) -> dict[str, Any]:
    """Describe a language model's example as pieces of text that are supervised or are not."""
    text = decode(tokenizer, example.tokens)
    pieces = []
    tokens_done = 0
    characters_done = 0
    for is_supervised, run in itertools.groupby(example.fields["loss_mask"].tolist()):
        tokens_done += len(list(run))
        # Some tokenizers drop a space at the start of a text, so each whole prefix is decoded.
        end = len(decode(tokenizer, example.tokens[:tokens_done]))
        pieces.append((text[characters_done:end], bool(is_supervised)))
        characters_done = end
    supervised = "".join(piece for piece, is_supervised in pieces if is_supervised)
    return {"text": text, "supervised": supervised, "pieces": pieces}


def cells_as_text(cells: Cells) -> str:
    """Join a row's cells into one text, with a paragraph for each role."""
    texts: list[str] = []
    for role, values in cells.items():
        if kind := kinds.of_roles([role]):
            texts += map(kind.title_of, references.listed_in(values))
            continue
        try:
            texts.append(joined(values, role, required=False))
        except BadRow:  # The cell is no plain text. It may be a conversation.
            shown = kinds.without_content(values[0])
            texts.append(json.dumps(shown, ensure_ascii=False, default=str))
    return "\n\n".join(filter(None, texts))
