"""Opens a job's sources, settles their columns and its task, and finds its model."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from tunewell.console import say, warn
from tunewell.data import columns, languages
from tunewell.data.checks import unread
from tunewell.data.columns import Header, Roles
from tunewell.data.labels import label_cells
from tunewell.data.media.folder_sources import resolve_media_folders
from tunewell.data.media.images import references
from tunewell.data.rows import Chunk, folded
from tunewell.data.sources.listing import other_splits, resolve_documents
from tunewell.data.sources.stream import Rows
from tunewell.errors import Refused
from tunewell.files import read_json
from tunewell.job import code
from tunewell.job.schema import Columns, Data, Job, Source
from tunewell.models.heads import CLASSIFIER, EMBEDDER, IMAGE_CLASSIFIER, LANGUAGE_MODEL, TAGGER
from tunewell.models.loading.source import ModelSource, locate
from tunewell.tasks import registry
from tunewell.tasks.base import Task
from tunewell.tasks.detect.guessing import Guess, recognise
from tunewell.tasks.detect.unread_texts import require_texts_read


@dataclass
class OpenSource:
    rows: Rows
    roles: Roles
    key: str = "data.columns"  # the job key that sets its roles
    needless: tuple[str, ...] = ()  # folded names of unread columns that deserve no warning


@dataclass
class Inputs:
    job: Job
    sources: dict[str, list[OpenSource]]  # by split: train, and any of eval and test
    corpus: Rows | None
    model: ModelSource
    task_class: type[Task]
    teacher: ModelSource | None = None


def open_inputs(job: Job) -> Inputs:
    """Returns a copy of the job with its task, its columns and its model's commit filled in."""
    job = job.model_copy(deep=True)
    data = job.data
    resolve_documents(job)
    _adopt_splits(data)
    resolve_media_folders(job, "response" if _task_generates(job) else "label")
    job.task = job.task or registry.implied_by(job)
    teacher = _locate_teacher(job)
    train = _open_training_sources(job)
    task_class = registry.find(str(job.task))
    registry.require_own_keys(job, str(job.task))
    labelled = [source for source in train if task_class.detector.fits(source.roles)]
    sources = {"train": train}
    for split in ("eval", "test"):
        if data.sources(split):
            sources[split] = _open_other_sources(job, split, labelled)

    if task_class.head is EMBEDDER and job.task in registry.TASKS:  # A user's loss may need scores.
        _drop_scores_of_one([source for split in sources.values() for source in split], data)

    # A template, if any source needs one, decides how the trained model is asked.
    candidates = labelled or train
    leading = next(
        (s for s in candidates if not {"text", "input_ids"} & set(s.roles)), candidates[0]
    )
    data.columns = Columns.model_validate(leading.roles)
    for source in (source for split in sources.values() for source in split):
        have_answers = labelled and task_class.detector.fits(source.roles)
        if have_answers and not task_class.detector.can_mix(leading.roles, source.roles):
            raise Refused(
                f"{source.rows.title} and {leading.rows.title} can't be learned together, as only "
                f"one has a score or a positive. Leave one out, or correct {source.key}."
            )
        if source.key != "data.columns":
            source.rows.source.columns = Columns.model_validate(source.roles)

    corpus = Rows(data.corpus, "corpus", job.train.seed) if data.corpus else None
    model = locate(job.model, job.revision)
    job.revision = model.commit or job.revision
    return Inputs(
        job, sources, corpus, model, registry.for_roles(task_class, leading.roles), teacher
    )


def _task_generates(job: Job) -> bool:
    """Whether the job names a built-in task of language models."""
    task = registry.TASKS.get(job.task or "")
    return task is not None and task.head.is_generative


def _locate_teacher(job: Job) -> ModelSource | None:
    """Rows without labels don't tell the task, so a classifier's or a tagger's head does."""
    if job.distill is None:
        return None
    try:
        teacher = locate(job.distill.teacher)
    except Refused as refusal:
        raise Refused(f"distill.teacher: {str(refusal).removeprefix('model: ')}") from None
    for head in (CLASSIFIER, TAGGER, IMAGE_CLASSIFIER):
        if _architecture(teacher).endswith(head.class_endings):
            job.task = job.task or registry.for_head(head)
    return teacher


def _architecture(model: ModelSource) -> str:
    """Returns the name of the class that a model was saved as, or "" if its config has none."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return str(read_json(model.folder_with("config.json") / "config.json")["architectures"][0])
    return ""


def _is_encoder(job: Job) -> bool:
    """Whether the job's model was saved without a head that writes text."""
    try:
        architecture = _architecture(locate(job.model, job.revision))
    except Refused:  # which is said after any fault in the columns
        return False
    writers = (*LANGUAGE_MODEL.class_endings, "MarianMTModel")
    return bool(architecture) and not architecture.endswith(writers)


