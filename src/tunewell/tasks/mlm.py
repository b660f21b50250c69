"""Masked language modelling, which adapts an encoder to a domain's texts."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tunewell.data.columns import Roles, Shape
from tunewell.data.encoding import Cells, EncodedChunk, EncodedRow, Encoding, parse_rows, text_hash
from tunewell.data.examples import Example, Examples
from tunewell.data.order import seed_of, uniform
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
# As in BERT, these shares of the chosen tokens become the mask token or a random token. The rest
# stay as they are.
SHARE_HIDDEN = 0.8
SHARE_SWAPPED = 0.1


class Mlm(Task):
    """Learns to restore tokens that are hidden anew in every step.

    In the cache, `loss_mask` marks the tokens that may be masked. In a step, it marks those that
    are.
    """

    head = MASKED_LM
    shapes = (Shape(("text",)),)
    detector = MlmDetector()
    keys = ("train.mask_rate",)
    has_predictions = False

    def __init__(self, spec: ModelSpec, job: Job, roles: Roles, data: TaskData = NO_DATA) -> None:
        super().__init__(spec, job, roles, data)
        self._vocabulary = spec.vocabulary
        special_tokens = self._vocabulary.prefix_ids + self._vocabulary.suffix_ids
        self._room = self.max_length - len(special_tokens)
        if self._room < 1:
            raise Refused("data.max_length leaves no room for text. Raise it.")

    @cached_property
    def _tokenize(self) -> MaskingTokenizer:
        return MaskingTokenizer(self.spec, self.max_length, adds_prefix=False)

    @cached_property
    def _ordinary_ids(self) -> np.ndarray:
        """The ids of all but the special tokens, from which random replacements are drawn."""
        return np.setdiff1d(np.arange(self._vocabulary.size), self.tokenizer.all_special_ids)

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
            elif self.job.data.on_too_long == "split":
                # The parts are equally long, so that the last one isn't a few tokens.
                parts = np.array_split(ids, math.ceil(len(ids) / self._room))
                examples += [self._example(position, part) for part in parts]
            else:
                examples.append(self._example(position, ids[: self._room]))
                examples[-1].lost_tokens = max(0, len(ids) - self._room)
        return EncodedChunk.of(examples, faults, self.field_types)

    def _example(self, position: int, ids: np.ndarray) -> EncodedRow:
        """Build an example from token ids. The special tokens around them are never masked."""
        prefix = self._vocabulary.prefix_ids
        suffix = self._vocabulary.suffix_ids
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
        """Mask at least one of the tokens, at random by the seed `key`.

        The field `targets` of the result holds the original tokens.
        """
        places = np.flatnonzero(example.fields["loss_mask"])
        # Each token gets three uniform numbers: whether it is chosen, what happens to it, and which
        # random token replaces it.
        draws = uniform(3 * len(places), key).reshape(3, -1)
        is_chosen = (draws[0] < self.job.train.mask_rate) | (draws[0] == draws[0].min())
        places = places[is_chosen]
        how = draws[1, is_chosen]
        swaps = draws[2, is_chosen]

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
        return F.cross_entropy(network.logits(batch), targets, reduction="sum")

    @property
    def metrics(self) -> Mapping[str, bool]:
        return {"loss": False, "perplexity": False, "accuracy": True}

    def evaluate(self, predict_batches: PredictBatches, examples: Examples) -> Evaluation:
        """Score the model. A text's masks depend only on its tokens, so they never change."""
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
        """Return each mask's likeliest token and its probability, as [segments, longest, 2]."""
        import torch

        mask_id = self.tokenizer.mask_token_id
        asked = [
            replace(example, fields={"loss_mask": example.tokens == mask_id})
            for example in batch.examples
        ]
        batch = replace(batch, examples=asked)
        network.context.begin(batch)
        probs, ids = network.logits(batch).softmax(-1).max(-1)
        best = probs.new_zeros(len(batch.tokens), 2)
        best[batch.supervised] = torch.stack([ids.float(), probs], 1)
        return batch.padded(best)

    def predict_row(self, cells: Cells, reading: Reading) -> dict[str, Any]:
        """Return the text with each mask token filled in, and the confidence in each."""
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
        """Show an example with the tokens that the first step would mask as supervised."""
        masked = self.make_step([example], self.job.train.seed, 1)[0]
        return super().describe(replace(masked, tokens=example.tokens))


def _losses_and_hits(network: Network, batch: Batch) -> Tensor:
    """Return the summed loss and the number of correctly restored tokens, as [segments, 2]."""
    import torch
    import torch.nn.functional as F

    logits = network.logits(batch)  # [masked tokens, vocabulary]
    targets = batch.field("targets")[batch.supervised]
    losses = F.cross_entropy(logits, targets, reduction="none")
    by_token = torch.stack([losses, (logits.argmax(-1) == targets).float()], 1)
    totals = by_token.new_zeros(len(batch.lengths), 2)
    return totals.index_add(0, batch.segment_ids[batch.supervised], by_token)
