"""Opens the sources of a job's splits, each with the roles of its columns."""

from contextlib import suppress
from dataclasses import dataclass

from tunewell.console import say
from tunewell.data import columns
from tunewell.data.columns import Roles
from tunewell.data.sources.stream import Rows
from tunewell.errors import Refused
from tunewell.job import code
from tunewell.job.schema import Data, Job, Source
from tunewell.prepare.first_rows import first_chunk, report_notes, require_columns
from tunewell.prepare.source_roles import guess_source, roles_without_labels
from tunewell.tasks import registry
from tunewell.tasks.detect.guessing import Guess


@dataclass
class OpenSource:
    """The rows of one source, with the columns that are read from it."""

    rows: Rows
    roles: Roles
    key: str = "data.columns"  # the job key that sets its roles
    needless: tuple[str, ...] = ()  # folded names of unread columns that deserve no warning


def open_training_sources(job: Job) -> list[OpenSource]:
    """Open the training sources and guess their roles. Set `job.task` if the job names none."""
    train = job.data.train
    try:
        opened = _guess_each(job)
    except Refused:
        # If one source lists files of different shapes, each becomes a source of a mixture.
        if isinstance(train, list) or len(train.path) == 1:
            raise
        if train.limit or train.columns or (job.data.columns.roles() and not job.distill):
            raise
        job.data.train = [train.model_copy(update={"path": [path]}) for path in train.path]
        opened = _guess_each(job)

    (first, first_guess), *others = opened
    for source, guess in others:
        if guess.task != first_guess.task:
            raise Refused(
                f"{first.rows.title} has the columns of {first_guess.task}, and "
                f"{source.rows.title} those of {guess.task}. Leave one out, or set task."
            )
    for number, (source, guess) in enumerate(opened):
        given = (source.rows.source.columns or job.data.columns).roles()
        announces_task = job.task is None and number == 0
        _say_guessed(guess.task if announces_task else None, source, given)
        report_notes(source.rows)
    job.task = first_guess.task
    return [source for source, _ in opened]


def _guess_each(job: Job) -> list[tuple[OpenSource, Guess]]:
    """Open each training source, and guess its task and its roles by itself."""
    opened = []
    for source, key in _with_keys(job.data, "train"):
        rows = Rows(source, "train", job.train.seed)
        try:
            guess = guess_source(job, rows, job.task, key)
        except Refused:
            roles = roles_without_labels(job, rows) if job.distill and job.task else None
            if not roles:
                raise
            guess = Guess(str(job.task), roles)
        group_by = {"data.group_by": [job.data.group_by]} if job.data.group_by else {}
        optional = registry.find(guess.task).detector.optional_roles(guess.roles)
        require_columns(rows, guess.roles | group_by, optional)
        opened.append((OpenSource(rows, guess.roles, key), guess))
    return opened


def open_held_out_sources(job: Job, split: str, train: list[OpenSource]) -> list[OpenSource]:
    """Open the sources of the split `eval` or `test`.

    They are read with the roles of one of the labelled `train` sources. Their roles are guessed
    only if they have their own `columns`, or if they fit none of the sources of a mixture.
    """
    detector = registry.find(str(job.task)).detector
    opened = []
    for source, key in _with_keys(job.data, split):
        rows = Rows(source, split, job.train.seed)
        if not train and key == "data.columns":  # No training row has a label.
            key = f"data.{split}.columns"
        if key == "data.columns":
            roles = train[0].roles
        else:
            like = None if source.columns else _first_that_fits(rows, train)
            roles = like or guess_source(job, rows, job.task, key).roles
        require_columns(rows, roles, detector.optional_roles(roles))
        report_notes(rows)
        opened.append(OpenSource(rows, roles, key))
    return opened


def _first_that_fits(rows: Rows, train: list[OpenSource]) -> Roles | None:
    """Return the roles of the first training source whose columns these rows have too."""
    for source in train:
        with suppress(Refused):
            columns.require(first_chunk(rows, source.roles), source.roles)
            return source.roles
    return None


def _say_guessed(task: str | None, source: OpenSource, given: Roles) -> None:
    """Print the guessed task and roles, as the overrides that would set them."""
    words = [f"task={code.name_of(task)}"] if task else []
    guessed = {role: names for role, names in source.roles.items() if role not in given}
    if guessed:
        words.append(f"{source.key}={columns.format_roles(guessed)}")
    if words:
        say(f"Guessed {' '.join(words)}")


def _with_keys(data: Data, split: str) -> list[tuple[Source, str]]:
    """Return a split's sources, each with the job key that sets its columns."""
    value = getattr(data, split)
    if isinstance(value, list):
        return [(source, f"data.{split}.{n}.columns") for n, source in enumerate(value, 1)]
    is_apart = value.columns or (split != "train" and isinstance(data.train, list))
    return [(value, f"data.{split}.columns" if is_apart else "data.columns")]
