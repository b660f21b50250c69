"""The types of the job's values, with their pydantic validators.

YAML scalars arrive as strings. The schema decides each value's type, and YAML never guesses it.
"""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    PlainSerializer,
    PlainValidator,
    WithJsonSchema,
)


class Bare(str):
    """A scalar written without quotes, which a key with no fixed type may read as a number."""


PERCENT = r"(100|\d{1,2}(\.\d+)?)%"
DURATION = r"\d+(\.\d+)?[smh]"
FILE_REFERENCE = re.compile(r".+\.py:\w+")
BUILT_IN_REWARD = re.compile(r"(answer|regex|json|length)(?::(.*))?", re.DOTALL)
OBJECT_REFERENCE = re.compile(r"python-\d+:\w+")  # see job/code.py


def _count_or(pattern: str, minimum: int, expected: str) -> PlainValidator:
    """Build a validator for an integer of at least `minimum`, or text that matches `pattern`."""

    def parse(value: Any) -> int | str:
        text = str(value).strip()
        if re.fullmatch(r"\d+", text) and int(text) >= minimum:
            return int(text)
        if re.fullmatch(pattern, text.replace(" %", "%")):
            return text.replace(" %", "%")
        raise ValueError(f"give {expected}")

    return PlainValidator(parse)


def _count_schema(pattern: str, minimum: int) -> WithJsonSchema:
    count = {"type": "integer", "minimum": minimum}
    return WithJsonSchema({"anyOf": [count, {"type": "string", "pattern": f"^({pattern})$"}]})


def _duration(value: Any) -> str:
    if not re.fullmatch(DURATION, str(value)) or not seconds_of(str(value)):
        raise ValueError("give a time such as 90s, 10m or 1h")
    return str(value)


_AS_IS = PlainSerializer(lambda value: value)

Amount = Annotated[
    int | str,
    _count_or(PERCENT, 0, "a whole number, or a share with its sign, such as 10%"),
    _count_schema(PERCENT, 0),
    _AS_IS,
]
EvalInterval = Annotated[
    int | str,
    _count_or("epoch", 1, "a number of steps, or epoch"),
    _count_schema("epoch", 1),
    _AS_IS,
]
SaveInterval = Annotated[
    int | str,
    _count_or(f"epoch|{DURATION}", 1, "a number of steps, epoch, or a time such as 10m"),
    _count_schema(f"epoch|{DURATION}", 1),
    _AS_IS,
]
Duration = Annotated[
    str,
    PlainValidator(_duration),
    WithJsonSchema({"type": "string", "pattern": f"^{DURATION}$"}),
    _AS_IS,
]
CountOrAuto = Annotated[
    int | str,
    _count_or("auto", 1, "a whole number above 0, or auto"),
    _count_schema("auto", 1),
    _AS_IS,
]
CountOrAll = Annotated[
    int | str,
    _count_or("all", 0, "a whole number of layers, or all"),
    _count_schema("all", 0),
    _AS_IS,
]


def _flag_or_auto(value: Any) -> bool | str:
    words: dict[str, bool | str] = {
        "auto": "auto",
        "true": True,
        "yes": True,
        "false": False,
        "no": False,
    }
    if str(value).lower() not in words:
        raise ValueError("give true, false or auto")
    return words[str(value).lower()]


FlagOrAuto = Annotated[
    bool | str,
    PlainValidator(_flag_or_auto),
    WithJsonSchema({"enum": [True, False, "auto"]}),
    _AS_IS,
]


def _threshold(value: Any) -> float | str:
    if value == "auto":
        return "auto"
    with suppress(TypeError, ValueError):
        if 0 < float(value) < 1:
            return float(value)
    raise ValueError("give a number between 0 and 1, or auto")


_SHARE = {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}
Threshold = Annotated[
    float | str,
    PlainValidator(_threshold),
    WithJsonSchema({"anyOf": [_SHARE, {"const": "auto"}]}),
    _AS_IS,
]


