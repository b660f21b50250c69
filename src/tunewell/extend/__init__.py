"""What a task of your own needs. docs/extending.md has a worked example."""

from tunewell.data.columns import Shape
from tunewell.data.encoding import Encoding, Row
from tunewell.data.rows import BadRow
from tunewell.models.heads import CLASSIFIER, EMBEDDER, LANGUAGE_MODEL
from tunewell.tasks.base import Task
from tunewell.tasks.evaluation import Evaluation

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
