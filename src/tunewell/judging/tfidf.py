"""The TF-IDF baseline of a text classifier, and how many rows it can afford to learn from.

Costs are estimated from counts and never timed, so that a run always gets the same baseline. They
are in seconds of one slow core.
"""

from functools import partial

import numpy as np

from tunewell.data.examples import Examples
from tunewell.data.folds import Folds
from tunewell.data.labels.targets import class_weights
from tunewell.judging import baselines
from tunewell.judging.baselines import FEWEST_ROWS, MOST_CHARACTERS, LeftOut, Texts
from tunewell.tasks.base import Task

SHARE_OF_RUN = 0.03
SECONDS = (2, 60)  # the least and the most that fitting is allowed
# The operations a second by which a run's length is estimated. They are those of fast machines.
CPU_SPEED = 2e12
ACCELERATOR_SPEED = 5e14
SECONDS_TO_PARSE = 4e-6  # for each row of a file
SECONDS_TO_READ = 1.2e-6  # for each character
# These are the seconds for each character and output.
SECONDS_TO_FIT = {"single": 0.14e-6, "multiple": 0.4e-6, "number": 0.5e-6}
SECONDS_A_LABEL = 0.005  # Each label of multi-label data gets a model of its own.
CHARACTERS_A_TOKEN = 3  # a low guess, for rows that have not been read yet


def allowance(weights: int, tokens: int, device: str) -> float:
    """Return the seconds that fitting TF-IDF may take: a small share of the run's estimated time.

    The estimate is for a model with this many `weights` that trains on `tokens` tokens on `device`.
    """
    speed = CPU_SPEED if device == "cpu" else ACCELERATOR_SPEED
    return float(np.clip(SHARE_OF_RUN * 6 * weights * tokens / speed, *SECONDS))


def measure(
    task: Task, splits: dict[str, Examples], split: str, seconds: float, folds: Folds | None = None
) -> baselines.Result:
    """Fit TF-IDF for about `seconds`, and score it as `baselines.measure` does.

    With `folds`, each fit gets that time.
    """
    return baselines.measure(task, splits, split, partial(_predict, task, seconds=seconds), folds)


def _predict(
    task: Task, train: Examples, scored: list[Examples], seconds: float
) -> tuple[list[np.ndarray], int | None]:
    """Fit the baseline, and return its outputs for each set, and the size of any sample."""
    from tunewell.judging import ngrams

    targets = task.targets
    tokens = sum(int(examples.lengths.sum()) for examples in scored)
    _require_few_to_score(tokens * CHARACTERS_A_TOKEN, seconds)

    order = baselines.stratified_order(train.labels, targets.kind, task.job.train.seed)
    guessed = np.minimum(train.lengths[order] * CHARACTERS_A_TOKEN, MOST_CHARACTERS)
    sample = train.subset(order[: _affordable_rows(task, guessed, seconds)])
    texts, *others = _texts(task, [sample, *scored], seconds)
    _require_few_to_score(
        sum(len(text) for rows in others for row in rows for text in row), seconds
    )
    count = _affordable_rows(task, np.array([sum(map(len, row)) for row in texts]), seconds)
    if count < min(len(train), max(FEWEST_ROWS, 2 * len(targets.names))):
        raise LeftOut("it would take too long with so many classes")

    asked = task.job.train.class_weights
    outputs = ngrams.fit_and_predict(
        texts[:count],
        sample.labels[:count],
        targets.kind,
        len(targets.names),
        class_weights(asked, targets.names, train.labels) if asked else None,
        [row for rows in others for row in rows],
    )
    ends = np.cumsum([len(rows) for rows in others])
    return np.split(outputs, ends[:-1]), count if count < len(train) else None


def _require_few_to_score(characters: int, seconds: float) -> None:
    """Raise `LeftOut` if scoring this many characters would take too long.

    Scoring may take longer than the `seconds` for fitting, since it must cover the same rows as the
    model's score, and not a sample.
    """
    if characters * SECONDS_TO_READ > 5 * seconds:
        raise LeftOut("there is too much text to score")


def _affordable_rows(task: Task, characters: np.ndarray, seconds: float) -> int:
    """Return how many of the first rows can be fitted in the time, given each row's length."""
    kind = task.targets.kind
    outputs = len(task.targets.names)
    if kind == "multiple":
        seconds -= SECONDS_A_LABEL * outputs
    costs = np.cumsum(characters) * (SECONDS_TO_READ + SECONDS_TO_FIT[kind] * outputs)
    return int(np.searchsorted(costs, seconds))


def _texts(task: Task, parts: list[Examples], seconds: float) -> list[Texts]:
    """Return the texts of each set of examples, of which the first is of training rows.

    They are decoded from their tokens if the rows are token ids, if a file has changed or gone, or
    if a pass over the training file would take more than `seconds`.
    """
    is_quick_to_read = len(parts[0].cache) * SECONDS_TO_PARSE <= seconds
    texts = baselines.original_texts(task, parts) if is_quick_to_read else None
    return texts or baselines.decoded_texts(task, parts)
