"""Entities that begin or end within a word, such as `2x` and `50m` in `2x50m`.

A *piece* is a token of a word. A *cut* is a place between two pieces where an entity begins or
ends, and the cuts divide a word into its *parts*.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tunewell.data.encoding import text_hash
from tunewell.data.examples import Example
from tunewell.data.labels.spans import Span
from tunewell.data.rows import Remark
from tunewell.metrics.entities import OUTSIDE, Scheme
from tunewell.tasks.tag.words import Words

# Maps a word's number, and then an offset within that word, to the tag of the part that follows.
Cuts = dict[int, dict[int, str]]
# A word is cut only where a cut is this many times as likely as none. Otherwise a model that is
# unsure of a name would return half of it.
MIN_ODDS_OF_A_CUT = 10
# Parts of words are learned only if this share of some label's entities has a cut. Rarer cuts are
# mostly annotation slips, and a model that may cut words loses some whole ones.
MIN_SHARE_OF_CUTS = 0.05

_NO_TOKEN = Remark(
    "an entity is left out, as it gives no token", "If it matters, choose another model"
)
_OVERLAPS = Remark(
    "an entity is left out, as it overlaps a longer one", "A token can have only one tag"
)
_SHARES_TOKEN = Remark(
    "an entity is left out, as the model has one token for it and a part of its neighbour",
    "If it matters, put a space between them, or choose a model with smaller tokens",
)
_WITHIN_TOKEN = Remark(
    "an entity begins or ends within a word where the model's token can't be divided, so that end "
    "is moved to the token's edge",
    "Check that its offsets count from 0, or choose a model with smaller tokens",
)
_WITHIN_WORD = Remark(
    "an entity begins or ends within a word",
    "If that is a slip, correct its offsets, which count from 0 and end after the last character",
)


def tags_of_spans(text: str, spans: list[Span], words: Words) -> tuple[list[str], list[Remark]]:
    """Return a BIO tag for each piece, and remarks on spans that can't be learned as marked.

    Of two spans that overlap, the longer is kept. It also gets any token that two spans share.
    """
    pieces = words.pieces or words
    tags = [OUTSIDE] * len(pieces.starts)
    is_marked = np.zeros(len(text), bool)
    span_starts = {span.start for span in spans}
    span_ends = {span.end for span in spans}
    inner_starts = set(pieces.starts.tolist()) - set(words.starts.tolist())
    remarks = []
    for start, end, label in sorted(spans, key=lambda span: span.start - span.end):
        first = int(np.searchsorted(pieces.ends, start, side="right"))
        last = int(np.searchsorted(pieces.starts, end))
        free = [index for index in range(first, last) if tags[index] == OUTSIDE]
        remark = None
        if first >= last:
            remark = _NO_TOKEN
        elif is_marked[start:end].any():
            remark = _OVERLAPS
        elif not free:
            remark = _SHARES_TOKEN
        else:
            tags[free[0] : free[-1] + 1] = [f"B-{label}"] + [f"I-{label}"] * (len(free) - 1)
            is_marked[start:end] = True
            # Two entities that touch within a word are deliberate, but a lone end may be a slip.
            lone_ends = ({start} - span_ends) | ({end} - span_starts)
            if pieces.starts[first] < start or pieces.ends[last - 1] > end:
                remark = _WITHIN_TOKEN
            elif lone_ends & inner_starts:
                remark = _WITHIN_WORD
        if remark:
            remarks.append(Remark(remark.cause, remark.fix, (text[start:end],)))
    return tags, remarks


def tags_of_words(words: Words, tags: list[str]) -> list[str]:
    """Return the tag of each word's first piece, given the tags of all pieces."""
    if words.pieces is None:
        return tags
    return [tags[index] for index in np.searchsorted(words.pieces.starts, words.starts)]


class FurtherTokens(NamedTuple):
    """The pieces of a text that are not the first of their word. Each array has one item each."""

    tokens: np.ndarray  # their places among the text's tokens
    starts: np.ndarray  # in characters
    ends: np.ndarray  # of their words
    tags: np.ndarray
    are_cuts: np.ndarray  # whether a cut lies before them

    @classmethod
    def of(cls, words: Words, tags: list[str] | None) -> "FurtherTokens":
        """Collect the further tokens of a text. `tags` has a tag for every piece, or is None."""
        pieces = words.pieces or words
        owners = np.searchsorted(words.starts, pieces.starts, side="right") - 1
        further = np.flatnonzero(pieces.starts > words.starts[owners])
        own = np.array(tags or [OUTSIDE] * len(pieces.starts), object)
        are_cuts = [
            tag.startswith("B-") or (tag == OUTSIDE and before != OUTSIDE)
            for before, tag in zip(own[further - 1], own[further], strict=True)
        ]
        return cls(
            pieces.first_tokens[further],
            pieces.starts[further],
            words.ends[owners[further]],
            own[further],
            np.array(are_cuts, bool),
        )

    def within(self, start: int, end: int, token_limit: int) -> "FurtherTokens":
        """Keep the tokens between the characters `start` and `end`, and before `token_limit`."""
        first, last = np.searchsorted(self.starts, [start, end])
        last = min(last, np.searchsorted(self.tokens, token_limit))
        return FurtherTokens(*(values[first:last] for values in self))


