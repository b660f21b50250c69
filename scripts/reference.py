"""Prints docs/keys.md from the job file's schema: python scripts/reference.py > docs/keys.md"""

import json
from collections.abc import Iterator
from typing import Any

import tunewell
from tunewell.job.schema import Job

HEAD = """# Job keys

<!-- Written by scripts/reference.py from src/tunewell/job/schema.py. Change those, not this. -->

Only `data.train` is required. [Jobs](jobs.md) has the rules for values, and the
defaults that depend on size. `data.eval`, `data.test` and `data.corpus` have `data.train`'s keys.
"""
TABLE = "| key | default | meaning |\n|---|---|---|"
SHOWN_ELSEWHERE = ("data.eval", "data.test", "data.corpus", "data.train.columns")
SCHEMA = tunewell.schema()


def alternatives(field: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the schemas that a field may match."""
    return field.get("anyOf", [field])


def section_name(field: dict[str, Any]) -> str | None:
    """Returns the name of a field's definition, if the field is a section with keys of its own."""
    for option in alternatives(field):
        if "$ref" in option:
            return option["$ref"].rpartition("/")[2]
    return None


def rows(key: str, field: dict[str, Any]) -> Iterator[str]:
    """Yields the table's row for a key, then those of the keys under it."""
    meaning = " ".join(field["description"].split())
    choices = [f"`{word}`" for option in alternatives(field) for word in option.get("enum", ())]
    if choices:
        meaning = f"One of {', '.join(choices)}. {meaning}"
    default = json.dumps(field.get("default")).strip('"')
    default_cell = "" if default == "null" else f"`{default}`"
    yield f"| `{key}` | {default_cell} | {meaning} |"
    if key not in SHOWN_ELSEWHERE:
        yield from inner_rows(key, field)


def inner_rows(key: str, field: dict[str, Any]) -> Iterator[str]:
    section = section_name(field)
    if section:
        for name, inner in SCHEMA["$defs"][section]["properties"].items():
            yield from rows(f"{key}.{name}", inner)


def page() -> str:
    """Returns the page: a table of the plain top-level keys, then one for each section."""
    fields = {key: SCHEMA["properties"][key] for key in Job.model_fields}
    lines = [HEAD, TABLE]
    for key, field in fields.items():
        if not section_name(field):
            lines += rows(key, field)
    for key, field in fields.items():
        if section_name(field):
            lines += [f"\n## `{key}`\n\n{field['description']}\n", TABLE, *inner_rows(key, field)]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page())
