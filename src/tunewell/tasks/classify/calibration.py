"""How a classifier's logits become an answer: a temperature, and thresholds of confidence."""

from collections.abc import Callable

import numpy as np

from tunewell.metrics import standard

DEFAULT_THRESHOLD = 0.5  # with several labels a row
CANDIDATES = np.arange(2, 99) / 100
MIN_ROWS_FOR_OWN_THRESHOLD = 30  # of one label; with fewer, its own would mostly fit noise
TEMPERATURES = (0.02, 50.0)
POINTS_OF_COVERAGE = 20
LOGITS_AT_ONCE = 2**20


def in_blocks(function: Callable[..., np.ndarray], *tables: np.ndarray) -> np.ndarray:
    """Returns `function(*tables)`, for a function that treats each row by itself.

    It is given a few rows at a time, so that its temporaries stay small with many classes.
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
    """Of each class: by softmax for one label a row, and by sigmoid for several."""
    logits = logits.astype(np.float64)
    if kind == "multiple":
        return -np.logaddexp(0, -logits)
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def probabilities(logits: np.ndarray, kind: str) -> np.ndarray:
    """Returns each class's probability, for one row's logits or for a table of them."""
    if logits.ndim == 1:
        return np.exp(log_probabilities(logits, kind))
    return in_blocks(lambda block: np.exp(log_probabilities(block, kind)), logits)


def confidences(logits: np.ndarray) -> np.ndarray:
    """[rows]: the probability of each row's likeliest class, for one label a row."""
    return in_blocks(lambda block: probabilities(block, "single").max(1), logits)


def losses(logits: np.ndarray, true: np.ndarray, kind: str, temperature: float = 1) -> np.ndarray:
    """[rows]: the loss, neither weighted nor smoothed."""

    def of_block(logits: np.ndarray, true: np.ndarray) -> np.ndarray:
        logits = logits / temperature
        if kind == "number":
            return (logits[:, 0].astype(np.float64) - true) ** 2
        if kind == "multiple":
            return -log_probabilities(np.where(true, logits, -logits), kind).mean(1)
        return -log_probabilities(logits, kind)[np.arange(len(true)), true]

    return in_blocks(of_block, logits, true)


def fit_temperature(logits: np.ndarray, true: np.ndarray, kind: str) -> float:
    """The divisor of the logits that gives the lowest loss (Guo et al., 2017)."""
    if kind == "multiple":
        wrong, is_all_right = ~true, ((logits > 0) == true).all()
    else:
        wrong = in_blocks(lambda block: np.argsort(block, 1)[:, -2], logits)
        is_all_right = (logits.argmax(1) == true).all()
    # Without a mistake the loss would fall for ever, so the rule of succession supplies one.
    doubt = 1 / (true.size + 2) if is_all_right else 0.0

    def loss(log_temperature: float) -> float:
        temperature = np.exp(log_temperature)
        total = losses(logits, true, kind, temperature).mean()
        if doubt:
            total += doubt * losses(logits, wrong, kind, temperature).mean()
        return float(total)

    low, high = np.log(TEMPERATURES)
    while high - low > 1e-4:  # the loss has one minimum
        left, right = low + (high - low) / 3, high - (high - low) / 3
        if loss(left) < loss(right):
            high = right
        else:
            low = left
    return float(np.exp((low + high) / 2))


def fit_thresholds(probs: np.ndarray, true: np.ndarray, metric: str) -> np.ndarray:
    """[classes], for several labels a row. Under macro-F1, each common label gets its own."""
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
    """For one label a row: the threshold under which the model is more often wrong than right."""
    candidates = np.r_[0.0, CANDIDATES]
    gains = [np.where(is_right, 1, -1)[confidence >= each].sum() for each in candidates]
    return float(candidates[np.argmax(gains)])


def _best_candidate(scores: np.ndarray) -> float:
    """The middle one of those that tie, which leaves the widest margin."""
    best = np.flatnonzero(scores == scores.max())
    return float(CANDIDATES[best[len(best) // 2]])


def coverage_curve(confidence: np.ndarray, is_right: np.ndarray) -> list[dict[str, float]]:
    """For some thresholds: the share of rows that are answered, and the accuracy on those."""
    if np.isnan(confidence).any():  # The model has diverged, which the trainer reports.
        return []
    shares = np.arange(POINTS_OF_COVERAGE) / POINTS_OF_COVERAGE
    points = []
    for threshold in np.unique(np.quantile(confidence, shares, method="lower")).tolist():
        answered = confidence >= threshold
        coverage, accuracy = float(answered.mean()), float(is_right[answered].mean())
        points.append({"threshold": threshold, "coverage": coverage, "accuracy": accuracy})
    return points
