"""The defaults that all tasks share. Those that differ are methods of `tasks.base.Task`."""

from typing import NamedTuple


class _Rates(NamedTuple):
    below: float  # weights in the model's layers
    full: float
    lora: float


# Larger models need smaller steps, and an adapter takes ten times those of full fine-tuning.
_LEARNING_RATES = (
    _Rates(below=6e7, full=1e-4, lora=1e-3),
    _Rates(below=2e8, full=5e-5, lora=5e-4),
    _Rates(below=2e9, full=2e-5, lora=2e-4),
    _Rates(below=float("inf"), full=1e-5, lora=1e-4),
)


def learning_rate(lora: bool, layer_weights: int) -> float:
    rates = next(rates for rates in _LEARNING_RATES if layer_weights < rates.below)
    return rates.lora if lora else rates.full


def holdout(rows: int) -> int:
    """A tenth of a small set; of a large one, just enough rows for a steady figure."""
    if rows < 20:
        return 0
    return max(min(rows // 10, 500), min(rows // 100, 5000))


def by_rows(rows: int, below: dict[int, int], otherwise: int) -> int:
    """Looks a default up by the number of rows: `below` maps rising limits to values."""
    return next((value for limit, value in below.items() if rows < limit), otherwise)
