"""The frozen baseline of a text classifier that doesn't start from the mean of its tokens.

A run that does is scored before its first step, and needs no other. Any other run, such as one on
pairs or with an adapter, is set beside a linear head on the frozen model's embeddings of its texts.
"""

from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tunewell.data.examples import Examples
from tunewell.judging import baselines
from tunewell.judging.baselines import LeftOut, Texts
from tunewell.models import adapters, sentences
from tunewell.models.loading import pooling_layer
from tunewell.prepare.examples import Prepared
from tunewell.prepare.starting_point import MAX_CLASSES, MIN_WIDTH
from tunewell.rendering.texts import TruncatingTokenizer
from tunewell.training.frozen import linear_probe, regression

MOST_WEIGHTS = 4e8  # The model is loaded a second time, beside the trained one.
# The baseline may read this share of the tokens that the run trains on, for its training rows and
# again for the scored rows. Reading a token takes a third of the work of training on it.
SHARE_OF_TOKENS = 0.04
FEWEST_TOKENS = 100_000  # So many tokens of training rows may be read for any run.
FEWEST_TOKENS_TO_SCORE = 300_000  # This is higher, since the scored rows can't be sampled.


def is_needed(prepared: Prepared) -> bool:
    """Return whether a run gets this baseline."""
    task, spec = prepared.task, prepared.spec
    if not baselines.apply_to(task, prepared.splits["train"]) or task.scores_untuned_model:
        return False
    if task.targets.settings.get(pooling_layer.CONFIG_KEY) in ("mean", "first"):
        return False
    return (
        pooling_layer.is_supported(spec.config)
        and spec.config.hidden_size >= MIN_WIDTH
        and spec.size.weights <= MOST_WEIGHTS
        and len(task.targets.names) <= MAX_CLASSES
    )


def affordable_tokens(prepared: Prepared) -> float:
    """Return how many tokens of training rows the baseline may read."""
    trained = prepared.plan.epochs * int(prepared.splits["train"].lengths.sum(dtype=np.int64))
    return max(FEWEST_TOKENS, SHARE_OF_TOKENS * trained)


def measure(prepared: Prepared, split: str, device: str) -> baselines.Result | None:
    """Score the baseline on a split. Return None if the run needs none, or it can't be scored."""
    if is_needed(prepared):
        with suppress(LeftOut):
            fit = _EmbeddingRegression(prepared, device)
            folds = prepared.division.folds
            return baselines.measure(prepared.task, prepared.splits, split, fit, folds)
    return None


class _EmbeddingRegression:
    """A `baselines.FitAndPredict` that embeds each text once, however many folds it is in."""

    def __init__(self, prepared: Prepared, device: str) -> None:
        self._prepared = prepared
        self._device = device
        self._embeddings: dict[str, Tensor] = {}

    def __call__(
        self, train: Examples, scored: list[Examples]
    ) -> tuple[list[np.ndarray], int | None]:
        task = self._prepared.task
        tokens = affordable_tokens(self._prepared)
        if sum(int(part.lengths.sum()) for part in scored) > max(tokens, FEWEST_TOKENS_TO_SCORE):
            raise LeftOut("there is too much text to score")
        order = baselines.stratified_order(train.labels, task.targets.kind, task.job.train.seed)
        count = int(np.searchsorted(np.cumsum(train.lengths[order]), tokens, side="right"))
        sample = train.subset(order[: min(count, linear_probe.sample_size(self._prepared))])

        parts = [sample, *scored]
        texts = baselines.original_texts(task, parts) or baselines.decoded_texts(task, parts)
        features = self._features([row for part in texts for row in part], len(sample))
        of_sample, *of_scored = features.split([len(part) for part in parts])
        rows = linear_probe.regression_rows(of_sample, sample, task.targets)
        head = regression.fit(rows, regression.choose_penalty(rows, clear_gain=1))
        outputs = [F.linear(part, head[:, :-1], head[:, -1]).numpy() for part in of_scored]
        return outputs, len(sample) if len(sample) < len(train) else None

    def _features(self, rows: Texts, training_rows: int) -> Tensor:
        """Return [rows, features]. The first `training_rows` decide how they are scaled."""
        self._embed([text for row in rows for text in row])
        blocks = [
            torch.stack([self._embeddings[text] for text in column])
            for column in zip(*rows, strict=True)
        ]
        if len(blocks) == 2:
            first, second = blocks
            blocks += [(first - second).abs(), (first * second).sum(1, keepdim=True)]
        # All blocks get the same variance, so that a pair's cosine counts as much as an embedding.
        spreads = [block[:training_rows].var(0).sum().sqrt().clamp(min=1e-6) for block in blocks]
        return torch.cat([block / spread for block, spread in zip(blocks, spreads, strict=True)], 1)

    @torch.no_grad()
    def _embed(self, texts: list[str]) -> None:
        """Add the embeddings of those texts that have none yet. They are of unit length."""
        task = self._prepared.task
        new = [text for text in dict.fromkeys(texts) if text not in self._embeddings]
        tokenize = TruncatingTokenizer(task.tokenizer, task.max_length, pairs=False)
        ids = dict(zip(new, tokenize([[text] for text in new]).ids, strict=True))
        new.sort(key=lambda text: len(ids[text]))
        pools_first_token = sentences.pools_first_token(task.spec.source)
        pad_id = task.tokenizer.pad_token_id
        vectors: list[Tensor] = []
        for inputs in linear_probe.text_batches(pad_id, [ids[text] for text in new]):
            on_device = {name: values.to(self._body.device) for name, values in inputs.items()}
            hidden = self._body(**on_device)[0]  # [texts, tokens, width]
            sums = (hidden * on_device["attention_mask"][..., None]).sum(1)
            vectors += F.normalize(hidden[:, 0] if pools_first_token else sums).cpu()
        self._embeddings |= zip(new, vectors, strict=True)

    @cached_property
    def _body(self) -> Any:
        return adapters.core_of(linear_probe.load_frozen(self._prepared, self._device)).base_model
