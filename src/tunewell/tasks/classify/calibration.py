"""Turns a classifier's logits into probabilities, and fits a temperature and thresholds."""

from collections.abc import Callable

import numpy as np

from tunewell.metrics import standard

DEFAULT_THRESHOLD = 0.5  # for multi-label data
CANDIDATES = np.arange(2, 99) / 100  # the thresholds that are tried
# A label with fewer rows shares the common threshold, since one of its own would fit noise.
MIN_ROWS_FOR_OWN_THRESHOLD = 30
TEMPERATURES = (0.02, 50.0)  # the range that is searched
POINTS_OF_COVERAGE = 20
LOGITS_AT_ONCE = 2**20


def in_blocks(function: Callable[..., np.ndarray], *tables: np.ndarray) -> np.ndarray:
    """Compute `function(*tables)` a few rows at a time, to save memory with many classes.

    The function must treat each row independently of the others.
    """
    rows, classes = tables[0].shape
    size = max(1, LOGITS_AT_ONCE // classes)
    first = function(*(table[:size] for table in tables))
    result = np.empty((rows, *first.shape[1:]), first.dtype)
    result[:size] = first
    for start in range(size, rows, size):
        result[start : start + size] = function(*(table[start : start + size] for table in tables))
    return result


def log_probabilities(logits: np.ndarray, kind: str) -> np.ndarray:
    """Return each class's log-probability: by sigmoid for multi-label data, else by softmax."""
    logits = logits.astype(np.float64)
    if kind == "multiple":
        return -np.logaddexp(0, -logits)
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def probabilities(logits: np.ndarray, kind: str) -> np.ndarray:
    """Return each class's probability, for logits of shape [classes] or [rows, classes]."""
    if logits.ndim == 1:
        return np.exp(log_probabilities(logits, kind))
    return in_blocks(lambda block: np.exp(log_probabilities(block, kind)), logits)


def confidences(logits: np.ndarray) -> np.ndarray:
    """Return the probability of each single-label row's likeliest class, as [rows]."""
    return in_blocks(lambda block: probabilities(block, "single").max(1), logits)


def is_answered(
    logits: np.ndarray, thresholds: np.ndarray | None, least_logit: float | None
) -> np.ndarray:
    """Return which single-label rows get a label, as [rows].

    A row's likeliest class must reach its confidence in `thresholds`, and also `least_logit`.
    """
    answered = np.ones(len(logits), bool)
    if thresholds is not None:
        answered &= confidences(logits) >= thresholds[logits.argmax(1)]
    if least_logit is not None:
        answered &= logits.max(1).astype(np.float64) >= least_logit
    return answered


def losses(logits: np.ndarray, true: np.ndarray, kind: str, temperature: float = 1) -> np.ndarray:
    """Return each row's loss, without class weights or label smoothing, as [rows]."""

    def of_block(logits: np.ndarray, true: np.ndarray) -> np.ndarray:
        logits = logits / temperature
        if kind == "number":
            return (logits[:, 0].astype(np.float64) - true) ** 2
        if kind == "multiple":
            return -log_probabilities(np.where(true, logits, -logits), kind).mean(1)
        return -log_probabilities(logits, kind)[np.arange(len(true)), true]

    return in_blocks(of_block, logits, true)


def fit_temperature(logits: np.ndarray, true: np.ndarray, kind: str) -> float:
    """Find the divisor of the logits that gives the lowest loss (Guo et al., 2017)."""
    if kind == "multiple":
        wrong = ~true
        is_all_right = ((logits > 0) == true).all()
    else:
        wrong = in_blocks(lambda block: np.argsort(block, 1)[:, -2], logits)
        is_all_right = (logits.argmax(1) == true).all()
    # If the model makes no mistake, the best temperature would be 0. Laplace's rule of succession
    # then gives a small weight to the wrong answers.
    doubt = 1 / (true.size + 2) if is_all_right else 0.0

    def loss(log_temperature: float) -> float:
        temperature = np.exp(log_temperature)
        total = losses(logits, true, kind, temperature).mean()
        if doubt:
            total += doubt * losses(logits, wrong, kind, temperature).mean()
        return float(total)

    low, high = np.log(TEMPERATURES)
    while high - low > 1e-4:  # Ternary search works, since the loss has only one minimum.
        left = low + (high - low) / 3
        right = high - (high - low) / 3
        if loss(left) < loss(right):
            high = right
        else:
            low = left
    return float(np.exp((low + high) / 2))


def fit_thresholds(probs: np.ndarray, true: np.ndarray, metric: str) -> np.ndarray:
    """Find the multi-label thresholds that maximise `metric`, as [classes].

    All labels share one threshold, except that under macro-F1 each common label gets its own.
    """
    if metric not in ("micro_f1", "accuracy"):
        metric = "macro_f1"
    scores = [standard.flag_scores(true, probs >= each)[metric].score() for each in CANDIDATES]
    thresholds = np.full(true.shape[1], _best_candidate(np.array(scores)))
    if metric == "macro_f1":
        for label in np.flatnonzero(true.sum(0) >= MIN_ROWS_FOR_OWN_THRESHOLD):
            given = probs[:, label, None] >= CANDIDATES  # [rows, candidates]
            f1 = 2 * given[true[:, label]].sum(0) / (given.sum(0) + true[:, label].sum())
            thresholds[label] = _best_candidate(f1)
    return thresholds


def fit_abstention(confidence: np.ndarray, is_right: np.ndarray) -> float:
    """Find the confidence below which a single-label model is more often wrong than right."""
    candidates = np.r_[0.0, CANDIDATES]
    gains = [np.where(is_right, 1, -1)[confidence >= each].sum() for each in candidates]
    return float(candidates[np.argmax(gains)])


def _best_candidate(scores: np.ndarray) -> float:
    """Return the threshold with the best score. Of a tie, the middle has the widest margin."""
    best = np.flatnonzero(scores == scores.max())
    return float(CANDIDATES[best[len(best) // 2]])


def coverage_curve(confidence: np.ndarray, is_right: np.ndarray) -> list[dict[str, float]]:
    """Return, for a range of thresholds, the share of rows answered and the accuracy on them."""
    if np.isnan(confidence).any():  # The model has diverged, which the trainer reports.
        return []
    shares = np.arange(POINTS_OF_COVERAGE) / POINTS_OF_COVERAGE
    points = []
    for threshold in np.unique(np.quantile(confidence, shares, method="lower")).tolist():
        answered = confidence >= threshold
        coverage = float(answered.mean())
        accuracy = float(is_right[answered].mean())
        points.append({"threshold": threshold, "coverage": coverage, "accuracy": accuracy})
    return points
