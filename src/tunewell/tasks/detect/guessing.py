"""Which task a file's columns are for. Each task guesses its own roles; this settles ties."""

import difflib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from tunewell.data import columns, languages
from tunewell.data.chat.messages import Leftovers, messages_of
from tunewell.data.checks import free_text
from tunewell.data.columns import Header, Roles
from tunewell.data.rows import BadRow, Chunk, as_text, folded
from tunewell.errors import Refused, listed, quoted
from tunewell.job import code
from tunewell.tasks import registry

MAX_CANDIDATES = 100  # columns from which roles are suggested
# Any other task is guessed only where none of these fits, so that no new task puts a file in doubt.
PREFERRED = ("classify", "sft", "embed", "dpo")
MAX_SUGGESTED_LABELS = 5
MAX_SUGGESTED_DIRECTIONS = 6
TURN_ROLES = ("messages", "prompt", "response", "chosen", "rejected")  # which may hold turns
INPUT_ROLES = ("text", "prompt", "positive", "anchor")  # which a further text may join
CONTEXT_NAMES = (
    *columns.CONTEXTS,
    *columns.SYSTEMS,
    "contexts",
    "document",
    "documents",
    "passage",
)


@dataclass
class Guess:
    task: str
    roles: Roles


def recognise(
    sample: Chunk,
    task: str | None,
    given: Roles,
    taken: Iterable[str] = (),
    key: str = "data.columns",
    image: list[str] | None = None,
    is_encoder: Callable[[], bool] = lambda: False,
) -> Guess:
    """Completes the task and the roles that the job gives. Refuses where two readings remain.

    Args:
        sample: The first rows.
        task: The job's, if it names one.
        given: The roles that the job sets.
        taken: Columns that are to play no role.
        key: The job key that holds the roles, for messages.
        image: The columns of images, if they are to be read and the job doesn't name them.
        is_encoder: Tells whether the model can't write. It is called only where that decides.
    """
    columns.require(sample, given)
    for role in columns.SINGLE_COLUMN_ROLES:
        if len(given.get(role, ())) > 1:
            raise Refused(f"{key}.{role} takes one column. Keep one of {listed(given[role])}.")
    image = given.get("image") or image or []
    given = columns.without_image(given)
    header = replace(Header.of(sample, given, [*taken, *image], task is not None), image=image)
    readings = _readings(header, task)
    if task is None and _is_exchange(readings.get("classify", {}), given):
        # An encoder classifies a prompt beside its response. A language model learns to respond.
        if is_encoder():
            return Guess("classify", readings["classify"])
        del readings["classify"]
    chosen = _choose(header, readings)
    if chosen is None:
        raise _doubt(header, task, readings, key)
    return Guess(chosen, readings[chosen])


def _is_exchange(roles: Roles, given: Roles) -> bool:
    """Whether a classifier's pair of texts was guessed from a prompt and its response."""
    return "text" not in given and bool(set(roles.get("text_pair", ())) & set(columns.RESPONSES))


def require_texts_read(
    sample: Chunk, guess: Guess, given: Roles, taken: list[str], ignored: list[str], key: str
) -> None:
    """Refuses a guess that would leave a column of long texts unread, and offers the choices.

    Args:
        sample: The first rows.
        guess: What `recognise` made of them.
        given: The roles that the job sets. If it names a text, nothing is questioned.
        taken: Columns that are to play no role, including those `ignored`.
        ignored: The job's `data.ignore_columns`.
        key: The job key that holds the roles, for messages.
    """
    task, roles = registry.find(guess.task), guess.roles
    has_no_text = "input_ids" in roles or set(roles) <= {"image", "label", "score"}
    if guess.task not in registry.TASKS:  # A user's own task has said which columns it reads.
        return
    if set(given) - {"label", "score"} or task.reads_every_column or has_no_text:
        return
    # Preferences are another task's answers, which this one has no place for.
    header = Header.of(sample, given, [*taken, "chosen", "rejected"], task_is_given=True)
    if "messages" in roles:  # A conversation is complete. What stands beside it describes it.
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
    """Yields roles that read the `unread` columns, each with its purpose. Not all fit the task."""
    for role, purpose in (("text_pair", "as the second text of a pair"), ("context", "as context")):
        if role not in roles:
            yield purpose, roles | {role: unread}
    if "response" in roles:
        yield "before the response", roles | {"response": [*unread, *roles["response"]]}
    for role in [role for role in INPUT_ROLES if role in roles][:1]:
        yield f"joined to the {role}", roles | {role: [*roles[role], *unread]}
        yield f"in place of the {role}", roles | {role: unread}


