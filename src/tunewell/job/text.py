"""Parses YAML into nested dicts of strings, and writes such dicts as YAML."""

from collections.abc import Iterator
from typing import Any

import yaml

from tunewell.errors import Refused
from tunewell.job.values import Bare

MAX_BYTES = 4 * 2**20
MAX_VALUES = 200_000
MAX_DEPTH = 32
NULLS = ("", "~", "null", "Null", "NULL")


def parse(text: str | bytes, origin: str) -> Any:
    """Parses YAML, leaving every scalar a string. Only a bare null becomes `None`.

    Args:
        text: The YAML. PyYAML decodes bytes, as UTF-8 or UTF-16.
        origin: The name of the text in error messages, such as its file's.

    Example:
        parse("labels: [no, 007]", "job.yaml") == {"labels": ["no", "007"]}
    """
    if len(text) > MAX_BYTES:
        raise Refused(f"{origin} is larger than a job file may be (4 MiB). Is it the data file?")
    try:
        root = yaml.compose(text, Loader=_CountingLoader)
    except _TooManyValues:
        raise Refused(
            f"{origin} has over {MAX_VALUES:,} values, the limit of a job. Is it the data file?"
        ) from None
    except RecursionError:
        raise Refused(f"{origin} is nested over {MAX_DEPTH} levels deep. Flatten it.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise Refused(
            f"{origin}{line}: this is not valid YAML ({error.problem}). Indent with spaces, "
            "and put quotes around a value that holds ': ' or starts with a sign."
        ) from None
    except yaml.YAMLError:
        raise Refused(f"{origin} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    if root is None:
        return None
    return _Builder(origin).build(root, depth=0)


class _TooManyValues(Exception):
    pass


class _CountingLoader(yaml.BaseLoader):
    """A YAML loader that stops after `MAX_VALUES` nodes, as millions would take a minute."""

    _count = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._count += 1
        if self._count > MAX_VALUES:
            raise _TooManyValues
        return super().compose_node(parent, index)


class _Builder:
    """Turns YAML nodes into Python values, within size limits, as aliases can expand forever."""

    def __init__(self, origin: str) -> None:
        self._origin = origin
        self._count = self._characters = 0

    def build(self, node: yaml.Node, depth: int) -> Any:
        self._count += 1
        if isinstance(node, yaml.ScalarNode):
            self._characters += len(node.value)
        if self._count > MAX_VALUES or self._characters > MAX_BYTES or depth > MAX_DEPTH:
            raise Refused(
                f"{self._where(node)}: with its aliases expanded, the job has over "
                f"{MAX_VALUES:,} values, 4 MiB or {MAX_DEPTH} levels. Write the values out."
            )
        if isinstance(node, yaml.ScalarNode):
            if node.style:  # in quotes, or a block
                return node.value
            return None if node.value in NULLS else Bare(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        return self._mapping(node, depth)

    def _mapping(self, node: yaml.Node, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        mapping: dict[str, Any] = {}
        for key, value_node in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise Refused(f"{self._where(key)}: a key must be a word.")
            if key.value in mapping:
                raise Refused(
                    f"{self._where(key)}: the key {key.value} is repeated. Keep one of the two."
                )
            self._characters += len(key.value)
            value = self.build(value_node, depth + 1)
            if key.value == "<<" and isinstance(value, dict):
                inherited = value
            else:
                mapping[key.value] = value
        return inherited | mapping

    def _where(self, node: yaml.Node) -> str:
        return f"{self._origin}, line {node.start_mark.line + 1}"


def flat(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) for a nested dict. Dicts in a list are numbered from 1."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from flat(value, f"{prefix}{key}.")
        elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
            numbered = {str(number): item for number, item in enumerate(value, 1)}
            yield from flat(numbered, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def dump(value: dict[str, Any]) -> str:
    """Return YAML text that `parse` reads back with the same values."""
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**20)


class _Dumper(yaml.SafeDumper):
    """A YAML dumper that quotes any string that could be read back as a null, bool or number."""


def _represent_text(dumper: yaml.SafeDumper, value: str) -> yaml.Node:
    starts_plainly = value[:1].isalpha() or value.startswith("/")
    is_keyword = value.lower() in ("true", "false", "null")
    needs_quotes = is_keyword or not starts_plainly or not value.isprintable()
    style = '"' if needs_quotes else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", value, style=style)


_Dumper.add_representer(str, _represent_text)
_Dumper.add_multi_representer(str, _represent_text)  # for subclasses, such as Bare
