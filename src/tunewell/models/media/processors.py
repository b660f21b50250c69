"""The registry of media processors, which has one class for each kind of media."""

import shutil
from pathlib import Path

from tunewell.data.media.base import Media
from tunewell.models.loading.source import PROCESSOR_FILES, ModelSource
from tunewell.models.media.base import MediaProcessor, ModelFacts
from tunewell.models.media.image_processor import ImageProcessor

PROCESSORS: list[type[MediaProcessor]] = [ImageProcessor]


def for_model(model: ModelFacts, kind: Media | None) -> MediaProcessor | None:
    """Build the processor for the media that a model takes, or return None if it takes only text.

    Args:
        model: The model, whose tokenizer and meta model are ready.
        kind: The kind that the model's head takes in place of text, if there is one.
    """
    for processor in PROCESSORS:
        is_suited = processor.kind is kind if kind else processor.is_taken_by(model)
        if is_suited:
            return processor(model)
    return None


def copy_processor_files(source: ModelSource, folder: Path) -> None:
    """Copy the files with which a model preprocesses images, sound or video into another folder."""
    own = [name for processor in PROCESSORS for name in processor.kind.saved_files]
    for name in (*PROCESSOR_FILES, "video_preprocessor_config.json", *own):
        file = source.folder_with(name) / name
        if file.is_file():
            shutil.copyfile(file, folder / name)
