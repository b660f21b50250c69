"""Implements the pass-or-fail checks for CI: `eval --require` and `compare --fail-if-worse`."""

import math
import operator
import re
from dataclasses import dataclass
from typing import Any

from tunewell.console import say
from tunewell.errors import GateFailed, Refused, listed, nearest, quoted
from tunewell.metrics.standard import WITH_REJECTION

_OPERATORS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_REQUIREMENT = re.compile(
    r"\s*([^<>=\s][^<>=]*?)\s*([<>]=?)\s*([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)\s*"
)


@dataclass(frozen=True)
class Requirement:
    """A bound that one of `eval`'s metrics must meet, such as `accuracy>=0.9`."""

    metric: str
    sign: str
    bound: str  # as the user wrote it

    @classmethod
    def parse(cls, written: object) -> "Requirement":
        """Read a requirement, and refuse one that is malformed."""
        match = _REQUIREMENT.fullmatch(written) if isinstance(written, str) else None
        if not match or not math.isfinite(float(match[3])):
            raise Refused(
                f"--require: {quoted(written)} is not a requirement. Write a metric, one of >=, "
                "<=, > and <, and a number, as in 'accuracy>=0.9'. A shell needs the quotes."
            )
        return cls(match[1].removeprefix("eval/"), match[2], match[3])

    def __str__(self) -> str:
        return f"{self.metric}{self.sign}{self.bound}"

    def is_met_by(self, value: float) -> bool:
        """Return whether a value meets the bound. NaN meets none."""
        return bool(_OPERATORS[self.sign](value, float(self.bound)))


def require(requirements: list[Requirement], result: dict[str, Any]) -> dict[str, Any]:
    """Return `eval`'s result with each requirement's outcome. Raise `GateFailed` if one fails."""
    numbers = {key: value for key, value in result.items() if isinstance(value, int | float)}
    checks = []
    failures = []
    for requirement in requirements:
        name = requirement.metric
        if name not in numbers:
            raise Refused(
                f"--require: this evaluation has no {name}.{nearest(name, numbers)} "
                f"Choose one of {listed(numbers, 30)}."
            )
        passed = requirement.is_met_by(numbers[name])
        checks.append({"requirement": str(requirement), "value": numbers[name], "passed": passed})
        if not passed:
            # All digits are shown, since a rounded value could seem to keep the bound.
            failures.append(f"{name} is {numbers[name]}, and {requirement} is required.")
    result = result | {"requirements": checks, "passed": not failures}
    if failures:
        raise GateFailed(f"The gate failed: {' '.join(failures)}", result)
    say(f"The gate passed: {', '.join(map(str, requirements))}.")
    return result


def require_no_worse(result: dict[str, Any]) -> dict[str, Any]:
    """Return a comparison of two models with `passed` added, if the second is not worse.

    Raise `GateFailed` if the second is worse beyond the noise, or if the two can't be compared.
    """
    change = f"{result['metric']} changes by {result['difference']:+.4f}"
    failure = None
    if result["undecided"]:
        failure = f"the two can't be compared, since {result['undecided']}."
    elif result["is_worse"]:
        failure = f"B, the candidate, is worse than A: {change}, which is beyond the noise."
    elif result.get("with_rejection", {}).get("is_worse"):
        fall = result["with_rejection"]["difference"]
        failure = (
            "B, the candidate, is worse than A at rejecting out-of-scope rows: "
            f"{WITH_REJECTION} changes by {fall:+.4f}, which is beyond the noise."
        )
    result = result | {"passed": failure is None}
    if failure:
        raise GateFailed(f"The gate failed: {failure}", result)
    low, high = result["interval"]
    say(
        f"The gate passed: B, the candidate, is not shown to be worse: {change} "
        f"(95% interval {low:+.4f} to {high:+.4f})."
    )
    return result
