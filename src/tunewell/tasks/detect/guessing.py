"""Guesses which task a file is for, and which role each of its columns plays."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from tunewell.data import columns
from tunewell.data.columns import Header, Roles
from tunewell.data.rows import Chunk
from tunewell.errors import Refused, listed
from tunewell.tasks.detect.readings import choose_task, encoder_readings, find_readings
from tunewell.tasks.detect.suggestions import unclear_roles


@dataclass
class Guess:
    """A task's name, and the columns that it reads from one source."""

    task: str
    roles: Roles


def recognise(
    sample: Chunk,
    task: str | None,
    given: Roles,
    taken: Iterable[str] = (),
    key: str = "data.columns",
    media: Roles | None = None,
    is_encoder: Callable[[], bool | None] = lambda: False,
) -> Guess:
    """Complete the task and the roles that the job gives, or refuse the file if they are unclear.

    Args:
        sample: The first rows.
        task: The job's task, if it names one.
        given: The roles that the job sets.
        taken: Columns that are to play no role.
        key: The job key that holds the roles, for messages.
        media: The columns of media, if they are to be read and the job doesn't name them.
        is_encoder: Returns whether the model is unable to generate, or None if the job names no
            model. It may ask the Hub, so it is called only where the answer decides the task.
    """
    columns.require(sample, given)
    for role in columns.SINGLE_COLUMN_ROLES:
        if len(given.get(role, ())) > 1:
            raise Refused(f"{key}.{role} takes one column. Keep one of {listed(given[role])}.")
    media = columns.only_media(given) or media or {}
    given = columns.without_media(given)
    header = Header.of(sample, given, [*taken, *columns.names_in(media)], task is not None)
    header = replace(header, media=media)
    readings = find_readings(header, task)
    if task is None:
        for name, roles in encoder_readings(header).items():
            if name not in readings and is_encoder() is not False:
                return Guess(name, roles)
    if task is None and _is_exchange(readings.get("classify", {}), given):
        # An encoder classifies a prompt beside its response. A language model learns to respond.
        if is_encoder():
            return Guess("classify", readings["classify"])
        del readings["classify"]
    chosen = choose_task(header, readings)
    if chosen is None:
        raise unclear_roles(header, task, readings, key)
    return Guess(chosen, readings[chosen])


def _is_exchange(roles: Roles, given: Roles) -> bool:
    """Return whether a classifier's pair of texts was guessed from a prompt and its response."""
    return "text" not in given and bool(set(roles.get("text_pair", ())) & set(columns.RESPONSES))
