"""Turns the names of a classifier's labels into one more row each for its fitted head.

A name such as `card_arrival` describes its class about as well as one of its texts does, which
matters if the class has only a few. Names that say nothing about the texts are left out.
"""

import re

import torch
import torch.nn.functional as F
from torch import Tensor

from tunewell.training.frozen.regression import Rows

# Names are used if their `agreement` with the rows is at least this. By chance it would be 0.5.
LEAST_AGREEMENT = 0.6
_BETWEEN_WORDS = re.compile(r"[\s_./:-]+|(?<=[a-z])(?=[A-Z])")


def as_text(name: str) -> str:
    """Spell a name such as `card_arrival` or `CardArrival` as words: `card arrival`."""
    return " ".join(_BETWEEN_WORDS.split(name)).strip().lower() or name


def are_codes(names: list[str]) -> bool:
    """Tell whether names are codes such as `3`, `B` or `LABEL_3`, which fit only by chance."""
    words = {re.sub(r"[\W\d_]|\b[a-z]\b", "", as_text(name)) for name in names} - {""}
    return 2 * len(words) <= len(names)


def agreement(rows: Rows, names: Tensor) -> float:
    """Return the chance that a row is nearer to the name of its own class than to another's.

    `names` are the names' features, as [classes, features].
    """
    # Texts differ from names in their style, so each kind is centred on its own mean.
    similarity = (rows.features - rows.features.mean(0)) @ F.normalize(names - names.mean(0)).T
    is_own = F.one_hot(rows.labels.long(), len(names)) if rows.kind == "single" else rows.labels
    # With the classes in order of similarity, count the others that come before each own class.
    is_own = is_own.bool().gather(1, similarity.argsort(dim=1, stable=True))
    beaten = (~is_own).cumsum(1)[is_own].sum()
    pairs = (is_own.sum(1) * (~is_own).sum(1)).sum()
    return float(beaten / pairs.clamp(min=1))


def with_names(rows: Rows, names: Tensor) -> Rows:
    """Add a row for each class, whose features are those of its name: [classes, features]."""
    labels = torch.arange(len(names)) if rows.kind == "single" else torch.eye(len(names))
    return Rows(
        torch.cat([rows.features, names]),
        torch.cat([rows.labels, labels.to(rows.labels.dtype)]),
        torch.cat([rows.weights, rows.weights.new_ones(len(names))]),
        rows.kind,
        rows.outputs,
    )
