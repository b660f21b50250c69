"""The defaults that depend on the task, on LoRA, and on the size of the data and the model."""

from operator import attrgetter

from tunewell.errors import Refused
from tunewell.job.schema import Job, Train

# These tasks refine what a model can already do, so their learning rates are divided.
GENTLER = {"embed": 2, "dpo": 10}
# The keys that only one task reads.
OWN_KEYS = {
    "classify": ("data.label_type", "train.class_weights", "eval.threshold"),
    "sft": ("eval.samples",),
    "embed": ("data.corpus", "data.query_prefix", "data.passage_prefix"),
    "dpo": ("train.beta",),
}


def require_own_keys(job: Job, task: str) -> None:
    for owner, keys in OWN_KEYS.items():
        for key in keys:
            if owner != task and attrgetter(key)(job) is not None:
                raise Refused(f"{key} is for the task {owner}, and this is {task}. Remove the key.")


def max_length(task: str, model_limit: int | None) -> int:
    wanted = 512 if task in ("classify", "embed") else 2048
    return min(wanted, model_limit or wanted)


def holdout(rows: int) -> int:
    """A tenth of a small set; of a large one, just enough rows for a steady figure."""
    return 0 if rows < 20 else max(min(rows // 10, 500), min(rows // 100, 5000))


def learning_rate(lora: bool, layer_weights: int) -> float:
    """Larger models need smaller steps; an adapter takes ten times those of the full weights."""
    for below, full, adapter in ((6e7, 1e-4, 1e-3), (2e8, 5e-5, 5e-4), (2e9, 2e-5, 2e-4)):
        if layer_weights < below:
            return adapter if lora else full
    return 1e-4 if lora else 1e-5


def epochs(task: str, rows: int) -> int:
    if task == "classify":
        return 10 if rows < 1000 else 5 if rows < 20_000 else 3 if rows < 200_000 else 2
    if task == "dpo":  # a second pass over preferences mostly overfits
        return 3 if rows < 500 else 1
    return 3 if rows < 5000 else 2 if rows < 50_000 else 1


def batch_size(task: str, rows: int) -> int:
    """Small sets get small steps, so that there are enough of them."""
    if task == "embed":  # the other examples of a step are the negatives
        return 16 if rows < 500 else 32 if rows < 20_000 else 128
    size = 8 if rows < 500 else 16 if rows < 5000 else 32
    return size if task == "classify" else min(size, 16)


def fill(train: Train, task: str, lora: bool, rows: int, layer_weights: int) -> None:
    if train.batch_size is None and train.batch_tokens is None:
        train.batch_size = batch_size(task, rows)
    if train.epochs is None and train.steps is None:
        train.epochs = epochs(task, rows)
    if train.learning_rate is None:
        train.learning_rate = learning_rate(lora, layer_weights) / GENTLER.get(task, 1)
