"""Infers the unit in which a file's entity spans give their start and end offsets.

Python counts characters (code points), as spaCy, Prodigy and today's Label Studio do. JavaScript
counts UTF-16 units, of which an emoji has two, and so do Doccano, NER Annotator and early versions
of Label Studio. Doccano can also count graphemes, and a browser may turn CRLF into one character.
No file says which it has, so each way is tried, and judged by where it puts the spans.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from enum import Enum
from typing import NamedTuple

import regex

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
TWO_UNITS = re.compile("[\U00010000-\U0010ffff]")  # most emoji, and rare letters
MAX_DOUBTFUL_SPANS = 2000  # After this many ambiguous spans, the rest of a file is not read.
MAX_COUNTED_CHARACTERS = 2**20  # Character pairs are counted in this much text.
MIN_Z_SCORE = 3
# How badly a span fits its place. People often select a space too, and seldom half a word.
TAKES_SPACE = 1
CUTS_WORD = 2
IMPOSSIBLE = 6
_JOINED = regex.compile(rf"[\w--[{UNSPACED}]]{{2}}|.\p{{M}}", regex.VERSION1)
_COUNTED_VARIOUSLY = regex.compile(r"\r\n|[\U00010000-\U0010ffff\p{M}\u200c\u200d]")
_UNSPACED_PAIR = regex.compile(rf"[{UNSPACED}]{{2}}")


class Counting(Enum):
    """The units in which a span's offsets may be counted, with the likeliest first."""

    CHARACTERS = "characters"
    UTF16 = "UTF-16 units"
    CHARACTERS_WITHOUT_CR = "characters, with CRLF as one"
    UTF16_WITHOUT_CR = "UTF-16 units, with CRLF as one"
    GRAPHEMES = "graphemes"


class Written(NamedTuple):
    """A span as the file has it."""

    start: int
    end: int
    label: str
    marked: str | None  # the entity's text, which some tools write too


class Decision(NamedTuple):
    """The unit of offsets that was chosen for a file, and whether the file's content proved it."""

    counting: Counting = Counting.CHARACTERS
    is_certain: bool = True


class Text:
    """Finds spans in one text, under any way of counting."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._indices: dict[Counting, dict[int, int]] = {}
        # Only these units can give different results in this text.
        self.countings = (
            list(Counting) if _COUNTED_VARIOUSLY.search(text) else [Counting.CHARACTERS]
        )

    def locate(self, span: Written, counting: Counting) -> tuple[int, int] | None:
        """Return a span's place in characters, or None if the text has no such place."""
        start, end = span.start, span.end
        if counting is not Counting.CHARACTERS and counting in self.countings:
            if counting not in self._indices:
                self._indices[counting] = _indices(self.text, counting)
            start, end = (self._indices[counting].get(offset, -1) for offset in (start, end))
        return (start, end) if 0 <= start < end <= len(self.text) else None

    def entity(self, span: Written, counting: Counting) -> str | None:
        """Return the text that a span covers, without white space at its ends."""
        place = self.locate(span, counting)
        return self.text[slice(*place)].strip() if place else None

    def has_marked_text(self, span: Written, counting: Counting) -> bool:
        """Return whether a span covers the text that the file gives for it.

        White space is ignored, since Label Studio escapes line breaks and merges spaces.
        """
        entity = self.entity(span, counting)
        if entity is None or span.marked is None:
            return False
        own, marked = (each.replace("\\n", "\n").split() for each in (entity, span.marked))
        return own == marked

    def misfits(self, span: Written, counting: Counting) -> int:
        """Score how badly a span fits the text if its offsets are in this unit; 0 is best.

        An end that cuts a word or takes in white space is penalised, and an impossible span more
        so.
        """
        place = self.locate(span, counting)
        if place is None:
            return IMPOSSIBLE
        if span.marked is not None:
            return 0 if self.has_marked_text(span, counting) else IMPOSSIBLE
        start, end = place
        cuts = sum(bool(_JOINED.fullmatch(pair)) for pair in self.pairs_at(place))
        spaces = self.text[start].isspace() + self.text[end - 1].isspace()
        return CUTS_WORD * cuts + TAKES_SPACE * spaces

    def pairs_at(self, place: tuple[int, int]) -> list[str]:
        """Return the two characters around each end of a span."""
        return [self.text[max(0, index - 1) : index + 1] for index in place]


