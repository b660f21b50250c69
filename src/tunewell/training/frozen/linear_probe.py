"""Fits a new head on a classifier's frozen features, before the whole model trains.

A random head needs a far higher learning rate than the body, and its first gradients spoil the
features (Kumar and others, 2022: "Fine-tuning can distort pretrained features").
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tunewell.console import Bar, muted, say
from tunewell.data.examples import Example, Examples
from tunewell.data.labels.targets import FittedHead, Targets
from tunewell.data.order import permutation
from tunewell.models import adapters
from tunewell.models.heads.labelled import output_layer
from tunewell.models.loading import model_loading, pooling_layer
from tunewell.models.media.base import MediaProcessor
from tunewell.prepare.examples import Prepared
from tunewell.rendering.texts import TruncatingTokenizer
from tunewell.training.frozen import class_names, regression

MAX_MEDIA = 1024
MAX_TEXTS = 20_000
MAX_LOGITS = 2_000_000  # This bounds examples times classes, with which the fit's time grows.
TEXTS_FOR_CENTRE = 128
COMMON_SHARE = 0.2  # the length of the weight that all classes share, beside that of their own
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


@torch.no_grad()
def fit_head(prepared: Prepared, device: str) -> FittedHead:
    """Fit the head on a sample of the training examples, and on the names of their classes."""
    train = prepared.splits["train"].labelled()
    order = permutation(len(train), "probe", prepared.job.train.seed)[: sample_size(prepared)]
    model = load_frozen(prepared, device)
    centre = _fit_centre(prepared, model, _by_length(train, order[:TEXTS_FOR_CENTRE]))
    sample = _by_length(train, order)
    features = _features(prepared, model, sample.all())
    targets = prepared.task.targets
    rows = regression_rows(features, sample, targets)
    penalty = regression.choose_penalty(rows)
    if not prepared.spec.media and rows.outputs > 1 and not class_names.are_codes(targets.names):
        names = _name_features(prepared, model)
        if class_names.agreement(rows, names) >= class_names.LEAST_AGREEMENT:
            say("The labels' names describe their texts, so the head is fitted on them too.")
            rows = class_names.with_names(rows, names)
    head = regression.fit(rows, penalty)
    if centre is not None and rows.kind == "single":
        head += _common_logit(head, torch.from_numpy(centre), features)
    return FittedHead(head.numpy(), centre, is_clear=penalty == regression.USUAL_PENALTY)


def _common_logit(head: Tensor, centre: Tensor, features: Tensor) -> Tensor:
    """Return a [features + 1] weight and bias that measure how like the training texts a text is.

    Added to every class, they change no probability. But they lower the logits of a text that lacks
    what all training texts share, which helps to reject it as out of scope.
    """
    weight = COMMON_SHARE * head[:, :-1].norm(dim=1).mean() * F.normalize(centre, dim=0)
    return torch.cat([weight, -(features.mean(0) @ weight)[None]])


def _by_length(examples: Examples, indices: np.ndarray) -> Examples:
    """Return some of the examples, from the shortest to the longest."""
    return examples.subset(indices[np.argsort(examples.lengths[indices], kind="stable")])


def _fit_centre(prepared: Prepared, model: Any, examples: Examples) -> np.ndarray | None:
    """Centre the model's averaging layer on the examples, and return that centre.

    Return None if the model has no such layer, or if an adapter keeps it as it is.
    """
    core = adapters.core_of(model)
    norm = pooling_layer.centring_norm(core)
    if norm is None or not norm.bias.requires_grad:
        return None
    means: list[Tensor] = []
    texts = [each.tokens for each in examples.all()]
    with norm.register_forward_hook(lambda _, __, output: means.append(output[:, 0] - norm.bias)):
        for inputs in text_batches(prepared.spec.tokenizer.pad_token_id, texts):
            _run(model, inputs)
    centre = torch.cat(means).mean(0).cpu().numpy()
    pooling_layer.set_centre(core, centre)
    return centre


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


def _features(prepared: Prepared, model: Any, examples: list[Example]) -> Tensor:
    """Run the frozen model on the examples, and return its head's input: [examples, features]."""
    spec = prepared.spec
    if spec.media:
        batches = _media_batches(spec.media, examples)
    else:
        batches = text_batches(spec.tokenizer.pad_token_id, [each.tokens for each in examples])
    rows = []
    done = 0
    with Bar("Fitting the head", len(examples)) as bar:
        for inputs in batches:
            rows.append(_run(model, inputs))
            done += len(rows[-1])
            bar.show(done, f"{done:,} of {len(examples):,} rows")
    return torch.cat(rows)


def _name_features(prepared: Prepared, model: Any) -> Tensor:
    """Read each class's name as a text, and return the head's input: [classes, features]."""
    task = prepared.task
    tokenize = TruncatingTokenizer(task.tokenizer, task.max_length, pairs=False)
    texts = tokenize([[class_names.as_text(name)] for name in task.targets.names]).ids
    order = np.argsort([len(text) for text in texts], kind="stable")
    batches = text_batches(task.tokenizer.pad_token_id, [texts[index] for index in order])
    return torch.cat([_run(model, inputs) for inputs in batches])[np.argsort(order)]


def _run(model: Any, inputs: dict[str, Any]) -> Tensor:
    """Run the model on one batch, and return its head's input: [examples, features]."""
    seen: list[Tensor] = []
    with output_layer(model).register_forward_pre_hook(lambda _, given: seen.append(given[0])):
        model(**{name: values.to(model.device) for name, values in inputs.items()})
    return seen[0].flatten(1).cpu()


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
