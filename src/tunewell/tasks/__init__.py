"""A task turns rows into examples, and a batch into a summed loss. It knows nothing of workers."""

from collections.abc import Callable

from tunewell.data.columns import Roles
from tunewell.job.schema import Data
from tunewell.models.blueprint import Blueprint
from tunewell.tasks.classify import Classify
from tunewell.tasks.protocol import Task
from tunewell.tasks.sft import Sft

TASKS: dict[str, Callable[[Blueprint, Data, Roles], Task]] = {"classify": Classify, "sft": Sft}
