"""Warns about columns and message fields that a job doesn't read, but that seem to matter."""

import difflib
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tunewell.data import columns
from tunewell.data.columns import Roles
from tunewell.data.rows import Chunk, folded, is_filled
from tunewell.errors import Refused, quoted


class _Kind(NamedTuple):
    """A pattern of column names, with what such a column probably holds and how to use it."""

    pattern: str  # a regular expression for the normalised column name
    content: str
    role: str | None = None  # the key of `data.columns` that could read such a column
    topic: str | None = "generation"  # the kind of head that it matters to, or None for all
    advice: str = ""  # what to tell the user if no role can read the column


_MEDIA = r"(.*_)?(image|img|photo|picture|video|audio|pixel_value)s?(_.*|\d+)?"
_KINDS = (
    _Kind(_MEDIA, "images or sound", topic=None),
    _Kind(r"(.*_)?(history|turns|dialog(ue)?|messages|conversations?)", "earlier turns", "history"),
    _Kind(r"system(_.*)?", "a system prompt", "system"),
    _Kind(r"contexts?|inputs?|passages?|documents", "a context", "context"),
    _Kind(r"tools|functions", "tools", "tools"),
    _Kind(r"(.*_)?template_kwargs", "what belongs in data.template_args"),
    _Kind(
        r"(.*_)?(reason(ing)?|think(ing)?|thoughts?|cot|rationale)(_.*)?", "reasoning", "response"
    ),
    _Kind(
        r"labels?|(.*_)?kto(_.*)?|thumbs?(_.*)?"
        r"|(is_)?(good|correct|accepted|desirable|preferred|safe|helpful|valid|liked)",
        "a mark of how good an answer is",
        "label",
    ),
    # Grades, and marks for which true means bad, can't be the label.
    _Kind(
        r"(.*_)?(ratings?|rewards?|scores?|grade|stars|(up|down)?votes?|feedback|quality|verdict"
        r"|helpfulness|correctness|coherence|honesty|truthfulness|safety|toxicity)"
        r"|(is_)?(bad|wrong|incorrect|unsafe|toxic|harmful|flagged|hallucinat.*)|rejected(_.*)?",
        "a mark of how good an answer is",
        advice="Bad answers are learned like good ones, so remove their rows first.",
    ),
    _Kind(r"(.*_)?(masks?|weights?)|train(able|_on.*)?", "a mask or a weight", topic=None),
    _Kind(r"(.*_)?neg(ative)?s?(_.*|\d+)?", "negatives", "negative", "retrieval"),
    _Kind(r"labels?|(.*_)?scores?", "how well the texts match", "score", "retrieval"),
    _Kind(
        r"text_?(pair|b|2)|sentence_?2|hypothesis", "a second text", "text_pair", "classification"
    ),
    _Kind(
        r"aspect(_.*)?|target(_(entity|term|word))?|entity|term|claim",
        "what the label is about",
        "text_pair",
        "classification",
    ),
    _Kind(r"unnamed_(?!1$)\d+", "the rest of a text that lacks its quotes", topic=None),
)
_OPTIONAL_NAMES = ("context", "input", "system", "history", "tools", "negative")
_PLACEHOLDER = re.compile(r"<(image|video|audio)>")


def warnings(
    unread: Iterable[str],
    roles: Roles,
    topics: tuple[str, ...],
    fits: Callable[[Roles], bool],
    ignored: list[str],
    key: str,
) -> list[str]:
    """Return a warning for each of the `unread` names that looks as if it matters.

    Args:
        unread: Normalised names of columns, and of fields as `COLUMN.FIELD`.
        roles: The columns that are read.
        topics: The `column_topics` of the model's head.
        fits: Whether the task can train on a set of roles.
        ignored: The job's `data.ignore_columns`.
        key: The job key that holds the roles.
    """
    silenced = set(map(folded, ignored))
    kinds = {name: _kind_of(name, topics) for name in unread if name not in silenced}
    doubtful = {name: kind for name, kind in kinds.items() if kind}
    silence = columns.list_override("data.ignore_columns", [*ignored, *doubtful])
    messages = []
    for name, kind in doubtful.items():
        fix = f"If that is meant, set {silence}."
        if kind.advice:
            fix = f"{kind.advice} If all are good, set {silence}."
        if kind.role and "." not in name:
            # Reasoning goes before the response, and negatives beside the others.
            wider = roles | {kind.role: [name, *roles.get(kind.role, ())]}
            may_join = kind.role not in roles or kind.role in ("response", "context", "negative")
            if may_join and fits(wider):
                fix = f"To read it, set {columns.columns_override(wider, key)}; else {silence}."
        messages.append(f"{quoted(name)} is not read, though it may hold {kind.content}. {fix}")
    return messages


def _kind_of(name: str, topics: tuple[str, ...]) -> _Kind | None:
    """Return the entry of `_KINDS` that a column's name matches, allowing for typos, or None."""
    field = name.rpartition(".")[2]
    for spelling in (field, *difflib.get_close_matches(field, _OPTIONAL_NAMES, 1, 0.8)):
        for kind in _KINDS:
            if kind.topic in (None, *topics) and re.fullmatch(kind.pattern, spelling):
                return kind
    return None


def refuse_media(sample: Chunk, roles: Roles, ignored: list[str]) -> None:
    """Refuse texts that refer to their row's images, since the model would never see those."""
    names = [name for name in sample.columns if re.fullmatch(_MEDIA, name)]
    media = [name for name in names if any(map(is_filled, sample.cells(name)))]
    if not set(media) - set(map(folded, [*ignored, *columns.names_in(roles)])):
        return
    for position, cells in enumerate(sample.rows(roles)):
        placeholder = _PLACEHOLDER.search(str(cells))
        if placeholder:
            silence = columns.list_override("data.ignore_columns", [*ignored, *media])
            raise Refused(
                f"{sample.where(position)}: {placeholder[0]} stands for a file in {media[0]}, and "
                "this job reads text only. Images need task=sft, a vision-language model and "
                f"data.columns.image. To train on the bare text, set {silence}."
            )
