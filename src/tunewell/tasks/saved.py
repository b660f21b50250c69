"""Rebuilds the task of a run from its stored job."""

from tunewell.job.schema import Job
from tunewell.models.loading.source import locate
from tunewell.models.spec import ModelSpec
from tunewell.tasks import registry
from tunewell.tasks.base import Task
from tunewell.tasks.building import configure


def build_saved(job: Job) -> Task:
    """Build a stored job's task, with its template and its added tokens, without any data."""
    assert job.task is not None
    roles = job.data.columns.roles()
    task_class = registry.for_roles(registry.find(job.task), roles)
    spec = ModelSpec(locate(job.model, job.revision), task_class.head, job.trust_remote_code)
    own_roles = [source.columns.roles() for source in job.data.all_sources() if source.columns]
    configure(task_class, job, spec, [roles, *own_roles])
    return task_class(spec, job, roles)
