"""Opens the rows for `eval` and `predict`, and decides which columns to read, without torch."""

from dataclasses import replace

from tunewell.console import say, warn
from tunewell.data import columns, languages
from tunewell.data.columns import Header, Roles
from tunewell.data.media.base import Media
from tunewell.data.media.folder_sources import resolve_media_to_score
from tunewell.data.rows import folded
from tunewell.data.sources.stream import Rows
from tunewell.errors import Refused, listed
from tunewell.job.schema import Job
from tunewell.prepare.first_rows import first_chunk, report_notes, require_columns
from tunewell.prepare.slice_columns import guess_around
from tunewell.tasks import registry
from tunewell.tasks.detect.guessing import Guess, recognise

STAND_IN = "?"  # The name of the empty column that stands in for the answers.
MAX_SUGGESTIONS = 4


class NewRows:
    """A file to evaluate or to predict on, with methods that decide which columns to read.

    A role is what a column is to the task, such as `text` or `label`. The roles are those that the
    job sets. Failing that, they are those that the model was trained with, if the file has these
    columns. Otherwise they are guessed.
    """

    def __init__(self, job: Job, trained: Job | None, *, predicting: bool) -> None:
        """Open the source `job.data.train`, or refuse it if it can't be read.

        `trained` is the job that the model was trained by, if tunewell trained it.
        """
        self.job = job
        if not predicting:
            resolve_media_to_score(job.data, trained.data if trained else None)
        self._given = job.data.columns.roles()
        self._required: list[str] = []  # The roles that the task can't do without.
        self._trained_task = trained.task if trained else None
        # The roles of each source that the run was trained on.
        self._trained = [trained.data.columns.roles()] if trained else []
        for source in trained.data.sources("train") if trained else ():
            self._trained += [source.columns.roles()] if source.columns else []
        names = [name for roles in self._trained for name in columns.names_in(roles)]
        self._trained_names = names if predicting else None
        self.rows = self._open()
        # A folder of media has a column for each level, but gives only those that are asked for.
        asked = self._trained[0] if self._trained and self.rows.media_kind else {}
        self.sample = first_chunk(self.rows, self._given or asked)
        self._direction = self._find_direction(trained)
        self._media: Roles = {}  # The columns of media are kept apart from the other roles.
        self._is_media_alone = False

    def _find_direction(self, trained: Job | None) -> Roles:
        """Return the prompt and response columns that the language keys select, if any."""
        data = self.job.data
        before = trained.data if trained else data
        source = data.source_language or before.source_language
        target = data.target_language or before.target_language
        is_as_trained = (source, target) == (before.source_language, before.target_language)
        inputs = map(columns.without_answers, self._trained)
        if self._given or (is_as_trained and any(map(self._has, inputs))):
            return {}
        return languages.direction(self.sample, source, target)

    def expect_media(self, kind: Media | None, *, alone: bool) -> None:
        """Find the columns of the `kind` of media that the model takes, if it takes any.

        `alone` says that the model reads nothing else, as an image classifier does.
        """
        if kind is None:
            held = self.rows.media_kind
            if held:
                raise Refused(
                    f"{self.rows.title} holds {held.plural}, and this model reads text only."
                )
            return
        trained = [roles[kind.role] for roles in self._trained if kind.role in roles]
        free = Header.of(self.sample, self._given, self._ignored, True).free
        found = (
            self._given.get(kind.role)
            or next((names for names in trained if set(map(folded, names)) <= set(free)), None)
            or kind.find_columns(self.sample, free)
        )
        if not found and not alone:  # Perhaps only later rows have such a column.
            usual = {*kind.usual_columns, *(folded(names[0]) for names in trained)}
            found = sorted(self.rows.present_among(usual - set(self.sample.columns), []))[:1]
        if alone and not found:
            raise Refused(
                f"{self.sample.file} has the columns {listed(self.sample.columns)}, and none that "
                f"holds {kind.plural}' paths or bytes. Name it in data.columns.{kind.role}."
            )
        self._media = columns.without_empty({kind.role: found})
        self._given = columns.without_media(self._given)
        self._trained = [columns.without_media(roles) for roles in self._trained]
        had_no_prompt = bool(trained) and not any(map(columns.without_answers, self._trained))
        has_prompt = self._given or (self._candidates() and not had_no_prompt)
        self._is_media_alone = alone or bool(self._media and not has_prompt)

    def _open(self) -> Rows:
        return Rows(self.job.data.sources("train")[0], "test", trained=self._trained_names)

    def roles_to_evaluate(self, task: str) -> Roles:
        """Return the columns that `eval` reads, by role, including those of the answers."""
        detector = registry.find(task).detector
        self._required = detector.required_inputs()
        if len(self._direction) == 2 and detector.fits(self._direction):
            return self._checked(self._direction)

        def guess_without(more: list[str]) -> Guess:
            unused = [*self._ignored, *more]
            return recognise(self.sample, task, self._given, unused, media=self._media)

        trained = self._trained if task == self._trained_task else []
        roles = self._first_present(trained)
        if roles is None:
            roles = guess_around(self.job.eval.slices or (), self._given, guess_without).roles
            inputs = columns.without_answers(trained[0]) if trained else {}
            self._require_like_trained(inputs, roles)
        return self._checked(roles)

    def roles_to_predict(self, task: str, predicting_task: str) -> Roles:
        """Return the input columns that `predict` reads, by role.

        `task` has trained the model. `predicting_task` runs it, and is usually the same task.
        """
        self._required = registry.find(predicting_task).detector.required_inputs()
        if self._is_media_alone:
            return self._checked({})
        if "prompt" in self._direction and registry.find(predicting_task).head.is_generative:
            return self._checked({"prompt": self._direction["prompt"]})
        trained = [columns.without_answers(roles) for roles in self._trained]
        if task == self._trained_task:
            trained = [registry.find(task).detector.input_roles(roles) for roles in self._trained]
        if trained and "text" not in trained[0]:
            # The model was trained on a mixture, and a plain text is now a prompt for it.
            trained = [roles for roles in trained if "text" not in roles]
        roles = self._first_present(trained)
        if roles is None:
            roles = self._guess_inputs(predicting_task)
            self._require_like_trained(trained[0] if trained else {}, roles)
        return self._checked(roles)

    def roles_of_side(self, task: str, side: str | None, sides_differ: bool) -> Roles:
        """Return the columns that an embedding model reads, under the query's or passage's role.

        `side` is the value of `--side`. It is required if the columns don't tell the side and
        `sides_differ`, that is, if the model has different prefixes for the two.
        """
        sides = registry.find(task).sides
        usual = {role: [role] for role in sides.values()}
        candidates = self._given or (usual | next(iter(self._trained), {}))
        present = {
            name: candidates[role]
            for name, role in sides.items()
            if role in candidates and self._has({role: candidates[role]})
        }
        if side is None and present:
            side = next(iter(present))
            say(f"Embedding {', '.join(present[side])} as the {side} side. --side changes that.")
        elif side is None and sides_differ:
            raise Refused(
                "This model has different prefixes for queries and for passages. "
                "Say which these are, with --side query or --side passage."
            )
        side = side or next(iter(sides))
        names = present.get(side) or self._given.get("text")
        if not names:
            names = columns.find_texts(self.sample, None, "data.columns")
            trained = candidates.get(sides[side], []) if not self._given else []
            self._require_like_trained({"text": trained}, {"text": names})
        return self._checked({sides[side]: names})

    @property
    def _ignored(self) -> list[str]:
        """The columns that a guess must not give a role to."""
        return [*(self.job.data.ignore_columns or []), *columns.names_in(self._media)]

    def _checked(self, roles: Roles) -> Roles:
        """Add the columns of media to the roles, and refuse a source that lacks any column."""
        if self._media:
            roles = {("prompt" if role == "text" else role): own for role, own in roles.items()}
            roles |= self._media
        doubts = {note: True for note, is_doubtful in self.rows.notes.items() if is_doubtful}
        # Reopening drops the readers' notes about roles that were only tried. The doubts still
        # hold if the sample has the final columns, since it was then read in the right way.
        self.rows = self._open()
        if all(map(self.sample.has, columns.names_in(roles))):
            self.rows.notes |= doubts
        optional = [role for role in columns.optional_among(roles) if role not in self._required]
        require_columns(self.rows, roles, optional)
        report_notes(self.rows)
        return roles

    def _first_present(self, trained: list[Roles]) -> Roles | None:
        """Return the first set of roles whose columns the file has, unless the job sets its own."""
        if self._given:
            return None
        return next(filter(self._has, trained), None)

    def _without_optional(self, roles: Roles) -> Roles:
        """Drop the roles whose columns a file may lack."""
        optional = set(columns.OPTIONAL_ROLES) - set(self._required)
        return {role: names for role, names in roles.items() if role not in optional}

    def _has(self, roles: Roles) -> bool:
        """Return whether the file has the columns of these roles, except for optional ones."""
        names = columns.names_in(self._without_optional(roles))
        sample = self.sample
        if not names:
            return False
        if not self._given and all(name.isdecimal() for name in names):
            # The model was trained on a table without a header.
            if list(sample.columns) == ["text"] and "\t" not in str(sample.cells("text")[0]):
                return False  # These are plain lines, whose commas separate nothing.
            sample = first_chunk(self.rows, roles)
        return all(map(sample.has, names))

    def _require_like_trained(self, trained: Roles, guessed: Roles) -> None:
        """Refuse or warn if a guess reads fewer columns than the model was trained on."""
        if self._given:
            return
        required = self._without_optional(columns.without_answers(trained))
        expected = columns.names_in(required)
        read = columns.names_in(columns.without_answers(guessed))
        used = columns.names_in(guessed)
        unread = [name for name in self._candidates() if name not in used]
        if len(read) < len(expected) and unread and "messages" not in guessed:
            texts = [name for name in self._candidates() if name in read or name in unread]
            every = {next(iter(required)): texts}
            if len(required) > 1:
                every = {role: [name] for role, name in zip(required, texts, strict=False)}
            raise Refused(
                f"The model was trained on the columns {listed(expected)}, and {self.sample.file} "
                f"has {listed(self.sample.columns)}. Say which to read, as with "
                f"{columns.columns_override(guessed | every)}."
            )
        is_part = set(read) < {name.lower() for name in expected}
        if is_part or (len(guessed) < len(required) and "messages" not in guessed):
            warn(f"The model was trained on {listed(expected)}, and is given only {listed(read)}.")
        elif unread:
            say(f"Guessed data.columns={columns.format_roles(guessed)}")

    def _candidates(self) -> list[str]:
        """Return the columns that may hold an input, which leaves out ids and answers."""
        answers = {*columns.LABELS, *self._ignored, "file"}
        for roles in self._trained:
            inputs = columns.names_in(columns.without_answers(roles))
            answers |= {name.lower() for name in columns.names_in(roles) if name not in inputs}
        return [name for name in columns.without_ids(self.sample) if name not in answers]

    def _guess_inputs(self, task: str) -> Roles:
        """Guess the input roles of a file that lacks the columns that the model was trained on."""
        task_class = registry.find(task)
        trained = next(iter(self._trained), {})
        roles = self._guess_without_answers(task, trained)
        if roles:
            return roles

        # The file may have answers after all, or a single column of texts.
        was_prompted = {"prompt", "messages", "chosen"} & set(trained)
        try:
            roles = recognise(self.sample, task, self._given, self._ignored).roles
        except Refused:
            if len(self._required) > 1:
                raise self._missing_inputs() from None
            if self._given:
                raise
            role = "prompt" if was_prompted else task_class.shapes[0].required[0]
            return {role: self._lone_text(role)}
        if "text" in roles and was_prompted:
            return {"prompt": roles["text"]}
        return columns.without_answers(roles)

    def _guess_without_answers(self, task: str, trained: Roles) -> Roles:
        """Ask the task's detector for the roles of rows without answers. They may be empty."""
        detector = registry.find(task).detector
        answer = detector.answer_role(trained)
        if answer is None:
            return detector.guess_inputs(Header.of(self.sample, self._given, self._ignored, True))
        if columns.without_answers(self._given) != self._given:
            return {}
        # A task's shapes include the answer, so an empty column stands in for it.
        with_answer = self.sample.columns | {STAND_IN: [""] * len(self.sample)}
        sample = replace(self.sample, columns=with_answer)
        try:
            guess = recognise(sample, task, self._given | {answer: [STAND_IN]}, self._ignored)
        except Refused:
            return {}
        return columns.without_answers(guess.roles)

    def _missing_inputs(self) -> Refused:
        """Return the error for a file in which not all of a task's several inputs were found."""
        columns.require(self.sample, self._given)
        return Refused(
            f"{self.sample.file} has the columns {listed(self.sample.columns)}, and the model "
            f"needs one for each of {', '.join(self._required)}. Add those that are missing, or "
            "name them in data.columns."
        )

    def _lone_text(self, role: str) -> list[str]:
        """Return the only column that can fill `role`, or refuse the file and offer choices."""
        columns.require(self.sample, {})
        names = languages.find_columns(self.sample) or self._candidates()
        names = names or list(self.sample.columns)
        if len(names) == 1:
            return names
        choices = [[name] for name in names[:MAX_SUGGESTIONS]] + [names[:MAX_SUGGESTIONS]]
        lines = "".join(f"\n  {columns.columns_override({role: choice})}" for choice in choices)
        raise Refused(
            f"{self.sample.file} has the columns {listed(self.sample.columns)}, and which to read "
            f"is unclear. Add a line such as:{lines}"
        )
