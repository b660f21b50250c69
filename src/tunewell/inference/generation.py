"""Turns the decoding options of `predict` and `chat` into prompts for the generator."""

from dataclasses import replace
from typing import Any

from tunewell.data.examples import Example
from tunewell.data.order import seed_of
from tunewell.generation.generator import Prompt, Sampling, max_prompt_tokens
from tunewell.generation.local import LocalGenerator
from tunewell.inference.options import Decoding

RAISE_THE_LIMIT = "Allow longer answers, as with --max-new-tokens 4096"


def prompt_of(example: Example, decoding: Decoding, number: int, stop_ids: Any = ()) -> Prompt:
    """Build the generator's prompt for a rendered example.

    `number` counts the rows or the turns of a chat, so that each gets random draws of its own.
    """
    sampling = None
    if decoding.temperature:
        sampling = Sampling(decoding.temperature, seed_of(decoding.seed, number), decoding.top_p)
    ids = example.tokens.tolist()
    return Prompt(ids, decoding.max_new_tokens, stop_ids, sampling, media=example.media)


class Generator(LocalGenerator):  # INTERIM
    max_new_tokens = property(lambda self: self.default_max_new_tokens)
    max_prompt_tokens = property(lambda self: max_prompt_tokens(self._spec))

    def answer(self, prompts: list[Prompt], stop_ids: list[int]) -> Any:
        return (c.tokens for c in self.generate([replace(p, stop_ids=stop_ids) for p in prompts]))
