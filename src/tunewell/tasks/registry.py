"""The built-in tasks by name, and the checks on a user's own task."""

from collections.abc import Mapping
from functools import cached_property
from operator import attrgetter

from tunewell.data.columns import Roles
from tunewell.errors import Refused, in_words, listed, nearest, quoted
from tunewell.job import code
from tunewell.job.schema import Columns, Data, Job
from tunewell.job.unused_keys import useless
from tunewell.models.heads import Head
from tunewell.tasks.base import Task, own_keys
from tunewell.tasks.classify.images import ClassifyImages
from tunewell.tasks.classify.task import Classify
from tunewell.tasks.grpo.task import Grpo
from tunewell.tasks.mlm import Mlm
from tunewell.tasks.preference.dpo import Dpo
from tunewell.tasks.preference.kto import Kto
from tunewell.tasks.preference.reward import Reward
from tunewell.tasks.qa import Qa
from tunewell.tasks.retrieval.embed import Embed
from tunewell.tasks.retrieval.reranker import Reranker
from tunewell.tasks.sft import Sft
from tunewell.tasks.tag.task import Tag

# The first with a head runs the models that other tools have saved with that head.
TASKS: dict[str, type[Task]] = {
    "classify": Classify,
    "sft": Sft,
    "embed": Embed,
    "dpo": Dpo,
    "tag": Tag,
    "mlm": Mlm,
    "kto": Kto,
    "reward": Reward,
    "grpo": Grpo,
    "qa": Qa,
}
# The classes that train in a task's place on some kinds of rows. See `ColumnDetector.variant`.
VARIANTS: dict[str, type[Task]] = {"image_classifier": ClassifyImages, "reranker": Reranker}


def find(name: str) -> type[Task]:
    """Return the task class of this name. For a user's task, this executes their file."""
    require_known(name)
    if name in TASKS:
        return TASKS[name]
    task = code.load(name, "task")
    _require_complete(task, code.name_of(name))
    return task


def for_roles(task: type[Task], roles: Roles) -> type[Task]:
    """Return the class that trains on these roles: the task itself, or one of its variants."""
    variant = task.detector.variant(roles)
    return VARIANTS[variant] if variant else task


def for_inference(task: type[Task]) -> type[Task]:
    """Return the task whose columns and defaults apply when a trained model answers new rows.

    Whatever a language model was trained on, it is then prompted as after supervised tuning.
    """
    return Sft if issubclass(task, Dpo | Kto | Grpo) else task


def for_head(head: Head) -> str:
    """Return the name of the task that runs a model which another tool saved with this head."""
    return next(name for name, task in TASKS.items() if task.head.includes(head))


def implied_by(job: Job) -> str | None:
    """Return the task that a job's sections imply, or None if they imply none."""
    return "grpo" if job.grpo else None


def require_known(name: str | None) -> None:
    """Refuse a name that is neither a built-in task nor FILE.py:NAME. No code is executed."""
    if name is not None and name not in TASKS and not code.is_reference(name):
        raise Refused(
            f"task can't be {quoted(name)}.{nearest(name, TASKS)} "
            f"Give one of {', '.join(TASKS)}, or your own as FILE.py:NAME."
        )


def owners_by_key() -> dict[str, list[str]]:
    """Map each job key that only some tasks read to the names of those tasks."""
    owners: dict[str, list[str]] = {}
    for name, task in TASKS.items():
        for key in own_keys(task):
            owners.setdefault(key, []).append(name)
    return owners


def require_own_keys(job: Job, name: str) -> None:
    """Refuse a job that sets a key which the named task would ignore."""
    for key, owners in owners_by_key().items():
        if key not in own_keys(find(name)) and attrgetter(key)(job) is not None:
            raise Refused(
                f"{key} is for the task {in_words(owners, 'or')}, and this is "
                f"{code.name_of(name)}. Remove the key."
            )
    task = find(name)
    data = job.data
    for key in ("template", "template_args", "loss_on"):
        is_default = getattr(data, key) == Data.model_fields[key].get_default(
            call_default_factory=True
        )
        if not (task.head.is_generative or task.reads_conversations or is_default):
            raise useless(f"data.{key}", "it is for language models")
    if not task.head.has_classes and data.labels:
        raise useless("data.labels", "it is for classifiers and taggers")


def _require_complete(task: object, name: str) -> None:
    """Refuse a user's task that lacks a required part, or has one of the wrong type."""
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise Refused(f"task: {name} is not a subclass of tunewell.extend.Task. Make it one.")
    if not isinstance(getattr(task, "head", None), Head):
        raise Refused(
            f"task: {name} has no head that tunewell knows. Set its `head` to CLASSIFIER, "
            "LANGUAGE_MODEL or EMBEDDER, from tunewell.extend."
        )
    shapes = getattr(task, "shapes", None)
    if not isinstance(shapes, list | tuple) or not all(hasattr(s, "fits") for s in shapes or [0]):
        raise Refused(f'task: {name} names no roles. Add `shapes = (Shape(("text", "label")),)`.')
    roles = {role for shape in shapes for role in (*shape.required, *shape.optional)}
    unknown = sorted(roles - set(Columns.model_fields))
    if unknown:
        raise Refused(
            f"task: {name} asks for the role {listed(unknown)}, which data.columns doesn't have. "
            f"Choose from {', '.join(Columns.model_fields)}."
        )
    if task.encode is Task.encode and task.encode_chunk is Task.encode_chunk:
        raise Refused(f"task: {name} has no method `encode`. Add it.")
    if task.loss is Task.loss:
        raise Refused(f"task: {name} has no method `loss`. Add it.")
    if not isinstance(task.metrics, property | cached_property | Mapping):
        raise Refused(
            f"task: {name}.metrics must say for each metric whether higher is better. "
            'Write it as `metrics = {"accuracy": True, "loss": False}`.'
        )
    if not isinstance(task.token_fields, Mapping):
        raise Refused(
            f"task: {name}.token_fields must give each field its NumPy type. "
            'Write it as `token_fields = {"weight": np.float32}`.'
        )
