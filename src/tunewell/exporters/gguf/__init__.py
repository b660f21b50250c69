"""A language model as llama.cpp and Ollama read it."""


class Unsupported(Exception):
    """tunewell's own writer can't store this model. The message names the part in question."""
