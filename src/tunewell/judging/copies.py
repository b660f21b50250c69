"""Finds duplicates among scored rows, so that an interval counts them as one observation."""

from collections import Counter

import numpy as np
import xxhash

from tunewell.data.examples import Examples
from tunewell.errors import plural


def originals_of(examples: Examples) -> np.ndarray:
    """Returns for each example the position of the first one with the same input and answer."""
    originals = np.arange(len(examples))
    texts = examples.column("texts")
    labels = examples.column("labels")
    _, inputs, counts = np.unique(texts, return_inverse=True, return_counts=True)
    first: dict[tuple[object, ...], int] = {}
    for position in np.flatnonzero(counts[inputs] > 1).tolist():
        (example,) = examples.take([position])
        parts = [example.tokens, *example.fields.values()]
        content = xxhash.xxh3_64_intdigest(b"".join(part.tobytes() for part in parts))
        digests = [file.digest for file in example.media]
        key = (texts[position], labels[position], content, *digests)
        originals[position] = first.setdefault(key, position)
    return originals


def observations(originals: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return an observation number from 0 up for each scored row. Duplicates share one.

    Args:
        originals: For each example, the position of its first occurrence, from `originals_of`.
        positions: For each row, its example's position. One example can give several rows, such
            as the replies of a conversation, and those are not duplicates of each other.
    """
    seen: Counter[int] = Counter()
    numbers: dict[tuple[int, int], int] = {}
    result = []
    for position, original in zip(positions.tolist(), originals[positions].tolist(), strict=True):
        result.append(numbers.setdefault((original, seen[position]), len(numbers)))
        seen[position] += 1
    return np.array(result, np.int64)


def count(observed: np.ndarray) -> int:
    """Count the rows that duplicate an earlier one, given each row's observation number."""
    return len(observed) - len(np.unique(observed))


def note(observed: np.ndarray) -> str | None:
    """Return a message about duplicates among the scored rows, or None if there are none."""
    copies = count(observed)
    if not copies:
        return None
    return (
        f"The {len(observed):,} scored rows hold only "
        f"{plural(len(observed) - copies, 'different row')}. The score counts every copy, while "
        "its interval takes a row and its copies as one observation."
    )
