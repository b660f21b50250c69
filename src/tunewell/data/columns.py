"""Lists the usual names of data columns, and has the checks on columns that all tasks share.

A role is what a column is used as, such as `text` or `label`: a key of `data.columns`.
A task lists the roles that it needs in its `shapes`, and `tasks.detect` guesses them.
"""

import json
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field

from tunewell.data.media import kinds
from tunewell.data.rows import Chunk, folded
from tunewell.errors import Refused, listed, nearest, quoted
from tunewell.job.schema import Columns, Role

Roles = dict[str, list[str]]  # For each role, the columns that are joined to fill it.

# The names that columns usually have, likeliest first.
TEXTS = ("text", "sentence", "paragraph", "content", "review", "comment", "utterance", "tweet",
         "message", "document", "abstract", "body", "query", "question")  # fmt: skip
PAIRS = (("text", "text_pair"), ("sentence1", "sentence2"), ("sentence_1", "sentence_2"),
         ("premise", "hypothesis"), ("question1", "question2"), ("text1", "text2"),
         ("text_a", "text_b"), ("sentence_a", "sentence_b"),
         ("question", "sentence"))  # fmt: skip
LABELS = ("label", "labels")
CATEGORIES = ("category", "class", "intent", "target", "topic", "sentiment", "stance", "polarity")
ASPECTS = ("aspect", "aspect_term", "aspect_category")  # what a text's label is about
PROMPTS = ("prompt", "instruction", "question", "input")
RESPONSES = ("completion", "response", "answer", "output")
# The two sides of a translation, a summary or another sequence-to-sequence task.
SOURCES = ("source", "src", "source_text", "src_text", "input_text", "source_sentence", "inputs",
           "original")  # fmt: skip
TARGETS = ("target", "tgt", "trg", "target_text", "tgt_text", "output_text", "target_sentence",
           "targets", "translation", "translated_text")  # fmt: skip
MESSAGES = ("messages", "conversations", "conversation")
CONTEXTS = ("context", "input")
SYSTEMS = ("system", "system_prompt")
SCORES = ("score", "similarity", "similarity_score", "relevance", "rating")
ANCHORS = ("anchor", "query", "question")
POSITIVES = ("positive", "passage", "document", "pos", "positives", "positive_passages",
             "positive_ctxs")  # fmt: skip
TOOLS = ("tools", "functions")
KNOWN_NAMES = frozenset(
    {*TEXTS, *LABELS, *CATEGORIES, *PROMPTS, *RESPONSES, *MESSAGES}
    | {name for pair in PAIRS for name in pair}
    | {"context", "system", "history", "tools", "input_ids", "id"}
    | {"anchor", "positive", "negative", "passage", "score", "chosen", "rejected"}
)
_IDENTIFIER = re.compile(r"(.*_)?(id|idx|index|uuid)|unnamed.*|__index_level_\d+__")

# Some rows or files may lack these roles, unless the task's shapes require them.
OPTIONAL_ROLES = ("context", "system", "history", "tools")
# What a model learns to produce. Rows to predict don't have these roles.
ANSWER_ROLES = Columns.marked(Role.ANSWER)
# The cells of these roles hold lists or objects instead of text.
STRUCTURED_ROLES = Columns.marked(Role.STRUCTURED)
# A cell of these roles may be a single object.
OBJECT_ROLES = Columns.marked(Role.OBJECT)
# These roles can't be filled by several columns. An object may have a column for each field.
SINGLE_COLUMN_ROLES = (
    "score",
    "messages",
    "input_ids",
    *(role for role in STRUCTURED_ROLES if role not in OBJECT_ROLES),
)


@dataclass(frozen=True)
class Shape:
    """One set of roles that a task can train on.

    Args:
        required: The roles that every row has, such as `("text", "label")`.
        optional: The roles that may stand beside them.
    """

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()

    def fits(self, roles: Roles) -> bool:
        """Return whether `roles` has every required role, and no other than the optional ones."""
        return set(self.required) <= set(roles) <= {*self.required, *self.optional}


