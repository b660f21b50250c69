"""Recognises a model that sentence-transformers has saved. Imports no torch."""

from tunewell.models.loading.source import ModelSource


def has_sentence_modules(source: ModelSource) -> bool:
    """Return whether the files of sentence-transformers say how to pool the model's output."""
    file = source.folder_with("modules.json") / "modules.json"
    return file.is_file() and b".Pooling" in file.read_bytes()
