"""Reads label cells as annotation tools, pandas, NumPy and spreadsheets write them."""

import ast
import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from tunewell.data.rows import BadRow, as_text
from tunewell.errors import quoted

SEPARATORS = ",;|"
RARE_SEPARATORS = "#\n/+& "  # These are just as often part of a label's name.
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_LIST = "\x1e"  # the prefix of a serialized list of labels
_SOFT = "\x1d"  # the prefix of serialized probabilities by class name
EMPTY = BadRow("the label is empty", "Fill it in")
_FLAGS = dict.fromkeys(("1", "1.0", "1,0", "true", "yes", "y", "x", "wahr", "vrai"), True)
_FLAGS |= dict.fromkeys(("0", "0.0", "0,0", "false", "no", "n", "", "falsch", "faux"), False)
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_CALL = re.compile(r"(?:array|c|list|set|frozenset)\((.*?)(?:,\s*dtype=[^)]*)?\)", re.DOTALL)
_NUMPY_SCALAR = re.compile(r"np\.\w+?(?:\((.*?)\)(?=\s*(?:,|$))|(?<=\.True)_|(?<=\.False)_)")
# These match numbers that show beyond doubt whether a comma or a point marks decimals.
_PROVES_COMMA = re.compile(r"[+-]?(\d*,(\d{1,2}|\d{4,})|(0|\d{4,}|[\d.]+\.\d{3}),\d+)(e.*)?")
_PROVES_POINT = re.compile(r"[+-]?(\d*\.(\d{1,2}|\d{4,})|(0|\d{4,}|[\d,]+,\d{3})\.\d+)(e.*)?")
_WITH_COMMA = re.compile(r"[+-]?(\d{1,3}(\.\d{3})+|\d*)(,\d+)?(e[+-]?\d+)?")
_WITH_THOUSANDS = re.compile(r"[+-]?\d{1,3}(,\d{3})+(\.\d+)?")


class LabelCell(NamedTuple):
    """One distinct label cell, in the text form that the token cache keeps."""

    text: str
    class_names: tuple[str, ...] = ()  # for its numbers, if its file's column is a ClassLabel


def of_row(cells: dict[str, list[Any]], roles: dict[str, list[str]]) -> str:
    """Return a row's label or score as the string that the token cache stores, or "" if none."""
    own = cells.get("label") or cells.get("score") or [None]
    if len(own) == 1:
        return text_of(own[0])
    if None in map(flag_of, own):
        shares = _soft_text(dict(zip(roles["label"], own, strict=True)))
        if shares:
            return shares
    names = []
    for name, cell in zip(roles["label"], own, strict=True):  # a column for each class
        flag = flag_of(cell)
        if flag is None:
            raise BadRow(
                f"{name} holds {quoted(cell)}, and is read as a label's flag", "Give 0 or 1"
            )
        if flag:
            names.append(name)
    return list_text(names)


def text_of(cell: Any) -> str:
    """Serialize a label cell to a string. Lists and probabilities get a control-code prefix."""
    if isinstance(cell, str) and re.match(r"""\s*\{\s*["'][^"']*["']\s*:""", cell):
        cell = _parse_object(cell)
    shares = _soft_text(cell) if isinstance(cell, dict) else None
    if shares:
        return shares
    if isinstance(cell, dict | list):
        return list_text(_names_in(cell))
    return as_text(cell, "label").strip()


def _soft_text(cells: dict[str, Any]) -> str | None:
    """Serialize cells that hold a probability for each class name, or return None if they don't.

    Cells that are all 0 or 1 are flags, and don't count as probabilities.
    """
    if any(isinstance(cell, dict | list | bytes) for cell in cells.values()):
        return None
    numbers = numbers_of([as_text(cell, "label").strip() or "0" for cell in cells.values()])
    shares = [number for number in numbers if isinstance(number, float) and 0 <= number <= 1]
    if len(shares) < max(2, len(cells)) or set(shares) <= {0, 1}:
        return None
    return _SOFT + json.dumps(dict(zip(cells, shares, strict=True)))


def was_soft(text: str) -> bool:
    """Return whether a label that `text_of` serialized had a probability for each class name."""
    return text.startswith(_SOFT)


def list_text(names: list[str]) -> str:
    """Serialize a list of labels to the string that the token cache stores."""
    return _LIST + json.dumps(names)


def was_list(text: str) -> bool:
    """Return whether a label that `text_of` serialized was a list."""
    return text.startswith(_LIST)


