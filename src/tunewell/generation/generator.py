"""The interface through which all of tunewell generates text: prompts in, completions out.

A prompt carries all of its own settings, and reports its progress through its own callbacks. So a
generator is free to batch prompts as it likes, and to run the model wherever it likes.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

if TYPE_CHECKING:
    from tunewell.data.media.base import MediaFile
    from tunewell.models.spec import ModelSpec

# "stop": the model chose a stop token. "length": it reached `max_new_tokens` or the model's length
# limit. "cancelled": the prompt's `on_token` returned False.
FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True)
class Sampling:
    """How a prompt's tokens are drawn. The seed alone fixes the draws, whatever the batch holds."""

    temperature: float
    seed: int
    top_p: float = 1.0
    top_k: int | None = None
    min_p: float = 0.0  # as a share of the likeliest token's probability


@dataclass(frozen=True)
class Completion:
    """The tokens that were generated for one prompt, and why there are no more."""

    tokens: list[int]  # without the stop token
    finish_reason: FinishReason
    stop_token: int | None = None  # set if the reason is "stop"

    @property
    def tokens_with_stop(self) -> list[int]:
        """The tokens, followed by the stop token if the model chose one."""
        if self.stop_token is None:
            return self.tokens
        return [*self.tokens, self.stop_token]


@dataclass(frozen=True)
class Prompt:
    """One request to a generator: a prompt's token ids, and how to continue them."""

    ids: list[int]
    max_new_tokens: int | None  # None is the generator's default
    stop_ids: Sequence[int] = ()  # the chat template's; the generator adds the model's own
    sampling: Sampling | None = None  # None is greedy decoding
    media: tuple[MediaFile, ...] = ()
    repetition_penalty: float = 1.0  # as in transformers, for the prompt's and the new tokens
    # This is called with each new token. If it returns False, the completion is cancelled.
    on_token: Callable[[int], bool] | None = None
    # This is called as soon as the completion is done, while the rest of its batch may go on.
    on_finish: Callable[[Completion], None] | None = None


class Generator(Protocol):
    """Generates completions, for evaluation, rollouts, `predict`, `chat` and `serve` alike.

    Example:
        prompt = Prompt(ids, max_new_tokens=64, stop_ids=renderer.stop_ids)
        (completion,) = generator.generate([prompt])
    """

    def generate(self, prompts: Sequence[Prompt]) -> Iterator[Completion]:
        """Yield one completion for each prompt, in the prompts' order."""


def length_limit(spec: ModelSpec) -> int:
    """Return the most tokens that a model takes, or a huge number if it has no limit."""
    return spec.length_limit or sys.maxsize


def max_prompt_tokens(spec: ModelSpec) -> int:
    """Return the length of the longest prompt that leaves a model room to generate a token."""
    if spec.config.is_encoder_decoder:  # Its completion is a sequence of its own.
        return length_limit(spec)
    return length_limit(spec) - 1
