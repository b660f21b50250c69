"""Leaves random tokens out of a training text, so that a classifier can't learn it by heart."""

from dataclasses import replace

import numpy as np

from tunewell.data.examples import Example
from tunewell.data.labels.targets import Targets
from tunewell.data.order import seed_of, uniform

RATE = 0.1
MANY_ROWS = 5000


def default_rate(targets: Targets, rows: int) -> float:
    """Return the rate of a run on this many training rows, if its job sets none.

    A fitted head that tells a few rows apart has almost no loss left on them, and texts that lack
    some tokens still teach it. Where the frozen features serve badly, a label often hinges on one
    word, and leaving that out does harm.
    """
    is_clear = targets.fitted_head is not None and targets.fitted_head.is_clear
    return RATE if is_clear and targets.kind != "number" and rows < MANY_ROWS else 0.0


def apply(example: Example, rate: float, special_ids: list[int], seed: int, step: int) -> Example:
    """Return the example without about the share `rate` of its ordinary tokens.

    The choice depends only on the seed, the step and the example, so all workers make the same.
    A text that would lose all of its ordinary tokens stays whole.
    """
    key = seed_of("token dropout", seed, step, example.id)
    is_special = np.isin(example.tokens, special_ids)
    is_kept = uniform(len(example), key) >= rate
    if not is_kept[~is_special].any():
        return example
    shorter = example.select(is_kept | is_special)
    return replace(example, tokens=shorter.tokens, fields=shorter.fields)
