"""A task turns rows into examples, and a batch into a summed loss. It knows nothing of workers."""

from collections.abc import Callable

from tunewell.data.columns import Roles
from tunewell.job.schema import Job
from tunewell.models.spec import ModelSpec
from tunewell.tasks.base import Task
from tunewell.tasks.classify import Classify
from tunewell.tasks.dpo import Dpo
from tunewell.tasks.embed import Embed
from tunewell.tasks.sft import Sft

TASKS: dict[str, Callable[[ModelSpec, Job, Roles], Task]] = {
    "classify": Classify,
    "sft": Sft,
    "embed": Embed,
    "dpo": Dpo,
}
