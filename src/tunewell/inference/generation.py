"""Turns the decoding options of `predict` and `chat` into prompts for the generator."""

from tunewell.data.examples import Example
from tunewell.data.order import seed_of
from tunewell.generation.generator import Prompt, Sampling
from tunewell.inference.options import Decoding

RAISE_THE_LIMIT = "Allow longer answers, as with --max-new-tokens 4096"


def prompt_of(example: Example, decoding: Decoding, number: int, stop_ids: list[int]) -> Prompt:
    """Build the generator's prompt for a rendered example.

    `number` counts the rows or the turns of a chat, so that each gets random draws of its own.
    """
    sampling = None
    if decoding.temperature:
        sampling = Sampling(decoding.temperature, seed_of(decoding.seed, number), decoding.top_p)
    ids = example.tokens.tolist()
    return Prompt(ids, decoding.max_new_tokens, stop_ids, sampling, media=example.media)
