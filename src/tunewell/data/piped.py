"""Standard input is copied to a file, under the ending that its content calls for."""

import re
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from tunewell.data.columns import KNOWN_NAMES
from tunewell.data.rows import folded
from tunewell.errors import Refused
from tunewell.job.schema import Source

_STARTS = {b"PAR1": ".parquet", b"PK\x03\x04": ".xlsx", b"ARROW1": ".arrow"}


def spool(folder: Path, columns: Iterable[str]) -> Source:
    """JSON, a table whose header names a known column, or else a text on each line."""
    if sys.stdin is None or sys.stdin.isatty():
        raise Refused(
            "- stands for standard input, and nothing is piped in. Pipe rows in, or name a file."
        )
    path = folder / "piped"
    with path.open("wb") as file:
        shutil.copyfileobj(sys.stdin.buffer, file)
    with path.open("rb") as file:
        start = file.read(2**16)
    text = start.decode("utf-8-sig", errors="replace").lstrip()
    header = {
        folded(cell.strip('"')) for cell in re.split(r"[,\t;|]", text.partition("\n")[0].strip())
    }
    ending = next((end for mark, end in _STARTS.items() if start.startswith(mark)), ".txt")
    if re.match(r'(\[\s*)?\{\s*"', text):
        ending = ".jsonl"
    elif ending == ".txt" and header & {*KNOWN_NAMES, *map(folded, columns)}:
        ending = ".csv"
    return Source.model_validate({"path": str(path.rename(path.with_suffix(ending)))}).titled(
        "Standard input"
    )