@dataclass(frozen=True)
class Header:
    """A file's columns and first rows, from which a detector guesses the roles.

    The methods that find a column return it as a list of one name, which is empty if there is none.
    """

    sample: Chunk  # the first rows
    given: Roles  # the roles that the job sets
    free: list[str]  # the other columns, without row numbers and ids
    task_is_given: bool  # If the job names the task, a bolder guess is safe.
    media: Roles = field(default_factory=dict)  # such as the image columns; not part of `given`

    @classmethod
    def of(cls, sample: Chunk, given: Roles, taken: Iterable[str], task_is_given: bool) -> "Header":
        """Build a header. `taken` are the columns that the job ignores or uses otherwise."""
        used = {folded(name) for name in [*names_in(given), *taken]}
        free = [name for name in without_ids(sample) if name not in used]
        return cls(sample, given, free, task_is_given)

    def only(self, names: Iterable[str]) -> list[str]:
        """Return the column among `names` that has no role yet, if there is exactly one."""
        return only_one(self.free, names)

    def holds_lists(self, names: list[str]) -> bool:
        """Return whether the first of the columns `names` holds lists."""
        return bool(names) and any(
            isinstance(cell, list) for cell in self.sample.cells(names[0])[:20]
        )

    def holds_objects(self, names: list[str]) -> bool:
        """Return whether the first of the columns `names` holds objects, or lists of them."""
        cells = self.sample.cells(names[0])[:20] if names else []
        items = [cell[0] if isinstance(cell, list) and cell else cell for cell in cells]
        return any(isinstance(item, dict) for item in items)

    def prompt(self, names: Iterable[str]) -> list[str]:
        """Return the only unassigned column among `names`. `input` counts only if it is alone.

        Beside another prompt column, `input` is the context, as in Alpaca.
        """
        present = [name for name in names if name in self.free]
        return self.only([name for name in present if name != "input"] or present)

    def question(self) -> list[str]:
        """Return the column that a response answers: a prompt of a usual name, or `query`."""
        has_prompt = any(name in self.free for name in PROMPTS if name != "input")
        return self.prompt(PROMPTS) or ([] if has_prompt else self.only(["query"]))

    def beside_prompt(self, prompt: list[str]) -> Roles:
        """Find the context, the system prompt and the history that go with a prompt column."""
        contexts = [name for name in CONTEXTS if [name] != prompt]
        systems = [name for name in SYSTEMS if [name] != prompt]
        roles = {"context": self.only(contexts), "system": self.only(systems)}
        history = self.only(["history"])
        if history and all(map(_may_be_list, self.sample.cells(history[0]))):
            roles["history"] = history
        return roles

    def first(self, names: Iterable[str]) -> list[str]:
        """Return the first of `names` that is a column without a role, or a dotted path in one."""
        for name in names:
            if name.partition(".")[0] in self.free and self.sample.has(name):
                return [name]
        return []


def _may_be_list(cell: object) -> bool:
    """Return whether a cell is empty, a list, or the text of a list."""
    return not cell or isinstance(cell, list) or str(cell).startswith("[")


def only_one(columns: list[str], names: Iterable[str]) -> list[str]:
    """Return the `names` that are among `columns` if there is exactly one, and else []."""
    present = [name for name in names if name in columns]
    return present if len(present) == 1 else []


def names_in(roles: Roles) -> list[str]:
    """Return the columns of all the roles, in order."""
    return [name for names in roles.values() for name in names]


def without_empty(roles: Roles) -> Roles:
    """Drop the roles that have no column."""
    return {role: names for role, names in roles.items() if names}


def without_answers(roles: Roles) -> Roles:
    """Drop the roles that a model learns to produce, which leaves its inputs."""
    return {role: names for role, names in roles.items() if role not in ANSWER_ROLES}


def only_media(roles: Roles) -> Roles:
    """Keep the roles of media, such as `image`."""
    return {role: names for role, names in roles.items() if role in kinds.roles()}


def without_media(roles: Roles) -> Roles:
    """Drop the roles of media, such as `image`."""
    return {role: names for role, names in roles.items() if role not in kinds.roles()}


def has_turns(roles: Roles) -> bool:
    """Return whether rows with these roles are conversations, as opposed to plain documents."""
    return "prompt" in roles or "messages" in roles or kinds.of_roles(roles) is not None


def format_roles(roles: Roles) -> str:
    """Format roles as the YAML value of `data.columns`."""
    entries = []
    for role, names in roles.items():
        value = ", ".join(_yaml_word(name) for name in names)
        entries.append(f"{role}: {value}" if len(names) == 1 else f"{role}: [{value}]")
    return "{" + ", ".join(entries) + "}"


