"""Writes a language model in the GGUF format, which llama.cpp and Ollama read."""

from tunewell.errors import Refused


class Unsupported(Exception):
    """tunewell's own writer doesn't know a part of this model, which the message names.

    llama.cpp's converter may know it.
    """


def cannot_run(what: str) -> Refused:
    """Build the refusal for something that llama.cpp gets wrong, whoever writes the file."""
    return Refused(
        f"llama.cpp can't run a model with {what}, so a GGUF file would give other answers. "
        "Use `tunewell serve`, or vLLM."
    )