def _readings(header: Header, task: str | None) -> dict[str, Roles]:
    readings = {}
    for name in [task] if task else registry.TASKS:
        detector = registry.find(name).detector
        roles = detector.guess_roles(header) | columns.without_empty({"image": header.image})
        if detector.fits(roles):
            readings[name] = roles
    return readings


def _choose(header: Header, readings: dict[str, Roles]) -> str | None:
    for name, roles in readings.items():
        rivals = {other: theirs for other, theirs in readings.items() if other != name}
        if rivals and registry.find(name).detector.wins(header, roles, rivals):
            return name
    preferred = {name: roles for name, roles in readings.items() if name in PREFERRED}
    return _likeliest(preferred or readings, header.given)


def _likeliest(readings: dict[str, Roles], given: Roles) -> str | None:
    if len(readings) < 2:
        return next(iter(readings), None)
    if not set(readings) <= set(PREFERRED):
        return None
    if "dpo" in readings and not given:
        return "dpo"
    if "score" in readings.get("embed", ()) and "score" in readings.get("classify", ()):
        # Scored pairs train an embedding model or a reranker, unless their names tell.
        is_named = {"anchor", "positive"} & set(columns.names_in(readings["embed"]))
        return "embed" if is_named else None
    commonest = {name: roles for name, roles in readings.items() if name in ("classify", "sft")}
    if len(commonest) < 2:
        return next(iter(commonest), None)
    return _classifier_or_language_model(readings["classify"], readings["sft"], given)


def _classifier_or_language_model(classify: Roles, sft: Roles, given: Roles) -> str | None:
    if given:
        return "classify" if "text" in given else None
    if "score" in classify:
        return "sft"  # a rating beside an answer
    if "text" in sft or "input_ids" in sft:
        return "classify"
    if classify["label"][0] not in columns.LABELS:
        return "sft"  # as with Dolly's `category`, which describes an instruction
    return None


def _doubt(header: Header, task: str | None, readings: dict[str, Roles], key: str) -> Refused:
    """Offers the overrides that would settle it. Each has been tried on the first rows."""
    sample, given = header.sample, header.given
    names = (header.free or list(sample.columns))[:MAX_CANDIDATES]
    is_headless = _seems_headless(sample, names)
    numbers = {name: str(number) for number, name in enumerate(sample.columns, 1)}
    lines = []
    for name, roles in _suggestions(header, names, task, readings):
        if not _accepts(header, name, roles):
            continue
        tried = _with(header, roles)
        needs_task = task is None and _choose(tried, _readings(tried, None)) != name
        if is_headless:
            roles = {role: [numbers.get(n, n) for n in own] for role, own in roles.items()}
        words = [f"task={name}"] if needs_task else []
        words.append(columns.columns_override(roles, key, replaced=given))
        purpose = "a language model on the text alone" if set(roles) == {"text"} else None
        lines.append(f"  for {purpose or code.name_of(name)}: {' '.join(words)}")

    if header.image and not header.free:
        fix = "Put the images in a folder for each class, or list them in a table with their labels"
        return Refused(f"{sample.file} holds images, and no label or answer to learn. {fix}.")
    seen = "seems to have no header" if is_headless else f"has the columns {listed(sample.columns)}"
    cause = "their roles are unclear"
    if given:
        cause = f"{key}={columns.format_roles(given)} fits no task"
    elif task in (None, "sft") and languages.find_columns(sample):
        cause = (
            "the direction of the translation is unclear. data.source_language and "
            "data.target_language choose it, for a model that has language codes"
        )
    elif len(sample.columns) == 1 and not is_headless:
        seen = f"has only the column {listed(sample.columns)}"
        cause = "so no label or answer to learn. Add a column of those"
    fix = "Add a line such as:\n" + "\n".join(dict.fromkeys(lines))
    if not lines and task:
        needed = ", ".join(registry.find(task).shapes[0].required)
        fix = f"{code.name_of(task)} needs a column for each of {needed}: name them in {key}."
    elif not lines:
        fix = f"Give each row an object of texts and labels, or name nested fields in {key}."
    return Refused(f"{sample.file} {seen}, and {cause}.{_misspellings(names)} {fix}")


