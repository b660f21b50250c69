"""Prints docs/python.md from the docstrings: python scripts/python_reference.py > docs/python.md"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import tunewell
import tunewell.extend
from tunewell.inference.model import Model

HEAD = """# Python reference

<!-- Written by scripts/python_reference.py from the docstrings. Change those, not this. -->

These names are public, and keep working in later releases. [Jobs](jobs.md#python) introduces them,
and [Your own code](extending.md) has the methods of a task.
"""
ENTRY = re.compile(r"^(\w[\w, ]*): ", re.MULTILINE)


def signature(name: str, function: Any) -> str:
    """As the source writes it, without the types and `self`."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    assert isinstance(definition, ast.FunctionDef)
    for node in ast.walk(definition.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return f"{name}({ast.unparse(definition.args).removeprefix('self, ')})"


def paragraphs(docstring: str) -> Iterator[str]:
    """Turns a docstring's lists of arguments and errors into lists, and its example into code."""
    for part in re.split(r"\n\n(?=\S)", docstring):
        title, _, rest = part.partition("\n")
        body = textwrap.dedent(rest)
        if title == "Example:":
            yield f"```pycon\n{body}\n```"
        elif title in ("Args:", "Raises:"):
            yield ENTRY.sub(r"- Raises `\1`: " if title == "Raises:" else r"- `\1`: ", body)
        else:
            yield part


def entry(name: str, thing: Any, level: str = "###") -> Iterator[str]:
    yield f"{level} `{name}`"
    if inspect.isfunction(thing):
        yield f"```pycon\n{signature(name, thing)}\n```"
    yield from paragraphs(inspect.getdoc(thing) or "")


def page() -> str:
    parts = [HEAD.strip(), "## `tunewell`"]
    things = {name: getattr(tunewell, name) for name in tunewell.__all__}
    for name, thing in things.items():
        if inspect.isfunction(thing):
            parts += entry(f"tunewell.{name}", thing)
    parts.append("## What they return and raise")
    parts += entry("tunewell.Run", tunewell.Run)
    documented = {
        n: p for n, p in vars(tunewell.Run).items() if isinstance(p, property) and p.__doc__
    }
    parts.append("\n".join(f"- `{name}`: {each.__doc__}" for name, each in documented.items()))
    parts += entry("tunewell.load(...).predict", Model.predict)
    for name in ("Refused", "Failed", "Interrupted", "GateFailed"):
        parts += entry(f"tunewell.{name}", things[name])
    for module in (tunewell.cluster, tunewell.extend):
        parts.append(f"## `{module.__name__}`")
        for name in module.__all__:
            if callable(getattr(module, name)):
                parts += entry(f"{module.__name__}.{name}", getattr(module, name))
    heads = [name for name in tunewell.extend.__all__ if name.isupper()]
    parts.append(f"A task's `head` is one of {', '.join(f'`{name}`' for name in heads)}.")
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(page())