def _parse_object(text: str) -> Any:
    """Parse a text as JSON or as a Python literal. Return it unchanged if it is neither."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text.strip())
    return text


def _names_in(cell: Any) -> list[str]:
    """Return the class names in a list or in an annotation tool's object, or raise `BadRow`."""
    if isinstance(cell, list):
        if any(isinstance(item, list) for item in cell):
            raise BadRow(f"the label holds lists, as spans do: {quoted(cell)}", "Give names")
        return [name for item in cell for name in _names_in(item)]
    if not isinstance(cell, dict):
        return [as_text(cell, "label").strip()]
    for key in ("choices", "labels", "label"):  # as Label Studio and Argilla write them
        if isinstance(cell.get(key), list | str) and "start" not in cell:
            return _names_in(cell[key])
    if len(cell) > 1 and all(value in (0, 1) for value in cell.values()):  # spaCy's `cats`
        return [str(name) for name, value in cell.items() if value]
    fix = f"Name the field that holds it in data.columns, as in COLUMN.{next(iter(cell), 'NAME')}"
    raise BadRow(f"the label is an object: {quoted(cell)}", fix)


def flag_of(cell: Any) -> bool | None:
    """Read a cell that says yes or no. Return None if it says something else."""
    if isinstance(cell, dict | list | bytes):
        return None
    return _FLAGS.get(as_text(cell, "label").strip().lower())


def as_list(text: str) -> list[str] | None:
    """Parse a list as JSON, Python, NumPy, R or PostgreSQL print it, or return None."""
    if was_list(text):
        return list(json.loads(text[1:]))
    call = _CALL.fullmatch(text)
    if call:
        text = call[1] if call[1].startswith(("[", "{")) else f"[{call[1]}]"
    inside = text[1:-1].strip()
    is_tuple = text[:1] + text[-1:] == "()" and (not inside or re.search(r"""[,'"]""", inside))
    if not (is_tuple or text[:1] + text[-1:] in ("[]", "{}")) or len(text) > 100_000:
        return None
    with suppress(ValueError, RecursionError, BadRow):
        return _names_in(json.loads(f"[{inside}]"))
    inside = _NUMPY_SCALAR.sub(lambda match: match[1] or match[0][3:-1], inside)
    strings = _STRING.findall(inside)
    if strings and not _STRING.sub("", inside).strip(", \r\n"):  # NumPy prints no commas
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(string).strip() for string in strings]
    if re.fullmatch(r"([-\d.,\s]|True|False)*", inside):
        words = re.split(r"[,\s]+", inside.lower())
        return [re.sub(r"\.0*$", "", word) for word in words if word]
    return [item.strip().strip('"') for item in inside.split(",")] if "," in inside else None


def as_words(text: str) -> list[Any]:
    """Read a cell that lists words or tags: as Python or NumPy print them, or between spaces."""
    text = text.strip()
    if text.startswith("[") and text.endswith("]"):
        with suppress(ValueError, RecursionError):
            return list(json.loads(text))
        strings = _STRING.findall(text)
        if strings and not _STRING.sub("", text[1:-1]).strip(", \r\n"):
            with suppress(ValueError, SyntaxError):
                return list(map(ast.literal_eval, strings))
        if re.fullmatch(r"\[[\d\s]*\]", text):
            return text[1:-1].split()
    return text.split()


def may_be_several(text: str) -> bool:
    """Return whether a label that `text_of` serialized could hold more than one label."""
    return was_list(text) or any(sign in text for sign in f"{SEPARATORS}#[")


def numbers_of(texts: list[str]) -> list[float | BadRow]:
    """Parse a column of numbers, with a `BadRow` in place of each cell that is not one.

    Whether a comma or a point marks decimals is inferred from all the cells together.
    """
    if not all(NUMBER.fullmatch(text) or not text for text in texts):
        return _local_numbers(texts)
    return [_number(text, text) for text in texts]


def _local_numbers(texts: list[str]) -> list[float | BadRow]:
    """Parse numbers that may have decimal commas, thousands separators or a percent sign."""
    plain = [re.sub(r"(?<=\d)[\s'\u2019](?=\d{3})|\s*%$", "", text).lower() for text in texts]
    plain = [text.replace("\u2212", "-") for text in plain]
    has_commas = any(map(_PROVES_COMMA.fullmatch, plain))
    has_points = any(map(_PROVES_POINT.fullmatch, plain))
    numbers = []
    for written, text in zip(texts, plain, strict=True):
        if has_commas and _WITH_COMMA.fullmatch(text) and ("," in text or not has_points):
            text = text.replace(".", "").replace(",", ".")
        elif _WITH_THOUSANDS.fullmatch(text) and (has_points or text.count(",") > 1):
            text = text.replace(",", "")
        number = _number(text, written)
        if written.endswith("%") and isinstance(number, float):
            number /= 100  # A spreadsheet shows 0.5 as 50%.
        numbers.append(number)
    return numbers


def _number(text: str, written: str) -> float | BadRow:
    """Parse a normalised number, or return a fault that quotes it as it was `written`."""
    if NUMBER.fullmatch(text) and abs(float(text)) < 1e18:
        return float(text)
    if _WITH_THOUSANDS.fullmatch(text):
        cause = f"the comma in the score {quoted(written)} may mark decimals or thousands"
        return BadRow(cause, "Write it with a decimal point, and nothing between the thousands")
    return BadRow(f"the score {quoted(written)} is not a number", "Write one such as 3.5")
