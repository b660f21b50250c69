"""Prints the dependencies, or those of the extras named, pinned to their lower bounds."""

import re
import sys
import tomllib
from pathlib import Path

PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"


def pin_to_floor(requirement: str) -> str:
    """Turns `name[extra]>=1.2,<2` into `name==1.2`."""
    return re.sub(r"(\[.*\])?>=([\d.]+).*", r"==\2", requirement)


def main(extras: list[str]) -> None:
    project = tomllib.loads(PYPROJECT.read_text())["project"]
    requirements = project["dependencies"]
    if extras:
        requirements = [each for name in extras for each in project["optional-dependencies"][name]]
    for requirement in requirements:
        print(pin_to_floor(requirement))


if __name__ == "__main__":
    main(sys.argv[1:])
