"""Finds lists of words with their tags, or texts with their spans, among a file's columns."""

from collections.abc import Mapping

from tunewell.data import columns
from tunewell.data.columns import Header, Roles
from tunewell.data.labels import spans
from tunewell.data.labels.word_lists import list_of
from tunewell.data.rows import BadRow
from tunewell.tasks.detect.base import ColumnDetector

# The usual names of the columns, likeliest first.
TOKENS = ("tokens", "words")
TAGS = ("ner_tags", "tags", "ner", "labels", "label", "pos_tags", "upos", "pos")
SPANS = ("spans", "entities", "ents", "label", "labels", "annotations", "completions", "ner")


class TagDetector(ColumnDetector):
    """Finds lists of words with a tag for each, or texts with spans of characters."""

    def guess_roles(self, header: Header) -> Roles:
        if self.fits(header.given):
            return header.given
        return _guess_word_lists(header) or _guess_spans(header)

    def answer_role(self, trained: Roles) -> None:
        return None

    def guess_inputs(self, header: Header) -> Roles:
        given = columns.without_answers(header.given)
        tokens = header.first(TOKENS)
        if not given and tokens and not header.holds_objects(tokens):
            return {"tokens": tokens}
        return given or columns.without_empty({"text": header.first(["text", "data.text"])})

    def can_split(self, roles: Roles) -> bool:
        return True

    def wins(self, header: Header, roles: Roles, rivals: Mapping[str, Roles]) -> bool:
        """A classifier can't learn a label column that holds spans, or a tag for each word."""
        answers = roles.get("tags") or roles.get("spans")
        return answers == rivals.get("classify", {}).get("label")


def _guess_word_lists(header: Header) -> Roles:
    """Find a column of word lists, and the first column that has a tag for each word."""
    given = header.given
    tokens = given.get("tokens") or header.first(TOKENS)
    if not tokens or "spans" in given or "text" in given:
        return {}
    if "tags" in given:
        return given | {"tokens": tokens}
    candidates = [name for name in TAGS if name in header.free]
    if header.task_is_given:
        candidates += header.free
    for name in candidates:
        if name != tokens[0] and _has_tags(header, tokens[0], name):
            return given | {"tokens": tokens, "tags": [name]}
    return {}


def _guess_spans(header: Header) -> Roles:
    """Find a column of spans, and the text that they mark. The result may be incomplete."""
    given = header.given
    marked = given.get("spans") or [
        name
        for name in SPANS
        if name in header.free and any(map(spans.holds_spans, header.sample.cells(name)))
    ]
    others = [name for name in header.free if name not in marked]
    text = (
        given.get("text")
        or header.first(["text", "data.text", "data"])
        or header.only(columns.TEXTS)
        or header.only(others)
    )
    return columns.without_empty(given | {"text": text, "spans": marked[:1]})


def _has_tags(header: Header, tokens: str, column: str) -> bool:
    """Return whether most rows have as many items in `column` as in the column `tokens`."""
    pairs = list(zip(header.sample.cells(tokens), header.sample.cells(column), strict=True))[:100]
    try:
        lengths = [(len(list_of(a, "tokens")), len(list_of(b, "tags"))) for a, b in pairs]
    except BadRow:
        return False
    fitting = [words == tags for words, tags in lengths if tags]
    return 2 * sum(fitting) >= len(fitting) and any(tags > 1 for _, tags in lengths)
