"""Finds queries, with their positives and negatives, for embedding models and rerankers."""

import itertools
import re

from tunewell.data import columns
from tunewell.data.columns import Header, Roles, Shape
from tunewell.data.rows import Chunk
from tunewell.tasks.detect.base import ColumnDetector

RANKING_SHAPE = Shape(("anchor", "positive"), optional=("negative",))
NEGATIVES = r"(hard_)?neg(ative)?(s|_?\d+|_passages|_ctxs|_texts?)?"  # matches a column's name
MIN_DISTINCT_TEXTS = 5  # A column with fewer is not suggested as the anchor or the positive.


class EmbedDetector(ColumnDetector):
    """Finds pairs, triplets or scored pairs."""

    drops_scores_of_one = True

    def guess_roles(self, header: Header) -> Roles:
        return header.given if self.fits(header.given) else _guess_pairs(header)

    def suggest_roles(self, names: list[str], sample: Chunk) -> list[Roles]:
        # A column of a few recurring values would leave the rows without negatives.
        fewest = min(MIN_DISTINCT_TEXTS, len(sample))
        names = [name for name in names if len(set(map(str, sample.cells(name)))) >= fewest]
        if not names:
            return []
        usual = [name for name in (*columns.ANCHORS, *columns.PROMPTS) if name in names]
        anchor = next(iter(usual), names[0])
        return [{"anchor": [anchor], "positive": [name]} for name in names if name != anchor][:3]


class RerankerDetector(ColumnDetector):
    """Finds queries with their passages, if the job or the columns' names say that they are."""

    def guess_roles(self, header: Header) -> Roles:
        roles = header.given if self.fits(header.given) else _guess_pairs(header)
        is_named = bool(header.given or "negative" in roles or header.only(columns.POSITIVES))
        return roles if self.fits(roles) and is_named else {}


def _guess_pairs(header: Header) -> Roles:
    """Find an anchor and a positive by their names, with any negatives or else a score."""
    given = header.given
    score = header.only(columns.SCORES)
    if not score and header.task_is_given:
        score = header.only(columns.LABELS)
    negatives = [name for name in header.free if re.fullmatch(NEGATIVES, name)]
    others = [name for name in header.free if name not in score + negatives]

    pairs = list(itertools.product(columns.ANCHORS, columns.POSITIVES))
    if score or header.task_is_given:
        pairs += columns.PAIRS
    if header.task_is_given:
        # Now a question with its answer will do as a pair, and so will a file's only two columns.
        questions = columns.ANCHORS + columns.PROMPTS
        answers = ("context", *columns.RESPONSES)
        pairs += itertools.product(questions, answers)
        if len(others) == 2 and not given:
            pairs.append((others[0], others[1]))
    for anchor, positive in pairs:
        roles = {"anchor": [anchor], "positive": [positive]} | given
        if set(columns.names_in(roles)) <= {*others, *columns.names_in(given)}:
            if len(roles) == 2 and negatives:
                roles["negative"] = negatives
            elif len(roles) == 2 and score:
                roles["score"] = score
            return roles
    return {}
