"""The defaults that all tasks share. Those that differ are methods of `tasks.base.Task`."""

from typing import NamedTuple


class _Rates(NamedTuple):
    below: float  # The row applies to models with fewer parameters than this in their layers.
    full: float
    lora: float


# Larger models need lower learning rates. LoRA takes ten times the rate of full fine-tuning.
_LEARNING_RATES = (
    _Rates(below=6e7, full=1e-4, lora=1e-3),
    _Rates(below=2e8, full=5e-5, lora=5e-4),
    _Rates(below=2e9, full=2e-5, lora=2e-4),
    _Rates(below=float("inf"), full=1e-5, lora=1e-4),
)
# A new head that trains alone has no pretrained weights to spoil, and needs a far higher rate.
HEAD_ONLY_RATE = 1e-2


def learning_rate(lora: bool, layer_weights: int) -> float:
    """Return the default learning rate for a model with this many parameters in its layers."""
    rates = next(rates for rates in _LEARNING_RATES if layer_weights < rates.below)
    return rates.lora if lora else rates.full


def holdout(rows: int) -> int:
    """Return how many of the training rows to hold out for evaluation by default.

    That is a tenth of a small data set, and of a large one just enough for stable metrics.
    """
    if rows < 20:
        return 0
    return max(min(rows // 10, 500), min(rows // 100, 5000))


def by_rows(rows: int, below: dict[int, int], otherwise: int) -> int:
    """Return the value of the first limit in `below` that exceeds `rows`, or `otherwise`.

    The limits, which are the keys of `below`, must be in ascending order.
    """
    return next((value for limit, value in below.items() if rows < limit), otherwise)
