"""Prints docs/keys.md from the job file's schema: python scripts/reference.py > docs/keys.md"""

import json
from collections.abc import Iterator
from typing import Any

import tunewell
from tunewell.job.schema import Job

HEAD = """# Job keys

<!-- Written by scripts/reference.py from src/tunewell/job/schema.py. Change those, not this. -->

Only `model` and `data.train` are required. [Jobs](jobs.md) has the rules for values, and the
defaults that depend on size. `data.eval`, `data.test` and `data.corpus` have `data.train`'s keys.
"""
TABLE = "| key | default | meaning |\n|---|---|---|"
SAME_AS_TRAIN = ("data.eval", "data.test", "data.corpus")
SCHEMA = tunewell.schema()


def section_of(field: dict[str, Any]) -> str | None:
    names = [option["$ref"] for option in field.get("anyOf", [field]) if "$ref" in option]
    return names[0].rpartition("/")[2] if names else None


def rows(key: str, field: dict[str, Any]) -> Iterator[str]:
    meaning = " ".join(field["description"].split())
    choices = [word for option in field.get("anyOf", [field]) for word in option.get("enum", ())]
    if choices:
        meaning = f"One of {', '.join(f'`{word}`' for word in choices)}. {meaning}"
    default = json.dumps(field.get("default")).strip('"')
    yield f"| `{key}` | {'' if default == 'null' else f'`{default}`'} | {meaning} |"
    if key not in SAME_AS_TRAIN:
        yield from inner_rows(key, field)


def inner_rows(key: str, field: dict[str, Any]) -> Iterator[str]:
    if section := section_of(field):
        for name, inner in SCHEMA["$defs"][section]["properties"].items():
            yield from rows(f"{key}.{name}", inner)


def page() -> str:
    fields = {key: SCHEMA["properties"][key] for key in Job.model_fields}
    lines = [HEAD, TABLE]
    lines += [line for key, f in fields.items() if not section_of(f) for line in rows(key, f)]
    for key, field in fields.items():
        if section_of(field):
            lines += [f"\n## `{key}`\n\n{field['description']}\n", TABLE, *inner_rows(key, field)]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page())
