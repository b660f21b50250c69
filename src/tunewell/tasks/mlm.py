"""Masked language modelling, which adapts an encoder to a domain's texts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tunewell.data.columns import Roles, Shape
from tunewell.data.encoding import Cells, EncodedChunk, EncodedRow, Encoding, parse_rows, text_hash
from tunewell.data.examples import Example, Examples
from tunewell.data.order import scrambled, seed_of
from tunewell.data.rows import BadRow, Chunk, TooLong, joined
from tunewell.errors import Refused
from tunewell.job.schema import Job
from tunewell.metrics.evaluation import Baseline, Evaluation
from tunewell.metrics.row_scores import RowScores
from tunewell.models.heads import MASKED_LM
from tunewell.rendering.loss_masks import MaskingTokenizer
from tunewell.tasks.base import NO_DATA, Reading, Task, TaskData
from tunewell.tasks.detect.mlm import MlmDetector
from tunewell.tasks.frequency_baseline import frequency_baseline

if TYPE_CHECKING:
    from torch import Tensor

    from tunewell.models.batch import Batch
    from tunewell.models.network import Network
    from tunewell.models.spec import ModelSpec
    from tunewell.tasks.running import PredictBatches

MASK_RATE = 0.15
# Of the tokens to guess, as in BERT. The rest stay as they are.
SHARE_HIDDEN, SHARE_SWAPPED = 0.8, 0.1


class Mlm(Task):
    """In the cache, `loss_mask` marks the tokens that may be masked; in a step, those that are."""

    head = MASKED_LM
    shapes = (Shape(("text",)),)
    detector = MlmDetector()
    keys = ("train.mask_rate",)
    has_predictions = False

    def __init__(self, spec: ModelSpec, job: Job, roles: Roles, data: TaskData = NO_DATA) -> None:
        super().__init__(spec, job, roles, data)
        self._vocabulary = spec.vocabulary
        self._room = self.max_length - len(
            self._vocabulary.prefix_ids + self._vocabulary.suffix_ids
        )
        if self._room < 1:
            raise Refused("data.max_length leaves no room for text. Raise it.")
        self._tokenize = MaskingTokenizer(spec, self.max_length, adds_prefix=False)
        self._ordinary_ids = np.setdiff1d(
            np.arange(self._vocabulary.size), self.tokenizer.all_special_ids
        )

    @classmethod
    def configure(cls, job: Job, spec: ModelSpec, roles: Roles) -> None:
        job.train.mask_rate = job.train.mask_rate or MASK_RATE

    def encode_chunk(self, chunk: Chunk) -> EncodedChunk:
        texts, faults = parse_rows(chunk, self.roles, lambda cells: joined(cells["text"], "text"))
        examples = []
        for position, ids in zip(texts, self._tokenize.whole(list(texts.values())), strict=True):
            if not len(ids):
                faults[position] = BadRow("the text gives no tokens", "Fill it in")
            elif len(ids) > self._room and not self.truncates:
                faults[position] = TooLong(f"the row has more than {self.max_length:,} tokens")
            elif self.job.data.on_too_long == "split":  # evenly, so that no part is a stub
                parts = np.array_split(ids, -(-len(ids) // self._room))
                examples += [self._example(position, part) for part in parts]
            else:
                examples.append(self._example(position, ids[: self._room]))
                examples[-1].lost_tokens = max(0, len(ids) - self._room)
        return EncodedChunk.of(examples, faults, self.field_types)

    def _example(self, position: int, ids: np.ndarray) -> EncodedRow:
        prefix, suffix = self._vocabulary.prefix_ids, self._vocabulary.suffix_ids
        tokens = np.array([*prefix, *ids.tolist(), *suffix], np.int32)
        loss_mask = np.pad(np.ones(len(ids), bool), (len(prefix), len(suffix)))
        return EncodedRow(
            position, [Encoding(tokens, {"loss_mask": loss_mask})], text_hash(ids.data)
        )

    def make_step(self, examples: list[Example], seed: int, step: int) -> list[Example]:
        return [
            self._mask(example, seed_of("mask", seed, step, example.id)) for example in examples
        ]

    def _mask(self, example: Example, key: int) -> Example:
        """At least one token. `targets` keeps the tokens as they were."""
        places = np.flatnonzero(example.fields["loss_mask"])
        draws = scrambled(np.arange(3 * len(places)), key).reshape(3, -1) / 2.0**64
        is_chosen = (draws[0] < self.job.train.mask_rate) | (draws[0] == draws[0].min())
        places, (_, how, swaps) = places[is_chosen], draws[:, is_chosen]

        tokens = example.tokens.copy()
        is_changed = how < SHARE_HIDDEN + SHARE_SWAPPED
        random_ids = self._ordinary_ids[(swaps * (len(self._ordinary_ids) - 1)).round().astype(int)]
        replacements = np.where(how < SHARE_HIDDEN, self.tokenizer.mask_token_id, random_ids)
        tokens[places[is_changed]] = replacements[is_changed]
        loss_mask = np.isin(np.arange(len(tokens)), places)
        fields = {"loss_mask": loss_mask, "targets": example.tokens}
        return replace(example, tokens=tokens, fields=fields, num_targets=len(places))

    def loss(self, network: Network, batch: Batch) -> Tensor:
        import torch.nn.functional as F

        targets = batch.field("targets")[batch.supervised]
        return F.cross_entropy(network.masked_logits(batch), targets, reduction="sum")

    @property
    def metrics(self) -> Mapping[str, bool]:
        return {"loss": False, "perplexity": False, "accuracy": True}

    def evaluate(self, predict_batches: PredictBatches, examples: Examples) -> Evaluation:
        """A text's masks depend on that text alone, so they are the same in every evaluation."""
        masked = [self._mask(each, text_hash(each.tokens.data)) for each in examples.all()]
        losses, hits = predict_batches(_losses_and_hits, masked).T
        counts = np.array([example.num_targets for example in masked])
        return Evaluation.of({
            "loss": RowScores.of("mean", values=losses, weights=counts),
            "perplexity": RowScores.of("perplexity", values=losses, weights=counts),
            "accuracy": RowScores.of("mean", values=hits, weights=counts),
        })  # fmt: skip

    def baseline(self, train: Examples, examples: Examples) -> Baseline | None:
        if self.metric.name == "accuracy":
            return None
        return frequency_baseline(self, train, examples)

    def outputs(self, network: Network, batch: Batch) -> Tensor:
        """[segments, longest, 2]: at each mask token, the likeliest token and its probability."""
        import torch

        mask_id = self.tokenizer.mask_token_id
        asked = [replace(e, fields={"loss_mask": e.tokens == mask_id}) for e in batch.examples]
        batch = replace(batch, examples=asked)
        network.context.begin(batch)
        probs, ids = network.masked_logits(batch).softmax(-1).max(-1)
        best = probs.new_zeros(len(batch.tokens), 2)
        best[batch.supervised] = torch.stack([ids.float(), probs], 1)
        return batch.padded(best)

    def predict_row(self, cells: Cells, reading: Reading) -> dict[str, Any]:
        """The text with each mask token filled in."""
        masks = []
        for example, best in reading:
            places = np.flatnonzero(example.tokens == self.tokenizer.mask_token_id)
            for token, prob in best[places].tolist():
                word = self.tokenizer.decode([int(token)]).strip()
                masks.append({"text": word, "confidence": round(prob, 6)})
        text = joined(cells["text"], "text")
        for mask in masks:
            text = text.replace(self.tokenizer.mask_token, mask["text"], 1)
        return {"text": text, "masks": masks}

    def describe(self, example: Example) -> dict[str, Any]:
        """As one step might mask it."""
        masked = self.make_step([example], self.job.train.seed, 1)[0]
        return super().describe(replace(masked, tokens=example.tokens))


def _losses_and_hits(network: Network, batch: Batch) -> Tensor:
    """[segments, 2]: the summed loss of the masked tokens, and how many are guessed right."""
    import torch
    import torch.nn.functional as F

    logits, targets = network.masked_logits(batch), batch.field("targets")[batch.supervised]
    losses = F.cross_entropy(logits, targets, reduction="none")
    by_token = torch.stack([losses, (logits.argmax(-1) == targets).float()], 1)
    totals = by_token.new_zeros(len(batch.lengths), 2)
    return totals.index_add(0, batch.segment_ids[batch.supervised], by_token)
