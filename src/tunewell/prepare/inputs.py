"""Resolves all that a job reads: its sources and their columns, its task, and its models."""

from dataclasses import dataclass

from tunewell.console import say
from tunewell.data import columns
from tunewell.data.labels import label_cells
from tunewell.data.media.folder_sources import resolve_media_folders
from tunewell.data.rows import folded
from tunewell.data.sources.listing import other_splits, resolve_documents
from tunewell.data.sources.stream import Rows
from tunewell.errors import Refused
from tunewell.job import migrate
from tunewell.job.schema import Columns, Data, Job
from tunewell.models.heads.registry import of_model_class
from tunewell.models.loading.source import ModelSource, locate
from tunewell.prepare import default_model
from tunewell.prepare.first_rows import first_chunk
from tunewell.prepare.source_roles import saved_architecture
from tunewell.prepare.sources import OpenSource, open_held_out_sources, open_training_sources
from tunewell.tasks import registry
from tunewell.tasks.base import Task


@dataclass
class Inputs:
    """A job with its sources opened and its models located. No row has been tokenized yet."""

    job: Job
    sources: dict[str, list[OpenSource]]  # by split: train, and any of eval and test
    corpus: Rows | None
    model: ModelSource
    task_class: type[Task]
    teacher: ModelSource | None = None


def open_inputs(job: Job, on: str | None = None) -> Inputs:
    """Open a job's data sources, detect its task and columns, and locate its models.

    The result has a copy of the job, with its task, its columns, its model and that model's commit
    filled in. `on` names other hardware than the job's, for which a default model is chosen.
    """
    job = job.model_copy(deep=True)
    data = job.data
    resolve_documents(job)
    if job.eval.folds:  # They replace the holdout, and a data set's own validation split.
        data.holdout = 0
    _adopt_splits(data)
    resolve_media_folders(job, "response" if _task_generates(job) else "label")
    job.task = job.task or registry.implied_by(job)
    teacher = _locate_teacher(job)
    train = open_training_sources(job)
    task_class = registry.find(str(job.task))
    migrate.drop_other_tasks_keys(job)
    registry.require_own_keys(job, str(job.task))
    detector = task_class.detector
    labelled = [source for source in train if detector.fits(source.roles)]
    sources = {"train": train}
    for split in ("eval", "test"):
        if data.sources(split):
            sources[split] = open_held_out_sources(job, split, labelled)

    all_sources = [source for split in sources.values() for source in split]
    if detector.drops_scores_of_one:
        _drop_scores_of_one(all_sources, data)

    leading = _leading_source(labelled or train)
    data.columns = Columns.model_validate(leading.roles)
    for source in all_sources:
        have_answers = labelled and detector.fits(source.roles)
        if have_answers and not detector.can_mix(leading.roles, source.roles):
            raise Refused(
                f"{source.rows.title} and {leading.rows.title} can't be learned together, as only "
                f"one has a score or a positive. Leave one out, or correct {source.key}."
            )
        if source.key != "data.columns":
            source.rows.source.columns = Columns.model_validate(source.roles)

    corpus = Rows(data.corpus, "corpus", job.train.seed) if data.corpus else None
    task_class = registry.for_roles(task_class, leading.roles)
    if job.model:
        model = locate(job.model, job.revision)
    else:
        model = default_model.choose(job, task_class, train, on)
    job.revision = model.commit or job.revision
    return Inputs(job, sources, corpus, model, task_class, teacher)


def _leading_source(sources: list[OpenSource]) -> OpenSource:
    """Choose the source of a mixture whose roles the job records as `data.columns`.

    Conversations come before plain documents, since they decide how the model will be prompted.
    """
    for source in sources:
        if not {"text", "input_ids"} & set(source.roles):
            return source
    return sources[0]


def _task_generates(job: Job) -> bool:
    """Return whether the job names a built-in task that trains a language model."""
    task = registry.TASKS.get(job.task or "")
    return task is not None and task.head.is_generative


def _locate_teacher(job: Job) -> ModelSource | None:
    """Find the job's teacher, if it has one, and infer `job.task` from the teacher's head.

    The rows can't always tell the task, since they may have no labels.
    """
    if job.distill is None:
        return None
    try:
        teacher = locate(job.distill.teacher)
    except Refused as refusal:
        raise Refused(f"distill.teacher: {str(refusal).removeprefix('model: ')}") from None
    head = of_model_class(saved_architecture(teacher))
    if head and head.has_classes:
        job.task = job.task or registry.for_head(head)
    return teacher


def _drop_scores_of_one(sources: list[OpenSource], data: Data) -> None:
    """Read scored pairs as positive pairs if every score is 1, since no pair outranks another.

    A score column that the job names is kept, so a run resumes with the roles that it began with.
    """
    scored = [source for source in sources if "score" in source.roles]
    if any((source.rows.source.columns or data.columns).score for source in scored):
        return
    for source in scored:
        (name,) = source.roles["score"]
        for chunk in source.rows.chunks(columns.names_in(source.roles)):
            cells = [cell for row, cell in enumerate(chunk.cells(name)) if row not in chunk.faults]
            if not all(map(_is_one, cells)):
                return
    for source in scored:
        say(f"Every pair of {source.rows.title} has the score 1, so they are positive pairs.")
        source.needless = (folded(source.roles["score"][0]),)
        source.roles = {role: own for role, own in source.roles.items() if role != "score"}


def _is_one(cell: object) -> bool:
    """Return whether a cell holds the number 1, or a word for yes."""
    return label_cells.numbers_of([str(cell).strip()]) == [1] or bool(label_cells.flag_of(cell))


def _adopt_splits(data: Data) -> None:
    """Use a data set's own validation and test splits, where the job names no others."""
    if isinstance(data.train, list):
        return
    label = data.columns.roles().get("label", ["label"])[0]
    for split, source in other_splits(data.train).items():
        if getattr(data, split) is None and (split == "test" or data.holdout is None):
            cells = first_chunk(Rows(source, split), {}).cells(label)
            if all(cell == -1 for cell in cells):  # Benchmarks hide their answers this way.
                say(f"The data set's {source.split} split has no labels, so it is not used.")
            else:
                setattr(data, split, source)
