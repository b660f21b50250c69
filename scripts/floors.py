"""Prints the dependencies, or those of the extras named, pinned to their lower bounds."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
groups = [project["optional-dependencies"][name] for name in sys.argv[1:]]
for group in groups or [project["dependencies"]]:
    for requirement in group:
        print(re.sub(r"(\[.*\])?>=([\d.]+).*", r"==\2", requirement))
