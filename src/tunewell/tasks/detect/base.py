"""The base class of column detectors, whose defaults work from a task's `shapes`."""

from collections.abc import Mapping, Sequence
from typing import Any

from tunewell.data import columns
from tunewell.data.columns import Header, Roles, Shape
from tunewell.data.rows import Chunk


class ColumnDetector:
    """Decides which of a file's columns a task reads, before any model is loaded.

    By default, a column plays the role that it is named after. A task that knows other names, or
    that must look at the cells, sets its `detector` to an instance of a subclass.

    Example:
        >>> class Sign(Task):
        ...     shapes = (Shape(("text", "score")),)
        ...     detector = ColumnDetector()  # the default
        >>> Sign.detector.fits({"text": ["review"], "score": ["stars"]})
        True
    """

    # Whether a score of 1 on every row only says that the pairs match, and so is not learned.
    drops_scores_of_one = False

    def __init__(self, shapes: Sequence[Shape] = ()) -> None:
        self.shapes = shapes

    def __get__(self, task: object, task_class: Any) -> "ColumnDetector":
        """Bind the detector to the `shapes` of the task from which it is read."""
        return type(self)(task_class.shapes)

    # Rows to train on

    def fits(self, roles: Roles) -> bool:
        """Return whether the task can train on this set of roles."""
        return any(shape.fits(roles) for shape in self.shapes)

    def guess_roles(self, header: Header) -> Roles:
        """Complete the roles that the job gives. A result that fits no shape is ignored."""
        for shape in self.shapes:
            named = {role: header.only([role]) for role in (*shape.required, *shape.optional)}
            roles = columns.without_empty(named) | header.given
            missing = [role for role in shape.required if role not in roles]
            unused = [name for name in header.free if name not in columns.names_in(roles)]
            if len(missing) == len(unused) == 1:
                roles[missing[0]] = unused
            if shape.fits(roles):
                return roles
        return {}

    def guess_for_encoder(self, header: Header) -> Roles:
        """Return the roles of a file that is meant for this task if the model can't generate.

        With a language model, such a file is left to the other tasks. The default claims none.
        """
        return {}

    def wins(self, header: Header, roles: Roles, rivals: Mapping[str, Roles]) -> bool:
        """Return whether a file is certainly meant for this task, although others can read it.

        Args:
            header: The file's columns and first rows.
            roles: The result of `guess_roles`, which fits one of the task's shapes.
            rivals: The roles that the other tasks have guessed, by the name of the task.
        """
        return False

    def suggest_roles(self, names: list[str], sample: Chunk) -> list[Roles]:
        """Propose roles for the columns `names`, to be offered when a file is refused."""
        required = self.shapes[0].required
        spare = [name for name in names if name not in required]
        roles = {}
        for role in required:
            if role in names:
                roles[role] = [role]
            elif spare:
                roles[role] = [spare.pop(0)]
        return [roles]

    def variant(self, roles: Roles) -> str | None:
        """Name the entry of `registry.VARIANTS` that trains on these roles in the task's place."""
        return None

    def can_mix(self, first: Roles, second: Roles) -> bool:
        """Return whether two sources with these roles can be trained on in one run."""
        return ("score" in first) == ("score" in second)

    def can_split(self, roles: Roles) -> bool:
        """Return whether a long row with these roles can be divided into several examples."""
        return False

    def optional_roles(self, roles: Roles) -> list[str]:
        """Return the roles whose columns may be missing from some of a source's files or rows."""
        optional = columns.optional_among(roles)
        return [role for role in optional if role not in self.required_inputs()]

    # Rows to predict

    def required_inputs(self) -> list[str]:
        """Return the roles that no row to predict can do without, whichever shape it has."""
        # An embedding model also runs on a text without its positive.
        dispensable = (*columns.ANSWER_ROLES, "positive")
        inputs = [role for role in self.shapes[0].required if role not in dispensable]
        return [role for role in inputs if all(role in shape.required for shape in self.shapes)]

    def input_roles(self, trained: Roles) -> Roles:
        """Return the input columns that are needed at inference, given those of training."""
        return columns.without_answers(trained)

    def answer_role(self, trained: Roles) -> str | None:
        """Return the role that rows to predict lack, given the roles of training.

        The inputs are then found by `guess_roles`, with an empty column standing in for that role.
        A detector that returns None finds them with `guess_inputs`.
        """
        required = self.shapes[0].required
        return next((role for role in required if role in columns.ANSWER_ROLES), None)

    def guess_inputs(self, header: Header) -> Roles:
        """Guess the roles of rows that have no answer. The result is empty if they are unclear."""
        return {}
