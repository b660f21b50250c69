"""The arguments of `predict` and `chat`, checked before any model is read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tunewell.errors import Refused, quoted


@dataclass(frozen=True)
class Decoding:
    """The settings with which a language model generates. A temperature of 0 is greedy."""

    max_new_tokens: int | None = None  # None leaves it to the model
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if self.max_new_tokens is not None and self.max_new_tokens < 1:
            raise Refused("max_new_tokens counts from 1. Give a larger number.")
        if not 0 <= self.temperature < math.inf:
            raise Refused(f"The temperature can't be {self.temperature}. Give 0 or more.")
        if not 0 < self.top_p <= 1:
            raise Refused(f"top_p can't be {self.top_p}. Give a share above 0, up to 1.")
        if self.top_p < 1 and not self.temperature:
            raise Refused("top_p would have no effect without sampling. Give a temperature too.")


class Options:
    """The checked options of `predict`, most of which `Model.predict` describes."""

    def __init__(
        self,
        keep: Sequence[str],
        top_k: int | None,
        decoding: Decoding,
        side: str | None,
        shows_progress: bool = True,
        streams: bool = False,
    ) -> None:
        if top_k is not None and top_k < 1:
            raise Refused("top_k counts from 1. Give a larger number.")
        if side not in (None, "query", "passage"):
            raise Refused(f"The side can't be {quoted(side)}. Give query or passage.")
        self.keep = [keep] if isinstance(keep, str) else list(keep)
        self.top_k, self.decoding, self.side = top_k, decoding, side
        self.shows_progress = shows_progress
        self.streams = streams  # whether someone sees each result as it comes
