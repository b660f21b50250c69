"""One label, several labels or a number for each text or pair of texts."""

import itertools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tunewell.data import survey, tokenized
from tunewell.data.cache import Encoded, text_hash
from tunewell.data.columns import Roles, names_in
from tunewell.data.examples import Example, Examples
from tunewell.data.rows import BadRow, Chunk, TooLong, joined
from tunewell.data.targets import EMPTY, Targets, may_be_several, text_of
from tunewell.job.schema import Job
from tunewell.models.batch import Batch
from tunewell.models.network import Network
from tunewell.models.spec import ModelSpec
from tunewell.tasks import metrics
from tunewell.tasks.base import Evaluation, PredictBatches, parse_rows
from tunewell.tasks.texts import Cutter

THRESHOLD = 0.5
ERRORS = 20
METRICS = {
    "single": {"accuracy": True, "macro_f1": True, "loss": False},
    "multiple": {"macro_f1": True, "micro_f1": True, "accuracy": True, "loss": False},
    "number": {"mse": False, "mae": False, "spearman": True, "pearson": True, "loss": False},
}


class Classify:
    def __init__(self, spec: ModelSpec, job: Job, roles: Roles) -> None:
        """Without a label among the roles, rows are encoded for prediction."""
        data = job.data
        self._tokenizer, self._vocabulary = spec.tokenizer, spec.vocabulary
        self._roles = {"label" if role == "score" else role: n for role, n in roles.items()}
        self._max_length, self._truncate = data.max_length or 0, data.on_too_long == "truncate"
        self._cutter = Cutter(self._tokenizer, self._max_length, pairs="text_pair" in roles)
        self._types = getattr(spec.config, "type_vocab_size", 0)
        self._strict = data.on_bad_row == "refuse" and data.label_type != "multiple"
        self.threshold = job.eval.threshold or THRESHOLD
        self.wanted = names_in(roles) + (tokenized.COMPANIONS[:2] if "input_ids" in roles else [])
        self.stop_ids: list[int] = []
        # Known only once all rows are read.
        self.targets = Targets("single")
        self.class_weights: list[float] | None = None
        self._placed_weights: Tensor | None = None

    @property
    def metrics(self) -> dict[str, bool]:
        return METRICS[self.targets.kind]

    def encode(self, chunk: Chunk) -> Encoded:
        if "input_ids" in self._roles:
            return self._from_ids(chunk)
        rows, faults = parse_rows(chunk, self._roles, self._parse)
        faults |= self._empty_labels({position: label for position, (_, label) in rows.items()})
        tokens, types, cut = self._cutter([texts for texts, _ in rows.values()])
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

    def _empty_labels(self, labels: dict[int, str]) -> dict[int, BadRow]:
        """Among several labels a row, an empty cell means none. Elsewhere it is refused early."""
        if "label" not in self._roles or not self._strict or all(labels.values()):
            return {}
        if any(map(may_be_several, labels.values())):
            return {}
        return {position: EMPTY for position, label in labels.items() if not label}

    def _from_ids(self, chunk: Chunk) -> Encoded:
        column = self._roles["input_ids"][0]
        rows = tokenized.TokenRows(chunk, column, tokenized.COMPANIONS[:2], self._vocabulary)
        rows.require_framing()
        if (types := rows.beside.get("token_type_ids")) is not None and self._types:
            fault = BadRow(f"a token type is not one of the model's {self._types}")
            rows.reject(rows.count((types < 0) | (types >= self._types)) > 0, fault)
        labels, faults = self._labels(chunk)
        rows.faults = faults | self._empty_labels(labels) | rows.faults
        rows.limit(self._max_length, self._truncate, len(self._vocabulary.suffix_ids))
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
        logits, weights = network.class_logits(batch), self.class_weights
        if weights and self._placed_weights is None:  # once, since a GPU would be waited for
            self._placed_weights = logits.new_tensor(weights)
        losses = self._losses(logits, batch.labels, self._placed_weights)
        return (losses if batch.present is None else losses * batch.present).sum()

    def _losses(self, logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        if self.targets.kind == "single":
            return F.cross_entropy(logits, labels, weights, reduction="none")
        if self.targets.kind == "number":
            return F.mse_loss(logits[:, 0], labels, reduction="none")
        each = F.binary_cross_entropy_with_logits(
            logits, labels.float(), reduction="none", pos_weight=weights
        )
        return each.mean(1)

    def probe(self, network: Network, batch: Batch) -> Tensor:
        logits = network.class_logits(batch)
        return -(logits.log_softmax(-1) if logits.shape[1] > 1 else logits)[:, 0].sum()

    def evaluate(self, predict_batches: PredictBatches, examples: Examples) -> Evaluation:
        """The loss is unweighted, so that it compares across runs."""
        found = predict_batches(
            lambda network, batch: network.class_logits(batch), examples.take(range(len(examples)))
        )
        logits, true, names = torch.from_numpy(found), examples.labels, self.targets.names
        loss = self._losses(logits, torch.from_numpy(true)).sum().item() / len(true)
        if self.targets.kind == "single":
            result = metrics.one_label(true, found.argmax(1), names)
        elif self.targets.kind == "multiple":
            given = (logits.sigmoid() >= self.threshold).numpy()
            result = metrics.several_labels(true, given, names)
        else:
            errors = {"mse": loss, "mae": float(np.abs(found[:, 0] - true).mean())}
            result = Evaluation(errors | metrics.correlations(true, found[:, 0]))
        result.scores["loss"] = loss
        result.details["confident_errors"] = self._confident_errors(logits, examples)
        return result

    def _confident_errors(self, logits: Tensor, examples: Examples) -> list[dict[str, Any]]:
        """Often these are rows whose label is wrong. For a number: the largest errors."""
        true, kind = torch.from_numpy(examples.labels), self.targets.kind
        if kind == "single":
            confidence, given = logits.softmax(1).max(1)
            confidence *= given != true
        elif kind == "multiple":
            given = logits.sigmoid() >= self.threshold
            confidence = ((logits.sigmoid() - true.float()).abs() * (given != true)).amax(1)
        else:
            given = logits[:, 0]
            confidence = (given - true).abs()
        worst = [
            n
            for n in confidence.argsort(descending=True, stable=True)[:ERRORS].tolist()
            if confidence[n] > 0
        ]
        return [
            {
                "text": self._tokenizer.decode(example.tokens.tolist(), skip_special_tokens=True),
                "label": self._worded(example.label),
                "predicted": self._worded(given[position].numpy()),
                "error" if kind == "number" else "confidence": float(confidence[position]),
                "where": survey.where(examples.cache.place(example.id)),
            }
            for position, example in zip(worst, examples.take(worst), strict=True)
        ]

    def _worded(self, label: Any) -> str:
        if self.targets.kind == "number":
            return f"{label:g}"
        classes = np.flatnonzero(label) if label.ndim else [label]
        return ", ".join(self.targets.names[index] for index in classes)

    def describe(self, example: Example) -> dict[str, Any]:
        text = self._tokenizer.decode(example.tokens.tolist(), clean_up_tokenization_spaces=False)
        return {"text": text, "supervised": self._worded(example.label), "pieces": [(text, False)]}


def _label(row: dict[str, list[Any]]) -> str:
    return text_of(row["label"][0]) if "label" in row else ""
