"""Reads a tagger's rows: a text with spans, or a list of words with tags."""

from dataclasses import dataclass, field

from tunewell.data.columns import Roles
from tunewell.data.encoding import Cells
from tunewell.data.labels import spans
from tunewell.data.labels.offsets import Decision
from tunewell.data.labels.spans import Span
from tunewell.data.labels.word_lists import list_of
from tunewell.data.rows import BadRow, Chunk, Pointless, Remark, folded, is_filled, joined
from tunewell.errors import plural


@dataclass
class TaggedText:
    """One row's input, with its tags or its spans if it has any."""

    text: str
    words: list[str] | None = None  # Set if the row is a list of words, which `text` joins.
    tags: list[str] | None = None  # One for each listed word, or else for each piece of the text.
    spans: list[Span] | None = None
    remarks: list[Remark] = field(default_factory=list)


def read_input(cells: Cells) -> TaggedText:
    """Read a row's text or its list of words, without any tags."""
    if "text" in cells:
        return TaggedText(joined(cells["text"], "text"))
    words = list_of(cells["tokens"][0], "tokens")
    if not words:
        raise BadRow("the list of tokens is empty", "Fill it in")
    return TaggedText(" ".join(words), words)


class TaggedTextReader:
    """Reads rows with their answers. With `may_lack_tags`, a row without any is not a fault."""

    def __init__(self, roles: Roles, *, may_lack_tags: bool) -> None:
        self._roles = roles
        self._may_lack_tags = may_lack_tags
        self._offset_units: dict[str, Decision] = {}  # by file

    def read(self, cells: Cells, chunk: Chunk) -> TaggedText:
        """Read one of the chunk's rows, with its tags or spans if the roles include them."""
        row = read_input(cells)
        if "spans" in cells:
            cell = cells["spans"][0]
            if cell is None and self._may_lack_tags:
                return row
            if self._roles["spans"] == ["annotations"] and not spans.parse_cell(cell):
                raise Pointless(spans.NOT_ANNOTATED)
            row.spans, row.remarks = spans.spans_of(cell, row.text, lambda: self._unit(chunk))
        elif row.words and "tags" in cells:
            cell = cells["tags"][0]
            if is_filled(cell) or not self._may_lack_tags:
                row.tags = self._read_tags(cell, len(row.words), chunk)
        return row

    def _read_tags(self, cell: object, words: int, chunk: Chunk) -> list[str]:
        """Read a tag for each of `words` words. Numbers become the names that the file declares."""
        declared = chunk.class_names.get(folded(self._roles["tags"][0]), [])
        names = {str(number): name for number, name in enumerate(declared)}
        tags = [names.get(tag, tag.strip()) for tag in list_of(cell, "tags")]
        if len(tags) != words or not all(tags):
            counts = f"{plural(words, 'token')} and {plural(sum(map(bool, tags)), 'tag')}"
            raise BadRow(f"the row has {counts}", "Give each token one tag")
        return tags

    def _unit(self, chunk: Chunk) -> Decision:
        """Decide, once for each file, what its spans' offsets count, such as characters."""
        if chunk.file not in self._offset_units:
            self._offset_units[chunk.file] = spans.decide_counting(chunk, self._roles)
        return self._offset_units[chunk.file]
