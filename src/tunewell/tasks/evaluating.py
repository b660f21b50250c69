"""Tells, before a task has evaluated anything, what its evaluations will hold."""

from tunewell.tasks.base import CoupledTask, Task
from tunewell.tasks.protocols import HasExampleLosses


def has_own_evaluation(task: Task) -> bool:
    """Tell whether a user's task overrides `evaluate`, so that nothing is known of its workings."""
    return not type(task).evaluate.__module__.startswith(f"{__package__}.")


def why_no_row_scores(task: Task) -> str | None:
    """Return why the task's main metric has no value for each row, or None if it has one."""
    metric = task.metric
    if metric.function:
        return None
    if metric.name == "loss" and isinstance(task, CoupledTask):
        return "this loss is computed on groups of rows. Choose another eval.metric"
    is_default = type(task).evaluate is Task.evaluate
    lacks_losses = is_default and metric.name == "loss" and not isinstance(task, HasExampleLosses)
    if lacks_losses or has_own_evaluation(task):
        return (
            f"this task gives its {metric.name} only for all rows together. "
            "Name a function of predictions and references in eval.metric"
        )
    return None