def _drop_scores_of_one(sources: list[OpenSource], data: Data) -> None:
    """Reads scored pairs as positive pairs if every score is 1, since no pair outranks another.

    A score column that the job names is kept, so a run resumes with the roles that it began with.
    """
    scored = [source for source in sources if "score" in source.roles]
    if any((source.rows.source.columns or data.columns).score for source in scored):
        return
    for source in scored:
        (name,) = source.roles["score"]
        for chunk in source.rows.chunks(columns.names_in(source.roles)):
            cells = [c for row, c in enumerate(chunk.cells(name)) if row not in chunk.faults]
            if not all(map(_is_one, cells)):
                return
    for source in scored:
        say(f"Every pair of {source.rows.title} has the score 1, so they are positive pairs.")
        source.needless = (folded(source.roles["score"][0]),)
        source.roles = {role: own for role, own in source.roles.items() if role != "score"}


def _is_one(cell: object) -> bool:
    return label_cells.numbers_of([str(cell).strip()]) == [1] or bool(label_cells.flag_of(cell))


def _open_training_sources(job: Job) -> list[OpenSource]:
    """Also settles `job.task`."""
    train = job.data.train
    try:
        opened = _recognise_each(job)
    except Refused:
        # Files of different shapes in one list are a mixture.
        if isinstance(train, list) or len(train.path) == 1:
            raise
        if train.limit or train.columns or (job.data.columns.roles() and not job.distill):
            raise
        job.data.train = [train.model_copy(update={"path": [path]}) for path in train.path]
        opened = _recognise_each(job)

    (first, first_guess), *others = opened
    for source, guess in others:
        if guess.task != first_guess.task:
            raise Refused(
                f"{first.rows.title} has the columns of {first_guess.task}, and "
                f"{source.rows.title} those of {guess.task}. Leave one out, or set task."
            )
    for number, (source, guess) in enumerate(opened):
        given = (source.rows.source.columns or job.data.columns).roles()
        _say_guessed(guess.task if job.task is None and not number else None, source, given)
        report_notes(source.rows)
    job.task = first_guess.task
    return [source for source, _ in opened]


def _recognise_each(job: Job) -> list[tuple[OpenSource, Guess]]:
    opened = []
    for source, key in _with_keys(job.data, "train"):
        rows = Rows(source, "train", job.train.seed)
        try:
            guess = _recognise(job, rows, job.task, key)
        except Refused:
            roles = _roles_without_labels(job, rows) if job.distill and job.task else None
            if not roles:
                raise
            guess = Guess(str(job.task), roles)
        group_by = {"data.group_by": [job.data.group_by]} if job.data.group_by else {}
        require_columns(rows, guess.roles | group_by)
        opened.append((OpenSource(rows, guess.roles, key), guess))
    return opened


def _roles_without_labels(job: Job, rows: Rows) -> Roles | None:
    """None if another column may be the label, and the job doesn't say that it isn't."""
    data = job.data
    given = (rows.source.columns or data.columns).roles()
    inputs = columns.without_answers(given)
    sample = first_chunk(rows, inputs)
    header = Header.of(sample, inputs, [*(data.ignore_columns or ()), data.group_by or ""], True)
    image = inputs.get("image") if inputs else references.find_columns(sample, header.free)
    roles = (
        {"image": image} if image else registry.find(str(job.task)).detector.guess_inputs(header)
    )
    # A later file, or a later row of JSON, may have a column that the first rows lack.
    later = set(rows.column_names(columns.names_in(inputs))) - set(sample.columns)
    others = {*header.free, *later} - set(map(folded, columns.names_in(roles)))
    if not roles or (others and (not given or inputs != given)):
        return None
    rows.notes[f"{rows.title} has no labels, so its rows learn from the teacher alone."] = False
    return roles


def _with_keys(data: Data, split: str) -> list[tuple[Source, str]]:
    """Returns a split's sources, each with the key that sets its columns."""
    value = getattr(data, split)
    if isinstance(value, list):
        return [(source, f"data.{split}.{n}.columns") for n, source in enumerate(value, 1)]
    is_apart = value.columns or (split != "train" and isinstance(data.train, list))
    return [(value, f"data.{split}.columns" if is_apart else "data.columns")]


