"""Chooses a sweep's next values with Optuna's TPE, and the thresholds for pruning a trial.

The study is built anew from the trials each time, so nothing but `sweep.json` is stored.
"""

import itertools
import statistics
import warnings
from typing import Any

import optuna
from optuna import distributions

from tunewell.data.order import seed_of
from tunewell.runs.records import SweepTrial

Space = dict[str, Any]
TRIES = 30  # Each sampler gets this many draws to find values that no trial has had.
SHARES = [tenths / 10 for tenths in range(3, 10)]  # A trial may stop at these shares of its steps.
FEWEST_TO_COMPARE = 2


def propose(
    space: Space, trials: list[SweepTrial], budget: int, higher_is_better: bool, seed: int
) -> dict[str, Any] | None:
    """Suggest the searched keys' values for the next trial, or None if all have been tried.

    Optuna's TPE sampler comes first. If it only repeats earlier trials, random sampling and then
    the grid take over.
    """
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    ranges = {key: _distribution(candidates) for key, candidates in space.items()}
    seed = seed_of("sweep", seed, len(trials)) % 2**32
    tried = [trial.values for trial in trials]
    with warnings.catch_warnings(action="ignore"):  # Optuna warns of its experimental options.
        guided = optuna.samplers.TPESampler(
            n_startup_trials=min(10, max(2, budget // 3)), seed=seed
        )
        for sampler in (guided, optuna.samplers.RandomSampler(seed)):
            study = optuna.create_study(direction="maximize", sampler=sampler)
            study.add_trials(_history(space, ranges, trials, 1 if higher_is_better else -1))
            for _ in range(TRIES):
                params = study.ask(ranges).params
                values = {key: _value(space[key], params[key]) for key in space}
                if values not in tried:
                    return values
    return next((values for values in _grid(space) if values not in tried), None)


def _distribution(candidates: Any) -> distributions.BaseDistribution:
    if isinstance(candidates, list):
        return distributions.CategoricalDistribution(range(len(candidates)))
    ((kind, (low, high)),) = candidates.items()
    if kind == "int":
        return distributions.IntDistribution(low, high)
    return distributions.FloatDistribution(low, high, log=kind == "log")


def _value(candidates: Any, drawn: Any) -> Any:
    """Convert Optuna's draw to a job's value: a list's entry, or a rounded number in a range."""
    if isinstance(candidates, list):
        return candidates[drawn]
    ((kind, (low, high)),) = candidates.items()
    # More digits would only make the same trial look like a new one.
    digits = 3 if high - low > 0.1 * abs(high) else 6
    return drawn if kind == "int" else min(high, max(low, float(f"{drawn:.{digits}g}")))


def _history(
    space: Space, ranges: dict[str, Any], trials: list[SweepTrial], sign: int
) -> list[optuna.trial.FrozenTrial]:
    """Convert the sweep's trials so far to Optuna trials, in which a higher value is better.

    A trial that has failed or is still running counts as the worst, so that the next suggestion
    lies elsewhere.
    """
    scores = [sign * trial.score for trial in trials if trial.score is not None]
    return [
        optuna.trial.create_trial(
            params={
                key: space[key].index(value) if isinstance(space[key], list) else value
                for key, value in trial.values.items()
            },
            distributions=ranges,
            value=min(scores) - 1 if trial.score is None else sign * trial.score,
        )
        for trial in (trials if scores else ())
    ]


def _grid(space: Space) -> Any:
    """Return every combination of the searched values, or nothing if a range is continuous."""
    options = []
    for candidates in space.values():
        if isinstance(candidates, dict) and "int" not in candidates:
            return ()
        is_list = isinstance(candidates, list)
        options.append(
            candidates if is_list else range(candidates["int"][0], candidates["int"][1] + 1)
        )
    return (dict(zip(space, values, strict=True)) for values in itertools.product(*options))


def bar(trials: list[SweepTrial], higher_is_better: bool) -> list[tuple[float, float]]:
    """Return the thresholds for stopping weak trials early, as (share of the steps, score).

    Each score is the median of the best scores that the finished trials had reached by then.
    """
    best = max if higher_is_better else min
    points = []
    for share in SHARES:
        curves = [trial.curve for trial in trials if trial.state == "succeeded"]
        so_far = [[score for at, score in curve if at <= share] for curve in curves]
        scores = [best(each) for each in so_far if each]
        if len(scores) >= FEWEST_TO_COMPARE:
            points.append((share, statistics.median(scores)))
    return points
