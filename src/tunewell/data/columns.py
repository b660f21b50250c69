"""Columns and the roles that they play: the usual names, and the checks that all tasks share.

Which roles a task needs, and how it guesses them, is in that task's file.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass

from tunewell.data.rows import Chunk, folded
from tunewell.errors import Refused, listed, nearest, quoted

Roles = dict[str, list[str]]  # for each role, the columns that are joined to fill it

# The names that columns usually have, likeliest first.
TEXTS = ("text", "sentence", "paragraph", "content", "review", "comment", "utterance", "tweet",
         "message", "document", "abstract", "body", "query", "question")  # fmt: skip
PAIRS = (("text", "text_pair"), ("sentence1", "sentence2"), ("sentence_1", "sentence_2"),
         ("premise", "hypothesis"), ("question1", "question2"), ("text1", "text2"),
         ("text_a", "text_b"), ("question", "sentence"))  # fmt: skip
LABELS = ("label", "labels")
CATEGORIES = ("category", "class", "intent", "target", "topic", "sentiment")
PROMPTS = ("prompt", "instruction", "question", "input")
RESPONSES = ("completion", "response", "answer", "output")
MESSAGES = ("messages", "conversations", "conversation")
CONTEXTS = ("context", "input")
SYSTEMS = ("system", "system_prompt")
SCORES = ("score", "similarity", "similarity_score", "relevance", "rating")
ANCHORS = ("anchor", "query", "question")
POSITIVES = ("positive", "passage", "document")
KNOWN_NAMES = frozenset(
    {*TEXTS, *LABELS, *CATEGORIES, *PROMPTS, *RESPONSES, *MESSAGES}
    | {name for pair in PAIRS for name in pair}
    | {"context", "system", "tools", "input_ids", "id"}
    | {"anchor", "positive", "negative", "passage", "score", "chosen", "rejected"}
)
_IDENTIFIER = re.compile(r"(.*_)?(id|idx|index|uuid)|unnamed.*|__index_level_\d+__")

OPTIONAL_ROLES = ("context", "system", "tools")  # which some rows or files may lack
ANSWER_ROLES = ("label", "score", "response", "chosen", "rejected")  # which predicting ignores
SINGLE_COLUMN_ROLES = ("label", "score", "messages", "tools", "input_ids")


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
        return set(self.required) <= set(roles) <= {*self.required, *self.optional}


@dataclass(frozen=True)
class Header:
    """What a task looks at to guess the roles of a file's columns."""

    sample: Chunk  # the first rows
    given: Roles  # the roles that the job sets
    free: list[str]  # the other columns, without row numbers and ids
    task_is_given: bool  # then a bolder guess is safe

    @classmethod
    def of(cls, sample: Chunk, given: Roles, group_by: str | None, task_is_given: bool) -> "Header":
        used = {folded(name) for name in [*names_in(given), group_by or ""]}
        free = [name for name in _without_ids(sample) if name not in used]
        return cls(sample, given, free, task_is_given)

    def only(self, names: Iterable[str]) -> list[str]:
        """The one free column among `names`, as a list. Empty if there is none, or several."""
        return only_one(self.free, names)

    def holds_lists(self, names: list[str]) -> bool:
        return bool(names) and any(
            isinstance(cell, list) for cell in self.sample.cells(names[0])[:20]
        )

    def prompt(self, names: Iterable[str]) -> list[str]:
        """Like `only`, but beside another such column `input` is the context, as in Alpaca."""
        present = [name for name in names if name in self.free]
        return self.only([name for name in present if name != "input"] or present)

    def beside_prompt(self, prompt: list[str]) -> Roles:
        """The context and the system prompt that go with a prompt's column."""
        contexts = [name for name in CONTEXTS if [name] != prompt]
        systems = [name for name in SYSTEMS if [name] != prompt]
        return {"context": self.only(contexts), "system": self.only(systems)}


def only_one(columns: list[str], names: Iterable[str]) -> list[str]:
    """The one of `names` that is among `columns`, as a list. Empty if none is, or several are."""
    present = [name for name in names if name in columns]
    return present if len(present) == 1 else []


def names_in(roles: Roles) -> list[str]:
    return [name for names in roles.values() for name in names]


def without_empty(roles: Roles) -> Roles:
    return {role: names for role, names in roles.items() if names}


def without_answers(roles: Roles) -> Roles:
    return {role: names for role, names in roles.items() if role not in ANSWER_ROLES}


def format_roles(roles: Roles) -> str:
    """Writes roles as the value of `data.columns`."""
    entries = []
    for role, names in roles.items():
        value = ", ".join(_yaml_word(name) for name in names)
        entries.append(f"{role}: {value}" if len(names) == 1 else f"{role}: [{value}]")
    return "{" + ", ".join(entries) + "}"


def find_texts(sample: Chunk, trained: list[str] | None, key: str) -> list[str]:
    """The columns of a file that holds bare texts: those trained on, or one of a usual name."""
    if trained and all(folded(name) in sample.columns for name in trained):
        return trained
    columns = _without_ids(sample)
    usual = dict.fromkeys((*TEXTS, *ANCHORS, *POSITIVES, "context"))
    for candidates in (["text"], usual, columns):
        texts = only_one(columns, candidates)
        if texts:
            return texts
    raise Refused(
        f"{key}: {sample.file} has the columns {listed(sample.columns)}, and which holds the texts "
        "is in doubt. Name that column text."
    )


def missing_optional(sample: Chunk, given: Roles) -> set[str]:
    """Optional columns that would be used, but that the first rows don't have. Later rows may."""
    if {"response", "messages", "chosen"} & set(given):
        names = [name for role in OPTIONAL_ROLES for name in given.get(role, ())]
    elif set(sample.columns) & {*RESPONSES, *MESSAGES, "chosen"}:
        names = [*CONTEXTS, *SYSTEMS, "tools", *names_in(given)]
    else:
        names = []
    return {folded(name) for name in names} - set(sample.columns)


def require(sample: Chunk, roles: Roles, *, optional: Iterable[str] = ()) -> None:
    """Refuses a file that lacks a column in use."""
    if len(sample.faults) == len(sample):
        fault = sample.faults[0]
        raise Refused(f"{sample.where(0)}: {fault.cause}. {fault.fix}.")
    if not sample.columns:
        raise Refused(f"{sample.file} has no columns. Check that it is the file you meant.")
    for role, names in roles.items():
        missing = [name for name in names if folded(name) not in sample.columns]
        if missing and role not in optional:
            raise _no_such_column(sample, role, missing[0])


def _no_such_column(sample: Chunk, role: str, name: str) -> Refused:
    hint = nearest(name, sample.columns)
    if name.isdecimal():
        hint = " Numbers count from 1, in a table whose roles are all given by number."
    key = role if role.startswith(("data.", "--")) else f"data.columns.{role}"
    return Refused(
        f"{sample.file} has no column {quoted(name)} for {key}; it has "
        f"{listed(sample.columns)}.{hint} Correct the key or the file's header."
    )


def _without_ids(sample: Chunk) -> list[str]:
    return [name for name in sample.columns if not _IDENTIFIER.fullmatch(name)]


def _yaml_word(name: str) -> str:
    is_plain = re.fullmatch(r"\w+", name) and name != "null"
    return name if is_plain else json.dumps(name)
