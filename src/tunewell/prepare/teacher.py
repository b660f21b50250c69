"""Checks that a teacher suits its student, and builds the task by which it reads the same rows."""

import copy
from dataclasses import dataclass

import numpy as np

from tunewell.data.cache import Cache
from tunewell.data.checks import survey
from tunewell.data.columns import Roles
from tunewell.data.examples import Examples
from tunewell.data.labels import label_names
from tunewell.errors import Refused, listed, quoted
from tunewell.job.schema import Job
from tunewell.models.loading.source import ModelSource
from tunewell.models.spec import ModelSpec
from tunewell.prepare.tokenizing import tokenize, usable_examples
from tunewell.tasks import building, label_setup
from tunewell.tasks.base import Task, TaskData


@dataclass
class Teacher:
    """The model that a student is distilled from, without its weights."""

    spec: ModelSpec
    student: Task

    @classmethod
    def open(cls, source: ModelSource, student: Task) -> "Teacher":
        """Read the teacher's config, and refuse one whose head or tokens don't suit the student."""
        teacher = cls(ModelSpec(source, None, student.job.trust_remote_code), student)
        if teacher.spec.head != student.head:
            raise teacher._refusal(
                f"is {teacher.spec.head.title}, and the student {student.head.title}",
                "Name a model that was trained for the same task",
            )
        if student.head.is_generative or "input_ids" in student.roles:
            teacher._require_same_tokens()
        return teacher

    def _refusal(self, cause: str, fix: str) -> Refused:
        return Refused(f"distill.teacher: {self.spec.source.name} {cause}. {fix}.")

    def _require_same_tokens(self) -> None:
        """Refuse a teacher that gives any of the student's tokens another id.

        The teacher may have further tokens, and either model's logits may be padded.
        """
        own = self.student.spec
        fix = "Choose a teacher of the student's family"
        if own.config.is_encoder_decoder != self.spec.config.is_encoder_decoder:
            raise self._refusal("and the student are not both encoder-decoders", fix)
        theirs = self.spec.tokenizer.get_vocab()
        for token, index in sorted(own.tokenizer.get_vocab().items(), key=lambda item: item[1]):
            if theirs.get(token) != index:
                cause = f"has other tokens than the student, whose token {index} is {quoted(token)}"
                raise self._refusal(cause, f"{fix}, or train the student on the teacher's answers")
        limit = self.spec.length_limit
        if limit and limit < self.student.max_length:
            raise self._refusal(f"takes at most {limit:,} tokens", f"Set data.max_length={limit}")

    def _names(self) -> list[str]:
        """Return the teacher's class names, or their numbers if it was saved without names."""
        saved = self.spec.head.saved_targets(self.spec.config)
        if saved.names == [f"LABEL_{index}" for index in range(len(saved.names))]:
            return [str(index) for index in range(len(saved.names))]
        return saved.names

    def lend_labels(self, job: Job, train: Cache) -> None:
        """Give the job the teacher's label type, and its classes unless the job names its own."""
        kind = self.spec.head.saved_targets(self.spec.config).kind
        if kind != "tags":
            if job.data.label_type not in (None, kind):
                raise self._refusal(f"has the label type {kind}", "Remove data.label_type")
            job.data.label_type = kind  # type: ignore[assignment]
        if kind != "number" and not job.data.labels:
            self._places_of(label_setup.names_in(job, self.student.roles, train, kind))
            job.data.labels = self._names()

    def _places_of(self, names: list[str]) -> list[int]:
        """Return the index of each named class in the teacher's outputs."""
        theirs = self._names()
        places = label_names.rows_by_name(names, theirs)
        if not places and theirs == [str(index) for index in range(len(names))]:
            return list(range(len(names)))
        missing = [name for index, name in enumerate(names) if index not in places]
        if missing:
            raise self._refusal(
                f"has no label {listed(missing, 5)}; it has {listed(theirs, 8)}",
                "Labels are matched by name: rename them, or name numbers in data.labels",
            )
        return list(places.values())

    def class_places(self) -> list[int] | None:
        """Return the index of each of the student's classes in the teacher's outputs."""
        targets = self.student.targets
        return None if targets.kind in ("none", "number") else self._places_of(targets.names)

    def task_for(self, roles: Roles) -> Task:
        """Build the task that tokenizes rows for the teacher.

        That task has the student's classes, so reorder the teacher's outputs by `class_places`.
        """
        student = self.student
        if student.head.is_generative:  # The teacher then has the student's tokens.
            return student
        job = student.job.model_copy(deep=True)
        job.data.max_length = min(student.max_length, self.spec.length_limit or student.max_length)
        job.data.added_tokens = None
        job.data.on_too_long = None
        job.data.on_bad_row = "skip"
        building.configure(type(student), job, self.spec, [roles])
        targets = copy.copy(student.targets)
        saved = self.spec.head.saved_targets(self.spec.config).thresholds
        if saved:
            targets.thresholds = [saved[place] for place in self.class_places() or ()]
        return type(student)(self.spec, job, roles, TaskData(targets))

    def all_examples(self, own: Examples) -> Examples:
        """Tokenize all rows of the student's cache with the teacher's tokenizer."""
        if self.student.head.is_generative:
            return own
        recipes = own.cache.recipes
        cache = tokenize([(self.task_for(recipe.roles), recipe.rows) for recipe in recipes])
        theirs = usable_examples(cache, self.student.targets, "skip", [], has_teacher=True)
        unread = np.flatnonzero(~np.isin(own.column("rows"), theirs.column("rows")))
        if len(unread):
            place = survey.where(own.cache.place(own.ids[unread[0]]))
            raise self._refusal(f"gets no tokens from {place}", "Remove the row")
        return theirs