def are_common(fields: Mapping[str, np.ndarray], names: list[str], scheme: Scheme) -> bool:
    """Return whether enough of some label's entities begin or end within a word to learn that.

    `fields` has the token fields of all training examples, and `names` the names of the classes.
    """
    # The tag before a cut is on the nearest token that has one, as a character may have several.
    tags = fields["tag"][fields["tag"] != 0]
    cuts = np.flatnonzero(fields["is_cut"][fields["tag"] != 0])
    beside_cuts = np.concatenate([tags[cuts - 1], tags[cuts]])
    for label in {scheme.parts(name)[1] for name in names} - {""}:
        opening = np.uint64(text_hash(f"B-{label}"))
        continuing = np.uint64(text_hash(f"I-{label}"))
        count = np.isin(beside_cuts, [opening, continuing]).sum()
        if count and count >= MIN_SHARE_OF_CUTS * (tags == opening).sum():
            return True
    return False


def widened(classes: np.ndarray, example: Example, outside: int | None) -> np.ndarray:
    """Keep only the classes at the words' first tokens, widening entities to whole words.

    `classes` has a class for each token, and `outside` is the class of words in no entity.
    """
    is_first = example.fields["word"] >= 0
    result = np.where(is_first, classes, -100)
    for place in np.flatnonzero(example.fields["is_cut"]):
        first = np.flatnonzero(is_first[:place])[-1]
        if result[first] == outside:
            result[first] = classes[place]
    return result


def with_predicted_cuts(
    tags: dict[int, str], example: Example, logits: np.ndarray, names: list[str], scheme: Scheme
) -> dict[int, str]:
    """Add the places where the model cuts a word to the predicted `tags` of the words.

    `tags` and the result map a token's index to a tag. `logits` is [tokens, classes], and `names`
    has the names of the classes.
    """
    classes = {name: index for index, name in enumerate(names)}
    best = logits.argmax(1).tolist()
    result = {}
    current = OUTSIDE
    for place in np.flatnonzero(example.fields["end"] > 0).tolist():
        if place in tags:
            current = result[place] = tags[place]
            continue
        continuing = classes.get(scheme.halves(current)[1], classes[current])
        gain = logits[place, best[place]] - logits[place, continuing]
        opens_part = scheme.parts(names[best[place]])[0] in (OUTSIDE, "B")
        if opens_part and gain > math.log(MIN_ODDS_OF_A_CUT):
            current = result[place] = names[best[place]]
    return dict(sorted((tags | result).items()))


def cuts_at(example: Example, tags: dict[int, str]) -> Cuts:
    """Convert tags at tokens within words to `Cuts`. `tags` maps a token's index to its tag."""
    numbers = example.fields["word"]
    starts = example.fields["start"]
    first_tokens = np.flatnonzero(numbers >= 0)
    cuts: Cuts = {}
    for place, tag in tags.items():
        first = first_tokens[np.searchsorted(first_tokens, place) - 1]
        cuts.setdefault(int(numbers[first]), {})[int(starts[place] - starts[first])] = tag
    return cuts


def divide(
    words: list[str], taggings: Sequence[tuple[list[str], Cuts]], scheme: Scheme
) -> tuple[list[str], list[list[str]]]:
    """Divide words wherever any tagging cuts them, so that the taggings can be compared.

    A tagging is a tag for each word, together with its cuts. Return the parts of the words, and
    each tagging's tags for those parts.
    """
    if not any(cuts for _, cuts in taggings):
        return words, [tags for tags, _ in taggings]
    parts = []
    results: list[list[str]] = [[] for _ in taggings]
    for number, word in enumerate(words):
        offsets = sorted({offset for _, cuts in taggings for offset in cuts.get(number, ())})
        parts += [word[start:end] for start, end in itertools.pairwise([0, *offsets, None])]
        for result, (tags, cuts) in zip(results, taggings, strict=True):
            result.append(tags[number])
            for offset in offsets:
                if offset in cuts.get(number, ()):
                    result.append(cuts[number][offset])
                else:  # Only the other tagging cuts here, so this one's tag covers both parts.
                    result[-1:] = scheme.halves(result[-1])
    return parts, results