def _names(value: Any) -> list[str]:
    values = value if isinstance(value, list | tuple) else [value]
    if not values or not all(isinstance(name, str | int) and name != "" for name in values):
        raise ValueError("give a name or a list of names")
    return [str(name) for name in values]


_NAME = {"type": ["string", "integer"]}
Names = Annotated[
    list[str],
    PlainValidator(_names),
    WithJsonSchema({"anyOf": [_NAME, {"type": "array", "items": _NAME}]}),
    PlainSerializer(lambda names: names[0] if len(names) == 1 else names),
]


def _references(value: Any) -> list[str]:
    references = value if isinstance(value, list) else [value]
    for reference in map(str, references):
        if not FILE_REFERENCE.fullmatch(reference) and not OBJECT_REFERENCE.fullmatch(reference):
            raise ValueError("give a file and a function in it, as in [hooks.py:on_step]")
    return [str(reference) for reference in references]


References = Annotated[
    list[str], PlainValidator(_references, json_schema_input_type=list[str] | str), _AS_IS
]


def _labels(value: Any) -> list[str] | dict[str, int] | str:
    if isinstance(value, str):
        return str(value)
    if not isinstance(value, dict):
        names = _names(value)
        if len(set(names)) < len(names):
            raise ValueError("give each name once")
        return names
    numbers = [str(number) for number in value.values()]
    are_whole = all(re.fullmatch(r"-?\d+", number) for number in numbers)
    if not are_whole or len(set(numbers)) < len(numbers):
        raise ValueError("give each name a whole number of its own, as in {art: 0, biology: 1}")
    return {str(name): int(number) for name, number in value.items()}


Labels = Annotated[
    list[str] | dict[str, int] | str,
    PlainValidator(_labels),
    WithJsonSchema({"type": ["array", "object", "string"]}),
    _AS_IS,
]


def _class_weights(value: Any) -> str | dict[str, float]:
    if value == "balanced":
        return str(value)
    with suppress(AttributeError, TypeError, ValueError):
        weights = {str(name): float(weight) for name, weight in value.items()}
        if all(0 < weight < math.inf for weight in weights.values()):
            return weights
    raise ValueError("give balanced, or weights above 0 by label, as in {spam: 3}")


ClassWeights = Annotated[
    str | dict[str, float],
    PlainValidator(_class_weights),
    WithJsonSchema({"anyOf": [{"const": "balanced"}, {"type": "object"}]}),
    _AS_IS,
]


def _literal(value: Any) -> Any:
    """Convert an unquoted YAML scalar to a number or a bool, if it spells one."""
    if not isinstance(value, Bare):
        return value
    try:
        return json.loads(value.lower())
    except ValueError:
        return str(value)


Scalar = Annotated[bool | int | float | str, BeforeValidator(_literal)]

RANGES = ("log", "uniform", "int")


def _literals(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _literals(item) for key, item in value.items()}
    return [_literals(item) for item in value] if isinstance(value, list) else _literal(value)


def _candidates(value: Any) -> list[Any] | dict[str, list[float]]:
    """Validate a sweep's values for one key: a list, or a range such as {log: [A, B]}."""
    value = _literals(value)
    if isinstance(value, list) and value:
        return [each for index, each in enumerate(value) if each not in value[:index]]
    if not (isinstance(value, dict) and len(value) == 1 and set(value) <= set(RANGES)):
        raise ValueError("give a list of values, or one of {log: [A, B]}, uniform and int")
    ((kind, ends),) = value.items()
    if isinstance(ends, list):  # PyYAML, for one, gives 1e-5 as a text
        ends = value[kind] = [_literal(Bare(end)) if type(end) is str else end for end in ends]
    allowed = (int,) if kind == "int" else (int, float)
    are_numbers = isinstance(ends, list) and all(type(end) in allowed for end in ends)
    if not (are_numbers and len(ends) == 2 and -math.inf < ends[0] < ends[1] < math.inf):
        raise ValueError(f"give two {'whole ' * (kind == 'int')}numbers, the lower first")
    if kind == "log" and ends[0] <= 0:
        raise ValueError("a logarithmic range must begin above 0")
    return value


