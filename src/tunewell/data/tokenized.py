"""Reads pre-tokenized rows. For speed, it handles whole chunks as arrays."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunewell.data.encoding import text_hash
from tunewell.data.rows import BadRow, Chunk, TooLong, folded
from tunewell.data.sources.formats.jsons import parse

COMPANIONS = ["attention_mask", "token_type_ids", "completion_mask", "assistant_masks"]
IGNORED = -100
_REMEDY = "Tokenize the data with this model's tokenizer"


@dataclass
class Vocabulary:
    """The size and special tokens of the model's tokenizer, against which ids are checked."""

    size: int
    pad: int | None  # None where the pad token also has another use, such as ending a text
    eos: int | None
    prefix_ids: list[int]  # the special tokens that the tokenizer puts around a text
    suffix_ids: list[int]


class TokenRows:
    """The concatenated token ids of pre-tokenized rows, with per-token columns such as masks.

    Padding is removed. Rows that can't be used are listed in `faults` until `drop_faults`.

    Args:
        chunk: The rows.
        ids: The column of token ids.
        beside: Other columns with a value for each token. The chunk need not have them.
        vocabulary: The size and special tokens of the model's tokenizer.
    """

    def __init__(self, chunk: Chunk, ids: str, beside: list[str], vocabulary: Vocabulary) -> None:
        self.faults = dict(chunk.faults)
        self._vocabulary = vocabulary
        self.tokens, self.lengths = self._ragged(chunk, ids)
        self.beside: dict[str, np.ndarray] = {}
        for name in beside:
            if folded(name) in chunk.columns:
                self.beside[name] = self._read_beside(chunk, name, ids)
        self._strip_padding()
        self.reject(self.lengths == 0, BadRow(f"{ids} is empty", "Fill it in"))
        foreign = self.count((self.tokens < 0) | (self.tokens >= vocabulary.size)) > 0
        cause = f"a token id is outside the model's vocabulary of {vocabulary.size:,}"
        self.reject(foreign, BadRow(cause, _REMEDY))
        self.positions = np.arange(len(chunk))
        self.lost_tokens = np.zeros(len(chunk), dtype=np.int32)

    def reject(self, rows: np.ndarray, fault: BadRow) -> None:
        """Mark the rows of a boolean mask as bad, unless they already have an error."""
        for position in np.flatnonzero(rows).tolist():
            self.faults.setdefault(position, fault)

    def starts(self) -> np.ndarray:
        """Return where each row starts in `tokens`."""
        return np.cumsum(self.lengths) - self.lengths

    def count(self, flags: np.ndarray) -> np.ndarray:
        """Count the flagged tokens in each row, given one flag for each of `tokens`."""
        ends = np.searchsorted(np.flatnonzero(flags), np.cumsum(self.lengths))
        return np.diff(ends, prepend=0)

    def require_framing(self) -> None:
        """Reject rows that lack this tokenizer's special tokens at their start or end.

        Another tokenizer's ids may all be in range, but its special tokens differ.
        """
        if len(self.tokens) == 0:
            return
        starts = self.starts()
        if self._vocabulary.prefix_ids:
            self._require_token(self._vocabulary.prefix_ids[0], starts, "start")
        if self._vocabulary.suffix_ids:
            self._require_token(self._vocabulary.suffix_ids[-1], starts + self.lengths - 1, "end")

    def _require_token(self, token: int, positions: np.ndarray, verb: str) -> None:
        """Reject each row that lacks `token` at its entry in `positions`."""
        cause = f"the ids don't {verb} with {token}, as this model's tokenizer's do"
        self.reject(self.tokens.take(positions, mode="clip") != token, BadRow(cause, _REMEDY))

    def limit(self, max_length: int, truncate: bool, suffix_length: int = 0) -> None:
        """Reject long rows, or truncate them, keeping their last `suffix_length` tokens."""
        long = self.lengths > max_length
        if not truncate:
            self.reject(long, TooLong(f"the row has more than {max_length:,} tokens"))
        elif long.any():
            position = np.arange(len(self.tokens)) - np.repeat(self.starts(), self.lengths)
            in_suffix = position >= np.repeat(self.lengths, self.lengths) - suffix_length
            self.lost_tokens = np.maximum(self.lengths - max_length, 0)
            self._keep((position < max_length - suffix_length) | in_suffix)

    def drop_faults(self) -> None:
        """Remove the rejected rows."""
        good = np.ones(len(self.lengths), dtype=bool)
        good[list(self.faults)] = False
        self._keep(np.repeat(good, self.lengths))
        self.lengths, self.positions = self.lengths[good], self.positions[good]
        self.lost_tokens = self.lost_tokens[good]

    def hashes(self) -> list[int]:
        """Hash each row's ids, to find duplicates."""
        content = self.tokens.astype(np.int32, copy=False).data.cast("B")
        ends = [0, *(4 * np.cumsum(self.lengths)).tolist()]
        return [text_hash(content[start:end]) for start, end in itertools.pairwise(ends)]

    def _read_beside(self, chunk: Chunk, name: str, ids: str) -> np.ndarray:
        """Read a per-token column. A row of the wrong length is rejected, and gets zeros."""
        values, lengths = self._ragged(chunk, name)
        matches = lengths == self.lengths
        if matches.all():
            return values
        self.reject(~matches, BadRow(f"{name} is not as long as {ids}"))
        aligned = np.zeros(len(self.tokens), dtype=values.dtype)
        aligned[np.repeat(matches, self.lengths)] = values[np.repeat(matches, lengths)]
        return aligned

    def _keep(self, flags: np.ndarray) -> None:
        """Keep only the flagged tokens, in the ids and in every per-token column."""
        if not flags.all():
            self.lengths = self.count(flags)
            self.tokens = self.tokens[flags]
            self.beside = {name: values[flags] for name, values in self.beside.items()}

    def _strip_padding(self) -> None:
        """Remove padding, by the attention mask, or else the pad token, or else repeated EOS."""
        if "attention_mask" in self.beside:
            self._keep(self.beside.pop("attention_mask") != 0)
        elif self._vocabulary.pad is not None:
            self._keep(self.tokens != self._vocabulary.pad)
        elif self._vocabulary.eos is not None and len(self.tokens):
            # The rows may be padded with EOS. Of the EOS tokens that end a row, the first is real.
            is_eos = self.tokens == self._vocabulary.eos
            others = np.cumsum(~is_eos)
            at_end = np.repeat(others[np.maximum(np.cumsum(self.lengths) - 1, 0)], self.lengths)
            follows_eos = np.roll(is_eos, 1)
            follows_eos[self.starts()[self.lengths > 0]] = False
            self._keep(~(is_eos & follows_eos & (others == at_end)))

    def _ragged(self, chunk: Chunk, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Read a column of integer lists, and return their concatenation and their lengths."""
        column: Any = chunk.columns.get(folded(name))
        if hasattr(column, "value_lengths") and column.null_count == 0:  # an Arrow list
            values = column.flatten().to_numpy(zero_copy_only=False)
            if values.dtype.kind in "iub":
                return values, column.value_lengths().to_numpy().astype(np.int64)
        rows = []
        for position, cell in enumerate(chunk.cells(name)):
            try:
                row = np.array(parse(cell) if isinstance(cell, str) else cell)
                if row.ndim != 1 or (len(row) and row.dtype.kind not in "iub"):
                    raise ValueError
            except (BadRow, ValueError):
                self.faults.setdefault(position, BadRow(f"{name} is not a list of whole numbers"))
                row = np.empty(0)
            rows.append(row.astype(np.int64))
        return np.concatenate(rows), np.array([len(row) for row in rows], dtype=np.int64)
