"""Asks every task how it would read a file, and chooses among those that can.

A *reading* is the roles that one task gives to the file's columns.
"""

from tunewell.data import columns
from tunewell.data.columns import Header, Roles
from tunewell.tasks import registry

Readings = dict[str, Roles]  # by the name of the task

# Another task is chosen only if none of these fits, or if its detector says that it wins. Adding a
# task therefore never makes an existing file ambiguous.
PREFERRED = ("classify", "sft", "embed", "dpo")


def find_readings(header: Header, task: str | None) -> Readings:
    """Return the reading of each built-in task that fits the file, or only that of `task`."""
    candidates = [task] if task else registry.TASKS
    readings = {}
    for name in candidates:
        detector = registry.find(name).detector
        roles = detector.guess_roles(header) | header.media
        if detector.fits(roles):
            readings[name] = roles
    return readings


def encoder_readings(header: Header) -> Readings:
    """Return the reading of each built-in task that claims the file if the model can't generate."""
    guesses = {
        name: task.detector.guess_for_encoder(header) for name, task in registry.TASKS.items()
    }
    return {name: roles for name, roles in guesses.items() if roles and not header.media}


def choose_task(header: Header, readings: Readings) -> str | None:
    """Return the task that a file is meant for, or None if that is unclear."""
    for name, roles in readings.items():
        rivals = {other: theirs for other, theirs in readings.items() if other != name}
        if not rivals or registry.find(name).detector.wins(header, roles, rivals):
            return name
    preferred = {name: roles for name, roles in readings.items() if name in PREFERRED}
    return _likeliest(preferred, header.given)


def _likeliest(readings: Readings, given: Roles) -> str | None:
    """Choose among the readings of the `PREFERRED` tasks. Return None for a tie."""
    if len(readings) < 2:
        return next(iter(readings), None)
    if "dpo" in readings and not given:
        return "dpo"
    if "score" in readings.get("embed", ()) and "score" in readings.get("classify", ()):
        # Scored pairs can train an embedding model or a reranker. Only the names tell which.
        is_named = {"anchor", "positive"} & set(columns.names_in(readings["embed"]))
        return "embed" if is_named else None
    if "classify" in readings and "sft" in readings:
        return _classifier_or_language_model(readings["classify"], readings["sft"], given)
    return next((name for name in ("classify", "sft") if name in readings), None)


def _classifier_or_language_model(classify: Roles, sft: Roles, given: Roles) -> str | None:
    """Choose between a reading for `classify` and one for `sft`. Return None for a tie."""
    if given:
        return "classify" if "text" in given else None
    if "score" in classify:
        return "sft"  # The number only rates the response.
    if "text" in sft or "input_ids" in sft:
        return "classify"
    if classify["label"][0] not in columns.LABELS:
        return "sft"  # The column describes the instruction, like Dolly's `category`.
    return None
