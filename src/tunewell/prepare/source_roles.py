"""Guesses the task and the column roles of one source, given what the job and its model allow."""

from contextlib import suppress
from functools import partial

from tunewell.data import columns, languages
from tunewell.data.checks import unread
from tunewell.data.columns import Header, Roles
from tunewell.data.media import kinds
from tunewell.data.rows import Chunk, folded
from tunewell.data.sources.stream import Rows
from tunewell.errors import Refused
from tunewell.files import read_json
from tunewell.job.schema import Job
from tunewell.models.heads.registry import of_model_class
from tunewell.models.loading.source import ModelSource, locate
from tunewell.prepare.first_rows import first_chunk
from tunewell.prepare.slice_columns import guess_around
from tunewell.tasks import registry
from tunewell.tasks.detect.guessing import Guess, recognise
from tunewell.tasks.detect.unread_texts import require_texts_read


def guess_source(job: Job, rows: Rows, task: str | None, key: str) -> Guess:
    """Guess the task and the roles of one source, or refuse it if they are unclear.

    `task` is the task's name if that is known, and `key` is the job key that sets the roles.
    """
    data = job.data
    given = (rows.source.columns or data.columns).roles()
    ignored = data.ignore_columns or []
    sample = first_chunk(rows, given)

    # An optional column counts even if only later rows have it.
    missing = columns.missing_optional(sample, given)
    if missing:
        for name in sorted(rows.present_among(missing, columns.names_in(given))):
            sample.columns[name] = [None] * len(sample)

    taken = [*ignored, data.group_by or ""]
    direction = languages.direction(sample, data.source_language, data.target_language)
    is_translation = len(direction) == 2 and not given
    if is_translation and (task is None or registry.find(task).detector.fits(direction)):
        given = direction

    def guess_without(more: list[str]) -> Guess:
        unused = [*taken, *more]
        return _guess_with_media(job, rows, sample, task, given, unused, key) or recognise(
            sample, task, given, unused, key, is_encoder=partial(_is_encoder, job)
        )

    slices = job.eval.slices or []
    guess = guess_around(slices, given, guess_without)
    unread.refuse_media(sample, guess.roles, ignored)
    require_texts_read(sample, guess, given, [*taken, *slices], ignored, key)
    return guess


def _guess_with_media(
    job: Job, rows: Rows, sample: Chunk, task: str | None, given: Roles, taken: list[str], key: str
) -> Guess | None:
    """Guess the task and the roles of a source whose media, such as images, the model can read.

    Return None if the job names the column of media, if there is none, or if the rows are to be
    read as text alone.
    """
    free = Header.of(sample, given, taken, False).free
    media = kinds.find_columns(sample, free)
    has_turns = {*free, *given} & {*columns.MESSAGES, *columns.RESPONSES}
    if kinds.of_roles(given) or not (media or has_turns):
        return None
    reads_text = reads_media = True  # A default model is chosen to suit the columns.
    if job.model:
        try:
            model = locate(job.model, job.revision)
        except Refused:  # A fault in the columns is reported first, and the model's afterwards.
            if media:
                raise
            return None
        job.revision = model.commit or job.revision  # The Hub is then asked only once.
        reads_text = model.has_tokenizer
        reads_media = model.processor_folder is not None
    if not media and reads_media:
        media = _media_in_later_rows(rows, given, {*sample.columns, *map(folded, taken)})
    if not media:
        return None
    if not reads_text:
        return recognise(sample, task, given, taken, key, media)

    # The model reads text, so see what the other columns are by themselves.
    as_text = None
    with suppress(Refused):
        as_text = recognise(sample, task, given, [*taken, *columns.names_in(media)], key)
    may_be_captions = (task or not job.model) and reads_media and not given
    if as_text is None or (may_be_captions and set(as_text.roles) == {"text"}):
        return recognise(sample, task, given, taken, key, media)
    with_media = as_text.roles | media
    if reads_media and registry.find(as_text.task).detector.fits(with_media):
        return Guess(as_text.task, with_media)
    has_texts = given or set(as_text.roles.get("text", ())) & set(columns.TEXTS)
    if not job.model and not has_texts:  # The other columns only describe the media.
        return recognise(sample, task, given, taken, key, media)
    return None


def _media_in_later_rows(rows: Rows, given: Roles, seen: set[str]) -> Roles:
    """Find a column of media, by its usual name, that is not among those `seen` at the start."""
    for kind in kinds.KINDS:
        present = rows.present_among(set(kind.usual_columns) - seen, columns.names_in(given))
        if present:
            return {kind.role: [min(present)]}
    return {}


def roles_without_labels(job: Job, rows: Rows) -> Roles | None:
    """Return the input roles of a source that has no labels, and is only used for distillation.

    Return None if some other column may be the label, unless the job has named the inputs.
    """
    data = job.data
    given = (rows.source.columns or data.columns).roles()
    inputs = columns.without_answers(given)
    sample = first_chunk(rows, inputs)
    taken = [*(data.ignore_columns or ()), data.group_by or ""]
    taken += [name for name in job.eval.slices or () if folded(name) not in columns.LABELS]
    header = Header.of(sample, inputs, taken, True)
    media = columns.only_media(inputs) if inputs else kinds.find_columns(sample, header.free)
    roles = media or registry.find(str(job.task)).detector.guess_inputs(header)
    # A later file, or a later row of JSON, may have a column that the first rows lack.
    later = set(rows.column_names(columns.names_in(inputs))) - set(sample.columns)
    others = {*header.free, *later} - set(map(folded, columns.names_in(roles)))
    if not roles or (others and (not given or inputs != given)):
        return None
    rows.notes[f"{rows.title} has no labels, so its rows learn from the teacher alone."] = False
    return roles


def saved_architecture(model: ModelSource) -> str:
    """Return the name of the class that a model was saved as, or "" if its config has none."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return str(read_json(model.folder_with("config.json") / "config.json")["architectures"][0])
    return ""


def _is_encoder(job: Job) -> bool | None:
    """Return whether the job's model has no head that generates text, or None without a model."""
    if not job.model:
        return None
    try:
        model = locate(job.model, job.revision)
    except Refused:  # A fault in the columns is reported first, and the model's afterwards.
        return False
    architecture = saved_architecture(model)
    if not architecture:  # Older configs, such as those of Google's small BERTs, name no class.
        return _is_of_an_encoders_type(model)
    head = of_model_class(architecture)
    return not (head and head.is_generative)


def _is_of_an_encoders_type(model: ModelSource) -> bool:
    """Return whether a model's config describes a masked language model without a decoder."""
    from transformers.models.auto import modeling_auto

    with suppress(OSError, ValueError, LookupError, TypeError):
        config = read_json(model.folder_with("config.json") / "config.json")
        model_type = config["model_type"]
        return (
            model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
            and model_type not in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
            and not config.get("is_decoder")
        )
    return False
