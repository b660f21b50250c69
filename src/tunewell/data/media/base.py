"""A checked file of media."""

from dataclasses import dataclass

Source = str | bytes | memoryview  # a file's absolute path, or its content


@dataclass(frozen=True)
class MediaFile:
    """An example's image, which has been checked."""

    source: Source
    digest: int  # of the file's content
    end: int = 0  # in a conversation: the position after its last token
