"""YAML to nested dicts of strings, and back."""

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
    """Every scalar stays a string; a bare null becomes `None`."""
    if len(text) > MAX_BYTES:
        raise Refused(f"{origin} is larger than a job file may be (4 MiB). Is it the data file?")
    left = MAX_VALUES

    def build(node: yaml.Node, depth: int) -> Any:
        nonlocal left
        left -= 1
        where = f"{origin}, line {node.start_mark.line + 1}"
        if left < 0 or depth > MAX_DEPTH:
            raise Refused(
                f"{where}: with its aliases expanded, the job has over {MAX_VALUES:,} values or "
                f"{MAX_DEPTH} levels. Write the values out."
            )
        if isinstance(node, yaml.ScalarNode):
            if node.style:
                return node.value
            return None if node.value in NULLS else Bare(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [build(item, depth + 1) for item in node.value]
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            where = f"{origin}, line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise Refused(f"{where}: a key must be a word.")
            if key.value in own:
                raise Refused(f"{where}: the key {key.value} is repeated. Keep one of the two.")
            built = build(value, depth + 1)
            if key.value == "<<" and isinstance(built, dict):
                inherited = built
            else:
                own[key.value] = built
        return inherited | own

    try:
        root = yaml.compose(text, Loader=yaml.BaseLoader)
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
    return None if root is None else build(root, 0)


def flat(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value under its dotted key."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def dump(value: dict[str, Any]) -> str:
    class Dumper(yaml.SafeDumper):
        """Quotes whatever `parse` or a key with no fixed type would read as something else."""

    def text(dumper: yaml.SafeDumper, value: str) -> yaml.Node:
        ordinary = value[:1].isalpha() or value[:1] == "/"
        word = value.lower() in ("true", "false", "null")
        style = None if ordinary and value.isprintable() and not word else '"'
        return dumper.represent_scalar("tag:yaml.org,2002:str", value, style=style)

    Dumper.add_multi_representer(str, text)
    Dumper.add_representer(str, text)
    return yaml.dump(value, Dumper=Dumper, sort_keys=False, allow_unicode=True, width=2**20)
