"""The arguments of `predict`, checked before any model is read."""

from collections.abc import Sequence

from tunewell.errors import Refused, quoted


class Options:
    def __init__(
        self,
        keep: Sequence[str],
        top_k: int | None,
        max_new_tokens: int,
        side: str | None,
        shows_progress: bool = True,
    ) -> None:
        if (top_k is not None and top_k < 1) or max_new_tokens < 1:
            raise Refused("top_k and max_new_tokens count from 1. Give a larger number.")
        if side not in (None, "query", "passage"):
            raise Refused(f"The side can't be {quoted(side)}. Give query or passage.")
        self.keep = [keep] if isinstance(keep, str) else list(keep)
        self.top_k, self.max_new_tokens, self.side = top_k, max_new_tokens, side
        self.shows_progress = shows_progress