def _with(header: Header, roles: Roles) -> Header:
    return replace(
        Header.of(header.sample, roles, header.image, header.task_is_given), image=header.image
    )


def _misspellings(names: list[str]) -> str:
    absent = sorted(columns.KNOWN_NAMES - set(names))
    sentences = ""
    for name in names:
        close = difflib.get_close_matches(name, absent, n=1, cutoff=0.72)
        if close and name not in columns.KNOWN_NAMES:
            sentences += f" Is {quoted(name)} meant as {close[0]}?"
    return sentences


def _suggestions(
    header: Header, names: list[str], task: str | None, readings: dict[str, Roles]
) -> Iterator[tuple[str, Roles]]:
    translations = languages.find_columns(header.sample)
    if task in (None, "sft") and not header.given and translations:
        directions = itertools.permutations(translations, 2)
        for source, target in itertools.islice(directions, MAX_SUGGESTED_DIRECTIONS):
            yield "sft", {"prompt": [source], "response": [target]}
        if not set(names) & {*columns.LABELS, *columns.CATEGORIES}:
            return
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
        if header.image and name == "classify":
            yield from ((name, {"label": [column]}) for column in names[:MAX_SUGGESTED_LABELS])
            continue
        for roles in registry.find(name).detector.suggest_roles(everything, header.sample):
            # What the job gives is kept, in the roles that this task has.
            yield name, roles | {role: own for role, own in header.given.items() if role in roles}


def _accepts(header: Header, task: str, roles: Roles) -> bool:
    """Whether the task would take these roles, and their cells are of the right kind."""
    names = columns.names_in(roles)
    if len(set(names)) < len(names):
        return False
    if task not in _readings(replace(_with(header, roles), task_is_given=True), task):
        return False
    for role, own in roles.items():
        for name in own:
            cells = header.sample.cells(name)
            if any(isinstance(cell, dict) for cell in cells) and role not in ("chosen", "rejected"):
                return False
            if role == "messages" and not _hold_turns(cells):
                return False
            is_nested = role in ("label", "history", "tools", "tokens", "tags", "spans") or (
                role in TURN_ROLES and _hold_turns(cells)
            )
            if not is_nested and not _are_texts(cells):
                return False
    return True


def _are_texts(cells: list[object]) -> bool:
    try:
        texts = [as_text(cell, "cell") for cell in cells]
    except BadRow:
        return False
    return any(map(str.strip, texts))


def _hold_turns(cells: list[object]) -> bool:
    try:
        return bool(messages_of(next(filter(None, cells), None), Leftovers()))
    except BadRow:
        return False


def _seems_headless(sample: Chunk, names: list[str]) -> bool:
    """Whether the names look like a first row of data: long, numbers, or repeated below."""
    if set(sample.columns) & columns.KNOWN_NAMES:
        return False
    for name in names:
        cells = {folded(cell) for cell in sample.cells(name)}
        if len(name) > 30 or name.isdecimal() or name in cells:
            return True
    return False
