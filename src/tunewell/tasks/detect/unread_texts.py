"""Refuses a guess that would ignore a column of long texts, and offers ways to read it."""

from collections.abc import Iterator
from dataclasses import replace

from tunewell.data import columns
from tunewell.data.checks import free_text
from tunewell.data.columns import Header, Roles
from tunewell.data.rows import Chunk
from tunewell.errors import Refused, listed
from tunewell.tasks import registry
from tunewell.tasks.detect.guessing import Guess

INPUT_ROLES = ("text", "prompt", "positive", "anchor")  # A further column can be joined to these.
CONTEXT_NAMES = (
    *columns.CONTEXTS,
    *columns.SYSTEMS,
    "contexts",
    "document",
    "documents",
    "passage",
)


def require_texts_read(
    sample: Chunk, guess: Guess, given: Roles, taken: list[str], ignored: list[str], key: str
) -> None:
    """Refuse a guess that would leave a column of long texts unread, and offer the choices.

    Args:
        sample: The first rows.
        guess: The task and the roles that `recognise` found.
        given: The roles that the job sets. If it names a text, nothing is questioned.
        taken: Columns that are to play no role, including those `ignored`.
        ignored: The job's `data.ignore_columns`.
        key: The job key that holds the roles, for messages.
    """
    task = registry.find(guess.task)
    roles = guess.roles
    has_no_text = "input_ids" in roles or set(columns.without_media(roles)) <= {"label", "score"}
    if guess.task not in registry.TASKS:  # A user's own task has said which columns it reads.
        return
    if set(given) - {"label", "score"} or task.reads_every_column or has_no_text:
        return
    # `chosen` and `rejected` are another task's answers, so it is right to leave them unread.
    header = Header.of(sample, given, [*taken, "chosen", "rejected"], task_is_given=True)
    if "messages" in roles:  # A conversation is complete. Most other columns are metadata.
        header = replace(header, free=[name for name in header.free if name in CONTEXT_NAMES])
    unread = free_text.unread_columns(header, roles)
    if not unread:
        return
    lines = [
        f"  {purpose}: task={guess.task} {columns.columns_override(choice, key)}"
        for purpose, choice in _ways_to_read(roles, unread)
        if task.detector.fits(choice)
    ]
    silence = columns.list_override("data.ignore_columns", [*ignored, *unread])
    lines.append(f"  to leave out {listed(unread)}: {silence}")
    raise Refused(
        f"{sample.file} has texts in {listed(unread)}, which the guess "
        f"{key}={columns.format_roles(roles)} would not read. Add one of these lines:\n"
        + "\n".join(lines)
    )


def _ways_to_read(roles: Roles, unread: list[str]) -> Iterator[tuple[str, Roles]]:
    """Yield roles that include the `unread` columns, each described. Not all fit the task."""
    for role, purpose in (("text_pair", "as the second text of a pair"), ("context", "as context")):
        if role not in roles:
            yield purpose, roles | {role: unread}
    if "response" in roles:
        yield "before the response", roles | {"response": [*unread, *roles["response"]]}
    main = next((role for role in INPUT_ROLES if role in roles), None)
    if main:
        yield f"joined to the {main}", roles | {main: [*roles[main], *unread]}
        yield f"in place of the {main}", roles | {main: unread}
