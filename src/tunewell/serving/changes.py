"""What happened to an input on its way into the model, and `predict`'s warnings about it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tunewell.data.checks.remarks import Tally
from tunewell.data.checks.survey import Cuts, percent
from tunewell.data.rows import Chunk, Remark
from tunewell.errors import plural
from tunewell.serving.rejection import Rejected


@dataclass
class Changes:
    """How one input differs from what the model has read of it."""

    tokens: int  # that the model has read
    lost_tokens: int = 0  # to truncation
    remarks: list[Remark] = field(default_factory=list)  # such as about unknown characters


def warnings_about(inputs: Sequence[Changes], max_length: int) -> list[str]:
    """Return one warning of each kind for all the inputs of a request."""
    cuts = Cuts()
    chunk = Chunk("the request", "input", list(range(1, len(inputs) + 1)), {})
    for position, changes in enumerate(inputs):
        cuts.add(np.array([changes.tokens]), np.array([changes.lost_tokens]))
        for remark in changes.remarks:
            chunk.remark(position, remark)
    tally = Tally()
    tally.add(chunk, 0)
    warnings = []
    if cuts.rows:
        warnings.append(
            f"{plural(cuts.rows, 'input')} had to be cut to {max_length:,} tokens, which loses "
            f"{percent(cuts.share)} of all tokens. Start the server with a larger "
            'data.max_length, or send "truncate": false to have long inputs refused.'
        )
    return warnings + tally.warnings([chunk.file])


def refuse_truncated(inputs: Sequence[Changes]) -> None:
    """Reject a request if any of its inputs had to be truncated."""
    if any(changes.lost_tokens for changes in inputs):
        raise Rejected(
            413, "An input is longer than the model reads. Shorten it, or set truncate to true."
        )