Candidates = Annotated[
    list[Any] | dict[str, list[float]],
    PlainValidator(_candidates),
    WithJsonSchema({"type": ["array", "object"]}),
    _AS_IS,
]


def _text_like(pattern: str, expected: str, tidy: Callable[[str], str] = str) -> PlainValidator:
    """Build a validator for text that matches `pattern` after `tidy` has normalized it."""

    def parse(value: Any) -> str:
        text = tidy(str(value).strip())
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"give {expected}")
        return text

    return PlainValidator(parse, json_schema_input_type=str | int)


def _option(value: Any) -> str | bool:
    if not isinstance(value, str | int | float):
        raise ValueError("give a text, a number, or true for a bare flag")
    if isinstance(value, bool):
        return value
    if isinstance(value, Bare) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    return str(value)


def _switch(value: Any) -> str | bool:
    if not isinstance(value, str | int) or value == "":
        raise ValueError("give a text, or true")
    return _option(value)


def _lines(value: Any) -> list[str]:
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str) and "\0" not in line for line in lines):
        raise ValueError("give a list of shell lines, with quotes around one that holds ': '")
    return [line.strip() for line in lines if line.strip()]


Gpus = Annotated[
    str,
    _text_like(
        r"([\w.-]+:)?\d+",
        "a number, or a type and a number, as in H100:8",
        lambda text: text.removeprefix("gpu:"),
    ),
    _AS_IS,
]
Memory = Annotated[
    str,
    _text_like(
        r"\d+[KMGT]?",
        "a size such as 64G",
        lambda text: re.sub(r" ?([KMGT])I?B$", r"\1", text.upper()),
    ),
    _AS_IS,
]
SlurmTime = Annotated[
    str,
    _text_like(r"(\d+-)?\d+(:\d+){0,2}", "minutes, or a time such as 12:00:00 or 2-00:00:00"),
    _AS_IS,
]
Option = Annotated[
    str | bool, PlainValidator(_option, json_schema_input_type=str | float | bool), _AS_IS
]
Switch = Annotated[str | bool, PlainValidator(_switch, json_schema_input_type=str | bool), _AS_IS]
Repository = Annotated[
    str, _text_like(r"(\w[\w.-]*/)?\w[\w.-]{0,95}", "a Hub repository, as in me/intents"), _AS_IS
]
ClusterName = Annotated[
    str,
    _text_like(
        r"[a-z0-9][a-z0-9.-]*|https?://[\w.:\[\]-]+(/[!-~]*)?",
        "a name from `tunewell cluster list`, or a dashboard's address, as in http://head:8265",
        lambda text: f"http://{text}" if re.fullmatch(r"[\w.-]+:\d+", text) else text,
    ),
    _AS_IS,
]
Lines = Annotated[list[str], PlainValidator(_lines, json_schema_input_type=list[str] | str), _AS_IS]


def slurm_seconds(time: str) -> int:
    """Converts one of Slurm's times, such as 30, 12:00:00 or 2-12, to seconds."""
    days, _, clock = time.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    starts_with_hours = bool(days) or len(parts) == 3
    units = (3600, 60, 1) if starts_with_hours else (60, 1)
    seconds = sum(part * unit for part, unit in zip(parts, units, strict=False))
    return 86400 * int(days or 0) + seconds


def count_of(amount: int | str, whole: int) -> int:
    """Convert a count or a percentage of `whole`, such as 50 or "10%", to a count. Round up."""
    if isinstance(amount, int):
        return amount
    return math.ceil(round(float(amount.rstrip("%")) * whole / 100, 9))


def seconds_of(duration: str) -> float:
    """Converts a `Duration`, such as "10m", to seconds."""
    return float(duration[:-1]) * {"s": 1, "m": 60, "h": 3600}[duration[-1]]


def _rising_pair(values: list[float]) -> list[float]:
    if len(values) != 2 or not -math.inf < values[0] < values[1] < math.inf:
        raise ValueError("give the value of black and a greater one of white, such as [0, 4095]")
    return values


PixelRange = Annotated[list[float], AfterValidator(_rising_pair)]
