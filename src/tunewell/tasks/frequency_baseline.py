"""The baseline of a task that predicts tokens: a unigram model of its training set."""

import numpy as np

from tunewell.data.examples import Examples
from tunewell.data.order import permutation
from tunewell.metrics.evaluation import Baseline
from tunewell.metrics.row_scores import perplexity
from tunewell.tasks.base import Task

MAX_ROWS = 20_000  # Tokens are counted in at most this many examples of each split.


def frequency_baseline(task: Task, train: Examples, examples: Examples) -> Baseline:
    """Score the guess that each supervised token occurs as often as it does in `train`.

    The score is the loss or the perplexity on `examples`, whichever is the task's metric.
    """

    def count_tokens(split: Examples) -> np.ndarray:
        sample = split.take(permutation(len(split), "frequencies")[:MAX_ROWS])
        tokens = np.concatenate([each.tokens[each.fields["loss_mask"] > 0] for each in sample])
        return np.bincount(tokens, minlength=task.spec.needed_rows)

    train_counts = count_tokens(train)  # [vocabulary]
    counts = count_tokens(examples)
    smoothed = train_counts + np.count_nonzero(train_counts) / len(train_counts)  # Witten-Bell
    loss = float(-(counts * np.log(smoothed / smoothed.sum())).sum() / counts.sum())
    score = loss if task.metric.name == "loss" else perplexity(loss)
    return Baseline("Guessing each token by its frequency", score)
