"""Fits a new head on a media classifier's frozen features, before the whole model trains.

A random head needs a far higher rate than the body bears, and its first gradients spoil the
features (Kumar and others, 2022: "Fine-tuning can distort pretrained features").
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tunewell.console import Bar, muted
from tunewell.data.examples import Example
from tunewell.data.order import permutation
from tunewell.models.heads.labelled import output_layer
from tunewell.models.loading import model_loading
from tunewell.prepare.examples import Prepared

MAX_EXAMPLES = 1024
EXAMPLES_AT_ONCE = 8
PENALTY = 0.1  # on the head's squared weights, for features of unit length: scikit-learn's 1 / C


def is_needed(prepared: Prepared) -> bool:
    """Return whether a run classifies media with a new head, and has labels to fit it on."""
    task = prepared.task
    if task.head.media is None or task.scores_untuned_model:
        return False
    return bool(prepared.splits["train"].has_label.any())


def fit_head(prepared: Prepared, device: str) -> np.ndarray:
    """Fit the head on a sample of the training examples.

    Returns:
        [outputs, features + 1]: the head's weight, with its bias in the last column.
    """
    train = prepared.splits["train"].labelled()
    order = permutation(len(train), "probe", prepared.job.train.seed)
    sample = train.subset(order[:MAX_EXAMPLES])
    features = _features(prepared, sample.all(), device)
    targets = prepared.task.targets
    return fit(features, torch.from_numpy(sample.labels), targets.kind, len(targets.names)).numpy()


@torch.no_grad()
def _features(prepared: Prepared, examples: list[Example], device: str) -> Tensor:
    """Run the frozen model on the examples, and return its head's input: [examples, features]."""
    spec = prepared.spec
    media = spec.media
    assert media is not None
    rows = []
    with muted():
        model = model_loading.for_training(
            spec, torch.float32, job=prepared.job, targets=prepared.task.targets, device=device
        )
    model.to(device).eval()
    output_layer(model).register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].cpu()))
    with Bar("Fitting the head", len(examples)) as bar:
        for start in range(0, len(examples), EXAMPLES_AT_ONCE):
            media.read_ahead(examples[start : start + 2 * EXAMPLES_AT_ONCE])
            inputs = media.inputs(examples[start : start + EXAMPLES_AT_ONCE])
            model(**{name: values.to(device) for name, values in inputs.items()})
            bar.show(start, f"{start:,} of {len(examples):,} {media.kind.plural}")
    return torch.cat(rows).flatten(1)


def fit(features: Tensor, labels: Tensor, kind: str, outputs: int) -> Tensor:
    """Fit a logistic or ridge regression, and return its weight with the bias as a last column.

    It is computed in float64, so that it ends in the same place on any machine.
    """
    mean = features.double().mean(0)
    length = (features - mean).square().sum(1).mean().sqrt().clamp(min=1e-6)
    scaled = F.pad((features - mean) / length, (0, 1), value=1.0)
    offset = labels.double().mean() if kind == "number" else 0.0
    head = scaled.new_zeros(outputs, scaled.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [head], max_iter=500, tolerance_change=1e-14, line_search_fn="strong_wolfe"
    )

    def penalised_loss() -> Tensor:
        optimizer.zero_grad()
        logits = scaled @ head.T
        if kind == "single":
            loss = F.cross_entropy(logits, labels.long(), reduction="sum")
        elif kind == "multiple":
            loss = F.binary_cross_entropy_with_logits(logits, labels.double(), reduction="sum")
        else:
            loss = (logits[:, 0] + offset - labels).square().sum() / 2
        loss = loss + PENALTY / 2 * head.square().sum()
        loss.backward()
        return loss

    optimizer.step(penalised_loss)
    weight = head.detach()[:, :-1] / length
    bias = head.detach()[:, -1] - weight @ mean + offset
    return torch.cat([weight, bias[:, None]], 1).float()
