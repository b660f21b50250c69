"""Reads a shell script's commands without running any. What only running would tell is a blank."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from tunewell.errors import Refused

MAX_CHARACTERS = 2**20
MAX_DEPTH = 8
_SPLIT = "\0"  # stands for a space at which an unquoted variable's value falls into words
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
    words: list[str]
    text: str  # as it was written
    env: dict[str, str]  # the variables that were exported, or set in front of it


class Reader:
    def __init__(self, origin: str, variables: dict[str, str]) -> None:
        self._origin, self.variables = origin, dict(variables)
        self._exported: dict[str, str] = {}

    def commands(self, script: str, depth: int = 0) -> Iterator[Command]:
        """In order. A command inside `bash -c` stands in place of the one that wraps it."""
        if depth > MAX_DEPTH:
            raise Refused(f"{self._origin} nests its commands too deeply. Simplify it.")
        for words, text in self._split(script):
            exported = words[0] == "export"
            words, own = words[exported:], {}
            while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
                own[assignment[1]], words = assignment[2], words[1:]
            if exported or not words:
                self.variables |= own
                named = [*own, *words] if exported else own.keys() & self._exported.keys()
                self._exported |= {n: self.variables[n] for n in named if n in self.variables}
                continue
            shells = [i for i, word in enumerate(words) if re.fullmatch(r"(.*/)?(ba|z)?sh", word)]
            flags = [i for i, word in enumerate(words[:-1]) if re.fullmatch(r"-\w*c", word)]
            if inner := [flag for flag in flags if shells and flag > shells[0]]:
                self._exported |= own
                yield from self.commands(words[inner[0] + 1], depth + 1)
            else:
                yield Command(words, text, self._exported | own)

    def _split(self, script: str) -> Iterator[tuple[list[str], str]]:
        at, start, line = 0, 0, ""
        while at <= len(script):
            piece = _PIECE.match(script + "\n" if at == len(script) else script, at)
            if piece is None:
                number = script.count("\n", 0, at) + 1
                raise Refused(f"{self._origin}, line {number}: a quote is not closed. Close it.")
            kind, at = piece.lastgroup, piece.end()
            if kind == "end":
                if words := [word.replace("\1", "") for word in line.split(_SPLIT) if word]:
                    yield words, script[start : piece.start()].strip()
                start, line = at, ""
            elif kind not in ("comment", "redirect", "joined"):
                line += self._text(str(kind), piece[str(kind)], line.rpartition(_SPLIT)[2])
            if len(line) > MAX_CHARACTERS:
                raise Refused(
                    f"{self._origin} has a command of over a million characters. Shorten it."
                )

    def _text(self, kind: str, written: str, word: str) -> str:
        if kind == "space":
            return _SPLIT
        if kind == "array":  # \2 parts its items, and \1 keeps an empty word in being
            return "\2".join(item for words, _ in self._split(written[1:-1]) for item in words)
        if kind == "double":
            return "\1" + _IN_QUOTES.sub(self._in_quotes, written).replace("\2", _SPLIT)
        if kind == "expansion":
            value = self._value(written)
            whole = _ASSIGNMENT.fullmatch(word) or value.startswith("<")
            return value if whole else re.sub(r"[\s\2]+", _SPLIT, value)
        return "\1" + written

    def _in_quotes(self, found: re.Match[str]) -> str:
        return self._value(found[0]) if found[0][0] != "\\" else found[1] or ""

    def _value(self, written: str) -> str:
        found = re.fullmatch(r"\$\{?(\w+)(?:\[[@*]\])?(?::?[-=](.*?))?\}?", written, re.DOTALL)
        if found is None:
            return "" if written in ("$@", "$*", "${@}") else "<result of a command>"
        name, default = found.groups()
        if name in self.variables or default is None:
            return self.variables.get(name, f"<{'argument ' * name.isdecimal()}{name}>")
        return _IN_QUOTES.sub(self._in_quotes, default).strip("\"'")
