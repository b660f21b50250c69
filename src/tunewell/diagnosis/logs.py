"""Finds the failures in logs of any size, root cause first. Arrow's RE2 does the searching."""

import gzip
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tunewell.console import short_path
from tunewell.diagnosis.signatures import SIGNATURES, SUCCESS, Signature
from tunewell.errors import Refused, first_line

BLOCK = 2**23
EXCERPT = 200
_RANK = re.compile(
    r"\[(?:rank|default) ?(\d+)\]|\b(?:rank|worker|task)[ :=]+(\d+)|^\s*(\d+): |local_rank: (\d+)",
    re.IGNORECASE,
)
_SECRET = re.compile(r"\bhf_\w{20,}")
Test = tuple[str, str]  # what a line must match, and what it must not


@dataclass
class _Line:
    file: Path
    number: int
    text: str


def causes(files: list[Path], start: int = 0) -> list[dict[str, Any]]:
    """`start` is the byte from which a log counts."""
    seen: dict[Test, _Line] = {}
    for file in files:
        seen = _first_lines(file, start) | seen
    found = [
        (signature, seen[signature.pattern, signature.unless])
        for signature in SIGNATURES
        if (signature.pattern, signature.unless) in seen
        and (not signature.also or (signature.also, "") in seen)
    ]
    hidden = {name for signature, _ in found for name in signature.hides}
    strong = [(s, line) for s, line in found if not s.weak and s.id not in hidden]
    strong.sort(key=lambda each: each[1].number)
    return [_described(*each) for each in strong or found[:1]]


def worded(found: list[dict[str, Any]]) -> str:
    parts = []
    for index, cause in enumerate(found):
        rank = "" if cause["rank"] is None else f", rank {cause['rank']}"
        parts.append(
            f"{'Also' if index else 'Root cause'} ({cause['id']}): {cause['cause']}\n"
            f"  {cause['file']}, line {cause['line']}{rank}: {cause['text']}\n"
            f"  Fix: {cause['fix']}"
        )
    return "\n".join(parts)


def _described(signature: Signature, line: _Line) -> dict[str, Any]:
    # A progress bar may have written over the line many times.
    pattern = re.compile(signature.pattern, re.IGNORECASE)
    text = next(filter(pattern.search, line.text.split("\r")), line.text)
    text = _SECRET.sub("hf_...", text)
    start = max(0, found.start() - EXCERPT // 2) if (found := pattern.search(text)) else 0
    rank = _RANK.search(text[:10_000])
    return {
        "id": signature.id,
        "cause": signature.cause,
        "fix": signature.fix,
        "file": short_path(line.file),
        "line": line.number,
        "rank": int(next(filter(None, rank.groups()))) if rank else None,
        "text": text[start if len(text) > 2 * EXCERPT else 0 :][: 2 * EXCERPT].strip(),
    }


def _first_lines(file: Path, start: int) -> dict[Test, _Line]:
    """The first line that passes each test, since the last sign of success."""
    tests = {(s.pattern, s.unless) for s in SIGNATURES} | {
        (s.also, "") for s in SIGNATURES if s.also
    }
    found: dict[Test, _Line] = {}

    def matching(lines: Any, pattern: str) -> np.ndarray:
        return np.asarray(pc.match_substring_regex(lines, f"(?m){pattern}", ignore_case=True))

    for first, lines in _blocks(file, start):
        # One search for all that is still wanted, then one for each among the few lines left.
        wanted = [SUCCESS, *(pattern for pattern, _ in sorted(tests - set(found)))]
        places = np.flatnonzero(matching(lines, "|".join(wanted)))
        if len(ends := places[matching(lines.take(places), SUCCESS)]):
            found.clear()
            places = np.arange(ends[-1] + 1, len(lines))
            places = places[matching(lines.take(places), "|".join(p for p, _ in sorted(tests)))]
        candidates = lines.take(places)
        for pattern, unless in tests - set(found) if len(places) else ():
            passes = matching(candidates, pattern)
            if unless and passes.any():
                passes = passes & ~matching(candidates, unless)
            if passes.any():
                place = int(places[passes.argmax()])
                text = lines[place].as_py().decode(errors="replace")
                found[pattern, unless] = _Line(file, first + place, text)
    return found


def _blocks(file: Path, start: int) -> Iterator[tuple[int, Any]]:
    """The number of a block's first line, and its lines, without a copy of each."""
    try:
        with file.open("rb") as raw:
            stream = cast(
                IO[bytes], gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            )
            number = 1
            while start > 0 and (skipped := stream.read(min(start, BLOCK))):
                number, start = number + skipped.count(b"\n"), start - len(skipped)
            while block := stream.read(BLOCK) + stream.readline(BLOCK):
                ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")) + 1
                offsets = np.concatenate([[0], ends, [len(block)]]).astype(np.int32)
                buffers = [None, pa.py_buffer(offsets), pa.py_buffer(block)]
                yield number, pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)
                number += len(ends)
    except (OSError, EOFError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise Refused(f"{short_path(file)} can't be read: {cause}. Check the path.") from None
