import shlex
import sys
import tomllib
from pathlib import Path

import pytest

from tunewell import Refused, errors


def test_messages_know_the_requirement_of_every_extra():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    del extras["bench"], extras["dev"]
    assert {name: requirement.split() for name, requirement in errors.EXTRAS.items()} == extras


@pytest.mark.parametrize(
    ("has_pip", "command"),
    [
        (True, ["/my env/python", "-m", "pip", "install", "ray[default]>=2.61,<2.62"]),
        (False, ["uv", "pip", "install", "ray[default]>=2.61,<2.62", "--python", "/my env/python"]),
    ],
)
def test_a_missing_extra_is_named_with_a_command_for_this_python(monkeypatch, has_pip, command):
    monkeypatch.setattr(sys, "executable", "/my env/python")
    monkeypatch.setattr(errors, "find_spec", lambda name: has_pip and name == "pip")
    with pytest.raises(Refused, match="A cluster needs the ray extra") as refusal:
        errors.require_extra("ray", "A cluster")
    assert shlex.split(str(refusal.value).split("`")[1]) == command
