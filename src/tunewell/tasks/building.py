"""A job's task, built on its model."""

from tunewell.data.cache import Cache
from tunewell.data.columns import Roles
from tunewell.data.media.images import ranges
from tunewell.errors import Refused
from tunewell.files import read_json
from tunewell.job.schema import Job
from tunewell.job.unused_keys import useless
from tunewell.models import languages
from tunewell.models.loading.source import locate
from tunewell.models.spec import ImageSettings, ModelSpec
from tunewell.tasks import registry
from tunewell.tasks.base import Task

MAX_IMAGE_SIZE = 1024  # for a language model, whose tokens may grow with it


def build_saved(job: Job) -> Task:
    """Builds a saved job's task, with its template and its added tokens. Reads no data."""
    assert job.task is not None
    roles = job.data.columns.roles()
    task_class = registry.for_roles(registry.find(job.task), roles)
    spec = ModelSpec(locate(job.model, job.revision), task_class.head, job.trust_remote_code)
    own_roles = [source.columns.roles() for source in job.data.all_sources() if source.columns]
    configure(task_class, job, spec, [roles, *own_roles])
    return task_class(spec, job, roles)


def configure(task_class: type[Task], job: Job, spec: ModelSpec, sources: list[Roles]) -> None:
    """Fills in the job's defaults that depend on the model, and adds its tokens to the spec.

    `sources` has the roles of each source that is to be read.
    """
    data, limit = job.data, spec.length_limit
    _configure_images(task_class, job, spec, sources)
    if data.max_length is None:
        default = task_class.default_max_length(spec)
        data.max_length = min(default, limit or default)
    elif limit and data.max_length > limit:
        raise Refused(
            f"data.max_length is {data.max_length:,}, but {spec.source.name} takes at most "
            f"{limit:,} tokens. Set it to {limit} or less."
        )
    can_split = any(map(task_class.detector.can_split, sources))
    if data.on_too_long is None:
        data.on_too_long = "split" if can_split else "truncate"
    elif data.on_too_long == "split" and not can_split:
        raise Refused(
            "data.on_too_long=split divides plain documents for a language model, and these rows "
            "are of another kind. Set it to truncate, skip or refuse."
        )
    if spec.head.reads_text:
        spec.add_tokens(data.added_tokens or [])
    if spec.head.is_generative:
        languages.set_languages(spec, data)
    task_class.configure(job, spec, {role: names for r in sources for role, names in r.items()})


def _configure_images(
    task_class: type[Task], job: Job, spec: ModelSpec, sources: list[Roles]
) -> None:
    data, name = job.data, spec.source.name
    if task_class.head.reads_text and not spec.head.reads_text:
        raise Refused(
            f"model: {name} reads images, and no column of them was found. Name it in "
            "data.columns.image, or choose a model for texts."
        )
    if any("image" in roles for roles in sources) and not spec.takes_images:
        raise Refused(
            f"model: {name} can't see the images of these rows. Choose a vision-language model "
            "that has its processor's files, such as HuggingFaceTB/SmolVLM-256M-Instruct."
        )
    keys = {
        "data.max_image_size": data.max_image_size,
        "data.image_args": data.image_args,
        "data.pixel_ranges": data.pixel_ranges,
        "data.augment": data.augment,
        "train.vision": job.train.vision,
    }
    given = [key for key, value in keys.items() if value is not None]
    if given and not spec.takes_images:
        raise useless(given[0], f"{name} takes no images")
    if spec.takes_images:
        spec.use_image_settings(image_settings(job, spec))


def image_settings(job: Job, spec: ModelSpec) -> ImageSettings:
    is_classifier = not spec.head.reads_text
    return ImageSettings(
        longest=job.data.max_image_size or (None if is_classifier else MAX_IMAGE_SIZE),
        arguments=job.data.image_args or {},
        augments=is_classifier and job.data.augment is not False,
        trains_vision=bool(job.train.vision),
        pixel_ranges=_saved_pixel_ranges(spec) | (job.data.pixel_ranges or {}),
    )


def resolve_pixel_ranges(job: Job, spec: ModelSpec, train: Cache) -> None:
    """Records in the job how its images of more than 8 bits are scaled, if it has any."""
    if not train.has_media:
        return
    from tunewell.data.media.images import training_ranges  # which needs Pillow

    found = training_ranges.find(train, job.data.pixel_ranges or {}, _saved_pixel_ranges(spec))
    job.data.pixel_ranges = found or None
    spec.use_image_settings(image_settings(job, spec))


def _saved_pixel_ranges(spec: ModelSpec) -> dict[str, list[float]]:
    file = spec.source.folder_with(ranges.FILE) / ranges.FILE
    with spec.refusing("read"):
        return dict(read_json(file)) if file.is_file() else {}