def _indices(text: str, counting: Counting) -> dict[int, int]:
    """Map each offset that lies between two characters to the index of the second."""
    if counting is Counting.GRAPHEMES:
        starts = [match.start() for match in regex.finditer(r"\X", text)]
        return dict(enumerate([*starts, len(text)]))
    widths = [1] * len(text)
    if counting in (Counting.UTF16, Counting.UTF16_WITHOUT_CR):
        for match in TWO_UNITS.finditer(text):
            widths[match.start()] = 2
    if counting in (Counting.CHARACTERS_WITHOUT_CR, Counting.UTF16_WITHOUT_CR):
        for match in re.finditer("\r\n", text):
            widths[match.start() + 1] = 0
    return {offset: index for index, offset in enumerate(itertools.accumulate(widths, initial=0))}


class _Evidence:
    """Collects the spans whose text depends on the unit of offsets, and data to judge them by."""

    def __init__(self, rows: Iterable[tuple[str, list[Written]]]) -> None:
        self._doubtful: list[tuple[Text, Written]] = []
        self._known: set[tuple[str | None, str]] = set()  # entities that are in no doubt
        self._characters: Counter[str] = Counter()
        self._pairs: Counter[str] = Counter()
        counted = 0
        for content, spans in rows:
            text = Text(content)
            for span in spans:
                entities = {text.entity(span, counting) for counting in text.countings}
                if len(entities) > 1:
                    self._doubtful.append((text, span))
                else:
                    self._known.add((entities.pop(), span.label))
            if counted < MAX_COUNTED_CHARACTERS and not content.isascii():
                counted += len(content)
                self._characters.update(content)
                self._pairs.update(_UNSPACED_PAIR.findall(content, overlapped=True))
            if len(self._doubtful) >= MAX_DOUBTFUL_SPANS:
                break

    def compare(self, first: Counting, second: Counting) -> Counting | None:
        """Return the unit of offsets that fits the file better, or None if it doesn't tell."""
        gains = []  # for each span, how much better the second unit fits
        first_misfits = second_misfits = 0
        for text, span in self._differing(first, second):
            gains.append(self._cost(text, span, first) - self._cost(text, span, second))
            first_misfits += text.misfits(span, first)
            second_misfits += text.misfits(span, second)
        # Many weak signs decide if chance can't explain them, and else a few strong ones.
        if abs(sum(gains)) > MIN_Z_SCORE * math.hypot(*gains):
            return second if sum(gains) > 0 else first
        if 2 * second_misfits < first_misfits:
            return second
        return first if 2 * first_misfits < second_misfits else None

    def _differing(self, first: Counting, second: Counting) -> Iterator[tuple[Text, Written]]:
        for text, span in self._doubtful:
            if text.entity(span, first) != text.entity(span, second):
                yield text, span

    def _cost(self, text: Text, span: Written, counting: Counting) -> float:
        """Score how implausible a span is in this unit. An entity seen elsewhere scores lower."""
        place = text.locate(span, counting)
        cohesion = sum(map(self._cohesion, text.pairs_at(place))) if place else 0.0
        is_known = bool(place) and (text.entity(span, counting), span.label) in self._known
        return text.misfits(span, counting) + cohesion - is_known

    def _cohesion(self, pair: str) -> float:
        """Return how likely two characters are to be within one word, from 0 to 1.

        In a script without spaces, characters that mostly occur together form a word. The result is
        their Dice coefficient, without the occurrence that is asked about.
        """
        together = self._pairs[pair] - 1
        if together <= 0:
            return 0.0
        return 2 * together / sum(self._characters[character] - 1 for character in pair)


def decide(rows: Iterable[tuple[str, list[Written]]], usual: Counting) -> Decision:
    """Infer the unit of a file's span offsets from its texts and their spans.

    If these don't tell characters from UTF-16 units, `usual` is chosen.
    """
    evidence = _Evidence(rows)
    shown = evidence.compare(Counting.CHARACTERS, Counting.UTF16)
    decision = Decision(shown or usual, is_certain=shown is not None)
    for rare in (Counting.CHARACTERS_WITHOUT_CR, Counting.UTF16_WITHOUT_CR, Counting.GRAPHEMES):
        if evidence.compare(decision.counting, rare) is rare:
            decision = Decision(rare)
    return decision
