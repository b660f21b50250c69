"""Which task a file's columns are for. Each task guesses its own roles; this settles ties."""

from dataclasses import dataclass

from tunewell import tasks
from tunewell.data import columns
from tunewell.data.columns import Header, Roles
from tunewell.data.rows import Chunk, folded
from tunewell.errors import Refused, listed
from tunewell.job import code

# Any other task is guessed only where none of these fits, so that no new task puts a file in doubt.
PREFERRED = ("classify", "sft", "embed", "dpo")


@dataclass
class Guess:
    task: str
    roles: Roles


def recognise(sample: Chunk, task: str | None, given: Roles, group_by: str | None = None) -> Guess:
    """Completes the task and the roles that the job gives. Refuses where two readings remain."""
    columns.require(sample, given)
    for role in columns.SINGLE_COLUMN_ROLES:
        if len(given.get(role, ())) > 1:
            raise Refused(
                f"data.columns.{role} takes one column. Keep one of {listed(given[role])}."
            )
    header = Header.of(sample, given, group_by, task_is_given=task is not None)
    readings = {}
    for name in [task] if task else tasks.TASKS:
        candidate = tasks.find(name)
        roles = candidate.guess_roles(header)
        if candidate.fits(roles):
            readings[name] = roles
    preferred = {name: roles for name, roles in readings.items() if name in PREFERRED}
    chosen = _likeliest(preferred or readings, given)
    if chosen is None:
        raise _doubt(header, task, readings)
    return Guess(chosen, readings[chosen])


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


def _doubt(header: Header, task: str | None, readings: dict[str, Roles]) -> Refused:
    """Offers the likeliest `data.columns` line for each task that may be meant."""
    sample, given = header.sample, header.given
    names = header.free or list(sample.columns)
    is_headless = _seems_headless(sample, names)
    numbers = {name: str(number) for number, name in enumerate(sample.columns, 1)}
    lines = []
    for name, suggestion in _suggestions(sample, names, task, readings).items():
        roles = {}
        for role, column in suggestion.items():
            spelling = numbers.get(column, column) if is_headless else column
            roles[role] = given.get(role, [spelling])
        lines.append(f"  for {code.name_of(name)}: 'data.columns={columns.format_roles(roles)}'")
    if task is None and "text" in names:
        lines.append("  for a language model on the text alone: task=sft")
    seen = "seems to have no header" if is_headless else f"has the columns {listed(sample.columns)}"
    cause = "their roles are in doubt"
    if given:
        cause = f"data.columns={columns.format_roles(given)} fits no task"
    return Refused(f"{sample.file} {seen}, and {cause}. Add a line such as:\n" + "\n".join(lines))


def _suggestions(
    sample: Chunk, names: list[str], task: str | None, readings: dict[str, Roles]
) -> dict[str, dict[str, str]]:
    if task:
        meant = [task]
    elif "chosen" in names:
        meant = ["dpo"]
    elif "embed" in readings:
        return {
            name: {role: role_columns[0] for role, role_columns in roles.items()}
            for name, roles in readings.items()
        }
    else:
        meant = ["classify", "sft"]
    return {name: tasks.find(name).suggest_roles(names, sample) for name in meant}


def _seems_headless(sample: Chunk, names: list[str]) -> bool:
    """Whether the names look like a first row of data: long, numbers, or repeated below."""
    if set(sample.columns) & columns.KNOWN_NAMES:
        return False
    for name in names:
        cells = {folded(cell) for cell in sample.cells(name)}
        if len(name) > 30 or name.isdecimal() or name in cells:
            return True
    return False
