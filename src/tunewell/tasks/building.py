"""A job's task, built on its model."""

from tunewell.data.columns import Roles
from tunewell.errors import Refused
from tunewell.job import defaults
from tunewell.job.schema import Job
from tunewell.models.source import locate
from tunewell.models.spec import Blueprint
from tunewell.tasks import TASKS
from tunewell.tasks.base import Task


def without_data(job: Job) -> tuple[Blueprint, Task]:
    """A saved job's model and task, with its template and its added tokens."""
    blueprint = Blueprint(locate(job.model, job.revision), job.task, job.trust_remote_code)
    return blueprint, task_for(blueprint, job, job.data.columns.roles())


def task_for(blueprint: Blueprint, job: Job, roles: Roles) -> Task:
    """Also fills in `data.max_length`."""
    data, limit = job.data, blueprint.length_limit
    if data.max_length and limit and data.max_length > limit:
        raise Refused(
            f"data.max_length is {data.max_length:,}, but {blueprint.source.name} takes at most "
            f"{limit:,} tokens. Set it to {limit} or less."
        )
    if blueprint.task == "embed" and (own := blueprint.sentences.max_length):
        data.max_length = data.max_length or min(own, limit or own)
    data.max_length = data.max_length or defaults.max_length(blueprint.task, limit)
    blueprint.add_tokens(data.added_tokens or [])
    return TASKS[blueprint.task](blueprint, job, roles)
