"""Finds the true answers that the built-in reward `answer` compares completions with."""

import ast
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any

from tunewell.console import say, warn
from tunewell.data.rows import folded
from tunewell.errors import Refused, listed, plural, quoted
from tunewell.tasks.grpo import final_answer

# The first of these that the rows have is read. The later ones more often hold whole solutions.
COLUMNS = ("final_answer", "answer", "solution")
_LIST_OF_TEXTS = re.compile(r"""\[(['"]).*\1\]""", re.DOTALL)  # as a CSV file holds it


def choose_column(named: str | None, columns: list[str]) -> str:
    """Return the column of true answers. `named` is what follows the colon in `answer:COLUMN`."""
    for wanted in [named] if named else COLUMNS:
        for column in columns:
            if folded(column) == folded(wanted):
                return column
    raise Refused(
        f"grpo.rewards: answer needs the column {quoted(named or 'answer')}, and beside the prompt "
        f"the rows have {listed(columns) or 'none'}. Name one, as in answer:COLUMN."
    )


def read(cell: Any) -> tuple[str, str | None]:
    """Return a cell's true answer, and why it is in doubt if it is.

    The answer is empty if the cell is empty or in doubt.
    """
    if isinstance(cell, str) and _LIST_OF_TEXTS.fullmatch(cell):
        with suppress(ValueError, SyntaxError):
            cell = ast.literal_eval(cell)
    if isinstance(cell, list):
        if any(item != cell[0] for item in cell[1:]):
            return "", f"it lists {len(cell)} values, which may be alternatives or parts"
        return read(cell[0] if cell else None)
    if isinstance(cell, dict):
        return "", "it is an object, not a text or a number"
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return "", None
    if isinstance(cell, float):
        return format(Decimal(repr(cell)), "f"), None
    text = final_answer.after_reasoning(str(cell))
    doubt = final_answer.doubt_about(text) if text else None
    return "" if doubt else text, doubt


def check(column: str, cells: Iterable[tuple[str, Any]], *, refuse: bool) -> None:
    """Say which column is read, and refuse or warn about true answers that are in doubt.

    `cells` has each row's place, for messages, with its cell.
    """
    rows = empty = doubtful = 0
    example = ""
    for where, cell in cells:
        answer, doubt = read(cell)
        rows += 1
        if doubt:
            doubtful += 1
            example = example or f"The first is {where}, {quoted(cell)}: {doubt}."
        elif not answer:
            empty += 1
    if doubtful:
        fault = (
            f"grpo.rewards: answer can't read a final answer from the column {quoted(column)} "
            f"in {doubtful:,} of {plural(rows, 'row')}. {example}"
        )
        if refuse:
            raise Refused(
                f"{fault} Put each final answer in one \\boxed{{}}, name another column as in "
                "answer:COLUMN, or set data.on_bad_row=skip to give such rows no reward."
            )
        warn(f"{fault} Such rows get no reward from it.")
    remark = f" It is empty in {empty:,} of {plural(rows, 'row')}." if empty else ""
    say(f"The reward answer reads the true answers from the column {quoted(column)}.{remark}")
