"""Resolves the parts of a job that depend on its model, before the job's task is built."""

from operator import attrgetter

from tunewell.data.columns import Roles
from tunewell.data.media import kinds
from tunewell.errors import Refused
from tunewell.job.schema import Job
from tunewell.job.unused_keys import useless
from tunewell.models import freezing, languages
from tunewell.models.spec import ModelSpec
from tunewell.tasks.base import Task


def configure(task_class: type[Task], job: Job, spec: ModelSpec, sources: list[Roles]) -> None:
    """Fill in the job's defaults that depend on the model, and add the job's tokens to the spec.

    `sources` has the column roles of each source that is to be read.
    """
    data = job.data
    limit = spec.length_limit
    _configure_media(task_class, job, spec, sources)
    freezing.mark(spec.meta_model, spec.head, job.train.freeze)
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
    if spec.tokenizer is not None:
        spec.add_tokens(data.added_tokens or [])
    if spec.head.is_generative:
        languages.set_languages(spec, data)
    task_class.configure(job, spec, {role: names for r in sources for role, names in r.items()})


def _configure_media(
    task_class: type[Task], job: Job, spec: ModelSpec, sources: list[Roles]
) -> None:
    """Refuse rows and job keys whose media the model doesn't take, and set up its processor."""
    name = spec.source.name
    needed = spec.head.media
    if needed and task_class.head.media is None:
        raise Refused(
            f"model: {name} reads {needed.plural}, and no column of them was found. Name it in "
            f"data.columns.{needed.role}, or choose a model for texts."
        )
    for kind in kinds.KINDS:
        if spec.media and spec.media.kind is kind:
            spec.media.configure(job)
            continue
        if any(kind.role in roles for roles in sources):
            raise Refused(
                f"model: {name} can't see the {kind.plural} of these rows. {kind.model_advice}."
            )
        for key in kind.job_keys:
            if attrgetter(key)(job) is not None:
                raise useless(key, f"{name} takes no {kind.plural}")
