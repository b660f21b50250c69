"""Builds the error for a file whose roles are unclear, with overrides that would resolve it."""

import difflib
import itertools
from collections.abc import Iterator
from dataclasses import replace

from tunewell.data import columns, languages
from tunewell.data.chat.messages import Leftovers, messages_of
from tunewell.data.columns import Header, Roles
from tunewell.data.media import kinds
from tunewell.data.rows import BadRow, Chunk, as_text, folded
from tunewell.errors import Refused, listed, quoted
from tunewell.job import code
from tunewell.tasks import registry
from tunewell.tasks.detect.readings import Readings, choose_task, encoder_readings, find_readings

MAX_CANDIDATES = 100  # Roles are suggested from at most this many columns.
MAX_SUGGESTED_LABELS = 5
MAX_SUGGESTED_DIRECTIONS = 6
TURN_ROLES = ("messages", "prompt", "response", "chosen", "rejected")  # These may hold messages.


def unclear_roles(header: Header, task: str | None, readings: Readings, key: str) -> Refused:
    """Return the error for a file that no task fits, or that several fit equally well.

    Args:
        header: The file's columns and first rows.
        task: The job's task, if it names one.
        readings: The roles of the tasks that fit the file.
        key: The job key that holds the roles.
    """
    sample = header.sample
    kind = kinds.of_roles(header.media)
    if kind and not header.free:
        return Refused(
            f"{sample.file} holds {kind.plural}, and no label or answer to learn. Put the "
            f"{kind.plural} in a folder for each class, or list them in a table with their labels."
        )

    names = (header.free or list(sample.columns))[:MAX_CANDIDATES]
    is_headless = _seems_headless(sample, names)
    seen = "seems to have no header" if is_headless else f"has the columns {listed(sample.columns)}"
    cause = "their roles are unclear"
    if header.given:
        cause = f"{key}={columns.format_roles(header.given)} fits no task"
    elif task in (None, "sft") and languages.find_columns(sample):
        cause = (
            "the direction of the translation is unclear. data.source_language and "
            "data.target_language choose it, for a model that has language codes"
        )
    elif len(sample.columns) == 1 and not is_headless:
        seen = f"has only the column {listed(sample.columns)}"
        cause = "so no label or answer to learn. Add a column of those"

    lines = [
        _override_line(header, name, roles, key, numbered=is_headless)
        for name, roles in _suggestions(header, names, task, readings)
        if _accepts(header, name, roles)
    ]
    if lines:
        fix = "Add a line such as:\n" + "\n".join(dict.fromkeys(lines))
    elif task:
        needed = ", ".join(registry.find(task).shapes[0].required)
        fix = f"{code.name_of(task)} needs a column for each of {needed}: name them in {key}."
    else:
        fix = f"Give each row an object of texts and labels, or name nested fields in {key}."
    return Refused(f"{sample.file} {seen}, and {cause}.{_misspellings(names)} {fix}")


def _override_line(header: Header, task: str, roles: Roles, key: str, *, numbered: bool) -> str:
    """Format one suggestion as overrides. `numbered` names the columns by their position."""
    words = []
    tried = _with_given(header, roles)
    if not header.task_is_given and choose_task(tried, find_readings(tried, None)) != task:
        words.append(f"task={task}")
    if numbered:
        numbers = {name: str(number) for number, name in enumerate(header.sample.columns, 1)}
        roles = {role: [numbers.get(name, name) for name in own] for role, own in roles.items()}
    words.append(columns.columns_override(roles, key, replaced=header.given))
    purpose = code.name_of(task)
    if set(roles) == {"text"}:
        purpose = "a language model on the text alone"
    return f"  for {purpose}: {' '.join(words)}"


def _with_given(header: Header, roles: Roles) -> Header:
    """Return the header as it would be if the job set these roles."""
    taken = columns.names_in(header.media)
    return replace(Header.of(header.sample, roles, taken, header.task_is_given), media=header.media)


def _misspellings(names: list[str]) -> str:
    """Return a question for each column name that is close to a usual one."""
    absent = sorted(columns.KNOWN_NAMES - set(names))
    sentences = ""
    for name in names:
        close = difflib.get_close_matches(name, absent, n=1, cutoff=0.72)
        if close and name not in columns.KNOWN_NAMES:
            sentences += f" Is {quoted(name)} meant as {close[0]}?"
    return sentences


def _suggestions(
    header: Header, names: list[str], task: str | None, readings: Readings
) -> Iterator[tuple[str, Roles]]:
    """Yield the likeliest tasks for the columns `names`, each with roles that are yet unchecked."""
    translations = languages.find_columns(header.sample)
    if task in (None, "sft") and not header.given and translations:
        directions = itertools.permutations(translations, 2)
        for source, target in itertools.islice(directions, MAX_SUGGESTED_DIRECTIONS):
            yield "sft", {"prompt": [source], "response": [target]}
        if not set(names) & {*columns.LABELS, *columns.CATEGORIES}:
            return
    if task is None:
        yield from encoder_readings(header).items()
    if task:
        meant = [task]
    elif "chosen" in names or "rejected" in names:
        meant = ["dpo"]
    elif "tokens" in names:
        meant = ["tag", "classify", "sft"]
    elif "embed" in readings:
        yield from readings.items()
        return
    else:
        meant = ["classify", "sft"]
    everything = list(dict.fromkeys([*names, *map(folded, columns.names_in(header.given))]))
    for name in meant:
        if header.media and name == "classify":
            yield from ((name, {"label": [column]}) for column in names[:MAX_SUGGESTED_LABELS])
            continue
        for roles in registry.find(name).detector.suggest_roles(everything, header.sample):
            # The columns that the job names are kept, wherever this task has their role.
            yield name, roles | {role: own for role, own in header.given.items() if role in roles}


def _accepts(header: Header, task: str, roles: Roles) -> bool:
    """Return whether the task would train on these roles, judging by the first rows."""
    names = columns.names_in(roles)
    if len(set(names)) < len(names):
        return False
    if task not in find_readings(replace(_with_given(header, roles), task_is_given=True), task):
        return False
    return all(
        _suit_role(header.sample.cells(name), role) for role, own in roles.items() for name in own
    )


def _suit_role(cells: list[object], role: str) -> bool:
    """Return whether a column's cells are of the kind that the role needs."""
    if any(isinstance(cell, dict) for cell in cells) and role not in columns.OBJECT_ROLES:
        return False
    if role == "label" or role in columns.STRUCTURED_ROLES:
        return True
    if role in TURN_ROLES and _hold_turns(cells):
        return True
    return role != "messages" and _are_texts(cells)


def _are_texts(cells: list[object]) -> bool:
    """Return whether all cells can be read as text, and at least one is not blank."""
    try:
        texts = [as_text(cell, "cell") for cell in cells]
    except BadRow:
        return False
    return any(map(str.strip, texts))


def _hold_turns(cells: list[object]) -> bool:
    """Return whether the first filled cell is a conversation."""
    try:
        return bool(messages_of(next(filter(None, cells), None), Leftovers()))
    except BadRow:
        return False


def _seems_headless(sample: Chunk, names: list[str]) -> bool:
    """Return whether the column names look like data: long, numeric, or repeated in the rows."""
    if set(sample.columns) & columns.KNOWN_NAMES:
        return False
    for name in names:
        cells = {folded(cell) for cell in sample.cells(name)}
        if len(name) > 30 or name.isdecimal() or name in cells:
            return True
    return False
