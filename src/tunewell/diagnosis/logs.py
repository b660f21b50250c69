"""Finds the failures in logs of any size, root cause first. Arrow's RE2 does the searching."""

import gzip
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tunewell.console import short_path
from tunewell.diagnosis.signatures import SIGNATURES, SUCCESS, Signature
from tunewell.errors import Refused, first_line
from tunewell.job.secrets import HUB_TOKEN

BLOCK = 2**23
EXCERPT = 400  # characters
_RANK = re.compile(
    r"\[(?:rank|default) ?(\d+)\]|\b(?:rank|worker|task)[ :=]+(\d+)|^\s*(\d+): |local_rank: (\d+)",
    re.IGNORECASE,
)


class _Test(NamedTuple):
    """What a line must match, and what it must not."""

    pattern: str
    unless: str = ""


_TESTS = {_Test(signature.pattern, signature.unless) for signature in SIGNATURES}
_TESTS |= {_Test(signature.also) for signature in SIGNATURES if signature.also}


@dataclass
class _Line:
    file: Path
    number: int
    text: str


class _Failure(NamedTuple):
    signature: Signature
    line: _Line


def causes(files: list[Path], start: int = 0) -> list[dict[str, Any]]:
    """Finds the known failures in logs, the root cause first.

    Args:
        files: The logs, which may be gzipped.
        start: The byte offset at which the search of each log begins.

    Example:
        print(worded(causes([Path("slurm-4711.out")])))
    """
    first_lines: dict[_Test, _Line] = {}
    for file in files:
        first_lines = _first_lines(file, start) | first_lines  # an earlier file's line wins

    failures = []
    for signature in SIGNATURES:
        line = first_lines.get(_Test(signature.pattern, signature.unless))
        if line and (not signature.also or _Test(signature.also) in first_lines):
            failures.append(_Failure(signature, line))

    hidden = {name for failure in failures for name in failure.signature.hides}
    strong = [
        failure
        for failure in failures
        if not failure.signature.weak and failure.signature.id not in hidden
    ]
    strong.sort(key=lambda failure: failure.line.number)
    return [_describe(failure) for failure in strong or failures[:1]]


def worded(causes: list[dict[str, Any]]) -> str:
    """Format the failures that `causes` found as text for the user."""
    parts = []
    for index, cause in enumerate(causes):
        heading = "Root cause" if index == 0 else "Also"
        place = f"{cause['file']}, line {cause['line']}"
        if cause["rank"] is not None:
            place += f", rank {cause['rank']}"
        parts.append(f"{heading} ({cause['id']}): {cause['cause']}")
        parts.append(f"  {place}: {cause['text']}")
        parts.append(f"  Fix: {cause['fix']}")
    return "\n".join(parts)


def _describe(failure: _Failure) -> dict[str, Any]:
    signature, line = failure
    pattern = re.compile(signature.pattern, re.IGNORECASE)
    # A progress bar may have written over the line many times.
    text = next((part for part in line.text.split("\r") if pattern.search(part)), line.text)
    text = HUB_TOKEN.sub("hf_...", text)
    return {
        "id": signature.id,
        "cause": signature.cause,
        "fix": signature.fix,
        "file": short_path(line.file),
        "line": line.number,
        "rank": _rank(text),
        "text": _excerpt(text, pattern),
    }


def _rank(text: str) -> int | None:
    match = _RANK.search(text[:10_000])
    if match is None:
        return None
    return int(next(group for group in match.groups() if group))


def _excerpt(text: str, pattern: re.Pattern[str]) -> str:
    """Cuts a long line down to the part around the match."""
    match = pattern.search(text)
    start = 0
    if match and len(text) > EXCERPT:
        start = max(0, match.start() - EXCERPT // 4)
    return text[start : start + EXCERPT].strip()


def _first_lines(file: Path, start: int) -> dict[_Test, _Line]:
    """Find the first line that matches each pattern, after the log's last line of success."""
    first_lines: dict[_Test, _Line] = {}
    for first_number, lines in _blocks(file, start):
        # Search once for all patterns not yet found, and then for each among the few matching
        # lines.
        wanted = _patterns(_TESTS - set(first_lines))
        positions = np.flatnonzero(_matches(lines, "|".join([SUCCESS, *wanted])))
        successes = positions[_matches(lines.take(positions), SUCCESS)]
        if len(successes):
            first_lines.clear()
            positions = np.arange(successes[-1] + 1, len(lines))
            positions = positions[_matches(lines.take(positions), "|".join(_patterns(_TESTS)))]
        if len(positions) == 0:
            continue

        candidates = lines.take(positions)
        for test in _TESTS - set(first_lines):
            passes = _matches(candidates, test.pattern)
            if test.unless and passes.any():
                passes = passes & ~_matches(candidates, test.unless)
            if passes.any():
                position = int(positions[passes.argmax()])
                text = lines[position].as_py().decode(errors="replace")
                first_lines[test] = _Line(file, first_number + position, text)
    return first_lines


def _patterns(tests: set[_Test]) -> list[str]:
    return sorted(test.pattern for test in tests)


def _matches(lines: Any, pattern: str) -> np.ndarray:
    """Returns a mask of the lines, an Arrow array, that hold the pattern."""
    return np.asarray(pc.match_substring_regex(lines, f"(?m){pattern}", ignore_case=True))


def _blocks(file: Path, start: int) -> Iterator[tuple[int, Any]]:
    """Yields the number of each block's first line, and its lines as an Arrow array (no copy)."""
    try:
        with file.open("rb") as raw:
            stream: IO[bytes] = raw
            if raw.peek(2).startswith(b"\x1f\x8b"):
                stream = cast(IO[bytes], gzip.GzipFile(fileobj=raw))
            number = 1
            while start > 0 and (skipped := stream.read(min(start, BLOCK))):
                number += skipped.count(b"\n")
                start -= len(skipped)
            while block := stream.read(BLOCK) + stream.readline(BLOCK):
                ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")) + 1
                offsets = np.concatenate([[0], ends, [len(block)]]).astype(np.int32)
                buffers = [None, pa.py_buffer(offsets), pa.py_buffer(block)]
                yield number, pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)
                number += len(ends)
    except (OSError, EOFError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise Refused(f"{short_path(file)} can't be read: {cause}. Check the path.") from None