def _recognise(job: Job, rows: Rows, task: str | None, key: str) -> Guess:
    data = job.data
    given = (rows.source.columns or data.columns).roles()
    ignored = data.ignore_columns or []
    sample = first_chunk(rows, given)
    missing = columns.missing_optional(sample, given)
    for name in sorted(rows.present_among(missing, columns.names_in(given)) if missing else ()):
        sample.columns[name] = [None] * len(sample)
    taken = [*ignored, data.group_by or ""]
    if job.version == 1:
        return recognise(sample, task, given, taken, key)
    direction = languages.direction(sample, data.source_language, data.target_language)
    if (
        len(direction) == 2
        and not given
        and (task is None or registry.find(task).detector.fits(direction))
    ):
        given = direction
    guess = _recognise_with_images(job, rows, sample, task, given, taken, key)
    guess = guess or recognise(sample, task, given, taken, key, None, partial(_is_encoder, job))
    unread.refuse_media(sample, guess.roles, ignored)
    require_texts_read(sample, guess, given, taken, ignored, key)
    return guess


def _recognise_with_images(
    job: Job, rows: Rows, sample: Chunk, task: str | None, given: Roles, taken: list[str], key: str
) -> Guess | None:
    """None if the rows are read as text: by a model for texts, or as a classifier's texts."""
    free = Header.of(sample, given, taken, False).free
    image = references.find_columns(sample, free)
    has_turns = {*free, *given} & {*columns.MESSAGES, *columns.RESPONSES}
    if "image" in given or not (image or has_turns):
        return None
    try:
        model = locate(job.model, job.revision)
    except Refused:  # which is said after any fault in the columns
        if image:
            raise
        return None
    job.revision = model.commit or job.revision  # so that the Hub is asked only once
    if not image and model.processor_folder:  # the first rows may have none
        usual = set(references.USUAL_COLUMNS) - {*sample.columns, *map(folded, taken)}
        image = sorted(rows.present_among(usual, columns.names_in(given)))[:1]
    if not image:
        return None
    if not model.has_tokenizer:
        return recognise(sample, task, given, taken, key, image)
    as_text = None
    with suppress(Refused):
        as_text = recognise(sample, task, given, [*taken, *image], key)
    may_be_captions = task and model.processor_folder and not given
    if as_text and not (may_be_captions and set(as_text.roles) == {"text"}):
        wider = as_text.roles | {"image": image}
        is_seen = model.processor_folder and registry.find(as_text.task).detector.fits(wider)
        return Guess(as_text.task, wider) if is_seen else None
    return recognise(sample, task, given, taken, key, image)


def _open_other_sources(job: Job, split: str, train: list[OpenSource]) -> list[OpenSource]:
    """They have the columns of a training source, unless the job says otherwise or mixes."""
    opened = []
    for source, key in _with_keys(job.data, split):
        rows = Rows(source, split, job.train.seed)
        if not train and key == "data.columns":  # no training row has a label
            key = f"data.{split}.columns"
        if key == "data.columns":
            roles = train[0].roles
        else:
            like = None if source.columns else _first_that_fits(rows, train)
            roles = like or _recognise(job, rows, job.task, key).roles
        require_columns(rows, roles)
        report_notes(rows)
        opened.append(OpenSource(rows, roles, key))
    return opened


def _first_that_fits(rows: Rows, train: list[OpenSource]) -> Roles | None:
    """Returns the roles of the first source whose columns these rows have too."""
    for source in train:
        with suppress(Refused):
            columns.require(first_chunk(rows, source.roles), source.roles)
            return source.roles
    return None


def _say_guessed(task: str | None, source: OpenSource, given: Roles) -> None:
    words = [f"task={code.name_of(task)}"] if task else []
    guessed = {role: names for role, names in source.roles.items() if role not in given}
    if guessed:
        words.append(f"{source.key}={columns.format_roles(guessed)}")
    if words:
        say(f"Guessed {' '.join(words)}")


def _adopt_splits(data: Data) -> None:
    """Uses a data set's own validation and test splits, where the job names no others."""
    if isinstance(data.train, list):
        return
    label = data.columns.roles().get("label", ["label"])[0]
    for split, source in other_splits(data.train).items():
        if getattr(data, split) is None and (split == "test" or data.holdout is None):
            cells = first_chunk(Rows(source, split), {}).cells(label)
            if all(cell == -1 for cell in cells):  # as in benchmarks that keep their answers secret
                say(f"The data set's {source.split} split has no labels, so it is not used.")
            else:
                setattr(data, split, source)


def first_chunk(rows: Rows, given: Roles) -> Chunk:
    """The first rows, with every column. Numbered columns tell the reader to expect no header."""
    rows.roles = given
    return next(rows.first_chunks(columns.names_in(given)))


def require_columns(rows: Rows, roles: Roles) -> None:
    """Checks the start of every file, so that a fault in the last doesn't wait for the others."""
    rows.roles = roles
    for chunk in rows.first_chunks(columns.names_in(roles)):
        columns.require(chunk, roles, optional=columns.optional_among(roles))


def report_notes(rows: Rows) -> None:
    """Says what the readers have decided."""
    for note, is_doubtful in rows.notes.items():
        report = warn if is_doubtful else say
        report(note)
