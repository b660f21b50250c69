"""One label for each text or pair of texts."""

import itertools
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from tunewell.data import tokenized
from tunewell.data.cache import Encoded, text_hash
from tunewell.data.columns import Roles, names_in
from tunewell.data.examples import Example
from tunewell.data.rows import BadRow, Chunk, TooLong, joined
from tunewell.errors import Refused
from tunewell.job.schema import Data
from tunewell.models.batch import Batch
from tunewell.models.blueprint import Blueprint
from tunewell.models.network import Network
from tunewell.tasks.protocol import parse_rows


class Classify:
    def __init__(self, blueprint: Blueprint, data: Data, roles: Roles) -> None:
        """Without a label among the roles, rows are encoded for prediction."""
        self._tokenizer, self._vocabulary, self._roles = (
            blueprint.tokenizer,
            blueprint.vocabulary,
            roles,
        )
        self._max_length, self._truncate = data.max_length or 0, data.on_too_long == "truncate"
        self._types = getattr(blueprint.config, "type_vocab_size", 0)
        self.metrics = {"accuracy": True, "macro_f1": True, "loss": False}
        self.wanted = names_in(roles) + (tokenized.COMPANIONS[:2] if "input_ids" in roles else [])
        self.stop_ids: list[int] = []
        framing = self._tokenizer.num_special_tokens_to_add(pair="text_pair" in roles)
        if self._max_length <= framing:
            raise Refused(f"data.max_length leaves no room for text. Set it above {framing}.")

    def encode(self, chunk: Chunk) -> Encoded:
        if "input_ids" in self._roles:
            return self._from_ids(chunk)
        rows, faults = parse_rows(chunk, self._roles, self._parse)
        tokens, types, cut = self._tokenize([texts for texts, _ in rows.values()])
        for position, ids, was_cut in zip(rows, tokens, cut, strict=True):
            if was_cut and not self._truncate:
                faults[position] = TooLong(f"the row has more than {self._max_length:,} tokens")
            elif not ids:
                faults[position] = BadRow("the text gives no tokens", "Fill it in")
        good = [position not in faults for position in rows]
        kept = list(itertools.compress(rows.values(), good))
        lengths = np.array([len(ids) for ids in itertools.compress(tokens, good)], dtype=np.int32)

        def flat(values: list[list[int]]) -> np.ndarray:
            chained = itertools.chain.from_iterable(itertools.compress(values, good))
            return np.fromiter(chained, np.int32, int(lengths.sum()))

        return Encoded(
            tokens=flat(tokens),
            marks=flat(types) if types else np.zeros(lengths.sum(), np.uint8),
            lengths=lengths,
            weights=np.ones_like(lengths),
            texts=[text_hash("\x1f".join(text.strip() for text in texts)) for texts, _ in kept],
            cut=np.array(cut, dtype=bool)[np.array(good, dtype=bool)],
            labels=[label for _, label in kept],
            faults=faults,
        )

    def _parse(self, row: dict[str, list[Any]]) -> tuple[list[str], str]:
        texts = [joined(row[role], role) for role in ("text", "text_pair") if role in row]
        return texts, _label(row)

    def _tokenize(
        self, rows: list[list[str]]
    ) -> tuple[list[list[int]], list[list[int]], list[bool]]:
        """Token ids, token types (none where all are 0), and which rows were cut."""
        if not rows:
            return [], [], []
        tokenizer, sides = self._tokenizer, [list(side) for side in zip(*rows, strict=True)]
        options = {"truncation": True, "max_length": self._max_length}
        first = tokenizer(*rows[0], **options)  # which also sets the back end's truncation
        typed = "token_type_ids" in first and (len(sides) > 1 or any(first["token_type_ids"]))
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            # Without the character offsets, which transformers always has it work out.
            found = backend.encode_batch_fast(list(map(tuple, rows)) if sides[1:] else sides[0])
            types = [encoding.type_ids for encoding in found] if typed else []
            return [e.ids for e in found], types, [bool(e.overflowing) for e in found]
        encoded, whole = tokenizer(*sides, **options), tokenizer(*sides)["input_ids"]
        cut = [len(ids) > self._max_length for ids in whole]
        return encoded["input_ids"], encoded["token_type_ids"] if typed else [], cut

    def _from_ids(self, chunk: Chunk) -> Encoded:
        column = self._roles["input_ids"][0]
        rows = tokenized.TokenRows(chunk, column, tokenized.COMPANIONS[:2], self._vocabulary)
        rows.require_framing()
        if (types := rows.beside.get("token_type_ids")) is not None and self._types:
            fault = BadRow(f"a token type is not one of the model's {self._types}")
            rows.reject(rows.count((types < 0) | (types >= self._types)) > 0, fault)
        labels, faults = self._labels(chunk)
        rows.faults = faults | rows.faults
        rows.limit(self._max_length, self._truncate, len(self._vocabulary.closing))
        rows.drop_faults()
        return Encoded(
            tokens=rows.tokens,
            marks=rows.beside.get("token_type_ids", np.zeros(len(rows.tokens), np.uint8)),
            lengths=rows.lengths,
            weights=np.ones_like(rows.lengths),
            texts=rows.hashes(),
            cut=rows.cut,
            labels=[label for position, label in labels.items() if position not in rows.faults],
            faults=rows.faults,
        )

    def _labels(self, chunk: Chunk) -> tuple[dict[int, str], dict[int, BadRow]]:
        roles = {role: names for role, names in self._roles.items() if role == "label"}
        cells = chunk.cells(roles["label"][0]) if roles else []
        if set(map(type, cells)) == {int}:  # row by row, these would cost more than the token ids
            return dict(enumerate(map(str, cells))), {}
        return parse_rows(chunk, roles, _label)

    def loss(self, network: Network, batch: Batch) -> Tensor:
        return F.cross_entropy(network.class_logits(batch), batch.labels, reduction="sum")

    def tally(self, network: Network, batch: Batch) -> np.ndarray:
        """[4, classes]: summed loss, true rows, predicted rows, rightly predicted rows."""
        logits = network.class_logits(batch)
        losses = F.cross_entropy(logits, batch.labels, reduction="none").cpu().numpy()
        true, given = batch.labels.cpu().numpy(), logits.argmax(-1).cpu().numpy()
        counted = ((true, losses), (true, None), (given, None), (true[true == given], None))
        return np.array([np.bincount(c, w, logits.shape[1]) for c, w in counted], dtype=np.float64)

    def scores(self, tally: np.ndarray) -> dict[str, float]:
        losses, true, given, right = tally
        seen = true + given > 0
        return {
            "accuracy": float(right.sum() / true.sum()),
            "macro_f1": float((2 * right[seen] / (true + given)[seen]).mean()),
            "loss": float(losses.sum() / true.sum()),
        }

    def describe(self, example: Example) -> dict[str, Any]:
        text = self._tokenizer.decode(example.tokens.tolist(), clean_up_tokenization_spaces=False)
        return {"text": text, "supervised": "", "pieces": [(text, False)]}


def _label(row: dict[str, list[Any]]) -> str:
    if "label" not in row:
        return ""
    if isinstance(row["label"][0], list):
        raise BadRow("the label is a list, and this version learns one label a row", "Keep one")
    return joined(row["label"], "label").strip()