def columns_override(roles: Roles, key: str = "data.columns", replaced: Iterable[str] = ()) -> str:
    """Format a shell-quoted override that sets `roles` and unsets the other roles in `replaced`."""
    removed = "".join(f", {role}: null" for role in replaced if role not in roles)
    return shlex.quote(f"{key}={format_roles(roles)[:-1]}{removed}}}")


def list_override(key: str, names: Iterable[str]) -> str:
    """Format a shell-quoted override that sets `key` to a list of column names."""
    return shlex.quote(f"{key}=[{', '.join(map(_yaml_word, names))}]")


def find_texts(sample: Chunk, trained: list[str] | None, key: str) -> list[str]:
    """Return the columns to read from a file of plain texts, or refuse if that is unclear.

    Args:
        sample: The first rows.
        trained: The columns that the model was trained on, which are used if the file has them.
        key: The job key by which the user can name the columns.
    """
    if trained and all(map(sample.has, trained)):
        return trained
    columns = without_ids(sample)
    usual = dict.fromkeys((*TEXTS, *ANCHORS, *POSITIVES, "context"))
    for candidates in (["text"], usual, columns):
        texts = only_one(columns, candidates)
        if texts:
            return texts
    longest = max(columns or sample.columns, key=lambda name: len(str(sample.cells(name))))
    raise Refused(
        f"{sample.file} has the columns {listed(sample.columns)}, and which holds the texts is in "
        f"doubt. Add a line such as {columns_override({'text': [longest]}, key)}."
    )


def optional_among(roles: Roles) -> tuple[str, ...]:
    """Return the roles that some rows may lack. In a conversation, these include the media."""
    is_conversation = "prompt" in roles or "messages" in roles
    return (*OPTIONAL_ROLES, *kinds.roles()) if is_conversation else OPTIONAL_ROLES


def missing_optional(sample: Chunk, given: Roles) -> set[str]:
    """Return the optional columns that would be used, but that the first rows don't have.

    Later rows of a JSON file may still have them.
    """
    if {"response", "messages", "chosen"} & set(given):
        names = [name for role in OPTIONAL_ROLES for name in given.get(role, ())]
    elif set(sample.columns) & {*RESPONSES, *MESSAGES, "chosen"}:
        names = [*CONTEXTS, *SYSTEMS, *TOOLS, "history", *names_in(given)]
    else:
        names = []
    return {folded(name) for name in names} - set(sample.columns)


def require(sample: Chunk, roles: Roles, *, optional: Iterable[str] = ()) -> None:
    """Refuse a file that has no readable rows, or lacks the column of a role not in `optional`."""
    if len(sample.faults) == len(sample):
        fault = sample.faults[0]
        raise Refused(f"{sample.where(0)}: {fault.cause}. {fault.fix}.")
    if not sample.columns:
        raise Refused(f"{sample.file} has no columns. Check that it is the file you meant.")
    for role, names in roles.items():
        missing = [name for name in names if not sample.has(name)]
        if missing and role not in optional:
            raise _no_such_column(sample, role, missing[0])


def _no_such_column(sample: Chunk, role: str, name: str) -> Refused:
    """Return the error for a missing column, with a hint at what may have been meant."""
    hint = nearest(name, sample.columns)
    column = folded(name).partition(".")[0]
    inner = [cell for cell in sample.cells(column) if isinstance(cell, dict)]
    if inner:
        hint = f" Under {column} it has {listed(inner[0])}."
    if name.isdecimal():
        hint = " Numbers count from 1, in a table whose roles are all given by number."
    key = role if role.startswith(("data.", "eval.", "--")) else f"data.columns.{role}"
    return Refused(
        f"{sample.file} has no column {quoted(name)} for {key}; it has "
        f"{listed(sample.columns)}.{hint} Correct the key or the file's header."
    )


def without_ids(sample: Chunk) -> list[str]:
    """Return the sample's columns, except for ids and row numbers."""
    return [name for name in sample.columns if not _IDENTIFIER.fullmatch(name)]


def _yaml_word(name: str) -> str:
    """Quote a column name for YAML, if it needs that."""
    is_plain = re.fullmatch(r"\w[\w.]*", name) and name.lower() != "null"
    return name if is_plain else json.dumps(name, ensure_ascii=not name.isprintable())
