"""What a task of your own needs. docs/extending.md has a worked example."""

from tunewell.data.columns import Shape
from tunewell.data.encoding import Encoding, Row
from tunewell.data.rows import BadRow
from tunewell.metrics.evaluation import Evaluation
from tunewell.models.heads import CLASSIFIER, EMBEDDER, LANGUAGE_MODEL
from tunewell.tasks.base import Task

__all__ = [
    "CLASSIFIER",
    "EMBEDDER",
    "LANGUAGE_MODEL",
    "BadRow",
    "Encoding",
    "Evaluation",
    "Row",
    "Shape",
    "Task",
]
