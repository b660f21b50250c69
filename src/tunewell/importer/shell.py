"""Parses a shell script into commands without running any of them.

A value that only running the script would reveal becomes a placeholder such as <NNODES>, which the
code calls a "blank".
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from tunewell.errors import Refused

MAX_CHARACTERS = 2**20
MAX_DEPTH = 8
# Markers in a command that is being read. No script holds these characters.
_SPLIT = "\0"  # a space between words, unlike one inside quotes
_WORD = "\1"  # makes a word of what may otherwise be empty, such as ""
_ITEM = "\2"  # between the items of an array
_PIECE = re.compile(
    r"""(?P<blank><[A-Za-z][^<>\n$'"]{0,60}(?<!\s)>)
      | (?P<redirect>(?:(?<![^\s])\d|&)?(?:>>?|<)&?[ \t]*(?:"[^"]*"|'[^']*'|[^\s;&|]+))
      | (?P<joined>\\\r?\n) | \\(?P<escaped>.)
      | '(?P<single>[^']*)'
      | "(?P<double>(?:\$\((?:[^()]|\([^()]*\))*\)|[^"\\]|\\.)*)"
      | (?P<array>(?<==)\((?:[^()]|\([^()]*\))*\))
      | (?P<expansion>\$\((?:[^()]|\([^()]*\))*\)|`[^`]*`|\$\{[^}]*\}|\$[A-Za-z_]\w*|\$[\d@*])
      | (?P<comment>(?<![^\s;])\#[^\n]*)
      | (?P<end>[\n;]|&&|\|\||[&|])
      | (?P<space>\s)
      | (?P<plain>[^'"])""",
    re.VERBOSE | re.DOTALL,
)
_IN_QUOTES = re.compile(
    r"""\\\r?\n|\\([$`"\\])|\$\((?:[^()]|\([^()]*\))*\)|`[^`]*`|\$\{[^}]*\}|\$[A-Za-z_]\w*|\$[\d@*]"""
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


@dataclass
class Command:
    """One shell command, split into words, with its variables expanded."""

    words: list[str]
    text: str  # as it was written
    env: dict[str, str]  # the variables that were exported, or set in front of it


class ShellParser:
    """Splits a script into commands and words as bash would, and follows its variables.

    Example:
        (command,) = ShellParser("run.sh", {}).commands("N=2; torchrun --nnodes $N")
    """

    def __init__(self, origin: str, variables: dict[str, str]) -> None:
        self._origin = origin
        self.variables = dict(variables)
        self._exported: dict[str, str] = {}

    def commands(self, script: str, depth: int = 0) -> Iterator[Command]:
        """Yield the script's commands in order, replacing `bash -c SCRIPT` by those inside."""
        if depth > MAX_DEPTH:
            raise Refused(f"{self._origin} nests its commands too deeply. Simplify it.")
        for words, text in self._split(script):
            is_export = words[0] == "export"
            if is_export:
                words = words[1:]
            assigned = {}
            while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
                assigned[assignment[1]] = assignment[2]
                words = words[1:]

            if is_export:
                self.variables |= assigned
                self._export([*assigned, *words])
            elif not words:  # a variable that was exported stays so
                self.variables |= assigned
                self._export([name for name in assigned if name in self._exported])
            elif (inner_script := _inner_script(words)) is not None:
                self._exported |= assigned
                yield from self.commands(inner_script, depth + 1)
            else:
                yield Command(words, text, self._exported | assigned)

    def _export(self, names: list[str]) -> None:
        for name in names:
            if name in self.variables:
                self._exported[name] = self.variables[name]

    def _split(self, script: str) -> Iterator[tuple[list[str], str]]:
        """Yields each command's words, expanded, and its text as written."""
        at = 0
        start = 0  # of the command
        line = ""  # the command so far, with markers
        while at <= len(script):
            piece = _PIECE.match(script + "\n" if at == len(script) else script, at)
            if piece is None:
                number = script.count("\n", 0, at) + 1
                raise Refused(f"{self._origin}, line {number}: a quote is not closed. Close it.")
            kind = str(piece.lastgroup)
            at = piece.end()
            if kind == "end":
                words = [word.replace(_WORD, "") for word in line.split(_SPLIT) if word]
                if words:
                    yield words, script[start : piece.start()].strip()
                start = at
                line = ""
            elif kind not in ("comment", "redirect", "joined"):
                word_so_far = line.rpartition(_SPLIT)[2]
                line += self._expand(kind, piece[kind], word_so_far)
            if len(line) > MAX_CHARACTERS:
                raise Refused(
                    f"{self._origin} has a command of over a million characters. Shorten it."
                )

    def _expand(self, kind: str, written: str, word_so_far: str) -> str:
        """Return the expanded text of one token of the script, whose `kind` is from `_PIECE`."""
        if kind == "space":
            return _SPLIT
        if kind == "array":
            return _ITEM.join(item for words, _ in self._split(written[1:-1]) for item in words)
        if kind == "double":
            return _WORD + _IN_QUOTES.sub(self._expand_in_quotes, written).replace(_ITEM, _SPLIT)
        if kind == "expansion":
            value = self._value(written)
            is_blank = value.startswith("<")
            if is_blank or _ASSIGNMENT.fullmatch(word_so_far):
                return value
            return re.sub(rf"[\s{_ITEM}]+", _SPLIT, value)  # An unquoted value splits into words.
        return _WORD + written

    def _expand_in_quotes(self, match: re.Match[str]) -> str:
        if match[0].startswith("\\"):  # an escaped character, or a line that goes on
            return match[1] or ""
        return self._value(match[0])

    def _value(self, written: str) -> str:
        """Return the value of $NAME or ${NAME:-default}, or a placeholder if it is unknown."""
        match = re.fullmatch(r"\$\{?(\w+)(?:\[[@*]\])?(?::?[-=](.*?))?\}?", written, re.DOTALL)
        if match is None:
            return "" if written in ("$@", "$*", "${@}") else "<result of a command>"
        name, default = match.groups()
        if name in self.variables:
            return self.variables[name]
        if default is not None:
            return _IN_QUOTES.sub(self._expand_in_quotes, default).strip("\"'")
        return f"<argument {name}>" if name.isdecimal() else f"<{name}>"


def _inner_script(words: list[str]) -> str | None:
    """Returns SCRIPT from a command such as `srun bash -c SCRIPT`."""
    after_shell = False
    for word, next_word in itertools.pairwise(words):
        if after_shell and re.fullmatch(r"-\w*c", word):
            return next_word
        if re.fullmatch(r"(.*/)?(ba|z)?sh", word):
            after_shell = True
    return None
