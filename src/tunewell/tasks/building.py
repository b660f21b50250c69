"""A job's task, built on its model."""

from tunewell.data.columns import Roles
from tunewell.errors import Refused
from tunewell.job import defaults
from tunewell.job.schema import Job
from tunewell.models.source import locate
from tunewell.models.spec import ModelSpec
from tunewell.tasks import TASKS
from tunewell.tasks.base import Task


def without_data(job: Job) -> tuple[ModelSpec, Task]:
    """A saved job's model and task, with its template and its added tokens."""
    spec = ModelSpec(locate(job.model, job.revision), job.task, job.trust_remote_code)
    return spec, task_for(spec, job, job.data.columns.roles())


def task_for(spec: ModelSpec, job: Job, roles: Roles) -> Task:
    """Also fills in `data.max_length`."""
    data, limit = job.data, spec.length_limit
    if data.max_length and limit and data.max_length > limit:
        raise Refused(
            f"data.max_length is {data.max_length:,}, but {spec.source.name} takes at most "
            f"{limit:,} tokens. Set it to {limit} or less."
        )
    if spec.task == "embed" and (own := spec.sentences.max_length):
        data.max_length = data.max_length or min(own, limit or own)
    data.max_length = data.max_length or defaults.max_length(spec.task, limit)
    spec.add_tokens(data.added_tokens or [])
    return TASKS[spec.task](spec, job, roles)
