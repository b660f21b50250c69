"""Estimates the probability that each label is wrong, from out-of-sample logits.

A model that disagrees with a label is usually just mistaken. So labels are taken to come from a
mixture: most follow the model's probabilities at some temperature, and a share are replaced by
another class at random. The temperature and the share are fitted together, and Bayes' rule then
says which of the two explains a label. A weak or badly calibrated model thus accuses few rows.
"""

import numpy as np

from tunewell.data.order import permutation
from tunewell.tasks.classify import calibration

TEMPERATURES = np.geomspace(0.02, 50, 100)
SHARES = np.geomspace(1e-5, 0.4, 40)
# The fit begins as if it had seen so many wrong and right labels. On few rows, a high temperature
# would otherwise explain the wrong labels as well.
PRIOR_WRONG = 5
PRIOR_RIGHT = 95
LOGITS_TO_FIT = 2**20
LABELS_TO_FIT = 2**16


def doubts(logits: np.ndarray, true: np.ndarray, kind: str) -> np.ndarray:
    """Return the probability that each row's label is wrong, as [rows].

    Each label of a multi-label row is a choice of yes or no, and the most doubtful one counts.
    """
    classes = logits.shape[1]
    if kind == "multiple":
        alternatives = 1
        most_rows = LABELS_TO_FIT // classes
    else:
        alternatives = classes - 1
        most_rows = min(LABELS_TO_FIT, LOGITS_TO_FIT // classes)
    sample = np.sort(permutation(len(true), "label noise")[: max(1, most_rows)])
    temperature, share = _fit(np.array(logits[sample]), true[sample], kind, alternatives)

    def of_block(logits: np.ndarray, true: np.ndarray) -> np.ndarray:
        given = _of_given_labels(logits / temperature, true, kind).min(1)
        right, wrong = _explanations(given, share, alternatives)
        return wrong / (right + wrong)

    return calibration.in_blocks(of_block, logits, true)


def _fit(logits: np.ndarray, true: np.ndarray, kind: str, alternatives: int) -> tuple[float, float]:
    """Return the posterior means of the temperature and of the share of wrong labels."""
    prior = PRIOR_WRONG * np.log(SHARES) + PRIOR_RIGHT * np.log(1 - SHARES)
    fits = []
    for temperature in TEMPERATURES:
        given = _of_given_labels(logits / temperature, true, kind).reshape(-1, 1)
        right, wrong = _explanations(given, SHARES, alternatives)  # [labels, shares]
        fits.append(np.log(right + wrong).sum(0) + prior)
    # On few rows many pairs fit about equally well, so their mean is steadier than the best one.
    weights = np.exp(np.array(fits) - np.max(fits))  # [temperatures, shares]
    return (
        float(np.average(TEMPERATURES, weights=weights.sum(1))),
        float(np.average(SHARES, weights=weights.sum(0))),
    )


def _of_given_labels(logits: np.ndarray, true: np.ndarray, kind: str) -> np.ndarray:
    """Return the model's probability for what each row says: [rows, 1], or [rows, classes]."""
    if kind == "multiple":
        return calibration.probabilities(np.where(true, logits, -logits), kind)
    return np.exp(-calibration.losses(logits, true, kind))[:, None]


def _explanations(
    given: np.ndarray, share: np.ndarray | float, alternatives: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the probabilities of seeing a label because it is right, and because it is wrong."""
    return (1 - share) * given, share * (1 - given) / alternatives
