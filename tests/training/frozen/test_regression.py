"""The regression that a fitted head is, and the choice of its penalty."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression, Ridge

from tunewell.training.frozen import regression


def rows_of(features, labels, kind, outputs):
    return regression.Rows(features, labels, torch.ones(len(labels)).double(), kind, outputs)


def clusters(seed, rows, classes, distance):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(rows) % classes
    centres = torch.randn(classes, 64, generator=generator) * distance
    features = centres[labels] + torch.randn(rows, 64, generator=generator)
    return rows_of(features, labels, "single", classes)


@pytest.mark.parametrize("penalty", [0.1, 1.0])
@pytest.mark.parametrize("kind", ["single", "multiple", "number"])
def test_the_fit_is_scikit_learns(kind, penalty):
    features = torch.randn(40, 6, generator=torch.Generator().manual_seed(0)) * 3 + 5
    scaled = (features - features.mean(0)).double()
    scaled = F.pad(scaled / scaled.square().sum(1).mean().sqrt(), (0, 1), value=1.0)
    logistic = LogisticRegression(C=1 / penalty, fit_intercept=False, tol=1e-10)
    if kind == "single":
        labels = features[:, :3].argmax(1)
        expected = logistic.fit(scaled, labels).decision_function(scaled)
    elif kind == "multiple":  # Half of the rows have the label, so its log-odds are zero.
        labels = features[:, :1] > features[:, 0].median()
        expected = logistic.fit(scaled, labels[:, 0]).decision_function(scaled)[:, None]
    else:
        labels = features[:, 0] * features[:, 1]
        ridge = Ridge(penalty, fit_intercept=False).fit(scaled, labels - labels.mean())
        expected = ridge.predict(scaled)[:, None] + labels.mean().item()
    head = regression.fit(rows_of(features, labels, kind, expected.shape[1]), penalty)
    logits = F.linear(features, head[:, :-1], head[:, -1])
    assert logits.numpy() == pytest.approx(expected, abs=1e-3)


def test_a_strong_penalty_leaves_a_rare_label_rare():
    features = torch.randn(100, 6, generator=torch.Generator().manual_seed(0))
    labels = (torch.arange(100) < 2)[:, None]
    head = regression.fit(rows_of(features, labels, "multiple", 1), regression.STRONG_PENALTY)
    probabilities = F.linear(features, head[:, :-1], head[:, -1]).sigmoid()
    assert probabilities.mean().item() == pytest.approx(0.02, abs=0.005)


@pytest.mark.parametrize("seed", range(3))
def test_the_penalty_is_strong_unless_the_features_tell_the_classes_apart(seed):
    assert regression.choose_penalty(clusters(seed, 120, 8, 0.1)) == regression.STRONG_PENALTY
    assert regression.choose_penalty(clusters(seed, 120, 8, 1.0)) == regression.USUAL_PENALTY


def test_classes_of_one_row_are_not_lost_to_commoner_ones():
    balanced = clusters(0, 120, 20, 0.7)
    rows = balanced.subset(torch.tensor([*range(20), 20, 40, 60, 80]))
    head = regression.fit(rows, regression.choose_penalty(rows))
    predicted = F.linear(balanced.features, head[:, :-1], head[:, -1]).argmax(1)
    assert regression.choose_penalty(rows) == regression.WEAK_PENALTY
    assert predicted.unique().numel() == 20


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_penalty_is_found_for_very_few_numbers(count):
    rows = rows_of(torch.eye(3)[:count], torch.arange(count).float(), "number", 1)
    assert regression.fit(rows, regression.choose_penalty(rows)).isfinite().all()
