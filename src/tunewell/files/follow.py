"""Follows a file that another process appends to, as `tail -f` does."""

from collections.abc import Iterator
from pathlib import Path


class Tail:
    """Remembers how much of a growing file has been read.

    Args:
        path: The file, which need not exist yet.
        offset: The byte at which to start.

    Example:
        tail = Tail(Path("log.txt"))
        while is_running():
            for line in tail.new_lines():
                print(line.decode(), end="")
    """

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path = path
        self.offset = offset

    def new_lines(self, *, final: bool = False) -> Iterator[bytes]:
        """Yield the lines that have been added since the last call, with their line breaks.

        A last line without a line break is still being written, and is left for a later call,
        unless `final` says that the writer has ended.
        """
        try:
            file = self.path.open("rb")
        except FileNotFoundError:
            return
        with file:
            file.seek(self.offset)
            for line in file:
                if not line.endswith(b"\n") and not final:
                    return
                self.offset += len(line)
                yield line
