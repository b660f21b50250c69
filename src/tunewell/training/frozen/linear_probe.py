"""Fits a new head on a classifier's frozen features, before the whole model trains.

A random head needs a far higher learning rate than the body, and its first gradients spoil the
features (Kumar and others, 2022: "Fine-tuning can distort pretrained features").
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tunewell.console import Bar, muted
from tunewell.data.examples import Example, Examples
from tunewell.data.labels.targets import Targets
from tunewell.data.order import permutation
from tunewell.models.heads.labelled import output_layer
from tunewell.models.loading import model_loading
from tunewell.models.media.base import MediaProcessor
from tunewell.prepare.examples import Prepared
from tunewell.training.frozen import regression

MAX_MEDIA = 1024
MAX_TEXTS = 20_000
MAX_LOGITS = 2_000_000  # This bounds examples times classes, with which the fit's time grows.
MEDIA_AT_ONCE = 8
TOKENS_AT_ONCE = 1024


def is_needed(prepared: Prepared) -> bool:
    """Return whether the run should fit its head on frozen features before the first step."""
    task = prepared.task
    is_asked = prepared.job.train.fit_head
    if is_asked is None:  # A new head for media is fitted unless the job declines.
        is_asked = task.head.media is not None and not task.scores_untuned_model
    return is_asked and bool(prepared.splits["train"].has_label.any())


def sample_size(prepared: Prepared) -> int:
    """Return how many training examples the head is fitted on."""
    available = int(prepared.splits["train"].has_label.sum())
    if prepared.task.head.media:
        return min(available, MAX_MEDIA)
    # A short run on a large file must not wait for a pass over all of it.
    trained_on = max(MAX_MEDIA, round(prepared.plan.epochs * available))
    return min(available, trained_on, MAX_TEXTS, MAX_LOGITS // len(prepared.task.targets.names))


def fit_head(prepared: Prepared, device: str) -> np.ndarray:
    """Fit the head on a sample of the training examples.

    Returns:
        [outputs, features + 1]: the head's weight, with its bias in the last column.
    """
    train = prepared.splits["train"].labelled()
    order = permutation(len(train), "probe", prepared.job.train.seed)[: sample_size(prepared)]
    sample = train.subset(order[np.argsort(train.lengths[order], kind="stable")])
    features = _features(prepared, sample.all(), device)
    rows = regression_rows(features, sample, prepared.task.targets)
    return regression.fit(rows, regression.choose_penalty(rows)).numpy()


def regression_rows(features: Tensor, examples: Examples, targets: Targets) -> regression.Rows:
    """Put the examples' [examples, features] together with their labels and class weights."""
    labels = torch.from_numpy(examples.labels)
    # Here an example's count of targets is its class weight.
    weights = torch.from_numpy(examples.num_targets.astype(np.float64))
    return regression.Rows(features, labels, weights, targets.kind, len(targets.names))


def load_frozen(prepared: Prepared, device: str) -> Any:
    """Load the model as it is before training, in fp32 and without dropout."""
    device = "cpu" if device == "xla" else device
    with muted():
        model = model_loading.for_training(
            prepared.spec,
            torch.float32,
            job=prepared.job,
            targets=prepared.task.targets,
            device=device,
        )
    return model.to(device).eval()


@torch.no_grad()
def _features(prepared: Prepared, examples: list[Example], device: str) -> Tensor:
    """Run the frozen model on the examples, and return its head's input: [examples, features]."""
    spec = prepared.spec
    rows = []
    model = load_frozen(prepared, device)
    output_layer(model).register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].cpu()))
    if spec.media:
        batches = _media_batches(spec.media, examples)
    else:
        batches = text_batches(spec.tokenizer.pad_token_id, [each.tokens for each in examples])
    done = 0
    with Bar("Fitting the head", len(examples)) as bar:
        for inputs in batches:
            model(**{name: values.to(model.device) for name, values in inputs.items()})
            done += len(rows[-1])
            bar.show(done, f"{done:,} of {len(examples):,} rows")
    return torch.cat(rows).flatten(1)


def _media_batches(media: MediaProcessor, examples: list[Example]) -> Iterator[dict[str, Any]]:
    """Yield the model's inputs for a few files at a time, while the next ones are decoded."""
    for start in range(0, len(examples), MEDIA_AT_ONCE):
        media.read_ahead(examples[start : start + 2 * MEDIA_AT_ONCE])
        yield media.inputs(examples[start : start + MEDIA_AT_ONCE])


def text_batches(pad_id: int, texts: Sequence[np.ndarray | list[int]]) -> Iterator[dict[str, Any]]:
    """Yield padded batches of token ids, which must be sorted from the shortest to the longest."""
    start = 0
    while start < len(texts):
        end = start + 1
        while end < len(texts) and (end + 1 - start) * len(texts[end]) <= TOKENS_AT_ONCE:
            end += 1
        ids = [torch.tensor(text, dtype=torch.long) for text in texts[start:end]]
        yield {
            "input_ids": pad_sequence(ids, batch_first=True, padding_value=pad_id),
            "attention_mask": pad_sequence(list(map(torch.ones_like, ids)), batch_first=True),
        }
        start = end
